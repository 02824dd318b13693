"""A line that shows how long work is going, on a terminal's standard error or in a notebook.

It appears only for work that takes a while, and leaves no trace. A thread of its own draws it, so
the work need not know of it.
"""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import parent_process
from typing import Any

_FIRST_FRAME_SECONDS = 0.5
_FRAME_SECONDS = 0.25
_BAR_COLUMNS = 24


def of_query(report: dict[str, Any]) -> str:
    """`report` is the answer to the action `query`."""
    if report.get("state") == "queued":
        return "Queued"
    stages = [fragment.get("stats") or {} for fragment in report.get("fragments", [])]
    rows = max((stage.get("output_rows", 0) for stage in stages), default=0)
    return of_rows("Running", rows, report.get("progress"))


def of_rows(verb: str, rows: int, share: float | None = None) -> str:
    parts = [verb]
    if share is not None:
        share = min(max(share, 0), 1)
        full = round(share * _BAR_COLUMNS)
        parts.append(f"{'█' * full}{'░' * (_BAR_COLUMNS - full)} {share:4.0%}")
    if rows:
        parts.append(f"{rows:,} rows")
    return "  ".join(parts)


class _Terminal:
    def draw(self, line: str) -> None:
        # A line that wrapped could not be erased again.
        columns = shutil.get_terminal_size().columns
        with suppress(OSError, ValueError):
            sys.stderr.write(f"\r{line[: columns - 1]}\x1b[K")
            sys.stderr.flush()


class _Notebook:
    _output: Any = None

    def draw(self, line: str) -> None:
        content = {"text/plain": line} if line else {}
        if self._output:
            self._output.update(content, raw=True)
        else:
            display = sys.modules["IPython.display"].display
            self._output = display(content, raw=True, display_id=True)


def _screen() -> _Terminal | _Notebook | None:
    """Threads and child processes would draw over each other."""
    if threading.current_thread() is not threading.main_thread() or parent_process():
        return None
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _Notebook()
    with suppress(AttributeError, ValueError):
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return _Terminal()
    return None


@contextmanager
def shown(describe: Callable[[], str]) -> Iterator[None]:
    """Keeps showing what `describe` says, which may block."""
    screen = _screen()
    if screen is None:
        yield
        return
    began = time.monotonic()
    ended = threading.Event()
    drawing = threading.Lock()
    is_drawn = False

    def follow() -> None:
        nonlocal is_drawn
        ended.wait(_FIRST_FRAME_SECONDS)
        while not ended.is_set():
            line = describe()
            with drawing:
                if not ended.is_set():
                    screen.draw(f"{line}  {time.monotonic() - began:.1f} s")
                    is_drawn = True
            ended.wait(_FRAME_SECONDS)

    threading.Thread(target=follow, name="flightx-progress", daemon=True).start()
    try:
        yield
    finally:
        with drawing:
            ended.set()
            if is_drawn:
                screen.draw("")
