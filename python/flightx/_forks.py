"""Flight for a process that was forked, such as a worker of PyTorch's DataLoader.

gRPC's threads do not survive a fork, so a child whose parent has used Flight would hang on its
first call. Such a child never enters gRPC. It starts a deputy, a fresh Python that makes its calls.

    child: `ForkedClient`  -- a socket for each call, with pickles -->  deputy: `_flight.Client`

The sockets are passed over one control socket, and the deputy exits when that closes.
"""

import ctypes
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, cast

import pyarrow as pa

from ._errors import Error
from ._flight import Address, Client, Descriptor, Download, Info, live

_FORKED_WITHOUT_EXEC = 0x40


def _may_have_inherited_flight() -> bool:
    """Whether this is a fork, in which Flight was loaded before this package was."""
    in_order_of_import = list(sys.modules)
    if "pyarrow._flight" not in in_order_of_import[: in_order_of_import.index(__package__)]:
        return False
    # Linux keeps this among a process's flags.
    try:
        fields = Path("/proc/self/stat").read_bytes().rsplit(b")", 1)[1].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


class _Deputy:
    """This process's deputy, which starts with the first call."""

    def __init__(self, is_needed: bool) -> None:
        self.is_needed = is_needed
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def new_line(self) -> "_Line":
        ours, theirs = socket.socketpair()
        with self._lock, theirs:
            if not self._control or not self._process or self._process.poll() is not None:
                self._control, self._process = _start_deputy()
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return _Line(ours)

    def disown(self) -> None:
        if self._control:
            self._control.close()


def _start_deputy() -> tuple[socket.socket, "subprocess.Popen[bytes]"]:
    ours, theirs = socket.socketpair()
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as it; it.serve()"
    command = [sys.executable, "-c", code, *map(str, sys.path)]
    with theirs:
        return ours, subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)


def _after_fork() -> None:
    global _deputy
    _deputy.disown()
    _deputy = _Deputy(is_needed=True)
    # Freeing one of these would call gRPC.
    for inherited in list(live):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


_deputy = _Deputy(is_needed=_may_have_inherited_flight())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Line:
    """One end of the socket of one call."""

    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)
        self._socket = end
        self._incoming = end.makefile("rb")

    def send(self, value: object) -> None:
        if isinstance(value, pa.RecordBatch):
            # The pickle of a slice would hold all of the batch that it was cut from.
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, value.schema) as writer:
                writer.write_batch(value)
            value = sink.getvalue()
        self._socket.sendall(pickle.dumps(value, protocol=pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        try:
            value = pickle.load(self._incoming)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise Error(
                "the process that makes this fork's calls has gone", "UNAVAILABLE"
            ) from None
        if isinstance(value, Exception):
            raise value
        if isinstance(value, pa.Buffer):
            return pa.ipc.open_stream(value).read_next_batch()
        return value

    def wait_for_hang_up(self) -> None:
        with suppress(OSError):
            self._socket.recv(1)

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._incoming.close()
        self._socket.close()

    __del__ = close


class ForkedClient:
    """Has the calls of a `Client`. Each gets a connection of its own, and the cookie joins them."""

    def __init__(self, address: Address, cookie: str) -> None:
        self.address = address
        self.cookie = cookie

    def _begin(self, method: str, *arguments: object) -> _Line:
        line = _deputy.new_line()
        line.send((self.address, self.cookie, method, arguments))
        return line

    def _finish(self, line: _Line) -> Any:
        self.cookie = line.receive()
        return line.receive()

    def info(self, descriptor: Descriptor) -> Info:
        with closing(self._begin("info", descriptor)) as line:
            return cast(Info, self._finish(line))

    def act(self, kind: str, body: bytes = b"", seconds: float | None = None) -> bytes:
        with closing(self._begin("act", kind, body, seconds)) as line:
            return cast(bytes, self._finish(line))

    def download(self, ticket: bytes) -> "ForkedDownload":
        return ForkedDownload(self._begin("download", ticket))

    def upload(
        self, descriptor: Descriptor, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
    ) -> bytes:
        with closing(self._begin("upload", descriptor, schema)) as line:
            # The deputy hangs up once the upload is refused. Its answer says why.
            with suppress(BrokenPipeError, ConnectionResetError):
                for batch in batches:
                    line.send(batch)
                line.send(None)
            return cast(bytes, self._finish(line))


class ForkedDownload:
    def __init__(self, line: _Line) -> None:
        self._line = line

    def read(self) -> pa.RecordBatch | None:
        return self._line.receive()

    def cancel(self) -> None:
        self._line.hang_up()


AnyClient = Client | ForkedClient
AnyDownload = Download | ForkedDownload


def new_client(address: Address, cookie: str = "") -> AnyClient:
    """A client that is safe in this process."""
    return ForkedClient(address, cookie) if _deputy.is_needed else Client(address, cookie)


def serve() -> None:
    """The deputy's whole life. Its standard input is the control socket."""
    control = socket.socket(fileno=0)
    control.settimeout(None)
    with suppress(OSError):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            line = _Line(socket.socket(fileno=descriptors[0]))
            threading.Thread(target=_serve_call, args=[line], daemon=True).start()
    os._exit(0)


def _serve_call(line: _Line) -> None:
    with closing(line), suppress(OSError, Error):
        address, cookie, method, arguments = line.receive()
        try:
            client = Client(address, cookie)
            if method == "download":
                _pass_on(client.download(*arguments), line)
            else:
                _answer(client, method, arguments, line)
        except Exception as error:
            line.send(error)
        finally:
            line.hang_up()


def _answer(client: Client, method: str, arguments: tuple[object, ...], line: _Line) -> None:
    if method == "upload":
        arguments = (*arguments, _incoming_batches(line))
    try:
        answer = getattr(client, method)(*arguments)
    finally:
        line.send(client.cookie)
    line.send(answer)


def _incoming_batches(line: _Line) -> Iterator[pa.RecordBatch]:
    while (batch := line.receive()) is not None:
        yield batch


def _pass_on(download: Download, line: _Line) -> None:
    def cancel_at_hang_up() -> None:
        line.wait_for_hang_up()
        download.cancel()

    threading.Thread(target=cancel_at_hang_up, daemon=True).start()
    while (batch := download.read()) is not None:
        line.send(batch)
    line.send(None)
