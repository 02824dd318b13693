"""A `flightx serve` or `flightx worker` that cannot outlive the Python that started it.

The node stops when its standard input ends, and only this process holds the other end of that pipe.
It is in a session of its own, so that Ctrl-C in the terminal does not reach it.
"""

import atexit
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress

from ._errors import Error

_STOP_SECONDS = 10
# Python's names for the flags that repeat.
_PLURALS = {"tables": "table", "settings": "set"}


def find_binary() -> str:
    """The one that FLIGHTX_BIN names, or the wheel's own, or one on the PATH."""
    if named := os.environ.get("FLIGHTX_BIN"):
        if not shutil.which(named):
            raise FileNotFoundError(f"FLIGHTX_BIN is {named!r}, which is not a program")
        return named
    installed = []
    with suppress(importlib.metadata.PackageNotFoundError):
        files = importlib.metadata.files("flightx") or []
        installed = [str(it.locate()) for it in files if it.name in ("flightx", "flightx.exe")]
    # `pip install --target` puts it here, and records another place.
    beside = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bin", "flightx")
    for candidate in [*installed, beside, "flightx"]:
        if found := shutil.which(candidate):
            return os.path.abspath(found)
    raise FileNotFoundError("the flightx command is not installed: set FLIGHTX_BIN to its path")


def flags(options: Mapping[str, object]) -> list[str]:
    """`a_b=1` is `--a-b=1`, and True a bare flag. A list or a dict repeats the flag."""
    words = []
    for name, value in options.items():
        flag = "--" + _PLURALS.get(name, name).replace("_", "-")
        if value is True:
            words.append(flag)
        elif isinstance(value, Mapping):
            words += [f"{flag}={key}={_word(item)}" for key, item in value.items()]
        elif isinstance(value, list | tuple):
            words += [f"{flag}={_word(item)}" for item in value]
        elif value is not None and value is not False:
            words.append(f"{flag}={_word(value)}")
    return words


def _word(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return os.path.expanduser(value if isinstance(value, os.PathLike) else str(value))


class Node:
    """Is ready once made. `variables` add to the environment, or with "" take from it."""

    def __init__(self, command: str, arguments: list[str], variables: Mapping[str, str]) -> None:
        environment = {**os.environ, **variables}
        binary = find_binary()
        # Nobody would drain a pipe. The file has no name, so it cannot be left behind.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [binary, command, "--stop-with-stdin", *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            env={name: it for name, it in environment.items() if it or name not in variables},
            start_new_session=True,
        )
        _running.add(self)
        try:
            self.url = self._wait_until_ready()
        except BaseException:
            self.process.terminate()
            self.stop()
            raise
        self.ui_url = self._logged(r"^web UI on (\S+)\n")

    def _read_log(self) -> str:
        file = self._log.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def _logged(self, pattern: str) -> str | None:
        found = re.search(pattern, self._read_log(), re.MULTILINE)
        return found[1] if found else None

    def _wait_until_ready(self) -> str:
        while not (url := self._logged(r"^listening on (\S+)\n")):
            if (code := self.process.poll()) is not None:
                said = self._read_log().strip().split("\n\nUsage:")[0].removeprefix("error: ")
                reason = said or f"it ended with the code {code}"
                raise Error(f"flightx did not start: {reason}", "FAILED_PRECONDITION")
            time.sleep(0.01)
        return url

    def let_go(self) -> None:
        if self.process.stdin:
            self.process.stdin.close()
        self._log.close()

    def stop(self) -> None:
        if self not in _running:
            return
        _running.discard(self)
        self.let_go()
        try:
            self.process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


_running: set[Node] = set()


@atexit.register
def _stop_all() -> None:
    for node in list(_running):
        node.stop()


def _let_go_after_fork() -> None:
    """A child that kept the pipe open would keep the node running."""
    while _running:
        _running.pop().let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_after_fork)
