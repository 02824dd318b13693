#!/usr/bin/env python3
"""Measures how splits are handed out: the share of a slow worker, and the cost of many files."""

import argparse
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.parquet as pq
from suite import report
from suite.cluster import Cluster, Node, seconds_until
from suite.processes import Processes
from suite.tools import Tools

ROOT = Path(__file__).resolve().parent.parent
SCAN = "SELECT l_shipmode, sum(l_extendedprice), max(l_comment) FROM lineitem GROUP BY 1"
STOPPED_SECONDS, RUNNING_SECONDS = 0.45, 0.05


@contextmanager
def stuttering(pid: int) -> Iterator[None]:
    done = threading.Event()

    def stutter() -> None:
        while not done.is_set():
            os.kill(pid, signal.SIGSTOP)
            time.sleep(STOPPED_SECONDS)
            os.kill(pid, signal.SIGCONT)
            time.sleep(RUNNING_SECONDS)

    thread = threading.Thread(target=stutter)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def seconds_for(node: Node, sql: str) -> float:
    began = time.perf_counter()
    node.rows(sql)
    return time.perf_counter() - began


def rows_scanned(node: Node) -> dict[str, int]:
    seconds_until(node.is_idle)
    return {worker["url"]: worker["rows_scanned"] for worker in node.rows("SHOW WORKERS")}


def slow_worker(tools: Tools, rounds: int) -> str:
    rows = []
    with Processes() as processes:
        node = Cluster(processes, tools.flightx, tools.data(10)).coordinator
        slow = Node(processes, tools.flightx, "worker", "--join", node.url)
        seconds_until(lambda: len(rows_scanned(node)) == 3)
        steady = median(seconds_for(node, SCAN) for _ in range(rounds))
        for _ in range(rounds):
            before = rows_scanned(node)
            with stuttering(slow.pid):
                seconds = seconds_for(node, SCAN)
            scanned = {url: now - before[url] for url, now in rows_scanned(node).items()}
            rows.append((scanned[slow.url] / sum(scanned.values()), seconds))
    shares, times = zip(*rows, strict=True)
    share = f"{median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"
    cells = [share, f"{median(times):.2f}", f"{steady:.2f}"]
    return report.table(["the slow worker's rows", "s", "s with none slow"], [cells])


def many_files(tools: Tools, rounds: int) -> str:
    rows = []
    for files in [1000, 10_000, 40_000]:
        with tempfile.TemporaryDirectory() as data, Processes() as processes:
            Path(data, "t").mkdir()
            for file in range(files):
                numbers = pa.table({"n": range(file * 100, file * 100 + 100)})
                pq.write_table(numbers, Path(data, "t", f"{file}.parquet"))
            node = Cluster(processes, tools.flightx, Path(data)).coordinator
            node.plan("SET flightx.min_split_size = '0'")
            first, *later = (seconds_for(node, "SELECT sum(n) FROM t") for _ in range(1 + rounds))
        each = f"{median(later) / files * 1e6:.0f}"
        rows.append([f"{files:,}", f"{first:.2f}", f"{median(later):.2f}", each])
    return report.table(["files", "first query s", "later ones s", "µs per file"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT / "target/bench/data")
    parser.add_argument("--flightx-bin", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    tools = Tools(ROOT, options.data, options.flightx_bin, None, None)
    print(slow_worker(tools, options.rounds), end="\n\n", flush=True)
    print(many_files(tools, options.rounds))


if __name__ == "__main__":
    main()
