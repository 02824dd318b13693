"""The package's one exception, and how pyarrow's become it.

pyarrow wraps the server's message in text of its own, and gives only some of gRPC's status codes a
class. So both are taken from that text.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.flight as flight

_WRAPPED = re.compile(r"(?:Flight|gRPC) ([^,]*?),? with message: (.*)", re.DOTALL)
_DEBUG_TEXT = re.compile(r"\. (?:gRPC client debug context|Client context): .*", re.DOTALL)
_BROKEN = ("Stream removed", "Socket closed", "recvmsg", "sendmsg", "ping timeout")
_CODES = {
    "invalid argument": "INVALID_ARGUMENT",
    "not found": "NOT_FOUND",
    "out-of-range": "OUT_OF_RANGE",
    "precondition failed": "FAILED_PRECONDITION",
    "resource exhausted": "RESOURCE_EXHAUSTED",
    "aborted": "ABORTED",
    "unavailable": "UNAVAILABLE",
    "unauthenticated": "UNAUTHENTICATED",
    "unauthorized": "PERMISSION_DENIED",
    "timeout": "DEADLINE_EXCEEDED",
    "cancelled": "CANCELLED",
    "unimplemented": "UNIMPLEMENTED",
    "internal": "INTERNAL",
}


class Error(Exception):
    """A call failed. The text is the server's message, and `code` names gRPC's status."""

    def __init__(self, message: str, code: str = "UNKNOWN") -> None:
        super().__init__(message)
        self.code = code


Error.__module__ = "flightx"


def closed(what: str) -> Error:
    return Error(f"{what} is closed", "FAILED_PRECONDITION")


def may_be_a_cut(error: Error) -> bool:
    """Whether gRPC reports a broken connection with this code."""
    return error.code in ("UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN")


def is_unreachable(error: Error) -> bool:
    return error.code == "UNAVAILABLE" and str(error).startswith("cannot reach ")


@contextmanager
def translated(url: str) -> Iterator[None]:
    """Raises an `Error` for a failure of Flight's calls on the server at `url`."""
    try:
        yield
    except (flight.FlightError, pa.ArrowException, OSError) as error:
        text = _DEBUG_TEXT.sub("", str(error))
        wrapped = _WRAPPED.search(text)
        kind, message = wrapped.groups() if wrapped else ("", text)
        code = next((code for words, code in _CODES.items() if words in kind), "UNKNOWN")
        if code == "UNAVAILABLE" and message.startswith(("failed to connect", "errors resolving")):
            message = f"cannot reach {url}: {message.split('last error: ')[-1]}"
        elif code == "UNAVAILABLE" and message.startswith(_BROKEN):
            message = f"the connection to {url} broke: {message}"
        raise Error(message, code) from None


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Says what to install if an import fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error}. Install it with: pip install 'flightx[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from error
