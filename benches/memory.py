#!/usr/bin/env python3
"""Measures resident memory while a reader has stopped reading, with default settings. Needs Linux.

Each folder is TPC-H from `flightx demo --generate-only`. To see that memory does not grow with the
data, give two scales that are tenfold apart.
"""

import argparse
import re
import statistics
import time
from pathlib import Path

import pyarrow.flight as flight
import pyarrow.parquet as pq
from suite.cluster import Cluster, Node, seconds_until
from suite.processes import Processes, cpu_seconds

SCAN = "SELECT * FROM lineitem"
# Each process has the binary's pages in its resident set. PSS divides them among the processes.
TOTALS = ["Total", "Total PSS", "Total of peaks"]


def mebibytes(node: Node, field: str, file: str = "status") -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{node.pid}/{file}").read_text())
    assert found
    return int(found[1]) / 1024


def stalled(coordinator: Node, ticket: flight.Ticket, nodes: list[Node]) -> list[float]:
    """Reads one batch. Once all is still, gives each node's memory, and then the TOTALS."""
    reader = coordinator.connect().do_get(ticket)
    reader.read_chunk()

    def is_still() -> bool:
        before = cpu_seconds([node.pid for node in nodes])
        time.sleep(1)
        return cpu_seconds([node.pid for node in nodes]) - before < 0.1

    seconds_until(is_still)
    # A node returns its free memory after a quiet second.
    time.sleep(2)
    if not all(node.status()["tasks"] for node in nodes):
        raise SystemExit("the query has ended: the data is too small to fill the buffers")
    each = [mebibytes(node, "VmRSS") for node in nodes]
    shared_once = sum(mebibytes(node, "Pss", "smaps_rollup") for node in nodes)
    return [*each, sum(each), shared_once, sum(mebibytes(node, "VmHWM") for node in nodes)]


def stalled_client(binary: Path, data: Path) -> list[float]:
    with Processes() as processes:
        cluster = Cluster(processes, binary, data)
        ticket = cluster.coordinator.plan(SCAN).endpoints[0].ticket
        return stalled(cluster.coordinator, ticket, cluster.nodes)


def sleeping_reader(binary: Path, data: Path) -> list[float]:
    with Processes() as processes:
        server = Node(processes, binary, "serve", "--listen", "127.0.0.1:0", "--data", data)
        server.plan(f"CREATE EXCHANGE items AS {SCAN}")
        return stalled(server, flight.Ticket(b"items/0"), [server])[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the flightx command")
    parser.add_argument("folders", type=Path, nargs="+", help="of TPC-H tables, smallest first")
    parser.add_argument("--rounds", type=int, default=3, help="to take the median of (default: 3)")
    args = parser.parse_args()
    for title, measure, columns in [
        (
            f"A client stalled on `{SCAN}`",
            stalled_client,
            ["Coordinator", "Worker 1", "Worker 2", *TOTALS],
        ),
        (
            "A sleeping reader of a named exchange, on a server with two workers inside",
            sleeping_reader,
            TOTALS,
        ),
    ]:
        print(f"{title}, in MiB resident:\n")
        print(f"| Line items | {' | '.join(columns)} | Growth |")
        print("|--:" * (len(columns) + 2) + "|")
        first = None
        for folder in args.folders:
            rows = sum(
                pq.read_metadata(file).num_rows for file in folder.glob("lineitem/*.parquet")
            )
            rounds = [measure(args.binary.resolve(), folder) for _ in range(args.rounds)]
            medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
            growth = f"{medians[-3] / first - 1:+.0%}" if first else ""
            first = first or medians[-3]
            print(
                f"| {rows:,} | {' | '.join(f'{m:.0f}' for m in medians)} | {growth} |", flush=True
            )
        print()


if __name__ == "__main__":
    main()
