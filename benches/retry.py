#!/usr/bin/env python3
"""Measures task retry: the CPU that it saves when a worker is lost, and its cost when none is."""

import argparse
import json
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import pyarrow as pa
from suite import answers, report
from suite.cluster import Node, seconds_until
from suite.processes import Processes, cpu_seconds
from suite.tools import Tools, note

ROOT = Path(__file__).resolve().parent.parent
MODES = ["query", "task"]
KILLED_AT = 0.75
# Several passes over lineitem stand for a larger table. No row comes before the end, so that
# `retry = 'query'` can run it again.
PASS = "SELECT l_orderkey, l_extendedprice * {} AS price, l_comment FROM lineitem"
LONG = """SELECT o_orderpriority, count(*) AS n, sum(price) AS total, max(l_comment) AS last
FROM ({}) l JOIN orders ON l_orderkey = o_orderkey GROUP BY 1 ORDER BY 1"""


@dataclass
class Run:
    answer: pa.Table
    seconds: float
    cpu_seconds: float
    attempts: int
    task_retries: int


class SpooledCluster:
    """A coordinator with a spool, and its workers."""

    def __init__(
        self, processes: Processes, binary: Path, data: Path, spool: str, workers: int
    ) -> None:
        self._processes, self._binary = processes, binary
        options = ["--listen", "127.0.0.1:0", "--workers", "0", "--data", str(data)]
        self._coordinator = Node(processes, binary, "serve", *options, "--spool", spool)
        # A killed worker stays here. Nothing reaps it, so /proc keeps its CPU time.
        self._pids = [self._coordinator.pid]
        self._workers: list[Node] = []
        for _ in range(workers):
            self._add_worker()

    def _add_worker(self) -> None:
        worker = Node(self._processes, self._binary, "worker", "--join", self._coordinator.url)
        self._workers.append(worker)
        self._pids.append(worker.pid)

    def _is_settled(self) -> bool:
        is_whole = len(self._coordinator.rows("SHOW WORKERS")) == len(self._workers)
        return is_whole and all(node.is_idle() for node in [self._coordinator, *self._workers])

    def run(self, sql: str, retry: str, kill_after_seconds: float | None = None) -> Run:
        client = self._coordinator.client
        self._coordinator.plan(f"SET flightx.retry = '{retry}'")
        seconds_until(self._is_settled)
        cpu_before = cpu_seconds(self._pids)
        began = time.perf_counter()
        info = self._coordinator.plan(sql)
        with ThreadPoolExecutor(1) as pool:
            rows = pool.submit(lambda: client.do_get(info.endpoints[0].ticket).read_all())
            if kill_after_seconds is not None:
                time.sleep(max(0, began + kill_after_seconds - time.perf_counter()))
                if rows.done():
                    raise RuntimeError("the query ended before the kill: is the machine idle?")
                os.kill(self._workers.pop(0).pid, signal.SIGKILL)
                self._add_worker()
            answer = rows.result()
        seconds = time.perf_counter() - began
        cpu = cpu_seconds(self._pids) - cpu_before
        query_id = json.loads(info.app_metadata)["query_id"]
        [reply] = client.do_action(("query", query_id.encode()))
        record = json.loads(reply.body.to_pybytes())
        return Run(answer, seconds, cpu, record["attempt"], record["task_retries"])


def check(name: str, found: pa.Table, expected: pa.Table) -> None:
    if wrong := answers.disagreement(found, expected):
        raise RuntimeError(f"{name}: {wrong}")


def lost_worker(tools: Tools, options: argparse.Namespace, spool: str) -> str:
    sql = LONG.format(" UNION ALL ".join(PASS.format(n + 1) for n in range(options.passes)))
    whole: dict[str, list[Run]] = {retry: [] for retry in MODES}
    killed: dict[str, list[Run]] = {retry: [] for retry in MODES}
    with Processes() as processes:
        data = tools.data(options.scale)
        cluster = SpooledCluster(processes, tools.flightx, data, spool, workers=3)
        expected = cluster.run(sql, "query").answer
        for retry in MODES * options.rounds:
            whole[retry].append(cluster.run(sql, retry))
            usual_seconds = median(run.seconds for run in whole[retry])
            killed[retry].append(cluster.run(sql, retry, KILLED_AT * usual_seconds))
            for runs in [whole, killed]:
                check(f"retry = '{retry}'", runs[retry][-1].answer, expected)

    def row(retry: str) -> list[str]:
        both = [whole[retry], killed[retry]]
        pairs = zip(whole[retry], killed[retry], strict=True)
        ratios = [after.cpu_seconds / before.cpu_seconds for before, after in pairs]
        return [
            f"`{retry}`",
            *(f"{median(run.seconds for run in runs):.1f}" for runs in both),
            *(f"{median(run.cpu_seconds for run in runs):.1f}" for runs in both),
            report.spread(median(ratios), ratios),
            f"{median(run.attempts for run in killed[retry]):g}",
            f"{median(run.task_retries for run in killed[retry]):g}",
        ]

    head = ["`retry`", "s", "with a kill", "CPU s", "with a kill", "ratio of CPU"]
    return report.table([*head, "attempts", "tasks lost"], [row(retry) for retry in MODES])


def tpch(tools: Tools, options: argparse.Namespace, spool: str) -> str:
    statements = {f"Q{number}": tools.query(number, options.scale) for number in options.queries}
    best = {name: dict.fromkeys(MODES, float("inf")) for name in statements}
    with Processes() as processes:
        data = tools.data(options.scale)
        cluster = SpooledCluster(processes, tools.flightx, data, spool, workers=2)
        for round_number in range(options.rounds):
            for index, (name, sql) in enumerate(statements.items()):
                # They take turns to go first.
                order = MODES if (round_number + index) % 2 else MODES[::-1]
                runs = {retry: cluster.run(sql, retry) for retry in order}
                check(name, runs["task"].answer, runs["query"].answer)
                for retry, run in runs.items():
                    best[name][retry] = min(best[name][retry], run.seconds)
            note(f"TPC-H, round {round_number + 1} of {options.rounds}")
    best["total"] = {retry: sum(times[retry] for times in best.values()) for retry in MODES}

    def row(name: str) -> list[str]:
        streamed, spooled = best[name]["query"], best[name]["task"]
        return [
            name,
            f"{streamed * 1000:.0f}",
            f"{spooled * 1000:.0f}",
            f"{spooled / streamed:.2f}",
        ]

    head = [f"best of {options.rounds}", "`query`, ms", "`task`, ms", "ratio"]
    return report.table(head, [row(name) for name in best])


def main() -> None:
    parts = {"loss": lost_worker, "tpch": tpch}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="*", choices=parts, default=list(parts))
    add("--data", type=Path, default=ROOT / "target/bench/data", help="holds sf1, sf10 and so on")
    add("--scale", type=float, default=1, help="of TPC-H (default: 1)")
    add("--queries", nargs="+", type=int, choices=range(1, 23), default=range(1, 23), metavar="N")
    add("--passes", type=int, default=8, help="over lineitem in the long query (default: 8)")
    add("--rounds", type=int, default=3)
    add("--spool", type=Path, help="a folder to spool in (default: the temporary folder)")
    for binary in ["flightx", "benches"]:
        add(f"--{binary}-bin", type=Path, help="use this binary instead of building one")
    options = parser.parse_args()
    tools = Tools(ROOT, options.data, options.flightx_bin, options.benches_bin, None)
    for part in options.parts:
        with tempfile.TemporaryDirectory(dir=options.spool) as spool:
            print(parts[part](tools, options, spool), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
