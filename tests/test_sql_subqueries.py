"""Subqueries of every ordinary shape, and CTEs that are read twice, with DuckDB as the oracle."""

import random
from datetime import timedelta

import pytest
from support import eventually


@pytest.fixture
def staff(lake):
    lake.table(
        "t",
        id=[1, 2, 3, 4, 5, 6],
        boss=[None, 1, 1, 2, 2, 9],
        pay=[30, 10, 20, 20, None, 5],
        tags=[["x", "y"], [], ["z"], None, ["x", "x"], ["y"]],
    )
    lake.table("u", k=[1, 1, 2, None, 7], v=[10, 20, None, 20, 30])
    return lake


VALUES = [
    "(SELECT b.pay FROM t b WHERE b.id = t.boss)",
    "(SELECT count(*) FROM t e WHERE e.pay < t.pay)",
    "(SELECT count(v) + 1 FROM u WHERE k = id)",
    "(SELECT coalesce(sum(v), id) FROM u WHERE k = boss)",
    "(SELECT count(*) FROM u WHERE k = id HAVING count(*) < 2)",
    "(SELECT count(*) FROM u WHERE k IS NOT DISTINCT FROM boss OR v = pay)",
    "(SELECT v FROM u WHERE k <= id ORDER BY v DESC NULLS LAST LIMIT 1)",
    "(SELECT k FROM u WHERE v >= pay ORDER BY v, k LIMIT 1 OFFSET 1)",
    "(SELECT pay + 1)",
    "(SELECT max(n) FROM (SELECT count(*) AS n FROM u WHERE v >= pay GROUP BY k))",
    "(SELECT sum(r) FROM (SELECT rank() OVER (ORDER BY v) AS r FROM u WHERE k <> id))",
    "(SELECT count(*) FROM (SELECT k FROM u WHERE v > pay UNION SELECT boss))",
    "(SELECT count(*) FROM (SELECT k FROM u EXCEPT ALL SELECT e.id FROM t e WHERE e.id < t.id))",
    "(SELECT count(n) FROM u LEFT JOIN (SELECT e.id n FROM t e WHERE e.pay > t.pay) ON n = k)",
    "(SELECT count(*) FROM u WHERE v > (SELECT min(e.pay) FROM t e WHERE e.id IN (k, t.id)))",
    "(SELECT max(x) FROM (VALUES (id), (pay)) two(x))",
]
CONDITIONS = [
    "EXISTS (SELECT 1 FROM u WHERE k = id)",
    "NOT EXISTS (SELECT 1 FROM u WHERE k < boss LIMIT 1)",
    "EXISTS (SELECT 1 FROM u WHERE k > 100)",
    "id IN (SELECT boss FROM t)",
    "boss IN (SELECT id FROM t)",
    "boss NOT IN (SELECT k FROM u WHERE v > pay)",
    "pay NOT IN (SELECT v FROM u WHERE k = boss)",
    "pay > ALL (SELECT v FROM u WHERE k = id)",
    "pay <= ANY (SELECT v FROM u WHERE k >= id)",
    "pay <> ANY (SELECT v FROM u WHERE k = boss)",
    "pay = ALL (SELECT v FROM u WHERE k IS NULL)",
    "EXISTS (SELECT 1 FROM u WHERE EXISTS (SELECT 1 FROM t e WHERE e.id = k AND e.pay > t.pay))",
]


def test_a_correlated_value_in_each_clause(staff):
    for value in VALUES:
        staff.agrees(f"SELECT id, {value} FROM t")
    for value in VALUES[:4]:
        staff.agrees(f"SELECT id FROM t WHERE {value} > 1 OR id = 1")
        staff.agrees(f"SELECT sum({value}) FROM t")
        staff.agrees(f"SELECT id, sum({value}) OVER (ORDER BY id) FROM t")
        staff.agrees(f"SELECT id FROM t ORDER BY {value}, id", ordered=True)
    # The lookup would find two rows for id 1, which never asks for it. DuckDB fails here.
    guarded = "SELECT id, CASE WHEN id > 1 THEN (SELECT v FROM u WHERE k = id) END FROM t"
    staff.expect(guarded, *[(id, None) for id in range(1, 7)])


def test_a_condition_is_true_false_or_null_wherever_it_stands(staff):
    for condition in CONDITIONS:
        staff.agrees(f"SELECT id, {condition} FROM t")
        staff.agrees(f"SELECT id FROM t WHERE {condition}")
    staff.agrees(f"SELECT boss FROM t GROUP BY boss HAVING {CONDITIONS[4]} OR count(*) = 1")
    staff.agrees("SELECT id, k FROM t LEFT JOIN u ON k = id AND v IN (SELECT pay FROM t)")


def test_several_columns_in_a_subquery_follow_the_standard(staff):
    pairs = "SELECT id, (boss, pay) IN (SELECT k, v FROM u WHERE k IS NOT NULL) FROM t"
    staff.expect(pairs, (1, None), (2, True), (3, True), (4, None), (5, None), (6, False))


def test_a_lookup_of_several_rows_is_an_error(staff):
    assert "more than one row" in staff.error("SELECT (SELECT v FROM u WHERE k = id) FROM t")
    assert "not supported" in staff.error("SELECT (SELECT sum(pay) FROM u) FROM t")


def test_lateral_and_unnest(staff):
    best = "(SELECT v FROM u WHERE k <= id ORDER BY v LIMIT 2) best"
    staff.agrees(f"SELECT id, v FROM t, LATERAL {best}")
    staff.agrees("SELECT id, v FROM t LEFT JOIN LATERAL (SELECT v FROM u WHERE k = id) ON true")
    staff.agrees("SELECT id, a, b FROM t, LATERAL (SELECT pay + 1 AS a), LATERAL (SELECT a * id b)")
    staff.agrees("SELECT id, tag FROM t, unnest(tags) AS l(tag)")
    staff.agrees("SELECT id, tag FROM t LEFT JOIN unnest(t.tags) AS l(tag) ON true")
    staff.agrees("SELECT id, tag, n FROM t CROSS JOIN unnest(tags) WITH ORDINALITY AS l(tag, n)")
    staff.agrees("SELECT id, (SELECT count(*) FROM unnest(tags) l(tag) WHERE tag = 'x') FROM t")


def test_rows_that_vary_are_computed_once(lake, sql_server):
    draw = random.Random(1)
    amounts = [draw.random() * 1000 for _ in range(30_000)]
    lake.table("t", files=12, id=range(30_000), shop=[*range(50)] * 600, amount=amounts)
    totals = "WITH s AS (SELECT shop, sum(amount) AS total FROM t GROUP BY shop)"
    best = f"{totals} SELECT count(*) FROM s WHERE total = (SELECT max(total) FROM s)"
    lake.expect(best, 1)
    drawn = "(SELECT id, uuid() AS u FROM t WHERE amount > (SELECT min(amount) FROM t))"
    both = "SELECT count(*) FROM s a JOIN s b ON a.u = b.u"
    lake.expect(f"WITH s AS {drawn} {both}", 29_999)
    lake.expect(f"WITH s AS NOT MATERIALIZED {drawn} {both}", 0)
    lake.expect(f"WITH r AS {drawn}, s AS MATERIALIZED (FROM r INTERSECT FROM r) {both}", 29_999)
    lake.expect("WITH s AS (SELECT uuid() AS u FROM range(5)) " + both, 5)
    lake.expect("SELECT count(*) FROM (SELECT random() r FROM t) WHERE (SELECT r) = r", 30_000)
    chain = "c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c, s WHERE id = n AND n < 3)"
    lake.expect(f"WITH RECURSIVE s AS {drawn}, {chain} SELECT max(n), ({both}) FROM c", (3, 29_999))

    plan = lake.rows(f"EXPLAIN (TYPE DISTRIBUTED) {best}")[0][0]
    assert (plan.count("TableScan"), plan.count("KeepRows"), plan.count("KeptRows")) == (1, 1, 2)
    # These rows never vary, and cost no more to read again than to keep.
    cheap = f"WITH s AS (SELECT id AS u FROM t) {both}"
    steady = lake.rows(f"EXPLAIN (TYPE DISTRIBUTED) {cheap}")[0][0]
    assert (steady.count("TableScan"), steady.count("KeepRows")) == (2, 0)

    lake.run("SET flightx.output_buffer_size = '64KiB'")
    lake.expect(f"WITH s AS {drawn} {both}", 29_999)
    assert "zero" in lake.error(f"WITH s AS {drawn} {both} AND 1 / (a.id - b.id) = 0")
    is_free = lambda: sql_server.is_idle() and sql_server.status()["memory_bytes"] == 0  # noqa: E731
    eventually(is_free, "the kept rows to be freed")


@pytest.mark.parametrize(
    "keys",
    [
        [0.0, -0.0, float("nan"), -float("nan"), None],
        [[1.0], [1.0], [2.0], [], None],
        [timedelta(days=1), timedelta(hours=24), timedelta(0), timedelta(0), None],
    ],
)
def test_an_aggregate_is_correlated_by_a_key_of_any_type(lake, keys):
    lake.table("t", id=[1, 2, 3, 4, 5], k=keys)
    lake.agrees("SELECT id, (SELECT max(id) FROM t u WHERE u.k = t.k) FROM t")


@pytest.mark.parametrize("groups", ["", "GROUP BY ROLLUP (k)", "GROUP BY k"])
def test_a_condition_without_columns_filters_a_total(lake, groups):
    lake.table("t", k=[1, 2, 2])
    totals = f"(SELECT count(*) AS n FROM t {groups})"
    for bound in [0, 5]:
        holds = f"{bound} < (SELECT min(k) FROM t)"
        lake.agrees(f"SELECT count(*) FROM t {groups} HAVING {holds} AND count(*) >= 0")
        lake.agrees(f"SELECT * FROM (SELECT * FROM {totals} WHERE {holds}) WHERE n < 9")


@pytest.mark.parametrize(
    "rows",
    [
        "SELECT count(*) AS n FROM t GROUP BY k",
        "SELECT count(*) OVER (PARTITION BY k) AS n FROM t",
    ],
)
def test_a_sample_of_groups_keeps_them_whole(lake, rows):
    lake.table("t", k=list(range(100)) * 20)
    lake.expect(f"SELECT DISTINCT n FROM ({rows}) WHERE random() < 0.5", 20)


JOINED = "t JOIN (SELECT k AS dk FROM t GROUP BY k) d ON k = dk"
GROUPED = f"(SELECT dk, s, count(*) AS n FROM {JOINED} GROUP BY s, dk)"


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT count(DISTINCT id) FROM {JOINED} GROUP BY s, dk ORDER BY 1",
        f"SELECT max(n) FROM {GROUPED} GROUP BY dk, s ORDER BY 1",
        f"SELECT dk, max(n) FROM {GROUPED} GROUP BY dk ORDER BY 1",
        f"WITH g AS {GROUPED} SELECT dk, sum(n) FROM g GROUP BY dk ORDER BY 1",
        f"SELECT DISTINCT dk FROM {GROUPED} ORDER BY 1",
        f"SELECT dk, s FROM {GROUPED} ORDER BY dk, s DESC",
        f"SELECT dk, s FROM {JOINED} GROUP BY dk, s ORDER BY dk, s",
        f"SELECT dk, sum(n) OVER (ORDER BY dk) FROM {GROUPED} ORDER BY 1, 2",
        f"SELECT id FROM t LEFT JOIN {GROUPED} g ON k = dk ORDER BY 1",
        "SELECT id FROM t WHERE 2 < ANY (SELECT count(DISTINCT id) FROM t u WHERE u.k = t.k "
        "GROUP BY s) ORDER BY 1",
    ],
)
def test_a_key_that_was_unique_before_a_join_is_not_after_it(lake, sql):
    lake.table("t", id=list(range(9)), k=[1] * 4 + [2] * 5, s=list("abbcaaabc"))
    lake.agrees(sql, ordered=True)


@pytest.mark.parametrize("others", ["", ", max(n)"])
def test_a_filtered_total_of_a_total_is_its_own(lake, others):
    lake.table("t", k=[1, 2, 2])
    lake.agrees(f"SELECT count(*) FILTER (WHERE n > 9) {others} FROM (SELECT count(*) n FROM t)")
