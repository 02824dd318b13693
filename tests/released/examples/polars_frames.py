# Pins examples/polars_frames.py as release 0.1.0 had it. This copy is never edited.
"""A query, and then an exchange, as Polars frames: python examples/polars_frames.py [URL]"""

import sys

import polars as pl
import pyarrow.flight as flight
from adbc_driver_flightsql import dbapi

URL = sys.argv[1] if len(sys.argv) > 1 else "grpc://127.0.0.1:50051"
SALES = "SELECT value % 10 AS shop, value AS amount FROM range(1000000)"


def main() -> None:
    with dbapi.connect(URL, autocommit=True) as connection:
        print("total:", pl.read_database(SALES, connection)["amount"].sum())

    with flight.connect(URL) as client:

        def run(sql: str) -> flight.FlightInfo:
            return client.get_flight_info(flight.FlightDescriptor.for_command(sql))

        # All rows of a shop are in one partition, so one partition at a time is enough in memory.
        totals = []
        sales = run(f"CREATE EXCHANGE sales PARTITION BY HASH (shop) INTO 4 AS {SALES}")
        try:
            for endpoint in sales.endpoints:
                frame = pl.DataFrame(client.do_get(endpoint.ticket).read_all())
                totals.append(frame.group_by("shop").agg(pl.col("amount").median()))
        finally:
            run("DROP EXCHANGE sales")
        print("medians:", pl.concat(totals).sort("shop").rows())


if __name__ == "__main__":
    main()
