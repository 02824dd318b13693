"""Pins how the nodes of release 0.1.0 are run: the lines that say that they are ready, joining,
the queue, signals, tokens and TLS.

This file is never edited.
"""

import base64
import datetime
import ipaddress
import json
import signal
import socket

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from released_support import CALL, DEADLINE, Node, Session, eventually, output, run, status

TOKENS = {"FLIGHTX_TOKEN": "sesame", "FLIGHTX_CLUSTER_TOKEN": "barley"}


def test_a_worker_joins_with_its_flags_and_leaves_at_sigterm(tmp_path):
    flags = ["--memory-limit", "512 mib", "--spill-dir", tmp_path, "--spill-limit", "1.5GB"]
    with Node("serve", "--workers", 0, "--insecure") as node, Session(node.url) as session:
        address = node.url.removeprefix("grpc://")
        assert node.logged("JDBC URL: (.*)") == (
            f"jdbc:arrow-flight-sql://{address}?useEncryption=false"
        )
        assert session.rows("SHOW WORKERS") == []
        with Node("worker", "--join", node.url, "--drain-timeout", "5 MIN", *flags) as worker:
            [row] = session.records("SHOW WORKERS")
            assert (row["url"], row["memory_limit_bytes"]) == (worker.url, 512 << 20)
            worker.process.terminate()
            assert worker.process.wait(DEADLINE) == 0
        node.process.send_signal(signal.SIGINT)
        assert node.process.wait(DEADLINE) == 0
        assert node.process.stdout.read() == b""


def test_a_worker_is_known_by_the_url_that_it_advertises():
    with Node("serve", "--workers", 0) as node, Session(node.url) as session:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        url = f"grpc://localhost:{port}"
        with Node("worker", "--join", node.url, "--advertise", url, port=port):
            assert [row["url"] for row in session.records("SHOW WORKERS")] == [url]


@pytest.mark.parametrize(
    "queue", [["--max-queued", 0, "--queue-timeout", "1e3"], ["--queue-timeout", ".05s"]]
)
def test_a_query_that_gets_no_turn_is_exhausted(queue):
    with Node("serve", "--max-queries", 1, *queue) as node, Session(node.url) as session:
        query, stream = session.start()
        with status("RESOURCE_EXHAUSTED"):
            session.rows("SELECT 1")
        assert query in [row["id"] for row in session.records("SHOW QUERIES")]
        stream.cancel()


def test_sigterm_drains_a_server():
    flags = ["--ui", "127.0.0.1:0", "--drain-timeout", "1h"]
    with Node("serve", *flags) as node, Session(node.url) as session:
        _, stream = session.start()
        node.process.terminate()
        assert eventually(lambda: node.http("/healthz")[0] == 503)
        with status("UNAVAILABLE"):
            session.rows("SELECT 1")
        assert len(stream.read_chunk().data) > 0
        stream.cancel()
        assert node.process.wait(DEADLINE) == 0


def test_tokens():
    with Node("serve", "--ui", "127.0.0.1:0", env=TOKENS) as node:
        for token in [None, "wrong"]:
            with Session(node.url, token) as session, status("UNAUTHENTICATED"):
                session.info("SELECT 1")
        with Session(node.url, "barley") as session:
            assert "tasks" in json.loads(session.act("status")[0])
            with status("PERMISSION_DENIED"):
                session.info("SELECT 1")
        with Session(node.url, "sesame") as session:
            assert session.rows("SELECT 1") == [(1,)]
        with Session(node.url) as session:
            header = session.client.authenticate_basic_token("anyone", "sesame", CALL)
            assert header == (b"authorization", b"Bearer sesame")

        assert [node.http(path)[0] for path in ["/healthz", "/", "/metrics"]] == [200, 401, 401]
        for header in ["Bearer sesame", f"Basic {base64.b64encode(b'anyone:sesame').decode()}"]:
            assert node.http("/api/cluster", headers={"authorization": header})[0] == 200

        command = ["sql", "--connect", node.url, "--format", "csv", "-c", "SELECT 1 AS n"]
        assert output(*command, env={"FLIGHTX_TOKEN": "sesame"}) == "n\r\n1\r\n"
        assert run(*command).returncode == 1
        assert run("worker", "--join", node.url).returncode == 1


def test_the_log_filter_comes_from_the_environment():
    command = ["sql", "--format", "csv", "-c", "SELECT 1 AS n"]
    quiet, loud = (
        run(*command, env={"FLIGHTX_LOG": ""}),
        run(*command, env={"FLIGHTX_LOG": "debug"}),
    )
    assert quiet.stdout == loud.stdout == b"n\r\n1\r\n"
    assert loud.stderr and not quiet.stderr


def write_certificate(cert, key):
    """It is good for 127.0.0.1, and is its own authority."""
    secret, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=node")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, secret.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(names, critical=False).sign(secret, hashes.SHA256())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    cert.write_bytes(signed.public_bytes(pem))
    key.write_bytes(secret.private_bytes(pem, pkcs8, serialization.NoEncryption()))


def test_tls(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    write_certificate(cert, key)
    tls = ["--tls-cert", cert, "--tls-key", key, "--tls-ca", cert]
    with (
        Node("serve", "--workers", 0, "--ui", "127.0.0.1:0", *tls, env=TOKENS) as node,
        Node("worker", "--join", node.url, *tls, env=TOKENS) as worker,
    ):
        assert node.url.startswith("grpc+tls://") and worker.url.startswith("grpc+tls://")
        assert node.logged("JDBC URL: (.*)").endswith("?useEncryption=true")
        assert node.logged("web UI on (.*)").startswith("https://")
        command = ["sql", "--connect", node.url, "--tls-ca", cert, "--format", "ndjson"]
        assert json.loads(output(*command, "-c", "SHOW WORKERS", env=TOKENS))["url"] == worker.url
