"""The partitions of a named exchange, as values that any process can read.

A shard holds an address and a ticket, and connects only when it is read. It counts its rows, so
after a broken connection it asks for the rest with `?from=`.
"""

import os
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, overload

import pyarrow as pa

from . import _display, _routes
from ._errors import Error, is_unreachable, may_be_a_cut
from ._flight import Endpoint, Info
from ._forks import new_client
from ._rows import Batches, Rows
from ._session import Session, Statement
from ._text import quoted_name
from ._waiting import Stream

# How long a read goes on trying to reach the coordinator: before its first row, and after that.
_CONNECT_SECONDS = 5
_RECONNECT_SECONDS = 30
# Attempts in a row that reach it, and bring no row.
_MAX_FRUITLESS_ATTEMPTS = 8
_BEYOND_ANY_END = 1 << 62


class Exchange:
    """What the shards of one exchange have in common."""

    def __init__(self, name: str, session: Session, statement: Statement | None) -> None:
        self.name = name
        self.address = session.address
        # Dask takes equal pickles for equal rows, but a name can be used again.
        self._identity = uuid.uuid4()
        # These three stay in the process that made the exchange.
        self._session: Session | None = session
        self._statement = statement
        self.ended: Error | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_session": None, "_statement": None, "ended": None}

    def progress(self) -> AbstractContextManager[object]:
        if self._session is None or self._session.is_closed:
            return nullcontext()
        return self._session.progress(self._statement)

    def drop(self, how: str = "was dropped") -> None:
        if not self.ended:
            sql = f"DROP EXCHANGE IF EXISTS {quoted_name(self.name)}"
            new_client(self.address).info(sql.encode())
            self.note_end(how)

    def note_end(self, how: str) -> None:
        """Its readers in this process then fail at once, since the server may be gone."""
        self.ended = self.ended or Error(f"the exchange '{self.name}' {how}", "NOT_FOUND")


class _Patience:
    """Decides whether a read that has failed at the coordinator tries again, and waits if so."""

    def __init__(self) -> None:
        self._seconds = _CONNECT_SECONDS
        self._failures = 0
        self._fruitless_attempts = 0
        self.first_error: Error | None = None
        self._first_error_at = 0.0

    def note_rows(self) -> None:
        self._seconds = _RECONNECT_SECONDS
        self._failures = 0
        self._fruitless_attempts = 0
        self.first_error = None

    def note(self, error: Error) -> None:
        if not self.first_error:
            self.first_error = error
            self._first_error_at = time.monotonic()

    def wait_to_retry(self, error: Error) -> bool:
        if not may_be_a_cut(error):
            return False
        self._failures += 1
        self._fruitless_attempts += not is_unreachable(error)
        is_late = time.monotonic() - self._first_error_at > self._seconds
        if is_late or self._fruitless_attempts >= _MAX_FRUITLESS_ATTEMPTS:
            return False
        time.sleep(min(0.02 * 2**self._failures, 1))
        return True


class Shard(Rows):
    """One partition of an exchange. Iterating gives its batches, from the first row each time.

    A pickle of it can be read in any process that reaches the server. It holds the token.
    """

    def __init__(
        self, exchange: Exchange, index: int, endpoint: Endpoint, schema: pa.Schema
    ) -> None:
        self._exchange = exchange
        self._endpoint = endpoint
        self.index = index
        self.schema = schema

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self._batches()

    def __repr__(self) -> str:
        return f"<flightx.Shard {self.index} of {self._exchange.name!r}>"

    def to_arrow(self) -> pa.Table:
        """All rows, in memory."""
        with self._exchange.progress():
            return super().to_arrow()

    def _batches(self, row: int = 0) -> Batches:
        """The rows from number `row` on."""
        coordinator = self._exchange.address
        home = _routes.home_of(self._endpoint, coordinator)
        patience = _Patience()
        while True:
            if self._exchange.ended:
                raise Error(str(self._exchange.ended), self._exchange.ended.code)
            ticket = self._endpoint.ticket + (b"?from=%d" % row if row else b"")
            first_row = row
            try:
                with closing(Stream(new_client(home or coordinator), ticket).batches()) as batches:
                    for batch in batches:
                        row += batch.num_rows
                        patience.note_rows()
                        yield batch
                return
            except Error as error:
                if error.code in ("ABORTED", "RESOURCE_EXHAUSTED", "OUT_OF_RANGE"):
                    raise
                patience.note(error)
                if home and not (row > first_row and may_be_a_cut(error)):
                    if may_be_a_cut(error):
                        _routes.avoid(home)
                    home = None
                elif not patience.wait_to_retry(error):
                    raise self._gave_up(patience.first_error or error, error, row) from None

    def _gave_up(self, first: Error, last: Error, row: int) -> Error:
        if not may_be_a_cut(first) or is_unreachable(first) or str(first) == str(last):
            return last
        message = f"shard {self.index} broke off at row {row} ({first}), and cannot resume: {last}"
        return Error(message, first.code)

    def _count(self) -> int:
        """Waits until the shard is whole. It must be retained."""
        with self._exchange.progress():
            try:
                list(self._batches(_BEYOND_ANY_END))
            except Error as error:
                if error.code != "OUT_OF_RANGE":
                    raise
                if told := re.search(r"has (\d+) rows?, and so no row", str(error)):
                    return int(told[1])
            raise Error("the server did not tell the shard's count of rows", "INTERNAL")


class Shards(Rows, Sequence[Shard]):
    """The shards of one exchange, in order. As a context manager, it drops the exchange."""

    def __init__(self, exchange: Exchange, info: Info) -> None:
        self._exchange = exchange
        self.name = exchange.name
        self.schema = info.schema
        self._shards = [
            Shard(exchange, index, endpoint, info.schema)
            for index, endpoint in enumerate(info.endpoints)
        ]

    def __len__(self) -> int:
        return len(self._shards)

    @overload
    def __getitem__(self, index: int) -> Shard: ...
    @overload
    def __getitem__(self, index: slice) -> list[Shard]: ...
    def __getitem__(self, index: int | slice) -> Shard | list[Shard]:
        try:
            return self._shards[index]
        except IndexError:
            raise IndexError(f"there is no shard {index}: the last is {len(self) - 1}") from None

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._shards)

    def __enter__(self) -> "Shards":
        self._entered_by = os.getpid()
        return self

    def __exit__(self, *_: object) -> None:
        # A forked child that exits passes through its parent's `with`.
        if self._entered_by == os.getpid():
            self.drop()

    def __repr__(self) -> str:
        columns = _display.printable(", ".join(f"{it.name} {it.type}" for it in self.schema))
        return f"<flightx.Shards {self.name!r}: {len(self)} of ({columns})>"

    def to_arrow(self) -> pa.Table:
        """The rows of all shards in turn, in memory."""
        with self._exchange.progress():
            return super().to_arrow()

    def _batches(self) -> Batches:
        for shard in self._shards:
            yield from shard._batches()

    def drop(self) -> None:
        """Frees the exchange's memory and disk. Its readers get an error."""
        self._exchange.drop()


def listed(shards: Shard | Iterable[Shard]) -> list[Shard]:
    """What a connector was given to read, checked."""
    is_one = isinstance(shards, Shard) or not isinstance(shards, Iterable)
    found: list[Any] = [shards] if is_one else list(shards)
    for shard in found:
        if not isinstance(shard, Shard):
            raise TypeError(
                f"expected the shards that exchange() gives, not {type(shard).__name__}"
            )
        if not shard.schema.equals(found[0].schema):
            raise ValueError("the shards must all have the same columns")
    if not found:
        raise ValueError("there must be at least one shard")
    return found
