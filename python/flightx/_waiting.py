"""Makes Flight's blocking calls on other threads, so that Ctrl-C reaches the one that waits.

Python runs a signal's handler only between its own instructions, and pyarrow may stay inside gRPC
for as long as a query takes.
"""

import atexit
import os
import queue
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import pyarrow as pa

from ._errors import Error
from ._forks import AnyClient, AnyDownload

T = TypeVar("T")

_BATCHES_AHEAD = 2
_EXIT_SECONDS = 2

# Those that have a thread.
_calls: "set[Future[Any]]" = set()
_streams: "set[Stream]" = set()


def in_background(work: Callable[[], T]) -> "Future[T]":
    """An executor's threads would keep Python from exiting while a call is blocked."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
        finally:
            _calls.discard(future)

    _calls.add(future)
    threading.Thread(target=run, name="flightx", daemon=True).start()
    return future


class Stream:
    """One DoGet, whose thread reads a little ahead. Any thread may cancel it."""

    def __init__(self, client: AnyClient, ticket: bytes, owner: object = None) -> None:
        self.owner = owner
        self._pid = os.getpid()
        self._arrived: queue.SimpleQueue[pa.RecordBatch | Exception | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_BATCHES_AHEAD)
        self._download: AnyDownload | None = None
        self._reason: Error | None = None
        _streams.add(self)
        in_background(lambda: self._fetch(client, ticket))

    def _fetch(self, client: AnyClient, ticket: bytes) -> None:
        try:
            self._download = download = client.download(ticket)
            while not self._reason and (batch := download.read()) is not None:
                self._arrived.put(batch)
                self._room.acquire()
            if self._reason:
                download.cancel()
            self._arrived.put(None)
        except Exception as error:
            self._arrived.put(error)
        finally:
            self._download = None
            _streams.discard(self)

    def batches(self) -> Generator[pa.RecordBatch, None, None]:
        """Leaving early, as by Ctrl-C, cancels the call."""
        try:
            while True:
                if self._pid != os.getpid():
                    raise Error(
                        "a read cannot go on in a forked process; begin it there", "ABORTED"
                    )
                arrived = self._arrived.get()
                if self._reason:
                    raise self._reason
                if isinstance(arrived, Exception):
                    raise arrived
                if arrived is None:
                    return
                self._room.release()
                yield arrived
        finally:
            self.cancel(Error("the read was cancelled", "ABORTED"))

    def cancel(self, reason: Error) -> None:
        """Its reader gets `reason`."""
        if self._pid != os.getpid() or self._reason:
            return
        self._reason = reason
        self._arrived.put(None)
        self._room.release()
        if download := self._download:
            download.cancel()


def cancel_streams(owner: object, reason: Error) -> None:
    for stream in list(_streams):
        if stream.owner is owner:
            stream.cancel(reason)


@atexit.register
def _leave_grpc() -> None:
    """A thread that returns from gRPC while Python shuts down can abort the process."""
    for stream in list(_streams):
        stream.cancel(Error("Python is exiting", "ABORTED"))
    wait(list(_calls), _EXIT_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_calls.clear)
