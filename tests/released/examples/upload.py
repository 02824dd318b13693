# Pins examples/upload.py as release 0.1.0 had it. This copy is never edited.
"""Shuffles two producers' rows to three readers, with no query: python examples/upload.py [URL]"""

import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.flight as flight

URL = sys.argv[1] if len(sys.argv) > 1 else "grpc://127.0.0.1:50051"
SCHEMA = pa.schema([("sensor", pa.int64()), ("reading", pa.float64())])


def produce(reading: float) -> None:
    batch = pa.record_batch([list(range(1000)), [reading] * 1000], schema=SCHEMA)
    with flight.connect(URL) as client:
        writer, _ = client.do_put(flight.FlightDescriptor.for_path("readings"), SCHEMA)
        with writer:
            for _ in range(100):
                writer.write_batch(batch)  # This waits while the readers are behind.
            # An exception skips this line, and the readers then get an error, not a short result.
            writer.write_metadata(b"commit")


def consume(partition: int) -> str:
    with flight.connect(URL) as client:
        rows = client.do_get(flight.Ticket(f"readings/{partition}")).read_all()
    return f"partition {partition}: {len(rows)} rows of {len(rows['sensor'].unique())} sensors"


def main() -> None:
    with flight.connect(URL) as client, ThreadPoolExecutor(5) as pool:

        def run(sql: str) -> None:
            client.get_flight_info(flight.FlightDescriptor.for_command(sql))

        run("""CREATE EXCHANGE readings PARTITION BY HASH (sensor) INTO 3
               WITH (producers = 2, commit = true)""")
        try:
            producers = pool.map(produce, [0.5, 1.5])
            print(*pool.map(consume, range(3)), sep="\n")
            list(producers)
        finally:
            run("DROP EXCHANGE readings")


if __name__ == "__main__":
    main()
