"""Uploads that can be repeated, declared schemas, and `exchange('name')`."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from flights import (
    CALL,
    KEYS,
    assert_every_row_once,
    assert_split_by_key,
    create,
    drop_all,
    read,
    read_at_once,
    refused,
    show,
    tickets,
)
from homes import tables_of
from support import DEADLINE_SECONDS, Cluster, eventually

BY_KEY = "PARTITION BY HASH (k) INTO 3"
DECLARED = "(id BIGINT, k BIGINT)"
SHARE = 20_000

# Sends a share of the rows, says so, and commits when it is told to.
PRODUCER = f"""
import sys, pyarrow as pa, pyarrow.flight as flight
url, number = sys.argv[1:]
ids = range(int(number) * {SHARE}, (int(number) + 1) * {SHARE})
rows = pa.table({{"id": ids, "k": [n % {KEYS} for n in ids]}})
client = flight.connect(url)
writer, answers = client.do_put(flight.FlightDescriptor.for_path("x", number), rows.schema)
writer.write_table(rows, max_chunksize=1000)
print("sent", flush=True)
sys.stdin.readline()
writer.write_metadata(b"commit")
writer.done_writing()
print(answers.read().to_pybytes().decode(), flush=True)
"""


@pytest.fixture(scope="module", params=["coordinator", "workers"])
def shared_server(request, tmp_path_factory):
    with Cluster() as cluster:
        folder = tmp_path_factory.getbasetemp()
        rights = ["--allow-read", folder, "--allow-write", folder]
        server = cluster.serve("--workers", 1, "--set", f"serve_from={request.param}", *rights)
        cluster.worker(server)
        yield server
        drop_all(server)


def share(number):
    ids = range(number * SHARE, (number + 1) * SHARE)
    return pa.table({"id": ids, "k": [n % KEYS for n in ids]})


def upload(server, rows, *path):
    with server.connect() as client:
        descriptor = flight.FlightDescriptor.for_path(*map(str, path))
        writer, answers = client.do_put(descriptor, rows.schema, CALL)
        with writer:
            writer.write_table(rows, max_chunksize=1000)
            writer.done_writing()
            answer = answers.read()
    return json.loads(answer.to_pybytes())


def start_producer(server, number):
    command = [sys.executable, "-c", PRODUCER, server.url, str(number)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen(command, text=True, env=os.environ, **pipes)
    assert process.stdout.readline() == "sent\n"
    return process


def commit(process):
    return json.loads(process.communicate("\n", timeout=DEADLINE_SECONDS)[0])


@pytest.mark.parametrize("columns", ["", DECLARED])
def test_every_row_arrives_once_through_kills_repeats_and_races(server, columns):
    create(server, "x", f"{columns} {BY_KEY}", None, producers=3, commit=True)
    with ThreadPoolExecutor(3) as pool:
        parts = pool.submit(read_at_once, server.url, tickets("x", 3))
        killed = start_producer(server, 0)
        eventually(lambda: server.status()["spilled_bytes"], "the upload to be staged")
        killed.kill()
        killed.communicate()
        eventually(lambda: not server.status()["spilled_bytes"], "the upload to be forgotten")

        first = {"rows": SHARE, "duplicate": False}
        again = {"rows": SHARE, "duplicate": True}
        assert [commit(start_producer(server, 0)) for _ in range(2)] == [first, again]
        racing = [start_producer(server, 1) for _ in range(2)]
        assert sorted(pool.map(commit, racing), key=str) == [first, again]
        with refused("FAILED_PRECONDITION", "'commit'"):
            upload(server, share(2), "x", 2)
        assert commit(start_producer(server, 2)) == first
        assert_split_by_key(parts.result(), 3 * SHARE)
    assert commit(start_producer(server, 2)) == again


def test_a_commit_does_not_wait_for_readers_and_the_first_sets_the_schema(server):
    create(server, "x", "", None, producers=2, buffer_size="16KiB")
    with server.connect() as client:
        other = pa.table({"other": ["a"]})
        late, answers = client.do_put(
            flight.FlightDescriptor.for_path("x", "1"), other.schema, CALL
        )
        late.write_table(other)
        assert upload(server, share(0), "x", 0) == {"rows": SHARE, "duplicate": False}
        with refused("INVALID_ARGUMENT", "other Utf8", "id Int64"):
            late.close()
    assert upload(server, share(0)[:5], "x", 0) == {"rows": SHARE, "duplicate": True}
    for path, code, words in [
        (["x"], "FAILED_PRECONDITION", "not both"),
        (["x", 2], "INVALID_ARGUMENT", "no producer 2"),
        (["x", "-1"], "INVALID_ARGUMENT", "producer's number"),
    ]:
        with refused(code, words):
            upload(server, share(1)[:1], *path)
    upload(server, share(1), "x", 1)
    assert_every_row_once([read(server.url, "x/0")], 2 * SHARE)


@pytest.mark.parametrize(
    "clause",
    [
        "PARTITION EVENLY INTO 3",
        "PARTITION EVENLY INTO 3 SHUFFLE SEED 1",
        "PARTITION BY (id % 3) INTO 3",
    ],
)
def test_uploads_take_the_new_partitionings(server, clause):
    create(server, "x", clause, None, producers=2)
    with ThreadPoolExecutor(2) as pool:
        uploads = [pool.submit(upload, server, share(number), "x") for number in range(2)]
        parts = read_at_once(server.url, tickets("x", 3))
    assert [it.result() for it in uploads] == [{"rows": SHARE}] * 2
    assert_every_row_once(parts, 2 * SHARE)
    assert sorted(map(len, parts)) == [13333, 13333, 13334]


def test_a_refused_first_upload_leaves_the_exchange_and_a_broken_one_fails_it(server):
    create(server, "x", BY_KEY, None, commit=True)
    with refused("INVALID_ARGUMENT", "key column", "k"):
        upload(server, share(0).select(["id"]), "x")
    with refused("FAILED_PRECONDITION", "'commit'"):
        upload(server, share(0)[:10], "x")
    for ticket in tickets("x", 3):
        with refused("ABORTED", "did not finish"):
            read(server.url, ticket)


def test_uploads_are_cast_to_a_declared_schema_or_refused_by_column(server):
    info = create(server, "x", "(id INT, price DECIMAL(6, 2), name VARCHAR)", None, producers=1)
    assert [str(kind) for kind in info.schema.types] == ["int32", "decimal128(6, 2)", "string"]
    good = {"NAME": pa.array(["a", None]).dictionary_encode(), "price": [1.5, 2], "id": [-0.0, 7.0]}
    for change, words in [
        ({"id": [1.5, 2]}, ["'id'", "1.5"]),
        ({"id": [1 << 40, 2]}, ["'id'", str(1 << 40)]),
        ({"id": ["seven", "1"]}, ["'id'", "seven"]),
        ({"id": [{"a": 1}, None]}, ["'id'", "Struct"]),
        ({"price": [1e9, 1]}, ["'price'"]),
        ({"extra": [1, 2]}, ["extra"]),
        ({"name": ["b", "c"]}, ["'name' twice"]),
    ]:
        with refused("INVALID_ARGUMENT", *words):
            upload(server, pa.table(good | change), "x", 0)
    with refused("INVALID_ARGUMENT", "lacks the column 'price'"):
        upload(server, pa.table(good).drop_columns("price"), "x")
    with server.connect() as client:
        early = client.do_get(flight.Ticket("x/0"), CALL)
        assert early.schema == info.schema
        upload(server, pa.table(good), "x", 0)
        assert early.read_all().to_pylist() == [
            {"id": 0, "price": Decimal("1.50"), "name": "a"},
            {"id": 7, "price": Decimal("2.00"), "name": None},
        ]


@pytest.mark.parametrize("clause", ["", BY_KEY, "BROADCAST TO 2", "SHARED"])
def test_a_query_reads_every_uploaded_row_once(server, clause):
    create(server, "x", f"{DECLARED} {clause}", None, producers=2)
    sql = (
        "SELECT count(*) AS n, sum(ID) AS total, count(DISTINCT x.k) AS keys "
        f"FROM exchange('X') x JOIN range({KEYS}) r ON x.k = r.value"
    )
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.sql, sql)
        for number in range(2):
            upload(server, share(number), "x")
        assert answer.result() == [{"n": 2 * SHARE, "total": sum(range(2 * SHARE)), "keys": KEYS}]
    assert sum(row["rows_out"] for row in show(server, "x")) == 2 * SHARE
    if clause == "BROADCAST TO 2":
        assert server.sql(sql) == answer.result(), "the other partition is still there"
    if clause != "SHARED":
        with refused("FAILED_PRECONDITION", "retain = true"):
            server.sql("SELECT count(*) FROM exchange('x')")


def test_a_retained_exchange_is_read_again_written_and_exchanged(server, tmp_path):
    create(server, "x", BY_KEY, None, retain=True)
    with refused("INVALID_ARGUMENT", "before its first upload"):
        server.sql("SELECT * FROM exchange('x')")
    upload(server, share(0), "x", 0)
    twice = "SELECT count(*) AS n FROM exchange('x') a JOIN exchange('x') b USING (id)"
    assert server.sql(twice) == [{"n": SHARE}]
    [plan] = server.sql("EXPLAIN ANALYZE SELECT k, count(*) FROM exchange('x') GROUP BY k")
    assert "ExchangeScan[x, " in plan["plan"] and "[HASH]" in plan["plan"]
    server.sql(f"COPY (SELECT * FROM exchange('x')) TO '{tmp_path}/out/'")
    assert pq.read_table(tmp_path / "out").sort_by("id") == share(0)
    info = create(server, "y", "PARTITION BY RANGE (id) INTO 4", "FROM exchange('x') ORDER BY id")
    assert pa.concat_tables(tables_of(server, info)) == share(0)


def test_a_query_cannot_use_up_an_exchange_twice(server):
    create(server, "x", DECLARED, None)
    upload(server, share(0), "x", 0)
    for sql, words in [
        ("SELECT * FROM exchange('x') a JOIN exchange('x') b USING (id)", "twice"),
        ("SELECT * FROM exchange('nope')", "no exchange 'nope'"),
        ("SELECT * FROM exchange(1)", "one name"),
    ]:
        with refused("INVALID_ARGUMENT", words):
            server.sql(sql)
    kept = (
        "WITH m AS MATERIALIZED (FROM exchange('x')) SELECT count(*) n FROM m a JOIN m b USING (id)"
    )
    assert server.sql(kept) == [{"n": SHARE}]


def test_subqueries_that_need_the_rows_twice_read_them_once(server):
    rows = "SELECT id FROM exchange('x')"
    for sql, answer in [
        (f"SELECT count(*) AS n FROM range(-5, 5) WHERE value IN ({rows}) OR value = -1", 6),
        (f"SELECT sum((SELECT count(*) FROM range(2) WHERE value < id)) AS n FROM ({rows})", 17),
    ]:
        create(server, "x", DECLARED, None)
        upload(server, share(0)[:10], "x", 0)
        assert server.sql(sql) == [{"n": answer}]
        server.sql("DROP EXCHANGE x")


def test_a_query_that_is_refused_one_partition_leaves_the_others(server):
    query = "SELECT value AS id, 0 AS k FROM range(100)"
    create(server, "x", "PARTITION EVENLY INTO 4", query)
    create(server, "copies", "BROADCAST TO 4", query)
    parts = [read(server.url, "x/1")]
    with refused("FAILED_PRECONDITION", "exchange 'x'", "partition 1"):
        server.sql("SELECT count(*) FROM exchange('x')")
    parts += [read(server.url, f"x/{partition}") for partition in [0, 2, 3]]
    assert list(map(len, parts)) == [25] * 4
    read(server.url, "copies/0")
    assert server.sql("SELECT count(*) AS n FROM exchange('copies')") == [{"n": 100}]


def test_columns_may_share_a_name(server):
    rows = pa.table([[1, 2], [3, 4]], names=["a", "a"])
    info = create(server, "x", "PARTITION EVENLY INTO 1", None, retain=True)
    upload(server, rows, "x")
    assert tables_of(server, info) == [rows]
    assert server.sql("SELECT sum(a) AS n FROM exchange('x')") == [{"n": 3}]


@pytest.mark.parametrize(
    ("declared", "good", "bad"),
    [
        ("INT", pa.array([2.0]).dictionary_encode(), pa.array([1.5]).dictionary_encode()),
        ("INT", [Decimal("2.0")], [Decimal("2.5")]),
        ("INT[]", [[2.0, None], None], [[1.5]]),
        ("REAL", [1e30, float("inf")], [1e300]),
        ("STRUCT<a INT, b INT>", [{"b": 1.0, "a": 2}], [{"c": 1, "d": 2}]),
        ("DATE", [datetime(2024, 1, 2)], [datetime(2024, 1, 2, 12)]),
        ("TIMESTAMP", ["2024-01-02 03:04:05"], [5]),
    ],
)
def test_a_cast_that_would_lose_something_is_refused(server, declared, good, bad):
    create(server, "x", f"(v {declared})", None)
    with refused("INVALID_ARGUMENT", "the column 'v'"):
        upload(server, pa.table({"v": bad}), "x", 0)
    assert upload(server, pa.table({"v": good}), "x", 0)["rows"] == len(good)
