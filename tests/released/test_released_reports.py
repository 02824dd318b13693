"""Pins what release 0.1.0 tells about itself: the routes of the web UI, the keys and types of its
JSON and of EXPLAIN's, the action `status`, and the names, types and labels of the metrics.

This file is never edited.
"""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from released_support import Node, Session, assert_keys, eventually, status

JOIN = """SELECT small.k, count(*) FROM large JOIN small ON large.k = small.k
          GROUP BY small.k ORDER BY 1"""
NUMBER = int | float
OWN_REQUEST = {"x-flightx-request": "1"}


def each(kind, names):
    return dict.fromkeys(names.split(), kind)


LOAD = each(int, "tasks buffered_bytes spilled_bytes memory_bytes memory_limit_bytes")
TOTALS = each(int, "rows_scanned rows_joined rows_aggregated")
TIMES = each(NUMBER, "busy_ms waiting_for_core_ms blocked_on_input_ms blocked_on_output_ms")
QUERY = {
    **each(str, "id sql state"),
    **each(int, "started_at_ms elapsed_ms attempt rows network_bytes"),
    "error": str | None,
    "progress": NUMBER | None,
}
EXCHANGE = {
    **each(int, "output_rows output_pages output_bytes network_bytes"),
    **each(int, "buffer_limit_bytes buffer_peak_bytes buffer_bytes"),
    **each(NUMBER, "buffer_fill buffer_fill_median buffer_fill_p95"),
}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    pq.write_table(pa.table({"k": [n % 100 for n in range(10_000)]}), folder / "large.parquet")
    pq.write_table(pa.table({"k": [3, 5, 50]}), folder / "small.parquet")
    with Node("serve", "--data", folder, "--ui", "127.0.0.1:0") as node:
        yield node


@pytest.fixture
def session(node):
    with Session(node.url) as session:
        session.info("SET flightx.min_split_size = 0")
        session.info("SET flightx.drivers = 2")
        yield session


def operators(plan):
    yield plan
    for child in plan["children"]:
        yield from operators(child)


def assert_plan(fragments):
    assert fragments[0]["id"] == 0
    for fragment in fragments:
        assert_keys(fragment, **each(int, "id tasks drivers"), subquery=bool, plan=dict)
        assert_keys(fragment, **each(list, "sources output_keys output_layout"))
        assert fragment["type"] in {"SOURCE", "HASH", "SINGLE"}
        assert fragment["output_partitioning"] in {"SINGLE", "HASH", "BROADCAST", "ROUND_ROBIN"}
        assert set(fragment["sources"]) <= {other["id"] for other in fragments}
        assert all(isinstance(n, str) for n in fragment["output_keys"] + fragment["output_layout"])
        for operator in operators(fragment["plan"]):
            assert_keys(operator, name=str, detail=str, children=list)


def assert_statistics(fragment):
    stats = fragment["stats"]
    assert_keys(stats, **TIMES, **EXCHANGE, wall_ms=NUMBER, peak_memory_bytes=int)
    assert stats["state"] in {"busy", "starved", "backpressured", "finished"}
    assert all(isinstance(ms, int) and fill >= 0 for ms, fill in stats["fill_history"])
    assert len(stats["task_stats"]) == fragment["tasks"]
    for task in stats["task_stats"]:
        assert_keys(task, **TIMES, **each(int, "task peak_memory_bytes input_rows"), node=str)
        assert_keys(task, **each(int, "output_rows output_bytes network_bytes"), buffer_fill=NUMBER)
        assert_keys(task, rows_by_consumer=list, bytes_by_consumer=list)


def assert_record(record):
    """The whole record of JOIN."""
    assert_keys(record, **QUERY)
    assert (record["state"], record["rows"], record["progress"]) == ("finished", 3, 1)
    assert_keys(record["verdict"], fragment=int | None, text=str, skew=list)
    assert record["verdict"]["bottleneck"] in {"fragment", "network", "client", "none"}
    assert_plan(record["fragments"])
    counted = []
    for fragment in record["fragments"]:
        assert_statistics(fragment)
        counted += [it["stats"] for it in operators(fragment["plan"]) if "stats" in it]
    assert counted
    for stats in counted:
        assert_keys(stats, rows=int, cpu_ms=NUMBER, spilled_bytes=int, notes=list)
        if "exchange" in stats:
            assert_keys(stats["exchange"], **EXCHANGE)
        for it in stats.get("filters", []):
            assert_keys(it, **each(int, "id offered_rows probed_rows removed_rows"))


def test_explain_as_json(session):
    [[plan]] = session.rows(f"EXPLAIN (FORMAT JSON) {JOIN}")
    fragments = json.loads(plan)["fragments"]
    assert_plan(fragments)
    assert not any("stats" in fragment for fragment in fragments)
    [[record]] = session.rows(f"EXPLAIN (ANALYZE, FORMAT JSON) {JOIN}")
    assert_record(json.loads(record))


def test_the_record_of_a_query(node, session):
    assert session.rows(JOIN) == [(3, 100), (5, 100), (50, 100)]
    newest = node.api("/api/queries")["queries"][0]
    assert_keys(newest, **QUERY)
    assert newest["sql"] == JOIN
    assert_record(node.api(f"/api/queries/{newest['id']}"))
    assert_record(json.loads(session.act("query", newest["id"].encode())[0]))
    code, _, text = node.http("/api/queries/nothing")
    assert code == 404
    assert_keys(json.loads(text), error=str)


def test_the_route_that_kills(node, session):
    query, stream = session.start()
    assert node.api("/api/cluster")["running_queries"] >= 1
    assert node.http(f"/api/queries/{query}/kill", "POST")[0] == 403
    assert node.http(f"/api/queries/{query}/kill", "POST", OWN_REQUEST)[0] == 204
    assert node.http("/api/queries/nothing/kill", "POST", OWN_REQUEST)[0] == 404
    with status("ABORTED"):
        stream.read_all()
    assert node.api(f"/api/queries/{query}")["state"] == "cancelled"


def test_cluster_and_workers(node):
    cluster = node.api("/api/cluster")
    assert_keys(cluster, **each(int, "uptime_ms running_queries queued_queries exchanges"))
    assert (cluster["url"], cluster["workers"]) == (node.url, 2)
    assert re.match(r"\d+\.\d+\.\d+", cluster["version"])
    first, _ = node.api("/api/workers")["workers"]
    assert_keys(first, **LOAD, **TOTALS, **each(str, "name url state version"), cores=int)


@pytest.mark.parametrize(
    "clauses, expected",
    {
        "": {"distribution": "SINGLE", "keys": [], "retain": False, "buffer_limit_bytes": 32 << 20},
        "PARTITION BY HASH (k) INTO 2": {"distribution": "HASH", "keys": ["k"]},
        "BROADCAST TO 2 WITH (retain = true)": {"distribution": "BROADCAST", "retain": True},
        "SHARED WITH (buffer_size = '1mb')": {"distribution": "SHARED", "buffer_limit_bytes": 1e6},
    }.items(),
)
def test_exchanges(node, session, clauses, expected):
    session.info(f"CREATE EXCHANGE e {clauses} AS SELECT k FROM small")
    [exchange] = node.api("/api/exchanges")["exchanges"]
    session.info("DROP EXCHANGE e")
    assert exchange.items() >= (expected | {"name": "e"}).items()
    assert_keys(exchange, query_id=str, buffered_bytes=int)
    counts = each(int, "partition readers rows_in rows_out buffered_bytes spilled_bytes")
    assert_keys(exchange["partitions"][0], **counts, state=str, error=str | None)


def test_status_is_zero_on_idle_nodes(node, session):
    def is_idle(url):
        with Session(url) as asking:
            [load] = map(json.loads, asking.act("status"))
        assert_keys(load, **LOAD, **TOTALS)
        return load["tasks"] == load["buffered_bytes"] == load["spilled_bytes"] == 0

    urls = [node.url, *(row["url"] for row in session.records("SHOW WORKERS"))]
    assert eventually(lambda: all(map(is_idle, urls)))


def test_metrics(node, session):
    session.rows(JOIN)
    code, kind, text = node.http("/metrics")
    assert code == 200 and kind.startswith("application/openmetrics-text")
    assert text.endswith("# EOF\n")
    samples = dict(re.findall(r"^flightx_(\S+) (\S+)$", text, re.MULTILINE))
    counts = ["workers", "running_queries", "queued_queries", "exchanges"]
    expected = {*counts, "query_retries_total", "network_bytes_total"}
    expected |= {f'queries_total{{state="{it}"}}' for it in ["finished", "failed", "cancelled"]}
    for name in [*LOAD, *(f"{name}_total" for name in TOTALS)]:
        expected |= {f'{name}{{node="{it}"}}' for it in ["coordinator", "worker-1", "worker-2"]}
    assert expected <= samples.keys()
    assert float(samples["workers"]) == 2 and float(samples['queries_total{state="finished"}']) > 0
    types = dict(re.findall(r"^# TYPE flightx_(\S+) (\S+)$", text, re.MULTILINE))
    counters = [*TOTALS, "queries", "query_retries", "network_bytes"]
    assert types.items() >= dict.fromkeys([*counts, *LOAD], "gauge").items()
    assert types.items() >= dict.fromkeys(counters, "counter").items()


def test_the_page_and_the_health_check(node):
    code, kind, _ = node.http("/", headers={"host": "localhost"})
    assert code == 200 and kind.startswith("text/html")
    assert node.http("/healthz")[::2] == (200, "ok\n")
