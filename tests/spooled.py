"""For the tests of task retry: a cluster with a spool, and a table that makes many tasks."""

import os
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from flights import KEYS, assert_every_row_once, drain, pairs
from support import eventually
from watched import SMALL_BUFFERS, Query, wait_until_idle

ROWS, FILES = 24_000, 48
# A task for each file.
SMALL_TASKS = "SET flightx.min_split_size = '1'"
# About 24 MB, far more than the buffers, the sockets and a few tasks ahead of a reader hold.
COLUMNS = "id, k, repeat(s, 128) AS pad"
SCAN = f"SELECT {COLUMNS} FROM t"
GROUPS = "SELECT k, sum(id) AS total FROM t GROUP BY k ORDER BY k"
GROUPS_ANSWER = [{"k": k, "total": sum(range(k, ROWS, KEYS))} for k in range(KEYS)]


def write_table(folder):
    """Table `t` in `folder`: the numbers `id`, their keys `k`, and their eight digits `s`."""
    (folder / "t").mkdir()
    for file in range(FILES):
        ids = range(file, ROWS, FILES)
        columns = {"id": ids, "k": [n % KEYS for n in ids], "s": [f"{n:08}" for n in ids]}
        pq.write_table(pa.table(columns), folder / "t" / f"{file}.parquet")
    return folder


def files_in(folder):
    """Hidden ones too. Unlike `rglob`, `os.walk` lets a folder vanish under it."""
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def outputs_in(spool):
    """What tasks have written: every file but the leases."""
    return [path for path in files_in(spool) if path.name != "lease"]


def wait_until_empty(spool):
    eventually(lambda: not outputs_in(spool), "the spool to be empty")


class Trap(threading.Event):
    """As a proxy's `flowing`, it lets nothing pass from the moment that `is_sprung()` holds.

    On a control stream, this keeps the coordinator from hearing of what sprang it.
    """

    def __init__(self, is_sprung):
        super().__init__()
        self._is_sprung = is_sprung

    def wait(self):
        if self._is_sprung():
            super().wait()


class Site:
    """A coordinator whose sessions start with `retry`, and workers in processes of their own."""

    def __init__(self, cluster, data, spool, *args, retry="task", workers=2, env=None):
        self.cluster, self.spool, self._env = cluster, spool, env
        own = ["--workers", 0, "--data", data, "--set", "min_split_size=1"]
        own += ["--spool", spool] if spool else []
        own += ["--set", f"retry={retry}"] if retry else []
        self.coordinator = cluster.serve(*own, *args, env=env)
        self.workers = []
        for _ in range(workers):
            self.add_worker()

    def add_worker(self, *args, through=None):
        """`through` is a proxy for its control stream."""
        worker = self.cluster.worker(through or self.coordinator, *args, env=self._env)
        self.workers.append(worker)
        return worker

    def kill(self, worker):
        self.workers.remove(worker)
        worker.stop()

    def query(self, sql, *settings):
        return Query(self.coordinator, sql, SMALL_TASKS, *settings)

    def half_read(self, sql=SCAN, *settings):
        return HalfRead(self.query(sql, *SMALL_BUFFERS, *settings))

    def wait_until_clean(self):
        wait_until_idle(self.coordinator, *self.workers)
        wait_until_empty(self.spool)


class HalfRead:
    """A query whose reader has had its first batch, and pauses."""

    def __init__(self, query):
        self.query = query
        self.reader = query.open()
        self.rows = pairs(self.reader.read_chunk().data)

    def read_up_to(self, count):
        while len(self.rows) < count:
            self.rows += pairs(self.reader.read_chunk().data)

    def finish(self):
        """Reads the rest, and checks that every row came once, from one run of the query."""
        self.rows += drain(self.reader)
        assert_every_row_once([self.rows], ROWS)
        assert self.query.report()["attempt"] == 1
