"""Everyday shapes of query that have a plan or an operator of their own agree with DuckDB."""

import math
import random
from contextlib import closing
from datetime import date, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from oracle import Oracle

POINTS, EVENTS, EVENT_FILES = 400, 6000, 3
EDGES = [-math.inf, -1.5, -0.0, 0.0, 2.0, math.inf, math.nan, None]
# Disjoint, touching, overlapping, nested, repeated, of one point, backwards, unmatched, and NULL.
BANDS = [
    *[(n, n + 4) for n in range(0, 60, 5)],
    *[(60, 70), (70, 80), (75, 90), (78, 95)],
    *[(100, 160), (110, 150), (120, 125), (120, 125), (155, 158)],
    *[(170, 170), (190, 180), (500, 600), (None, 30), (30, None), (None, None)],
]
# Each keeps the order of the numbers.
TYPES = {
    "n": lambda n: n,
    "day": lambda n: date(1969, 12, 1) + timedelta(days=n),
    "price": lambda n: Decimal(n - 50).scaleb(-2),
    "text": lambda n: f"longer than twelve bytes {n + 10:03}",
}


def in_every_type(prefix, numbers):
    return {
        prefix + name: [None if n is None else convert(n) for n in numbers]
        for name, convert in TYPES.items()
    }


def write_events(lake):
    """Wide rows in many row groups and pages. A rare key is in the first and the last of them."""
    draw = random.Random(1)
    ids = range(EVENTS)
    rare = {0, 2500, EVENTS - 1}
    table = pa.table(
        {
            "id": ids,
            "k": [
                555 if n in rare else draw.randrange(0, 1000, 2) if n % 40 else None for n in ids
            ],
            "tag": ["m rare" if n in rare else draw.choice(["a", "z", "", None]) for n in ids],
            "owner": [draw.choice([*range(60), None]) for _ in ids],
            "at_hour": [draw.choice([*range(25), None]) for _ in ids],
            "score": [{7: math.nan, 9: None}.get(n % 1500, draw.uniform(-9, 9)) for n in ids],
            "price": [Decimal(draw.randrange(10_000)).scaleb(-2) if n % 7 else None for n in ids],
            "day": [date(2024, 1, 1) + timedelta(days=n % 300) for n in ids],
            "ok": [draw.choice([True, False, None]) for _ in ids],
            "note": [draw.randbytes(n % 30).hex() if n % 3 else None for n in ids],
        }
    )
    (lake.folder / "events").mkdir()
    step = EVENTS // EVENT_FILES
    pages = {"data_page_size": 512, "write_batch_size": 100, "row_group_size": 700}
    for file in range(EVENT_FILES):
        path = lake.folder / "events" / f"{file}.parquet"
        pq.write_table(table.slice(file * step, step), path, write_page_index=file > 0, **pages)
    lake.register("events")


@pytest.fixture(scope="module")
def lake(sql_server, tmp_path_factory):
    with closing(Oracle(sql_server, tmp_path_factory.mktemp("shapes"))) as lake:
        numbers = [n * 7 % 210 - 5 if n % 30 else None for n in range(POINTS)]
        numbers[1:4] = [170, 70, 120]
        floats = [EDGES[n % len(EDGES)] for n in range(POINTS)]
        lake.table("points", id=range(POINTS), f=floats, **in_every_type("", numbers))
        lows, highs = zip(*BANDS, strict=True)
        bounds = in_every_type("lo_", lows) | in_every_type("hi_", highs)
        lake.table("bands", band=range(len(BANDS)), **bounds)
        lows, highs = zip(*[(lo, hi) for lo in EDGES for hi in EDGES], strict=True)
        lake.table("edges", band=range(len(lows)), lo=lows, hi=highs)
        write_events(lake)
        yield lake


PAIRS = "SELECT id, band FROM"
RANGE_JOINS = {
    "inner": f"{PAIRS} points JOIN bands ON {{on}}",
    "inner, bands first": f"{PAIRS} bands JOIN points ON {{on}}",
    "left": f"{PAIRS} points LEFT JOIN bands ON {{on}}",
    "right": f"{PAIRS} points RIGHT JOIN bands ON {{on}}",
    "full": f"{PAIRS} points FULL JOIN bands ON {{on}}",
    "points in a band": "SELECT id FROM points WHERE EXISTS (SELECT 1 FROM bands WHERE {on})",
    "points in none": "SELECT id FROM points WHERE NOT EXISTS (SELECT 1 FROM bands WHERE {on})",
    "bands with a point": "SELECT band FROM bands WHERE EXISTS (SELECT 1 FROM points WHERE {on})",
    "empty bands": "SELECT band FROM bands WHERE NOT EXISTS (SELECT 1 FROM points WHERE {on})",
}
RANGES = [
    "n > lo_n AND n < hi_n",
    "lo_n <= n AND hi_n > n",
    "n >= lo_n",
    "hi_n > n",
    "n + 1 BETWEEN lo_n * 2 AND hi_n * 2",
    "n NOT BETWEEN lo_n AND hi_n",
    "n <= hi_n AND n + 3 >= lo_n",
    "n BETWEEN lo_n AND hi_n AND band < 0",
    "day BETWEEN lo_day AND hi_day",
    "price BETWEEN lo_price AND hi_price",
    "price BETWEEN lo_n AND hi_n",
    "text BETWEEN lo_text AND hi_text",
]


@pytest.mark.parametrize("extra", ["", " AND (id + band) % 3 > 0"])
@pytest.mark.parametrize("kind", RANGE_JOINS)
def test_every_type_of_range_join(lake, kind, extra):
    lake.agrees(RANGE_JOINS[kind].format(on=f"n BETWEEN lo_n AND hi_n{extra}"))


@pytest.mark.parametrize("on", RANGES)
def test_every_form_of_range(lake, on):
    for kind in ["inner", "left"]:
        lake.agrees(RANGE_JOINS[kind].format(on=on))


@pytest.mark.parametrize("on", ["f BETWEEN lo AND hi", "f > lo AND f < hi", "f >= lo"])
def test_in_a_range_nan_is_greatest_and_the_zeros_are_equal(lake, on):
    lake.agrees(f"{PAIRS} points LEFT JOIN edges ON {on}")


MEASURES = "count(*) AS n, sum(price) AS total, min(note) AS least"
GROUPINGS = {
    "rollup": f"SELECT tag, ok, {MEASURES} FROM events GROUP BY ROLLUP (tag, ok)",
    "cube": f"SELECT tag, ok, at_hour, {MEASURES} FROM events GROUP BY CUBE (tag, ok, at_hour)",
    "sets": f"SELECT tag, owner, {MEASURES} FROM events GROUP BY GROUPING SETS ((tag), (owner))",
    "a key beside a rollup": f"SELECT tag, ok, {MEASURES} FROM events GROUP BY tag, ROLLUP (ok)",
    "repeated sets": f"""SELECT tag, {MEASURES} FROM events
                         GROUP BY GROUPING SETS ((tag), (tag), (), ())""",
    "computed key": f"SELECT k % 3 AS r, ok, {MEASURES} FROM events GROUP BY ROLLUP (k % 3, ok)",
    "grouping": """SELECT tag, ok, grouping(tag) AS a, grouping(ok, tag) AS b, count(*) AS n
                   FROM events GROUP BY CUBE (tag, ok)""",
    "having": """SELECT tag, ok, count(*) AS n FROM events GROUP BY ROLLUP (tag, ok)
                 HAVING grouping(ok) = 1 AND tag IS NULL""",
    "averages": """SELECT tag, ok, avg(k) AS a, avg(price) AS b, stddev(k) AS c, count(k) AS n
                   FROM events GROUP BY ROLLUP (tag, ok)""",
    "distinct": """SELECT tag, ok, count(DISTINCT owner) AS a, count(DISTINCT k) AS b, sum(k) AS c
                   FROM events GROUP BY ROLLUP (tag, ok)""",
    "filter": """SELECT tag, ok, count(*) FILTER (WHERE k > 900) AS a,
                 avg(k) FILTER (WHERE ok) AS b FROM events GROUP BY CUBE (tag, ok)""",
    "a key as an argument": """SELECT at_hour, sum(at_hour) AS a, count(at_hour) AS b
                               FROM events GROUP BY ROLLUP (at_hour)""",
    "no aggregate": "SELECT tag, ok FROM events GROUP BY CUBE (tag, ok)",
    "empty, with a total": f"""SELECT tag, ok, avg(k) AS a, {MEASURES} FROM events
                               WHERE id % 2 = 3 GROUP BY ROLLUP (tag, ok)""",
    "empty, without one": f"""SELECT tag, ok, {MEASURES} FROM events
                              WHERE id % 2 = 3 GROUP BY GROUPING SETS ((tag), (ok))""",
}


@pytest.mark.parametrize("case", GROUPINGS)
def test_grouping_sets(lake, case):
    lake.agrees(GROUPINGS[case])


RARE = [
    "k = 555",
    "k = 557",
    "k IN (555, 4) AND note IS NOT NULL",
    "tag = 'm rare'",
    "tag LIKE '%rare' OR id = 701",
    "k IS NULL AND ok",
    "score = CAST('NaN' AS DOUBLE)",
    "score > 8.99",
    "score IS NULL",
]


@pytest.mark.parametrize("condition", RARE)
def test_a_few_wide_rows_by_their_key(lake, condition):
    lake.agrees(f"SELECT * FROM events WHERE {condition}")


TOPS = [
    "ORDER BY score DESC, id LIMIT 10",
    "ORDER BY score DESC NULLS LAST, id LIMIT 10",
    "ORDER BY score, id LIMIT 10",
    "ORDER BY price NULLS FIRST, id DESC LIMIT 10",
    "ORDER BY note DESC NULLS LAST, id LIMIT 5 OFFSET 7",
    "WHERE ok ORDER BY k + owner, id LIMIT 10",
    "WHERE k = 555 ORDER BY day, id LIMIT 10",
]


@pytest.mark.parametrize("top", TOPS)
def test_the_first_wide_rows(lake, top):
    lake.agrees(f"SELECT * FROM events {top}", ordered=True)


LATEST = "PARTITION BY owner ORDER BY at_hour DESC NULLS LAST"
# The columns, the window, and the places to keep. Rows that tie differ in no column that is shown.
FIRST_PER_KEY = [
    ("*", f"row_number() OVER ({LATEST}, id)", "= 1"),
    ("*", f"row_number() OVER ({LATEST}, id)", "<= 3"),
    ("*", f"row_number() OVER ({LATEST}, id)", "= 2"),
    ("*", f"row_number() OVER ({LATEST}, id)", "< 1"),
    ("owner, at_hour, place", f"row_number() OVER ({LATEST})", "< 3"),
    ("id, place", f"rank() OVER ({LATEST})", "= 1"),
    ("id, place", f"rank() OVER ({LATEST})", "<= 5"),
    ("id, place", f"dense_rank() OVER ({LATEST})", "<= 2"),
    ("id, place", "rank() OVER (PARTITION BY tag, ok ORDER BY at_hour NULLS FIRST)", "= 1"),
    ("id, place", "rank() OVER (PARTITION BY id % 2 ORDER BY score DESC NULLS LAST)", "<= 2"),
    ("id, place", "row_number() OVER (ORDER BY price, id)", "<= 4"),
]


@pytest.mark.parametrize(("columns", "window", "kept"), FIRST_PER_KEY)
def test_the_first_rows_of_each_key(lake, columns, window, kept):
    lake.agrees(
        f"SELECT {columns} FROM (SELECT *, {window} AS place FROM events) WHERE place {kept}"
    )


@pytest.mark.parametrize(
    "window",
    [
        LATEST,
        f"{LATEST}, id ROWS UNBOUNDED PRECEDING",
        "PARTITION BY tag, day ORDER BY note NULLS FIRST",
        "PARTITION BY owner ORDER BY at_hour GROUPS UNBOUNDED PRECEDING",
        # Each group of peers fills many batches.
        "ORDER BY tag",
    ],
)
def test_running_totals_and_ranks_across_batches(lake, window):
    calls = ["sum(k)", "sum(price)", "sum(price::DOUBLE)", "count(note)", "count(*)"]
    calls += ["rank()", "dense_rank()"]
    columns = ", ".join(f"{call} OVER w AS c{n}" for n, call in enumerate(calls))
    lake.run("SET datafusion.execution.batch_size = 50")
    lake.agrees(f"SELECT id, {columns} FROM events WINDOW w AS ({window}) ORDER BY id", True)
    lake.run("RESET datafusion.execution.batch_size")


@pytest.mark.parametrize("value", ["9223372036854775807", f"'{'9' * 38}'::DECIMAL(38, 0)"])
def test_a_running_sum_that_overflows_is_an_error(lake, value):
    sql = f"SELECT sum({value} - id) OVER (ORDER BY id) FROM events"
    assert "overflow" in lake.error(sql).lower()


def test_another_window_sees_the_rows_that_are_not_kept(lake):
    lake.agrees(
        f"""SELECT id, count(*) OVER (PARTITION BY owner) AS n, lead(id) OVER ({LATEST}, id) AS next
            FROM events QUALIFY row_number() OVER ({LATEST}, id) = 1"""
    )


TOTALS = "SELECT owner, sum(price) AS total FROM events GROUP BY owner"
NEIGHBORS = "SELECT a.owner, a.total - b.total AS gap FROM {} a JOIN {} b ON a.owner = b.owner + 1"
REPEATED = {
    "CTE": f"WITH t AS ({TOTALS}) {NEIGHBORS.format('t', 't')}",
    "subquery": NEIGHBORS.format(f"({TOTALS})", f"({TOTALS})"),
    "CTE and its maximum": f"""WITH t AS ({TOTALS})
                               SELECT owner FROM t WHERE total = (SELECT max(total) FROM t)""",
}


@pytest.mark.parametrize("case", REPEATED)
def test_what_is_read_twice_is_computed_once(lake, case):
    lake.agrees_however_joined(REPEATED[case])
    assert "KeepRows" in lake.explain(REPEATED[case])


def test_a_view_that_is_read_twice_is_computed_once(lake):
    lake.run(f"CREATE VIEW totals AS {TOTALS}")
    lake.duckdb.sql(f"CREATE VIEW totals AS {TOTALS}")
    sql = NEIGHBORS.format("totals", "totals")
    lake.agrees_however_joined(sql)
    assert "KeepRows" in lake.explain(sql)


def test_ctes_that_narrow_one_another_are_kept_and_hashed_where_they_are(lake):
    lake.agrees_however_joined(
        """WITH a AS MATERIALIZED (SELECT id, owner FROM events),
                b AS MATERIALIZED (SELECT id + 1 AS id, owner FROM a WHERE id % 3 > 0),
                c AS MATERIALIZED (SELECT id, owner FROM b WHERE id % 7 = 0)
           SELECT c.id, a.owner, row_number() OVER (PARTITION BY c.owner ORDER BY c.id) AS place
           FROM c JOIN a ON a.id = c.id JOIN b ON b.id = a.id"""
    )


def test_each_reader_of_a_cte_has_its_own_filter_and_limit(lake):
    lake.agrees(
        f"""WITH t AS ({TOTALS})
            SELECT * FROM t WHERE owner < 5 UNION ALL SELECT * FROM t WHERE owner > 50
            UNION ALL (SELECT * FROM t ORDER BY total, owner LIMIT 2)"""
    )


def test_different_files_with_one_schema_are_not_the_same_subplan(lake):
    paths = [lake.folder / "events" / f"{file}.parquet" for file in range(2)]
    sides = [TOTALS.replace("events", f"read_parquet('{path}')") for path in paths]
    sql = NEIGHBORS.format(*(f"({side})" for side in sides))
    lake.agrees(sql)
    assert "KeepRows" not in lake.explain(sql)


def test_each_subquery_draws_its_own_random_numbers(lake):
    drawn = "(SELECT owner, sum(random()) AS total FROM events GROUP BY owner)"
    sql = f"SELECT a.total = b.total AS same FROM {drawn} a JOIN {drawn} b ON a.owner = b.owner"
    assert set(lake.rows(sql)) == {(False,)}
    assert "KeepRows" not in lake.explain(sql)


def test_groups_whose_rows_come_in_runs(lake):
    """The runs are cut between stretches, and the second half has every key again."""
    count = 150_000
    keys = [n % (count // 2) // 7 for n in range(count)]
    lake.table("runs", files=2, k=keys, v=[n % 11 or None for n in range(count)])
    sql = "SELECT k, count(v), sum(v), max(v), count(DISTINCT v) FROM runs GROUP BY k"
    lake.agrees(sql)
    plain = "SELECT k, sum(v) FROM runs GROUP BY k"
    [*_, partial] = [it for it in lake.analyzed_operators(plain) if it["name"] == "Aggregate"]
    assert 2 * len(set(keys)) < partial["stats"]["rows"] < 2 * len(set(keys)) + 10
