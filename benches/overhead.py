#!/usr/bin/env python3
"""Profiles a cluster on TPC-H at scale 1, and prints the share of its CPU that statistics take.

They cannot be switched off, so samples are counted instead: those with a function of the
statistics anywhere on their stack. Needs Linux's `perf`, and a binary that has its symbols.
"""

import argparse
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from suite import report
from suite.cluster import Cluster
from suite.processes import Processes
from suite.tools import Tools, build

ROOT = Path(__file__).resolve().parent.parent
SYMBOLS = "profile.release.package.flightx.strip=false"
# A driver runs inside `Clock::driver`, so that frame alone does not count.
KINDS = {
    "reading the time, DataFusion's own metrics too": r"clock_gettime|Timespec|\[vdso\]",
    "tasks' clocks": r"runtime::clock::(DriverWaker::update|ClockState|Waiting|Clock::(st|times))",
    "gathering and sending": r"Task::stats|(runtime|buffer)::stats::|::heartbeat|serde_json::",
    "plans and history": r"flightx_planner::explain::|history::(History|query::Query::[^u])",
}


def profile(tools: Tools, output: Path) -> None:
    with Processes() as processes:
        cluster = Cluster(processes, tools.flightx, tools.data(1))
        statements = [tools.query(number, 1) for number in range(1, 23)]
        pids = ",".join(str(node.pid) for node in cluster.nodes)
        sampling = ["-e", "cpu-clock", "-F", "499", "--call-graph", "dwarf", "--quiet"]
        with subprocess.Popen(["perf", "record", *sampling, "-p", pids, "-o", output]) as perf:
            time.sleep(1)
            for sql in statements:
                cluster.coordinator.rows(sql)
            perf.send_signal(signal.SIGINT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT / "target/bench/data")
    parser.add_argument("--flightx-bin", type=Path)
    parser.add_argument("--benches-bin", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "perf.data")
        binary = options.flightx_bin or build(ROOT, "flightx", "--workspace", "--config", SYMBOLS)
        profile(Tools(ROOT, options.data, binary, options.benches_bin, None), output)
        script = ["perf", "script", "--no-inline", "-F", "ip,sym,dso", "-i", str(output)]
        stacks = subprocess.check_output(script, text=True).strip().split("\n\n")
    if not any("flightx_runtime" in stack for stack in stacks):
        raise SystemExit(f"the binary has no symbols: build it with --config {SYMBOLS}")
    rows = []
    for kind, pattern in (KINDS | {"**any of these**": "|".join(KINDS.values())}).items():
        samples = sum(re.search(pattern, stack) is not None for stack in stacks)
        rows.append([kind, str(samples), f"{samples / len(stacks):.2%}"])
    print(report.table(["statistics", f"samples of {len(stacks):,}", "share"], rows))


if __name__ == "__main__":
    main()
