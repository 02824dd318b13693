"""Pins the `flightx` command of release 0.1.0: its flags, scripts, dot commands, output formats,
exit codes and demo data.

This file is never edited.
"""

import json
import re
import signal
import subprocess
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from released_support import BINARY, DEADLINE, ENDLESS, Node, Session, environment, output, run

EVERYWHERE = "--memory-limit --spill-dir --spill-limit --tls-cert --tls-key --tls-ca --insecure"
FLAGS = {
    "demo": "--scale --dir --generate-only --listen --ui",
    "sql": "-c --command -f --file --format --workers --connect --listen --ui --data --table",
    "serve": "--listen --advertise --ui --workers -c --command --max-queries --max-queued "
    "--queue-timeout --drain-timeout --data --table --allow-read --allow-write",
    "worker": "--join --listen --advertise --drain-timeout",
}
# Defaults that no test can take, because the port may be in use or the wait is long.
DEFAULTS = {
    "demo": ["[default: 0.1]", "127.0.0.1:8080"],
    "sql": ["127.0.0.1:8080"],
    "serve": ["[default: 127.0.0.1:50051]", "127.0.0.1:8080", "[default: 30s]"],
    "worker": ["[default: 127.0.0.1:0]", "[default: 30s]"],
}

SAMPLE = """SELECT * FROM (VALUES (-1, '=日,"b"|'), (NULL, ''), (300, NULL)) AS t (n, s)"""
PRINTED = {
    "table": """\
┌──────┬──────────┐
│    n │ s        │
├──────┼──────────┤
│   -1 │ =日,"b"| │
│ NULL │          │
│  300 │ NULL     │
└──────┴──────────┘
""",
    "vertical": """\
── row 1 ──
n │ -1
s │ =日,"b"|
── row 2 ──
n │ NULL
s │\x20
── row 3 ──
n │ 300
s │ NULL
── 3 rows ──
""",
    "markdown": '| n | s |\n| ---: | --- |\n| -1 | =日,"b"\\| |\n| NULL |  |\n| 300 | NULL |\n',
    "csv": 'n,s\r\n-1,"=日,""b""|"\r\n,""\r\n300,\r\n',
    "excel-csv": '\ufeffn,s\r\n-1,"\'=日,""b""|"\r\n,""\r\n300,\r\n',
    "json": '[\n{"n":-1,"s":"=日,\\"b\\"|"},\n{"n":null,"s":""},\n{"n":300,"s":null}\n]\n',
    "ndjson": '{"n":-1,"s":"=日,\\"b\\"|"}\n{"n":null,"s":""}\n{"n":300,"s":null}\n',
}
DIGITS = "1234567890123456789.10"
# An expression, its field in CSV, and its value in JSON.
VALUES = [
    ("true", "true", True),
    ("1.0", "1.0", Decimal("1.0")),
    ("'NaN'::DOUBLE", "NaN", "NaN"),
    ("'inf'::DOUBLE", "inf", "Infinity"),
    ("'-inf'::DOUBLE", "-inf", "-Infinity"),
    (f"'{DIGITS}'::DECIMAL(30, 2)", DIGITS, Decimal(DIGITS)),
    ("X'00ff'", "00ff", "00ff"),
    ("DATE '2026-01-02'", "2026-01-02", "2026-01-02"),
    ("TIME '03:04:05'", "03:04:05", "03:04:05"),
    ("TIMESTAMP '2026-01-02 03:04:05.5'", *["2026-01-02T03:04:05.500"] * 2),
    ("TIMESTAMP '2026-01-02 03:04:05' AT TIME ZONE 'UTC'", *["2026-01-02T03:04:05Z"] * 2),
    ("'a' || chr(10) || 'b'", '"a\nb"', "a\nb"),
    ("[1, NULL]", '"[1, NULL]"', [1, None]),
    ("named_struct('x', 1)", "{x: 1}", {"x": 1}),
    ("MAP {'k': 1}", "{k: 1}", {"k": 1}),
]


@pytest.fixture(scope="module")
def node():
    with Node("serve", "-c", "CREATE VIEW pets AS SELECT 1 AS id") as node:
        yield node


@pytest.fixture
def sql(node):
    return ["sql", "--connect", node.url]


def numbers(text):
    return [json.loads(line)["n"] for line in text.splitlines()]


def test_the_version():
    assert re.match(r"flightx \d+\.\d+\.\d+", output("--version"))
    assert output("-V") == output("--version")


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    text = " ".join(output(command, "--help").split())
    assert {*FLAGS[command].split(), *EVERYWHERE.split()} <= set(re.findall(r"-[-\w]+", text))
    assert [default for default in DEFAULTS[command] if default not in text] == []


@pytest.mark.parametrize("name", PRINTED)
def test_formats(sql, name):
    assert output(*sql, "--format", name, "-c", SAMPLE) == PRINTED[name]


def test_the_default_format_is_a_table_and_a_plan_is_bare(sql):
    assert output(*sql, "-c", SAMPLE) == PRINTED["table"]
    assert "fragments" in json.loads(output(*sql, "-c", "EXPLAIN (FORMAT JSON) SELECT 1"))


def test_results_follow_one_another_even_if_empty(sql):
    script = "SELECT 1 AS n WHERE false; SET flightx.drivers = 1; SELECT 2 AS n"
    assert output(*sql, "--format", "CSV", "-c", script) == "n\r\nn\r\n2\r\n"
    assert "".join(output(*sql, "--format", "json", "-c", script).split()) == '[][{"n":2}]'
    source = pa.BufferReader(run(*sql, "--format", "arrow", "-c", script).stdout)
    tables = [pa.ipc.open_stream(source).read_all() for _ in range(2)]
    assert [table.to_pydict() for table in tables] == [{"n": []}, {"n": [2]}]


def test_values_in_csv_and_json(sql):
    query = "SELECT " + ", ".join(f"{value[0]} AS c{n}" for n, value in enumerate(VALUES))
    _, line, _ = output(*sql, "--format", "csv", "-c", query).split("\r\n")
    assert line == ",".join(field for _, field, _ in VALUES)
    [row] = json.loads(output(*sql, "--format", "json", "-c", query), parse_float=Decimal)
    assert list(row.values()) == [value for _, _, value in VALUES]


def test_json_renames_a_second_column_of_one_name(sql):
    query = "SELECT * FROM (SELECT 1 AS a) x, (SELECT 2 AS a) y"
    assert json.loads(output(*sql, "--format", "ndjson", "-c", query)) == {"a": 1, "a_1": 2}


def test_inputs_run_in_order_in_one_session(sql, tmp_path):
    (tmp_path / "a.sql").write_text("\ufeffSELECT 1 AS n;\r\nPREPARE p AS SELECT 5 AS n", "utf-8")
    (tmp_path / "b.sql").write_text("SELECT 4 AS n", "utf-16")
    inputs = ["-f", "a.sql", "-c", "-- two\nSELECT 2 AS n", "-f", "-", "--file", "b.sql"]
    inputs += ["--command", "EXECUTE p", "--format=ndjson"]
    assert numbers(output(*sql, *inputs, stdin=b"SELECT 3 AS n", cwd=tmp_path)) == [1, 2, 3, 4, 5]


def test_only_a_bare_semicolon_ends_a_statement(sql):
    script = rb"""SELECT ';''' AS n; -- ;
        SELECT E'\';' AS n /* ; /* ; */ ; */;; SELECT $x$;$x$ AS n FROM (SELECT 1 AS ";")"""
    assert numbers(output(*sql, "--format", "ndjson", stdin=script)) == [";'", "';", ";"]


@pytest.mark.parametrize(
    "spellings",
    [
        ".help .format .maxrows .timer .tables .describe .read .quit",
        r"\? \format \maxrows \timing \dt \d \i \q",
        r".h .FORMAT .maxrows .timing \d \describe \read .exit",
    ],
)
def test_dot_commands(sql, tmp_path, spellings):
    (tmp_path / "a b.sql").write_text("SELECT 7 AS n")
    arguments = ["", "ndjson", "0", "on", "", "pets", "'a b.sql'", ""]
    lines = [*map(" ".join, zip(spellings.split(), arguments, strict=True)), "SELECT 8 AS n"]
    printed = output(*sql, stdin="\n".join(lines).encode(), cwd=tmp_path)
    table, column, read = map(json.loads, printed.splitlines())
    assert list(table.items())[:3] == [
        ("table_schema", "public"),
        ("table_name", "pets"),
        ("table_type", "VIEW"),
    ]
    assert (column["column_name"], read) == ("id", {"n": 7})


def test_the_first_failure_ends_the_run_with_1(sql, tmp_path):
    (tmp_path / "a.sql").write_text("SELECT 1 AS n;\nSELECT nothing;\nSELECT 3 AS n;")
    done = run(*sql, "--format", "ndjson", "-f", "a.sql", cwd=tmp_path)
    assert (done.returncode, numbers(done.stdout)) == (1, [1])
    assert done.stderr.startswith(b"error:") and b"a.sql:2" in done.stderr
    done = run(*sql, "-c", "SELECT 1", "-f", "missing.sql", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, b"")


def test_a_node_that_cannot_start_exits_with_1(node, tmp_path):
    assert run("serve", "--listen", node.url.removeprefix("grpc://")).returncode == 1
    assert run("sql", "--table", f"t={tmp_path}/missing.parquet").returncode == 1
    assert run("serve", "--listen", "127.0.0.1:0", "-c", "SELEC 1").returncode == 1


@pytest.mark.parametrize(
    "line",
    [
        "dance",
        "sql --dance",
        "sql --format dance",
        "sql --workers many",
        "sql --memory-limit plenty",
        "sql --table =",
        "sql --tls-cert cert.pem",
    ],
)
def test_wrong_usage_exits_with_2(line):
    done = run(*line.split())
    assert (done.returncode, done.stdout) == (2, b"") and done.stderr


@pytest.mark.parametrize("how, code", [(None, 0), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_exit_codes_when_the_reader_leaves_or_a_signal_comes(sql, how, code):
    command = [BINARY, *sql, "--format", "csv", "-c", ENDLESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        try:
            assert process.stdout.readline() == b"value\r\n"
            if how:
                process.send_signal(how)
            else:
                process.stdout.close()
            assert process.wait(DEADLINE) == code
        finally:
            process.kill()


def test_an_embedded_cluster_makes_tables_and_has_its_users_rights(tmp_path):
    names = ["trips.snappy.parquet", "lake/a.parquet", "lake/b/x.parquet", "hive/k=1/x.parquet"]
    for n, name in enumerate([*names, "other/c.parquet", "other/d.parquet"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"n": [n]}), tmp_path / name)
    flags = "trips.snappy.parquet --data lake --data hive --table c=other/c*.parquet --workers 1"
    flags += " --memory-limit 0.5G --spill-dir . --spill-limit 1gb --format ndjson"
    script = [f"SELECT n FROM {table}" for table in ["trips", "a", "b", "hive", "c", "'out/'"]]
    copy = "COPY (SELECT * FROM 'other/d.parquet') TO 'out/'"
    printed = output("sql", *flags.split(), "-c", copy, "-c", ";".join(script), cwd=tmp_path)
    count, rest = printed.split("\n", 1)
    assert (json.loads(count), numbers(rest)) == ({"count": 1}, [0, 1, 2, 3, 4, 5])


def test_standard_input_is_a_conversation_that_clients_can_join():
    with Node("sql", "--format", "ndjson", "--ui", "127.0.0.1:0") as node:
        node.process.stdin.write(b"CREATE EXCHANGE e AS SELECT 7 AS n; SELECT 1 AS n;\n")
        node.process.stdin.flush()
        assert numbers(node.process.stdout.readline()) == [1]
        with Session(node.url) as session:
            assert session.read("e/0").to_pydict() == {"n": [7]}
        assert node.api("/api/cluster")["workers"] == 2
        node.process.stdin.close()
        assert node.process.wait(DEADLINE) == 0


def test_the_demo_data_goes_to_the_cache_and_is_kept(tmp_path):
    generate = ["demo", "--scale", "1e-3", "--generate-only"]
    folder = tmp_path / "flightx/tpch-0.001"
    assert output(*generate, env={"XDG_CACHE_HOME": str(tmp_path)}) == f"{folder}\n"
    assert output(*generate, "--dir", folder) == f"{folder}\n"
    sizes = {"region": 5, "nation": 25, "supplier": 10, "customer": 150, "part": 200}
    sizes |= {"partsupp": 800, "orders": 1500, "lineitem": 6005}
    script = ";".join(f"SELECT count(*) AS n FROM {table}" for table in sizes)
    printed = output("sql", "--data", folder, "--format", "ndjson", "-c", script)
    assert numbers(printed) == list(sizes.values())
