"""What a server that runs for others needs: its start, limits on clients, log and units."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from adbc_driver_flightsql import dbapi
from adbc_driver_manager import Error
from flight_sql_wire import fetch
from flights import refused
from support import BINARY, DEADLINE_SECONDS, Cluster, eventually, execute
from watched import ENDLESS, Query

UI = ["--ui", "127.0.0.1:0"]
UNITS = sorted((Path(__file__).parent.parent / "deploy").glob("*.service"))


def run(*args, **options):
    command = [BINARY, *map(str, args)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=DEADLINE_SECONDS, **options
    )


def test_files_and_statements_run_in_order_before_the_server_is_ready(cluster, tmp_path):
    (script := tmp_path / "start.sql").write_text("-- A comment.\nINSERT INTO t VALUES (1), (2);")
    view = "CREATE TABLE total AS SELECT sum(n) AS n FROM t"
    server = cluster.serve("-c", "CREATE TABLE t (n INT)", "-f", script, "-c", view)
    assert server.sql("SELECT n FROM total") == [{"n": 3}]

    script.write_text("SELECT 1;\n\nSELEC 2;")
    for file, why in [(script, "start.sql:3"), (tmp_path / "none.sql", "cannot read")]:
        done = run("serve", "--listen", "127.0.0.1:0", "-f", file)
        assert done.returncode == 1 and why in done.stderr and "listening" not in done.stderr


@pytest.fixture(scope="module")
def read_only(tmp_path_factory):
    """A server with a table of files, one in memory and a view, and the folder of the first."""
    folder = tmp_path_factory.mktemp("lake")
    pq.write_table(pa.table({"n": [1, 2]}), folder / "files.parquet")
    start = "CREATE TABLE kept AS SELECT 3 AS n; CREATE VIEW seen AS SELECT n FROM files"
    with Cluster() as cluster:
        args = ["--read-only", "--data", folder, "--allow-write", folder, "-c", start]
        yield cluster.serve(*args, "-c", "CREATE SCHEMA zoo"), folder


@pytest.mark.parametrize(
    "script",
    [
        "DROP TABLE files",
        "DROP TABLE IF EXISTS Kept",
        "DROP VIEW seen",
        "DROP SCHEMA zoo CASCADE",
        "CREATE SCHEMA other",
        "CREATE DATABASE other",
        "CREATE TABLE other (n INT)",
        "CREATE OR REPLACE TABLE kept AS SELECT 4 AS n",
        "SELECT 4 AS n INTO other",
        "CREATE OR REPLACE VIEW seen AS SELECT 4 AS n",
        "CREATE EXTERNAL TABLE other STORED AS PARQUET LOCATION '{folder}/files.parquet'",
        "INSERT INTO kept VALUES (4)",
        "INSERT INTO files VALUES (4)",
        "UPDATE kept SET n = 4",
        "DELETE FROM kept",
        "TRUNCATE TABLE kept",
        "COPY files TO '{folder}/other.parquet'",
        "PREPARE p AS DELETE FROM kept; EXECUTE p",
        "CREATE TEMP TABLE kept (n INT); DROP TABLE kept; DROP TABLE kept",
    ],
)
def test_a_read_only_server_lets_nothing_shared_be_changed(read_only, script):
    server, folder = read_only
    with refused("INVALID_ARGUMENT", "--read-only"):
        server.sql(*script.format(folder=folder).split("; "))
    everything = "SELECT n FROM files UNION ALL SELECT n FROM kept UNION ALL SELECT n FROM seen"
    assert sorted(row["n"] for row in server.sql(everything)) == [1, 1, 2, 2, 3]
    assert [path.name for path in folder.iterdir()] == ["files.parquet"]


def test_a_read_only_server_allows_what_belongs_to_a_session_and_exchanges(read_only):
    server, _ = read_only
    assert server.sql(
        "SET flightx.drivers = 3",
        "CREATE TEMP TABLE kept AS SELECT n FROM files",
        "INSERT INTO kept VALUES (7)",
        "UPDATE kept SET n = n * 10",
        "DELETE FROM kept WHERE n = 10",
        "CREATE TEMP VIEW total AS SELECT sum(n) AS n FROM kept",
        "CREATE EXCHANGE e AS SELECT n FROM total",
        "DROP VIEW total",
        "DROP TABLE kept",
        "DROP TABLE IF EXISTS nothing",
        "SELECT e.n + kept.n AS n FROM exchange('e') e, kept",
    ) == [{"n": 93}]
    server.sql("DROP EXCHANGE e")
    table = pa.table({"n": [4]})
    with dbapi.connect(server.url, autocommit=True) as db, db.cursor() as cursor:
        for name, mode in [("other", "create"), ("kept", "append"), ("files", "replace")]:
            with pytest.raises(Error, match="--read-only"):
                cursor.adbc_ingest(name, table, mode)
        assert cursor.adbc_ingest("mine", table, temporary=True) == 1
    with server.connect() as client:
        assert fetch(client, "CommandGetSqlInfo", (1, 3))["value"].to_pylist() == [True]


def test_the_query_log_has_a_line_for_each_query_however_it_ends(cluster, data, tmp_path):
    (log := tmp_path / "queries.ndjson").write_text('{"sql": "from before"}\n')
    server = cluster.serve("--data", data, "--query-log", log)

    def lines(path):
        return [json.loads(line) for line in path.read_text().splitlines(keepends=True)]

    counted = 'SELECT count(*)\nFROM t -- "é" ' + "x" * 1000
    server.sql(counted)
    eventually(lambda: log.read_text().count("\n") == 2, "the first line")
    log.rename(rotated := tmp_path / "queries.1")
    with refused("INVALID_ARGUMENT"):
        server.sql("CREATE SECRET (TYPE s3, KEY_ID 'my-id', SECRET 'hush-hush')")
    killed, cut_off = Query(server, ENDLESS), Query(server, ENDLESS)
    for query in [killed, cut_off]:
        query.start()
        query.wait_until("running")
    server.sql(f"KILL QUERY '{killed.id}'")
    server.process.send_signal(signal.SIGINT)
    server.process.wait(DEADLINE_SECONDS)

    before, first = lines(rotated)
    assert (before["sql"], first["sql"], first["rows"]) == ("from before", counted, 1)
    assert first["state"] == "finished" and first["ended_at_ms"] >= first["started_at_ms"]
    assert [line["state"] for line in lines(log)] == ["failed", "cancelled", "failed"]
    assert [line["id"] for line in lines(log)[1:]] == [killed.id, cut_off.id]
    assert not re.search("hush|my-id", log.read_text() + server.log)


def test_a_query_log_that_cannot_be_written_stops_the_start(tmp_path):
    done = run("serve", "--listen", "127.0.0.1:0", "--query-log", tmp_path / "no" / "log")
    assert done.returncode == 1 and "cannot write the query log" in done.stderr


def test_the_server_is_ready_only_while_a_query_could_run(cluster, data):
    tokens = {"FLIGHTX_TOKEN": "a", "FLIGHTX_CLUSTER_TOKEN": "b"}
    guarded = cluster.serve("--workers", 0, *UI, env=tokens)
    assert [guarded.http(path)[::2] for path in ["/healthz", "/readyz"]] == [
        (200, "ok\n"),
        (503, "no workers\n"),
    ]
    worker = cluster.worker(guarded, env=tokens)
    assert guarded.http("/readyz")[0] == 200
    worker.stop()
    eventually(lambda: guarded.http("/readyz")[0] == 503, "the loss to be seen")

    server = cluster.serve("--data", data, *UI)
    (query := Query(server, ENDLESS)).start()
    query.wait_until("running")
    server.process.terminate()
    eventually(lambda: server.http("/readyz")[::2] == (503, "draining\n"), "the drain to be seen")


def test_a_node_can_stop_with_its_standard_input(cluster, tmp_path):
    server = cluster.serve()
    for node in [["serve", "--listen", "127.0.0.1:0"], ["worker", "--join", server.url]]:
        command = [BINARY, *node, "--stop-with-stdin", "--spill-dir", tmp_path]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert any(b"listening on" in line for line in process.stderr)
            assert list(tmp_path.iterdir())
            process.stdin.close()
            assert process.wait(DEADLINE_SECONDS) == 0
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.name)
def test_systemd_accepts_the_example_units_and_flightx_their_commands(cluster, unit, tmp_path):
    assert shutil.which("systemd-analyze"), "this test needs systemd-analyze"
    text = unit.read_text().replace("/usr/local/bin/flightx", BINARY)
    (copy := tmp_path / unit.name).write_text(text)
    verify = ["systemd-analyze", "verify", "--man=no", copy]
    done = subprocess.run(verify, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr

    (tmp_path / "start.sql").touch()
    (tmp_path / "lake").mkdir()
    pq.write_table(pa.table({"n": [1]}), tmp_path / "lake/t.parquet")
    line = re.search(r"ExecStart=\S+ ((?:.*\\\n)*.*)", text)[1].replace("\\\n", "")
    line = re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", line)
    line = re.sub(r"\$\{\w+_DIRECTORY\}|/mnt|/etc/flightx", str(tmp_path), line)
    kind, *args = line.split()
    if kind == "serve":
        with cluster.serve(*args).connect() as client:
            assert "t" in execute(client, "SHOW TABLES")["table_name"].to_pylist()
    else:
        server = cluster.serve("--workers", 0)
        cluster.worker(server, *args[2:])
        assert args[:2] == ["--join", "${COORDINATOR}"] and len(server.sql("SHOW WORKERS")) == 1
