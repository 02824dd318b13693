#!/usr/bin/env python3
"""Builds flightx and its peers, generates the data, runs the benchmarks and prints Markdown.

docs/benchmarks.md describes each part. Needs Linux, for the kernel's counters.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["duckdb", "pyarrow"]
MICRO = ["partition", "stream", "compression", "local", "shuffle"]
PARTS = ["tpch", "answers", "tiny", "links", "pyarrow", *MICRO]
CONTENDERS = ["flightx", "flightx-no-filters", "peer", "peer-lz4", "datafusion", "duckdb"]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="*", choices=PARTS, default=PARTS, help="with none, only print the report")
    add("--scales", nargs="+", type=float, default=[1, 10], help="of TPC-H (default: 1 10)")
    add("--queries", nargs="+", type=int, choices=range(1, 23), default=range(1, 23), metavar="N")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    add("--rounds", type=int, default=5, help="timed runs of each contender (default: 5)")
    add("--warmups", type=int, default=1, help="untimed rounds of queries (default: 1)")
    add("--data", type=Path, default=ROOT / "target/bench/data", help="holds sf1, sf10 and so on")
    add(
        "--results",
        type=Path,
        default=ROOT / "target/bench/results.json",
        help="every measurement, as JSON; a part that is run replaces its entry",
    )
    add("--chart", type=Path, help="where to draw TPC-H as SVG (default: beside the results)")
    for binary in ["flightx", "benches", "peer"]:
        add(f"--{binary}-bin", type=Path, help="use this release binary instead of building one")
    options = parser.parse_args()
    if options.rounds < 1 or options.warmups < 0:
        parser.error("--rounds must be at least 1, and --warmups at least 0")
    return options


def ensure_packages() -> None:
    """Starts again in a virtual environment, unless this Python has the packages."""
    if all(map(importlib.util.find_spec, PACKAGES)):
        return
    python = ROOT / "target/bench/venv/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parent.parent], check=True)
    subprocess.run([python, "-m", "pip", "install", "-q", *PACKAGES], check=True, stdout=sys.stderr)
    os.execv(python, [str(python), *sys.argv])


def main() -> int:
    options = arguments()
    ensure_packages()
    from suite import chart, parts, report
    from suite.results import Results
    from suite.tools import Tools

    tools = Tools(ROOT, options.data, options.flightx_bin, options.benches_bin, options.peer_bin)
    results = Results(options.results)
    plan = parts.Plan(options.contenders, list(options.queries), options.rounds, options.warmups)
    for part in options.parts:
        if part == "tpch":
            for scale in options.scales:
                parts.tpch(tools, plan, results, scale)
        elif part in MICRO:
            parts.micro(tools, plan, results, part)
        else:
            parts.OTHERS[part](tools, plan, results)
    print(report.markdown(results))
    if drawing := chart.svg(results):
        (options.chart or options.results.with_suffix(".svg")).write_text(drawing)
    return 1 if any(entry.problems for entry in results.entries.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
