"""`--memory-limit`: what can spill does, and what cannot fails alone."""

import json
import re

import pytest
from support import Cluster, eventually
from watched import (
    FLIGHT_ERRORS,
    GROUPS,
    GROUPS_ANSWER,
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


def test_an_aggregation_larger_than_memory_spills(nodes, spill_dir):
    groups = f"SELECT pad, sum(n) AS n FROM ({WIDER}) GROUP BY pad"
    sql = f"SELECT count(*) AS groups, sum(n) AS total FROM ({groups})"
    query = Query(nodes[0], sql, *SETTINGS)
    assert query.start().result() == [{"groups": ROWS, "total": sum(range(ROWS))}]
    assert_spilled_within_the_limit(query, nodes, spill_dir)


def test_what_cannot_spill_fails_alone_and_names_the_operator_and_the_limit(nodes):
    bystander = Query(nodes[0], WIDE, *SMALL_BUFFERS).open()
    first = bystander.read_chunk().data
    join = f"SELECT count(*) FROM ({WIDER}) a JOIN ({WIDER}) b ON a.pad = b.pad"
    with pytest.raises(FLIGHT_ERRORS, match=r"(?s)HashJoin.*32(\.0)? MiB.*--memory-limit"):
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
