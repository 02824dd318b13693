#!/usr/bin/env python3
"""Measures how a cluster keeps to its memory limit, stops work and shares its CPUs. Needs Linux.

The folder is TPC-H from `flightx demo --generate-only`. The targets are for scale 1, and that of
`tpch` for scale 10. Each measurement has a coordinator and two worker processes of its own. The
exit code is 1 if a query fails or gives a wrong answer.
"""

import argparse
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path
from statistics import median
from threading import Event, Thread

import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
from suite import answers, report
from suite.cluster import Node, seconds_until
from suite.engines import DuckDB
from suite.processes import Processes, cpu_seconds
from suite.tools import Tools, note

ROOT = Path(__file__).resolve().parent.parent
ERRORS = (flight.FlightError, pa.ArrowException)
# A node that grows past this is killed, before it takes the machine with it.
RUNAWAY_MIB = 3000
PATIENCE_SECONDS = 20

LARGE = {
    "A self-join of `lineitem`": """
        SELECT count(*), max(a.l_comment), max(b.l_comment) FROM lineitem a JOIN lineitem b
        ON a.l_orderkey = b.l_orderkey AND a.l_linenumber = b.l_linenumber""",
    "`sum() OVER ()` on `lineitem`": """
        SELECT max(l_comment), max(r)
        FROM (SELECT l_comment, l_quantity / sum(l_quantity) OVER () AS r FROM lineitem) t""",
}
COALESCES = reduce(lambda inner, n: f"coalesce({inner}, nullif(x, {n}))", range(30), "nullif(x, 3)")
OVERSIZED = {
    "INSERT of `lineitem`": [
        "CREATE TABLE kept AS SELECT * FROM lineitem LIMIT 1",
        "INSERT INTO kept SELECT * FROM lineitem",
    ],
    "30 INSERTs of 200,000 rows": [
        "CREATE TABLE kept AS SELECT * FROM lineitem LIMIT 1",
        *["INSERT INTO kept SELECT * FROM lineitem LIMIT 200000"] * 30,
    ],
    "A constant of 1.5 GB": ["SELECT octet_length(repeat('x', 1500000000))"],
    "A sum of 16 MB": ["SELECT 1" + "+1" * 8_000_000],
    "A list of 16 MB": ["SELECT 1 IN (1" + ",1" * 8_000_000 + ")"],
    "30 nested `coalesce`": [f"SELECT {COALESCES} FROM range(10) t(x)"],
}
TO_KILL = {
    "A nested-loop join": """
        SELECT count(*) FROM orders a
        JOIN lineitem b ON b.l_extendedprice * a.o_totalprice = -1 - a.o_orderkey * b.l_tax""",
    "`median` over a growing window": """
        SELECT max(m) FROM (
            SELECT median(o_totalprice) OVER (
                ORDER BY o_orderkey ROWS BETWEEN UNBOUNDED PRECEDING AND 1000000 FOLLOWING) AS m
            FROM orders) t""",
    "Planning a sum of 3,000 terms": (
        f"SELECT {'+'.join(f'n_nationkey*{n}' for n in range(3000))} FROM nation"
    ),
}
SHORT = "SELECT o_orderpriority, count(*) FROM orders GROUP BY o_orderpriority"
LONG = "SELECT max(md5(repeat(l_comment, 30))) FROM lineitem"
LONG_QUERIES = 12


@dataclass
class Setup:
    binary: Path
    data: Path
    tools: Tools
    rounds: int
    problems: list[str] = field(default_factory=list)


def run(client: flight.FlightClient, sql: str) -> pa.Table:
    info = client.get_flight_info(flight.FlightDescriptor.for_command(sql))
    return client.do_get(info.endpoints[0].ticket).read_all() if info.endpoints else pa.table({})


def seconds_for(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def first_words(error: Exception) -> str:
    return " ".join(str(error).split("with message: ")[-1].split(". gRPC client")[0].split())[:130]


class Scene:
    """A coordinator and two workers, whose memory is watched."""

    def __init__(self, processes: Processes, setup: Setup, limit: str | None) -> None:
        memory = ["--memory-limit", limit] if limit else []
        serve = ["serve", "--listen", "127.0.0.1:0", "--workers", "0", "--data", str(setup.data)]
        self.coordinator = Node(processes, setup.binary, *serve, *memory)
        join = ["worker", "--join", self.coordinator.url, *memory]
        self.nodes = [self.coordinator, *(Node(processes, setup.binary, *join) for _ in range(2))]
        self._peaks_mib = dict.fromkeys((node.pid for node in self.nodes), 0.0)
        seconds_until(lambda: len(self.coordinator.rows("SHOW WORKERS")) == 2)

    def run(self, sql: str) -> pa.Table:
        return run(self.coordinator.client, sql)

    def peaks_mib(self) -> list[float]:
        """Of each node. One that has been killed keeps the last that was seen."""
        for pid in self._peaks_mib:
            if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
                self._peaks_mib[pid] = int(found[1]) / 1024
        return list(self._peaks_mib.values())

    def kill_runaways(self, until: Event) -> None:
        while not until.wait(0.05):
            for node, peak_mib in zip(self.nodes, self.peaks_mib(), strict=True):
                if peak_mib > RUNAWAY_MIB:
                    os.kill(node.pid, signal.SIGKILL)

    def cores_in_use(self, seconds: float) -> float:
        pids = [node.pid for node in self.nodes]
        before = cpu_seconds(pids)
        time.sleep(seconds)
        return (cpu_seconds(pids) - before) / seconds

    def is_at_rest(self) -> bool:
        """Planning is no task and reserves nothing, so only the CPU time tells of it."""
        is_empty = all(node.is_idle() and not node.status()["memory_bytes"] for node in self.nodes)
        return is_empty and self.cores_in_use(0.1) < 0.25


@contextmanager
def started(setup: Setup, limit: str | None = None) -> Iterator[Scene]:
    with Processes() as processes:
        scene = Scene(processes, setup, limit)
        finished = Event()
        watchdog = Thread(target=scene.kill_runaways, args=[finished])
        watchdog.start()
        try:
            yield scene
        finally:
            finished.set()
            watchdog.join()


def checked(setup: Setup, statements: dict[str, str], limit: str) -> str:
    duckdb = DuckDB(setup.data)
    rows = []
    for name, sql in statements.items():
        note(name)
        expected = duckdb.run(sql)
        with started(setup, limit) as scene:
            began = time.monotonic()
            try:
                found = scene.run(sql)
                seconds = time.monotonic() - began
                problem = answers.disagreement(found, expected)
            except ERRORS as error:
                seconds = time.monotonic() - began
                problem = first_words(error)
            peaks = [f"{peak_mib:.0f}" for peak_mib in scene.peaks_mib()]
        rows.append([name, f"{seconds:.1f}", *peaks, problem or "right"])
        if problem:
            setup.problems.append(f"{name}: {problem}")
    head = ["query", "s", "coordinator", "worker 1", "worker 2", "answer"]
    return f"Peak MiB resident with `--memory-limit {limit}`:\n\n{report.table(head, rows)}"


def large(setup: Setup) -> str:
    return checked(setup, LARGE, "128MiB")


def tpch(setup: Setup) -> str:
    suppliers = sum(pq.read_metadata(f).num_rows for f in setup.data.glob("supplier/*.parquet"))
    scale = suppliers / 10_000
    return checked(setup, {f"Q{n}": setup.tools.query(n, scale) for n in range(1, 23)}, "256MiB")


def oversized(setup: Setup) -> str:
    rows = []
    for name, statements in OVERSIZED.items():
        with started(setup, "128MiB") as scene:
            began = time.monotonic()
            outcome = "answered"
            try:
                for sql in statements:
                    scene.run(sql)
            except ERRORS as error:
                outcome = first_words(error)
            seconds = time.monotonic() - began
            own_mib, *workers_mib = scene.peaks_mib()
        if max(own_mib, *workers_mib) > RUNAWAY_MIB:
            outcome = "killed for its memory"
        rows.append([name, f"{seconds:.1f}", f"{own_mib:.0f}", f"{max(workers_mib):.0f}", outcome])
    head = ["statement", "s", "coordinator", "largest worker", "outcome"]
    return f"Peak MiB resident with `--memory-limit 128MiB`:\n\n{report.table(head, rows)}"


def seconds_to_stop(setup: Setup, sql: str) -> float:
    """Infinite if the statement is not listed, or does not stop within PATIENCE_SECONDS."""
    with ThreadPoolExecutor() as clients, started(setup) as scene:
        outcome = clients.submit(run, scene.coordinator.connect(), sql)
        time.sleep(3)
        if outcome.done():
            raise SystemExit(f"ended before it was killed ({outcome.exception()}): {sql[:200]}")
        listed = scene.coordinator.rows("SHOW QUERIES")
        began = time.monotonic()
        for query in listed:
            scene.coordinator.plan(f"KILL QUERY '{query['id']}'")
        while listed and (seconds := time.monotonic() - began) < PATIENCE_SECONDS:
            if scene.is_at_rest():
                return seconds
            time.sleep(0.01)
        return float("inf")


def kills(setup: Setup) -> str:
    rows = []
    for name, sql in TO_KILL.items():
        times = [seconds_to_stop(setup, sql) for _ in range(setup.rounds)]
        rows.append([name, f"{median(times):.2f}", f"{max(times):.2f}"])
    title = "Seconds from `KILL QUERY` until every node is idle and has its memory back"
    return f"{title}:\n\n{report.table(['work', 'median', 'slowest'], rows)}"


def crowd(setup: Setup) -> str:
    with ThreadPoolExecutor(LONG_QUERIES) as clients, started(setup) as scene:

        def timed(name: str) -> list[str]:
            times = [seconds_for(partial(scene.run, SHORT)) for _ in range(setup.rounds)]
            return [name, f"{median(times):.2f}", f"{max(times):.2f}"]

        def running() -> int:
            return sum(row["state"] == "running" for row in scene.coordinator.rows("SHOW QUERIES"))

        scene.run(SHORT)
        rows = [timed("alone")]
        for _ in range(LONG_QUERIES):
            clients.submit(run, scene.coordinator.connect(), LONG)
        seconds_until(lambda: running() == LONG_QUERIES)
        time.sleep(2)
        rows.append(timed(f"behind {LONG_QUERIES} long ones"))
        if running() < LONG_QUERIES:
            setup.problems.append("the long queries ended before the short ones")
    return report.table(["a short query", "median s", "slowest s"], rows)


def in_lists(setup: Setup) -> str:
    duckdb = DuckDB(setup.data)
    kinds = {"integers": ("c_custkey", "{}"), "strings": ("c_name", "'Customer#{:09}'")}
    rows = []
    for count in [1000, 10_000, 100_000]:
        row = [f"{count:,}"]
        for kind, (column, literal) in kinds.items():
            values = ", ".join(literal.format(3 * n) for n in range(count))
            sql = f"SELECT count(*) FROM customer WHERE {column} IN ({values})"
            row.append(timed_in_list(setup, sql, duckdb.run(sql), f"{count} {kind}"))
        rows.append(row)
    return report.table(["values in an IN list", *(f"{kind} s" for kind in kinds)], rows)


def timed_in_list(setup: Setup, sql: str, expected: pa.Table, name: str) -> str:
    with ThreadPoolExecutor() as clients, started(setup) as scene:
        scene.run("SELECT max(c_name) FROM customer")
        times = []
        with suppress(TimeoutError):
            for _ in range(setup.rounds):
                began = time.monotonic()
                found = clients.submit(scene.run, sql).result(PATIENCE_SECONDS)
                times.append(time.monotonic() - began)
                if problem := answers.disagreement(found, expected):
                    setup.problems.append(f"{name}: {problem}")
            return f"{median(times):.2f}"
        return f"over {PATIENCE_SECONDS}"


CASES = {case.__name__: case for case in [large, oversized, tpch, kills, crowd, in_lists]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the flightx command")
    parser.add_argument("folder", type=Path, help="of TPC-H tables")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, help="(default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="of each short timing (default: 3)")
    parser.add_argument("--benches-bin", type=Path, help="has the texts of `tpch` (default: built)")
    args = parser.parse_args()
    binary = args.binary.resolve()
    tools = Tools(ROOT, args.folder, binary, args.benches_bin, None)
    setup = Setup(binary, args.folder.resolve(), tools, args.rounds)
    for name in args.cases:
        print(CASES[name](setup), end="\n\n", flush=True)
    if setup.problems:
        raise SystemExit("\n".join(setup.problems))


if __name__ == "__main__":
    main()
