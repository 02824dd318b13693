"""Sixteen clients at once, while connections are cut, workers killed and queries cancelled.

Under `retry = 'query'` a query may fail for a lost worker. Under `retry = 'task'` none may.

FLIGHTX_SOAK_QUERIES and FLIGHTX_SOAK_SEED set the length and the seed; `pytest -s` shows the
figures. The seed fixes the queries and the order of the faults, but not how the two interleave.
"""

import os
import random
import re
import threading
import time
from collections import Counter
from functools import partial

import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.flight as flight
import pytest
from spooled import wait_until_empty
from support import eventually
from watched import (
    KEYS,
    SMALL_BUFFERS,
    Query,
    in_background,
    wait_for_workers,
    wait_until_idle,
    write_table,
)

QUERIES = int(os.environ.get("FLIGHTX_SOAK_QUERIES", 64))
SEED = int(os.environ.get("FLIGHTX_SOAK_SEED", 1))
CLIENTS, ROWS, MIB = 16, 3000, 1 << 20
# Counted in queries, so that a slow machine meets the same faults as a fast one.
QUERIES_PER_FAULT = 4


def draw_query(rng):
    """SQL, and the values that its column `v` must have, in order if it is sorted."""
    top = rng.randrange(KEYS, ROWS)
    below = f"FROM t WHERE n < {top}"
    return rng.choice(
        [
            (
                f"SELECT sum(n) AS v {below} GROUP BY k ORDER BY k",
                [sum(range(k, top, KEYS)) for k in range(KEYS)],
            ),
            (
                f"SELECT a.n + b.n AS v FROM t a JOIN t b ON a.s = b.s WHERE a.n < {top}",
                [2 * n for n in range(top)],
            ),
            (f"SELECT n AS v, repeat(s, 100) {below}", list(range(top))),
            (f"SELECT n AS v {below} ORDER BY s DESC LIMIT 9", list(range(top - 1, top - 10, -1))),
            (f"SELECT count(*) AS v FROM t WHERE n > (SELECT max(n) {below})", [ROWS - top]),
        ]
    )


def run_query(coordinator, number):
    """The outcome in a word. Anything but the exact answer or an expected error is raised."""
    rng = random.Random(f"{SEED}/{number}")
    sql, expected = draw_query(rng)
    joins = f"SET flightx.join_distribution = '{rng.choice(['broadcast', 'partitioned'])}'"
    query = Query(coordinator, sql, joins, *SMALL_BUFFERS)
    cancel = rng.choice([None] * 8 + ["kill", "call"])
    with query.client:
        try:
            reader = query.open()
            time.sleep(rng.random() / 20 if cancel else 0)
            if cancel == "call":
                reader.cancel()
            elif cancel == "kill":
                coordinator.sql(f"KILL QUERY '{query.id}'")
            values = pa.Table.from_batches([chunk.data for chunk in reader], reader.schema)["v"]
        except flight.FlightError as error:
            if cancel and "cancelled" in str(error).lower():
                return "cancelled"
            assert re.search(r"worker-\d+ \(grpc://\S+\) was lost", str(error)), number
            return "failed, naming a lost worker"
        values = values if "ORDER BY" in sql else values.take(pc.sort_indices(values))
        assert values.to_pylist() == expected, f"query {number}: {sql}"
        return "exact" if query.report()["attempt"] == 1 else "exact, after a retry"


def levels(node):
    process = psutil.Process(node.process.pid)
    resident = process.memory_info().rss // MIB
    return {"MiB": resident, "threads": process.num_threads(), "descriptors": process.num_fds()}


def is_back(node, before, spare_threads):
    """The allocator keeps some freed memory, and there may be connections to the new workers."""
    slack = {"MiB": 64, "threads": spare_threads, "descriptors": 4}
    now = levels(node)
    return all(now[key] <= before[key] + slack[key] for key in slack)


def run_clients(coordinator, numbers, after_each=lambda: None):
    """Gives a future for each client's outcomes."""
    numbers = iter(numbers)

    def client():
        outcomes = Counter()
        for number in numbers:
            outcomes[run_query(coordinator, number)] += 1
            after_each()
        return outcomes

    return [in_background(client) for _ in range(CLIENTS)]


def start_worker(cluster, coordinator, retry):
    """A worker, and the proxy whose connections are cut."""
    if retry == "query":
        return cluster.worker_behind_proxy(coordinator)
    # Its pages go to the spool, which leaves the control stream to cut.
    control = cluster.proxy(coordinator.port)
    return cluster.worker(control), control


@pytest.mark.parametrize("retry", ["query", "task"])
def test_soak(cluster, tmp_path, tmp_path_factory, retry):
    spool = tmp_path_factory.mktemp("spool")
    options = ["--spool", spool, "--set", "retry=task"] if retry == "task" else []
    coordinator = cluster.serve("--data", write_table(tmp_path, ROWS), "--workers", 0, *options)
    # The first is never killed, so whatever a worker leaks adds up in it.
    workers = [start_worker(cluster, coordinator, retry) for _ in range(3)]
    wait_for_workers(coordinator, 3)
    lasting = {"coordinator": coordinator, "worker": workers[0][0]}
    # Memory and connections are counted warm, but threads now: idle ones linger for ten seconds.
    threads = {name: {"threads": levels(node)["threads"]} for name, node in lasting.items()}
    for client in run_clients(coordinator, range(-2 * CLIENTS, 0)):
        client.result()
    wait_until_idle(*lasting.values())
    before = {name: levels(node) | threads[name] for name, node in lasting.items()}

    rng, faults, started = random.Random(SEED), Counter(), time.monotonic()
    ended = threading.Semaphore(0)
    clients = run_clients(coordinator, range(QUERIES), ended.release)
    for _ in range(QUERIES // QUERIES_PER_FAULT - 1):
        for _ in range(QUERIES_PER_FAULT):
            while not ended.acquire(timeout=1):
                [client.result() for client in clients if client.done()]
        if rng.random() < 0.8:
            faults["connections cut"] += rng.choice(workers)[1].cut()
        else:
            victim = rng.choice([1, 2])
            for part in workers[victim]:
                part.stop()
            workers[victim] = start_worker(cluster, coordinator, retry)
            faults["workers killed and replaced"] += 1
    outcomes = sum((client.result() for client in clients), Counter())
    seconds = time.monotonic() - started

    wait_for_workers(coordinator, 3)
    wait_until_idle(coordinator, *(worker for worker, _ in workers))
    print(f"\nseed {SEED}, {QUERIES} queries in {seconds:.0f} s\n{dict(outcomes)}\n{dict(faults)}")
    for name, node in lasting.items():
        # Renewing the spool's lease keeps a few idle threads from ending.
        spare = 5 if retry == "task" and node is coordinator else 0
        try:
            eventually(partial(is_back, node, before[name], spare), f"the {name}'s level")
        finally:
            print(f"{name}: before {before[name]}, after {levels(node)}")
        assert node.status()["memory_bytes"] == 0
        assert "panicked" not in node.log
    assert outcomes.total() == QUERIES
    assert outcomes["exact"] + outcomes["exact, after a retry"] > QUERIES / 2
    assert faults["connections cut"] and faults["workers killed and replaced"]
    if retry == "task":
        assert set(outcomes) <= {"exact", "cancelled"}
        wait_until_empty(spool)
