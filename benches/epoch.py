#!/usr/bin/env python3
"""Times one shuffled epoch over Parquet, with flightx and with Ray Data. Needs Linux.

Each side reads every column of the files, shuffles all rows, and splits them among the same
number of consumer processes, which take them as Arrow batches. Ray Data uses `random_shuffle` and
`streaming_split`. Both clusters and their consumers are started and warmed up beforehand, and the
files are in the page cache. Memory is the peak of the summed PSS of all of a side's processes,
which counts Ray's object store once. Sampling that is slow, so it has a round of its own, which is
not timed. The exit code is 1 unless each side gives every row, mixed.

It needs the environment of `.ci/connectors`, with `PYTHONPATH=python`.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from threading import Event, Thread
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from suite import report
from suite.tools import note

import flightx

SAMPLE_SECONDS = 0.25
WARM_UP_ROWS = 10_000
MIB = 1 << 20


@dataclass(frozen=True)
class Setup:
    folder: Path
    warm_up_folder: Path
    # An integer column by which the files are sorted.
    key: str
    consumers: int
    batch_size: int
    rounds: int


@dataclass
class Seen:
    """What one consumer got."""

    rows: int = 0
    checksum: int = 0
    # Rows whose key is less than the one before: about half, if they are mixed.
    descents: int = 0


@dataclass
class Measured:
    seconds: float
    cpu_seconds: float
    memory_bytes: int
    disk_bytes: int
    both_bytes: int
    seen: list[Seen]


Epoch = Callable[[Path, int], list[Seen]]


def consume(batches: Iterable[pa.RecordBatch | pa.Table], key: str) -> Seen:
    seen = Seen()
    for batch in batches:
        keys = batch[key].to_numpy().astype(np.uint64)
        seen.rows += len(keys)
        seen.checksum += int((keys * keys).sum())
        seen.descents += int((keys[1:] < keys[:-1]).sum())
    return seen


def in_batches(shard: flightx.Shard, size: int) -> Iterator[pa.Table]:
    rest = shard.schema.empty_table()
    for batch in shard:
        rest = pa.concat_tables([rest, pa.table(batch)])
        while rest.num_rows >= size:
            yield rest.slice(0, size)
            rest = rest.slice(size)
    yield rest


def consume_shard(shard: flightx.Shard, setup: Setup) -> Seen:
    return consume(in_batches(shard, setup.batch_size), setup.key)


@contextmanager
def with_flightx(setup: Setup, spill: Path) -> Iterator[Epoch]:
    with ExitStack() as stack:
        readable = [setup.folder, setup.warm_up_folder]
        fx = stack.enter_context(
            flightx.start(allow_read=readable, spill_dir=spill, progress=False)
        )
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(setup.consumers)]

        def epoch(folder: Path, seed: int) -> list[Seen]:
            path = str(folder).replace("'", "''")
            query = f"SELECT * FROM read_parquet('{path}')"
            # Ray's splits can be read only once, too.
            shards = fx.exchange(query, into=len(pools), shuffle=True, seed=seed, retain=False)
            with shards:
                pairs = zip(pools, shards, strict=True)
                reads = [pool.submit(consume_shard, shard, setup) for pool, shard in pairs]
                return [read.result() for read in reads]

        yield epoch


class RayConsumer:
    def consume(self, split: Any, setup: Setup) -> Seen:
        batches = split.iter_batches(batch_size=setup.batch_size, batch_format="pyarrow")
        return consume(batches, setup.key)


@contextmanager
def with_ray(setup: Setup, spill: Path) -> Iterator[Epoch]:
    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks the clouds' metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = home
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # This keeps Ray on 127.0.0.1, on Linux too.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        import ray.cloudpickle
        import ray.data

        # Ray's processes cannot import this script.
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            object_spilling_directory=str(spill),
            _temp_dir=home,
        )
        ray.data.DataContext.get_current().enable_progress_bars = False
        consumer_class: Any = ray.remote(num_cpus=0)(RayConsumer)
        consumers = [consumer_class.remote() for _ in range(setup.consumers)]

        def epoch(folder: Path, seed: int) -> list[Seen]:
            rows = ray.data.read_parquet(str(folder)).random_shuffle(seed=seed)
            # `equal=True` would drop the last rows.
            pairs = zip(consumers, rows.streaming_split(len(consumers)), strict=True)
            return list(ray.get([it.consume.remote(split, setup) for it, split in pairs]))

        try:
            yield epoch
        finally:
            ray.shutdown()


SIDES: dict[str, Callable[[Setup, Path], AbstractContextManager[Epoch]]] = {
    "flightx": with_flightx,
    "ray": with_ray,
}


class Watcher:
    """Samples this process, all below it, and their spill folder."""

    def __init__(self, spill: Path) -> None:
        self._spill = spill
        self._cpu_seconds: dict[int, float] = {}
        self.memory_bytes = 0
        self.disk_bytes = 0
        self.both_bytes = 0

    def sample(self) -> float:
        """Returns the CPU seconds that they have used so far."""
        memory = 0
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with suppress(psutil.Error):
                self._cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                memory += process.memory_full_info().pss
        disk = 0
        for folder, _, names in os.walk(self._spill):
            for name in names:
                with suppress(OSError):
                    disk += os.stat(Path(folder, name)).st_blocks * 512
        self.memory_bytes = max(self.memory_bytes, memory)
        self.disk_bytes = max(self.disk_bytes, disk)
        self.both_bytes = max(self.both_bytes, memory + disk)
        return sum(self._cpu_seconds.values())

    def follow(self, until: Event) -> None:
        while not until.wait(SAMPLE_SECONDS):
            self.sample()


def measure(side: str, setup: Setup, seed: int, is_watched: bool) -> Measured:
    """One epoch on a cluster of its own."""
    with tempfile.TemporaryDirectory() as spill, SIDES[side](setup, Path(spill)) as epoch:
        epoch(setup.warm_up_folder, seed)
        watcher = Watcher(Path(spill))
        ended = Event()
        watching = Thread(target=watcher.follow, args=[ended], daemon=True)
        cpu_before = watcher.sample()
        if is_watched:
            watching.start()
        began = time.monotonic()
        seen = epoch(setup.folder, seed)
        seconds = time.monotonic() - began
        ended.set()
        if is_watched:
            watching.join()
        cpu_seconds = watcher.sample() - cpu_before
    peaks = watcher.memory_bytes, watcher.disk_bytes, watcher.both_bytes
    return Measured(seconds, cpu_seconds, *peaks, seen)


def problem_with(seen: list[Seen], expected: Seen) -> str | None:
    rows = sum(it.rows for it in seen)
    if rows != expected.rows:
        return f"gave {rows} rows of {expected.rows}"
    if (sum(it.checksum for it in seen) - expected.checksum) % (1 << 64):
        return "gave other rows than the files have"
    if sum(it.descents for it in seen) < 0.45 * rows:
        return "did not mix the rows"
    return None


def compare(setup: Setup, sides: list[str]) -> None:
    files = list(setup.folder.glob("*.parquet"))
    for file in files:
        file.read_bytes()
    expected = consume((pq.read_table(it, columns=[setup.key]) for it in files), setup.key)
    rounds: dict[str, list[Measured]] = {side: [] for side in sides}
    for seed in range(setup.rounds + 1):
        for side in sides:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                measured = process.submit(measure, side, setup, seed, seed == 0).result()
            note(f"{side}: {measured.seconds:.1f} s, rows {[it.rows for it in measured.seen]}")
            if problem := problem_with(measured.seen, expected):
                raise SystemExit(f"{side} {problem}")
            rounds[side].append(measured)

    def middle(side: str, figure: str) -> float:
        return float(median(getattr(measured, figure) for measured in rounds[side][1:]))

    rows = [
        [side]
        + [f"{middle(side, figure):.1f}" for figure in ["seconds", "cpu_seconds"]]
        + [
            f"{peak / MIB:,.0f}"
            for peak in [watched.memory_bytes, watched.disk_bytes, watched.both_bytes]
        ]
        for side, [watched, *_] in rounds.items()
    ]
    print(f"{expected.rows:,} rows to {setup.consumers} consumers, median of {setup.rounds}:\n")
    print(report.table(["", "s", "CPU s", "peak MiB", "spilled MiB", "both MiB"], rows))
    if len(rounds) == len(SIDES):
        ratio = middle("ray", "seconds") / middle("flightx", "seconds")
        print(f"\nflightx is {ratio:.1f} times as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the flightx command")
    parser.add_argument("folder", type=Path, help="of one table's Parquet files, such as lineitem")
    parser.add_argument("--key", help="a sorted integer column (default: the first column)")
    parser.add_argument("--consumers", type=int, default=2, help="(default: 2)")
    parser.add_argument("--batch-size", type=int, default=1024, help="(default: 1024)")
    parser.add_argument("--rounds", type=int, default=3, help="(default: 3)")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    args = parser.parse_args()
    os.environ["FLIGHTX_BIN"] = str(args.binary.resolve())
    files = sorted(args.folder.resolve().glob("*.parquet"))
    if not files:
        raise SystemExit(f"there are no Parquet files in {args.folder}")
    with tempfile.TemporaryDirectory() as folder:
        few_rows = next(pq.ParquetFile(files[0]).iter_batches(WARM_UP_ROWS))
        pq.write_table(pa.table(few_rows), Path(folder, "warm-up.parquet"))
        key = args.key or few_rows.schema.names[0]
        setup = Setup(
            args.folder.resolve(), Path(folder), key, args.consumers, args.batch_size, args.rounds
        )
        compare(setup, args.sides)


if __name__ == "__main__":
    main()
