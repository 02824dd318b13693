# Pins examples/dask_job.py as release 0.1.0 had it. This copy is never edited.
"""A Dask frame with a task per partition, on two threads: python examples/dask_job.py [URL]"""

import sys

import dask.dataframe as dd
import pandas as pd
import pyarrow.flight as flight

URL = sys.argv[1] if len(sys.argv) > 1 else "grpc://127.0.0.1:50051"


def load(ticket: bytes, url: str) -> pd.DataFrame:
    with flight.connect(url) as client:
        frame: pd.DataFrame = client.do_get(flight.Ticket(ticket)).read_pandas()
    return frame


def main() -> None:
    with flight.connect(URL) as client:

        def run(sql: str) -> flight.FlightInfo:
            return client.get_flight_info(flight.FlightDescriptor.for_command(sql))

        # With `retain`, a task that Dask runs again reads its partition from the start.
        info = run("""CREATE EXCHANGE visits PARTITION BY HASH (visitor) INTO 8 WITH (retain = true)
                      AS SELECT value % 5000 AS visitor, value AS page FROM range(1000000)""")
        try:
            tickets = [endpoint.ticket.ticket for endpoint in info.endpoints]
            visits = dd.from_map(load, tickets, url=URL, meta=info.schema.empty_table().to_pandas())
            # No visitor is in two partitions, so Dask needs no shuffle of its own.
            counts = visits.map_partitions(lambda part: part.groupby("visitor").size())
            per_visitor = counts.compute(scheduler="threads", num_workers=2)
            print(f"{per_visitor.sum()} visits by {len(per_visitor)} visitors")
        finally:
            run("DROP EXCHANGE visits")


if __name__ == "__main__":
    main()
