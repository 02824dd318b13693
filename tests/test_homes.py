"""Named exchanges that the workers serve: where they live, how they are read, and how they fail."""

import json
import signal
import time

import pyarrow.flight as flight
import pytest
from certificates import Authority
from flights import (
    BUFFER_BYTES,
    BY_KEY,
    CALL,
    ROWS,
    assert_every_row_once,
    assert_split_by_key,
    connect,
    create,
    drain,
    drop_all,
    open_ticket,
    pairs,
    read,
    refused,
    show,
    total,
    wait_for_state,
)
from homes import (
    ORDERS,
    SAME_CONNECTION,
    SCAN,
    Nodes,
    all_at_once,
    home_of,
    read_at_home,
    tables_of,
    write_big,
)
from support import DEADLINE_SECONDS, Cluster, eventually, execute, free_port


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_big(tmp_path_factory.mktemp("homes"))


@pytest.fixture(scope="module")
def shared_nodes(folder):
    with Cluster() as cluster:
        yield Nodes(cluster, folder, "--set", "serve_from=workers", "--ui", "127.0.0.1:0")


@pytest.fixture
def nodes(shared_nodes):
    yield shared_nodes
    drop_all(shared_nodes.server)
    shared_nodes.wait_until_idle()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("is_relayed", [False, True])
def test_partitions_are_whole_in_any_order_at_home_or_through_the_relay(nodes, order, is_relayed):
    info = create(nodes.server, "x", f"{BY_KEY} 7", SCAN)
    assert {home_of(it) for it in info.endpoints} == {worker.url for worker in nodes.workers}
    assert all(it.locations[1].uri.decode() == SAME_CONNECTION for it in info.endpoints)

    def relayed(endpoint):
        return read(nodes.server.url, endpoint.ticket.ticket)

    parts = order(info.endpoints, relayed if is_relayed else read_at_home)
    assert_split_by_key(parts)
    rows = show(nodes.server, "x")
    assert [row["rows_out"] for row in rows] == [len(part) for part in parts]
    assert {row["state"] for row in rows} == {"finished"}
    assert nodes.server.sql("SHOW QUERIES")[0]["rows"] == ROWS


def test_a_key_has_the_same_partition_as_on_the_coordinator(nodes):
    query = "SELECT id, k, CAST(k AS VARCHAR) AS text, k * 0.5 AS half FROM big WHERE id < 3000"
    clause = "PARTITION BY HASH (text, half) INTO 5"
    here = create(nodes.server, "here", clause, query, serve_from="coordinator")
    there = create(nodes.server, "there", clause, query)
    assert not here.endpoints[0].locations and here.schema == there.schema
    for one, other in zip(*(tables_of(nodes.server, it) for it in [here, there]), strict=True):
        assert len(one) and one.sort_by("id") == other.sort_by("id")


def test_a_partition_that_is_never_read_goes_to_disk_and_memory_stays_flat(nodes):
    never, *others = create(nodes.server, "x", f"{BY_KEY} 3", SCAN).endpoints
    parts = all_at_once(others)
    status = nodes.at(never).status()
    assert status["spilled_bytes"] > 40 * BUFFER_BYTES > status["buffered_bytes"]
    assert show(nodes.server, "x")[0]["state"] == "spilling"
    assert_split_by_key([*parts, read_at_home(never)])


def test_without_readers_the_producers_wait(nodes):
    create(nodes.server, "x", f"{BY_KEY} 3", SCAN)
    wait_for_state(nodes.server, "x", "backpressured")
    time.sleep(1)
    assert total(nodes.server, "x", "rows_in") < ROWS / 10
    assert total(nodes.server, "x", "spilled_bytes") == 0


def test_the_other_distributions(nodes):
    [single] = create(nodes.server, "single", "", f"{SCAN} ORDER BY id DESC").endpoints
    assert [id for id, _ in read_at_home(single)] == list(range(ROWS))[::-1]
    for part in all_at_once(create(nodes.server, "copies", "BROADCAST TO 4", SCAN).endpoints):
        assert_every_row_once([part])
    assert nodes.server.sql("SHOW QUERIES")[0]["rows"] == ROWS
    [shared] = create(nodes.server, "shared", "SHARED", SCAN).endpoints
    with connect(home_of(shared)) as one, connect(nodes.server.url) as other:
        streams = [open_ticket(client, "shared/0") for client in [one, other]]
        assert_every_row_once(all_at_once(streams, drain))


@pytest.mark.parametrize(
    "clause",
    [
        f"{BY_KEY} 5",
        f"(id INT, k INT) {BY_KEY} 5",
        "(id INT, k INT)",
        "PARTITION BY (id % 4) INTO 4",
        "PARTITION EVENLY INTO 5",
        "BROADCAST TO 2",
    ],
)
@pytest.mark.parametrize("limit", [None, 5000])
@pytest.mark.parametrize("serve_from", ["coordinator", "workers"])
def test_order_by_holds_in_each_partition(nodes, clause, limit, serve_from):
    tail = f"LIMIT {limit} OFFSET 7" if limit else ""
    query = f"SELECT id, k FROM big ORDER BY k DESC, -id {tail}"
    info = create(nodes.server, "x", clause, query, serve_from=serve_from)
    parts = [pairs(table) for table in tables_of(nodes.server, info)]
    wanted = sorted(((n % 997, n) for n in range(ROWS)), reverse=True)
    wanted = wanted[7 : 7 + limit] if limit else wanted
    for part in parts:
        assert part == sorted(part, key=lambda row: row[::-1], reverse=True)
    assert {row[::-1] for part in parts for row in part} == set(wanted)


@pytest.mark.parametrize("serve_from", ["coordinator", "workers"])
def test_a_retained_partition_resumes_at_any_row(nodes, serve_from):
    info = create(nodes.server, "x", f"{BY_KEY} 4", SCAN, retain=True, serve_from=serve_from)
    home = home_of(info.endpoints[3]) if serve_from == "workers" else nodes.server.url
    late = read(home, "x/3?from=9000")
    whole = read(home, "x/3")
    assert late == whole[9000:]
    for row in [0, 1, 1000, len(whole) - 1, len(whole)]:
        assert read(nodes.server.url, f"x/3?from={row}") == whole[row:]
    with refused("OUT_OF_RANGE", f"has {len(whole)} rows"):
        read(home, f"x/3?from={len(whole) + 1}")
    create(nodes.server, "once", "", SCAN, serve_from=serve_from)
    with refused("INVALID_ARGUMENT", "retain = true"):
        read(nodes.server.url, "once/0?from=1")


@pytest.mark.parametrize("is_relayed", [False, True])
def test_an_acknowledging_reader_resumes_and_closes(nodes, is_relayed):
    first, second = create(nodes.server, "x", f"{BY_KEY} 2", SCAN).endpoints

    def act(client, kind, body):
        return list(client.do_action((kind, json.dumps(body).encode()), CALL))

    with connect(nodes.server.url if is_relayed else home_of(second)) as client:
        act(client, "lane_batch", [{"close": {"name": "x", "partition": 1}}])
    rows, page = [], 0
    with connect(nodes.server.url if is_relayed else home_of(first)) as client:
        stream = open_ticket(client, "x/0?page=0&window=65536&compression=none")
        while (chunk := stream.read_chunk()).data is not None:
            rows += pairs(chunk.data)
            page += 1
            act(client, "acknowledge", {"name": "x", "partition": 0, "page": page, "window": 65536})
            if page == 5:
                stream.cancel()
                stream = open_ticket(client, "x/0?page=5&window=65536&compression=none")
    assert len(rows) == len(set(rows)) == show(nodes.server, "x")[0]["rows_in"] > ROWS / 3
    assert show(nodes.server, "x")[1]["state"] == "failed"


def test_every_view_says_where_a_partition_lives(nodes):
    statement = f'CREATE EXCHANGE "a""b" {BY_KEY} 4 AS SELECT id, k FROM big'
    [plan] = nodes.server.sql(f"EXPLAIN {statement}")
    assert 'Serve[a"b, worker-1 = [0, 3], worker-2 = [1], worker-3 = [2]]' in plan["plan"]
    [plan] = nodes.server.sql(f"EXPLAIN ANALYZE {statement}")
    assert "65,536" in plan["plan"] and not nodes.server.sql("SHOW EXCHANGES")

    info = create(nodes.server, '"a""b"', f"{BY_KEY} 4", SCAN)
    homes = [nodes.name_of(nodes.at(endpoint)) for endpoint in info.endpoints]
    rows = nodes.server.sql("SHOW EXCHANGES")
    assert [list(row.items())[-1] for row in rows] == [("node", home) for home in homes]
    [exchange] = nodes.server.api("/api/exchanges")["exchanges"]
    assert [row["node"] for row in exchange["partitions"]] == homes
    metric = f'flightx_exchange_partitions{{exchange="a\\"b",node="{homes[0]}"}} 2'
    assert metric in nodes.server.http("/metrics")[2]
    nodes.server.sql('DROP EXCHANGE "a""b"')


def test_a_failure_or_a_drop_reaches_the_readers_of_every_home(nodes):
    query = "SELECT id, k, pad, 1 / (id - 60000) AS broken FROM big"

    def fails(words):
        def reader(endpoint):
            with refused("ABORTED", words):
                read_at_home(endpoint)

        return reader

    all_at_once(create(nodes.server, "x", f"{BY_KEY} 3", query).endpoints, fails("by zero"))
    endpoint = create(nodes.server, "y", f"{BY_KEY} 3", SCAN).endpoints[1]
    with connect(home_of(endpoint)) as client:
        stream = open_ticket(client, "y/1")
        with refused("NOT_FOUND", "partition 2 is on another worker"):
            drain(open_ticket(client, "y/2"))
        nodes.server.sql("DROP EXCHANGE y")
        with refused("ABORTED", "was dropped"):
            drain(stream)


def test_an_exchange_on_the_workers_expires_only_when_idle(nodes):
    [endpoint] = create(nodes.server, "x", "", SCAN, idle_timeout="2s").endpoints
    with connect(home_of(endpoint)) as client:
        stream = open_ticket(client, "x/0")
        time.sleep(3)
        assert_every_row_once([drain(stream)])
    eventually(lambda: not show(nodes.server, "x"), "the exchange to expire")


def test_a_lost_home_fails_its_own_readers_by_name(cluster, folder):
    nodes = Nodes(cluster, folder)
    options = {"serve_from": "workers"}
    kept = create(nodes.server, "kept", f"{BY_KEY} 3", SCAN, retain=True, **options).endpoints
    parts = all_at_once(kept)
    live = create(nodes.server, "live", f"{BY_KEY} 3", SCAN, **options).endpoints
    waiting = create(nodes.server, "waiting", f"{BY_KEY} 3", None, **options).endpoints
    name = nodes.name_of(nodes.at(kept[0]))
    nodes.at(kept[0]).stop()
    for ticket, url in [("kept/0", nodes.server.url), ("live/0", nodes.server.url)]:
        with pytest.raises(flight.FlightUnavailableError, match=name):
            read(url, ticket)
    for endpoint in [live[1], waiting[1]]:
        with pytest.raises(flight.FlightUnavailableError, match=name):
            read_at_home(endpoint)
    assert read_at_home(kept[1]) == parts[1]
    assert name in show(nodes.server, "kept")[0]["error"]
    with refused("INVALID_ARGUMENT", "'kept'", name):
        nodes.server.sql("SELECT count(*) FROM exchange('kept')")


def test_a_draining_worker_serves_its_partitions_to_the_end(cluster, folder):
    nodes = Nodes(cluster, folder, workers=2, worker_args=["--drain-timeout", "1h"])
    query = "SELECT id, k FROM big"
    info = create(nodes.server, "x", f"{BY_KEY} 2", query, serve_from="workers", buffer_size="8MiB")
    eventually(lambda: total(nodes.server, "x", "rows_in") == ROWS, "the query to end")
    leaving = nodes.at(info.endpoints[0])
    leaving.process.send_signal(signal.SIGTERM)
    nodes.server.logged("is draining")
    time.sleep(1)
    assert_split_by_key(all_at_once(info.endpoints))
    assert leaving.process.wait(DEADLINE_SECONDS) == 0
    nodes.server.logged(" left")
    assert [row["state"] for row in show(nodes.server, "x")] == ["finished"] * 2


def test_clients_are_sent_to_the_client_url(cluster, folder):
    server = cluster.serve("--workers", 0, "--data", folder)
    port = free_port()
    proxy = cluster.proxy(port)
    cluster.worker(server, "--listen", f"127.0.0.1:{port}", "--client-url", proxy.url)
    [endpoint] = create(server, "x", "", SCAN, serve_from="workers").endpoints
    assert home_of(endpoint) == proxy.url
    assert_every_row_once([read_at_home(endpoint)])


def test_the_clients_token_opens_homes_and_nothing_else_under_tls(cluster, folder, tmp_path):
    authority = Authority(tmp_path / "tls")
    of_nodes = {"FLIGHTX_CLUSTER_TOKEN": "nodes"}
    both = of_nodes | {"FLIGHTX_TOKEN": "clients"}
    server = cluster.serve("--workers", 1, "--data", folder, *authority.args, env=both)
    cluster.worker(server, *authority.args, env=of_nodes)

    def client_of(url):
        return flight.connect(url, tls_root_certs=authority.ca.read_bytes())

    def bearer(token):
        headers = [(b"authorization", f"Bearer {token}".encode())] if token else []
        return flight.FlightCallOptions(timeout=DEADLINE_SECONDS, headers=headers)

    sql = f"CREATE EXCHANGE x {BY_KEY} 2 WITH (serve_from = 'workers', retain = true) AS {SCAN}"
    with client_of(server.url) as client:
        info = client.get_flight_info(flight.FlightDescriptor.for_command(sql), bearer("clients"))
        relayed = [drain(client.do_get(it.ticket, bearer("clients"))) for it in info.endpoints]
    assert_split_by_key(relayed)
    for endpoint, rows in zip(info.endpoints, relayed, strict=True):
        assert home_of(endpoint).startswith("grpc+tls://")
        with client_of(home_of(endpoint)) as client:
            assert drain(client.do_get(endpoint.ticket, bearer("clients"))) == rows
            assert list(client.do_action("status", bearer("clients")))
            for token in [None, "guess"]:
                with pytest.raises(flight.FlightUnauthenticatedError, match="token"):
                    drain(client.do_get(endpoint.ticket, bearer(token)))
            with pytest.raises(flight.FlightUnauthorizedError, match="CLUSTER_TOKEN"):
                drain(client.do_get(flight.Ticket("@q1_0.1.0.1.0/0"), bearer("clients")))


def test_a_session_starts_from_the_servers_settings_and_returns_to_them(cluster):
    zone = "datafusion.execution.time_zone"
    server = cluster.serve("--set", "SERVE_FROM=Workers", "--set", f"{zone}=+02:00")
    with server.connect() as client:
        for name, default, other in [
            ("flightx.serve_from", "workers", "coordinator"),
            (zone, "+02:00", "+05:00"),
        ]:
            values = []
            for statement in ["SELECT 1", f"SET {name} = '{other}'", f"RESET {name}"]:
                execute(client, statement)
                values.append(execute(client, f"SHOW {name}")["value"][0].as_py())
            assert values == [default, other, default]
    for setting, words in [("result_endpoints=workers", "SQL session"), ("nope=1", "no such")]:
        with pytest.raises(AssertionError, match=words):
            cluster.serve("--set", setting)


@pytest.mark.parametrize("limit, most", [("128MiB", 32), ("1GiB", 128), ("8GiB", 256)])
def test_the_default_buffer_grows_with_partitions_within_the_memory_limit(cluster, limit, most):
    server = cluster.serve("--ui", "127.0.0.1:0", "--memory-limit", limit)
    for name, clause in [("a", "512"), ("b", "4096"), ("c", "4096 WITH (buffer_size = '1MiB')")]:
        server.sql(f"CREATE EXCHANGE {name} PARTITION BY HASH (k) INTO {clause}")
    exchanges = server.api("/api/exchanges")["exchanges"]
    assert [each["buffer_limit_bytes"] >> 20 for each in exchanges] == [32, most, 1]
