#!/usr/bin/env python3
"""Measures how soon a cluster notices each fault, while a query keeps its workers' CPUs busy."""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from suite.cluster import Cluster, seconds_until
from suite.processes import Processes

ENDLESS = "SELECT max(a.n + b.n - c.n) FROM t a, t b, t c"
CLIENT = """
import sys, pyarrow.flight as flight
flight.connect(sys.argv[1]).do_get(flight.Ticket(bytes.fromhex(sys.argv[2]))).read_all()
"""

# The fault, what was waited for, the promise in seconds, and the seconds that it took.
Figures = Iterator[tuple[str, str, int | None, float]]


class Scene:
    """A cluster that is running ENDLESS for a client in a process of its own."""

    def __init__(self, processes: Processes, binary: Path, data: Path) -> None:
        self.cluster = cluster = Cluster(processes, binary, data)
        cluster.coordinator.plan("SET flightx.min_split_size = '0'")
        self.info = cluster.coordinator.plan(ENDLESS)
        ticket = self.info.endpoints[0].ticket.ticket.hex()
        with open(os.devnull) as nowhere:
            command = [sys.executable, "-c", CLIENT, cluster.coordinator.url, ticket]
            self.client = processes.start(*command, stderr=nowhere.fileno())
        seconds_until(lambda: all(worker.status()["tasks"] for worker in cluster.workers))
        time.sleep(0.3)

    def seconds_until_freed(self, cause: Callable[[], object]) -> float:
        began = time.monotonic()
        cause()
        seconds_until(lambda: all(node.is_idle() for node in self.cluster.nodes))
        return time.monotonic() - began

    def seconds_until_missed(self, loss: signal.Signals) -> float:
        os.kill(self.cluster.workers[0].pid, loss)
        return seconds_until(lambda: len(self.cluster.coordinator.rows("SHOW WORKERS")) == 1)


def killed_worker(scene: Scene) -> Figures:
    yield "Worker killed", "it has left", 2, scene.seconds_until_missed(signal.SIGKILL)


def frozen_worker(scene: Scene) -> Figures:
    yield "Worker frozen", "it has left", 10, scene.seconds_until_missed(signal.SIGSTOP)


def killed_coordinator(scene: Scene) -> Figures:
    cluster = scene.cluster
    os.kill(cluster.coordinator.pid, signal.SIGKILL)
    seconds = seconds_until(lambda: all(worker.is_idle() for worker in cluster.workers))
    yield "Coordinator killed", "the workers are idle", 15, seconds
    successor = cluster.serve(cluster.coordinator.url.removeprefix("grpc://"))
    seconds = seconds_until(lambda: len(successor.rows("SHOW WORKERS")) == 2)
    yield "Coordinator back", "the workers have joined", None, seconds


def killed_client(scene: Scene) -> Figures:
    yield "Client killed", "every node is idle", 2, scene.seconds_until_freed(scene.client.kill)


def kill_query(scene: Scene) -> Figures:
    sql = f"KILL QUERY '{json.loads(scene.info.app_metadata)['query_id']}'"
    seconds = scene.seconds_until_freed(lambda: scene.cluster.coordinator.plan(sql))
    yield "`KILL QUERY`", "every node is idle", 2, seconds


def cancel(scene: Scene) -> Figures:
    info = scene.info.serialize()
    # CancelFlightInfoRequest has the FlightInfo as field 1. Its length fits a varint of two bytes.
    request = bytes([0x0A, len(info) & 0x7F | 0x80, len(info) >> 7]) + info
    client = scene.cluster.coordinator.client
    seconds = scene.seconds_until_freed(
        lambda: list(client.do_action(("CancelFlightInfo", request)))
    )
    yield "`CancelFlightInfo`", "every node is idle", 2, seconds


FAULTS = [killed_worker, frozen_worker, killed_coordinator, killed_client, kill_query, cancel]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the flightx command")
    parser.add_argument("--rounds", type=int, default=3, help="of each fault (default: 3)")
    args = parser.parse_args()
    figures: dict[tuple[str, str, int | None], list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "t").mkdir()
        for file in range(4):
            pq.write_table(pa.table({"n": range(file, 40_000, 4)}), f"{folder}/t/{file}.parquet")
        for fault in FAULTS * args.rounds:
            with Processes() as processes:
                scene = Scene(processes, args.binary.resolve(), Path(folder))
                for name, until, promise, seconds in fault(scene):
                    figures.setdefault((name, until, promise), []).append(seconds)
    print(f"| Fault | Until | Median of {args.rounds} | Slowest | Promise |")
    print("|---|---|--:|--:|--:|")
    for (name, until, promise), times in figures.items():
        promised = f"{promise} s" if promise else ""
        middle, slowest = statistics.median(times), max(times)
        print(f"| {name} | {until} | {middle:.2f} s | {slowest:.2f} s | {promised} |")


if __name__ == "__main__":
    main()
