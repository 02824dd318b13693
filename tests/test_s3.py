"""Tables and COPY on S3, against moto on loopback.

Every client is given that endpoint and keys of its own, so none looks for either elsewhere.
"""

import os
from datetime import date
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pyarrow as pa
import pytest
from buckets import KEY, SECRET, TOKEN, Bucket
from delta_logs import actions, delete_rows
from deltalake import DeltaTable, write_deltalake
from one_statement import error, rows, run
from replacing import read_across, version, versions_in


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


def test_a_refusal_shows_no_credential(environment, monkeypatch):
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


def test_text_files_appends_and_partitions(bucket):
    target = f"'{bucket.url}/t/'"
    for values, option in [("(1, 1), (2, 2)", "append true"), ("(1, 3)", "overwrite 'partitions'")]:
        query = f"SELECT * FROM (VALUES {values}) t (k, n)"
        rows(f"COPY ({query}) TO {target} PARTITIONED BY (k) OPTIONS (format csv, {option})")
    assert rows(f"SELECT k, n FROM {target} ORDER BY k") == [(1, 3), (2, 2)]
    assert len(bucket.list("")) == 2


def test_a_delta_table(bucket, tmp_path):
    table = tmp_path / "delta"
    write_deltalake(table, pa.table({"n": range(10), "k": ["a b"] * 10}), partition_by=["k"])
    DeltaTable(table).create_checkpoint()
    DeltaTable(table).delete("n < 3")
    delete_rows(table, actions(table, "add")[-1], [0], "u")
    for file in filter(lambda path: path.is_file(), table.rglob("*")):
        bucket.put_bytes(f"my lake/{file.relative_to(table)}", file.read_bytes())
    url = f"{bucket.url}/my lake"
    assert rows(f"SELECT min(k), sum(n) FROM '{url}' WHERE n > 0") == [("a b", 39)]
    assert b"deleted rows" in run(f"SELECT sum(n) FROM '{url}/k=a%20b'").stderr
    assert "Delta" in error(f"COPY (SELECT 1) TO '{url}/new/'")


def test_a_key_with_an_empty_name_is_read(bucket):
    for number, key in enumerate(["t/a.parquet", "t//b.parquet", "t/x///c.parquet"]):
        bucket.put(key, n=[10**number])
    bucket.put_bytes("t/y//", b"")
    assert rows(f"SELECT sum(n) FROM '{bucket.url}/t'") == [(111,)]
    assert "t//b.parquet" in error(f"COPY (SELECT 1) TO '{bucket.url}/t/' OPTIONS (overwrite true)")
