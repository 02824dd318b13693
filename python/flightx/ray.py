"""Ray Datasets from shards and shards from Ray Datasets, and flightx's workers as Ray actors."""

import ipaddress
import os
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from . import _local, _producers, _text, _values
from ._connection import Connection
from ._errors import Error, needs_extra
from ._node import Node, flags
from ._shards import Shard, Shards, listed

with needs_extra("ray"):
    import ray
    import ray.data
    from ray.data.block import BlockMetadata

__all__ = ["read", "start", "write"]

_BLOCK_BYTES = 32 << 20
# The flags of `flightx serve` that its workers get too.
_NODE_OPTIONS = ("memory_limit", "spill_dir", "spill_limit", "tls_cert", "tls_key", "tls_ca")
_MEMORY_SHARE = 0.6


def read(shards: Shard | Iterable[Shard], **ray_remote_args: Any) -> ray.data.Dataset:
    """A Dataset with a read task for each shard. `ray_remote_args` are those of the tasks."""
    found = listed(shards)
    dataset: ray.data.Dataset = ray.data.read_datasource(
        _Source(found), override_num_blocks=len(found), ray_remote_args=ray_remote_args
    )
    return dataset


class _Source(ray.data.Datasource):
    def __init__(self, shards: list[Shard]) -> None:
        super().__init__()
        self._shards = shards

    def get_name(self) -> str:
        return "Flightx"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [
            ray.data.ReadTask(partial(_blocks, shard), unknown, schema=shard.schema)
            for shard in self._shards
        ]


def _blocks(shard: Shard) -> Iterator[pa.Table]:
    """Even a shard without rows gives one, which tells Ray the columns."""
    batches: list[pa.RecordBatch] = []
    size = 0
    for batch in shard:
        if size >= _BLOCK_BYTES:
            yield pa.Table.from_batches(batches)
            batches = []
            size = 0
        batches.append(batch)
        size += batch.nbytes
    yield pa.Table.from_batches(batches, shard.schema)


def write(
    dataset: ray.data.Dataset,
    connection: Connection,
    *,
    into: int,
    by: _text.Keys = None,
    shuffle: bool = False,
    seed: int | None = None,
    name: str | None = None,
    **options: _text.OptionValue,
) -> Shards:
    """Runs `dataset` into a new exchange. The keywords are those of `Connection.exchange`.

    The producers must be counted first, so the blocks pass through Ray's object store.
    """
    partitioning = _text.partitioning(into, by, shuffle, seed)
    blocks = dataset.to_arrow_refs()
    schema_of = ray.remote(_schema_of)
    schemas = ray.get([schema_of.remote(block) for block in blocks])
    schema = _producers.common_schema(schemas)
    producers = min(len(blocks), _producers.MAX_PRODUCERS)

    def run_tasks(inlet: _producers.Inlet) -> None:
        store = ray.remote(_store)
        ray.get([store.remote(inlet, n, schema, blocks[n::producers]) for n in range(producers)])

    return _producers.fill(connection, producers, run_tasks, partitioning, name, options)


def _as_table(block: Any) -> pa.Table:
    return block if isinstance(block, pa.Table) else _values.from_pandas(block)


def _schema_of(block: Any) -> pa.Schema:
    return _as_table(block).schema


def _store(inlet: _producers.Inlet, number: int, schema: pa.Schema, blocks: list[Any]) -> int:
    tables = (_as_table(ray.get(block)) for block in blocks)
    batches = (batch for table in tables for batch in _producers.conformed(table, schema))
    return inlet.write(number, schema, batches)


def start(
    data: _local.Folder | Sequence[_local.Folder] | None = None,
    *,
    workers: int = 2,
    token: str | None = None,
    progress: bool = True,
    actor_options: Mapping[str, Any] | None = None,
    timeout: float = 120,
    **options: Any,
) -> Connection:
    """As `flightx.start`, but each worker is an actor on the Ray cluster, which restarts it.

    The coordinator runs beside this process, and every node must see `data` under the same path.
    The actors are spread over the nodes and reserve no CPUs, unless `actor_options` say otherwise.
    They have `timeout` seconds to start.
    """
    workers = _text.whole_number("workers", workers, 1)
    if not ray.is_initialized():
        ray.init()
    host = ray.util.get_node_ip_address()
    token = token or os.environ.get("FLIGHTX_TOKEN")
    if not token and not ipaddress.ip_address(host).is_loopback:
        token = secrets.token_hex(16)
    variables = {"FLIGHTX_CLUSTER_TOKEN": secrets.token_hex(16)}
    serve_options = {"data": data, "listen": _free_port_on(host), **options, "workers": 0}
    connection = _local.serve(serve_options, token, progress, variables)
    try:
        worker_options = {"join": connection.url, "memory_limit": _memory_for_each(workers)}
        worker_options |= {name: options[name] for name in _NODE_OPTIONS if name in options}
        placement = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "max_restarts": -1}
        actor_class = ray.remote(**{**placement, **(actor_options or {})})(_Worker)
        actors = [actor_class.remote(flags(worker_options), variables) for _ in range(workers)]
        assert connection._nodes
        connection._nodes.callback(_stop, actors)
        _wait_for(actors, connection, timeout)
    except BaseException:
        connection.close()
        raise
    return connection


def _free_port_on(host: str) -> str:
    return f"[{host}]:0" if ":" in host else f"{host}:0"


def _memory_for_each(workers: int) -> str | None:
    """Workers that share a node must not each take the default, which is most of its memory."""
    sizes = [node["Resources"].get("memory", 0) for node in ray.nodes() if node["Alive"]]
    sizes = [size for size in sizes if size]
    if not sizes:
        return None
    workers_per_node = -(-workers // len(sizes))
    return f"{int(_MEMORY_SHARE * min(sizes) / workers_per_node) >> 20}MiB"


def _wait_for(actors: list[Any], connection: Connection, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    starting = [actor.check.remote() for actor in actors]
    while (joined := connection.sql("SHOW WORKERS").to_arrow().num_rows) < len(actors):
        started, _ = ray.wait(starting, num_returns=len(starting), timeout=0)
        if failure := next(filter(None, ray.get(started)), None):
            raise Error(failure, "FAILED_PRECONDITION")
        if time.monotonic() > deadline:
            message = (
                f"only {joined} of {len(actors)} workers started within {timeout:g} s: "
                "Ray may have no room for the actors"
            )
            raise Error(message, "DEADLINE_EXCEEDED")
        time.sleep(0.1)


def _stop(actors: list[Any]) -> None:
    """A worker's pipe closes with its actor."""
    if ray.is_initialized():
        for actor in actors:
            ray.kill(actor)


class _Worker:
    """The actor. It dies with its worker, so that Ray starts both again."""

    def __init__(self, arguments: list[str], variables: dict[str, str]) -> None:
        listen = flags({"listen": _free_port_on(ray.util.get_node_ip_address())})
        self._failure = None
        try:
            self._node = Node("worker", arguments + listen, variables)
        except (Error, OSError) as error:
            self._failure = str(error)
        else:
            threading.Thread(target=self._die_with_worker, daemon=True).start()

    def _die_with_worker(self) -> None:
        self._node.process.wait()
        os._exit(1)

    def check(self) -> str | None:
        """Why the worker did not start."""
        return self._failure
