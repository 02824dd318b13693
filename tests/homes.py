"""For the tests of partitions on the workers: a cluster of processes, and readers of endpoints."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
from flights import CALL, KEYS, PAD_BYTES, ROWS, SMALL_BUFFERS, read
from support import eventually, execute

SAME_CONNECTION = "arrow-flight-reuse-connection://?"
SCAN = "SELECT id, k, pad FROM big"


def write_big(folder):
    """Rows like those of `flights.QUERY` as the table `big`, in eight files. Returns `folder`."""
    (folder / "big").mkdir()
    for file, ids in enumerate(np.array_split(np.arange(ROWS), 8)):
        rows = pa.table({"id": ids, "k": ids % KEYS, "pad": [str(n).ljust(PAD_BYTES) for n in ids]})
        pq.write_table(rows, folder / "big" / f"{file}.parquet", row_group_size=512)
    return folder


class Nodes:
    """A coordinator, and workers in processes of their own."""

    def __init__(self, cluster, folder, *args, workers=3, worker_args=()):
        small = [part for it in SMALL_BUFFERS for part in ["--set", as_flag(it)]]
        own = ["--workers", 0, "--data", folder, "--set", "min_split_size=0"]
        self.server = cluster.serve(*own, *small, *args)
        self.workers = [cluster.worker(self.server, *worker_args) for _ in range(workers)]

    def at(self, endpoint):
        [worker] = [worker for worker in self.workers if worker.url == home_of(endpoint)]
        return worker

    def name_of(self, worker):
        [row] = [row for row in self.server.sql("SHOW WORKERS") if row["url"] == worker.url]
        return row["name"]

    def wait_until_idle(self):
        for node in [self.server, *self.workers]:
            if node.process.poll() is None:
                eventually(node.is_idle, f"{node.url} to be idle")


def as_flag(statement):
    name, value = statement.removeprefix("SET ").split(" = ")
    return name + "=" + value.strip("'")


def home_of(endpoint):
    return endpoint.locations[0].uri.decode()


def read_at_home(endpoint):
    return read(home_of(endpoint), endpoint.ticket.ticket)


def all_at_once(endpoints, reader=read_at_home):
    with ThreadPoolExecutor(len(endpoints)) as pool:
        return list(pool.map(reader, endpoints))


def one_by_one(endpoints, reader=read_at_home):
    return [reader(endpoint) for endpoint in endpoints]


def backwards(endpoints, reader=read_at_home):
    return one_by_one(endpoints[::-1], reader)[::-1]


ORDERS = [all_at_once, one_by_one, backwards]


def result_on_workers(server, sql):
    with server.connect() as client:
        execute(client, "SET flightx.result_endpoints = 'workers'")
        return client.get_flight_info(flight.FlightDescriptor.for_command(sql), CALL)


def tables_of(server, info):
    """Every partition, through the coordinator."""

    def table(endpoint):
        with server.connect() as client:
            return client.do_get(endpoint.ticket, CALL).read_all()

    return all_at_once(info.endpoints, table)
