"""Clients behind a real nginx, which shares its connections to the server among all of them."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.flight as flight
import pytest
from adbc_driver_flightsql import DatabaseOptions, dbapi
from adbc_driver_manager import Error
from flight_sql_wire import fetch, prepare
from flights import CALL, refused, show
from support import BINARY, DEADLINE_SECONDS, Cluster, eventually, execute, free_port

EXAMPLE = (Path(__file__).parent.parent / "deploy/nginx.conf").read_text()
CONFIGURATIONS = {
    "example": EXAMPLE,
    "no header": re.sub(r"grpc_set_header .*;", "", EXAMPLE),
    "a connection for each call": re.sub(r"keepalive 16;|grpc_set_header .*;", "", EXAMPLE),
}
SETTING = "SELECT value FROM information_schema.df_settings WHERE name = 'flightx.drivers'"
COOKIES = {DatabaseOptions.WITH_COOKIE_MIDDLEWARE.value: "true"}


@contextmanager
def nginx(folder, configuration, server):
    """Yields its URL."""
    binary = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    assert binary, "these tests need nginx"
    port = free_port()
    site = configuration.replace(":50051", f":{server.port}").replace(":50080", f":{port}")
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    folders = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        f"http {{ access_log off; {folders}\n{site} }}"
    )

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0 or process.poll() is not None

    with subprocess.Popen([binary, "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            eventually(is_listening, "nginx")
            yield f"grpc://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module", params=CONFIGURATIONS)
def url(request, shared_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    with nginx(folder, CONFIGURATIONS[request.param], shared_server) as url:
        yield url


class CookieJar(flight.ClientMiddlewareFactory):
    def __init__(self):
        self.cookies = {}

    def start_call(self, _):
        jar = self

        class Call(flight.ClientMiddleware):
            def sending_headers(self):
                return {"cookie": "; ".join(jar.cookies.values())} if jar.cookies else {}

            def received_headers(self, headers):
                for cookie in headers.get("set-cookie", []):
                    jar.cookies[cookie.split("=")[0]] = cookie.split(";")[0]

        return Call()


def rows(connection, *statements):
    with connection.cursor() as cursor:
        return [cursor.execute(sql).fetchall() for sql in statements][-1]


def setting(client, options=None):
    return execute(client, SETTING, options)["value"][0].as_py()


@pytest.mark.parametrize("identity", [COOKIES, {"username": "me", "password": "any"}])
def test_each_adbc_client_keeps_its_own_settings_and_tables(url, identity):
    def connect():
        return dbapi.connect(url, db_kwargs=identity, autocommit=True)

    with connect() as first, connect() as second, connect() as third:
        default = rows(third, SETTING)
        rows(first, "SET flightx.drivers = 37", "CREATE TEMP TABLE mine AS SELECT 1 AS n")
        rows(second, "SET flightx.drivers = 41")
        for _ in range(3):
            seen = [rows(client, SETTING) for client in (first, second, third)]
            assert seen == [[("37",)], [("41",)], default]
        assert rows(first, "SELECT n FROM mine") == [(1,)]
        with pytest.raises(Error, match="mine"):
            rows(second, "SELECT n FROM mine")


def test_a_set_that_would_be_lost_is_refused_or_warned_of_and_reaches_nobody(url):
    with flight.connect(url) as plain, dbapi.connect(url, autocommit=True) as adbc:
        default = setting(plain)
        for statement in ["SET flightx.drivers = 37", "CREATE TEMP TABLE t AS SELECT 1"]:
            with pytest.raises(Error, match="behind a proxy.*with_cookie_middleware"):
                rows(adbc, statement)
        with adbc.cursor() as cursor, pytest.raises(Error, match="behind a proxy"):
            cursor.executescript("SET flightx.drivers = 37")

        command = flight.FlightDescriptor.for_command("SET flightx.drivers = 41")
        [warning] = json.loads(plain.get_flight_info(command, CALL).app_metadata)["warnings"]
        assert "keeps cookies" in warning
        assert (setting(plain), rows(adbc, SETTING)) == (default, [(default,)])


def test_a_first_call_may_set_and_the_shell_needs_nothing(url):
    with flight.connect(url, middleware=[CookieJar()]) as client, flight.connect(url) as other:
        execute(client, "SET flightx.drivers = 37")
        assert setting(client) == "37" != setting(other)
    script = f"SET flightx.drivers = 41; {SETTING}"
    shell = [BINARY, "sql", "--connect", url, "--format", "csv", "-c", script]
    done = subprocess.run(shell, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert (done.stdout.split(), done.stderr) == (["value", "41"], "")


def test_a_prepared_statement_outlives_the_proxys_connections(url):
    with flight.connect(url) as client:
        handle = prepare(client, "SELECT 42 AS n")[1]
        for _ in range(3):
            assert fetch(client, "CommandPreparedStatementQuery", (1, handle))["n"][0].as_py() == 42


@pytest.mark.parametrize("letter", ["x", " ", "é", "語", "🦀"])
def test_a_long_error_arrives_with_its_cause(url, letter):
    with flight.connect(url) as client:
        with refused("INVALID_ARGUMENT", f"begin{letter}", f"{letter}end"):
            execute(client, f'SELECT "begin{letter * 5000}end"')
        with refused("ABORTED", f"begin{letter}", f"{letter}end"):
            execute(client, f"SELECT ('begin{letter * 5000}end' || value)::INT FROM range(3)")


def test_the_handshake_of_a_guarded_server_names_a_session(tmp_path):
    with Cluster() as cluster:
        server = cluster.serve(env={"FLIGHTX_TOKEN": "sesame"})
        with nginx(tmp_path, EXAMPLE, server) as url, flight.connect(url) as client:
            first, second = (
                flight.FlightCallOptions(headers=[client.authenticate_basic_token("me", "sesame")])
                for _ in range(2)
            )
            execute(client, "SET flightx.drivers = 37", first)
            assert setting(client, first) == "37" != setting(client, second)

            # The same token is good at the workers, and is no good without its first part.
            sql = "CREATE EXCHANGE e WITH (serve_from = 'workers') AS SELECT 1"
            [endpoint] = client.get_flight_info(
                flight.FlightDescriptor.for_command(sql), first
            ).endpoints
            with flight.connect(endpoint.locations[0]) as worker:
                assert worker.do_get(endpoint.ticket, first).read_all().num_rows == 1
            name, bearer = client.authenticate_basic_token("me", "sesame")
            forged = flight.FlightCallOptions(headers=[(name, bearer.replace(b"sesame", b"x"))])
            with pytest.raises(flight.FlightUnauthenticatedError):
                setting(client, forged)


def test_the_example_passes_large_uploads(server, tmp_path):
    table = pa.table({"n": range(1 << 20)})
    with nginx(tmp_path, EXAMPLE, server) as url, flight.connect(url) as client:
        execute(client, "CREATE EXCHANGE e WITH (retain = true)")
        writer, _ = client.do_put(flight.FlightDescriptor.for_path("e"), table.schema, CALL)
        with writer:
            writer.write_table(table)
        assert client.do_get(flight.Ticket("e/0"), CALL).read_all() == table
    assert show(server, "e")[0]["rows_out"] == table.num_rows


def test_any_proxy_is_known_by_its_header(server):
    forwarded = flight.FlightCallOptions(headers=[(b"x-forwarded-for", b"192.0.2.7")])
    with server.connect() as shared_connection:
        execute(shared_connection, "SET flightx.drivers = 37", forwarded)
        assert "37" not in [setting(shared_connection), setting(shared_connection, forwarded)]
