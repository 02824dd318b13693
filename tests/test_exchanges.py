"""Named exchanges, read by pyarrow in every order, on far more data than the buffers hold."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pyarrow as pa
import pyarrow.flight as flight
import pytest
from flights import (
    BY_KEY,
    CALL,
    COLUMNS,
    KEYS,
    PAD_BYTES,
    QUERY,
    ROWS,
    assert_every_row_once,
    assert_split_by_key,
    connect,
    create,
    drain,
    open_ticket,
    pairs,
    read,
    read_at_once,
    refused,
    show,
    standing_still,
    tickets,
    total,
    wait_for_state,
)
from support import eventually


def test_readers_that_keep_moving_get_backpressure_and_no_disk(cluster):
    server = cluster.serve("--spill-limit", "1KiB")  # One spilled page would fail the exchange.
    create(server, "e", f"{BY_KEY} 8", stall_timeout="20s")
    parts = read_at_once(server.url, tickets("e", 8))
    assert_split_by_key(parts)
    rows = show(server, "e")
    assert [row["partition"] for row in rows] == list(range(8))
    for row, part in zip(rows, parts, strict=True):
        assert (row["state"], row["error"]) == ("finished", None)
        assert (row["rows_in"], row["rows_out"]) == (len(part), len(part))
        assert (row["buffered_bytes"], row["spilled_bytes"]) == (0, 0)


def test_partitions_one_after_another(server):
    create(server, "e", f"{BY_KEY} 8")
    last = read(server.url, "e/7")
    assert {row["state"] for row in show(server, "e")[:7]} == {"spilling"}
    assert_split_by_key([read(server.url, f"e/{n}") for n in range(7)] + [last])
    eventually(server.is_idle, "the spilled pages to go")


def test_partitions_all_opened_and_then_read_in_turn(server):
    info = create(server, "e", f"{BY_KEY} 8")
    with connect(server.url) as client:
        streams = [client.do_get(endpoint.ticket, CALL) for endpoint in info.endpoints]
        assert_split_by_key([drain(stream) for stream in streams])


def test_a_batch_of_each_partition_in_turn_with_skewed_keys(server):
    skewed = f"SELECT {COLUMNS}, greatest(value % 64, 60) AS lump FROM range({ROWS})"
    create(server, "e", "PARTITION BY HASH (lump) INTO 4", skewed)
    rows = []
    with connect(server.url) as client:
        streams = [iter(open_ticket(client, ticket)) for ticket in tickets("e", 4)]
        while chunks := [chunk for stream in streams if (chunk := next(stream, None))]:
            rows += [pairs(chunk.data) for chunk in chunks]
    assert_every_row_once(rows)


def test_eight_partitions_by_three_processes(server):
    create(server, "e", f"{BY_KEY} 8")
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        assert_split_by_key(list(pool.map(read, [server.url] * 8, tickets("e", 8))))


def test_two_exchanges_on_one_key_are_partitioned_alike(server):
    create(server, "wide", f"{BY_KEY} 5")
    narrow = f"SELECT CAST(value % {KEYS} AS SMALLINT) AS k, value AS id FROM range({ROWS})"
    create(server, "narrow", f"{BY_KEY} 5", narrow)
    parts = read_at_once(server.url, tickets("wide", 5) + tickets("narrow", 5))
    assert assert_split_by_key(parts[:5]) == assert_split_by_key(parts[5:])


def test_keys_go_where_the_documented_hash_says(server):
    lanes = {None: 0, "": 6, "abc": 4, "Arrow": 7, "columnar": 0, "sixteen bytes ok": 0}
    values = ", ".join("(NULL)" if key is None else f"('{key}')" for key in lanes)
    create(server, "e", f"{BY_KEY} 10", f"SELECT column1 AS k FROM (VALUES {values})")
    with connect(server.url) as client:
        parts = [open_ticket(client, ticket).read_all()["k"] for ticket in tickets("e", 10)]
    assert {key: n for n, part in enumerate(parts) for key in part.to_pylist()} == lanes


@pytest.mark.parametrize("clause", ["", f"{BY_KEY} 1", "BROADCAST TO 1"])
def test_one_partition_keeps_the_order(server, clause):
    create(server, "e", clause, f"{QUERY} ORDER BY k DESC, id")
    expected = sorted(((n, n % KEYS) for n in range(ROWS)), key=lambda row: (-row[1], row[0]))
    assert read(server.url, "e/0") == expected


def test_a_join_on_separate_workers_feeds_an_exchange(cluster, tpch):
    server = cluster.serve("--data", tpch, "--workers", 0)
    for _ in range(2):
        cluster.worker(server)
    eventually(lambda: len(server.sql("SHOW WORKERS")) == 2, "both workers")
    query = "SELECT l_partkey id, o_custkey k FROM lineitem JOIN orders ON l_orderkey = o_orderkey"
    create(server, "e", f"{BY_KEY} 3", query, buffer_size="64KiB")
    parts = [read(server.url, ticket) for ticket in tickets("e", 3)]
    expected = server.sql(query)
    assert len(expected) > 100_000
    assert sorted(sum(parts, [])) == sorted((row["id"], row["k"]) for row in expected)
    assert sum(len({k for _, k in part}) for part in parts) == len({row["k"] for row in expected})


def test_broadcast_to_three_readers(server):
    create(server, "e", "BROADCAST TO 3")
    for part in read_at_once(server.url, tickets("e", 3)):
        assert_every_row_once([part])


def test_a_broadcast_page_spills_once(server):
    create(server, "e", "BROADCAST TO 3")
    assert_every_row_once([read(server.url, "e/0")])
    assert 0.9 < server.status()["spilled_bytes"] / (ROWS * PAD_BYTES) < 1.2
    assert_every_row_once([read(server.url, "e/2")])
    assert_every_row_once([read(server.url, "e/1")])


def test_shared_by_three_readers(server):
    info = create(server, "e", "SHARED")
    assert [endpoint.ticket.ticket for endpoint in info.endpoints] == [b"e/0"]
    with connect(server.url) as client, ThreadPoolExecutor(3) as pool:
        streams = [open_ticket(client, "e/0") for _ in range(3)]
        assert total(server, "e", "readers") == 3
        parts = list(pool.map(drain, streams))
    assert all(parts)
    assert_every_row_once(parts)


def test_a_shared_reader_that_leaves_fails_the_others(server):
    create(server, "e", "SHARED")
    with connect(server.url) as client:
        stays, leaves = open_ticket(client, "e/0"), open_ticket(client, "e/0")
        leaves.read_chunk()
        leaves.cancel()
        assert "left before the end" in wait_for_state(server, "e", "failed")[0]["error"]
        with refused("ABORTED", "left before the end"):
            drain(stays)


def test_a_sleeping_reader_stops_the_query(server):
    create(server, "e")
    with connect(server.url) as client:
        stream = open_ticket(client, "e/0")
        first = pairs(stream.read_chunk().data)
        row = standing_still(server, "e")
        assert 0 < row["rows_in"] < ROWS / 10 and row["readers"] == 1
        assert_every_row_once([first, drain(stream)])


def test_a_partition_is_read_once_without_retain(server):
    create(server, "e", f"{BY_KEY} 2")
    with connect(server.url) as client:
        half_read = open_ticket(client, "e/0")
        half_read.read_chunk()
        half_read.cancel()
        eventually(lambda: total(server, "e", "readers") == 0, "the reader to be gone")
        other = read(server.url, "e/1")
    keys = {key for _, key in other}
    assert keys and sorted(other) == [(n, n % KEYS) for n in range(ROWS) if n % KEYS in keys]
    for ticket, why in [("e/0", "half-read"), ("e/1", "already been read")]:
        with refused("FAILED_PRECONDITION", why, "retain"):
            read(server.url, ticket)
    assert [row["state"] for row in show(server, "e")] == ["failed", "finished"]


def test_a_failing_query_reaches_every_reader(server):
    late = f"SELECT {COLUMNS}, 1 / ({ROWS - 1} - value) AS boom FROM range({ROWS})"
    create(server, "e", f"{BY_KEY} 2", late)
    for ticket in tickets("e", 2):
        with pytest.raises((flight.FlightError, pa.ArrowException), match="Divide by zero"):
            read(server.url, ticket)
    for row in show(server, "e"):
        assert row["state"] == "failed" and "Divide by zero" in row["error"]


def test_killing_the_query_fails_the_exchange(server):
    create(server, "e")
    [query] = [row for row in server.sql("SHOW QUERIES") if row["state"] in ("queued", "running")]
    server.sql(f"KILL QUERY '{query['id']}'")
    with refused("ABORTED", query["id"], "cancelled"):
        read(server.url, "e/0")


def test_drop_ends_the_readers_and_frees_the_name(server):
    create(server, "e")
    with connect(server.url) as client:
        stream = open_ticket(client, "e/0")
        stream.read_chunk()
        server.sql("DROP EXCHANGE e")
        eventually(server.is_idle, "the query to stop")
        with refused("ABORTED", "dropped"):
            drain(stream)
    with refused("NOT_FOUND", "'e'"):
        server.sql("DROP EXCHANGE e")
    server.sql("DROP EXCHANGE IF EXISTS e")
    create(server, "e", query="SELECT 1 AS id, 2 AS k")
    assert read(server.url, "e/0") == [(1, 2)]


def test_exchanges_are_listed_and_described(server):
    created = create(server, "a", f"{BY_KEY} 3")
    create(server, "b", "BROADCAST TO 2", "SELECT 1 AS one WHERE false")
    path = flight.FlightDescriptor.for_path("a")
    with connect(server.url) as client:
        listed = {info.descriptor.path[0]: info for info in client.list_flights()}
        assert {name: len(info.endpoints) for name, info in listed.items()} == {b"a": 3, b"b": 2}
        schema = client.get_schema(path).schema
        assert schema.names == ["id", "k", "pad"]
        assert schema.types == [pa.int64(), pa.int64(), pa.string()]
        for info in [created, listed[b"a"], client.get_flight_info(path)]:
            assert info.schema == schema
            assert [e.ticket.ticket.decode() for e in info.endpoints] == tickets("a", 3)
        empty = open_ticket(client, "b/1").read_all()
        assert (empty.num_rows, empty.schema) == (0, listed[b"b"].schema)


def test_bad_requests_harm_neither_the_exchange_nor_its_readers(server):
    create(server, "e", f"{BY_KEY} 2")
    with connect(server.url) as client:
        reader = open_ticket(client, "e/0")
        for ticket, code, why in [
            ("nothing/0", "NOT_FOUND", "'nothing'"),
            ("e/2", "OUT_OF_RANGE", "partition 2"),
            ("e", "INVALID_ARGUMENT", "NAME/PARTITION"),
            ("", "INVALID_ARGUMENT", "NAME/PARTITION"),
            ("e/-1", "INVALID_ARGUMENT", "not a number"),
            (b"\xff\x00\xfe", "INVALID_ARGUMENT", "not UTF-8"),
            ("e/0", "FAILED_PRECONDITION", "already has a reader"),
            ("e/0?page=0&window=1", "FAILED_PRECONDITION", "already has a reader"),
        ]:
            with refused(code, why):
                open_ticket(client, ticket).read_all()
        for describe in [client.get_flight_info, client.get_schema]:
            with refused("NOT_FOUND", "'nothing'"):
                describe(flight.FlightDescriptor.for_path("nothing"))
        with refused("FAILED_PRECONDITION", "'e' already exists"):
            create(server, "e")
        assert_split_by_key([drain(reader), read(server.url, "e/1")])


@pytest.mark.parametrize(
    "rest, why",
    [
        (f"PARTITION BY HASH (nokey) INTO 2 AS {QUERY}", "nokey"),
        (f"{BY_KEY} 0 AS {QUERY}", "1 to 4096"),
        (f"{BY_KEY} 4097", "1 to 4096"),
        ("BROADCAST TO 0", "1 to 4096"),
        ("SHARED WITH (retain = true)", "retain"),
        (f"SHARED WITH (retain = true) AS {QUERY}", "retain"),
        ("WITH (colour = 'red')", "colour"),
        ("WITH (buffer_size = 'lots')", "lots"),
        ("WITH (buffer_size = '0')", "buffer_size"),
        ("WITH (stall_timeout = 'soon')", "soon"),
        ("WITH (producers = 0)", "producers"),
        ("WITH (producers = 1000000000000)", "producers"),
        ("WITH (retain = 7)", "retain"),
        (f"WITH (producers = 2) AS {QUERY}", "producers"),
        (f"WITH (commit = true) AS {QUERY}", "commit"),
        ("AS SELECT nocolumn FROM range(1)", "nocolumn"),
        ("AS CREATE VIEW v AS SELECT 1", "query"),
    ],
)
def test_a_bad_statement_creates_nothing(server, rest, why):
    with refused("INVALID_ARGUMENT", why):
        server.sql(f"CREATE EXCHANGE e {rest}")
    assert server.sql("SHOW EXCHANGES") == []
