"""`--memory-limit`: what can spill does, and what cannot fails alone."""

import json
import re

import duckdb
import pyarrow.flight as flight
import pytest
from sql_cases import tuples
from support import Cluster, eventually, execute
from watched import (
    FLIGHT_ERRORS,
    GROUPS,
    GROUPS_ANSWER,
    PATIENT,
    ROWS,
    SMALL_BUFFERS,
    SPREAD,
    WIDE,
    Query,
    assert_is_wide_answer,
    wait_for_workers,
    wait_until_idle,
)

LIMIT_BYTES = 32 << 20
LIMIT = ["--memory-limit", LIMIT_BYTES]
SETTINGS = ["SET flightx.drivers = 2", "SET datafusion.execution.batch_size = 64"]
# 96 MB.
WIDER = "SELECT n, repeat(s, 500) AS pad FROM t"


@pytest.fixture(scope="module")
def spill_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("spill")


@pytest.fixture(scope="module")
def nodes(data, spill_dir):
    with Cluster() as cluster:
        coordinator = cluster.serve("--data", data, "--workers", 0, *LIMIT)
        workers = [cluster.worker(coordinator, *LIMIT, "--spill-dir", spill_dir) for _ in range(2)]
        wait_for_workers(coordinator, 2)
        yield [coordinator, *workers]


def assert_spilled_within_the_limit(query, nodes, spill_dir):
    report = query.report()
    assert re.search(r"spilled \d", json.dumps(report["fragments"]))
    wait_until_idle(*nodes)
    for node in nodes:
        eventually(lambda node=node: node.status()["memory_bytes"] == 0, "the pool to be empty")
    assert not [path for path in spill_dir.rglob("*") if path.is_file() and path.stat().st_size]


def test_a_sort_larger_than_memory_spills(nodes, spill_dir):
    query = Query(nodes[0], f"{WIDER} ORDER BY pad DESC", *SETTINGS)
    numbers = [n for chunk in query.open() for n in chunk.data["n"].to_pylist()]
    assert numbers == list(reversed(range(ROWS)))
    assert_spilled_within_the_limit(query, nodes, spill_dir)


@pytest.mark.parametrize("null_at", [-1, 0, ROWS - 1], ids=["no", "an early", "a late"])
def test_a_sort_by_a_wide_number_spills_with_or_without_a_null(nodes, spill_dir, null_at):
    key = f"CAST(nullif(n, {null_at}) * 7919 % {ROWS} - 9 AS DECIMAL(38, 0))"
    query = Query(nodes[0], f"SELECT n, pad FROM ({WIDER}) ORDER BY {key}", *SETTINGS)
    numbers = [n for chunk in query.open() for n in chunk.data["n"].to_pylist()]
    assert numbers == sorted(range(ROWS), key=lambda n: ROWS if n == null_at else n * 7919 % ROWS)
    assert_spilled_within_the_limit(query, nodes, spill_dir)


def test_an_aggregation_larger_than_memory_spills(nodes, spill_dir):
    groups = f"SELECT pad, sum(n) AS n FROM ({WIDER}) GROUP BY pad"
    sql = f"SELECT count(*) AS groups, sum(n) AS total FROM ({groups})"
    query = Query(nodes[0], sql, *SETTINGS)
    assert query.start().result() == [{"groups": ROWS, "total": sum(range(ROWS))}]
    assert_spilled_within_the_limit(query, nodes, spill_dir)


def test_what_cannot_spill_fails_alone_and_names_the_operator_and_the_limit(nodes):
    bystander = Query(nodes[0], WIDE, *SMALL_BUFFERS).open()
    first = bystander.read_chunk().data
    join = f"SELECT max(a.pad || b.pad) FROM ({WIDER}) a CROSS JOIN ({WIDER}) b"
    with pytest.raises(FLIGHT_ERRORS, match=r"(?s)CrossJoin.*32(\.0)? MiB.*--memory-limit"):
        nodes[0].sql(SPREAD, *SETTINGS, join)
    assert_is_wide_answer([first, *(chunk.data for chunk in bystander)])
    assert nodes[0].sql(SPREAD, GROUPS) == GROUPS_ANSWER
    wait_until_idle(*nodes)


def test_buffers_larger_than_memory_keep_to_the_limit(nodes):
    huge = [f"SET flightx.{name}_buffer_size = '1GiB'" for name in ["output", "exchange"]]
    query = Query(nodes[0], WIDER, *SETTINGS, *huge)
    reader = query.open()
    stages = lambda: [f.get("stats", {}).get("state") for f in query.report()["fragments"]]  # noqa: E731
    eventually(lambda: set(stages()) == {"backpressured"}, "every stage to wait")
    for node in nodes:
        status = node.status()
        assert 0 < status["buffered_bytes"] <= status["memory_bytes"] <= LIMIT_BYTES
    assert reader.read_all().num_rows == ROWS


def test_the_spill_limit_fails_only_its_query(cluster, data):
    server = cluster.serve("--data", data, *LIMIT, "--spill-limit", "1MiB")
    with pytest.raises(FLIGHT_ERRORS, match="--spill-limit"):
        server.sql(*SETTINGS, f"{WIDER} ORDER BY pad")
    wait_until_idle(server)
    assert server.sql(GROUPS) == GROUPS_ANSWER


# Each holds about a quarter of a node's memory, and cannot spill it.
SOME = "SELECT n, repeat(s, 2000) AS pad FROM t WHERE n < 500"
UNSPILLABLE = {
    "cross join": (
        f"""SELECT count(*) AS n FROM ({SOME}) a CROSS JOIN (SELECT s FROM t WHERE n < 5) b
            WHERE starts_with(a.pad, b.s) OR random() < 0""",
        5,
    ),
    "count distinct": (f"SELECT count(DISTINCT pad) + count(DISTINCT n) AS n FROM ({SOME})", 1000),
    "array_agg": (f"SELECT cardinality(array_agg(pad)) AS n FROM ({SOME})", 500),
}


@pytest.mark.parametrize("operator", UNSPILLABLE)
def test_sixteen_queries_that_do_not_fit_together_take_turns(nodes, operator):
    sql, answer = UNSPILLABLE[operator]
    settings = [*SETTINGS, "SET datafusion.optimizer.join_reordering = false"]
    assert nodes[0].sql(SPREAD, *settings, sql) == [{"n": answer}]
    queries = [Query(nodes[0], sql, *settings) for _ in range(16)]
    rows = [query.start() for query in queries]
    assert [each.exception() or each.result() for each in rows] == [[{"n": answer}]] * 16
    wait_until_idle(*nodes)


def test_an_exchange_is_created_while_others_hold_a_quarter_of_the_memory(cluster, data):
    server = cluster.serve("--data", data, *LIMIT)
    unread = "WITH (buffer_size = '8MiB', stall_timeout = '1h')"
    for n in range(3):
        server.sql(*SETTINGS, f"CREATE EXCHANGE unread{n} {unread} AS {WIDE}")
    eventually(lambda: server.status()["memory_bytes"] >= LIMIT_BYTES * 0.24, "full buffers")
    for n in range(4):
        server.sql(f"CREATE EXCHANGE empty{n}")
    server.sql(f"CREATE EXCHANGE e AS {GROUPS}")
    with server.connect() as client:
        assert client.do_get(flight.Ticket(b"e/0"), PATIENT).read_all().to_pylist() == GROUPS_ANSWER


Q5 = """SELECT n_name, sum(l_extendedprice * (1 - l_discount)) AS revenue
        FROM customer, orders, lineitem, supplier, nation, region
        WHERE c_custkey = o_custkey AND l_orderkey = o_orderkey AND l_suppkey = s_suppkey
          AND c_nationkey = s_nationkey AND s_nationkey = n_nationkey
          AND n_regionkey = r_regionkey AND r_name = 'ASIA'
          AND o_orderdate >= DATE '1994-01-01' AND o_orderdate < DATE '1995-01-01'
        GROUP BY n_name ORDER BY revenue DESC"""


def test_a_join_of_six_tables_runs_on_32_small_workers(cluster, tpch):
    # The workers inside a process share its limit, so each has 32 MiB.
    server = cluster.serve("--data", tpch, "--workers", 32, "--memory-limit", 32 * LIMIT_BYTES)
    query = Query(server, Q5, "SET flightx.drivers = 1")
    with duckdb.connect() as reference:
        for table in tpch.glob("[a-z]*"):
            reference.read_parquet(f"{table}/*.parquet").create_view(table.name)
        assert tuples(query.open().read_all()) == reference.sql(Q5).fetchall()
    report = query.report()
    assert report["retries"] == []
    assert max(fragment["tasks"] for fragment in report["fragments"]) == 32


NAMES_THE_LIMIT = r"(?s)32(\.0)? Mi?B.*--memory-limit"
CONTENT = "SELECT count(*) AS n, sum(octet_length(pad)) AS bytes FROM kept"


@pytest.fixture
def keeper(nodes):
    """The coordinator, with a table `kept` of 1,000 rows of 8 bytes in its memory."""
    coordinator = nodes[0]
    coordinator.sql("CREATE TABLE kept AS SELECT n, s AS pad FROM t WHERE n < 1000")
    yield coordinator
    coordinator.sql("DROP TABLE kept")
    eventually(lambda: not coordinator.status()["memory_bytes"], "the table's memory to be free")


@pytest.mark.parametrize(
    "change",
    [f"INSERT INTO kept {WIDER}", "UPDATE kept SET pad = repeat(pad, 6000)"],
    ids=["insert", "update"],
)
def test_a_change_larger_than_memory_is_refused_and_changes_nothing(keeper, change):
    with pytest.raises(FLIGHT_ERRORS, match=NAMES_THE_LIMIT):
        keeper.sql(*SETTINGS, change)
    assert keeper.sql(CONTENT) == [{"n": 1000, "bytes": 8000}]
    keeper.sql("INSERT INTO kept VALUES (-1, 'fits')")
    assert keeper.sql(CONTENT) == [{"n": 1001, "bytes": 8004}]


def test_small_inserts_add_up_and_a_delete_makes_room(keeper):
    two_megabytes = "INSERT INTO kept SELECT -1, repeat(s, 500) FROM t WHERE n < 500"
    accepted = 0
    with keeper.connect() as client, pytest.raises(FLIGHT_ERRORS, match=NAMES_THE_LIMIT):
        while accepted < 30:
            execute(client, two_megabytes)
            accepted += 1
    assert 4 <= accepted <= 16
    [deleted] = keeper.sql("DELETE FROM kept WHERE n = -1")
    assert deleted == {"count": 500 * accepted}
    keeper.sql(two_megabytes)
    assert keeper.sql(CONTENT) == [{"n": 1500, "bytes": 2_008_000}]


@pytest.mark.parametrize(
    "constant",
    [
        "repeat('x', 1500000000)",
        "lpad('x', 200000000, 'y')",
        "rpad('x', 200000000, 'y')",
        "repeat(repeat('x', 20000), 20000)",
        "array_repeat(1, 50000000)",
        "array_resize([1], 50000000, 0)",
        "range(50000000)",
        "generate_series(1, 50000000)",
    ],
)
def test_a_constant_larger_than_memory_is_refused(nodes, constant):
    size = "octet_length" if constant.startswith(("repeat", "lpad", "rpad")) else "cardinality"
    with pytest.raises(FLIGHT_ERRORS, match=NAMES_THE_LIMIT):
        nodes[0].sql(f"SELECT {size}({constant})")
    wait_until_idle(*nodes)


def test_a_large_constant_that_fits_is_computed(nodes):
    assert nodes[0].sql("SELECT octet_length(repeat('x', 1000000)) AS n") == [{"n": 1_000_000}]


@pytest.mark.parametrize(
    "term, limit",
    [("+1", "500000 tokens|--memory-limit"), (",1", "--memory-limit")],
    ids=["one expression", "many expressions"],
)
def test_a_statement_too_long_to_plan_is_refused(cluster, term, limit):
    server = cluster.serve(*LIMIT)
    with pytest.raises(FLIGHT_ERRORS, match=limit):
        server.sql(f"SELECT 1 IN (1{term * 1_000_000})")
    assert server.sql("SELECT 1 AS n") == [{"n": 1}]
