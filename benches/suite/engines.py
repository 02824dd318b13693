"""The engines, each behind the same call: SQL text in, an Arrow table out."""

import json
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import duckdb
import pyarrow as pa
from pyarrow import flight

from .processes import START_SECONDS, Processes
from .tools import Tools


class Engine(Protocol):
    pids: list[int]

    def run(self, sql: str) -> pa.Table: ...

    def tasks_by_stage(self, sql: str) -> list[int]:
        """For the statement that has just run: the tasks of each stage below the top one."""


@dataclass
class Contender:
    """Contenders that differ only in settings share their processes, and so their memory."""

    engine: Engine
    settings: list[str] = field(default_factory=list)


class Flightx:
    """A coordinator and worker processes. `throttled` gives each worker a link of 1 Gbit/s."""

    def __init__(
        self,
        tools: Tools,
        processes: Processes,
        data: Path | None,
        workers: int = 2,
        throttled: bool = False,
    ) -> None:
        tables = ["--data", str(data)] if data else []
        listen = ["--listen", "127.0.0.1:0", "--ui", "127.0.0.1:0"]
        pid, url = processes.node(tools.flightx, "serve", "--workers", "0", *listen, *tables)
        self.pids = [pid]
        for _ in range(workers):
            link = []
            if throttled:
                address = free_address()
                _, proxy = processes.server(tools.benches, "proxy", address)
                link = ["--listen", address, "--advertise", f"grpc://{proxy}"]
            self.pids.append(processes.node(tools.flightx, "worker", "--join", url, *link)[0])
        self.client = flight.connect(url)
        deadline = time.monotonic() + START_SECONDS
        while self.run("SHOW WORKERS").num_rows < workers:
            if time.monotonic() > deadline:
                raise RuntimeError("the workers did not join")
            time.sleep(0.02)

    def run(self, sql: str) -> pa.Table:
        info = self.client.get_flight_info(flight.FlightDescriptor.for_command(sql))
        if not info.endpoints:
            return pa.table({})
        return self.client.do_get(info.endpoints[0].ticket).read_all()

    def tasks_by_stage(self, sql: str) -> list[int]:
        plan = self.run(f"EXPLAIN (TYPE DISTRIBUTED, FORMAT JSON) {sql}")["plan"][0].as_py()
        return [fragment["tasks"] for fragment in json.loads(plan)["fragments"][1:]]


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Piped:
    """A DataFusion session in another process. benches/src/engine.rs has the protocol."""

    def __init__(self, processes: Processes, *command: str | Path) -> None:
        self._process = processes.start(*command)
        self._tasks: list[int] = []
        self.pids = [self._process.pid]

    def run(self, sql: str) -> pa.Table:
        ask, answer = self._process.stdin, self._process.stdout
        assert ask and answer
        ask.write(sql.replace("\n", " ").encode() + b"\n")
        ask.flush()
        if not (head := answer.readline()):
            raise RuntimeError(f"{self._process.args!r} failed at: {sql}")
        length, *self._tasks = map(int, head.split())
        return pa.ipc.open_stream(answer.read(length)).read_all()

    def tasks_by_stage(self, sql: str) -> list[int]:
        return self._tasks


def peer(tools: Tools, processes: Processes, data: Path) -> Engine:
    pids, urls = zip(*(processes.server(tools.peer, "worker") for _ in range(2)), strict=True)
    coordinator = Piped(processes, tools.peer, "coordinator", data, *urls)
    coordinator.pids += pids
    return coordinator


class DuckDB:
    def __init__(self, data: Path) -> None:
        self.pids = [os.getpid()]
        self._connection = duckdb.connect()
        for table in tables(data):
            self._connection.read_parquet(f"{data / table}/*.parquet").create_view(table)

    def run(self, sql: str) -> pa.Table:
        return pa.table(self._connection.sql(sql))

    def tasks_by_stage(self, sql: str) -> list[int]:
        return []


def tables(data: Path) -> list[str]:
    return sorted({file.parent.name for file in data.glob("*/*.parquet")})


def start(tools: Tools, processes: Processes, data: Path, names: list[str]) -> dict[str, Contender]:
    """The named contenders, each of which has opened every table."""
    starters: dict[str, Callable[[], Engine]] = {
        "flightx": lambda: Flightx(tools, processes, data),
        "peer": lambda: peer(tools, processes, data),
        "datafusion": lambda: Piped(processes, tools.benches, "datafusion", data),
        "duckdb": lambda: DuckDB(data),
    }
    settings = {
        "flightx": ["SET flightx.runtime_filters = 'true'"],
        "flightx-no-filters": ["SET flightx.runtime_filters = 'false'"],
        "peer": ["SET distributed.compression = 'none'"],
        "peer-lz4": ["SET distributed.compression = 'lz4'"],
    }
    kinds = {name: name.split("-")[0] for name in names}
    engines = {kind: starter() for kind, starter in starters.items() if kind in kinds.values()}
    for engine in engines.values():
        for table in tables(data):
            engine.run(f"SELECT count(*) FROM {table}")
    return {name: Contender(engines[kind], settings.get(name, [])) for name, kind in kinds.items()}
