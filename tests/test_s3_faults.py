"""S3 as it really behaves: slow, overloaded, in another region, and with keys that change."""

import hashlib
import json
import os
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow.flight as flight
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from buckets import KEY, SECRET
from one_statement import error, rows
from support import free_port

COUNT = 100_000
TOTAL = [(sum(range(COUNT)),)]


@pytest.fixture
def total(bucket, proxy, monkeypatch):
    """A query of one object. Silence times out after a second."""
    bucket.put("t/a.parquet", n=range(COUNT))
    monkeypatch.setenv("FLIGHTX_S3_PATIENCE", "3s")
    return f"SELECT sum(n) FROM '{bucket.url}/t'"


@pytest.fixture
def serve(cluster, bucket):
    def serve():
        own = ("AWS_", "FLIGHTX_S3_")
        env = {name: value for name, value in os.environ.items() if name.startswith(own)}
        return cluster.serve("--allow-read", bucket.url, "--allow-write", bucket.url, env=env)

    return serve


def is_download(call):
    """Of the column, and not of the footer."""
    return call.command == "GET" and "Range" in call.headers and first_byte(call) < 60_000


def first_byte(call):
    return int(call.headers["Range"].split("=")[1].split("-")[0])


@pytest.mark.parametrize("ending", ["cut", "silence"])
def test_a_slow_download_goes_on_and_resumes_however_long_it_has_taken(total, proxy, ending):
    def trickle_and_stop(call):
        if not is_download(call) or first_byte(call) > 4:
            return False
        body = call.forward()
        for start in range(0, 50_000, 2500):
            call.wfile.write(body[start : start + 2500])
            time.sleep(0.2)
        time.sleep(10 if ending == "silence" else 0)
        return True

    proxy.fault = trickle_and_stop
    assert rows(total) == TOTAL
    assert [first_byte(call) for call in proxy.calls if is_download(call)] == [4, 50_004]


def test_a_store_that_asks_to_slow_down_is_waited_for(total, proxy, bucket, monkeypatch):
    monkeypatch.delenv("FLIGHTX_S3_PATIENCE")

    def busy_for_five_seconds(call):
        call.time = time.monotonic()
        return call.time < proxy.calls[0].time + 5 and call.refuse(503, "SlowDown")

    proxy.fault = busy_for_five_seconds
    assert rows(total) == TOTAL
    assert len([call for call in proxy.calls if call.time < proxy.calls[0].time + 5]) < 40


@pytest.mark.parametrize("fault", ["503", "silence", "hang up"])
@pytest.mark.parametrize("during", ["listing", "scan", "copy"])
def test_an_outage_is_unavailable(total, proxy, bucket, serve, fault, during):
    def fail(call):
        is_hit = {"listing": True, "scan": is_download(call), "copy": call.command == "PUT"}[during]
        time.sleep(5 if is_hit and fault == "silence" else 0)
        return is_hit and (fault != "503" or call.refuse(503, "ServiceUnavailable"))

    server, proxy.fault = serve(), fail
    sql = f"COPY ({total}) TO '{bucket.url}/out/'" if during == "copy" else total
    with pytest.raises(flight.FlightUnavailableError, match=f"store is unavailable.*{bucket.url}"):
        server.sql(sql)
    proxy.fault = lambda call: False
    assert len(server.sql(sql)) == 1


def test_an_endpoint_that_is_not_there_is_unavailable(total, serve, monkeypatch):
    monkeypatch.delenv("FLIGHTX_S3_PATIENCE")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(flight.FlightUnavailableError, match="store is unavailable"):
        serve().sql(total)


def has_true_signature(call, secret):
    """As botocore would sign the same request."""
    key, region = call.signed_with
    names = call.headers["Authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
    headers = {name: call.headers[name] for name in names}
    request = AWSRequest(call.command, call.server.url + call.path, headers, call.body)
    request.context["timestamp"] = call.headers["x-amz-date"]
    signer = S3SigV4Auth(Credentials(key, secret), "s3", region)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    has_true_hash = call.headers["x-amz-content-sha256"] == hashlib.sha256(call.body).hexdigest()
    return has_true_hash and call.headers["Authorization"].endswith(signer.signature(text, request))


@pytest.mark.parametrize("status", [301, 400])
def test_a_bucket_in_another_region(total, proxy, bucket, status):
    def only_in_ireland(call):
        if call.signed_with[1] != "eu-west-1":
            return call.refuse(status, "Redirect", [("x-amz-bucket-region", "eu-west-1")])
        return not has_true_signature(call, SECRET) and call.refuse(403, "SignatureDoesNotMatch")

    proxy.fault = only_in_ireland
    bucket.put("t//b.parquet", n=[0])
    rows(f"COPY ({total}) TO '{bucket.url}/out/'")
    assert [call.signed_with[1] for call in proxy.calls].count("us-east-1") <= 6
    assert rows(f"SELECT * FROM '{bucket.url}/out'") == TOTAL


@pytest.fixture
def profile(proxy, monkeypatch):
    """Writes the default profile, which is then the only source of keys."""
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]:
        monkeypatch.delenv(name)
    Path(".aws").mkdir()
    return lambda text: Path(".aws/config").write_text(f"[default]\n{text}\n")


def keys_used(proxy):
    return {call.signed_with[0] for call in proxy.calls}


def keys(name):
    return f"aws_access_key_id = {name}\naws_secret_access_key = secret of {name}"


def test_rotated_keys_are_read_again(total, proxy, profile, serve):
    profile(keys("old"))
    server = serve()
    for name in ["old", "new", "newer"]:
        profile(keys(name))
        proxy.fault = lambda call, name=name: (
            not has_true_signature(call, f"secret of {name}") and call.refuse(403, "InvalidKey")
        )
        assert len(server.sql(total)) == 1


def test_variables_win_over_the_profile(total, proxy, profile, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    profile(f"{keys('lab')}\nregion = eu-west-1\nendpoint_url = {proxy.url}\ns3 =\n  a = b")
    rows(total)
    for name, value in {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": "s", "REGION": "r"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    rows(total)
    assert {call.signed_with for call in proxy.calls} == {("lab", "eu-west-1"), (KEY, "r")}
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "together" in error(total)
    monkeypatch.setenv("AWS_PROFILE", "gone")
    assert "'gone' was not found" in error(total)


def test_without_keys_requests_are_unsigned(total, proxy, profile):
    assert "403" in error(total)
    assert keys_used(proxy) == {""}


def test_a_profile_may_run_a_program(total, proxy, profile):
    answer = {"Version": 1, "AccessKeyId": "from-a-program", "SecretAccessKey": SECRET}
    Path("keys.py").write_text(f"print({json.dumps(answer)!r})")
    profile(f"credential_process = {sys.executable} keys.py")
    assert rows(total) == TOTAL
    assert keys_used(proxy) == {"from-a-program"}


def test_a_profile_may_assume_a_role(total, proxy, profile):
    role = "role_arn = arn:aws:iam::123456789012:role/reader"
    profile(f"{role}\nsource_profile = base\n[profile base]\n{keys('base')}")
    assert rows(total) == TOTAL
    assert {key[:4] for key in keys_used(proxy)} == {"ASIA"}
    profile(f"{role}\ncredential_source = Ec2InstanceMetadata")
    assert "FLIGHTX_S3_INSTANCE_CREDENTIALS=true" in error(total)


def test_a_profile_may_use_sso(total, proxy, profile, monkeypatch):
    start_url, expiry = f"{proxy.url}/start", datetime.now(UTC) + timedelta(hours=1)
    token = Path(".aws/sso/cache", hashlib.sha1(start_url.encode()).hexdigest() + ".json")
    token.parent.mkdir(parents=True)
    token.write_text(json.dumps({"accessToken": "t", "expiresAt": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}))
    account = "sso_account_id = 123456789012\nsso_role_name = reader"
    profile(f"sso_start_url = {start_url}\nsso_region = us-east-1\n{account}")
    monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", proxy.url)

    def portal(call):
        if not call.path.startswith("/federation/credentials"):
            return False
        role = {"accessKeyId": "from-sso", "secretAccessKey": SECRET, "sessionToken": "t"}
        body = json.dumps(
            {"roleCredentials": role | {"expiration": int(expiry.timestamp() * 1000)}}
        )
        call.wfile.write(f"HTTP/1.0 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        return True

    proxy.fault = portal
    assert rows(total) == TOTAL
    assert keys_used(proxy) == {"", "from-sso"}


@pytest.mark.parametrize("guarded", ["out/", "out/k=1/"])
@pytest.mark.parametrize("option", ["overwrite true", "overwrite 'partitions'"])
def test_a_copy_without_the_right_to_delete_changes_nothing(proxy, bucket, guarded, option):
    bucket.put("out/k=1/a.parquet", n=[1])

    def forbid(call):
        is_delete = call.command == "DELETE" or call.path.endswith(("?delete", "?delete="))
        return is_delete and guarded in call.path + call.body.decode() and call.refuse(403, "No")

    proxy.fault = forbid
    query = "SELECT 1 AS k, 2 AS n"
    sql = f"COPY ({query}) TO '{bucket.url}/out/' PARTITIONED BY (k) OPTIONS ({option})"
    assert "needs the right to delete" in error(sql)
    assert bucket.list("") == ["out/k=1/a.parquet"]


def test_an_append_that_fails_at_its_commit_leaves_the_target_as_it_was(proxy, bucket):
    bucket.put("out/k=1/a.parquet", n=[1])
    proxy.fault = lambda call: "/k%3D2/" in call.path and call.refuse(403, "AccessDenied")
    query = "SELECT value AS k, 2 AS n FROM range(3)"
    error(f"COPY ({query}) TO '{bucket.url}/out/' PARTITIONED BY (k) OPTIONS (append true)")
    assert bucket.list("") == ["out/k=1/a.parquet"]
