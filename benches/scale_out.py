#!/usr/bin/env python3
"""Measures how reading scales with workers that each have a slow link, and with many partitions.

Every node has a network namespace of its own, on a bridge in that of this script, where the readers
are. All of it goes when the script ends. It needs `unshare`, `nsenter`, `ip` and `tc`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow.flight as flight
from suite import report
from suite.cluster import Cluster, Node, seconds_until
from suite.processes import Processes
from suite.tools import Tools

ROOT = Path(__file__).resolve().parent.parent
QUERY = "SELECT l_orderkey, l_partkey, l_quantity, l_extendedprice FROM lineitem"
ROWS = 6_001_215
LINK = "tbf rate 200mbit burst 64kb latency 50ms"
INSIDE = "SCALE_OUT_HAS_ITS_NAMESPACE"


def run(command: str) -> str:
    return subprocess.check_output(command.split(), text=True)


class Host:
    """A network namespace whose link to the bridge is limited in both directions."""

    def __init__(self, processes: Processes, number: int) -> None:
        self.address, self._link = f"10.77.0.{number}", f"link{number}"
        holder = processes.start("unshare", "--net", "sh", "-c", "echo; exec sleep infinity")
        assert holder.stdout and holder.stdout.readline()
        self.enter = f"nsenter --net --preserve-credentials --target {holder.pid}"
        run(f"ip link add name {self._link} type veth peer name eth0 netns {holder.pid}")
        run(f"ip link set dev {self._link} master hub up")
        run(f"tc qdisc add dev {self._link} root {LINK}")
        run(f"{self.enter} ip address add {self.address}/24 dev eth0")
        run(f"{self.enter} ip link set dev eth0 up")
        run(f"{self.enter} ip link set dev lo up")
        run(f"{self.enter} tc qdisc add dev eth0 root {LINK}")

    def node(self, processes: Processes, binary: Path, *args: str) -> Node:
        listen = ["--listen", f"{self.address}:0", "--insecure"]
        return Node(processes, *self.enter.split(), binary, *args, *listen)

    def bytes(self) -> int:
        """In both directions, with TCP's headers."""
        [link] = json.loads(run(f"ip -json -statistics link show dev {self._link}"))
        return sum(int(link["stats64"][way]["bytes"]) for way in ["rx", "tx"])


def read(url: str, endpoints: list[Any], threads: int) -> tuple[int, int]:
    """The rows and bytes of all endpoints. Each is read at its first location, or else at `url`."""

    def home(endpoint: Any) -> str:
        return str(endpoint.locations[0].uri.decode()) if endpoint.locations else url

    def count(endpoint: Any) -> tuple[int, int]:
        table = clients[home(endpoint)].do_get(endpoint.ticket).read_all()
        return table.num_rows, table.get_total_buffer_size()

    clients = {place: flight.connect(place) for place in set(map(home, endpoints))}
    with ThreadPoolExecutor(threads) as pool:
        counts = list(pool.map(count, endpoints))
    return sum(rows for rows, _ in counts), sum(size for _, size in counts)


def slow_links(tools: Tools, rounds: int) -> str:
    fan_out = f"CREATE EXCHANGE x PARTITION BY HASH (l_orderkey) INTO 16 AS {QUERY}"
    ways = {
        "HASH into 16, from the coordinator": ("serve_from = 'coordinator'", fan_out),
        "HASH into 16, from the workers": ("serve_from = 'workers'", fan_out),
        "a plain result, from the workers": ("result_endpoints = 'workers'", QUERY),
    }
    rows: dict[str, list[list[str]]] = {way: [] for way in ways}
    alone: dict[str, float] = {}
    with Processes() as processes:
        hub = Host(processes, 2)
        options = ["--workers", "0", "--data", str(tools.data(1)), "--set", "compression=none"]
        node = hub.node(processes, tools.flightx, "serve", *options)
        for workers in range(1, 9):
            Host(processes, 2 + workers).node(
                processes, tools.flightx, "worker", "--join", node.url
            )
            for way, (setting, sql) in ways.items() if workers in [1, 2, 4, 8] else []:
                node.plan(f"SET flightx.{setting}")
                speeds, shares = [], []
                for _ in range(rounds):
                    before, began = hub.bytes(), time.perf_counter()
                    found, size = read(node.url, node.plan(sql).endpoints, 16)
                    speeds.append(size / 1e6 / (time.perf_counter() - began))
                    shares.append((hub.bytes() - before) / size)
                    assert found == ROWS, f"{way} gave {found} rows"
                    node.plan("DROP EXCHANGE IF EXISTS x")
                node.plan(f"RESET flightx.{setting.split()[0]}")
                speed = median(speeds)
                gain = speed / alone.setdefault(way, speed)
                cells = [report.spread(speed, speeds), f"{gain:.2f}", f"{median(shares):.2%}"]
                rows[way].append([way, str(workers), *cells])
    head = ["rows", "workers", "MB/s", "of one worker", "on the coordinator's link"]
    return report.table(head, [row for each in rows.values() for row in each])


def many_partitions(tools: Tools, rounds: int) -> str:
    def seconds(query: str, options: str, partitions: int) -> float:
        began = time.perf_counter()
        clause = f"PARTITION BY HASH (l_orderkey) INTO {partitions} WITH ({options})"
        endpoints = node.plan(f"CREATE EXCHANGE x {clause} AS {query}").endpoints
        assert read(node.url, endpoints, 8)[0] == ROWS
        elapsed = time.perf_counter() - began
        node.plan("DROP EXCHANGE x")
        seconds_until(node.is_idle)
        return elapsed

    rows = []
    with Processes() as processes:
        node = Cluster(processes, tools.flightx, tools.data(1)).coordinator
        for columns, query in [("4", QUERY), ("16", "SELECT * FROM lineitem")]:
            for home in ["coordinator", "workers"]:
                for retain in ["true", "false"]:
                    options = f"serve_from = '{home}', retain = {retain}"
                    runs = [[seconds(query, options, n) for n in [64, 4096]] for _ in range(rounds)]
                    few, many = (median(times) for times in zip(*runs, strict=True))
                    figures = [f"{figure:.2f}" for figure in [few, many, many / few]]
                    rows.append([columns, home, retain, *figures])
    head = ["columns", "`serve_from`", "`retain`", "64, s", "4,096, s", "ratio"]
    return report.table(head, rows)


def main() -> None:
    parts = {"links": slow_links, "partitions": many_partitions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--data", type=Path, default=ROOT / "target/bench/data")
    parser.add_argument("--flightx-bin", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tools = Tools(ROOT, options.data, options.flightx_bin, None, None)
    if INSIDE not in os.environ:
        # It is built out here, where there is a network.
        again = [sys.executable, *sys.argv, "--flightx-bin", str(tools.flightx)]
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
        os.execvpe("unshare", [*unshare, *again], os.environ | {INSIDE: "1"})
    run("ip link set dev lo up")
    run("ip link add name hub type bridge")
    run("ip address add 10.77.0.1/24 dev hub")
    run("ip link set dev hub up")
    for part in options.parts:
        print(parts[part](tools, options.rounds), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
