"""pyarrow reading a named exchange, beside pyarrow reading the same batches from its own server.

Both servers hold all the batches in memory before the clock starts.
"""

import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import pyarrow as pa
from pyarrow import flight, parquet

from . import report
from .engines import Flightx
from .processes import Processes
from .tools import Tools

BYTES_PER_RUN = 512 << 20


def numbers(columns: int) -> list[pa.RecordBatch]:
    """Batches of 1 MiB."""
    rows = (1 << 17) // columns

    def column() -> pa.Array:
        values = pa.py_buffer(random.randbytes(8 * rows))
        return pa.Array.from_buffers(pa.int64(), rows, [None, values])

    return [pa.record_batch({f"c{n}": column() for n in range(columns)}) for _ in range(8)]


def inputs(data: Path) -> Iterator[tuple[str, list[pa.RecordBatch]]]:
    file = parquet.ParquetFile(min(data.glob("lineitem/*.parquet")))
    lineitem = [batch for batch, _ in zip(file.iter_batches(5000), range(8), strict=False)]
    for name, some in [
        ("one Int64", numbers(1)),
        ("16 Int64", numbers(16)),
        ("lineitem", lineitem),
    ]:
        yield name, some * (BYTES_PER_RUN // sum(batch.nbytes for batch in some))


class Server(flight.FlightServerBase):
    """Keeps one upload. A `RecordBatchStream` of a table is sent by C++ alone."""

    def do_put(
        self, _context: object, _path: object, rows: pa.RecordBatchReader, _: object
    ) -> None:
        self.table = rows.read_all()

    def do_get(self, _context: object, _ticket: object) -> flight.RecordBatchStream:
        return flight.RecordBatchStream(self.table)


def upload_and_time(client: flight.FlightClient, batches: list[pa.RecordBatch]) -> float:
    """The GB/s of reading `batches` back."""
    writer, _ = client.do_put(flight.FlightDescriptor.for_path("rows"), batches[0].schema)
    with writer:
        for batch in batches:
            writer.write_batch(batch)
    start = time.perf_counter()
    rows = sum(chunk.data.num_rows for chunk in client.do_get(flight.Ticket(b"rows/0")))
    seconds = time.perf_counter() - start
    if rows != sum(batch.num_rows for batch in batches):
        raise RuntimeError(f"only {rows} rows were read")
    return float(sum(batch.nbytes for batch in batches)) / seconds / 1e9


def compare(tools: Tools, processes: Processes, rounds: int) -> str:
    ours = Flightx(tools, processes, None, workers=0)
    here = f"import sys; sys.path.insert(0, {str(Path(__file__).parent.parent)!r})"
    _, url = processes.server(sys.executable, "-c", f"{here}; import {__name__} as m; m.serve()")
    clients = [ours.client, flight.connect(url)]
    lines = []
    for name, batches in inputs(tools.data(1)):
        speeds: list[list[float]] = [[], []]
        for number in range(rounds):
            ours.run("DROP EXCHANGE IF EXISTS rows")
            create = f"CREATE EXCHANGE rows WITH (buffer_size = '{2 * BYTES_PER_RUN >> 20}MiB')"
            ours.client.get_flight_info(flight.FlightDescriptor.for_command(create))
            for turn in [number % 2, 1 - number % 2]:
                speeds[turn].append(upload_and_time(clients[turn], batches))
        ratio = median(speeds[0]) / median(speeds[1])
        lines.append([name, *(report.spread(median(s), s) for s in speeds), f"{ratio:.2f}"])
    return report.table(["batches", "from flightx GB/s", "from pyarrow GB/s", "ratio"], lines)


def serve() -> None:
    server = Server("grpc://127.0.0.1:0")
    print(f"grpc://127.0.0.1:{server.port}", flush=True)
    server.serve()
