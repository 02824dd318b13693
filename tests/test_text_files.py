"""CSV and JSON as people save them: the clean file's result, or a message that names the cause."""

import csv
import gzip
import io
import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from one_statement import query, run

CLEAN = 'id,name,day,price\n1,Zoë,2024-01-31,1234.5\n2,"a ""b"", c\nd",2024-03-04,\n'
ROWS = [(1, "Zoë", date(2024, 1, 31), 1234.5), (2, 'a "b", c\nd', date(2024, 3, 4), None)]
LINES = CLEAN.replace("c\nd", "c\0d").splitlines()


def joined(lines, end="\n"):
    return end.join(lines).replace("\0", "\n") + end


def rewritten(text=CLEAN, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(csv.reader(io.StringIO(text)))
    return out.getvalue()


def dated(first, second):
    return CLEAN.replace("2024-01-31", first).replace("2024-03-04", second)


@pytest.fixture
def put(lake):
    def put(name, content):
        path = lake.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return f"'{path}'"

    return put


SAME = {
    "clean": CLEAN,
    "byte order mark": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": joined(LINES, "\r\n"),
    "CR": CLEAN.replace("\n1,", "\r1,").replace("\n2,", "\r2,"),
    "no last line end": CLEAN.rstrip("\n"),
    "semicolons": rewritten(delimiter=";"),
    "tabs": rewritten(delimiter="\t"),
    "bars": rewritten(delimiter="|"),
    "all in quotes": rewritten(quoting=csv.QUOTE_ALL),
    "Excel's first line": "sep=;\n" + rewritten(delimiter=";"),
    "decimal comma": rewritten(delimiter=";").replace("1234.5", "1.234,5"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "empty rows": joined(["", LINES[0], "", LINES[1], ",,,", "  ", LINES[2], "", ",,,"]),
    "a separator at each end": joined([line + "," for line in LINES]),
    "spaces": CLEAN.replace("id,name", "id , name").replace(",1234.5", ", 1234.5 "),
    "day first": dated("31/01/2024", "04/03/2024"),
    "month first": dated("1/31/2024", "3/4/2024"),
    "dotted dates": dated("31.01.2024", "04.03.2024"),
    "named months": dated("31 Jan 2024", "4 March 2024"),
    "gzip": gzip.compress(CLEAN.encode()),
    "gzip in two parts": gzip.compress(CLEAN[:30].encode()) + gzip.compress(CLEAN[30:].encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("form", SAME)
def test_a_csv_as_people_save_it_gives_the_clean_result(lake, put, form):
    name = {"gzip": "a.csv.gz", "zstd": "a.CSV.zst"}.get(form, "a.csv")
    sql = f"SELECT * FROM {put(name, SAME[form])}"
    assert lake.run(sql).column_names == ["id", "name", "day", "price"]
    assert lake.rows(sql) == ROWS
    assert (
        ("keep_empty_rows" in lake.warnings(sql))
        if form == "empty rows"
        else not lake.warnings(sql)
    )


# The file, what the message must say, and the option that settles it.
AMBIGUOUS = {
    "title": ("Sales\n\n" + CLEAN, ["line 1", "title", "skip => 2"], "skip => 2"),
    "padded title": ("Sales,,,\n" + CLEAN, ["title", "skip => 1"], "skip => 1"),
    "details": ("By,me\nOn,Monday\n" + CLEAN, ["title", "skip => 2"], "skip => 2"),
    "encoding": (CLEAN.encode("cp1252"), ["line 2", "encoding =>"], "encoding => 'windows-1252'"),
    "UTF-16 unmarked": (CLEAN.encode("utf-16le"), ["encoding =>"], "encoding => 'utf-16le'"),
    "no header": (joined(LINES[1:]), ["line 1", "header => false"], "header => false"),
    "backslashes": (CLEAN.replace('""', '\\"'), ["line 3", "escape =>"], "escape => '\\'"),
    "short row": (CLEAN[:-2], ["line 3", "3 fields", "null_padding"], "null_padding => true"),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_an_ambiguous_csv_names_the_cause_and_the_option(lake, put, form):
    content, causes, option = AMBIGUOUS[form]
    path = put("a.csv", content)
    message = lake.error(f"SELECT * FROM {path}")
    assert [cause for cause in [path, *causes] if cause not in message] == [], message
    assert lake.rows(f"SELECT * FROM read_csv({path}, {option})") == ROWS


def test_day_and_month_are_never_guessed(lake, put):
    path = put("a.csv", "day,n\n01/01/2024,1\n03/04/2024,2\n")
    message = lake.error(f"SELECT * FROM {path}")
    assert "line 3: '03/04/2024' in column 'day'" in message and "dateformat =>" in message
    for form, day in [("%d/%m/%Y", date(2024, 4, 3)), ("%m/%d/%Y", date(2024, 3, 4))]:
        lake.expect(f"SELECT max(day) FROM read_csv({path}, dateformat => '{form}')", day)
    timed = put("c.csv", "at\n03/04/2024 10:00 +0200\n")
    found = f"SELECT at FROM read_csv({timed}, dateformat => '%d/%m/%Y %H:%M %z')"
    lake.expect(found, datetime(2024, 4, 3, 8, tzinfo=UTC))
    told = put("b.csv", "day,other\n03/04/2024,12/31/2024\n")
    lake.expect(f"SELECT day FROM {told}", date(2024, 3, 4))


def test_types_keep_every_digit(lake, put):
    columns = {
        "zip": ["00501", "10001"],
        "id": ["12345678901234567890", "1"],
        "phone": ["+4912345", "+15550100"],
        "exact": ["9007199254740993", "0.5"],
        "code": ["12E3", "0e830400451993494058024219903391"],
        "far": ["9999-12-31 23:59:59.9999999", "2024-01-01 00:00:00"],
        "big": [2**63 - 1, -1],
        "flag": [True, False],
        "ratio": [1e-3, float("inf")],
        "at": [datetime(2024, 1, 2, 3, 4, 5, 6), datetime(2024, 1, 2)],
        "zoned": [datetime(2024, 1, 2, tzinfo=UTC)] * 2,
    }
    lines = [columns, *zip(*columns.values(), strict=True)]
    path = put("a.csv", joined(",".join(map(str, line)) for line in lines))
    assert lake.run(f"SELECT * FROM {path}").to_pydict() == columns
    numbers = put("a.ndjson", '{"id": 12345678901234567890123, "zip": "00501", "n": "7"}')
    lake.expect(f"SELECT * FROM {numbers}", ("12345678901234567890123", "00501", "7"))


def test_a_column_that_is_text_for_one_value_says_so(lake, put):
    path = put("a.csv", "n,price\n1,2.5\n2,n/a\n3,4\n")
    warning = lake.warnings(f"SELECT * FROM {path}")
    assert "line 3: column 'price' is read as text" in warning and "nullstr => 'n/a'" in warning
    lake.expect(f"SELECT sum(price) FROM read_csv({path}, nullstr => 'n/a')", 6.5)
    dollars = put("c.csv", "n,price\n1,$2.50\n")
    assert "take the unit off" in lake.warnings(f"SELECT * FROM {dollars}")
    points = put("d.csv", "n;price\n1;1.234\n2;950\n")
    assert "between thousands" in lake.warnings(f"SELECT * FROM {points}")
    commas = put("b.csv", 'n,price\n1,"1,234"\n')
    assert "decimal_separator" in lake.warnings(f"SELECT * FROM {commas}")
    lake.expect(f"SELECT price FROM read_csv({commas}, decimal_separator => ',')", 1.234)
    lake.expect(f"SELECT price FROM read_csv({commas}, decimal_separator => '.')", 1234)


LONG = 50_000
PAD = "x" * 100


@pytest.mark.parametrize("late", ["1.5", "007", "oops"])
@pytest.mark.parametrize("extension", ["csv", "ndjson"])
def test_a_late_value_that_does_not_fit_gives_its_place_and_the_remedy(lake, put, late, extension):
    values = [*range(LONG), late]
    if extension == "csv":
        text = joined(["n,pad", *(f"{n},{PAD}" for n in values)], "\r\n")
    else:
        text = joined(["", *(json.dumps({"n": n, "pad": PAD}) for n in values)])
    path = put(f"a.{extension}", text)
    message = lake.error(f"SELECT sum(n) FROM {path}")
    assert f"{path}, line {LONG + 2}: '{late}' in column 'n' does not fit BIGINT" in message
    assert "types => {'n': 'VARCHAR'}" in message
    function = "read_csv" if extension == "csv" else "read_json"
    declared = f"{function}({path}, types => {{'n': 'VARCHAR'}})"
    lake.expect(f"SELECT count(*) FROM {declared} WHERE n = '{late}'", 1)


def test_a_large_csv_is_read_in_parts_though_its_values_have_line_breaks(lake, put):
    rng = random.Random(1)
    pieces = ["\n", "\r\n", '"', ",", "7,text,8\n", "é", PAD]
    texts = ["." + "".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(90_000)]
    out = io.StringIO()
    csv.writer(out).writerows([("n", "text"), *enumerate(texts)])
    path = put("a.csv", out.getvalue())
    assert lake.run(f"SELECT text FROM {path} ORDER BY n")["text"].to_pylist() == texts
    plan = json.loads(lake.rows(f"EXPLAIN (ANALYZE, FORMAT JSON) SELECT max(n) FROM {path}")[0][0])
    assert sum(task["input_rows"] > 0 for task in plan["fragments"][-1]["stats"]["task_stats"]) > 1


def test_a_cut_that_cannot_be_placed_is_an_error(lake, put):
    lines = "".join(f"{n},{PAD}\n" for n in range(15_000))
    path = put("a.csv", f'n,text\n{lines}1,"{lines * 4}"\n')
    assert "parallel => false" in lake.error(f"SELECT count(*) FROM {path}")
    lake.expect(f"SELECT count(*) FROM read_csv({path}, parallel => false)", 15_001)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", 'a,b\n1,x\n2,"open\n3,y\n', "line 3: a quote in the row"),
        ("a.csv", "a,b\n1,x\n2,x\n3,x,y\n", "line 4: the row has 3 fields"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cut off"),
        ("a.csv", 'a\n"' + "x" * (17 << 20), "16 MiB"),
        ("a.json", '{"a": 1}\n{"a": \n', "line 2: the object"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "line 1: the array"),
        ("a.json", '{"a": 1}\n{"a": tru}\n', "line 2: the row is not valid JSON"),
        ("a.json", '{"a": 1}\n[1]\n', "line 2: each row"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_broken_file_is_named(lake, put, name, content, cause):
    path = put(name, content)
    message = lake.error(f"SELECT * FROM {path}")
    assert path in message and cause in message, message


OBJECTS = [
    {"id": 1, "user": {"name": "Zoë", "tags": ["a", "b"]}, "odd": {"k": [1, "x"]}},
    {"user": {"age": 2.5, "tags": []}, "id": 2, "odd": 7},
]


@pytest.mark.parametrize(
    "text",
    [
        joined(map(json.dumps, OBJECTS)),
        "\ufeff" + joined(["", *map(json.dumps, OBJECTS), " "], "\r\n"),
        json.dumps(OBJECTS, indent=2),
    ],
    ids=["lines", "Windows", "array"],
)
def test_json_has_lists_and_structs(lake, put, text):
    lake.expect(
        f"SELECT * FROM {put('a.json', text)}",
        (1, {"name": "Zoë", "tags": ["a", "b"], "age": None}, '{"k":[1,"x"]}'),
        (2, {"name": None, "tags": [], "age": 2.5}, "7"),
    )


def test_a_late_key_is_not_dropped_in_silence(lake, put):
    rows = [{"n": n, "pad": PAD} for n in range(15_000)] + [{"n": 0, "new": True}]
    path = put("a.ndjson", joined(map(json.dumps, rows)))
    assert "line 15001: the rows before have no key 'new'" in lake.error(f"SELECT n FROM {path}")
    for option in ["sample_size => -1", "types => {'new': 'BOOLEAN'}"]:
        lake.expect(f"SELECT count(new) FROM read_json({path}, {option})", 1)
    lake.expect(f"SELECT count(n) FROM read_json({path}, ignore_new_keys => true)", 15_001)


def test_the_files_of_a_folder_are_united_by_name(lake, put):
    put("t/day=2024-01-01/a.csv", "zip,n\n501,1\n")
    put("t/day=2024-01-02/b.csv.gz", gzip.compress(b"N;Zip;more\n2.5;00502;x\n"))
    put("t/day=2024-01-02/empty.csv", "")
    rows = [("501", 1, None, date(2024, 1, 1)), ("00502", 2.5, "x", date(2024, 1, 2))]
    for source in ["t", "t/*/*.csv*"]:
        lake.expect(f"SELECT * FROM '{lake.folder / source}'", *rows)
    walk = f"SELECT n FROM '{lake.folder}/t' t JOIN r ON t.n = r.k + 1.5"
    lake.expect(f"WITH RECURSIVE r (k) AS (SELECT 1.0 UNION ALL {walk}) SELECT k FROM r", 1, 2.5)
    put("t/day=2024-01-01/a.csv", "zip,n\n501,1\n7,10\n")
    lake.expect(f"SELECT count(*), sum(n) FROM '{lake.folder}/t'", (3, 13.5))


def test_declared_columns(lake, put):
    path = put("a.txt", "007|1.50|x\n")
    columns = "(id INT, price DECIMAL(5, 2), note VARCHAR)"
    options = "OPTIONS (has_header false, delimiter '|')"
    lake.run(f"CREATE EXTERNAL TABLE declared {columns} STORED AS CSV LOCATION {path} {options}")
    lake.expect("SELECT id, price, note FROM declared", (7, Decimal("1.50"), "x"))
    put("a.txt", "7|1.50|x\nseven|1|y\n")
    assert "line 2: 'seven' in column 'id'" in lake.error("SELECT id FROM declared")
    lake.run("DROP TABLE declared")
    assert "Did you mean 'delimiter'" in lake.error(
        f"SELECT * FROM read_csv({path}, delimter => 1)"
    )


@pytest.mark.parametrize(
    ("text", "row"),
    [("1,a;b;c\n" * 2, (1, "a;b;c")), ("1,5;2,5\n" * 2, (1.5, 2.5)), ('1, "a"\n' * 2, (1, "a"))],
)
def test_of_two_separators_the_one_that_gives_types_wins(lake, put, text, row):
    lake.expect(f"SELECT * FROM read_csv({put('a.csv', text)}, header => false)", row, row)


def test_one_file_read_in_two_ways_in_one_query(lake, put):
    path = put("a.csv", "n\n1\n")
    lake.expect(
        f"SELECT a.n, b.column0 FROM {path}, read_csv({path}, header => false) b",
        (1, "n"),
        (1, "1"),
    )


def test_text_files_obey_the_rules_of_access(lake):
    assert "not allowed" in lake.error("SELECT * FROM read_csv('/etc/passwd', delimiter => ':')")


def test_a_text_file_in_a_data_folder_displaces_nothing(tmp_path):
    pq.write_table(pa.table({"n": [1]}), tmp_path / "Trips.parquet")
    pq.write_table(pa.table({"n": [2]}), tmp_path / "disguised.csv")
    for name in ["trips.csv", "zones.csv", "named.csv", "made.csv"]:
        (tmp_path / name).write_text("n\n3\n")
    (tmp_path / "broken.json").write_text("{")
    args = ["--data", tmp_path, "--table", f"named={tmp_path}/Trips.parquet"]
    args += ["-c", "CREATE VIEW made AS SELECT 4 AS n"]
    each = ", ".join(
        f"(SELECT n FROM {name}) AS {name}" for name in ["trips", "zones", "named", "made"]
    )
    sql = f'SELECT {each}, (SELECT n FROM "disguised.csv") AS disguised'
    assert query(sql, *args).to_pylist() == [
        {"trips": 1, "zones": 3, "named": 1, "made": 4, "disguised": 2}
    ]
    warnings = run("SELECT 1", *args).stderr.decode()
    assert all(name in warnings for name in ["trips.csv", "named.csv", "broken.json"])
    assert query("SELECT n FROM zones", tmp_path / "zones.csv")["n"].to_pylist() == [3]
