"""A table whose answers are known, and queries that can be watched and disturbed as they run."""

import json
from concurrent.futures import Future
from threading import Thread

import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
from support import DEADLINE_SECONDS, eventually, execute

SPREAD = "SET flightx.min_split_size = '0'"
SMALL_BUFFERS = [
    "SET flightx.output_buffer_size = '256KiB'",
    "SET flightx.exchange_buffer_size = '256KiB'",
    "SET flightx.page_size = '64KiB'",
    "SET datafusion.execution.batch_size = 256",
]
# Otherwise gRPC widens its window until a whole result fits into the client.
NARROW_WINDOW = [("grpc.http2.bdp_probe", 0)]
PATIENT = flight.FlightCallOptions(timeout=DEADLINE_SECONDS)
FLIGHT_ERRORS = (flight.FlightError, pa.ArrowException)

ROWS, KEYS, FILES = 24_000, 100, 6
# About 48 MB, far more than SMALL_BUFFERS and the sockets hold.
WIDE = "SELECT n, repeat(s, 250) AS pad FROM t"
GROUPS = "SELECT k, sum(n) AS total FROM t GROUP BY k ORDER BY k"
GROUPS_ANSWER = [{"k": k, "total": sum(range(k, ROWS, KEYS))} for k in range(KEYS)]
# Hours of work, with no row until the end.
ENDLESS = "SELECT max(a.n + b.n - c.n) FROM t a, t b, t c"


def write_table(folder, rows=ROWS):
    """Table `t` in `folder`: the numbers `n`, their keys `k`, and their eight digits `s`."""
    (folder / "t").mkdir()
    for file in range(FILES):
        numbers = range(file, rows, FILES)
        columns = {"n": numbers, "k": [n % KEYS for n in numbers]}
        table = pa.table(columns | {"s": [f"{n:08}" for n in numbers]})
        pq.write_table(table, folder / "t" / f"{file}.parquet")
    return folder


def assert_is_wide_answer(batches, rows=ROWS):
    table = pa.Table.from_batches(batches).sort_by("n")
    assert table["n"].to_pylist() == list(range(rows))
    assert table["pad"].to_pylist() == [f"{n:08}" * 250 for n in range(rows)]


def count_in_state(coordinator, things, state):
    return sum(row["state"] == state for row in coordinator.sql(f"SHOW {things}"))


def in_background(work, *args):
    """A future for `work`, on a thread that cannot keep a failed test from ending."""
    future = Future()

    def run():
        try:
            future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def wait_until_idle(*nodes):
    for node in nodes:
        eventually(node.is_idle, f"{node.url} to be idle")


def wait_until_busy(*nodes):
    for node in nodes:
        eventually(lambda node=node: node.status()["tasks"], f"a task on {node.url}")


def wait_for_workers(coordinator, count):
    eventually(lambda: len(coordinator.sql("SHOW WORKERS")) == count, f"{count} workers")


class Query:
    """A planned query in a session of its own, spread over every worker."""

    def __init__(self, coordinator, sql, *settings):
        self.client = coordinator.connect(generic_options=NARROW_WINDOW)
        for setting in [SPREAD, *settings]:
            execute(self.client, setting)
        self.info = self.client.get_flight_info(flight.FlightDescriptor.for_command(sql), PATIENT)
        self.id = json.loads(self.info.app_metadata)["query_id"]
        self.ticket = self.info.endpoints[0].ticket

    def open(self):
        return self.client.do_get(self.ticket, PATIENT)

    def start(self):
        """A future for the rows, as dictionaries."""
        return in_background(lambda: self.open().read_all().to_pylist())

    def report(self):
        [answer] = self.client.do_action(("query", self.id.encode()), PATIENT)
        return json.loads(answer.body.to_pybytes())

    def wait_until(self, state):
        eventually(lambda: self.report()["state"] == state, f"the query to be {state}")
