"""The `flightx` command in scripts and pipes: inputs, formats, errors, signals and the demo."""

import csv
import io
import json
import re
import signal
import socket
import subprocess
from contextlib import contextmanager
from decimal import Decimal
from subprocess import DEVNULL, PIPE
from threading import Timer

import duckdb
import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from support import BINARY, DEADLINE_SECONDS

FORMATS = ["table", "vertical", "csv", "excel-csv", "json", "ndjson", "markdown", "arrow"]
ENDLESS = "SELECT value FROM range(1000000000000)"
SMALL_BUFFERS = (
    "SET flightx.output_buffer_size = '64KiB'; SET flightx.exchange_buffer_size = '64KiB';"
)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ["FLIGHTX_TOKEN", "FLIGHTX_CLUSTER_TOKEN", "FLIGHTX_LOG"]:
        monkeypatch.delenv(name, raising=False)


def run(*args, stdin=b""):
    return subprocess.run(
        [BINARY, *map(str, args)], input=stdin, capture_output=True, timeout=DEADLINE_SECONDS
    )


def output(*args, stdin=b""):
    done = run(*args, stdin=stdin)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout


def rows(*args, stdin=b""):
    lines = output("sql", "--format", "ndjson", *args, stdin=stdin).splitlines()
    return [json.loads(line) for line in lines]


def error(*args, code=1):
    done = run(*args)
    assert (done.returncode, done.stdout) == (code, b"")
    assert b"panicked" not in done.stderr
    return done.stderr.decode()


@contextmanager
def started(*args, stdin=DEVNULL):
    """A process that is killed at the deadline, so that no read from it can hang."""
    with subprocess.Popen([BINARY, *args], stdin=stdin, stdout=PIPE, stderr=PIPE) as process:
        deadline = Timer(DEADLINE_SECONDS, process.kill)
        deadline.start()
        try:
            yield process
        finally:
            deadline.cancel()
            process.kill()


def logged(process, pattern):
    for line in process.stderr:
        if found := re.search(pattern, line.decode()):
            return found[1]
    raise AssertionError(f"the process ended without printing {pattern}")


def test_statements_and_files_run_in_order_in_one_session(tmp_path):
    (tmp_path / "two.sql").write_text("SELECT n + 1 AS n FROM v")
    assert rows(
        *("-c", "CREATE VIEW v AS SELECT 1 AS n; SET flightx.drivers = '1'; SELECT n FROM v"),
        *("-f", "two.sql", "-c", "-- a comment first\nSELECT 3 AS n", "-f", "-"),
        stdin=b"SELECT 4 AS n",
    ) == [{"n": 1}, {"n": 2}, {"n": 3}, {"n": 4}]


def test_each_way_to_name_a_table(tmp_path):
    (tmp_path / "lake").mkdir()
    for number, path in enumerate(["bare.parquet", "other.parquet", "lake/found.parquet"]):
        pq.write_table(pa.table({"n": [number]}), path)
    query = "SELECT * FROM bare UNION ALL SELECT * FROM named UNION ALL SELECT * FROM found"
    tables = ["bare.parquet", "--table", "named=other.parquet", "--data", "lake"]
    assert rows(*tables, "-c", f"{query} ORDER BY n") == [{"n": 0}, {"n": 1}, {"n": 2}]
    assert rows("-c", "SELECT * FROM 'lake/*.parquet'") == [{"n": 2}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_script_as_windows_saves_it(tmp_path, encoding):
    script = (
        "\ufeff-- it's a title;\r\nSELECT 'é;😀' AS s; /* a /* nested; */ comment; */\r\n"
        'SELECT $$;$$ AS "a;b" -- no semicolon'
    ).encode(encoding)
    (tmp_path / "script.sql").write_bytes(script)
    assert rows("-f", "script.sql") == rows(stdin=script) == [{"s": "é;😀"}, {"a;b": ";"}]


def test_a_script_that_cannot_be_read_stops_the_run_before_it_starts(tmp_path):
    (tmp_path / "latin.sql").write_bytes("SELECT 1;\nSELECT 'café';".encode("latin-1"))
    assert "latin.sql:2: byte 0xE9" in error("sql", "-c", "SELECT 1", "-f", "latin.sql")
    assert "cannot read gone.sql" in error("sql", "-c", "SELECT 1", "-f", "gone.sql")


def test_the_first_error_ends_the_run_and_shows_its_place(tmp_path):
    (tmp_path / "a.sql").write_text(
        "SELECT 1 AS n;\n\nSELECT 2,\n  amuont FROM (SELECT 1 AS amount);\nSELECT 3 AS n;"
    )
    done = run("sql", "--format", "csv", "-f", "a.sql")
    assert (done.returncode, done.stdout) == (1, b"n\r\n1\r\n")
    message, place = done.stderr.decode().split("\n --> ")
    assert message == "error: column 'amuont' not found. Did you mean 'amount'?"
    assert place == "a.sql:4:3\n4 |   amuont FROM (SELECT 1 AS amount);\n  |   ^\n"


def test_a_script_that_reads_itself_is_stopped(tmp_path):
    (tmp_path / "loop.sql").write_text(".read loop.sql\n")
    assert "does loop.sql read itself?" in error("sql", "-f", "loop.sql")


def test_everyday_faults_name_their_cause(tmp_path):
    (tmp_path / "damaged.parquet").write_bytes(b"PAR1 and then nothing")
    assert "gone.parquet" in error("sql", "gone.parquet", "-c", "SELECT * FROM gone")
    assert "damaged.parquet" in error("sql", "-c", "SELECT * FROM 'damaged.parquet'")
    assert "batch_size" in error("sql", "-c", "SET datafusion.execution.batch_size = 0")
    assert "page_size" in error("sql", "-c", "SET flightx.page_size = 'large'")
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{bound_but_deaf.getsockname()[1]}"
        assert place in error("sql", "--connect", f"grpc://{place}", "-c", "SELECT 1")
        assert place in error("serve", "--listen", place)


@pytest.mark.parametrize(
    ("args", "hint"),
    [
        ("sql --format xml", "ndjson"),
        ("sql --table nameless", "NAME=PATH"),
        ("sql report.sql", "-f"),
        ("sql --workers 0", "--listen"),
        ("sql --connect nowhere --workers 2", "--workers"),
        ("serve --memory-limit plenty", "plenty"),
        ("serve --tls-cert cert.pem", "--tls-key"),
        ("worker", "--join"),
        ("demo --scale 0", "0.001"),
    ],
)
def test_wrong_usage_exits_with_2(args, hint):
    assert hint in error(*args.split(), code=2)


def test_other_programs_read_back_the_same_values():
    texts = ["plain", "", None, 'a,"b"\r\nc', "日本 \x1b[2J", "=1+1"]
    table = pa.table({"n": range(len(texts)), "text": texts})
    pq.write_table(table, "t.parquet")

    def printed(form):
        return output("sql", "t.parquet", "--format", form, "-c", "SELECT * FROM t ORDER BY n")

    def cells(data):
        return [row[1] for row in csv.reader(io.StringIO(data.decode(), newline=""))][1:]

    assert json.loads(printed("json")) == table.to_pylist()
    assert pa.ipc.open_stream(printed("arrow")).read_all().to_pylist() == table.to_pylist()
    exact, excel = printed("csv"), printed("excel-csv")
    assert exact.startswith(b'n,text\r\n0,plain\r\n1,""\r\n2,\r\n')
    assert cells(exact) == [text or "" for text in texts]
    assert excel.startswith(b"\xef\xbb\xbfn,text") and cells(excel)[-1] == "'=1+1"


def test_json_is_valid_for_awkward_values():
    query = """SELECT 'NaN'::double AS nan, X'00ff' AS bytes, [1, NULL] AS list,
        named_struct('x', '-inf'::double) AS struct, map([1], ['one']) AS map,
        '12345678901234567890.12'::decimal(30, 2) AS exact, a.k, b.k
        FROM (SELECT 1 AS k) a, (SELECT 2 AS k) b"""
    printed = output("sql", "--format", "json", "-c", query)
    assert json.loads(printed, parse_float=Decimal, parse_constant=pytest.fail) == [
        {
            "nan": "NaN",
            "bytes": "00ff",
            "list": [1, None],
            "struct": {"x": "-Infinity"},
            "map": {"1": "one"},
            "exact": Decimal("12345678901234567890.12"),
            "k": 1,
            "k_1": 2,
        }
    ]


def test_a_table_in_a_pipe_is_never_cut_and_a_plan_is_bare():
    table = output("sql", "-c", "SELECT value, repeat('x', 300) AS s FROM range(2500)").decode()
    assert table.count("x" * 300) == 2500 and table.endswith("┘\n")
    assert output("sql", "-c", "EXPLAIN SELECT 1").startswith(b"Fragment 0 [SINGLE]")


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_streams_and_ends_quietly_when_the_pipe_closes(form):
    with started("sql", "--format", form, "-c", ENDLESS) as process:
        assert len(process.stdout.read(100_000)) == 100_000
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize("form", ["table", "json", "arrow"])
def test_a_result_that_fails_midway_does_not_look_whole(form):
    query = "SELECT value, 1 / (100000 - value) AS q FROM range(200000)"
    done = run("sql", "--format", form, "-c", SMALL_BUFFERS + query)
    assert done.returncode == 1 and b"zero" in done.stderr
    assert len(done.stdout) > 10_000
    if form == "arrow":
        with pytest.raises((pa.ArrowInvalid, OSError)):
            pa.ipc.open_stream(done.stdout).read_all()
    else:
        assert "└" not in done.stdout.decode() and b"]" not in done.stdout


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_a_run_that_is_stuck_on_its_reader(sent, code):
    with started("sql", "--format", "csv", "-c", ENDLESS) as process:
        assert process.stdout.readline() == b"value\r\n"
        process.send_signal(sent)
        assert process.wait() == code


def test_a_flight_client_reads_an_exchange_made_on_an_open_standard_input():
    with started("sql", "--listen", "127.0.0.1:0", "--format", "csv", stdin=PIPE) as process:
        url = logged(process, r"^listening on (\S+)")
        process.stdin.write(b"CREATE EXCHANGE e AS SELECT 7 AS n; SELECT 1 AS made;\n")
        process.stdin.flush()
        assert b"made\r\n" in process.stdout
        with flight.connect(url) as client:
            assert client.do_get(flight.Ticket(b"e/0")).read_all().to_pylist() == [{"n": 7}]
        process.stdin.close()
        assert process.wait() == 0


def test_serve_is_ready_only_after_its_statements_and_takes_a_worker(cluster):
    server = cluster.serve("--workers", "0", "-c", "CREATE VIEW v AS SELECT 42 AS n")
    jdbc = f"jdbc:arrow-flight-sql://127.0.0.1:{server.port}?useEncryption=false"
    assert server.logged(r"JDBC URL: (\S+)") == jdbc
    worker = cluster.worker(server)
    [listed] = rows("--connect", server.url, "-c", "SHOW WORKERS")
    assert listed["url"] == worker.url
    assert rows("--connect", server.url, "-c", "SELECT * FROM v") == [{"n": 42}]
    worker.process.terminate()
    assert worker.process.wait(DEADLINE_SECONDS) == 0
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(DEADLINE_SECONDS) == 0


def test_serve_does_not_come_up_when_a_statement_fails():
    message = error("serve", "--listen", "127.0.0.1:0", "-c", "SELECT * FROM nowhere")
    assert "nowhere" in message and "listening" not in message


@contextmanager
def draining_under(cluster, query):
    server = cluster.serve("--drain-timeout", "1h")
    connect = ["sql", "--connect", server.url, "--format", "csv"]
    with started(*connect, "-c", SMALL_BUFFERS + query) as client:
        assert client.stdout.readline() == b"value\r\n"
        server.process.terminate()
        server.logged("draining")
        yield server.process, client


def test_sigterm_lets_a_running_query_finish(cluster):
    with draining_under(cluster, "SELECT value FROM range(3000000)") as (server, client):
        assert client.stdout.read().count(b"\n") == 3_000_000
        assert (client.wait(), server.wait(DEADLINE_SECONDS)) == (0, 0)


def test_a_second_signal_stops_a_draining_server(cluster):
    with draining_under(cluster, ENDLESS) as (server, client):
        server.terminate()
        assert server.wait(DEADLINE_SECONDS) == 0
        client.stdout.read()
        assert client.wait() == 1


def test_the_token_comes_from_the_environment(cluster, monkeypatch):
    server = cluster.serve(env={"FLIGHTX_TOKEN": "the-right-one"})
    query = ["--connect", server.url, "-c", "SELECT 1 AS n"]
    assert "token" in error("sql", *query).lower()
    monkeypatch.setenv("FLIGHTX_TOKEN", "the-right-one")
    assert rows(*query) == [{"n": 1}]


def test_the_demo_survives_an_interruption_answers_rightly_and_keeps_its_data(tmp_path):
    folder = tmp_path / "cache" / "flightx" / "tpch-0.01"
    with started("demo", "--scale", "0.01") as interrupted:
        logged(interrupted, "(Generating)")
    assert not (folder / "lineitem").exists()

    done = run("demo", "--scale", "0.01")
    assert done.returncode == 0, done.stderr.decode()
    _, *examples = re.split(r"^\d\. .*$", done.stdout.decode(), flags=re.MULTILINE)
    oracle = duckdb.connect()
    for table in ["lineitem", "orders", "supplier"]:
        oracle.read_parquet(f"{folder}/{table}/*.parquet").create_view(table)
    assert oracle.sql("SELECT count(*) FROM lineitem").fetchall() == [(60175,)]
    for example, join in zip(examples, [None, "BROADCAST", "PARTITIONED"], strict=True):
        query = re.search(r"^SELECT [^;]*", example, flags=re.MULTILINE)[0]
        answer = re.search(r"┤\n(.*?)\n└", example, flags=re.DOTALL)[1].splitlines()
        assert [[cell.strip() for cell in line.split("│")[1:-1]] for line in answer] == [
            [str(value) for value in row] for row in oracle.sql(query).fetchall()
        ]
        assert "[SOURCE]  3 tasks" in example
        assert re.findall(r"distribution = ([A-Z]+)", example) == ([join] if join else [])

    written = {path: path.stat().st_mtime_ns for path in folder.glob("*/*.parquet")}
    again = run("demo", "--scale", "0.01", "--dir", folder, "--generate-only")
    assert (again.returncode, again.stdout.decode()) == (0, f"{folder}\n")
    assert "scale 0.01, not 0.02" in error("demo", "--scale", "0.02", "--dir", folder)
    assert {path: path.stat().st_mtime_ns for path in written} == written


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "notes.txt" in error("demo", "--dir", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_output_sends_results_to_a_file_until_it_is_ended(tmp_path):
    (tmp_path / "my rows.csv").write_text("older and longer than the result")
    script = """
        .format csv
        SELECT 0 AS n;
        .output 'my rows.csv'
        SELECT value AS n FROM range(1000);
        \\o rows.arrow
        .format arrow
        SELECT 'é' AS text;
        .format csv
        .output
        SELECT 1 AS n;
    """
    assert output("sql", "-c", script).split() == [b"n", b"0", b"n", b"1"]
    assert (tmp_path / "my rows.csv").read_text().split() == ["n", *map(str, range(1000))]
    assert pa.ipc.open_stream(tmp_path / "rows.arrow").read_all().to_pylist() == [{"text": "é"}]
    assert "cannot write no/such.csv" in error("sql", "-c", ".output no/such.csv")
    assert "cannot write /dev/full" in error("sql", "-c", ".output /dev/full\nSELECT 1")
