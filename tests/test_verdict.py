"""The verdict on made cases whose cause is known, and what else a query's record says happened."""

import json
import os
import random
import re
import signal
import threading
import time
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from flights import create
from support import Cluster, eventually, execute
from watched import SMALL_BUFFERS, SPREAD, Query

FILES, ROWS = 12, 120_000
# Some microseconds for each row.
COSTLY = "md5(repeat(s, 20))"


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    (folder / "t").mkdir()
    noise = random.Random(3)
    for file in range(FILES):
        ids = range(file, ROWS, FILES)
        columns = {
            "id": ids,
            "hot": [f"user {n}" if n % 10 == 0 else "guest" for n in ids],
            "s": [noise.randbytes(20).hex() for _ in ids],
        }
        pq.write_table(pa.table(columns), folder / "t" / f"{file}.parquet", row_group_size=2000)
    return folder


class Site:
    """A coordinator, and three workers in processes of their own that send through proxies."""

    def __init__(self, cluster, lake):
        self.server = cluster.serve("--workers", 0, "--data", lake, "--ui", "127.0.0.1:0")
        pairs = [cluster.worker_behind_proxy(self.server) for _ in range(3)]
        self.workers, self.proxies = zip(*pairs, strict=True)


@pytest.fixture(scope="module")
def site(lake):
    with Cluster() as cluster:
        yield Site(cluster, lake)


def analyze(server, sql, *settings):
    [row] = server.sql(SPREAD, *settings, f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}")
    return json.loads(row["plan"])


def cause_of(query):
    return (query.report()["verdict"] or {}).get("cause")


def findings(record, kind):
    return [it["text"] for it in record["verdict"]["findings"] if it["kind"] == kind]


def with_operator(record, name):
    def has(plan):
        return plan["name"] == name or any(map(has, plan["children"]))

    return [fragment["id"] for fragment in record["fragments"] if has(fragment["plan"])]


def test_plain_cpu(site):
    verdict = analyze(site.server, f"SELECT max({COSTLY}) FROM t")["verdict"]
    assert (verdict["cause"], verdict["fragment"], verdict["window_ms"]) == ("cpu", 1, None)
    assert "bound by CPU" in verdict["text"] and verdict["findings"] == []


def test_a_slow_link_and_whose_it_is(site):
    site.proxies[1].bytes_per_second = 400_000
    try:
        sql = "SELECT s FROM t"
        verdict = analyze(site.server, sql, "SET flightx.compression = 'none'")["verdict"]
    finally:
        site.proxies[1].bytes_per_second = None
    assert (verdict["cause"], verdict["node"]) == ("network", "worker-2"), verdict


@contextmanager
def throttled(worker):
    """The process runs a tenth of the time."""
    is_done = threading.Event()

    def throttle():
        while not is_done.wait(0.01):
            worker.process.send_signal(signal.SIGSTOP)
            time.sleep(0.09)
            worker.process.send_signal(signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def test_a_slow_worker(site):
    with throttled(site.workers[2]):
        verdict = analyze(site.server, f"SELECT max({COSTLY}) FROM t")["verdict"]
    assert (verdict["cause"], verdict["node"]) == ("worker", "worker-3"), verdict
    assert verdict["text"].startswith("The slow worker worker-3 is the bottleneck.")


def test_a_frozen_worker_is_named_before_it_is_lost(cluster, lake):
    server = cluster.serve("--workers", 0, "--data", lake)
    worker = cluster.worker(server)
    query = Query(server, "SELECT max(a.id + b.id - c.id) FROM t a, t b, t c")
    query.start()
    eventually(lambda: cause_of(query) == "cpu", "the query to be at work")
    worker.process.send_signal(signal.SIGSTOP)
    eventually(lambda: cause_of(query) == "worker", "the worker to be blamed")
    assert "worker-1 is the bottleneck. It has sent no report" in query.report()["verdict"]["text"]


def test_a_skewed_key_and_its_value(site):
    sql = """SELECT max(md5(repeat(s || n, 20)))
              FROM (SELECT s, row_number() OVER (PARTITION BY hot) AS n FROM t)"""
    record = analyze(site.server, sql)
    verdict = record["verdict"]
    assert (verdict["cause"], [verdict["fragment"]]) == ("skew", with_operator(record, "Window"))
    assert "[hot], most with the key [guest]" in verdict["text"]
    [hot] = findings(record, "hot_key")
    assert 75 <= int(re.search(r"\[hot\] = \[guest\] is hot: .* (\d+)%", hot)[1]) <= 95


def test_a_spill_and_its_size(cluster, lake):
    server = cluster.serve("--data", lake, "--memory-limit", "32MiB")
    ranks = "row_number() OVER (PARTITION BY id % 97 ORDER BY wide)"
    sql = f"""SELECT max(n), max(wide)
              FROM (SELECT wide, {ranks} AS n FROM (SELECT id, repeat(s, 10) AS wide FROM t))"""
    record = analyze(server, sql)
    assert record["verdict"]["cause"] == "spill", record["verdict"]
    [sorting] = with_operator(record, "Sort")
    stats = record["fragments"][sorting]["stats"]
    assert stats["spilled_bytes"] == sum(it["spilled_bytes"] for it in stats["task_stats"]) > 1e7
    [spill] = findings(record, "spill")
    assert re.fullmatch(rf"Sort in fragment {sorting} spilled [\d.]+ MiB\.", spill)


def test_a_slow_store(cluster, bucket, proxy):
    bucket.put("slow/0.parquet", n=range(1000))
    access = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    server = cluster.serve("--table", f"slow={bucket.url}/slow/", env=access)
    server.sql("SELECT sum(n) FROM slow")
    proxy.fault = lambda call: call.command == "GET" and "Range" in call.headers and time.sleep(1)
    record = analyze(server, "SELECT sum(n) FROM slow")
    verdict = record["verdict"]
    assert (verdict["cause"], [verdict["fragment"]]) == (
        "store",
        with_operator(record, "TableScan"),
    )
    assert re.match(r"The store is the bottleneck\. .* waited .* for slow,", verdict["text"])
    stats = record["fragments"][verdict["fragment"]]["stats"]
    assert stats["blocked_on_input_ms"] >= stats["waiting_for_storage_ms"] > stats["busy_ms"]


@pytest.mark.parametrize(
    "condition",
    [
        f"id IN (SELECT id FROM t WHERE {COSTLY} LIKE '000%')",
        f"id = (SELECT max(id) FROM t WHERE {COSTLY} LIKE '0%')",
    ],
)
def test_a_scan_that_waits_for_a_filter_or_a_subquery_is_not_blamed(site, condition):
    record = analyze(site.server, f"SELECT count(*) FROM t WHERE {condition}")
    blamed = record["fragments"][record["verdict"]["fragment"]]
    assert record["verdict"]["cause"] == "cpu" and "md5" in json.dumps(blamed["plan"])


def test_the_live_verdict_follows_a_client_that_stalls_and_reads_on(site):
    # The first rows fill every buffer. After them it works for ever, and yields no row.
    sql = """SELECT repeat('x', 1000) AS pad FROM range(1000000000000)
             WHERE value < 50000 OR md5(value::VARCHAR) = ''"""
    query = Query(site.server, sql, *SMALL_BUFFERS, "SET flightx.drivers = 1")
    reader = query.open()
    eventually(lambda: cause_of(query) == "client", "the client to be blamed")
    # A verdict over the whole run would now need as long again to turn.
    eventually(lambda: query.report()["elapsed_ms"] > 5000, "a long stall")
    stalled = query.report()
    buffered = stalled["fragments"][0]["stats"]["output_rows"] - stalled["rows"]
    assert stalled["verdict"]["window_ms"] == 3000 and buffered > 0

    rows = 0
    while rows < 49_700:  # The filter may hold back a last, short batch.
        rows += reader.read_chunk().data.num_rows

    def turned():
        record = query.report()
        return record["verdict"]["cause"] == "cpu" and record["fragments"][0]["stats"]

    stats = eventually(turned, "the work to be blamed")
    assert stats["busy_ms"] < stats["blocked_on_output_ms"] or stats["wall_ms"] > 10_000
    reader.cancel()


def test_the_live_verdict_follows_a_client_that_stops_reading(site):
    sql = """SELECT repeat('x', 1000) AS pad FROM range(1000000000000)
             WHERE md5(value::VARCHAR) LIKE '00%'"""
    query = Query(site.server, sql, *SMALL_BUFFERS)
    reader = query.open()
    while cause_of(query) != "cpu":
        reader.read_chunk()
    eventually(lambda: cause_of(query) == "client", "the client to be blamed")
    reader.cancel()


def test_an_estimate_that_is_far_off_is_named_where_it_begins(site):
    record = analyze(site.server, "SELECT hot, count(*) FROM t WHERE length(s) = 41 GROUP BY hot")
    [estimate] = findings(record, "estimate")
    assert re.fullmatch(r"Filter in fragment \d gave 0 rows, .* times too high\.", estimate)
    [text] = site.server.sql("EXPLAIN ANALYZE SELECT hot FROM t WHERE length(s) = 41")
    assert "times too high" in text["plan"]


@pytest.mark.parametrize("home", ["coordinator", "workers"])
def test_the_query_of_a_hashed_exchange_shows_its_partitions(site, home):
    server = site.server
    clause = "PARTITION BY HASH (hot) INTO 5"
    create(server, "e", clause, "SELECT hot FROM t", serve_from=home, retain=True)
    [exchange] = server.api("/api/exchanges")["exchanges"]
    path = f"/api/queries/{exchange['query_id']}"
    eventually(lambda: server.api(path)["state"] == "finished", "the exchange to be filled")
    record = server.api(path)
    rows = [row["rows_in"] for row in server.sql("SHOW EXCHANGES")]
    server.sql("DROP EXCHANGE e")

    [last] = [fragment for fragment in record["fragments"] if "serves" in fragment]
    assert last["serves"] == {"exchange": "e", "distribution": "HASH", "partitions": 5}
    assert (last["output_partitioning"], last["output_keys"]) == ("HASH", ["hot"])
    sent = zip(*(task["rows_by_consumer"] for task in last["stats"]["task_stats"]), strict=True)
    assert list(map(sum, sent)) == rows and (record["rows"], record["exchange"]) == (ROWS, "e")
    assert any("[guest] is hot" in text for text in findings(record, "hot_key"))


def test_the_rows_of_a_result_on_the_workers_count_once_they_are_sent(site):
    query = Query(site.server, "SELECT id FROM t", "SET flightx.result_endpoints = 'workers'")
    first, *others = query.info.endpoints
    rows = query.client.do_get(first.ticket).read_all().num_rows
    eventually(lambda: query.report()["rows"] == rows, "the first endpoint's rows to count")
    rows += sum(query.client.do_get(it.ticket).read_all().num_rows for it in others)
    assert query.report()["rows"] == rows == ROWS


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE SECRET (TYPE s3, KEY_ID 'my-id', SECRET 'hush/hush')",
        'CREATE PERSISTENT SECRET lake (TYPE s3, KEY_ID myid, SECRET "hush")',
        "SET s3_secret_access_key = 'hush'",
        "SET flightx.token TO 'hush'",
        "COPY t TO 'out/' OPTIONS ('aws.secret_access_key' 'hush')",
        "SELECT * FROM read_parquet('t', secret => 'hush')",
        "SELECT * FROM 'ftp://me:hush@127.0.0.1/t.parquet'",
        "CREATE SECRET (SECRET 'hush, and left open",
    ],
)
def test_a_secret_is_in_no_error(site, sql):
    with site.server.connect() as client, pytest.raises(pa.ArrowException) as caught:
        execute(client, sql)
    [listed, *_] = site.server.api("/api/queries")["queries"]
    assert listed["state"] == "failed" and "***" in listed["sql"]
    assert not re.search("hush|my-?id", f"{caught.value} {listed} {site.server.log}")


def test_a_query_says_why_it_waits_and_afterwards_that_it_did(cluster, lake):
    server = cluster.serve("--data", lake, "--max-queries", 1)
    (first := Query(server, "SELECT max(a.id + b.id - c.id) FROM t a, t b, t c")).start()
    first.wait_until("running")
    second = Query(server, "SELECT 1")
    assert "not yet asked for its rows" in second.report()["waiting"]
    rows = second.start()
    behind = f"it is number 1 of 1 in the queue, behind 1 that run (--max-queries): {first.id}"
    eventually(lambda: second.report()["waiting"] == behind, "the second query to queue")
    assert first.report()["waiting"] is None

    queued_at = second.report()["elapsed_ms"]
    eventually(lambda: second.report()["elapsed_ms"] > 1000 + 3 * queued_at, "a long wait")
    server.sql(f"KILL QUERY '{first.id}'")
    assert len(rows.result()) == 1
    assert (cause_of(second), second.report()["waiting"]) == ("queue", None)


def test_slow_planning(cluster, bucket, proxy):
    bucket.put("slow/0.parquet", n=range(10))
    access = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    server = cluster.serve("--allow-read", bucket.url, env=access)
    proxy.fault = lambda call: "list-type" in call.path and time.sleep(2)
    verdict = analyze(server, f"SELECT sum(n) FROM '{bucket.url}/slow/'")["verdict"]
    assert (verdict["cause"], verdict["bottleneck"]) == ("planning", "none"), verdict
