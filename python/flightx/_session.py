"""A SQL session on the coordinator: it runs statements, and cancels them at Ctrl-C.

A query is only planned by GetFlightInfo, and closing its stream cancels it. Any other statement
runs inside that call, which pyarrow cannot cancel and which has not told the statement's id yet. So
the statement is looked up in SHOW QUERIES, for its progress and to kill it.
"""

import json
import os
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import pyarrow as pa

from . import _progress, _wire
from ._errors import Error, closed
from ._flight import Address, Info
from ._forks import AnyClient, new_client
from ._waiting import Stream, cancel_streams, in_background

# For calls that the server answers at once.
PROMPT_SECONDS = 10
_KILL_SECONDS = 3
# SHOW QUERIES has this much of each statement.
_LISTED_BYTES = 500
# How long a statement may take to reach the server.
_ARRIVAL_SECONDS = 2


class Session:
    def __init__(self, address: Address, shows_progress: bool) -> None:
        self.address = address
        self.shows_progress = shows_progress
        self.is_closed = False
        self._pid = os.getpid()
        self._client = new_client(address)
        self._running: set[Statement] = set()

    @property
    def client(self) -> AnyClient:
        if self.is_closed:
            raise closed("the connection")
        return self.unchecked_client()

    def unchecked_client(self) -> AnyClient:
        if self._pid != os.getpid():
            self._client = new_client(self.address, self._client.cookie)
            self._pid = os.getpid()
        return self._client

    def run(self, statement: "Statement", parameters: pa.RecordBatch | None = None) -> Info:
        """Plans a query, and carries out any other statement."""
        client = self.client
        answer = in_background(lambda: _send(client, statement.sql, parameters))
        statement.answer = answer
        self._running.add(statement)
        try:
            with self.progress(statement):
                wait([answer])
        except BaseException:
            statement.kill()
            raise
        finally:
            self._running.discard(statement)
        if isinstance(error := answer.exception(), Error):
            # The other thread's frames would only lengthen the traceback.
            raise error.with_traceback(None)
        info = answer.result()
        for warning in info.warnings:
            warnings.warn(warning, stacklevel=4)
        return info

    def progress(self, statement: "Statement | None") -> AbstractContextManager[object]:
        if not self.shows_progress or statement is None:
            return nullcontext()
        return _progress.shown(lambda: _progress.of_query(statement.report()))

    def read(self, client: AnyClient, ticket: bytes) -> Iterator[pa.RecordBatch]:
        """A download that ends with the session."""
        stream = Stream(client, ticket, owner=self)
        if self.is_closed:
            stream.cancel(closed("the connection"))
        return stream.batches()

    def cancel_all(self) -> None:
        """Refuses new calls, and ends those of other threads."""
        self.is_closed = True
        cancel_streams(self, closed("the connection"))
        for statement in list(self._running):
            statement.kill()


def _send(client: AnyClient, sql: str, parameters: pa.RecordBatch | None) -> Info:
    if parameters is None:
        # As bare text, CREATE EXCHANGE would answer with its partitions, as if they were its rows.
        return client.info(_wire.pack("CommandStatementQuery", {1: sql}))
    request = _wire.pack("ActionCreatePreparedStatementRequest", {1: sql})
    created = _wire.bytes_at(client.act("CreatePreparedStatement", request), 2)
    handle = _wire.bytes_at(created, 1)
    try:
        command = _wire.pack("CommandPreparedStatementQuery", {1: handle})
        client.upload(command, parameters.schema, [parameters])
        return client.info(command)
    finally:
        request = _wire.pack("ActionClosePreparedStatementRequest", {1: handle})
        with suppress(Error):
            client.act("ClosePreparedStatement", request, PROMPT_SECONDS)


class Statement:
    """One run of a statement, as the server's history has it."""

    def __init__(self, session: Session, sql: str) -> None:
        self.sql = sql
        self.answer: Future[Info] = Future()
        self._session = session
        self._began = time.monotonic()
        self._id: str | None = None

    def _find_id(self) -> str | None:
        if not self._id and self.answer.done() and not self.answer.exception():
            self._id = self.answer.result().query_id
        if not self._id:
            self._id = self._look_up()
        return self._id

    def _look_up(self) -> str | None:
        """The one running statement with this text that began when this did. Never a guess."""
        client = self._session.unchecked_client()
        least_age = time.monotonic() - self._began - _ARRIVAL_SECONDS
        download = client.download(client.info(b"SHOW QUERIES").endpoints[0].ticket)
        listed = []
        while (batch := download.read()) is not None:
            listed += batch.to_pylist()
        greatest_age = time.monotonic() - self._began
        text = self.sql.encode()[:_LISTED_BYTES].decode(errors="ignore")
        matches = [
            query["id"]
            for query in listed
            if query["sql"] == text
            and query["state"] in ("queued", "running")
            and least_age <= query["elapsed_ms"] / 1000 <= greatest_age
        ]
        return matches[0] if len(matches) == 1 else None

    def report(self) -> dict[str, Any]:
        """Empty if the server does not tell. The statement reports its own errors."""
        with suppress(Error):
            if query_id := self._find_id():
                client = self._session.unchecked_client()
                return dict(json.loads(client.act("query", query_id.encode(), PROMPT_SECONDS)))
        return {}

    def kill(self) -> None:
        """Waits only briefly. A statement that is being planned may take a while to be listed."""
        killing = in_background(self._kill_once_found)
        if not wait([killing], _KILL_SECONDS).done:
            warnings.warn("the statement may still be running: see SHOW QUERIES", stacklevel=2)

    def _kill_once_found(self) -> None:
        while True:
            has_answer = self.answer.done()
            if query_id := self._find_id():
                self._session.unchecked_client().act("kill", query_id.encode(), PROMPT_SECONDS)
                return
            if has_answer:
                return
            wait([self.answer], 0.2)
