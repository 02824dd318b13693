"""Results with an endpoint on each worker, read by pyarrow, ADBC and the shell."""

import subprocess

import adbc_driver_flightsql.dbapi as adbc
import pyarrow.flight as flight
import pytest
from flights import (
    BUFFER_BYTES,
    CALL,
    KEYS,
    ROWS,
    assert_every_row_once,
    connect,
    drain,
    open_ticket,
    pairs,
    read,
    refused,
)
from homes import (
    ORDERS,
    SCAN,
    Nodes,
    all_at_once,
    home_of,
    read_at_home,
    result_on_workers,
    write_big,
)
from support import BINARY, DEADLINE_SECONDS, Cluster, eventually, execute

# Its tasks feed each other, so one that waits for its reader holds up all the others.
JOIN = "SELECT a.id, b.k, a.pad FROM big a JOIN big b ON a.id = b.id"
ON_WORKERS = "SET flightx.result_endpoints = 'workers'"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_big(tmp_path_factory.mktemp("results"))


@pytest.fixture(scope="module")
def shared_nodes(folder):
    with Cluster() as cluster:
        yield Nodes(cluster, folder, "--set", "join_distribution=partitioned")


@pytest.fixture
def nodes(shared_nodes):
    yield shared_nodes
    shared_nodes.wait_until_idle()


def last_query(nodes):
    return nodes.server.sql("SHOW QUERIES")[0]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("sql", [SCAN, JOIN])
def test_a_result_is_whole_in_any_order(nodes, order, sql):
    info = result_on_workers(nodes.server, sql)
    assert [home_of(it) for it in info.endpoints] == [worker.url for worker in nodes.workers]
    assert not info.ordered and last_query(nodes)["state"] == "queued"
    assert_every_row_once(order(info.endpoints))
    assert (last_query(nodes)["state"], last_query(nodes)["rows"]) == ("finished", ROWS)
    for url in [home_of(info.endpoints[0]), nodes.server.url]:
        with refused("NOT_FOUND", "has been used"):
            read(url, info.endpoints[0].ticket.ticket)


def test_an_endpoint_that_is_never_read_holds_nobody_up(nodes):
    never, *others = result_on_workers(nodes.server, JOIN).endpoints
    parts = all_at_once(others, lambda it: read(nodes.server.url, it.ticket.ticket))
    status = nodes.at(never).status()
    assert status["spilled_bytes"] > 40 * BUFFER_BYTES > status["buffered_bytes"]
    assert_every_row_once([*parts, read_at_home(never)])


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 AS id, 2 AS k",
        "SELECT id, k FROM big WHERE id < 0",
        "SELECT count(*) AS id, max(k) AS k FROM big",
        "SELECT min(id) AS id, k FROM big GROUP BY k",
        "SELECT id, k FROM big WHERE id > (SELECT max(id) - 9 FROM big)",
        "SELECT 7 AS id, 8 AS k FROM big LIMIT 20000",
        "SELECT id, k FROM big WHERE id < 5 UNION ALL SELECT 1, 2",
        "WITH RECURSIVE r (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM r WHERE id < 9) "
        "SELECT id, id AS k FROM r",
        "WITH m AS MATERIALIZED (SELECT id, k FROM big) SELECT id, k FROM m WHERE k = 3",
    ],
)
def test_every_shape_of_plan_gives_the_same_rows(nodes, sql):
    parts = all_at_once(result_on_workers(nodes.server, sql).endpoints)
    with nodes.server.connect() as client:
        assert sorted(sum(parts, [])) == sorted(pairs(execute(client, sql)))


def test_an_ordered_result_and_a_listing_have_one_endpoint(nodes):
    for sql in [f"{SCAN} ORDER BY k LIMIT 5", "SHOW WORKERS", "SHOW TABLES", f"EXPLAIN {SCAN}"]:
        info = result_on_workers(nodes.server, sql)
        assert info.ordered and [it.locations for it in info.endpoints] == [[]]


def test_adbc_and_the_shell_read_every_endpoint(nodes):
    with adbc.connect(nodes.server.url, autocommit=True) as connection, connection.cursor() as it:
        it.execute(ON_WORKERS)
        it.execute(JOIN)
        assert_every_row_once([pairs(it.fetch_arrow_table())])
        assert len(it.adbc_execute_partitions(f"{SCAN} LIMIT 1")[0]) == 3
    script = ["--format", "csv", "-c", ON_WORKERS, "-c", "SELECT id, k FROM big"]
    shell = [BINARY, "sql", "--connect", nodes.server.url, *script]
    lines = subprocess.check_output(shell, text=True, timeout=DEADLINE_SECONDS).split()[1:]
    assert sorted(lines) == sorted(f"{n},{n % KEYS}" for n in range(ROWS))


def test_the_shell_falls_back_to_the_coordinator(cluster, folder):
    nodes = Nodes(cluster, folder, workers=1)
    closed = cluster.proxy(1)
    closed.stop()
    cluster.worker(nodes.server, "--client-url", closed.url)
    script = ["--format", "csv", "-c", ON_WORKERS, "-c", "SELECT id FROM big"]
    shell = [BINARY, "sql", "--connect", nodes.server.url, *script]
    lines = subprocess.check_output(shell, text=True, timeout=DEADLINE_SECONDS).split()[1:]
    assert sorted(map(int, lines)) == list(range(ROWS))


def test_a_reader_that_leaves_cancels_the_query(nodes):
    first, *others = result_on_workers(nodes.server, JOIN).endpoints
    with connect(home_of(first)) as client:
        stream = open_ticket(client, first.ticket.ticket)
        stream.read_chunk()
        stream.cancel()
    eventually(lambda: last_query(nodes)["state"] == "cancelled", "the query to be cancelled")
    for endpoint in others:
        with refused("ABORTED", "the client left"):
            read_at_home(endpoint)


def test_a_failure_reaches_the_reader_with_its_cause(nodes):
    def outcome(endpoint):
        try:
            return len(read_at_home(endpoint))
        except flight.FlightError as error:
            return str(error)
        except OSError as error:
            return str(error)

    sql = "SELECT id, k, pad, 1 / (id - 60000) FROM big"
    outcomes = all_at_once(result_on_workers(nodes.server, sql).endpoints, outcome)
    errors = [it for it in outcomes if isinstance(it, str)]
    assert errors and all("by zero" in error for error in errors)
    assert last_query(nodes)["state"] == "failed"


def test_a_lost_worker_fails_the_result_by_name(cluster, folder):
    nodes = Nodes(cluster, folder, "--set", "join_distribution=partitioned")
    endpoints = result_on_workers(nodes.server, JOIN).endpoints
    name = nodes.name_of(nodes.workers[0])
    with connect(nodes.server.url) as client:
        streams = [client.do_get(it.ticket, CALL) for it in endpoints]
        streams[0].read_chunk()
        nodes.workers[0].stop()
        for stream in streams:
            with pytest.raises(flight.FlightUnavailableError, match=name):
                drain(stream)
    nodes.wait_until_idle()
