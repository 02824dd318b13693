"""What the pins of release 0.1.0 (commit 2ddd3bb) share: its processes, calls and status codes.

Nothing in this folder is ever edited. A pin that fails means that a change breaks a program written
for that release, and the change must give way. The pins allow additions: keys, flags, settings,
formats, trailing columns, and SQL that was refused. They use no helper or fixture of the other
tests. `FLIGHTX_BIN` names the binary under test.
"""

import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.flight as flight
import pytest

BINARY = os.path.abspath(os.environ["FLIGHTX_BIN"])
HERE = Path(__file__).parent
# Only a hang should reach this, however slow the machine.
DEADLINE = 180
CALL = flight.FlightCallOptions(timeout=DEADLINE)
ENDLESS = "SELECT value FROM range(1000000000000000)"

# pyarrow folds several gRPC codes into one exception, and keeps the code only in the text.
CODES = {
    "INVALID_ARGUMENT": "invalid argument",
    "NOT_FOUND": "not found",
    "FAILED_PRECONDITION": "precondition failed",
    "OUT_OF_RANGE": "out-of-range",
    "RESOURCE_EXHAUSTED": "resource exhausted",
    "ABORTED": "aborted",
    "UNIMPLEMENTED": "unimplemented",
    "UNAVAILABLE": "unavailable",
    "UNAUTHENTICATED": "unauthenticated",
    "PERMISSION_DENIED": "unauthorized",
}


@contextmanager
def status(code):
    """Expects a call to end with this gRPC status."""
    with pytest.raises((flight.FlightError, pa.ArrowException)) as caught:
        yield caught
    assert f"returned {CODES[code]} error" in str(caught.value)


def eventually(probe):
    """Returns the first true result of `probe`."""
    deadline = time.monotonic() + DEADLINE
    while not (result := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def environment(extra=None):
    def is_foreign(name):
        return name.startswith(("FLIGHTX_", "AWS_")) or name.lower().endswith("_proxy")

    return {k: v for k, v in os.environ.items() if not is_foreign(k)} | (extra or {})


def run(*args, stdin=b"", env=None, cwd=None):
    command = [BINARY, *map(str, args)]
    return subprocess.run(
        command, input=stdin, capture_output=True, env=environment(env), cwd=cwd, timeout=DEADLINE
    )


def output(*args, **options):
    """The standard output of a command that must succeed, with its line ends as they are."""
    done = run(*args, **options)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def columns(schema):
    return [(field.name, str(field.type)) for field in schema]


def tuples(table):
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def assert_keys(record, **types):
    """`record` has at least these keys, with values of these types."""
    wrong = [k for k, kind in types.items() if k not in record or not isinstance(record[k], kind)]
    assert not wrong, record


class Session:
    """A plain Flight connection of its own, and so a SQL session of its own."""

    def __init__(self, url, token=None, **options):
        own = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
        self.client = flight.connect(url, generic_options=own, **options)
        headers = [(b"authorization", f"Bearer {token}".encode())] if token else []
        self.call = flight.FlightCallOptions(timeout=DEADLINE, headers=headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()

    def info(self, command):
        return self.client.get_flight_info(flight.FlightDescriptor.for_command(command), self.call)

    def open(self, ticket):
        is_text = isinstance(ticket, str | bytes)
        return self.client.do_get(flight.Ticket(ticket) if is_text else ticket, self.call)

    def read(self, ticket):
        return self.open(ticket).read_all()

    def table(self, command):
        """A result, which has one endpoint with no location, and the schema that was announced."""
        info = self.info(command)
        [endpoint] = info.endpoints
        assert not endpoint.locations
        table = self.read(endpoint.ticket)
        assert table.schema == info.schema
        return table

    def rows(self, sql):
        return tuples(self.table(sql))

    def records(self, sql):
        return self.table(sql).to_pylist()

    def start(self, sql=ENDLESS):
        """The id and the stream of a query that has sent its first rows."""
        info = self.info(sql)
        stream = self.open(info.endpoints[0].ticket)
        stream.read_chunk()
        return json.loads(info.app_metadata)["query_id"], stream

    def act(self, kind, body=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        answers = self.client.do_action(flight.Action(kind, body), self.call)
        return [answer.body.to_pybytes() for answer in answers]

    def upload(self, name, table, commit=False):
        """Returns the metadata of the answer."""
        path = flight.FlightDescriptor.for_path(name)
        writer, answers = self.client.do_put(path, table.schema, self.call)
        with writer:
            writer.write_table(table)
            if commit:
                writer.write_metadata(b"commit")
            writer.done_writing()
            answer = answers.read()
        return json.loads(answer.to_pybytes())


class Node:
    """A process that listens on loopback, until the end of a `with`."""

    def __init__(self, command, *args, env=None, port=0):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [BINARY, command, "--listen", f"127.0.0.1:{port}", *map(str, args)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment({"TMPDIR": self._folder.name} | (env or {})),
            )

    def __enter__(self):
        try:
            self.url = self.logged(r"listening on (grpc(?:\+tls)?://127\.0\.0\.1:\d+)")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
        self._folder.cleanup()

    def logged(self, pattern):
        """Waits for a whole line of standard error, and returns the pattern's group."""

        def search():
            return re.search(f"^{pattern}\n", self._log.read_text(), re.MULTILINE)

        eventually(lambda: search() or self.process.poll() is not None)
        assert search(), self._log.read_text()
        return search()[1]

    def http(self, path, method="GET", headers=None):
        """The status, content type and text of an answer from the web UI's port."""
        address = self.logged(r"web UI on http://(127\.0\.0\.1:\d+)")
        with closing(http.client.HTTPConnection(address, timeout=DEADLINE)) as connection:
            connection.request(method, path, headers=headers or {})
            answer = connection.getresponse()
            return answer.status, answer.headers["content-type"], answer.read().decode()

    def api(self, path):
        code, kind, text = self.http(path)
        assert (code, kind) == (200, "application/json"), text
        return json.loads(text)
