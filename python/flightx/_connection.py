"""`Connection`, which is what users hold: statements, uploads and exchanges on one server."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from . import _progress, _text, _values, _wire
from ._errors import Error
from ._flight import Address
from ._result import Result
from ._session import PROMPT_SECONDS, Session, Statement
from ._shards import Exchange, Shards
from ._text import Keys, OptionValue
from ._waiting import in_background

# Flight SQL's numbers for what to do if the table does not exist (1), and if it does (2).
_UPLOAD_MODES: dict[str, _wire.Fields] = {
    "create": {1: 1, 2: 1},
    "append": {1: 2, 2: 2},
    "create_append": {1: 1, 2: 2},
    "replace": {1: 1, 2: 3},
}
_EXCHANGE_DEFAULTS: dict[str, OptionValue] = {"retain": True, "serve_from": "workers"}
_WITH_ITS_CONNECTION = "was dropped when its connection was closed"


def connect(
    url: str = "grpc://127.0.0.1:50051",
    *,
    token: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> "Connection":
    """Connects to a running server.

    `token` defaults to the variable FLIGHTX_TOKEN. `tls_ca` is the PEM file of the authority to
    trust for a `grpc+tls://` URL. `progress=False` never shows how long work is going.
    """
    if "://" not in url:
        url = f"grpc+tls://{url}" if tls_ca else f"grpc://{url}"
    if not url.startswith(("grpc://", "grpc+tcp://", "grpc+tls://")):
        raise ValueError(f"a server's URL is grpc://HOST:PORT or grpc+tls://HOST:PORT, not {url!r}")
    if tls_ca and not url.startswith("grpc+tls://"):
        raise ValueError(f"tls_ca needs a grpc+tls:// URL, and {url!r} is not encrypted")
    token = os.environ.get("FLIGHTX_TOKEN") if token is None else token
    if token and not (token.isascii() and token.isprintable()):
        raise ValueError("a token is printable ASCII, with no line break")
    tls_roots = Path(tls_ca).expanduser().read_bytes() if tls_ca else None
    session = Session(Address(url, token, tls_roots), progress)
    in_background(lambda: session.client.act("status", seconds=PROMPT_SECONDS)).result()
    return Connection(session)


class Connection:
    """A SQL session on a server, from `connect` or `start`. Threads may share it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._pid = os.getpid()
        # Each exchange that was made or found here, and whether closing drops it.
        self._exchanges: dict[Exchange, bool] = {}
        # Stops the nodes that were started for this connection.
        self._nodes: ExitStack | None = None
        self.ui_url: str | None = None

    @property
    def url(self) -> str:
        return self._session.address.url

    @property
    def token(self) -> str | None:
        return self._session.address.token

    def sql(self, statement: str, parameters: Iterable[object] | None = None) -> Result:
        """Plans a query, which runs when it is read. Any other statement has run on return.

        `parameters` has a value for each `?`, or for `$1`, `$2` and so on.
        """
        return Result(self._session, _checked(statement), _values.parameter_row(parameters))

    def upload(
        self,
        name: str,
        data: Any,
        *,
        mode: Literal["create", "append", "create_append", "replace"] = "create",
        temporary: bool = False,
    ) -> int:
        """Makes `data` a table in the server's memory, and returns the count of its rows.

        `data` is anything with `__arrow_c_stream__`, or a dict of columns. `name` is taken as it
        is, dots included. An upload that fails or is interrupted changes nothing.
        """
        if not isinstance(name, str):
            raise TypeError(
                f"the table's name comes first, and is a str, not {type(name).__name__}"
            )
        if mode not in _UPLOAD_MODES:
            raise ValueError(f"mode is one of {', '.join(_UPLOAD_MODES)}, not {mode!r}")
        client = self._session.client
        fields: _wire.Fields = {1: _wire.encode(_UPLOAD_MODES[mode]), 2: name, 5: bool(temporary)}
        schema, batches = _values.batches_of(data)
        schema = _values.without_views(schema)
        sent_rows = 0

        def counted() -> Iterator[pa.RecordBatch]:
            nonlocal sent_rows
            for batch in _values.messages(batches, schema):
                yield batch
                sent_rows += batch.num_rows

        progress = _progress.shown(lambda: _progress.of_rows("Uploading", sent_rows))
        with progress if self._session.shows_progress else nullcontext():
            answer = client.upload(_wire.pack("CommandStatementIngest", fields), schema, counted())
        return _wire.number_at(answer, 1)

    def exchange(
        self,
        query: str,
        parameters: Iterable[object] | None = None,
        *,
        into: int,
        by: Keys = None,
        shuffle: bool = False,
        seed: int | None = None,
        name: str | None = None,
        **options: OptionValue,
    ) -> Shards:
        """Starts a query whose rows go to `into` shards, and returns at once.

        Rows with equal values of the columns `by` go to the same shard. Without `by`, the counts of
        rows differ by at most one, and `shuffle` mixes the rows, the same way for the same `seed`.

        An exchange without a `name` is dropped when the connection is closed. `options` are those
        of CREATE EXCHANGE, with the defaults `retain=True` and `serve_from="workers"`.
        """
        partitioning = _text.partitioning(into, by, shuffle, seed)
        values = _values.parameter_row(parameters)
        exchange = self._create_exchange(name, partitioning, options, _checked(query), values)
        return self._shards_of(exchange)

    def shards(self, name: str) -> Shards:
        """The shards of an exchange that exists. It waits until that has its columns."""
        exchange = Exchange(name, self._session, None)
        shards = self._shards_of(exchange)
        self._remember(exchange, is_own=False)
        return shards

    def _create_exchange(
        self,
        name: str | None,
        partitioning: str,
        options: dict[str, OptionValue],
        query: str | None = None,
        parameters: pa.RecordBatch | None = None,
    ) -> Exchange:
        own_name = f"py_{uuid.uuid4().hex[:16]}" if name is None else name
        head = _text.create_exchange(own_name, partitioning, _EXCHANGE_DEFAULTS | options)
        statement = Statement(self._session, head if query is None else f"{head} AS\n{query}")
        try:
            self._session.run(statement, parameters)
        except Error as error:
            message = _text.with_lines_shifted(str(error), head.count("\n") + 1)
            raise Error(message, error.code) from None
        exchange = Exchange(own_name, self._session, statement)
        self._remember(exchange, is_own=name is None)
        return exchange

    def _remember(self, exchange: Exchange, is_own: bool) -> None:
        for known in list(self._exchanges):
            if known.ended:
                self._exchanges.pop(known, None)
        self._exchanges[exchange] = is_own

    def _shards_of(self, exchange: Exchange) -> Shards:
        client = self._session.client
        return Shards(exchange, in_background(lambda: client.info((exchange.name,))).result())

    def close(self) -> None:
        """Ends the session with its queries and unnamed exchanges, and the server if it started it.

        In a forked process it leaves all of those to the parent.
        """
        session = self._session
        if session.is_closed or self._pid != os.getpid():
            session.is_closed = True
            return
        with self._nodes or nullcontext():
            session.cancel_all()
            if not self._nodes:
                # Whatever a server that does not answer still holds will expire there.
                with suppress(Exception):
                    in_background(self._free_on_server).result(PROMPT_SECONDS)
            for exchange, is_own in list(self._exchanges.items()):
                if is_own or self._nodes:
                    exchange.note_end(_WITH_ITS_CONNECTION)

    def _free_on_server(self) -> None:
        for exchange, is_own in list(self._exchanges.items()):
            if is_own:
                exchange.drop(_WITH_ITS_CONNECTION)
        self._session.unchecked_client().act("CloseSession")

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<flightx.Connection to {self.url}{', closed' if self._session.is_closed else ''}>"

    def __reduce__(self) -> str:
        raise TypeError("a connection cannot be pickled: pass on shards, or connect() to its url")


def _checked(sql: str) -> str:
    if not isinstance(sql, str):
        raise TypeError(f"SQL is a str, not {type(sql).__name__}")
    return sql
