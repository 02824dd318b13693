"""The answer to a statement, and what it looks like in a terminal or a notebook.

The server's ticket is good for one read. `to_arrow` keeps the rows, and so does a display that
finds few. A stream keeps nothing, so a read that follows one runs the query again.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing, nullcontext

import pyarrow as pa

from . import _display, _routes
from ._errors import Error
from ._flight import Endpoint, Info
from ._forks import new_client
from ._rows import Batches, Rows
from ._session import Session, Statement

# The server keeps a ticket for ten minutes.
_TICKET_SECONDS = 9 * 60
# A display stops reading after this much.
_PREVIEW_ROWS = 10_000
_PREVIEW_BYTES = 16 << 20


class Result(Rows):
    """The rows of a statement. A query runs when they are first read. Iterating gives batches."""

    def __init__(self, session: Session, sql: str, parameters: pa.RecordBatch | None) -> None:
        self._session = session
        self._sql = sql
        self._parameters = parameters
        self._pid = os.getpid()
        self._reading_whole = threading.Lock()
        self._table: pa.Table | None = None
        self._first_rows: pa.Table | None = None

        self._planned_at = time.monotonic()
        statement = Statement(session, sql)
        info = session.run(statement, parameters)
        self._unread = [(statement, info)]
        self._is_plan = info.is_plan
        self.schema = info.schema
        # Anything but a query has run by now, and must never run again.
        if info.query_id is None:
            self.to_arrow()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self._batches()

    def to_arrow(self) -> pa.Table:
        """All rows, in memory. They are kept for later reads."""
        # A fork may have inherited the lock from a thread that it does not have.
        with self._reading_whole if self._pid == os.getpid() else nullcontext():
            if self._table is None:
                statement, info = self._take_ticket()
                with self._session.progress(statement), closing(self._read(info)) as batches:
                    self._table = pa.Table.from_batches(list(batches), self.schema)
            return self._table

    def _batches(self) -> Batches:
        if self._table is not None:
            yield from self._table.to_batches()
            return
        statement, info = self._take_ticket()
        with closing(self._read(info)) as batches:
            # Once rows come, the screen is the caller's.
            with self._session.progress(statement):
                first = next(batches, None)
            if first is not None:
                yield first
                yield from batches

    def _take_ticket(self) -> tuple[Statement, Info]:
        try:
            statement, info = self._unread.pop()
            is_fresh = time.monotonic() - self._planned_at < _TICKET_SECONDS
            if info.query_id is None or (is_fresh and self._pid == os.getpid()):
                return statement, info
        except IndexError:
            pass
        statement = Statement(self._session, self._sql)
        info = self._session.run(statement, self._parameters)
        if not info.schema.equals(self.schema):
            raise Error("the query has other columns than when it first ran", "FAILED_PRECONDITION")
        return statement, info

    def _read(self, info: Info) -> Batches:
        for endpoint in info.endpoints:
            with closing(self._read_endpoint(endpoint)) as batches:
                for batch in batches:
                    # The stream's schema still has the metadata for drivers.
                    columns = batch.columns
                    yield pa.record_batch(columns, schema=self.schema) if columns else batch

    def _read_endpoint(self, endpoint: Endpoint) -> Batches:
        session = self._session
        coordinator = session.client
        if home := _routes.home_of(endpoint, session.address):
            has_rows = False
            try:
                for batch in session.read(new_client(home), endpoint.ticket):
                    has_rows = True
                    yield batch
                return
            except Error as error:
                if has_rows or error.code in ("ABORTED", "RESOURCE_EXHAUSTED") or session.is_closed:
                    raise
                _routes.avoid(home)
        yield from session.read(coordinator, endpoint.ticket)

    def _preview(self) -> pa.Table:
        """All rows if they are few, and else the first ones."""
        if self._table is None and self._first_rows is None:
            table = pa.Table.from_batches([], self.schema)
            with closing(self._batches()) as batches:
                for batch in batches:
                    table = pa.concat_tables([table, pa.Table.from_batches([batch])])
                    is_much = table.num_rows > _PREVIEW_ROWS or table.nbytes > _PREVIEW_BYTES
                    if is_much and table.num_rows > _display.SHOWN_ROWS:
                        self._first_rows = table
                        break
                else:
                    self._table = table
        return self._first_rows if self._table is None else self._table

    def _has_no_display(self) -> bool:
        is_unread = self._table is None and self._first_rows is None
        return not self.schema or (is_unread and self._session.is_closed)

    def __repr__(self) -> str:
        if self._has_no_display():
            return "<flightx.Result of a closed connection>" if self.schema else "OK"
        table = self._preview()
        if self._is_plan:
            return _display.plan_text(table[0][0].as_py())
        return _display.table_text(table, is_whole=self._table is not None)

    def _repr_html_(self) -> str | None:
        if self._has_no_display():
            return None
        table = self._preview()
        if self._is_plan:
            return _display.plan_html(table[0][0].as_py())
        return _display.table_html(table, is_whole=self._table is not None)

    def __reduce__(self) -> str:
        raise TypeError("a result cannot be pickled: pass on its to_arrow(), or use exchange()")
