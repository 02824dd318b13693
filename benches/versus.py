#!/usr/bin/env python3
"""Times a coordinator and two workers beside DuckDB on the same files, and prints Markdown.

The suites are TPC-H as written, TPC-H with its FROM lists shuffled, and the two files in
`versus_queries/`. `skew` is not timed: it shows how evenly four workers share a join with a hot
key. The exit status is 1 if a query fails, times out or differs from DuckDB, except with the
binary of `--before`.
"""

import argparse
import random
import re
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, median

import duckdb
import pyarrow as pa
from pyarrow import flight
from suite import answers, report
from suite.cluster import seconds_until
from suite.engines import DuckDB, Flightx
from suite.processes import Processes
from suite.results import machine
from suite.tools import Tools, note

ROOT = Path(__file__).resolve().parent.parent
SUITES = ["tpch", "shuffled", "support", "everyday", "skew"]
ERRORS = (flight.FlightError, pa.ArrowException, duckdb.Error)
# Two or more tables, each perhaps with an alias, up to the WHERE that joins them.
FROM_LIST = re.compile(r"(?<=\bfrom)\s+(\w+(?: \w+)?(?:,\s+\w+(?: \w+)?)+)\s+(?=where\b)")

SKEW_WORKERS, SKEW_FILES, SKEW_ROWS, SKEW_KEYS = 4, 8, 2_000_000, 100_000
# Each puts out one row for each row of `facts`.
SKEWED_JOINS = {
    "no_skew": "facts JOIN dim ON facts.even = dim.k",
    "plain_key": "facts JOIN dim ON facts.hot = dim.k",
    "computed_key": f"facts JOIN dim ON facts.disguised % {SKEW_KEYS} = dim.k",
    "null_key": "facts LEFT JOIN dim ON facts.missing = dim.k",
}


@dataclass
class Suite:
    queries: dict[str, str]
    setup: list[str] = field(default_factory=list)


@dataclass
class Outcome:
    """One contender on one query. After a failure, it does not run that query again."""

    ms: list[float] = field(default_factory=list)
    failure: str | None = None
    # If so, `ms` holds the timeout, which is a lower bound.
    timed_out: bool = False


class LimitedFlightx(Flightx):
    def run_within(self, sql: str, seconds: float) -> pa.Table:
        """A call's deadline cancels its query on every node."""
        options = flight.FlightCallOptions(timeout=seconds)
        try:
            info = self.client.get_flight_info(flight.FlightDescriptor.for_command(sql), options)
            return self.client.do_get(info.endpoints[0].ticket, options).read_all()
        except (flight.FlightTimedOutError, flight.FlightCancelledError) as error:
            raise TimeoutError from error

    def workers(self, counter: str) -> list[int]:
        return list(self.run("SHOW WORKERS").sort_by("name")[counter].to_pylist())

    def settle(self) -> None:
        """Waits, so that the end of one query takes no core from the next."""
        seconds_until(lambda: not any(self.workers("tasks")))


class LimitedDuckDB(DuckDB):
    def define(self, sql: str) -> None:
        self._connection.execute(sql)

    def run_within(self, sql: str, seconds: float) -> pa.Table:
        alarm = threading.Timer(seconds, self._connection.interrupt)
        alarm.start()
        try:
            return self._connection.sql(sql).to_arrow_table()
        except duckdb.InterruptException as error:
            raise TimeoutError from error
        finally:
            alarm.cancel()

    def settle(self) -> None:
        """Nothing of a query outlasts its answer."""


Contenders = dict[str, LimitedFlightx | LimitedDuckDB]


def shuffled(sql: str, seed: str) -> str:
    """With each FROM list in an order other than the written one."""
    dice = random.Random(seed)

    def shuffle(found: re.Match[str]) -> str:
        written = re.split(r",\s+", found[1])
        tables = list(written)
        while tables == written:
            dice.shuffle(tables)
        return f" {', '.join(tables)} "

    return FROM_LIST.sub(shuffle, sql)


def load(name: str, tools: Tools, scale: float, seed: int) -> Suite:
    if name in ["tpch", "shuffled"]:
        queries = {f"Q{number}": tools.query(number, scale) for number in range(1, 23)}
        if name == "shuffled":
            queries = {query: shuffled(sql, f"{seed}/{query}") for query, sql in queries.items()}
        return Suite(queries)
    suite = Suite({})
    for text in (ROOT / f"benches/versus_queries/{name}.sql").read_text().split(";\n")[:-1]:
        sql = re.sub(r"--.*", "", text).strip()
        if named := re.search(r"-- name: (\w+)", text):
            suite.queries[named[1]] = sql
        else:
            suite.setup.append(sql)
    return suite


def disagreement(found: pa.Table, expected: pa.Table) -> str | None:
    """Ignores the order. A column may hold both numbers and NULL, which `rows` makes a string."""

    def in_order(table: pa.Table) -> list[answers.Row]:
        return sorted(answers.rows(table), key=lambda row: [(type(c) is str, c) for c in row])

    return answers.difference(in_order(found), in_order(expected), answers.BETWEEN_ENGINES)


def race(contenders: Contenders, sql: str, rounds: int, timeout: float) -> dict[str, Outcome]:
    """One warm-up and then `rounds`, in which the contenders take turns at going first."""
    names = list(contenders)
    outcomes = {name: Outcome() for name in names}
    expected = None
    for round_number in range(1 + rounds):
        turn = round_number % len(names)
        for name in names[turn:] + names[:turn]:
            outcome = outcomes[name]
            if outcome.failure:
                continue
            began = time.perf_counter()
            try:
                table = contenders[name].run_within(sql, timeout)
            except TimeoutError:
                outcomes[name] = Outcome([timeout * 1000], f"took over {timeout:g} s", True)
            except ERRORS as error:
                outcomes[name] = Outcome(failure=f"failed: {str(error).splitlines()[0][:300]}")
            else:
                if round_number > 0:
                    outcome.ms.append((time.perf_counter() - began) * 1000)
                if name == "DuckDB":
                    expected = table
                elif expected is not None and (wrong := disagreement(table, expected)):
                    outcomes[name] = Outcome(failure=f"differs from DuckDB: {wrong}")
            contenders[name].settle()
    return outcomes


def total(outcomes: list[Outcome]) -> Outcome:
    if not all(outcome.ms for outcome in outcomes):
        return Outcome()
    ms = sum(median(outcome.ms) for outcome in outcomes)
    return Outcome([ms], timed_out=any(outcome.timed_out for outcome in outcomes))


def cells(outcomes: dict[str, Outcome]) -> list[str]:
    """DuckDB's milliseconds, and then those of each flightx with their ratio to DuckDB's."""
    base = outcomes["DuckDB"]
    row = []
    for outcome in outcomes.values():
        bound = "> " if outcome.timed_out else ""
        row.append(f"{bound}{median(outcome.ms):.0f}" if outcome.ms else "failed")
        if outcome is not base:
            has_ratio = outcome.ms and base.ms and not base.timed_out
            row.append(f"{bound}{median(outcome.ms) / median(base.ms):.2f}" if has_ratio else "")
    return row


def timed_suite(
    contenders: Contenders, suite: Suite, rounds: int, timeout: float
) -> tuple[str, list[str]]:
    """The table, and what went wrong."""
    for sql in suite.setup:
        for engine in contenders.values():
            if isinstance(engine, LimitedDuckDB):
                engine.define(sql)
            else:
                engine.run(sql)
    results, problems = {}, []
    for query, sql in suite.queries.items():
        results[query] = race(contenders, sql, rounds, timeout)
        note(f"{query}: {' | '.join(cells(results[query]))}")
        for name, outcome in results[query].items():
            if outcome.failure:
                problems.append(f"{name} on {query} {outcome.failure}")
    results["total"] = {
        name: total([each[name] for each in results.values()]) for name in contenders
    }
    head = ["query", "DuckDB ms"]
    for name in list(contenders)[1:]:
        head += [f"{name} ms", "ratio"]
    return report.table(head, [[query, *cells(each)] for query, each in results.items()]), problems


def write_skewed_tables(folder: Path) -> None:
    """In `facts`, four rows in five have the hot key, and they lie evenly through the files."""
    for table in ["facts", "dim"]:
        (folder / table).mkdir()
    step = SKEW_ROWS // SKEW_FILES
    with duckdb.connect() as connection:
        dim = f"SELECT k, k % 97 AS weight FROM range({SKEW_KEYS}) t(k)"
        connection.sql(dim).write_parquet(str(folder / "dim/0.parquet"))
        for file in range(SKEW_FILES):
            facts = f"""
                SELECT id, (id * 7919 // 5) % {SKEW_KEYS} AS even, if(id % 5 > 0, 42, even) AS hot,
                       hot + id * {SKEW_KEYS} AS disguised, if(id % 5 > 0, NULL, even) AS missing
                FROM range({file * step}, {(file + 1) * step}) t(id)"""
            connection.sql(facts).write_parquet(str(folder / f"facts/{file}.parquet"))


def imbalance(engine: LimitedFlightx, sql: str) -> tuple[pa.Table, float]:
    """The answer, and the rows that the busiest worker joined over the mean."""
    before = engine.workers("rows_joined")
    answer = engine.run(sql)
    # Workers report their counters a moment after the last row.
    seconds_until(lambda: sum(engine.workers("rows_joined")) - sum(before) >= SKEW_ROWS)
    joined = [new - old for new, old in zip(engine.workers("rows_joined"), before, strict=True)]
    return answer, max(joined) / mean(joined)


def skew(binaries: dict[str, Tools], joins: dict[str, str]) -> tuple[str, list[str]]:
    """The table, and what went wrong."""
    rows, problems = {query: [query] for query in joins}, []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_skewed_tables(folder)
        reference = DuckDB(folder)
        for name, tools in binaries.items():
            with Processes() as processes:
                engine = LimitedFlightx(tools, processes, folder, SKEW_WORKERS)
                engine.run("SET flightx.min_split_size = '0'")
                engine.run("SET flightx.join_distribution = 'partitioned'")
                for query, join in joins.items():
                    sql = f"SELECT count(*) AS n, sum(id) AS ids, sum(weight) AS total FROM {join}"
                    answer, ratio = imbalance(engine, sql)
                    rows[query].append(f"{ratio:.2f}")
                    if wrong := disagreement(answer, reference.run(sql)):
                        problems.append(f"{name} on {query} differs from DuckDB: {wrong}")
    return report.table(["join", *binaries], list(rows.values())), problems


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    for binary in ["flightx", "benches"]:
        add(f"--{binary}-bin", type=Path, help="use this release binary instead of building one")
    add("--before", type=Path, metavar="BINARY", help="an older flightx, as a further column")
    add("--data", type=Path, default=ROOT / "target/bench/data", help="holds sf1, sf10 and so on")
    add("--scale", type=float, default=1, help="of TPC-H (default: 1)")
    add("--suites", nargs="+", choices=SUITES, default=SUITES)
    add("--only", nargs="+", metavar="NAME", help="of queries, such as Q5 or range_join")
    add("--rounds", type=int, default=5, help="timed runs after one warm-up (default: 5)")
    add("--timeout", type=float, default=30, help="seconds for one query (default: 30)")
    add("--seed", type=int, default=1, help="decides the shuffled FROM lists (default: 1)")
    options = parser.parse_args()
    if options.rounds < 1 or options.timeout <= 0:
        parser.error("--rounds must be at least 1, and --timeout above 0")
    return options


def chosen_suites(options: argparse.Namespace, tools: Tools) -> dict[str, Suite]:
    suites = {
        name: Suite(SKEWED_JOINS)
        if name == "skew"
        else load(name, tools, options.scale, options.seed)
        for name in options.suites
    }
    if options.only:
        known = [query for suite in suites.values() for query in suite.queries]
        if unknown := [query for query in options.only if query not in known]:
            sys.exit(f"no query is named {', '.join(unknown)}. There are: {' '.join(known)}")
        for suite in suites.values():
            suite.queries = {q: sql for q, sql in suite.queries.items() if q in options.only}
    return {name: suite for name, suite in suites.items() if suite.queries}


def main() -> int:
    options = arguments()
    tools = Tools(ROOT, options.data, options.flightx_bin, options.benches_bin, None)
    binaries = {"flightx": tools}
    if options.before:
        binaries["before"] = Tools(ROOT, options.data, options.before, None, None)
    suites = chosen_suites(options, tools)
    print(f"Measured on {machine()}, beside DuckDB {duckdb.__version__}.", end="\n\n")
    status = 0
    for name, suite in suites.items():
        if name == "skew":
            title = f"skew: rows joined by the busiest of {SKEW_WORKERS} workers, over the mean"
            table, problems = skew(binaries, suite.queries)
        else:
            title = f"{name} at scale {options.scale:g}"
            data = tools.data(options.scale)
            with Processes() as processes:
                # DuckDB is first, so that its answer is there when the others give theirs.
                contenders: Contenders = {"DuckDB": LimitedDuckDB(data)}
                for label, binary in binaries.items():
                    contenders[label] = LimitedFlightx(binary, processes, data)
                table, problems = timed_suite(contenders, suite, options.rounds, options.timeout)
        remarks = [f"**Problem:** {problem}" for problem in problems]
        print(f"### {title}", table, *remarks, sep="\n\n", end="\n\n", flush=True)
        if any(not problem.startswith("before") for problem in problems):
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
