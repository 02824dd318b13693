"""Joins and windows larger than memory spill, agree with DuckDB, and leave nothing behind."""

import json
import resource
import subprocess
from functools import partial
from unittest.mock import patch

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sql_cases import tuples
from support import Cluster, eventually
from watched import FLIGHT_ERRORS, SPREAD, Query, wait_for_workers

LIMIT = ["--memory-limit", "16MiB"]
SETTINGS = ["SET flightx.drivers = 2", "SET datafusion.execution.batch_size = 64"]
SIDES_AS_WRITTEN = "SET datafusion.optimizer.join_reordering = false"
ROWS, FILES = 18_000, 4
# Each is 36 MB, so that a worker's half is still more than its memory. `s` is as distinct as `k`,
# except in `hot`, whose rows all have one key.
VIEWS = {
    "l": "SELECT id, k, repeat(digits, 250) AS s FROM narrow_l",
    "r": "SELECT id, k, repeat(digits, 250) AS s FROM narrow_r",
    "hot": "SELECT id, k, repeat(digits, 250) AS s FROM narrow_hot",
}


def write(folder, keys, texts=None):
    digits = [None if number is None else f"{number:08}" for number in texts or keys]
    table = pa.table({"id": range(len(keys)), "k": keys, "digits": digits})
    folder.mkdir()
    step = len(keys) // FILES
    for file in range(FILES):
        pq.write_table(table.slice(file * step, step), folder / f"{file}.parquet")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`l` and `r` each have NULL keys, repeated keys, and keys that the other lacks."""
    folder = tmp_path_factory.mktemp("joined")
    write(folder / "narrow_l", [n * 7 % 17_000 if n % 1000 else None for n in range(ROWS)])
    write(folder / "narrow_r", [5000 + n * 11 % 17_500 if n % 1500 else None for n in range(ROWS)])
    write(folder / "narrow_hot", [0] * ROWS, texts=range(ROWS))
    # More rows than `hot`, so that the planner builds on `hot`. Seven have its key. The digits of
    # five of those are in one row of `hot` each, far apart, and those of the other two in none.
    many = range(4 * ROWS)
    keys = [n if n % 11_000 else 0 for n in many]
    write(folder / "many", keys, texts=[n * 2 // 5 for n in many])
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    with duckdb.connect() as connection:
        for table in folder.iterdir():
            connection.read_parquet(f"{table}/*.parquet").create_view(table.name)
        for name, query in VIEWS.items():
            connection.sql(f"CREATE VIEW {name} AS {query}")
        yield connection


def serve(cluster, folder, *args):
    coordinator = cluster.serve("--data", folder, "--workers", 0, *LIMIT, *args)
    coordinator.sql(*(f"CREATE VIEW {name} AS {query}" for name, query in VIEWS.items()))
    return coordinator


@pytest.fixture(scope="module")
def nodes(folder):
    with Cluster() as cluster:
        coordinator = serve(cluster, folder)
        workers = [cluster.worker(coordinator, *LIMIT) for _ in range(2)]
        wait_for_workers(coordinator, 2)
        yield [coordinator, *workers]


def walk(operator):
    yield operator
    for child in operator["children"]:
        yield from walk(child)


def spilled_bytes(report, name):
    operators = [each for fragment in report["fragments"] for each in walk(fragment["plan"])]
    named = [each for each in operators if name in each["name"]]
    assert named, f"the plan has no {name}"
    return sum(each["stats"]["spilled_bytes"] for each in named)


def wait_until_empty(*nodes):
    for node in nodes:
        eventually(
            lambda node=node: node.is_idle() and not node.status()["memory_bytes"],
            f"{node.url} to give back its memory and its disk",
        )


@pytest.fixture
def spilled_rows(nodes):
    """The rows of a query in which `operator` must spill."""

    def run(sql, *settings, operator="HashJoin"):
        query = Query(nodes[0], sql, *SETTINGS, *settings)
        rows = tuples(query.open().read_all())
        wait_until_empty(*nodes)
        # A task that a LIMIT has ended may report after the last row.
        eventually(lambda: spilled_bytes(query.report(), operator), f"a spill by {operator}", 10)
        return rows

    return run


@pytest.fixture
def agrees(spilled_rows, reference):
    def check(sql, *settings, ordered=False, operator="HashJoin"):
        found = spilled_rows(sql, *settings, operator=operator)
        wanted = reference.sql(sql).fetchall()
        if not ordered:
            found.sort(key=repr)
            wanted.sort(key=repr)
        # pytest would take minutes to show how two long lists differ.
        wrong = [pair for pair in zip(found, wanted, strict=False) if pair[0] != pair[1]]
        assert (len(found), wrong[:3]) == (len(wanted), [])

    return check


def distributed(how):
    return f"SET flightx.join_distribution = '{how}'"


DISTRIBUTIONS = pytest.mark.parametrize("how", ["broadcast", "partitioned"])
# `l.s = r.s` takes the wide columns of both sides through the join.
PAIRS = "SELECT l.id AS a, r.id AS b, l.s = r.s AS same FROM"
JOINS = {
    "inner": f"{PAIRS} l JOIN r ON {{on}}",
    "left": f"{PAIRS} l LEFT JOIN r ON {{on}}",
    "right": f"{PAIRS} l RIGHT JOIN r ON {{on}}",
    "full": f"{PAIRS} l FULL JOIN r ON {{on}}",
    "semi": "SELECT id FROM l WHERE EXISTS (SELECT 1 FROM r WHERE {on})",
    "anti": "SELECT id FROM l WHERE NOT EXISTS (SELECT 1 FROM r WHERE {on})",
    "mark": "SELECT id FROM l WHERE EXISTS (SELECT 1 FROM r WHERE {on}) OR id % 5 = 0",
}
INNER = JOINS["inner"].format(on="l.k = r.k")


@pytest.mark.parametrize("kind", JOINS)
def test_every_type_of_join_spills_on_a_string_key(agrees, kind):
    """A type for which a broadcast would be wrong is partitioned all the same."""
    agrees(JOINS[kind].format(on="l.s = r.s"), distributed("broadcast"))


@pytest.mark.parametrize("kind", JOINS)
def test_every_type_of_join_spills_with_a_residual_filter(agrees, kind):
    on = "l.k = r.k AND l.s >= r.s AND (l.id + r.id) % 3 > 0"
    agrees(JOINS[kind].format(on=on), distributed("partitioned"))


@pytest.mark.parametrize("kind", ["inner", "full"])
def test_nulls_meet_on_disk_when_they_are_not_distinct(agrees, kind):
    agrees(JOINS[kind].format(on="l.k IS NOT DISTINCT FROM r.k"), distributed("partitioned"))


@DISTRIBUTIONS
@pytest.mark.parametrize("kept", ["k IS NOT NULL", "k IS NOT NULL OR id = 1500"])
def test_not_in_knows_of_one_null_in_any_part(agrees, kept, how):
    agrees(f"SELECT id FROM l WHERE s NOT IN (SELECT s FROM r WHERE {kept})", distributed(how))


HOT = "hot.k = many.k AND starts_with(hot.s, many.digits)"
HOT_PAIRS = "SELECT hot.id AS a, many.id AS b FROM"
HOT_JOINS = {
    "every pair": """SELECT hot.id AS a, many.id AS b, starts_with(hot.s, many.digits) AS alike
                     FROM hot JOIN many ON hot.k = many.k""",
    "left": f"{HOT_PAIRS} hot LEFT JOIN many ON {HOT}",
    "right": f"{HOT_PAIRS} hot RIGHT JOIN many ON {HOT}",
    "full": f"{HOT_PAIRS} hot FULL JOIN many ON {HOT}",
    "left semi": f"SELECT id FROM hot WHERE EXISTS (SELECT 1 FROM many WHERE {HOT})",
    "left anti": f"SELECT id FROM hot WHERE NOT EXISTS (SELECT 1 FROM many WHERE {HOT})",
    "right semi": f"SELECT id FROM many WHERE EXISTS (SELECT 1 FROM hot WHERE {HOT})",
    "right anti": f"SELECT id FROM many WHERE NOT EXISTS (SELECT 1 FROM hot WHERE {HOT})",
    "mark": f"SELECT id FROM many WHERE EXISTS (SELECT 1 FROM hot WHERE {HOT}) OR id % 7 = 1",
}


@pytest.mark.parametrize("kind", HOT_JOINS)
def test_one_key_may_be_larger_than_memory(agrees, kind):
    agrees(HOT_JOINS[kind], distributed("partitioned"))


@DISTRIBUTIONS
def test_a_limit_counts_the_rows_of_all_parts(spilled_rows, reference, how):
    rows = spilled_rows(f"{INNER} LIMIT 1000", distributed(how))
    assert len(rows) == len(set(rows)) == 1000
    assert not set(rows) - set(reference.sql(INNER).fetchall())


@pytest.mark.parametrize("kind", ["JOIN", "RIGHT JOIN"])
def test_the_order_of_a_sorted_probe_side_survives(agrees, kind):
    # Without its LIMIT, the subquery would not be sorted at all.
    probe = "SELECT id, k, digits FROM narrow_r ORDER BY id DESC LIMIT 15000"
    sql = f"""SELECT p.id, starts_with(l.s, p.digits) AS alike
              FROM l {kind} ({probe}) p ON l.k = p.k ORDER BY p.id DESC"""
    agrees(sql, SIDES_AS_WRITTEN, distributed("broadcast"), ordered=True)


def test_the_matches_of_a_probe_row_keep_the_order_of_a_sorted_build_side(agrees):
    def numbered(table):
        return f"SELECT row_number() OVER (ORDER BY id) AS n, k % 9000 AS k, digits FROM {table}"

    build = f"SELECT n, k, repeat(digits, 250) AS s FROM ({numbered('narrow_l')})"
    sql = f"""SELECT p.n AS a, b.n AS b, length(b.s || p.digits) AS size
              FROM ({build}) b JOIN ({numbered("narrow_r")}) p ON b.k = p.k ORDER BY p.n, b.n"""
    one_driver = "SET flightx.drivers = 1"
    agrees(sql, one_driver, SIDES_AS_WRITTEN, distributed("broadcast"), ordered=True)


def test_explain_analyze_shows_that_only_a_large_join_spills(nodes):
    def spilled_by(sql):
        [row] = nodes[0].sql(SPREAD, *SETTINGS, f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}")
        return spilled_bytes(json.loads(row["plan"]), "HashJoin")

    assert spilled_by("SELECT a.id, b.digits FROM narrow_l a JOIN narrow_r b ON a.k = b.k") == 0
    assert spilled_by(INNER) > 0
    wait_until_empty(*nodes)


WINDOWS = {
    "all rows": ["sum(k) OVER ()", "count(k) OVER ()", "max(k) OVER ()"],
    "few partitions": [f"{call} OVER (PARTITION BY id % 2)" for call in ["sum(k)", "count(*)"]],
    "filter": ["sum(k) FILTER (WHERE id % 3 = 0) OVER ()", "max(k) FILTER (WHERE id < 0) OVER ()"],
    "ranks": [
        "percent_rank() OVER (ORDER BY id % 100)",
        "cume_dist() OVER (ORDER BY id % 100)",
    ],
    "ntile": ["ntile(7) OVER (PARTITION BY id % 2 ORDER BY id)"],
}


def over_wide_rows(calls):
    """The last column needs `s` after the window, so that the window must hold it."""
    named = ", ".join(f"{call} AS w{n}" for n, call in enumerate(calls))
    shown = ", ".join(f"CAST(w{n} AS DOUBLE) AS v{n}" for n in range(len(calls)))
    tail = "substr(s, 1990 + CAST(w0 > 0 AS INT)) AS tail"
    return f"SELECT id, {shown}, {tail} FROM (SELECT id, s, {named} FROM l)"


@pytest.mark.parametrize("case", WINDOWS)
def test_a_window_over_a_whole_partition_spills(agrees, case):
    agrees(over_wide_rows(WINDOWS[case]), operator="Window")


@pytest.fixture(scope="module", params=["full disk", "--spill-limit"])
def cramped(request, folder, tmp_path_factory):
    """A coordinator, its one worker, and the folder in which they have no room."""
    spill_dir = tmp_path_factory.mktemp("spill")
    is_full = request.param == "full disk"
    options = ["--spill-dir", spill_dir, *([] if is_full else ["--spill-limit", "16KiB"])]
    with Cluster() as cluster:
        # Python ignores SIGXFSZ. So do the nodes then, and their writes fail instead.
        with patch("subprocess.Popen", partial(subprocess.Popen, restore_signals=False)):
            coordinator = serve(cluster, folder, *options)
            worker = cluster.worker(coordinator, *LIMIT, *options)
        if is_full:
            for node in [coordinator, worker]:
                resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (16 << 10, 16 << 10))
        wait_for_workers(coordinator, 1)
        yield coordinator, worker, spill_dir


SPILLERS = {
    "sort": "SELECT id, s FROM l ORDER BY s",
    "join": INNER,
    "window": over_wide_rows(["sum(k) OVER ()"]),
}


@pytest.mark.parametrize("operator", SPILLERS)
def test_no_room_to_spill_is_an_error_that_names_the_node_and_the_folder(cramped, operator):
    coordinator, worker, spill_dir = cramped
    with pytest.raises(FLIGHT_ERRORS) as raised:
        coordinator.sql(SPREAD, *SETTINGS, SPILLERS[operator])
    # A window over all rows has one task, on the coordinator.
    assert ("coordinator" if operator == "window" else "worker-1") in str(raised.value)
    assert str(spill_dir) in str(raised.value)
    wait_until_empty(coordinator, worker)
    assert not [path for path in spill_dir.rglob("*") if path.is_file() and path.stat().st_size]
    assert coordinator.sql("SELECT max(id) AS last FROM l") == [{"last": ROWS - 1}]
