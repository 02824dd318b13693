"""A coordinator and its workers as processes, for the benchmarks of faults and memory."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow.flight as flight

from .processes import Processes

GIVE_UP_SECONDS = 120


def seconds_until(is_done: Callable[[], object], pause: float = 0.01) -> float:
    began = time.monotonic()
    while not is_done():
        if time.monotonic() - began > GIVE_UP_SECONDS:
            raise TimeoutError(f"nothing changed in {GIVE_UP_SECONDS} s")
        time.sleep(pause)
    return time.monotonic() - began


class Node:
    def __init__(self, processes: Processes, *command: str | Path) -> None:
        self.pid, self.url = processes.node(*command)
        self.client = self.connect()

    def connect(self) -> Any:
        return flight.connect(self.url, generic_options=[("grpc.use_local_subchannel_pool", 1)])

    def plan(self, sql: str) -> Any:
        return self.client.get_flight_info(flight.FlightDescriptor.for_command(sql))

    def rows(self, sql: str) -> list[dict[str, Any]]:
        table = self.client.do_get(self.plan(sql).endpoints[0].ticket).read_all()
        return list(table.to_pylist())

    def status(self) -> dict[str, int]:
        [answer] = self.client.do_action("status")
        return dict(json.loads(answer.body.to_pybytes()))

    def is_idle(self) -> bool:
        status = self.status()
        return not any(status[key] for key in ["tasks", "buffered_bytes", "spilled_bytes"])


class Cluster:
    """A coordinator and two workers, each with its default settings."""

    def __init__(self, processes: Processes, binary: Path, data: Path) -> None:
        self._processes, self._binary, self._data = processes, binary, data
        self.coordinator = self.serve("127.0.0.1:0")
        join = ["worker", "--join", self.coordinator.url]
        self.workers = [Node(processes, binary, *join) for _ in range(2)]
        self.nodes = [self.coordinator, *self.workers]

    def serve(self, address: str) -> Node:
        options = ["--listen", address, "--workers", "0", "--data", str(self._data)]
        return Node(self._processes, self._binary, "serve", *options)
