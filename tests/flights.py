"""For the tests of outside clients: data far larger than the buffers, and ways to read it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.flight as flight
import pytest
from support import DEADLINE_SECONDS, eventually, execute

CALL = flight.FlightCallOptions(timeout=DEADLINE_SECONDS)

# 64 MiB. Between the query and eight readers lie a few buffers of 256 KiB, and eight windows of
# 64 KiB with a send queue of 400 KiB behind each: under 6 MiB in all.
ROWS, KEYS, PAD_BYTES, BUFFER_BYTES = 65_536, 997, 1024, 256 << 10
COLUMNS = f"value AS id, value % {KEYS} AS k, repeat('x', {PAD_BYTES}) AS pad"
QUERY = f"SELECT {COLUMNS} FROM range({ROWS})"
BY_KEY = "PARTITION BY HASH (k) INTO"
SMALL_BUFFERS = [
    f"SET flightx.output_buffer_size = '{BUFFER_BYTES}'",
    f"SET flightx.exchange_buffer_size = '{BUFFER_BYTES}'",
    "SET datafusion.execution.batch_size = 256",
]
# Otherwise gRPC widens a stream's window to many megabytes.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]


def connect(url):
    return flight.connect(url, generic_options=SMALL_WINDOW)


def create(server, name, clause="", query=QUERY, **options):
    """Creates an exchange with small buffers, on a connection that is gone afterwards."""
    options = {"buffer_size": f"{BUFFER_BYTES >> 10}KiB", "stall_timeout": "100ms"} | options
    literals = (
        f"{k} = {repr(v) if isinstance(v, str) else json.dumps(v)}" for k, v in options.items()
    )
    sql = f"CREATE EXCHANGE {name} {clause} WITH ({', '.join(literals)})"
    with server.connect() as client:
        for setting in SMALL_BUFFERS:
            execute(client, setting)
        command = flight.FlightDescriptor.for_command(f"{sql} AS {query}" if query else sql)
        return client.get_flight_info(command, CALL)


def show(server, name):
    return [row for row in server.sql("SHOW EXCHANGES") if row["name"] == name]


def total(server, name, column):
    return sum(row[column] for row in show(server, name))


def wait_for_state(server, name, state):
    """Returns the exchange's rows, once some partition is in `state`."""

    def probe():
        rows = show(server, name)
        return any(row["state"] == state for row in rows) and rows

    return eventually(probe, f"{name} to be {state}")


def standing_still(server, name):
    """The row of a one-partition exchange, once it is full and has not changed for ten stalls."""

    def probe():
        [before] = wait_for_state(server, name, "backpressured")
        time.sleep(1)
        return show(server, name) == [before] and before

    row = eventually(probe, f"{name} to stand still")
    assert 0 < row["buffered_bytes"] <= BUFFER_BYTES * 3 / 2  # A page is half of the limit.
    assert row["spilled_bytes"] == 0
    return row


def drop_all(server):
    """Drops every exchange, and checks that this leaves nothing behind."""
    for name in {row["name"] for row in server.sql("SHOW EXCHANGES")}:
        server.sql(f'DROP EXCHANGE IF EXISTS "{name}"')
    eventually(server.is_idle, "the server to be idle")


def open_ticket(client, ticket):
    return client.do_get(flight.Ticket(ticket), CALL)


def drain(stream):
    """The rest of a stream, as (id, k) pairs."""
    rows = []
    for chunk in stream:
        rows += pairs(chunk.data)
    return rows


def pairs(batch):
    return list(zip(batch["id"].to_pylist(), batch["k"].to_pylist(), strict=True))


def read(url, ticket):
    with connect(url) as client:
        return drain(open_ticket(client, ticket))


def read_at_once(url, tickets):
    with ThreadPoolExecutor(len(tickets)) as pool:
        return list(pool.map(read, [url] * len(tickets), tickets))


def tickets(name, count):
    return [f"{name}/{partition}" for partition in range(count)]


def assert_every_row_once(parts, rows=ROWS):
    found = sorted(pair for part in parts for pair in part)
    assert len(found) == rows
    assert all(pair == (n, n % KEYS) for n, pair in enumerate(found))


def assert_split_by_key(parts, rows=ROWS):
    """Returns each partition's keys."""
    assert_every_row_once(parts, rows)
    keys = [{key for _, key in part} for part in parts]
    assert all(keys) and sum(map(len, keys)) == KEYS
    return keys


# pyarrow folds several gRPC codes into one exception, and keeps the code only in the text.
CODES = {
    "INVALID_ARGUMENT": "invalid argument",
    "NOT_FOUND": "not found",
    "FAILED_PRECONDITION": "precondition failed",
    "OUT_OF_RANGE": "out-of-range",
    "RESOURCE_EXHAUSTED": "resource exhausted",
    "ABORTED": "aborted",
    "UNIMPLEMENTED": "unimplemented",
}


@contextmanager
def refused(code, *words):
    """Expects a gRPC status whose message holds each of `words`."""
    with pytest.raises((flight.FlightError, pa.ArrowException)) as caught:
        yield
    text = str(caught.value)
    assert f"returned {CODES[code]} error" in text, text
    assert all(word in text for word in words), text
