"""The functions that flightx adds to DataFusion's. DuckDB's answers are the right ones."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

TIMES = [
    datetime(2024, 1, 31, 23, 59, 59, 999999),
    datetime(2024, 2, 29),
    datetime(2021, 1, 3, 12, 30, 5, 250000),
    datetime(1969, 12, 31, 23, 30),
    datetime(1600, 3, 1, 1, 2, 3),
    datetime(9999, 6, 30, 10, 0),
    None,
]
UNITS = "century decade year quarter month week day hour minute second millisecond"


def agree_on(lake, table, *expressions):
    columns = ", ".join(f"{sql} AS c{number}" for number, sql in enumerate(expressions))
    lake.agrees(f"SELECT {columns} FROM {table}")


def value(lake, expression):
    return lake.rows(f"SELECT {expression}")[0][0]


@pytest.fixture
def times(lake):
    days = [time and time.date() for time in TIMES]
    lake.table("times", t=TIMES, u=TIMES[1:] + TIMES[:1], d=days, n=[1, -1, 13, None, 0, 2, 5])
    return lake


@pytest.fixture
def words(lake):
    texts = ["a1,b22,,é333", "", "ABC", "a long line of text, 42", None, "ABC"]
    lake.table("words", s=texts, d=pa.array(texts).dictionary_encode())
    return lake


@pytest.fixture
def facts(lake):
    """Group 3 has only NULLs, and within a group no two keys are equal."""
    ids = range(60)
    numbers = [None if i % 4 == 3 or i % 7 == 0 else i * i % 11 for i in ids]
    texts = [None if n is None else f"a text of some length {n}" for n in numbers]
    lake.table(
        "facts",
        id=ids,
        g=[i % 4 for i in ids],
        k=[None if i % 9 == 0 else i * 37 % 61 for i in ids],
        x=numbers,
        s=texts,
        d=pa.array(texts).dictionary_encode(),
        m=pa.array([n and Decimal(n) / 4 for n in numbers], pa.decimal128(9, 2)),
    )
    return lake


def test_parts_of_dates_and_timestamps(times):
    parts = """millennium century decade year isoyear quarter month week weekofyear yearweek day
        dayofmonth dayofweek weekday isodow dayofyear hour minute second millisecond microsecond
        dayname monthname last_day epoch epoch_ms epoch_us"""
    for column in "td":
        agree_on(times, "times", *(f"{part}({column})" for part in parts.split()))
    times.agrees("SELECT year(d), count(*) FROM times WHERE year(d) >= 2021 GROUP BY year(d)")
    times.expect(
        "SELECT year('2024-03-01'), month(NULL), day_of_week('2024-03-10')", (2024, None, 7)
    )


def test_parts_of_intervals_and_times_of_day(lake):
    lake.agrees(
        """SELECT year(INTERVAL '30 months'), month(INTERVAL '30 months'),
        hour(INTERVAL '30 hours'), minute(TIME '11:12:13'),
        epoch(INTERVAL '13 months 1 day'), epoch_ms(INTERVAL '2 days'),
        hour(TIMESTAMP '2024-01-03 05:00:00' - TIMESTAMP '2024-01-01 00:00:00')"""
    )


def test_a_zone_decides_the_clock_and_the_length_of_a_day(lake):
    instant = datetime(2024, 3, 10, 3, tzinfo=UTC)
    lake.table("zoned", t=pa.array([instant], pa.timestamp("ms", "America/New_York")))
    lake.expect(
        """SELECT day(t), hour(t), strftime(t, '%H:%M %z'),
        date_diff('hour', t, date_add('day', 1, t)) FROM zoned""",
        (9, 22, "22:00 -05", 23),
    )


def test_differences_count_boundaries_or_whole_units(times):
    for function in ["date_diff", "date_sub"]:
        agree_on(times, "times", *(f"{function}('{unit}', t, u)" for unit in UNITS.split()))
    agree_on(times, "times", "datediff('days', d, u)", "date_sub('month', d, DATE '2024-02-29')")
    times.expect("SELECT datediff(DATE '2024-03-01', '2024-02-01')", 29)


def test_date_add_in_each_dialect(times):
    agree_on(times, "times", "date_add(d, n::INT)", "date_add(t, INTERVAL '1 month 2 hours')")
    times.expect(
        """SELECT date_add('month', n, d), dateadd('hour', n, t), date_sub(d, n), add_months(d, n)
        FROM times WHERE n = 1""",
        (date(2024, 2, 29), datetime(2024, 2, 1, 0, 59, 59, 999999))
        + (date(2024, 1, 30), date(2024, 2, 29)),
    )


def test_time_bucket(times):
    widths = ["7 days", "5 months", "1 year", "90 minutes"]
    agree_on(times, "times", *(f"time_bucket(INTERVAL '{width}', t)" for width in widths))
    agree_on(
        times,
        "times",
        "time_bucket(INTERVAL '2 weeks', d)",
        "time_bucket(INTERVAL '1 hour', t, INTERVAL '5 minutes')",
        "time_bucket(INTERVAL '2 months', t, TIMESTAMP '2024-02-15 00:00:00')",
    )


def test_timestamps_from_numbers(lake):
    lake.agrees("SELECT epoch_ms(-1), make_timestamp(9999, 1, 2, 3, 4, 5.5), make_timestamp(7)")
    lake.expect("SELECT from_unixtime(1.5)", datetime(1970, 1, 1, 0, 0, 1, 500000))


def test_strftime_and_strptime(times):
    codes = "%Y %y %m %-m %d %-d %H %I %p %M %S %f %g %a %A %b %B %j %u %w %U %V %G %c %x %X %z é%%"
    full = "'%d/%m/%Y %H:%M:%S.%f'"
    agree_on(times, "times", f"strftime(t, '{codes}')", "strftime('%Y-%m', d)")
    agree_on(times, "times", f"strptime(strftime(t, {full}), {full})")
    cases = [
        ("2024", "%Y"),
        ("10:11", "%H:%M"),
        ("1.5", "%S.%f"),
        ("69", "%y"),
        ("20240102", "%Y%m%d"),
        ("3 march 2024 12:05 AM", "%d %B %Y %I:%M %p"),
        ("2024 060", "%Y %j"),
        ("2024-02-30", "%Y-%m-%d"),
        ("2024 and more", "%Y"),
    ]
    agree_on(times, "times", *(f"try_strptime('{text}', '{form}')" for text, form in cases))
    zoned = value(times, "strptime('2024-01-01 10 +02', '%Y-%m-%d %H %z')")
    assert zoned == datetime(2024, 1, 1, 8, tzinfo=UTC)


def test_date_patterns_of_other_engines(lake):
    time = "TIMESTAMP '2024-03-09 14:05:06'"
    for function, pattern in [
        ("to_char", "YYYY-MM-DD HH24:MI:SS"),
        ("to_char", "%Y-%m-%d %H:%M:%S"),
        ("date_format", "yyyy-MM-dd HH:mm:ss"),
        ("date_format", "%Y-%m-%d %H:%i:%s"),
        ("date_format", "%Y-%m-%d %H:%M:%S"),
    ]:
        assert value(lake, f"{function}({time}, '{pattern}')") == "2024-03-09 14:05:06"


def test_series_of_dates(lake):
    for function in ["generate_series", "range"]:
        for bounds in [
            "DATE '2024-01-31', DATE '2024-04-29', INTERVAL '1 month'",
            "DATE '2024-01-01', TIMESTAMP '2024-01-02 00:00:00', INTERVAL '12 hours'",
            "DATE '9999-12-29', DATE '9999-12-31', INTERVAL '1 day'",
            "DATE '9000-01-01', DATE '2000-01-01', INTERVAL '-1000 years'",
        ]:
            lake.agrees(f"SELECT * FROM {function}({bounds})")


@pytest.mark.parametrize("column", ["s", "d"])
def test_text_and_regular_expressions(words, column):
    calls = [
        "len(_)",
        "strlen(_)",
        "string_split(_, ',')",
        "string_split(_, '')",
        "split(_, ',')[2]",
        "len(str_split(_, ','))",
        "length(str_split(_, ','))",
        "string_split_regex(_, '[0-9]+')",
        "regexp_matches(_, 'b', 'i')",
        "regexp_matches('ABC', _)",
        "regexp_full_match(_, 'A|ABC')",
        "regexp_extract(_, '[0-9]+')",
        "regexp_extract(_, '([a-z])([0-9]{2})', 2)",
        "regexp_extract(_, 'b', 'i')",
        "regexp_extract_all(_, '([a-z])?[0-9]+', 1)",
        "ucase(_)",
        "suffix(_, '3')",
    ]
    agree_on(
        words, "words", *(call.replace("(_", f"({column}").replace(" _", " s") for call in calls)
    )


def test_equal_values_have_one_hash_on_every_node(words):
    words.expect("SELECT count(DISTINCT hash(s)), min(hash(s, 1)) >= 0 FROM words", (5, True))
    words.expect("SELECT count(*) FROM words WHERE hash(s) = hash(d)", 6)
    words.expect("SELECT count(*) FROM words WHERE hash(s) = hash('ABC')", 2)
    for left, right in [("1::TINYINT", "1::DECIMAL(9, 2)"), ("0e0", "-0e0"), ("[1::INT]", "[1]")]:
        assert value(words, f"hash({left}) = hash({right})")
    for left, right in [("1, 2", "2, 1"), ("'ab', ''", "'a', 'b'"), ("{'a': 0}", "{'a': NULL}")]:
        assert value(words, f"hash({left}) <> hash({right})")
    tenths = words.rows("SELECT count(*) FROM range(10000) t(i) GROUP BY hash(i) % 10")
    assert len(tenths) == 10 and all(900 < rows < 1100 for (rows,) in tenths)


def test_if_computes_only_the_branch_that_it_takes(facts):
    facts.agrees("SELECT if(g = 0, -1, 12 / g), if(x > 3, s, 'small') FROM facts")
    facts.expect(
        "SELECT iff(true, 1, 2.5) AS a, iif(NULL, 1, 2) AS b, if(false, 1) AS c", (1, 2, None)
    )


def test_typeof_and_kinds_of_number(facts):
    values = ["id", "s", "d", "m", "[id]", "{'a': s}", "id > 1", "DATE '2024-01-01'"]
    agree_on(facts, "facts", *(f"typeof({sql})" for sql in values))
    agree_on(facts, "facts", "isinf('-inf'::DOUBLE)", "isfinite('nan'::DOUBLE)", "isfinite(x)")


AGGREGATES = [
    "count_if(x > 4)",
    "arg_max(s, k)",
    "arg_min(d, k)",
    "max_by(m, k)",
    "min_by(x, k::VARCHAR)",
    "arg_max([id], k)",
    "quantile_disc(x, 0.3)",
    "quantile_disc(d, 0.5)",
    "quantile_disc(m, [0, 0.75, 1])",
    "quantile_cont(x, [0.25, 0.5])",
    "median(x)",
    "mode(x * 0)",
    "any_value(x * 0)",
]


@pytest.mark.parametrize(
    "clause",
    [
        "",
        "FILTER (WHERE x <> 3)",
        "OVER (PARTITION BY g)",
        "OVER (ORDER BY id)",
        "OVER (PARTITION BY g ORDER BY id ROWS BETWEEN 3 PRECEDING AND 1 PRECEDING)",
        "FILTER (WHERE x <> 3) OVER (ORDER BY id ROWS BETWEEN 2 PRECEDING AND 2 FOLLOWING)",
    ],
)
def test_aggregates(facts, clause):
    calls = [f"{call} {clause}" for call in AGGREGATES] + [f"len(string_agg(s) {clause})"]
    if "OVER" in clause:
        agree_on(facts, "facts", "id", *calls)
    else:
        for rows in ["facts", "facts GROUP BY g", "facts WHERE id + g < 0"]:
            agree_on(facts, rows, *calls)


def test_ordered_aggregates(facts):
    agree_on(
        facts,
        "facts GROUP BY g",
        "percentile_disc(0.3) WITHIN GROUP (ORDER BY x)",
        "percentile_disc(0.3) WITHIN GROUP (ORDER BY s DESC)",
        "mode() WITHIN GROUP (ORDER BY x / 9)",
        "list(x ORDER BY id DESC)",
        "listagg(s, '|' ORDER BY id)",
        "listagg(d ORDER BY d)",
        "string_agg(s, '|' ORDER BY id DESC)",
        "any_value(s ORDER BY id DESC)",
        "string_agg(DISTINCT s, '|' ORDER BY s)",
        "count(DISTINCT (x, s))",
        "count_if(DISTINCT x > 1)",
        "quantile_disc(DISTINCT x, 0.5)",
    )
    facts.expect(
        "SELECT listagg(x, '-') WITHIN GROUP (ORDER BY id) FROM facts WHERE id < 5", "1-4-5"
    )
    facts.agrees(
        "SELECT mode(d), arg_max(id, k + random() / 2) FROM facts WHERE x <> 4 AND id < 14"
    )
    facts.expect("SELECT mode(g), quantile_disc(id, 0.05), arbitrary(id * 0) FROM facts", (0, 2, 0))


@pytest.mark.parametrize(
    "frame", ["CURRENT ROW AND UNBOUNDED FOLLOWING", "2 PRECEDING AND 1 FOLLOWING"]
)
def test_joined_text_keeps_the_order_of_its_window(facts, frame):
    windows = [f"OVER (ORDER BY id {order} ROWS BETWEEN {frame})" for order in ["ASC", "DESC"]]
    agree_on(
        facts, "facts", *(f"{f}(x) {w}" for f in ["listagg", "any_value", "list"] for w in windows)
    )


def test_approximate_aggregates(facts):
    counts = ", ".join(f"approx_count_distinct({sql})" for sql in ["x", "s", "d", "m", "x * 1e0"])
    facts.expect(f"SELECT {counts} FROM facts", (6,) * 5)
    facts.expect("SELECT approx_percentile(id, 0.5) BETWEEN 28 AND 31 FROM facts", True)
    facts.expect("SELECT approx_quantile(id, [0, 1]) FROM facts", [0, 59])


def test_json_paths(lake):
    documents = [
        '{"a": {"b": [1, 2.50, "x\\u00e9\\n", null]}, "c.d": true, "a": 0}',
        ' [10, {"a": "one \\"two\\""}, 123456789012345678901234567890] ',
        '{"a": null}',
        '"text"',
        None,
    ]
    lake.table("docs", j=documents)
    paths = ["'a'", "'c.d'", "1", "-1", "'$'", "'$.a.b[2]'", "'$.a.b[#-1]'", "'$[1].a'", "'/a/b/1'"]
    for operator in ["->", "->>"]:
        agree_on(lake, "docs", *(f"(j {operator} {path})" for path in paths))
    agree_on(
        lake,
        "docs",
        "(j -> 'a' -> 'b' ->> 0)",
        """json_extract_string(j, '$."c.d"')""",
        "json_array_length(j)",
        "json_array_length(j, '$.a.b')",
        "json_keys(j)",
        "json_type(j, '$.a')",
        "json_exists(j, '$.a')",
        "json_valid(j || ']')",
    )
    lake.expect("SELECT count(*) FROM docs WHERE j ->> 'c.d' = 'true'", 1)
    lake.expect(
        """SELECT get_json_object('[[1]]', '$[0]'), json_extract_scalar('[[1]]', '$[0]'),
        get_json_object('{', '$.a'), len(repeat('[', 99999) || repeat(']', 99999) -> 0)""",
        ("[1]", None, None, 199996),
    )


def test_to_json(facts):
    values = ["x", "d", "m", "[x, NULL]", "{'a\"': s, 'b': [x > 1], 'c': DATE '2024-01-02'}"]
    values += ["TIMESTAMP '2024-01-02 03:04:05.5'", "MAP {1: 2.5}"]
    agree_on(facts, "facts WHERE x <> 0 OR x IS NULL", *(f"to_json({sql})" for sql in values))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("year(1)", "year takes (date or timestamp) or (interval), not (BIGINT)"),
        ("hash()", "hash takes (value, ...), not ()"),
        ("if(true)", "if takes (condition, value[, value])"),
        ("date_diff('eon', now(), now())", "date_diff: 'eon' is no unit of time"),
        ("date_add('hour', 1, current_date)", "cast it to TIMESTAMP"),
        ("date_add('year', 9223372036854775807, now())", "out of range"),
        ("epoch_ms(9223372036854775807)", "out of range"),
        ("make_timestamp(2023, 2, 29, 0, 0, 0)", "there is no time 2023-2-29"),
        ("time_bucket(INTERVAL '0 days', now())", "the width must be positive"),
        ("strftime(now(), '%é')", "'%é' is no format code"),
        ("strptime('x', '%Y')", "'x' is no time of the form '%Y'"),
        ("to_char(now(), 'YYYY J')", "not supported from 'J' on"),
        ("regexp_full_match('a', 'a)(b')", "unopened group"),
        ("regexp_extract_all('a', 'a', 1)", "has no group 1"),
        ("'{' -> 'a'", "malformed JSON"),
        ("'[]' -> '$[*]'", "must consist of keys and indexes"),
        ("quantile_disc(1, 2)", "must be a constant from 0 to 1"),
        ("arg_max(1)", "requires 2 arguments"),
    ],
)
def test_errors_name_the_cause(lake, expression, message):
    assert message in lake.error(f"SELECT {expression}")
