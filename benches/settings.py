#!/usr/bin/env python3
"""Times both sides of the choices that `broadcast_limit` and `min_split_size` make."""

import argparse
import time
from pathlib import Path
from statistics import median

from suite import report
from suite.cluster import Cluster, Node
from suite.processes import Processes
from suite.tools import Tools

ROOT = Path(__file__).resolve().parent.parent
# Each row of the build side has 24 bytes, and scale 10 has 15 million orders.
JOIN = """SELECT sum(o_totalprice), sum(l_extendedprice) FROM lineitem JOIN orders
ON l_orderkey = o_orderkey WHERE o_custkey % {} = 0"""
SCAN = "SELECT l_shipmode, sum(l_extendedprice), max(l_comment) FROM lineitem GROUP BY 1"


def race(node: Node, sql: str, setting: str, values: list[str], rounds: int) -> list[str]:
    """Median milliseconds under each value."""
    times: dict[str, list[float]] = {value: [] for value in values}
    for value in values * rounds:
        node.plan(f"SET flightx.{setting} = '{value}'")
        began = time.perf_counter()
        node.rows(sql)
        times[value].append((time.perf_counter() - began) * 1000)
    return [f"{median(each):.0f}" for each in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT / "target/bench/data")
    parser.add_argument("--flightx-bin", type=Path)
    options = parser.parse_args()
    tools, joins, scans = Tools(ROOT, options.data, options.flightx_bin, None, None), [], []
    with Processes() as processes:
        node = Cluster(processes, tools.flightx, tools.data(10)).coordinator
        node.plan("SET flightx.runtime_filters = 'false'")
        for divisor in [41, 11, 4]:
            choices = ["broadcast", "partitioned"]
            times = race(node, JOIN.format(divisor), "join_distribution", choices, 3)
            joins.append([f"{15e6 * 24 / divisor / 2**20:.0f} MiB", *times])
    print(report.table(["build side", "broadcast ms", "partitioned ms"], joins), end="\n\n")
    for scale in [0.001, 0.01, 0.1]:
        data = tools.data(scale)
        size = sum(file.stat().st_size for file in data.glob("lineitem/*.parquet"))
        with Processes() as processes:
            node = Cluster(processes, tools.flightx, data).coordinator
            times = race(node, SCAN, "min_split_size", ["1TiB", "0"], 31)
        scans.append([f"{size / 2**20:.1f} MiB", *times])
    print(report.table(["files", "one task ms", "two tasks ms"], scans))


if __name__ == "__main__":
    main()
