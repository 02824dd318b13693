"""moto on loopback as S3, and a proxy in front of it that injects faults.

Every client is given such an endpoint and keys of its own, so none looks for either elsewhere.
"""

import http.client
import io
import os
import uuid
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer

KEY, SECRET, TOKEN = "key-of-the-test", "secret-of-the-test", "token-of-the-test"


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def environment(endpoint, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "FLIGHTX_S3_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for service in ["", "_STS", "_SSO", "_SSO_OIDC"]:
        monkeypatch.setenv(f"AWS_ENDPOINT_URL{service}", endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)


class Bucket:
    def __init__(self, endpoint):
        self.name = f"bucket-{uuid.uuid4().hex}"
        self.url = f"s3://{self.name}"
        session = boto3.Session(KEY, SECRET, region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=endpoint)
        self.client.create_bucket(Bucket=self.name)

    def put_bytes(self, key, body):
        self.client.put_object(Bucket=self.name, Key=key, Body=body)

    def put(self, key, **columns):
        body = io.BytesIO()
        pq.write_table(pa.table(columns), body)
        self.put_bytes(key, body.getvalue())

    def read(self, key):
        body = self.client.get_object(Bucket=self.name, Key=key)["Body"].read()
        return pq.read_table(pa.BufferReader(body))

    def list(self, prefix):
        found = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for item in found.get("Contents", [])]


@pytest.fixture
def bucket(endpoint, environment):
    return Bucket(endpoint)


class Call(BaseHTTPRequestHandler):
    """One request. The proxy's `fault` gets it first, and says whether it has dealt with it."""

    def handle_call(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls.append(self)
        with suppress(OSError):
            if not self.server.fault(self):
                self.wfile.write(self.forward())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_call

    def log_message(self, *_):
        pass

    def forward(self):
        """Sends the head of moto's answer, and returns its body."""
        with closing(http.client.HTTPConnection(self.server.target)) as moto:
            moto.request(self.command, self.path, self.body, dict(self.headers))
            answer = moto.getresponse()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                self.send_header(name, value)
            self.end_headers()
            return answer.read()

    def refuse(self, status, code, headers=()):
        body = b"" if self.command == "HEAD" else f"<Error><Code>{code}</Code></Error>".encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        return True

    @property
    def signed_with(self):
        """The key's id and the region, or two empty texts."""
        scope = self.headers.get("Authorization", "=//").split("=")[1].split("/")
        return scope[0], scope[2]


@pytest.fixture
def proxy(endpoint, environment, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Call) as proxy:
        proxy.target, proxy.calls, proxy.fault = endpoint.split("//")[1], [], lambda call: False
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
        proxy.shutdown()
