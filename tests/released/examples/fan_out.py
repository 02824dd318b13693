# Pins examples/fan_out.py as release 0.1.0 had it. This copy is never edited.
"""Fans a query out to four processes by key: python examples/fan_out.py [URL]"""

import multiprocessing
import sys

import pyarrow.flight as flight

URL = sys.argv[1] if len(sys.argv) > 1 else "grpc://127.0.0.1:50051"


def count(partition: int) -> tuple[int, set[int]]:
    rows, customers = 0, set()
    with flight.connect(URL) as client:
        # The query runs only as fast as these loops do.
        for chunk in client.do_get(flight.Ticket(f"orders/{partition}")):
            rows += chunk.data.num_rows
            customers.update(chunk.data["customer"].unique().to_pylist())
    return rows, customers


def main() -> None:
    with flight.connect(URL) as client:

        def run(sql: str) -> None:
            client.get_flight_info(flight.FlightDescriptor.for_command(sql))

        run("""CREATE EXCHANGE orders PARTITION BY HASH (customer) INTO 4
               AS SELECT value AS id, value % 1000 AS customer FROM range(1000000)""")
        try:
            # A child that is forked after its parent has used Flight hangs.
            with multiprocessing.get_context("spawn").Pool(4) as pool:
                for partition, (rows, customers) in enumerate(pool.map(count, range(4))):
                    print(f"partition {partition}: {rows} rows of {len(customers)} customers")
        finally:
            run("DROP EXCHANGE orders")


if __name__ == "__main__":
    main()
