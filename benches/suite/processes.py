"""Child processes, and what the kernel counts for them."""

import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self

START_SECONDS = 120


class Processes:
    """Starts processes, and kills them at the end of a `with`."""

    def __init__(self) -> None:
        self._started: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._started:
            process.kill()
        for process in self._started:
            process.wait()

    def start(self, *command: str | Path, stderr: int | None = None) -> subprocess.Popen[bytes]:
        # The caller's tokens and limits are not the default settings.
        env = {name: value for name, value in os.environ.items() if not name.startswith("FLIGHTX_")}
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, env=env)
        self._started.append(process)
        return process

    def server(self, *command: str | Path) -> tuple[int, str]:
        """The pid and the address of a server that prints its address first."""
        process = self.start(*command)
        assert process.stdout
        if address := process.stdout.readline().decode().strip():
            return process.pid, address
        raise RuntimeError(f"{command[0]} did not start")

    def node(self, *command: str | Path) -> tuple[int, str]:
        """The pid and the URL of a flightx node, once it is ready."""
        with tempfile.NamedTemporaryFile() as log:
            process = self.start(*command, stderr=log.fileno())
            deadline = time.monotonic() + START_SECONDS
            while not (ready := re.search(r"listening on (\S+)\n", Path(log.name).read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"flightx did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.02)
        return process.pid, ready[1]


def cpu_seconds(pids: list[int]) -> float:
    stats = (Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split() for pid in pids)
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def loopback_bytes() -> int:
    """All that has crossed the loopback interface, whoever sent it, TCP's headers included."""
    counted = re.search(r"^\s*lo:\s*(\d+)", Path("/proc/net/dev").read_text(), re.MULTILINE)
    assert counted
    return int(counted[1])
