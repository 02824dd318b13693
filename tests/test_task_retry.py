"""Under `retry = 'task'` a worker may be lost at any time, and every row still comes once.

Two things hold a query at a known point: a reader that pauses after its first batch, and a `Trap`
on a worker's control stream. test_spool.py has the spool itself, and the answers without a fault.
"""

import signal
import time
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from flights import (
    BY_KEY,
    KEYS,
    assert_every_row_once,
    assert_split_by_key,
    connect,
    create,
    drain,
    open_ticket,
    pairs,
    read,
    refused,
)
from homes import all_at_once, home_of
from spooled import (
    COLUMNS,
    FILES,
    GROUPS,
    GROUPS_ANSWER,
    ROWS,
    SCAN,
    Site,
    Trap,
    files_in,
    outputs_in,
    write_table,
)
from support import Cluster, eventually, free_port
from watched import (
    FLIGHT_ERRORS,
    SMALL_BUFFERS,
    in_background,
    wait_for_workers,
    wait_until_busy,
    wait_until_idle,
)

PARTITIONED = "SET flightx.join_distribution = 'partitioned'"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("tables"))


@pytest.fixture
def spool(tmp_path_factory):
    return tmp_path_factory.mktemp("spool")


@pytest.fixture
def site(cluster, folder, spool):
    return Site(cluster, folder, spool)


@pytest.fixture(scope="module")
def shared(folder, tmp_path_factory):
    """For the tests after which every node is still there."""
    with Cluster() as cluster:
        anywhere = ["--allow-read", tmp_path_factory.getbasetemp()]
        yield Site(cluster, folder, tmp_path_factory.mktemp("spool"), *anywhere)


@pytest.mark.parametrize(
    "sql",
    [SCAN, f"SELECT {COLUMNS} FROM t JOIN (SELECT id AS other FROM t) u ON id = other"],
    ids=["scan", "join"],
)
def test_a_worker_is_killed_after_the_first_rows(site, sql):
    reading = site.half_read(sql, PARTITIONED)
    site.kill(site.workers[0])
    reading.finish()
    site.wait_until_clean()


def test_a_sorted_result_stays_sorted(site):
    reading = site.half_read(f"{SCAN} ORDER BY id DESC")
    site.kill(site.workers[0])
    reading.finish()
    assert reading.rows == sorted(reading.rows, reverse=True)
    site.wait_until_clean()


def test_two_workers_are_killed_in_turn(site):
    site.add_worker()
    reading = site.half_read()
    site.kill(site.workers[0])
    reading.read_up_to(ROWS // 3)
    site.kill(site.workers[0])
    reading.finish()
    site.wait_until_clean()


def test_a_query_waits_for_new_workers_and_keeps_its_constants(site):
    constants = "now() AS began, (SELECT max(random() + id) FROM t) AS drawn"
    query = site.query(f"SELECT {COLUMNS}, {constants} FROM t", *SMALL_BUFFERS)
    reader = query.open()
    first = reader.read_chunk().data
    for worker in list(site.workers):
        site.kill(worker)
    rest = in_background(lambda: [chunk.data for chunk in reader])
    wait_for_workers(site.coordinator, 0)
    assert not rest.done()
    site.add_worker()
    table = pa.Table.from_batches([first, *rest.result()])
    assert_every_row_once([pairs(table)], ROWS)
    assert len(table["began"].unique()) == len(table["drawn"].unique()) == 1
    assert query.report()["attempt"] == 1
    site.wait_until_clean()


def test_a_frozen_worker_is_replaced_and_leaves_nothing_when_it_wakes(cluster, folder, spool):
    site = Site(cluster, folder, spool, workers=1)
    reading = site.half_read()
    [frozen] = site.workers
    frozen.process.send_signal(signal.SIGSTOP)
    finished = in_background(reading.finish)
    wait_for_workers(site.coordinator, 0)
    site.add_worker()
    finished.result()
    assert reading.query.report()["task_retries"] > 0
    frozen.process.send_signal(signal.SIGCONT)
    wait_for_workers(site.coordinator, 2)
    site.wait_until_clean()


def test_only_the_tasks_that_were_not_committed_run_again(cluster, folder, spool):
    site = Site(cluster, folder, spool, "--ui", "127.0.0.1:0", workers=0)
    control = cluster.proxy(site.coordinator.port)
    victim = site.add_worker(through=control)

    def is_far_along():
        return len(outputs_in(spool)) >= FILES * 3 / 4

    control.flowing = Trap(is_far_along)
    query = site.query(GROUPS)
    rows = query.start()
    eventually(lambda: is_far_along() or rows.done(), "most of the scan")
    site.kill(victim)
    control.stop()
    site.add_worker()
    assert rows.result() == GROUPS_ANSWER
    for report in [query.report(), site.coordinator.api(f"/api/queries/{query.id}")]:
        assert report["attempt"] == 1
        assert 0 < report["task_retries"] < FILES / 2
    site.wait_until_clean()
    wait_for_workers(site.coordinator, 1)
    [successor] = site.coordinator.sql("SHOW WORKERS")
    assert successor["rows_scanned"] < ROWS * 3 / 4


def test_tasks_start_only_a_few_ahead_of_the_reader(site):
    reading = site.half_read()

    def standing_still():
        before = set(outputs_in(site.spool))
        time.sleep(1)
        return set(outputs_in(site.spool)) == before and before

    assert len(eventually(standing_still, "the spool to stand still")) < FILES / 2
    reading.finish()
    assert reading.query.report()["task_retries"] == 0


def test_a_query_that_waits_for_workers_can_be_killed(cluster, folder, spool):
    site = Site(cluster, folder, spool, workers=1)
    reading = site.half_read()
    site.kill(site.workers[0])
    rest = in_background(reading.reader.read_all)
    wait_for_workers(site.coordinator, 0)
    site.coordinator.sql(f"KILL QUERY '{reading.query.id}'")
    with pytest.raises(flight.FlightError, match="(?i)cancelled"):
        rest.result()
    site.wait_until_clean()


def test_a_reader_that_leaves_empties_the_spool(shared):
    reading = shared.half_read()
    reading.reader.cancel()
    reading.query.wait_until("cancelled")
    shared.wait_until_clean()


def read_across(urls, fault, read_rest=lambda partition, stream, rows: rows + drain(stream)):
    """The partitions of `x`, each from its URL. `fault` comes when all have given a batch."""
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(url)) for url in urls]
        streams = [open_ticket(client, f"x/{n}") for n, client in enumerate(clients)]
        firsts = all_at_once(streams, lambda stream: pairs(stream.read_chunk().data))
        fault()
        return all_at_once(range(len(urls)), lambda n: read_rest(n, streams[n], firsts[n]))


def assert_hashed(parts):
    assert_split_by_key(parts, ROWS)


def assert_hashed_and_sorted(parts):
    assert_hashed(parts)
    assert all(part == sorted(part, reverse=True) for part in parts)


def assert_even(parts):
    assert_every_row_once(parts, ROWS)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def assert_copies(parts):
    for part in parts:
        assert_every_row_once([part], ROWS)


def assert_ranges(parts):
    assert sum(parts, []) == [(n, n % KEYS) for n in range(ROWS)]


EXCHANGES = {
    "hash": (f"{BY_KEY} 4", SCAN, assert_hashed),
    "ordered": (f"{BY_KEY} 4", f"{SCAN} ORDER BY id DESC", assert_hashed_and_sorted),
    "evenly": ("PARTITION EVENLY INTO 7", SCAN, assert_even),
    "shuffle": ("PARTITION EVENLY INTO 4 SHUFFLE", f"SELECT *, -k, 1 FROM ({SCAN})", assert_even),
    "broadcast": ("BROADCAST TO 2", SCAN, assert_copies),
    "range": ("PARTITION BY RANGE (id) INTO 3", f"{SCAN} ORDER BY id", assert_ranges),
}


@pytest.mark.parametrize("kind", EXCHANGES)
def test_readers_at_the_coordinator_notice_no_loss(site, kind):
    clause, query, check = EXCHANGES[kind]
    info = create(site.coordinator, "x", clause, query)
    urls = [site.coordinator.url for _ in info.endpoints]
    check(read_across(urls, lambda: site.kill(site.workers[0])))
    site.coordinator.sql("DROP EXCHANGE x")
    site.wait_until_clean()


@pytest.mark.parametrize("kind, node", [("hash", "worker"), ("ordered", "coordinator")])
def test_readers_at_a_lost_home_resume_at_any_node(site, kind, node):
    clause, query, check = EXCHANGES[kind]
    info = create(site.coordinator, "x", clause, query, serve_from="workers")
    homes = [home_of(endpoint) for endpoint in info.endpoints]
    [victim] = [worker for worker in site.workers if worker.url == homes[3]]
    other = next(url for url in homes if url != victim.url)
    url = site.coordinator.url if node == "coordinator" else other

    def read_rest(partition, stream, rows):
        if homes[partition] != victim.url:
            return rows + drain(stream)
        with pytest.raises(flight.FlightUnavailableError):
            for chunk in stream:
                rows += pairs(chunk.data)
        return rows + read(url, f"x/{partition}?from={len(rows)}")

    check(read_across(homes, lambda: site.kill(victim), read_rest))
    site.coordinator.sql("DROP EXCHANGE x")
    site.wait_until_clean()


@pytest.mark.parametrize("kind", ["evenly", "shuffle", "broadcast"])
def test_a_relayed_reader_does_not_notice_that_its_home_is_lost(site, kind):
    clause, query, check = EXCHANGES[kind]
    info = create(site.coordinator, "x", clause, query, serve_from="workers")
    [victim] = [worker for worker in site.workers if worker.url == home_of(info.endpoints[0])]
    urls = [site.coordinator.url for _ in info.endpoints]
    check(read_across(urls, lambda: site.kill(victim)))
    assert not [row for row in site.coordinator.sql("SHOW EXCHANGES") if row["error"]]
    site.coordinator.sql("DROP EXCHANGE x")
    site.wait_until_clean()


@pytest.mark.parametrize("serve_from", ["coordinator", "workers"])
def test_a_partition_is_read_again_from_any_row_in_the_same_order(shared, serve_from):
    create(shared.coordinator, "x", f"{BY_KEY} 3", SCAN, serve_from=serve_from)
    url = shared.coordinator.url
    parts = read_across([url] * 3, lambda: None)
    assert_hashed(parts)
    assert read(url, "x/2?from=1000") == parts[2][1000:]
    assert read(url, f"x/2?from={len(parts[2])}") == []
    with refused("OUT_OF_RANGE", f"has {len(parts[2])} rows"):
        read(url, f"x/2?from={len(parts[2]) + 1}")
    shared.coordinator.sql("DROP EXCHANGE x")
    shared.wait_until_clean()


def test_a_read_of_the_spool_that_begins_during_a_subquery_gets_every_row(shared):
    slow = "SELECT max(id) + 0 * count(DISTINCT md5(repeat(s, 100))) FROM t"
    sql = f"{SCAN} WHERE id <= ({slow})"
    create(shared.coordinator, "x", "", sql, serve_from="workers", buffer_size="256KiB")
    assert_every_row_once([read(shared.coordinator.url, "x/0?from=0")], ROWS)
    shared.coordinator.sql("DROP EXCHANGE x")
    shared.wait_until_clean()


def test_dropping_a_half_read_exchange_empties_the_spool(shared):
    create(shared.coordinator, "x", f"{BY_KEY} 2", SCAN)
    with pytest.raises(FLIGHT_ERRORS, match="was dropped"):
        read_across([shared.coordinator.url] * 2, lambda: shared.coordinator.sql("DROP EXCHANGE x"))
    shared.wait_until_clean()


def copy_across_a_loss(site, out, clause=""):
    """A future for a COPY whose only worker is killed with a file begun, and replaced."""
    port = free_port()
    pages, control = site.cluster.proxy(port), site.cluster.proxy(site.coordinator.port)
    listen = ["--listen", f"127.0.0.1:{port}", "--advertise", pages.url]
    victim = site.add_worker(*listen, through=control)
    pages.flowing.clear()
    control.flowing = Trap(lambda: files_in(out))
    sql = f"COPY (SELECT id, k, k % 3 AS part FROM t) TO '{out}/' {clause}"
    copy = in_background(site.coordinator.sql, sql)
    eventually(lambda: files_in(out) or copy.done(), "a file to be begun")
    # Only task retry would wait for a worker to come.
    site.add_worker()
    site.kill(victim)
    control.stop()
    pages.stop()
    return copy


@pytest.mark.parametrize("clause", ["", "PARTITIONED BY (part)"], ids=["plain", "partitioned"])
@pytest.mark.parametrize("retry", ["task", None], ids=["task", "default"])
def test_a_copy_survives_with_no_file_doubled_or_left_over(
    cluster, folder, spool, tmp_path, retry, clause
):
    site = Site(cluster, folder, spool, "--allow-write", tmp_path, retry=retry, workers=0)
    [answer] = copy_across_a_loss(site, tmp_path / "out", clause).result()
    assert list(answer.values()) == [ROWS]
    site.wait_until_clean()
    assert_every_row_once([pairs(pq.read_table(tmp_path / "out"))], ROWS)
    eventually(lambda: not list(tmp_path.rglob("[._]*")), "the hidden files to go")


def test_retry_none_does_not_run_a_copy_again(cluster, folder, tmp_path):
    site = Site(cluster, folder, None, "--allow-write", tmp_path, retry="none", workers=0)
    with pytest.raises(flight.FlightUnavailableError, match="worker-1"):
        copy_across_a_loss(site, tmp_path / "out").result()
    wait_until_idle(site.coordinator, *site.workers)
    assert not list(tmp_path.rglob("[!.]*.parquet"))


def test_retry_none_does_not_run_a_query_again(cluster, folder):
    site = Site(cluster, folder, None, retry="none", workers=1)
    victim, pages = cluster.worker_behind_proxy(site.coordinator)
    pages.flowing.clear()
    query = site.query(GROUPS)
    rows = query.start()
    wait_until_busy(victim)
    victim.stop()
    with pytest.raises(flight.FlightUnavailableError, match=pages.url):
        rows.result()
    assert query.report()["attempt"] == 1


def assert_fails_at_once(site, sql, words):
    query = site.query(sql)
    with pytest.raises(FLIGHT_ERRORS, match=words):
        query.open().read_all()
    report = query.report()
    assert (report["state"], report["attempt"], report["task_retries"]) == ("failed", 1, 0)
    site.wait_until_clean()


def test_a_bad_cast_is_not_retried(shared):
    text = "CASE WHEN id = 17 THEN 'seventeen' ELSE s END"
    assert_fails_at_once(shared, f"SELECT sum(CAST({text} AS INT)) FROM t", "cast.*seventeen")


def test_a_corrupt_file_is_not_retried(shared, tmp_path):
    for name in ["good", "damaged"]:
        pq.write_table(pa.table({"n": range(1000)}), tmp_path / f"{name}.parquet")
    # The footer stays whole, so that only a task finds out.
    with open(tmp_path / "damaged.parquet", "r+b") as file:
        file.seek(len(b"PAR1"))
        file.write(b"\xff" * 200)
    assert_fails_at_once(shared, f"SELECT sum(n) FROM '{tmp_path}'", "damaged.parquet")
