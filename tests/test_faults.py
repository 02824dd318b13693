"""Whatever breaks, a query gives the right answer or a clear error, and leaves nothing behind.

A worker whose proxy is stalled holds a query at a known point: running, with no row delivered.
"""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pyarrow.flight as flight
import pytest
from flight_sql_wire import act, encode
from support import BINARY, DEADLINE_SECONDS, Cluster, eventually, free_port
from watched import (
    ENDLESS,
    FLIGHT_ERRORS,
    GROUPS,
    GROUPS_ANSWER,
    KEYS,
    PATIENT,
    ROWS,
    SMALL_BUFFERS,
    SPREAD,
    WIDE,
    Query,
    assert_is_wide_answer,
    count_in_state,
    in_background,
    wait_for_workers,
    wait_until_busy,
    wait_until_idle,
)

LOSSES = pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])


def start(cluster, data, *args, worker_args=()):
    """A coordinator and two workers. The pages of `victim` leave through `proxy`."""
    coordinator = cluster.serve("--data", data, "--workers", 0, *args)
    other = cluster.worker(coordinator)
    victim, proxy = cluster.worker_behind_proxy(coordinator, *worker_args)
    wait_for_workers(coordinator, 2)
    nodes = [coordinator, other, victim]
    return SimpleNamespace(
        coordinator=coordinator, other=other, victim=victim, proxy=proxy, nodes=nodes
    )


@pytest.fixture
def fresh(cluster, data):
    return start(cluster, data)


@pytest.fixture(scope="module")
def shared(data):
    """For the tests after which every node is still there."""
    with Cluster() as cluster:
        yield start(cluster, data)


def held(site, sql=GROUPS):
    """A query and its future rows, which wait for `site.proxy` to flow."""
    site.proxy.flowing.clear()
    query = Query(site.coordinator, sql)
    rows = query.start()
    wait_until_busy(site.other, site.victim)
    return query, rows


def half_read(site):
    """WIDE, its reader, and the first batch."""
    query = Query(site.coordinator, WIDE, *SMALL_BUFFERS)
    reader = query.open()
    return query, reader, reader.read_chunk().data


def nodes_of(query):
    stages = [fragment["stats"] for fragment in query.report()["fragments"]]
    return {task["node"] for stage in stages for task in stage["task_stats"]}


def test_a_stream_that_is_cut_again_and_again_is_exact(shared):
    query, reader, first = half_read(shared)
    batches, cuts = [first], 0
    for chunk in reader:
        batches.append(chunk.data)
        cuts += shared.proxy.cut() if len(batches) % 20 == 0 else 0
    assert cuts >= 5
    assert_is_wide_answer(batches)
    assert query.report()["attempt"] == 1
    wait_until_idle(*shared.nodes)


def test_a_shuffle_that_is_cut_again_and_again_is_exact(shared):
    sql = f"""SELECT count(*) AS pairs, sum(a.n + b.n) AS total
              FROM ({WIDE}) a JOIN ({WIDE}) b ON a.pad = b.pad"""
    partitioned = "SET flightx.join_distribution = 'partitioned'"
    query = Query(shared.coordinator, sql, partitioned, *SMALL_BUFFERS)
    rows, cuts, mark = query.start(), 0, shared.proxy.bytes_from_server
    while not rows.done():
        if shared.proxy.bytes_from_server > mark + (1 << 20):
            cuts, mark = cuts + shared.proxy.cut(), shared.proxy.bytes_from_server
        time.sleep(0.01)
    assert rows.result() == [{"pairs": ROWS, "total": 2 * sum(range(ROWS))}]
    assert cuts >= 2
    assert query.report()["attempt"] == 1
    wait_until_idle(*shared.nodes)


def test_a_stalled_connection_is_replaced_and_the_stream_is_exact(shared):
    query, reader, first = half_read(shared)
    eventually(lambda: shared.victim.status()["buffered_bytes"], "pages on the worker")
    shared.proxy.flowing.clear()
    connections = shared.proxy.connections
    rest = in_background(lambda: [chunk.data for chunk in reader])
    eventually(lambda: shared.proxy.connections > connections, "a new connection")
    shared.proxy.flowing.set()
    assert_is_wide_answer([first, *rest.result()])
    assert query.report()["attempt"] == 1
    wait_until_idle(*shared.nodes)


@LOSSES
def test_a_query_with_no_row_delivered_runs_again_without_a_lost_worker(fresh, loss):
    query, rows = held(fresh)
    fresh.victim.process.send_signal(loss)
    assert rows.result() == GROUPS_ANSWER
    assert query.report()["attempt"] == 2
    wait_for_workers(fresh.coordinator, 1)
    wait_until_idle(fresh.coordinator, fresh.other)


@LOSSES
def test_a_query_with_rows_delivered_fails_and_names_the_lost_worker(fresh, loss):
    query, reader, _ = half_read(fresh)
    fresh.victim.process.send_signal(loss)
    with pytest.raises(flight.FlightUnavailableError, match=fresh.proxy.url):
        reader.read_all()
    assert query.report()["state"] == "failed"
    wait_until_idle(fresh.coordinator, fresh.other)
    assert fresh.coordinator.sql(SPREAD, GROUPS) == GROUPS_ANSWER
    if loss == signal.SIGSTOP:
        fresh.victim.process.send_signal(signal.SIGCONT)
        wait_for_workers(fresh.coordinator, 2)
        wait_until_idle(fresh.victim)


def test_a_subquery_runs_again_too_after_a_worker_is_interrupted(fresh):
    _, rows = held(fresh, "SELECT count(*) AS c FROM t WHERE n > (SELECT avg(n) FROM t)")
    fresh.victim.process.send_signal(signal.SIGINT)
    assert rows.result() == [{"c": ROWS // 2}]
    wait_until_idle(fresh.coordinator, fresh.other)


def test_a_named_exchange_is_not_run_again_and_tells_every_reader(fresh):
    fresh.proxy.flowing.clear()
    fresh.coordinator.sql(SPREAD, f"CREATE EXCHANGE e PARTITION BY HASH (k) INTO 2 AS {GROUPS}")
    wait_until_busy(fresh.victim)
    fresh.victim.process.kill()
    for ticket in [b"e/0", b"e/1"]:
        with pytest.raises(FLIGHT_ERRORS, match=fresh.proxy.url):
            fresh.coordinator.connect().do_get(flight.Ticket(ticket), PATIENT).read_all()
    assert {row["state"] for row in fresh.coordinator.sql("SHOW EXCHANGES")} == {"failed"}
    wait_until_idle(fresh.coordinator, fresh.other)


def test_losing_the_last_worker_is_an_error_that_names_it(cluster, data):
    coordinator = cluster.serve("--data", data, "--workers", 0)
    worker = cluster.worker(coordinator)
    wait_for_workers(coordinator, 1)
    rows = Query(coordinator, ENDLESS).start()
    wait_until_busy(worker)
    worker.process.kill()
    with pytest.raises(flight.FlightUnavailableError, match=worker.url):
        rows.result()
    wait_until_idle(coordinator)


def test_workers_with_saturated_cpus_are_not_taken_for_dead(shared):
    query = Query(shared.coordinator, ENDLESS, "SET flightx.drivers = 16")
    rows = query.start()
    # Longer than a frozen worker may go unnoticed.
    eventually(lambda: rows.done() or query.report()["elapsed_ms"] > 11_000, "the time to pass")
    assert (query.report()["state"], query.report()["attempt"]) == ("running", 1)
    assert len(shared.coordinator.sql("SHOW WORKERS")) == 2
    shared.coordinator.sql(f"KILL QUERY '{query.id}'")
    wait_until_idle(*shared.nodes)


@LOSSES
def test_workers_drop_the_tasks_of_a_lost_coordinator_and_join_its_successor(cluster, data, loss):
    listen = ["--listen", f"127.0.0.1:{free_port()}"]
    site = start(cluster, data, *listen)
    _, reader, _ = half_read(site)
    wait_until_busy(site.other, site.victim)
    site.coordinator.process.send_signal(loss)
    wait_until_idle(site.other, site.victim)
    site.coordinator.stop()
    with pytest.raises(flight.FlightUnavailableError):
        reader.read_all()
    successor = cluster.serve("--data", data, "--workers", 0, *listen)
    wait_for_workers(successor, 2)
    assert successor.sql(SPREAD, GROUPS) == GROUPS_ANSWER


def test_a_control_stream_that_is_cut_or_stalled_costs_no_attempt(cluster, data):
    coordinator = cluster.serve("--data", data, "--workers", 1)
    control = cluster.proxy(coordinator.port)
    worker = cluster.worker(control)
    query = Query(coordinator, WIDE, *SMALL_BUFFERS)
    reader = query.open()
    first = reader.read_chunk().data
    control.flowing.clear()
    connections = control.connections
    eventually(lambda: control.connections > connections, "a new connection")
    control.flowing.set()
    for _ in range(3):
        heard = control.bytes_to_server
        eventually(lambda n=heard: control.bytes_to_server > n + 10_000, "heartbeats")
        control.cut()
    assert_is_wide_answer([first, *(chunk.data for chunk in reader)])
    assert [row["name"] for row in coordinator.sql("SHOW WORKERS")] == ["worker-1", "worker-2"]
    wait_until_idle(coordinator, worker)


def test_an_order_that_takes_longer_than_a_workers_patience_still_arrives(cluster, data):
    coordinator = cluster.serve("--data", data, "--workers", 0)
    control = cluster.proxy(coordinator.port)
    cluster.worker(control)
    control.bytes_per_second = 1_000_000
    # The subquery's value travels with the tasks.
    large = "(SELECT repeat('x', 5000000 + value) FROM range(1))"
    sql = f"SELECT count(*) AS n FROM t WHERE CAST(k AS TEXT) <> {large}"
    assert coordinator.sql(sql) == coordinator.sql("SELECT count(k) AS n FROM t")
    assert control.bytes_from_server > 5_000_000


def test_a_worker_that_joins_is_used_by_the_next_query(cluster, data):
    coordinator = cluster.serve("--data", data, "--workers", 1)
    before = Query(coordinator, GROUPS)
    assert before.start().result() == GROUPS_ANSWER
    cluster.worker(coordinator)
    wait_for_workers(coordinator, 2)
    after = Query(coordinator, GROUPS)
    assert after.start().result() == GROUPS_ANSWER
    assert len(nodes_of(after) - nodes_of(before)) == 1


def test_a_query_runs_on_the_workers_that_are_there_when_its_ticket_is_used(cluster, data):
    coordinator = cluster.serve("--data", data, "--workers", 1)
    early = Query(coordinator, GROUPS)
    worker = cluster.worker(coordinator)
    wait_for_workers(coordinator, 2)
    assert early.start().result() == GROUPS_ANSWER
    late = Query(coordinator, GROUPS)
    worker.process.terminate()
    assert worker.process.wait(DEADLINE_SECONDS) == 0
    assert late.start().result() == GROUPS_ANSWER
    assert len(nodes_of(early) - nodes_of(late)) == 1


def test_a_worker_of_another_build_is_refused_with_both_versions(shared, tmp_path):
    other, content = tmp_path / "flightx", Path(BINARY).read_bytes()
    assert b" (protocol " in content
    other.write_bytes(content.replace(b" (protocol ", b" (PROTOCOL "))
    other.chmod(0o700)
    command = [other, "worker", "--join", shared.coordinator.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    other.unlink()
    assert done.returncode == 1
    both = r"worker is flightx [\d.]+ \(PROTOCOL .*coordinator is flightx [\d.]+ \(protocol "
    assert re.search(both, done.stderr)
    assert len(shared.coordinator.sql("SHOW WORKERS")) == 2


def test_sigterm_lets_a_worker_finish_its_tasks_and_gives_it_no_more(fresh):
    _, reader, first = half_read(fresh)
    fresh.victim.process.terminate()
    eventually(lambda: count_in_state(fresh.coordinator, "WORKERS", "draining"), "the drain")
    meanwhile = Query(fresh.coordinator, GROUPS)
    assert meanwhile.start().result() == GROUPS_ANSWER
    assert {fragment["tasks"] for fragment in meanwhile.report()["fragments"]} == {1}
    assert_is_wide_answer([first, *(chunk.data for chunk in reader)])
    assert fresh.victim.process.wait(DEADLINE_SECONDS) == 0


def test_a_worker_drains_only_up_to_its_deadline(cluster, data):
    site = start(cluster, data, worker_args=["--drain-timeout", "200ms"])
    _, reader, _ = half_read(site)
    site.victim.process.terminate()
    assert site.victim.process.wait(DEADLINE_SECONDS) == 0
    with pytest.raises(flight.FlightUnavailableError, match=site.proxy.url):
        reader.read_all()


def test_sigterm_lets_a_coordinator_finish_its_queries_and_refuse_new_ones(fresh):
    _, reader, first = half_read(fresh)
    fresh.coordinator.process.terminate()

    def refusal():
        try:
            fresh.coordinator.sql(f"SELECT count(DISTINCT k) = {KEYS} FROM t")
        except flight.FlightUnavailableError as error:
            return str(error)

    assert "shutting down" in eventually(refusal, "a refusal")
    assert_is_wide_answer([first, *(chunk.data for chunk in reader)])
    assert fresh.coordinator.process.wait(DEADLINE_SECONDS) == 0


def test_a_draining_coordinator_waits_for_a_slow_client_to_take_the_last_page(cluster):
    coordinator = cluster.serve()
    query = Query(coordinator, "SELECT repeat('x', 300000) AS pad")
    reader = query.open()
    query.wait_until("finished")
    coordinator.process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        coordinator.process.wait(1)
    assert reader.read_all()["pad"].to_pylist() == ["x" * 300_000]
    assert coordinator.process.wait(DEADLINE_SECONDS) == 0


def test_a_coordinator_drains_only_up_to_its_deadline(cluster, data):
    site = start(cluster, data, "--drain-timeout", "200ms")
    _, reader, _ = half_read(site)
    site.coordinator.process.terminate()
    assert site.coordinator.process.wait(DEADLINE_SECONDS) == 0
    with pytest.raises(FLIGHT_ERRORS):
        reader.read_all()
    wait_until_idle(site.other, site.victim)


CLIENT = """
import sys, time, pyarrow.flight as flight
reader = flight.connect(sys.argv[1]).do_get(flight.Ticket(bytes.fromhex(sys.argv[2])))
time.sleep(3600)
"""
WORK = pytest.mark.parametrize(
    "work", [[ENDLESS], [WIDE, *SMALL_BUFFERS]], ids=["busy", "backpressured"]
)


@WORK
def test_a_vanished_client_frees_every_node(shared, work):
    query = Query(shared.coordinator, *work)
    command = [sys.executable, "-c", CLIENT, shared.coordinator.url, query.ticket.ticket.hex()]
    with subprocess.Popen(command) as client:
        try:
            wait_until_busy(shared.other, shared.victim)
        finally:
            client.kill()
    wait_until_idle(*shared.nodes)
    query.wait_until("cancelled")


def kill_query(site, query, _):
    site.coordinator.sql(f"KILL QUERY '{query.id}'")


def cancel_flight_info(_, query, __):
    cancelled = {1: 1}
    assert act(query.client, "CancelFlightInfo", encode((1, query.info.serialize()))) == cancelled


def cancel_call(_, __, reader):
    reader.cancel()


@WORK
@pytest.mark.parametrize("cancel", [kill_query, cancel_flight_info, cancel_call])
def test_cancelling_frees_every_node_even_while_the_client_does_not_read(shared, work, cancel):
    query = Query(shared.coordinator, *work)
    reader = query.open()
    wait_until_busy(shared.other, shared.victim)
    cancel(shared, query, reader)
    wait_until_idle(*shared.nodes)
    query.wait_until("cancelled")
    with pytest.raises(flight.FlightError, match="(?i)cancelled"):
        # `read_all` would raise KeyboardInterrupt for a call that its own side cancelled.
        list(reader) if cancel is cancel_call else reader.read_all()
