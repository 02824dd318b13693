"""The rows of a partitioned join's hot keys are spread over the workers, with the same answer."""

from contextlib import closing
from statistics import mean

import pytest
from oracle import Oracle
from support import Cluster, eventually
from watched import wait_for_workers

WORKERS, FILES, ROWS, KEYS, HOT = 4, 8, 40_000, 2000, 42
SPREAD = "hot keys spread"


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    """Four rows of `facts` in five have the hot key. `dim` has each key once, and ten more."""
    folder = tmp_path_factory.mktemp("skew")
    with Cluster() as cluster:
        coordinator = cluster.serve(
            "--workers", WORKERS, "--allow-read", folder, "--allow-write", folder
        )
        wait_for_workers(coordinator, WORKERS)
        with closing(Oracle(coordinator, folder)) as lake:
            write_tables(lake)
            lake.run("SET flightx.join_distribution = 'partitioned'")
            yield lake


def write_tables(lake):
    even = [n * 7919 // 5 % KEYS for n in range(ROWS)]
    hot = [HOT if n % 5 else key for n, key in enumerate(even)]
    lake.table(
        "facts",
        files=FILES,
        id=range(ROWS),
        even=even,
        hot=hot,
        # No value is frequent, but one remainder is.
        disguised=[key + n * KEYS for n, key in enumerate(hot)],
        label=[f"key number {key}" for key in hot],
        tens=[key // 10 for key in hot],
        units=[key % 10 for key in hot],
        missing=[None if n % 5 else key for n, key in enumerate(even)],
    )
    keys = range(KEYS + 10)
    lake.table(
        "dim",
        k=keys,
        name=[f"key number {key}" for key in keys],
        high=[key // 10 for key in keys],
        low=[key % 10 for key in keys],
        weight=[key % 97 for key in keys],
    )


def rows_joined(lake):
    return lake.run("SHOW WORKERS").sort_by("name")["rows_joined"].to_pylist()


def imbalance(lake, sql):
    """Checks the answer, and returns what the busiest worker joined, over the mean."""
    eventually(lambda: not any(lake.run("SHOW WORKERS")["tasks"].to_pylist()), "idle workers")
    before = rows_joined(lake)
    lake.agrees(sql)
    eventually(lambda: sum(rows_joined(lake)) - sum(before) >= ROWS, "the workers' counts", 30)
    joined = [new - old for new, old in zip(rows_joined(lake), before, strict=True)]
    return max(joined) / mean(joined)


SUMS = "SELECT count(*) AS n, count(k) AS matched, sum(id * weight) AS total FROM"
# Each join puts out one row for each row of `facts`.
SKEWED = {
    "plain": f"{SUMS} facts JOIN dim ON hot = k",
    "computed": f"{SUMS} facts JOIN dim ON disguised % {KEYS} = k",
    "string": f"{SUMS} facts JOIN dim ON label = name",
    "two columns": f"{SUMS} facts JOIN dim ON tens = high AND units = low",
    "NULL": f"{SUMS} facts LEFT JOIN dim ON missing = k",
    # The join's output is no longer partitioned by its key.
    "grouped by the key": """SELECT hot, count(*) AS n, sum(weight) AS total
                             FROM facts JOIN dim ON hot = k GROUP BY hot""",
    "grouped by the other key": """SELECT k, count(*) AS n, sum(id) AS total
                                   FROM facts JOIN dim ON hot = k GROUP BY k""",
}


@pytest.mark.parametrize("case", SKEWED)
def test_a_hot_key_is_spread(lake, case):
    assert imbalance(lake, SKEWED[case]) <= 1.3
    assert SPREAD in lake.explain(SKEWED[case], "ANALYZE")


@pytest.mark.parametrize(
    "case, keys", [("plain", "42"), ("NULL", "NULL"), ("two columns", "(4, 2)")]
)
def test_explain_names_the_hot_key(lake, case, keys):
    assert f"{SPREAD} = [{keys}]" in lake.explain(SKEWED[case])


def test_without_a_hot_key_nothing_is_spread(lake):
    sql = f"{SUMS} facts JOIN dim ON even = k"
    assert imbalance(lake, sql) <= 1.3
    assert SPREAD not in lake.explain(sql, "ANALYZE")


# A copy of the hot key's build row on every worker must not show in any of these.
DELICATE = {
    "the build side is kept": f"{SUMS} dim LEFT JOIN facts ON hot = k AND id % 20000 = 1",
    "full": f"{SUMS} facts FULL JOIN dim ON hot = k AND id % 20000 = 1",
    "semi": "SELECT k FROM dim WHERE k IN (SELECT hot FROM facts)",
    "anti": "SELECT k FROM dim WHERE NOT EXISTS (SELECT 1 FROM facts WHERE hot = k AND id < k + 9)",
    "not in": "SELECT count(*) AS n FROM facts WHERE missing NOT IN (SELECT k * 2 FROM dim)",
    "a second join on the key": """SELECT count(*) AS n, sum(a.weight + b.low) AS total
                                   FROM facts JOIN dim a ON hot = a.k JOIN dim b ON hot = b.k""",
    "a window over the key": """SELECT max(n) AS most FROM (
                                  SELECT count(*) OVER (PARTITION BY hot) AS n
                                  FROM facts JOIN dim ON hot = k)""",
}


@pytest.mark.parametrize("case", DELICATE)
def test_a_hot_key_changes_no_answer(lake, case):
    lake.agrees(DELICATE[case])


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT count(*), count(b.id) FROM facts a LEFT JOIN half b ON a.missing = b.missing",
        "SELECT count(*) FROM facts a WHERE EXISTS (SELECT 1 FROM half b WHERE b.hot = a.hot)",
    ],
)
def test_a_key_that_is_frequent_on_both_sides_is_not_copied_in_vain(lake, sql):
    sql = sql.replace("half", "(SELECT * FROM facts WHERE id < 1200)")
    lake.agrees(sql)
    assert (
        max(each.get("stats", {}).get("rows", 0) for each in lake.analyzed_operators(sql)) <= ROWS
    )
