"""Numbers and times: each gives the right value or an error, on every node."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

NAN = float("nan")
INF = float("inf")
BIGGEST = 2**63 - 1
FAR = datetime(9999, 12, 31)


def decimals(precision, scale, *texts):
    values = [text and Decimal(text) for text in texts]
    return pa.array(values, pa.decimal128(precision, scale))


def columns(lake, sql):
    return [(field.name, str(field.type)) for field in lake.run(sql).schema]


def interval(months=0, days=0, hours=0):
    return pa.MonthDayNano([months, days, hours * 3600 * 10**9])


def test_integer_arithmetic_fails_instead_of_wrapping(lake):
    small = pa.array([300_000, 1, None], pa.int32())
    unsigned = pa.array([0, 1, 2], pa.uint64())
    lake.table("t", n=[BIGGEST, 1, -BIGGEST - 1], i=small, u=unsigned)
    for sql in [
        "SELECT n + 1 FROM t",
        "SELECT n - 1 FROM t",
        "SELECT n * 2 FROM t",
        "SELECT n / -1 FROM t",
        "SELECT -n FROM t",
        "SELECT abs(n) FROM t",
        "SELECT sum(i * i) FROM t",
        "SELECT u - u * u FROM t",
        "SELECT i FROM t WHERE n + 1 < 0",
        "SELECT count(*) FROM t GROUP BY ROLLUP (n + 1)",
        "SELECT i FROM t ORDER BY n + 1",
        "SELECT a.i FROM t a JOIN t b ON a.n + 1 = b.n",
        "SELECT (SELECT max(n) + 1 FROM t)",
        f"SELECT {BIGGEST} + 1",
        f"SELECT x + 1 FROM (SELECT {BIGGEST} AS x)",
        f"VALUES ({BIGGEST} * 2)",
        f"SELECT sum(i + {2**62}), sum(i + {2**62 + 1}) FROM t",
        "WITH RECURSIVE r(x) AS (SELECT 2 UNION ALL SELECT x * x FROM r WHERE x > 0) "
        "SELECT * FROM r",
    ]:
        assert "overflow" in lake.error(sql).lower(), sql
    assert lake.error(f"SELECT * FROM range({BIGGEST} + 1)")


def test_arithmetic_that_fits_keeps_its_values_names_and_types(lake):
    lake.table("t", n=[BIGGEST, 7, None], i=pa.array([300_000, 2, None], pa.int32()))
    lake.expect("SELECT i * 100000, -n, n / 2 FROM t WHERE i = 2", (200_000, -7, 3))
    lake.expect("SELECT CASE WHEN n < 10 THEN n + 1 END FROM t", None, 8, None)
    lake.expect("SELECT sum(i + 1), sum(i + 2) FROM t", (300_004, 300_006))
    lake.expect("SELECT x + 1 FROM (SELECT 1 AS x UNION ALL SELECT 1.5)", 2.0, 2.5)
    lake.expect("SELECT " + " - ".join(["n"] * 100) + " FROM t WHERE n = 7", 7 - 99 * 7)
    assert columns(lake, "SELECT n - 1, i + i, -i, sum(n - n) FROM t GROUP BY n, i") == [
        ("t.n - Int64(1)", "int64"),
        ("t.i + t.i", "int32"),
        ("(- t.i)", "int32"),
        ("sum(t.n - t.n)", "int64"),
    ]


@pytest.mark.parametrize(
    "values",
    [
        pa.array([BIGGEST - n for n in range(3)]),
        pa.array([2**64 - 1 - n for n in range(3)], pa.uint64()),
        pa.array([BIGGEST - n for n in range(3)], pa.duration("ns")),
        decimals(38, 0, *(str(9 * 10**37 + n) for n in range(3))),
    ],
    ids=lambda values: str(values.type),
)
def test_a_sum_fails_instead_of_wrapping(lake, values):
    lake.table("t", id=[1, 2, 3], g=[1, 1, 1], v=values)
    for sql in [
        "SELECT sum(v) FROM t",
        "SELECT sum(v) FROM t GROUP BY g",
        "SELECT sum(DISTINCT v), count(DISTINCT id) FROM t",
        "SELECT sum(v) OVER (PARTITION BY g) FROM t",
        "SELECT sum(v) OVER (ORDER BY id ROWS 1 PRECEDING) FROM t",
    ]:
        assert "overflow" in lake.error(sql).lower(), sql


def test_a_sum_that_fits_is_right(lake):
    lake.table("big", g=[1] * 3, v=[BIGGEST, BIGGEST, -BIGGEST])
    lake.expect("SELECT sum(v) FROM big", BIGGEST)
    lake.expect("SELECT sum(v) FROM big GROUP BY g", BIGGEST)
    lake.table("t", id=range(6), g=[1, 1, 1, 2, 2, 3], v=[5, 5, -2, None, 4, None])
    lake.agrees("SELECT g, sum(v), sum(v) FILTER (WHERE id > 0), sum(v > 0) FROM t GROUP BY g")
    lake.agrees("SELECT g, sum(DISTINCT v), sum(DISTINCT id) FROM t GROUP BY g")
    lake.agrees("SELECT sum(v), sum(v > 0), sum(DISTINCT v > 0) FROM t")
    lake.agrees("SELECT sum(v), sum(v > 0) FROM t WHERE id > 9")
    frame = "OVER (ORDER BY id ROWS 1 PRECEDING)"
    lake.agrees(f"SELECT id, sum(v) {frame}, sum(DISTINCT v) {frame}, sum(v > 0) {frame} FROM t")


def test_short_decimals_and_durations_are_summed_with_room(lake):
    price = Decimal("9999999.99")
    days = timedelta(days=50_000)
    short = pa.array([price] * 6, pa.decimal32(9, 2))
    lake.table("t", g=[1] * 6, v=short, d=pa.array([days] * 6, pa.duration("ns")))
    for grouping in ["", "GROUP BY g"]:
        lake.expect(f"SELECT sum(v), avg(v), avg(d) FROM t {grouping}", (6 * price, price, days))
    lake.expect("SELECT sum(arrow_cast(g, 'Dictionary(Int32, Decimal128(5, 2))')) FROM t", 6)
    lake.expect("SELECT DISTINCT sum(v) OVER (), avg(v) OVER () FROM t", (6 * price, price))


def test_a_sum_of_intervals_fails_instead_of_wrapping(lake):
    lake.table("t", g=[1, 1, 2], n=[1, 2, None])
    sql = "SELECT g, sum(n * INTERVAL '{} hours') FROM t GROUP BY g"
    lake.expect(sql.format(2), (1, interval(hours=6)), (2, None))
    assert "overflow" in lake.error(sql.format(1_000_000)).lower()


def test_prepared_statements_follow_the_same_rules(lake):
    lake.table("t", n=[BIGGEST], till=[FAR])
    lake.run("PREPARE plus AS SELECT n + $1 FROM t WHERE till > $2")
    lake.expect("EXECUTE plus(-1, '2020-01-01')", BIGGEST - 1)
    assert "overflow" in lake.error("EXECUTE plus(1, '2020-01-01')").lower()


def test_a_literal_is_exact_beside_a_decimal(lake):
    big = Decimal("12345678901234567.89")
    lake.table("t", id=[1, 2, 3], price=decimals(20, 2, "19.99", "0.07", str(big)))
    lake.expect("SELECT id FROM t WHERE price * 100.0 = 1999", 1)
    lake.expect("SELECT id FROM t WHERE price = 19.99", 1)
    lake.expect("SELECT id FROM t WHERE price IN (19.99, 12345678901234567.89)", 1, 3)
    lake.expect("SELECT id FROM t WHERE price BETWEEN 0.06 - 0.01 AND 0.06 + 0.01", 2)
    lake.expect("SELECT count(*) FROM t WHERE price < 1e30 AND price > 1e-30 AND price < 1e300", 3)
    lake.expect("SELECT price + 0.01 FROM t WHERE id = 3", big + Decimal("0.01"))
    lake.expect("SELECT price * (1 - 0.1) FROM t WHERE id = 1 GROUP BY 1", Decimal("17.991"))
    lake.expect(
        "SELECT coalesce(nullif(price, price), 19.99) FROM t WHERE id = 1", Decimal("19.99")
    )
    lake.expect(
        "SELECT 0.1::DECIMAL(38, 30), 1.005::DECIMAL(4, 2)", (Decimal("0.1"), Decimal("1.01"))
    )
    sql = "SELECT 1.5, price * 1.5, price / 1.5, 1.0 * price / id AS q FROM t"
    assert columns(lake, sql) == [
        ("Float64(1.5)", "double"),
        ("t.price * Float64(1.5)", "decimal128(23, 3)"),
        ("t.price / Float64(1.5)", "double"),
        ("q", "double"),
    ]


def test_long_literals_are_exact(lake):
    for text in ["12345678901234567890123", "-9223372036854775809", "0.12345678901234567890123"]:
        lake.expect(f"SELECT {text}", Decimal(text))
    pi = "3.14159265358979323846"
    lake.expect(f"SELECT 1 / {pi}, {pi} * {pi}", (1 / float(pi), float(pi) * float(pi)))
    lake.table("t", n=[2**53, 2**53 + 1], d=[0.1, 0.2])
    lake.expect("SELECT n FROM t WHERE n = 9007199254740993.0", 2**53 + 1)
    lake.expect("SELECT d FROM t WHERE d = 0.10000000000000001", 0.1)


def test_floats_meet_literals_and_decimals(lake):
    speed = pa.array([1.1, 7.3, NAN], pa.float32())
    price = decimals(10, 2, "1.10", "1.50", "1.50")
    lake.table("t", id=[1, 2, 3], speed=speed, price=price, cap=[1.0, 1e300, NAN])
    for test in [
        "speed <= 1.1",
        "speed IN (1.1, 2.2)",
        "speed BETWEEN 0.5 AND 1.1",
        "speed = price",
    ]:
        lake.expect(f"SELECT id FROM t WHERE {test}", 1)
    lake.expect("SELECT id FROM t WHERE price < cap", 2, 3)
    lake.expect("SELECT id FROM t WHERE price IN (SELECT cap + 0.5 FROM t)", 2, 3)
    both = "SELECT speed AS x FROM t UNION ALL SELECT 1.1"
    lake.expect(f"SELECT x FROM ({both}) WHERE x = 1.1", 1.1)


def test_wide_decimals_divide(lake):
    lake.table("t", v=decimals(38, 18, "20000000000000000", "20000000000000000"))
    lake.expect("SELECT sum(v) / count(*) FROM t", 20_000_000_000_000_000)
    lake.expect(
        "SELECT DISTINCT v / v, v / 3 FROM t", (1, Decimal("6" * 16 + "." + "6" * 17 + "7"))
    )


def test_intervals_are_compared_by_length(lake):
    came = [datetime(2025, 1, 1, 5), datetime(2025, 1, 4), datetime(2025, 6, 1)]
    lake.table("t", id=[1, 2, 3], sent=[datetime(2025, 1, 1)] * 3, came=came)
    for test in [
        "came - sent > INTERVAL '2 days'",
        "came - sent >= '72 hours'",
        "came - sent BETWEEN INTERVAL '1 day' AND INTERVAL '1 year'",
        "came - sent IN (INTERVAL '3 days', INTERVAL '5 months 1 day')",
        "came - sent NOT IN (SELECT INTERVAL '300 minutes')",
        "least(came - sent, INTERVAL '1 day') = INTERVAL '24 hours'",
        "CASE came - sent WHEN INTERVAL '3 days' THEN true ELSE id = 3 END",
    ]:
        lake.expect(f"SELECT id FROM t WHERE {test}", 2, 3)
    lake.run("CREATE VIEW late AS SELECT id FROM t WHERE came - sent > INTERVAL '2 days'")
    lake.expect("SELECT id FROM late", 2, 3)
    lake.run("DROP VIEW late")


def test_intervals_are_ordered_by_length(lake):
    lake.table("t", id=[1, 2, 3, 4], text=["1 month", "40 days", "1000 hours", "1 day"])
    spans = "(SELECT id, CAST(text AS INTERVAL) AS span FROM t)"
    lake.expect(f"SELECT id FROM {spans} ORDER BY span", 4, 1, 2, 3, ordered=True)
    lake.expect(f"SELECT array_agg(id ORDER BY span) FROM {spans}", [4, 1, 2, 3])
    lake.expect(
        f"SELECT min(span), max(span) FROM {spans}", (interval(days=1), interval(hours=1000))
    )
    lake.expect(f"SELECT id FROM {spans} QUALIFY rank() OVER (ORDER BY span DESC) = 1", 3)
    sliding = f"SELECT min(span) OVER (ORDER BY id ROWS 1 PRECEDING) FROM {spans} ORDER BY id"
    shortest = [interval(months=1), interval(months=1), interval(days=40), interval(days=1)]
    assert [row[0] for row in lake.rows(sliding)] == shortest


def test_dates_move_by_days_and_by_hours(lake):
    lake.table("t", day=[date(2025, 3, 1)], n=pa.array([2], pa.int32()))
    for expression, value in {
        "day + INTERVAL '12 hours'": datetime(2025, 3, 1, 12),
        "INTERVAL '1 minute' + day": datetime(2025, 3, 1, 0, 1),
        "day - n * INTERVAL '1 hour'": datetime(2025, 2, 28, 22),
        "day + INTERVAL '1 day' * 1.5": datetime(2025, 3, 2, 12),
        "day + INTERVAL '1 day' / n": datetime(2025, 3, 1, 12),
        "day + n * INTERVAL '1 day'": date(2025, 3, 3),
        "day + INTERVAL '1 month'": date(2025, 4, 1),
        "day + n": date(2025, 3, 3),
        "day - DATE '2025-02-01'": 28,
        "extract(epoch FROM day + INTERVAL '1 hour' - TIMESTAMP '2025-03-01')": 3600,
    }.items():
        lake.expect(f"SELECT {expression} FROM t", value)


def test_instants_have_a_zone(lake):
    noon = datetime(2025, 7, 1, 12, tzinfo=UTC)
    lake.table("t", id=[1], made=pa.array([noon], pa.timestamp("us", "America/Chicago")))
    literal = "TIMESTAMPTZ '2025-07-01 14:00:00+02'"
    lake.expect(f"SELECT {literal}", noon)
    lake.expect(f"SELECT id FROM t WHERE made = {literal}", 1)
    lake.expect("SELECT id FROM t WHERE made = '2025-07-01 12:00:00Z'::TIMESTAMPTZ", 1)
    lake.expect(f"SELECT extract(epoch FROM made - {literal}) FROM t", 0)
    lake.expect(f"SELECT {literal} AT TIME ZONE 'Asia/Tokyo'", datetime(2025, 7, 1, 21))
    lake.expect("SELECT id FROM t WHERE now() - made > INTERVAL '1 day' AND made < now()", 1)
    sql = "SELECT now() AS a, current_timestamp AS b, to_timestamp(0) AS c"
    instant = "timestamp[us, tz=UTC]"
    assert columns(lake, sql) == [("a", instant), ("b", instant), ("c", "timestamp[ns]")]
    lake.run("SET datafusion.execution.time_zone = '+05:00'")
    lake.expect("SELECT TIMESTAMPTZ '2025-07-01 17:00:00'", noon)
    assert columns(lake, "SELECT now()") == [("now()", "timestamp[us, tz=+05:00]")]


def test_the_year_9999(lake):
    ends = [datetime(2020, 1, 1), FAR]
    fine = pa.array([1, 10**18], pa.timestamp("ns"))
    lake.table("t", id=[1, 2], till=ends, last=[end.date() for end in ends], fine=fine)
    for test in [
        "till = '9999-12-31'",
        "till = TIMESTAMP '9999-12-31 00:00:00'",
        "till = DATE '9999-12-31'",
        "till IN ('9999-12-31', '2000-01-01')",
        "till > now()",
        "last > now()",
        "till > '2021-01-01'",
        "till > TIMESTAMP '2020-01-01 00:00:00.000000001'",
        "last > TIMESTAMP '2021-01-01' + INTERVAL '1 day'",
        "CAST(last AS TIMESTAMP) > TIMESTAMP '2021-01-01'",
        "now() BETWEEN fine AND till",
        "fine < TIMESTAMP '9999-12-31' AND fine > '1970-01-01 00:00:00.000000001'",
        "till > fine AND till = last AND id > 1",
    ]:
        lake.expect(f"SELECT id FROM t WHERE {test}", 2)
    lake.expect("SELECT a.id FROM t a JOIN t b ON a.till = b.last", 1, 2)
    lake.expect("SELECT coalesce(nullif(till, till), DATE '9999-12-31') FROM t", FAR, FAR)
    lake.expect("VALUES (TIMESTAMP '2020-01-01'), ('9999-12-31'::TIMESTAMP)", *ends)


def test_comparisons_still_reach_the_scan(lake):
    lake.table("t", till=[FAR], price=decimals(10, 2, "1.50"), speed=pa.array([1], pa.float32()))
    tests = "till > TIMESTAMP '2021-01-01' AND till <= '9999-12-31' AND price > 1.1 AND speed < 1.1"
    plan = str(lake.rows(f"EXPLAIN SELECT * FROM t WHERE {tests}"))
    assert "CAST" not in plan and "clamp" not in plan


def test_a_runtime_filter_shows_no_partial_sum_to_what_can_fail(lake):
    lake.table("keys", k=[1])
    lake.table("t", k=[1, 2] * 3000, v=[0, 1000] * 1500 + [0, -1000] * 1500)
    for total in ["CAST(sum(v) AS TINYINT)", f"sum(v) * {BIGGEST}"]:
        sql = (
            f"SELECT s FROM keys JOIN (SELECT k, {total} AS s FROM t GROUP BY k) g ON keys.k = g.k"
        )
        lake.expect(sql, 0)
        assert "RuntimeFilter" not in str(lake.rows(f"EXPLAIN {sql}"))
    harmless = sql.replace(total, "CAST(sum(v) AS DOUBLE)")
    lake.run("SET flightx.join_distribution = 'automatic'")
    assert "RuntimeFilter" in str(lake.rows(f"EXPLAIN {harmless}"))


def test_a_sliding_frame_forgets_the_rows_that_left(lake):
    v = [1.0, NAN, 2.0, 3.0, INF, 4.0, 5.0, 1e300, 6.0, 7.0, None, None, 8.0]
    lake.table("t", id=list(range(len(v))), v=v)
    frame = "OVER (ORDER BY id ROWS 1 PRECEDING)"
    for call in [
        "sum(v)",
        "avg(v)",
        "sum(DISTINCT v)",
        "sum(v) FILTER (WHERE id <> 3)",
        "bool_and(v > 2)",
        "bool_or(v < 3)",
        "bit_and(id)",
        "bit_or(id)",
        "bit_xor(id)",
    ]:
        rows = f"SELECT id, CAST({call} {frame} AS DOUBLE) AS x FROM t"
        lake.agrees(f"SELECT id, CASE WHEN isnan(x) THEN -1 ELSE x END FROM ({rows})")
    for call, value in [("var_pop(v)", 0.25), ("covar_pop(v, id)", 0.25), ("regr_slope(v, id)", 1)]:
        rows = f"SELECT id, {call} {frame} AS x FROM t"
        lake.expect(f"SELECT x FROM ({rows}) WHERE id IN (3, 6, 9)", value, value, value)
    lake.run(f"SELECT approx_median(v) {frame} FROM t WHERE v < 9")


@pytest.fixture
def odd_floats(lake):
    v = [0.0, -0.0, 0.0, NAN, -NAN, NAN, INF, -INF, 5.0, None]
    lake.table("t", id=list(range(len(v))), v=v, f=pa.array(v, pa.float32()))
    lake.duckdb.sql("SET disabled_optimizers = 'filter_pushdown,statistics_propagation'")
    return lake


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM t ORDER BY v, id",
        "SELECT id FROM t ORDER BY -f DESC, id LIMIT 6",
        "SELECT rank() OVER (ORDER BY v), count(*) OVER (PARTITION BY f) FROM t ORDER BY id",
        "SELECT count(*) OVER (ORDER BY v RANGE 1 PRECEDING) FROM t ORDER BY id",
        "SELECT v > 1, v <= 1, 1 < f, -v > 1, v = -v, v > NULL, v < f FROM t ORDER BY id",
        "SELECT v = 'NaN'::DOUBLE, v BETWEEN 1 AND 9, v IN (5, -f) FROM t ORDER BY id",
        "SELECT id FROM t WHERE v > 1 ORDER BY id",
        "SELECT id FROM t WHERE v < 1 ORDER BY id",
        "SELECT id FROM t WHERE v IN (SELECT -v FROM t) ORDER BY id",
        "SELECT count(*) FROM t a JOIN t b ON a.v = b.v",
        "SELECT count(*) FROM t a JOIN t b USING (v)",
        "SELECT count(*) FROM t GROUP BY v HAVING v > 1 ORDER BY v",
        "SELECT count(*), grouping(v) FROM t GROUP BY ROLLUP (v) ORDER BY 2, v",
        "SELECT count(*) FROM (SELECT DISTINCT v FROM t)",
        "SELECT count(*) FROM (SELECT v FROM t UNION SELECT -v FROM t)",
        "SELECT DISTINCT ON (v) id FROM t WHERE id > 1 ORDER BY v, id",
        "SELECT count(DISTINCT v), min(v), isnan(max(-v)) FROM t",
        "SELECT min(v), isnan(max(v)) FROM t WHERE id IN (4, 8) GROUP BY id % 2",
        "SELECT isnan(greatest(v, 1)), nullif(v, -v) IS NULL FROM t ORDER BY id",
        "SELECT array_agg(id ORDER BY v, id) FROM t",
    ],
)
def test_zeros_tie_and_all_nans_are_one_value(odd_floats, sql):
    odd_floats.agrees(sql, ordered=True)


def test_a_difference_of_dates_compares_with_a_number(lake):
    lake.table("t", id=[1, 2], a=[date(2024, 1, 9), date(2024, 1, 2)], b=[date(2024, 1, 1)] * 2)
    lake.expect("SELECT id FROM t WHERE a - b > 3", 1)
    lake.expect("SELECT id, b - a FROM t WHERE a - b = 1", (2, -1))


def test_the_year_9999_is_truncated_and_taken_apart(lake):
    lake.table("t", day=[date(9999, 12, 31), date(2024, 2, 29)])
    month = "date_trunc('month', day)"
    lake.expect(f"SELECT CAST({month} AS DATE) FROM t", date(9999, 12, 1), date(2024, 2, 1))
    lake.expect(f"SELECT extract(year FROM {month}) FROM t", 9999, 2024)
    lake.expect("SELECT extract(day FROM CAST(day AS TIMESTAMP)) FROM t", 31, 29)
    assert "TIMESTAMP(6)" in lake.error("SELECT CAST(day AS TIMESTAMP) FROM t")
    assert "TIMESTAMP(6)" in lake.error("SELECT CAST(DATE '9999-12-31' - 1 AS TIMESTAMP)")


@pytest.mark.parametrize("unit", ["year", "quarter", "month", "week", "day", "hour"])
def test_far_timestamps_are_truncated(lake, unit):
    years = [2, 1370, 1677, 1770, 1969, 2024, 2170, 2262, 2400, 9999]
    moments = [datetime(year, month, 1, 5, 30) for year in years for month in [1, 3, 12]]
    lake.table("t", till=[*moments, FAR, None])
    lake.agrees(f"SELECT date_trunc('{unit}', till) FROM t")
    lake.agrees(f"SELECT date_trunc('{unit}', TIMESTAMP '9999-12-31 23:59:59')")
    lake.agrees(f"SELECT till FROM t WHERE date_trunc('{unit}', till) >= TIMESTAMP '9999-01-01'")


def test_floats_beside_decimals_are_decimals_or_an_error(lake):
    lake.expect("VALUES (0.10000000000000001), (1e300), (NULL)", 0.1, 1e300, None)
    lake.table("t", id=[1, 2, 3], price=decimals(10, 2, "1.50", None, None), v=[1.0, NAN, 1e300])
    for value in ["coalesce(price, v)", "CASE WHEN id = 1 THEN price ELSE v END"]:
        first = f"SELECT {value} AS x FROM t WHERE id = 1"
        lake.expect(first, Decimal("1.5"))
        assert columns(lake, first) == [("x", "decimal128(30, 15)")]
        for row in [2, 3]:
            assert "Decimal128" in lake.error(f"SELECT {value} FROM t WHERE id = {row}")
    assert "Decimal128" in lake.error("SELECT price FROM t UNION ALL SELECT v FROM t")
    both = "SELECT price::DOUBLE AS price FROM t UNION ALL SELECT v FROM t"
    lake.expect(f"SELECT nanvl(price, 0) FROM ({both})", 1.5, None, None, 1, 0, 1e300)
    for sql in ["SELECT coalesce(price, 1.5) FROM t", "SELECT price FROM t UNION SELECT 1.5"]:
        assert columns(lake, sql)[0][1].startswith("decimal")


def test_intervals_of_one_length_are_one_group(lake):
    lake.table("t", id=[1, 2, 3])
    span = "CASE id WHEN 1 THEN INTERVAL '1 day' WHEN 2 THEN INTERVAL '24 hours'"
    spans = f"(SELECT {span} ELSE INTERVAL '1 month' END AS s FROM t) u"
    day, month = interval(hours=24), interval(months=1)
    lake.expect(f"SELECT s, count(*) FROM {spans} GROUP BY s", (day, 2), (month, 1))
    lake.expect(f"SELECT DISTINCT s FROM {spans}", (day,), (month,))
    lake.expect(f"SELECT count(*) OVER (PARTITION BY s) FROM {spans}", 2, 2, 1)
    total = "sum(DISTINCT s) = INTERVAL '31 days'"
    lake.expect(f"SELECT count(DISTINCT s), {total} FROM {spans}", (2, True))


def test_rare_sums_fail_instead_of_wrapping(lake):
    lake.table("t", id=list(range(12)), d=pa.array([Decimal(9 * 10**75)] * 12, pa.decimal256(76)))
    months = "INTERVAL '1 month' * (2000000000 + id)"
    for sql in [
        "SELECT sum(d) FROM t",
        "SELECT sum(d) FROM t GROUP BY id % 6",
        f"SELECT sum(DISTINCT {months}), count(id) FROM t",
    ]:
        assert "overflow" in lake.error(sql).lower(), sql
    lake.expect("SELECT sum(DISTINCT d), count(id) FROM t", (9 * 10**75, 12))
    lake.expect("SELECT sum(CAST(id AS DECIMAL(50, 2))) FROM t GROUP BY id % 2", 30, 36)
    frame = "OVER (ORDER BY id ROWS 1 PRECEDING)"
    lake.expect(f"SELECT sum(CAST(id AS DECIMAL(50, 2))) {frame} FROM t WHERE id < 3", 0, 1, 3)


@pytest.mark.parametrize("running", ["sum(v)", "avg(v)", "bool_and(id > 1)"])
def test_a_running_total_beside_a_window_of_the_opposite_order(lake, running):
    lake.table("t", id=[1, 2, 3, 4], v=[1.0, 2.0, 1e300, INF])
    windows = [f"{running} OVER (ORDER BY id)", "rank() OVER (ORDER BY id DESC)"]
    for first, second in [windows, windows[::-1]]:
        lake.agrees(f"SELECT id, {first}, {second} FROM t")


@pytest.mark.parametrize("function", ["floor", "ceil", "round"])
def test_rounding_a_decimal_above_a_join_that_gives_empty_batches(lake, function):
    lake.table("t", id=[1, 2, 3], price=decimals(10, 2, "1.50", "2.50", None))
    value = f"{function}(CASE a.id WHEN 1 THEN a.price WHEN 2 THEN b.price END)"
    lake.agrees(f"SELECT {value} FROM t a RIGHT JOIN t b ON a.id < b.id + 9")


@pytest.mark.parametrize(
    "frame",
    ["", "ROWS 2 PRECEDING", "ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING"],
)
def test_a_list_keeps_its_order_beside_a_window_of_the_opposite_one(lake, frame):
    lake.table("t", id=[1, 2, 3, 4], v=[5, None, 7, 8])
    windows = f"array_agg(v) OVER (ORDER BY id {frame}), rank() OVER (ORDER BY id DESC)"
    lists = f"SELECT * FROM (SELECT id, {windows} FROM t) w (id, items, place)"
    lake.agrees(f"SELECT id, items[1], items[-1], place FROM ({lists})")
