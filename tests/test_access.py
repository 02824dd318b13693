"""Who can reach a node, and what each token allows. test_files.py has the limits on paths."""

import base64
import http.client
import json
import os
import re
import ssl
import subprocess
from urllib.parse import urlsplit

import psutil
import pyarrow as pa
import pyarrow.flight as flight
import pytest
from certificates import Authority
from support import BINARY, DEADLINE_SECONDS, Cluster, execute
from watched import (
    FLIGHT_ERRORS,
    GROUPS,
    GROUPS_ANSWER,
    PATIENT,
    ROWS,
    SMALL_BUFFERS,
    SPREAD,
    WIDE,
)

CLIENT, CLUSTER = "clients-4c1e", "nodes-9b7d"
TOKENS = {"FLIGHTX_TOKEN": CLIENT, "FLIGHTX_CLUSTER_TOKEN": CLUSTER}
UI = ["--ui", "127.0.0.1:0"]
DENIED = (flight.FlightUnauthenticatedError, flight.FlightUnauthorizedError)


def bearer(token):
    headers = [(b"authorization", f"Bearer {token}".encode())] if token else []
    return flight.FlightCallOptions(headers=headers, timeout=DEADLINE_SECONDS)


def run(*args, env=None):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("FLIGHTX_")}
    command, env = [BINARY, *map(str, args)], clean | (env or {})
    return subprocess.run(
        command, input="", capture_output=True, text=True, env=env, timeout=DEADLINE_SECONDS
    )


def refusal(*args, env=None):
    done = run(*args, env=env)
    assert done.returncode == 1, done.stderr
    assert "listening" not in done.stderr
    return done.stderr


def request(node, path, method="GET", tls=None, **headers):
    """The status of the web UI's answer."""
    address = urlsplit(node.ui).netloc
    if tls:
        connection = http.client.HTTPSConnection(address, timeout=DEADLINE_SECONDS, context=tls)
    else:
        connection = http.client.HTTPConnection(address, timeout=DEADLINE_SECONDS)
    try:
        connection.request(method, path, headers={k.replace("_", "-"): headers[k] for k in headers})
        return connection.getresponse().status
    finally:
        connection.close()


def listening(node):
    connections = psutil.Process(node.process.pid).net_connections()
    return [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]


def assert_answers(client, options=PATIENT):
    execute(client, SPREAD, options)
    assert execute(client, GROUPS, options).to_pylist() == GROUPS_ANSWER


@pytest.fixture(scope="module")
def guarded(data):
    """A coordinator with both tokens and a worker inside, and a worker beside it."""
    with Cluster() as cluster:
        coordinator = cluster.serve("--data", data, "--workers", 1, *UI, env=TOKENS)
        yield coordinator, cluster.worker(coordinator, env=TOKENS)


def test_every_port_is_on_loopback_by_default(guarded):
    assert [[port.ip for port in listening(node)] for node in guarded] == [
        ["127.0.0.1"] * 3,
        ["127.0.0.1"],
    ]
    usage = " ".join(run("serve", "--help").stdout.split())
    assert "[default: 127.0.0.1:50051]" in usage


@pytest.mark.parametrize(
    ("args", "variable"),
    [
        (["serve", "--listen", "0.0.0.0:0"], "FLIGHTX_TOKEN"),
        (["serve", "--listen", "127.0.0.1:0", "--ui", "0.0.0.0:0"], "FLIGHTX_TOKEN"),
        (["sql", "--listen", "0.0.0.0:0"], "FLIGHTX_TOKEN"),
        (["sql", "--ui", "0.0.0.0:0"], "FLIGHTX_TOKEN"),
    ],
)
def test_a_public_address_needs_a_token(args, variable):
    message = refusal(*args)
    assert variable in message and "--insecure" in message


def test_a_public_cluster_runs_with_tokens_or_insecure(cluster, data):
    public = ["--listen", "0.0.0.0:0"]
    for extra, env, token in [([], TOKENS, CLIENT), (["--insecure"], {}, None)]:
        coordinator = cluster.serve("--data", data, "--workers", 1, *public, *extra, env=env)
        coordinator.url = f"grpc://127.0.0.1:{coordinator.port}"
        assert "FLIGHTX_CLUSTER_TOKEN" in refusal("worker", "--join", coordinator.url, *public)
        cluster.worker(coordinator, *public, *extra, env=env)
        assert_answers(coordinator.connect(), bearer(token))
        assert execute(coordinator.connect(), "SHOW WORKERS", bearer(token)).num_rows == 2


def test_the_two_tokens_must_differ():
    same = {"FLIGHTX_TOKEN": CLIENT, "FLIGHTX_CLUSTER_TOKEN": CLIENT}
    assert "must differ" in refusal("serve", "--listen", "127.0.0.1:0", env=same)


def put(client, options):
    writer, _ = client.do_put(flight.FlightDescriptor.for_path("e"), pa.schema([]), options)
    writer.close()


SELECT = flight.FlightDescriptor.for_command("SELECT 1")
CLIENT_CALLS = {
    "GetFlightInfo": lambda client, options: client.get_flight_info(SELECT, options),
    "GetSchema": lambda client, options: client.get_schema(SELECT, options),
    "ListFlights": lambda client, options: list(client.list_flights(b"", options)),
    "DoGet": lambda client, options: client.do_get(flight.Ticket(b"e/0"), options).read_all(),
    "DoPut": put,
    "query": lambda client, options: list(client.do_action(("query", b"q1"), options)),
    "kill": lambda client, options: list(client.do_action(("kill", b"q1"), options)),
    "options": lambda client, options: list(client.do_action("GetSessionOptions", options)),
}


@pytest.mark.parametrize("call", CLIENT_CALLS)
def test_every_client_call_needs_the_clients_token(guarded, call):
    with guarded[0].connect() as client:
        for token in [None, "wrong", CLIENT[:-1], CLIENT + "x", CLUSTER]:
            # pyarrow's `get_schema` raises OSError for any status.
            with pytest.raises((*DENIED, OSError), match="FLIGHTX_TOKEN"):
                CLIENT_CALLS[call](client, bearer(token))


def test_status_needs_either_token_on_every_port(guarded):
    coordinator, worker = guarded
    ports = {port.port for node in guarded for port in listening(node)}
    for port in ports - {urlsplit(coordinator.ui).port}:
        with flight.connect(f"grpc://127.0.0.1:{port}") as client:
            with pytest.raises(flight.FlightUnauthenticatedError):
                list(client.do_action("status", PATIENT))
            for token in [CLIENT, CLUSTER]:
                [status] = client.do_action("status", bearer(token))
                assert "tasks" in json.loads(status.body.to_pybytes())
    assert not re.search(f"{CLIENT}|{CLUSTER}", coordinator.log + worker.log)


def test_the_token_may_be_the_password_of_the_handshake(guarded):
    with guarded[0].connect() as client:
        for password in ["wrong", CLUSTER]:
            with pytest.raises(DENIED):
                client.authenticate_basic_token("anyone", password, PATIENT)
        header = client.authenticate_basic_token("anyone", CLIENT, PATIENT)
        assert_answers(client, flight.FlightCallOptions(headers=[header]))


def test_only_the_cluster_token_lets_a_worker_join(guarded, cluster):
    only_clients = cluster.serve(env={"FLIGHTX_TOKEN": CLIENT})
    for coordinator in [guarded[0], only_clients]:
        for env in [{}, {"FLIGHTX_TOKEN": CLIENT}, {"FLIGHTX_CLUSTER_TOKEN": CLIENT}]:
            assert "FLIGHTX_CLUSTER_TOKEN" in refusal("worker", "--join", coordinator.url, env=env)
        assert execute(coordinator.connect(), "SHOW WORKERS", bearer(CLIENT)).num_rows == 2


def test_a_clients_token_cannot_touch_the_pages_inside_a_query(guarded):
    coordinator, worker = guarded
    owner, options = coordinator.connect(), bearer(CLIENT)
    for setting in [SPREAD, *SMALL_BUFFERS]:
        execute(owner, setting, options)
    info = owner.get_flight_info(flight.FlightDescriptor.for_command(WIDE), options)
    reader = owner.do_get(info.endpoints[0].ticket, options)
    rows = reader.read_chunk().data.num_rows
    query = json.loads(info.app_metadata)["query_id"]
    client, found = worker.connect(), 0
    for name in [f"@{query}.1.0.1.{task}" for task in range(2)]:
        lane = {"name": name, "partition": 0}
        with pytest.raises(flight.FlightUnauthorizedError, match="FLIGHTX_CLUSTER_TOKEN"):
            client.do_get(flight.Ticket(f"{name}/0"), options).read_all()
        for kind, body in [("close", lane), ("lane_batch", [{"close": lane}])]:
            with pytest.raises(flight.FlightUnauthorizedError, match="FLIGHTX_CLUSTER_TOKEN"):
                list(client.do_action((kind, json.dumps(body).encode()), options))
        # The cluster's token shows that one of these names is real, by asking beyond its lanes.
        with pytest.raises(FLIGHT_ERRORS) as error:
            client.do_get(flight.Ticket(f"{name}/9"), bearer(CLUSTER)).read_all()
        found += not isinstance(error.value, pa.ArrowKeyError)
    assert found == 1
    assert rows + reader.read_all().num_rows == ROWS


def test_a_worker_takes_no_sql_and_no_control_stream(guarded):
    with guarded[1].connect() as client:
        with pytest.raises(FLIGHT_ERRORS, match="this is a worker"):
            execute(client, "SELECT 1", bearer(CLIENT))
        for token, why in [(CLIENT, "FLIGHTX_CLUSTER_TOKEN"), (CLUSTER, "this is a worker")]:
            with pytest.raises(FLIGHT_ERRORS, match=why):
                client.do_exchange(SELECT, bearer(token))[1].read_all()


def test_a_results_ticket_is_random_and_listed_nowhere(guarded):
    with guarded[0].connect() as client:
        infos = [client.get_flight_info(SELECT, bearer(CLIENT)) for _ in range(2)]
        tickets = [info.endpoints[0].ticket.ticket.decode() for info in infos]
        secrets = [re.search("[0-9a-f]{32}", ticket)[0] for ticket in tickets]
        assert sum(a != b for a, b in zip(*secrets, strict=True)) > 16
        assert secrets[0] not in str(execute(client, "SHOW QUERIES", bearer(CLIENT)).to_pylist())
        with pytest.raises(pa.ArrowKeyError):
            client.do_get(flight.Ticket(tickets[0].replace(secrets[0], "0" * 32)), bearer(CLIENT))
        with pytest.raises(DENIED):
            client.do_get(flight.Ticket(tickets[0]), bearer(CLUSTER))
        assert client.do_get(flight.Ticket(tickets[0]), bearer(CLIENT)).read_all().num_rows == 1


def test_the_cluster_inside_the_shell_admits_nobody_else():
    command = [BINARY, "sql", "--format", "csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdin.write(b"SELECT 1;\n")
        shell.stdin.flush()
        assert shell.stdout.readline()
        connections = psutil.Process(shell.pid).net_connections()
        ports = [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]
        assert [port.ip for port in ports] == ["127.0.0.1"] * 3
        for port in ports:
            with pytest.raises(flight.FlightUnauthenticatedError):
                list(flight.connect(f"grpc://127.0.0.1:{port.port}").do_action("status", PATIENT))


def test_the_ui_needs_the_clients_token(guarded):
    node = guarded[0]
    basic = "Basic " + base64.b64encode(f"anyone:{CLIENT}".encode()).decode()
    for path in ["/", "/api/queries", "/api/workers", "/metrics"]:
        assert request(node, path) == 401
        assert request(node, path, authorization=f"Bearer {CLUSTER}") == 401
        assert request(node, path, authorization=f"Bearer {CLIENT}") == 200
        assert request(node, path, authorization=basic) == 200
    assert request(node, "/healthz") == 200


def test_the_ui_refuses_foreign_hosts_and_writes_from_other_sites(cluster):
    node = cluster.serve(*UI)
    port = urlsplit(node.ui).port
    for host in ["localhost", "127.0.0.1", "[::1]"]:
        assert request(node, "/api/queries", host=f"{host}:{port}") == 200
    for host in ["other.example", "localhost.other.example", "127.0.0.1.example", ""]:
        assert request(node, "/api/queries", host=f"{host}:{port}") == 403
    info = node.connect().get_flight_info(SELECT, PATIENT)
    kill = f"/api/queries/{json.loads(info.app_metadata)['query_id']}/kill"
    assert request(node, kill) == 405
    assert request(node, kill, "POST") == 403
    for origin in ["http://other.example", f"http://127.0.0.1:{port + 1}", "null"]:
        assert request(node, kill, "POST", origin=origin, x_flightx_request="1") == 403
    assert node.sql("SHOW QUERIES")[0]["state"] != "cancelled"
    assert request(node, kill, "POST", origin=node.ui, x_flightx_request="1") == 204
    assert node.sql("SHOW QUERIES")[0]["state"] == "cancelled"


def test_tls_covers_clients_nodes_and_the_ui(cluster, data, tmp_path):
    ours, theirs = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs")
    coordinator = cluster.serve("--data", data, "--workers", 1, *UI, *ours.args, env=TOKENS)
    worker = cluster.worker(coordinator, *ours.args, env=TOKENS)
    assert_answers(coordinator.connect(tls_root_certs=ours.ca.read_bytes()), bearer(CLIENT))
    shell = ["sql", "--connect", coordinator.url, "--format", "ndjson", "-c", "SHOW WORKERS"]
    workers = run(*shell, "--tls-ca", ours.ca, env=TOKENS).stdout.splitlines()
    assert [json.loads(row)["rows_scanned"] > 0 for row in workers] == [True, True]
    assert "certificate" in refusal(*shell, "--tls-ca", theirs.ca, env=TOKENS)
    for node in [coordinator, worker]:
        assert node.url.startswith("grpc+tls://")
        in_the_clear = flight.connect(node.url.replace("+tls", ""))
        for client in [in_the_clear, node.connect(tls_root_certs=theirs.ca.read_bytes())]:
            with pytest.raises(flight.FlightUnavailableError):
                list(client.do_action("status", bearer(CLIENT)))

    assert coordinator.ui.startswith("https://")
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with pytest.raises(ssl.SSLCertVerificationError):
        request(coordinator, "/healthz", tls=trusting)
    trusting.load_verify_locations(ours.ca)
    assert request(coordinator, "/", tls=trusting, authorization=f"Bearer {CLIENT}") == 200
    with pytest.raises((http.client.HTTPException, OSError)):
        request(coordinator, "/healthz")


def test_a_worker_cannot_take_a_tls_cluster_down_to_plain_text(cluster, tmp_path):
    ours, theirs = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs")
    coordinator = cluster.serve("--workers", 0, *ours.args)
    join = ["worker", "--join", coordinator.url]
    assert "--tls-cert" in refusal(*join, "--tls-ca", ours.ca)
    assert "certificate" in refusal(*join, *theirs.args)
    assert "grpc+tls://" in refusal(
        "worker", "--join", coordinator.url.replace("+tls", ""), *ours.args
    )


def test_unusable_certificates_are_named(tmp_path):
    ours, theirs = Authority(tmp_path / "ours"), Authority(tmp_path / "theirs")
    serve = ["serve", "--listen", "127.0.0.1:0"]
    for cert, key, culprit in [
        (ours.cert, theirs.key, theirs.key),
        (ours.key, ours.key, ours.key),
        (tmp_path / "missing.pem", ours.key, tmp_path / "missing.pem"),
    ]:
        assert str(culprit) in refusal(*serve, "--tls-cert", cert, "--tls-key", key)
