"""Tables and COPY on S3, against moto on loopback.

Every client is given that endpoint and keys of its own, so none looks for either elsewhere.
"""

import io
import os
import uuid
from datetime import date
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer
from one_statement import error, rows
from replacing import read_across, version, versions_in

KEY, SECRET, TOKEN = "key-of-the-test", "secret-of-the-test", "token-of-the-test"


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(autouse=True)
def environment(endpoint, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "FLIGHTX_S3_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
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


def test_files_folders_and_globs(bucket):
    bucket.put("t/day=2026-01-01/a.parquet", N=[1])
    bucket.put("t/day=2026-01-02/my data+名前 100%.parquet", N=[2])
    bucket.put("t/day=2026-01-02/part-0", N=[3])
    bucket.put("t2/other.parquet", N=[100])
    for key in ["t/", "t/day=2026-01-01/", "t/_SUCCESS", "t/.a.crc", "t/_temporary/0.parquet"]:
        bucket.put_bytes(key, b"")
    table = ["--table", f"t={bucket.url}/t"]
    assert rows("SELECT day, sum(n) FROM t GROUP BY day ORDER BY day", *table) == [
        (date(2026, 1, 1), 1),
        (date(2026, 1, 2), 5),
    ]
    assert rows(f"SELECT sum(n) FROM '{bucket.url}/t/**/*.parquet'") == [(3,)]
    assert rows(f"SELECT sum(n) FROM '{bucket.url}/t/day=2026-01-02/part-0'") == [(3,)]
    assert rows(f"SELECT sum(n) FROM '{bucket.url}'") == [(106,)]


def test_a_profile_gives_the_keys(bucket, tmp_path, monkeypatch):
    """moto refuses to give a private object to an unsigned request."""
    bucket.put("t.parquet", n=[1, 2])
    (tmp_path / ".aws").mkdir()
    keys = f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / ".aws/credentials").write_text(keys)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]:
        monkeypatch.delenv(name)
    assert rows(f"SELECT sum(n) FROM '{bucket.url}/t.parquet'") == [(3,)]


def test_errors_name_the_url(bucket):
    bucket.put("t/good.parquet", n=[1])
    bucket.put_bytes("t/bad.parquet", b"PAR1 and no more")
    assert f"{bucket.url}/t/bad.parquet" in error(f"SELECT * FROM '{bucket.url}/t'")
    for url in [f"{bucket.url}/gone.parquet", f"{bucket.url}/t/*.parq", f"{bucket.url}-gone/t"]:
        assert url in error(f"SELECT * FROM '{url}'")


def test_a_refusal_shows_no_credential(monkeypatch):
    signatures = []

    class Refuser(BaseHTTPRequestHandler):
        """Repeats the request's headers in its refusal, as S3 does."""

        def do_GET(self):
            signatures.append(self.headers["Authorization"])
            body = f"<Error><Code>SignatureDoesNotMatch</Code><Was>{self.headers}</Was></Error>"
            self.send_response(403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuser) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
        message = error("SELECT * FROM 's3://bucket/t/'")
        server.shutdown()
    assert KEY in signatures[0]
    assert "s3://bucket/t" in message
    assert "SignatureDoesNotMatch" in message
    assert not any(credential in message for credential in [KEY, SECRET, TOKEN])


def test_copy_commits_overwrites_and_cleans_up(bucket):
    for part in range(4):
        bucket.put(f"in/{part}.parquet", n=[part, part + 4], k=["a b", "c/d"])
    source, target = f"'{bucket.url}/in'", f"'{bucket.url}/out/'"
    assert rows(f"COPY {source} TO {target} PARTITIONED BY (k)") == [(8,)]
    written = bucket.list("out/")
    assert {key.split("/")[1] for key in written} == {"k=a%20b", "k=c%2Fd"}
    assert rows(f"SELECT k, sum(n) FROM {target} GROUP BY k ORDER BY k") == [
        ("a b", 6),
        ("c/d", 22),
    ]
    assert "overwrite true" in error(f"COPY {source} TO {target}")
    failing = f"COPY (SELECT 1 / (7 - n) FROM {source}) TO {target} OPTIONS (overwrite true)"
    assert "zero" in error(failing)
    assert [key for key in bucket.list("out/") if "/." not in key] == written
    rows(f"COPY (SELECT max(n) AS n FROM {target}) TO {target} OPTIONS (overwrite true)")
    [key] = [key for key in bucket.list("out/") if "/." not in key]
    assert bucket.read(key).to_pydict() == {"n": [7]}


def test_copy_to_one_large_file(bucket):
    """Large enough for an upload in several parts."""
    copy = f"COPY (SELECT value FROM range(1500000)) TO '{bucket.url}/one.parquet'"
    rows(f"{copy} OPTIONS (compression none)")
    assert bucket.list("") == ["one.parquet"]
    assert sorted(bucket.read("one.parquet")["value"].to_pylist()) == list(range(1_500_000))
    assert "already exists" in error(copy)


@pytest.fixture
def s3_server(cluster, environment):
    """A coordinator and two workers, which all know the test's endpoint and keys."""

    def start(*buckets):
        env = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        allowed = [word for bucket in buckets for word in ["--allow-read", bucket.url]]
        server = cluster.serve("--workers", 0, *allowed, env=env)
        cluster.worker(server, env=env)
        cluster.worker(server, env=env)
        server.logged("worker-2")
        return server

    return start


def test_one_key_in_two_buckets_and_a_replacement_each_give_their_own_rows(endpoint, s3_server):
    buckets = [Bucket(endpoint), Bucket(endpoint)]
    server = s3_server(*buckets)
    for numbers in [(1, 2), (3, 4)]:
        # Unlike those of `version`, these footers differ, though not in their size.
        for bucket, number in zip(buckets, numbers, strict=True):
            bucket.put("t.parquet", v=[number] * 1000)
        for bucket, number in zip(buckets, numbers, strict=True):
            table = f"'{bucket.url}/t.parquet'"
            assert server.sql(f"SELECT count(*) AS n FROM {table} WHERE v = {number}") == [
                {"n": 1000}
            ]
            assert versions_in(server, table) == {number}


def test_an_object_that_is_replaced_under_a_scan_is_named_and_never_mixed(bucket, s3_server):
    server, table = s3_server(bucket), f"'{bucket.url}/t.parquet'"
    bucket.put_bytes("t.parquet", version(1))
    seen, failure = read_across(server, table, lambda: bucket.put_bytes("t.parquet", version(2)))
    assert seen == {1}
    assert f"{table} is not the file that the query was planned for" in failure
    bucket.put_bytes("t.parquet", version(3, rows=2000))
    assert versions_in(server, table) == {3}
