"""Two versions of a table that nothing but their rows tells apart, and a query that spans both."""

import io

import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
from support import DEADLINE_SECONDS, execute

ROWS = 200_000
# So small that a scan stops soon after its client does.
SMALL_BUFFERS = ["output_buffer_size = 4096", "exchange_buffer_size = 4096", "page_size = 2048"]


def version(number, rows=ROWS):
    """A file in which most of `v` is `number`. Every version has the same size and footer."""
    values = pa.array([0, 9, *[number] * 998] * (rows // 1000), pa.int64())
    body = io.BytesIO()
    plain = {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"v": values}), body, row_group_size=1000, **plain)
    return body.getvalue()


def open_slowly(client, sql):
    """A reader of the query's rows. The scan gets only a little ahead of it."""
    for setting in [*SMALL_BUFFERS, "min_split_size = 0", "drivers = 1"]:
        execute(client, f"SET flightx.{setting}")
    options = flight.FlightCallOptions(timeout=DEADLINE_SECONDS)
    info = client.get_flight_info(flight.FlightDescriptor.for_command(sql), options)
    return client.do_get(info.endpoints[0].ticket, options)


def read_across(server, table, replace):
    """Calls `replace` after the first rows. Returns the versions seen, and the error if any."""
    wide = f"SELECT v, repeat('x', 1000 + v) FROM {table}"
    seen = set()
    with server.connect() as client:
        try:
            for index, chunk in enumerate(open_slowly(client, wide)):
                seen |= set(chunk.data["v"].unique().to_pylist()) - {0, 9}
                if index == 0:
                    replace()
        except (flight.FlightError, pa.ArrowException) as error:
            return seen, str(error)
    return seen, None


def versions_in(server, table):
    return {row["v"] for row in server.sql(f"SELECT DISTINCT v FROM {table}")} - {0, 9}
