#!/usr/bin/env python3
"""Times two flightx binaries side by side, to show whether a change has made queries slower."""

import argparse
import time
from pathlib import Path
from statistics import median

from suite import report
from suite.cluster import Cluster, Node, seconds_until
from suite.parts import SPREAD_OUT, THREE_STAGES, TINY_SCALE
from suite.processes import Processes
from suite.tools import Tools

ROOT = Path(__file__).resolve().parent.parent
TINY_RUNS_PER_ROUND = 200


def race(nodes: list[Node], sql: str, rounds: int) -> list[float]:
    """Median milliseconds on each node, after one untimed run. They take turns at going first."""
    times: dict[Node, list[float]] = {node: [] for node in nodes}
    for turn in range(1 + rounds):
        for node in nodes[:: -1 if turn % 2 else 1]:
            began = time.perf_counter()
            node.client.do_get(node.plan(sql).endpoints[0].ticket).read_all()
            times[node].append((time.perf_counter() - began) * 1000)
            # Its clean-up must not take a core from the other's run.
            seconds_until(node.is_idle)
    return [median(each[1:]) for each in times.values()]


def row(name: str, before: float, after: float) -> list[str]:
    return [name, f"{before:.2f}", f"{after:.2f}", f"{after / before:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    parser.add_argument("--data", type=Path, default=ROOT / "target/bench/data")
    parser.add_argument("--benches-bin", type=Path)
    parser.add_argument("--scales", type=float, nargs="*", default=[1])
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    tools = Tools(ROOT, options.data, options.after, options.benches_bin, None)
    for scale in [TINY_SCALE, *options.scales]:
        with Processes() as processes:
            data, binaries = tools.data(scale), [options.before, options.after]
            nodes = [Cluster(processes, binary, data).coordinator for binary in binaries]
            if scale == TINY_SCALE:
                for node in nodes:
                    node.plan(SPREAD_OUT["flightx"])
                runs = options.rounds * TINY_RUNS_PER_ROUND
                rows = [row("tiny", *race(nodes, THREE_STAGES, runs))]
            else:
                times = [race(nodes, tools.query(n, scale), options.rounds) for n in range(1, 23)]
                rows = [row(f"Q{number}", *pair) for number, pair in enumerate(times, 1)]
                rows.append(row("all", *map(sum, zip(*times, strict=True))))
        head = [f"scale {scale:g}", "before ms", "after ms", "ratio"]
        print(report.table(head, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
