"""The Python package: shards, where they are read, and what happens when that breaks."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from package_support import output, values
from support import free_port

import flightx

# Far more than the sockets and gRPC hold.
WIDE_ROWS = 60_000
WIDE = f"SELECT value, repeat('x', 1000) AS filler FROM range({WIDE_ROWS})"


@pytest.fixture
def fx(server):
    with flightx.connect(server.url) as connection:
        yield connection


def test_equal_keys_share_a_shard(fx):
    query = (
        'SELECT value % 5 AS "a ""b", value % 3 AS "Order", value FROM range(999) WHERE value < ?;'
    )
    shards = fx.exchange(query, [300], into=4, by=['a "b', "Order"])
    keys = [set(zip(values(it, 'a "b'), values(it, "Order"), strict=True)) for it in shards]
    assert sum(map(len, keys)) == 15 and sum(map(bool, keys)) > 1
    assert sorted(values(shards)) == list(range(300))


def test_even_shards_and_their_seeds(fx):
    def shuffled(seed):
        return [
            values(it) for it in fx.exchange("FROM range(100)", into=3, shuffle=True, seed=seed)
        ]

    assert shuffled(0) == shuffled(0) != shuffled(1)
    assert sorted(len(values(it)) for it in fx.exchange("FROM range(100)", into=3)) == [33, 33, 34]


def test_an_empty_shard_has_its_columns(fx):
    shards = fx.exchange("SELECT 1 AS value", into=3)
    assert sorted(pa.table(shard).num_rows for shard in shards) == [0, 0, 1]
    assert all(shard.to_pandas().columns == ["value"] for shard in shards)


def test_bad_arguments(fx):
    for arguments, message in [
        ({"into": 0}, "into must be at least 1"),
        ({"into": "2"}, "into must be an integer"),
        ({"into": 2, "by": "value", "shuffle": True}, "give only one"),
        ({"into": 2, "by": []}, "at least one column"),
        ({"into": 2, "seed": 1}, "needs shuffle"),
        ({"into": 2, "by": "nope"}, "'nope' not found"),
        ({"into": 2, "retian": True}, "retian"),
        ({"into": 2, "idle_timeout": "1h') AS SELECT 1 --"}, "cannot set idle_timeout"),
    ]:
        with pytest.raises((TypeError, ValueError, flightx.Error), match=message):
            fx.exchange("FROM range(3)", **arguments)
    with pytest.raises(flightx.Error, match="Line: 1, Column: 8$"):
        fx.exchange("SELECT nope", into=2)


def test_a_failed_query_fails_its_readers(fx):
    shards = fx.exchange("SELECT 1 / (value - 90000) FROM range(100000)", into=2)
    with pytest.raises(flightx.Error, match="Divide by zero"):
        shards[1].to_arrow()


def test_without_retain_a_shard_is_read_once(fx):
    [shard] = fx.exchange("FROM range(3)", into=1, retain=False)
    assert values(shard) == [0, 1, 2]
    with pytest.raises(flightx.Error, match="already been read"):
        shard.to_arrow()


def test_only_a_named_exchange_outlives_its_connection(fx, server):
    with flightx.connect(server.url) as maker:
        unnamed = maker.exchange("FROM range(3)", into=1)
        named = maker.exchange("FROM range(3)", into=1, name='a/1?"b')
    with pytest.raises(flightx.Error, match="when its connection was closed"):
        unnamed[0].to_arrow()
    with fx.shards(named.name) as found:
        assert values(found) == values(named) == [0, 1, 2]
    assert server.sql("SHOW EXCHANGES") == []
    with pytest.raises(flightx.Error, match="there is no exchange"):
        named[0].to_arrow()


def test_shards_are_read_in_other_processes(fx):
    shards = fx.exchange("FROM range(1000)", into=2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        tables = pool.map(flightx.Shard.to_arrow, shards)
        assert list(tables) == [shard.to_arrow() for shard in shards]


def test_a_forked_process_reads_and_writes(server):
    script = """
        import os, sys, flightx, pyarrow as pa

        fx = flightx.connect(sys.argv[1])
        fx.upload("own", {"value": [1]}, temporary=True)
        shards = fx.exchange(sys.argv[2], into=2)
        begun = iter(shards[0])
        rows = next(begun).num_rows
        if not os.fork():
            next(iter(shards[1]))
            print(shards[0].to_arrow().num_rows)
            fx.upload("own", {"value": [2]}, mode="append")
            print(fx.sql("SELECT sum(value) * ? FROM own", [10]).to_arrow()[0][0])
            for fail in [lambda: next(begun), lambda: fx.upload("own", {"a": [1]}, mode="append")]:
                try:
                    fail()
                except flightx.Error as error:
                    print(error.code)
            fx.close()
            sys.exit(0)
        assert os.wait()[1] == 0
        print(rows + sum(batch.num_rows for batch in begun), flush=True)
    """
    half = str(WIDE_ROWS // 2)
    expected = [half, "30", "ABORTED", "INVALID_ARGUMENT", half]
    assert output(script, server.url, WIDE).split() == expected


def test_a_fork_that_imports_the_package_only_then(server):
    script = """
        import os, sys, pyarrow.flight

        client = pyarrow.flight.connect(sys.argv[1])
        list(client.do_action("status"))
        if not os.fork():
            import flightx

            print(flightx.connect(sys.argv[1]).sql("SELECT 7").to_arrow()[0][0], flush=True)
            os._exit(0)
        os.wait()
    """
    assert output(script, server.url) == "7\n"


def behind_proxies(cluster, *arguments):
    """A coordinator and its worker, each of which clients reach through a proxy."""
    coordinator = cluster.serve("--workers", 0, *arguments)
    port = free_port()
    to_worker = cluster.proxy(port)
    listen = ["--listen", f"127.0.0.1:{port}", "--client-url", to_worker.url]
    return cluster.proxy(coordinator.port), to_worker, cluster.worker(coordinator, *listen)


def read_with(shard, fault):
    """The shard's values, with a fault after its first batch, and another halfway."""
    found = []
    fault_rows = [0, WIDE_ROWS // 2]
    for batch in shard:
        found += batch["value"].to_pylist()
        if fault_rows and len(found) > fault_rows[0]:
            fault_rows.pop(0)
            fault()
    return found


def test_a_read_resumes_at_the_worker_and_then_at_the_coordinator(cluster):
    to_coordinator, to_worker, _ = behind_proxies(cluster)
    with flightx.connect(to_coordinator.url) as fx:
        [shard] = fx.exchange(WIDE, into=1)
        expected = read_with(shard, to_worker.cut)
        assert sorted(expected) == list(range(WIDE_ROWS))
        assert to_worker.connections > 1 and to_coordinator.bytes_from_server < 1 << 20

        assert read_with(shard, to_worker.stop) == expected
        assert to_coordinator.bytes_from_server > 1 << 20
        assert read_with(pickle.loads(pickle.dumps(shard)), to_coordinator.cut) == expected


def test_an_unreachable_worker_costs_no_rows_even_without_retain(cluster):
    to_coordinator, to_worker, _ = behind_proxies(cluster)
    to_worker.stop()
    with flightx.connect(to_coordinator.url) as fx:
        assert values(fx.exchange("FROM range(3)", into=1, retain=False)) == [0, 1, 2]
        [shard] = fx.exchange(WIDE, into=1, retain=False)
        with pytest.raises(flightx.Error, match="broke off at row .* retain"):
            read_with(shard, to_coordinator.cut)


def test_under_task_retry_a_read_outlives_its_worker(cluster, tmp_path):
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table({"value": range(WIDE_ROWS)}), tmp_path / "data/t.parquet")
    spool = ["--spool", tmp_path / "spool", "--set", "retry=task", "--data", tmp_path / "data"]
    to_coordinator, _, worker = behind_proxies(cluster, *spool)
    with flightx.connect(to_coordinator.url) as fx:
        [shard] = fx.exchange("SELECT value, repeat('x', 1000) AS filler FROM t", into=1)
        cluster.worker(to_coordinator)
        assert sorted(read_with(shard, worker.process.kill)) == list(range(WIDE_ROWS))


def test_a_lost_worker_is_an_error(cluster):
    to_coordinator, _, worker = behind_proxies(cluster)
    with flightx.connect(to_coordinator.url) as fx:
        [shard] = fx.exchange(WIDE, into=1)
        with pytest.raises(flightx.Error, match="worker-1 .* was lost"):
            read_with(shard, worker.process.kill)
