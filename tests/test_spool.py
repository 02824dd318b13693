"""The spool: that answers pass through it unchanged, who clears it, and how it fails.

S3 is moto on loopback. Every client is given that endpoint and keys of its own.
"""

import json
import os
import re
import shlex
import time

import one_statement
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import support
from moto.server import ThreadedMotoServer
from spooled import (
    COLUMNS,
    GROUPS,
    GROUPS_ANSWER,
    SCAN,
    Site,
    files_in,
    outputs_in,
    write_table,
)
from support import BINARY, DEADLINE_SECONDS, Cluster, eventually
from test_s3 import KEY, SECRET, Bucket
from watched import FLIGHT_ERRORS, wait_for_workers, wait_until_idle

BROADCAST = "SET flightx.join_distribution = 'broadcast'"
PARTITIONED = "SET flightx.join_distribution = 'partitioned'"


def write_mixed(folder):
    """Table `m`, with NULLs, nested types and another dictionary in each file, and `nothing`."""
    (folder / "m").mkdir()
    for file in range(4):
        ids = range(file, 1200, 4)
        columns = {
            "id": ids,
            "k": [n % 37 if n % 11 else None for n in ids],
            "tag": pa.array([f"tag {n % 5 + file}" for n in ids]).dictionary_encode(),
            "items": [list(range(n % 3)) if n % 7 else None for n in ids],
            "pair": [{"a": n, "b": str(n)} for n in ids],
        }
        pq.write_table(pa.table(columns), folder / "m" / f"{file}.parquet")
    pq.write_table(pa.table(columns).slice(0, 0), folder / "nothing.parquet")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_mixed(write_table(tmp_path_factory.mktemp("tables")))


@pytest.fixture
def spool(tmp_path_factory):
    return tmp_path_factory.mktemp("spool")


@pytest.fixture(scope="module")
def shared(folder, tmp_path_factory):
    with Cluster() as cluster:
        yield Site(cluster, folder, tmp_path_factory.mktemp("spool"), retry=None)


# Each is run with both kinds of join.
JOINS = {
    "inner": "SELECT a.id, b.tag FROM m a JOIN m b ON a.id = b.k WHERE b.id < 300",
    "left": "SELECT a.id, b.id AS other FROM m a LEFT JOIN m b ON a.k = b.id * 2",
    "right": "SELECT a.id, b.id AS other FROM m a RIGHT JOIN m b ON a.id = b.k AND a.id < 20",
    "full": "SELECT a.id, b.id AS other FROM m a FULL JOIN m b ON a.id = b.id + 600",
    "semi": "SELECT id FROM m WHERE id IN (SELECT k * 3 FROM m)",
    "not in": "SELECT id FROM m WHERE k NOT IN (SELECT id FROM m WHERE id % 2 = 0)",
    "three tables": """SELECT c.tag, count(*) AS n FROM m a JOIN m b ON a.k = b.id
        JOIN m c ON b.k = c.id WHERE c.id < 9 GROUP BY c.tag""",
    "empty side": "SELECT m.id, e.tag FROM m LEFT JOIN nothing e ON m.id = e.id",
}
UNORDERED = {
    "aggregate": "SELECT count(*) AS n, sum(id) AS total, median(k) AS middle FROM m",
    "groups": "SELECT k, count(DISTINCT tag) AS tags, max(id) AS top FROM m GROUP BY k",
    "rollup": "SELECT k, id % 2 AS odd, count(*) AS n FROM m GROUP BY ROLLUP (k, id % 2)",
    "distinct": "SELECT DISTINCT k, tag FROM m",
    "limit": "SELECT count(*) AS n, count(DISTINCT id) AS ids FROM (FROM m LIMIT 700)",
    "limit at the top": "SELECT id < 0 AS same FROM m LIMIT 450",
    "union all": "SELECT id FROM m WHERE k < 9 UNION ALL SELECT k FROM m",
    "subqueries": "SELECT id, (SELECT max(k) FROM m) FROM m WHERE id > (SELECT avg(id) FROM m)",
    "materialized": """WITH c AS MATERIALIZED (SELECT k, sum(id) AS total FROM m GROUP BY k)
        SELECT a.k, b.total FROM c a JOIN c b ON a.k = b.k + 1""",
    "window": "SELECT id, sum(id) OVER (PARTITION BY k ORDER BY id) AS so_far FROM m",
    "whole window": "SELECT id, rank() OVER (ORDER BY k) AS place FROM m",
    "recursive": """WITH RECURSIVE r AS (SELECT id, 0 AS depth FROM m WHERE id < 3 UNION ALL
        SELECT m.id, depth + 1 FROM r JOIN m ON m.id = r.id + 100 WHERE depth < 3) FROM r""",
    "empty table": "SELECT * FROM nothing",
    "count of nothing": "SELECT count(*) AS n, max(id) AS top FROM nothing",
    "no row passes": "SELECT k, count(*) AS n FROM m WHERE id % 2 = 2 GROUP BY k",
    "no table": "SELECT sum(value) AS total FROM range(100000)",
    "no column": "SELECT count(*) AS n FROM m a, (SELECT DISTINCT k FROM m) b",
    "types": "SELECT * FROM m",
    "now": "SELECT count(DISTINCT CASE WHEN id >= 0 THEN now() END) AS n FROM m",
}
ORDERED = {
    "order by": "SELECT * FROM m ORDER BY k DESC NULLS LAST, id",
    "top": "SELECT id, tag FROM m ORDER BY k, id DESC LIMIT 50 OFFSET 7",
}


def assert_same_as_streamed(site, sql, *settings, arrange=lambda rows: sorted(rows, key=repr)):
    streamed, spooled = (
        site.query(sql, f"SET flightx.retry = '{retry}'", *settings).open().read_all()
        for retry in ["query", "task"]
    )
    assert spooled.schema == streamed.schema
    assert arrange(spooled.to_pylist()) == arrange(streamed.to_pylist())
    site.wait_until_clean()


@pytest.mark.parametrize("kind", [BROADCAST, PARTITIONED], ids=["broadcast", "partitioned"])
@pytest.mark.parametrize("name", JOINS)
def test_a_join_gives_the_same_rows(shared, name, kind):
    assert_same_as_streamed(shared, JOINS[name], kind)


@pytest.mark.parametrize("name", UNORDERED)
def test_a_query_gives_the_same_rows(shared, name):
    assert_same_as_streamed(shared, UNORDERED[name])


@pytest.mark.parametrize("name", ORDERED)
def test_a_sorted_query_gives_the_same_order(shared, name):
    assert_same_as_streamed(shared, ORDERED[name], arrange=list)


def test_explain_analyze_counts_the_retries(shared):
    explain = "EXPLAIN ANALYZE FORMAT JSON SELECT k, count(*) FROM m GROUP BY k"
    [row] = shared.coordinator.sql("SET flightx.retry = 'task'", explain)
    report = json.loads(row["plan"])
    assert (report["attempt"], report["task_retries"]) == (1, 0)
    shared.wait_until_clean()


def test_a_spool_is_not_used_until_a_session_asks(shared):
    assert shared.coordinator.sql("SHOW flightx.retry")[0]["value"] == "query"
    shared.wait_until_clean()
    reading = shared.half_read()
    assert not outputs_in(shared.spool)
    reading.finish()


def test_task_retry_without_a_spool_is_refused(server):
    with pytest.raises(FLIGHT_ERRORS, match="--spool"):
        server.sql("SET flightx.retry = 'task'", "SELECT sum(value) FROM range(10)")
    done = one_statement.run("SELECT sum(value) FROM range(10)", "--set", "retry=task")
    assert done.returncode != 0
    assert b"--spool" in done.stderr


def test_the_sql_command_spools_and_leaves_nothing(folder, spool):
    options = ["--data", folder, "--spool", spool, "--set", "retry=task"]
    assert one_statement.query(GROUPS, *options).to_pylist() == GROUPS_ANSWER
    assert not list(spool.iterdir())


def age(path, minutes):
    then = time.time() - 60 * minutes
    os.utime(path, (then, then))


def stop_cleanly(coordinator):
    coordinator.process.terminate()
    assert coordinator.process.wait(DEADLINE_SECONDS) == 0


def test_a_coordinator_renews_its_lease_and_takes_its_folder_with_it(cluster, spool):
    coordinator = cluster.serve("--spool", spool)
    [lease] = eventually(lambda: list(spool.glob("flightx-spool-*/lease")), "a lease")
    age(lease, minutes=5)
    aged = time.time() - 4 * 60
    eventually(lambda: lease.stat().st_mtime > aged, "the lease to be renewed")
    stop_cleanly(coordinator)
    assert not list(spool.iterdir())


def test_a_starting_coordinator_clears_only_folders_whose_lease_has_run_out(cluster, spool):
    def leave(name, lease_minutes):
        (spool / name / "query").mkdir(parents=True)
        files = {spool / name / "query/output": 60, spool / name / "lease": lease_minutes}
        for file, minutes in files.items():
            file.write_text("left here")
            age(file, minutes)
        age(spool / name, minutes=60)
        return list(files)

    leave("flightx-spool-0123456789abcdef", lease_minutes=11)
    kept = leave("flightx-spool-fedcba9876543210", lease_minutes=1)
    kept += leave("foreign", lease_minutes=60)
    kept.append(spool / "notes.txt")
    kept[-1].write_text("left here")
    age(kept[-1], minutes=60)
    coordinator = cluster.serve("--spool", spool)
    stale = spool / "flightx-spool-0123456789abcdef"
    eventually(lambda: not stale.exists(), "the stale folder to go")
    stop_cleanly(coordinator)
    assert sorted(files_in(spool)) == sorted(kept)


def assert_names_the_spool(read, location):
    with pytest.raises(FLIGHT_ERRORS) as caught:
        read()
    message = str(caught.value)
    assert str(location) in message
    # The word has to be there apart from the paths.
    assert "spool" in re.sub(rf"{re.escape(str(location))}\S*", "", message).lower()


def test_a_spool_that_is_no_folder_is_named_and_streaming_goes_on(cluster, folder, spool, tmp_path):
    site = Site(cluster, folder, spool)
    spool.rename(tmp_path / "moved")
    spool.write_text("not a folder")
    assert_names_the_spool(lambda: site.coordinator.sql(GROUPS), spool)
    wait_until_idle(site.coordinator, *site.workers)
    assert site.coordinator.sql("SET flightx.retry = 'query'", GROUPS) == GROUPS_ANSWER


def test_a_full_spool_is_named_and_emptied(cluster, folder, spool, tmp_path, monkeypatch):
    site = Site(cluster, folder, spool, workers=0)
    limited = tmp_path / "limited"
    limited.write_text(f'#!/bin/sh\ntrap "" XFSZ\nulimit -f 1\nexec {shlex.quote(BINARY)} "$@"\n')
    limited.chmod(0o700)
    monkeypatch.setattr(support, "BINARY", limited)
    site.add_worker()
    assert_names_the_spool(lambda: site.coordinator.sql(SCAN), spool)
    site.wait_until_clean()
    assert len(site.coordinator.sql("SHOW WORKERS")) == 1


def test_a_committed_file_that_is_gone_is_an_error(cluster, folder, spool):
    site = Site(cluster, folder, spool, workers=1)
    # Every task that is still to come needs the keys, and a new worker cannot have kept them.
    sql = f"SELECT {COLUMNS} FROM t JOIN (SELECT DISTINCT k AS other FROM t) u ON k = other"
    reading = site.half_read(sql, BROADCAST)
    site.kill(site.workers[0])
    wait_for_workers(site.coordinator, 0)
    for file in outputs_in(spool):
        file.unlink(missing_ok=True)
    site.add_worker()
    assert_names_the_spool(reading.reader.read_all, spool)
    site.wait_until_clean()


class S3:
    """A bucket, and the environment of nodes that reach it through `proxy`."""

    def __init__(self, cluster, port, home):
        self.bucket = Bucket(f"http://127.0.0.1:{port}")
        self.spool = f"{self.bucket.url}/some/prefix"
        self.proxy = cluster.proxy(port)
        self.env = {
            "HOME": str(home),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.proxy.url.replace("grpc://", "http://"),
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "FLIGHTX_S3_PATIENCE": "5s",
        }

    def outputs(self):
        return [key for key in self.bucket.list("") if not key.endswith("/lease")]


@pytest.fixture
def s3(cluster, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield S3(cluster, server.get_host_and_port()[1], tmp_path)
    server.stop()


def test_a_spool_on_s3_outlasts_a_worker_and_is_emptied(cluster, folder, s3):
    site = Site(cluster, folder, s3.spool, env=s3.env)
    reading = site.half_read()
    outputs = eventually(s3.outputs, "outputs in the bucket")
    assert all(key.startswith("some/prefix/flightx-spool-") for key in outputs)
    site.kill(site.workers[0])
    reading.finish()
    shuffled = "SELECT count(*) AS n FROM m a JOIN m b ON a.id = b.id"
    assert site.coordinator.sql(PARTITIONED, shuffled) == [{"n": 1200}]
    eventually(lambda: not s3.outputs(), "the spool to be empty")
    stop_cleanly(site.coordinator)
    assert not s3.bucket.list("")


def test_an_s3_spool_that_cannot_be_reached_is_named(cluster, folder, s3):
    site = Site(cluster, folder, s3.spool, env=s3.env)
    eventually(lambda: s3.bucket.list(""), "a lease")
    s3.proxy.stop()
    assert_names_the_spool(lambda: site.coordinator.sql("SELECT sum(id) FROM m"), s3.spool)
