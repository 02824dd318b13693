"""The parts of the benchmark. Each fills one entry of the results."""

import subprocess
import time
from dataclasses import dataclass, replace

import pyarrow as pa

from . import answers, engines, reader, report
from .engines import Contender, Flightx
from .processes import Processes, cpu_seconds, loopback_bytes
from .results import Entry, Results, Runs
from .tools import Tools, note

# A scan, an aggregation behind a shuffle, and a merge.
THREE_STAGES = "SELECT l_shipmode, count(*) AS n FROM lineitem GROUP BY l_shipmode ORDER BY 1"
TINY_SCALE = 0.001
TINY_RUNS_PER_ROUND = 40
# Otherwise both engines would scan such small files in one task.
SPREAD_OUT = {
    "flightx": "SET flightx.min_split_size = '0'",
    "peer": "SET distributed.file_scan_config_bytes_per_partition = 1",
}
SHUFFLING_QUERIES = [9, 10, 13, 18]
WORK_COUNTERS = ["rows_scanned", "rows_joined", "rows_aggregated"]


@dataclass
class Plan:
    contenders: list[str]
    queries: list[int]
    rounds: int
    warmups: int


def race(
    contenders: dict[str, Contender],
    statements: dict[str, str],
    plan: Plan,
    entry: Entry,
    results: Results,
) -> None:
    """All contenders run one query before any runs the next, and they take turns to go first."""
    names = list(contenders)
    entry.runs = {name: {} for name in names}
    first_answers: dict[str, tuple[str, pa.Table]] = {}
    for round_number in range(-plan.warmups, plan.rounds):
        for index, (query, sql) in enumerate(statements.items()):
            turn = (round_number + index) % len(names)
            for name in names[turn:] + names[:turn]:
                engine = contenders[name].engine
                for setting in contenders[name].settings:
                    engine.run(setting)
                cpu, sent, start = cpu_seconds(engine.pids), loopback_bytes(), time.perf_counter()
                table = engine.run(sql)
                seconds = time.perf_counter() - start
                if round_number >= 0:
                    runs = entry.runs[name].setdefault(query, Runs())
                    runs.seconds.append(seconds)
                    runs.loopback_bytes.append(loopback_bytes() - sent)
                    runs.cpu_seconds.append(cpu_seconds(engine.pids) - cpu)
                    if round_number == 0:
                        runs.tasks_by_stage = engine.tasks_by_stage(sql)
                other, expected = first_answers.setdefault(query, (name, table))
                if wrong := answers.disagreement(table, expected):
                    entry.problems.append(f"{query}: {name} differs from {other}: {wrong}")
                    note(entry.problems[-1])
            results.save()
        if round_number >= 0 and len(statements) > 1:
            totals = (f"{name} {entry.round_totals(name)[-1]:.2f} s" for name in names)
            note(f"{entry.title}, round {round_number + 1}: {', '.join(totals)}")


def tpch(tools: Tools, plan: Plan, results: Results, scale: float) -> None:
    statements = {f"Q{number}": tools.query(number, scale) for number in plan.queries}
    with Processes() as processes:
        contenders = engines.start(tools, processes, tools.data(scale), plan.contenders)
        entry = results.begin(f"tpch-{scale:g}", f"TPC-H at scale {scale:g}")
        race(contenders, statements, plan, entry, results)


def tiny(tools: Tools, plan: Plan, results: Results) -> None:
    names = [name for name in plan.contenders if name in ["flightx", "peer", "peer-lz4"]]
    if not names:
        return
    with Processes() as processes:
        contenders = engines.start(tools, processes, tools.data(TINY_SCALE), names)
        for name, contender in contenders.items():
            contender.engine.run(SPREAD_OUT[name.split("-")[0]])
        entry = results.begin("tiny", "A three-stage query over tiny tables")
        many = replace(plan, rounds=plan.rounds * TINY_RUNS_PER_ROUND, warmups=10)
        race(contenders, {"tiny": THREE_STAGES}, many, entry, results)
    for name in names:
        if (tasks := entry.runs[name]["tiny"].tasks_by_stage) != [2, 2]:
            entry.problems.append(f"{name} ran stages of {tasks} tasks, not two stages of two")
    results.save()


def links(tools: Tools, plan: Plan, results: Results) -> None:
    statements = {f"Q{number}": tools.query(number, 1) for number in SHUFFLING_QUERIES}
    data, contenders = tools.data(1), {}
    with Processes() as processes:
        for link in ["loopback", "1 Gbit/s"]:
            engine = Flightx(tools, processes, data, throttled=link != "loopback")
            for codec in ["none", "lz4", "zstd"]:
                setting = f"SET flightx.compression = '{codec}'"
                contenders[f"{link}, `{codec}`"] = Contender(engine, [setting])
        entry = results.begin("links", f"Compression in {', '.join(statements)} at scale 1")
        race(contenders, statements, plan, entry, results)


def official_answers(tools: Tools, plan: Plan, results: Results) -> None:
    with Processes() as processes:
        engine = Flightx(tools, processes, tools.data(1), workers=3)
        entry = results.begin("answers", "The official answers, on three worker processes")
        for number in plan.queries:
            table = engine.run(tools.query(number, 1))
            if wrong := answers.against_official(number, table, tools.official_answer(number)):
                entry.problems.append(f"Q{number}: {wrong}")
        workers = engine.run("SHOW WORKERS").select(WORK_COUNTERS).to_pylist()
    right = len(plan.queries) - len(entry.problems)
    counts = [[str(n), *(f"{w[c]:,}" for c in WORK_COUNTERS)] for n, w in enumerate(workers, 1)]
    entry.markdown = f"{right} of {len(plan.queries)} answers match.\n\n"
    entry.markdown += report.table(["worker", *(f"`{c}`" for c in WORK_COUNTERS)], counts)
    if not all(worker[counter] for worker in workers for counter in WORK_COUNTERS):
        entry.problems.append("not every worker scanned, joined and aggregated rows")
    results.save()


def pyarrow_reader(tools: Tools, plan: Plan, results: Results) -> None:
    with Processes() as processes:
        markdown = reader.compare(tools, processes, plan.rounds)
    results.begin("pyarrow", "pyarrow reading a named exchange").markdown = markdown
    results.save()


def micro(tools: Tools, plan: Plan, results: Results, part: str) -> None:
    titles = {
        "partition": "Hash partitioning",
        "stream": "One DoGet stream",
        "compression": "Compression of one stream",
        "local": "Local exchange",
        "shuffle": "A whole shuffle",
    }
    note(titles[part])
    said = subprocess.check_output([tools.benches, part, "--rounds", str(plan.rounds)], text=True)
    results.begin(part, titles[part]).markdown = said.strip()
    results.save()


OTHERS = {"answers": official_answers, "tiny": tiny, "links": links, "pyarrow": pyarrow_reader}
