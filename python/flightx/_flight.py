"""Flight's four calls over pyarrow's client. No other module touches gRPC.

Arguments and answers can all be pickled, so that `_forks` can have the same calls made in another
process. Every call blocks, and only a download can be cancelled.
"""

import ctypes
import json
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
import pyarrow.flight as flight

from ._errors import Error, translated

_COOKIE = "flightx_session="
_GRPC_OPTIONS = [
    # A connection of its own: without a cookie, the connection is the SQL session.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC also takes this as the time that connecting may take.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Pings end a call whose server has frozen or vanished.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # An error's message travels as metadata, and may quote a long statement.
    ("grpc.max_metadata_size", 1 << 20),
]

# A command, or the path of an exchange.
Descriptor = bytes | tuple[str, ...]

# Everything that holds an object of gRPC's. A forked child must not free these.
live: "weakref.WeakSet[object]" = weakref.WeakSet()


@dataclass(frozen=True)
class Address:
    """A node, and what it takes to be let in."""

    url: str
    token: str | None = field(default=None, repr=False)
    tls_roots: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Endpoint:
    ticket: bytes
    # Its worker, if it is not on the coordinator.
    home: str | None


@dataclass(frozen=True)
class Info:
    schema: pa.Schema
    endpoints: list[Endpoint]
    query_id: str | None
    is_plan: bool
    warnings: list[str]


class _Jar(flight.ClientMiddlewareFactory):
    """Keeps the SQL session's cookie, so that the session outlives a broken connection."""

    cookie = ""

    def start_call(self, info: Any) -> "_Collector | None":
        is_download = info.method == flight.FlightMethod.DO_GET
        return None if is_download else _Collector(self)


class _Collector(flight.ClientMiddleware):
    def __init__(self, jar: _Jar) -> None:
        self._jar = jar

    def received_headers(self, headers: dict[str, list[str]]) -> None:
        for header in headers.get("set-cookie", []):
            if header.startswith(_COOKIE):
                self._jar.cookie = header.removeprefix(_COOKIE).split(";")[0]


class Client:
    """One connection to a node. Threads may share it."""

    def __init__(self, address: Address, cookie: str = "") -> None:
        self.address = address
        self._jar = _Jar()
        self._jar.cookie = cookie
        is_local = urlsplit(address.url).hostname in ("127.0.0.1", "::1", "localhost")
        options = [*_GRPC_OPTIONS, ("grpc.enable_http_proxy", int(not is_local))]
        with translated(address.url):
            self._client = flight.FlightClient(
                address.url,
                tls_root_certs=address.tls_roots,
                middleware=[self._jar],
                generic_options=options,
            )
        live.add(self._client)

    @property
    def cookie(self) -> str:
        return self._jar.cookie

    def _options(self, seconds: float | None = None) -> flight.FlightCallOptions:
        # Otherwise a server behind a proxy must assume that a setting would be lost.
        cookies = "flightx_keeps_cookies=1"
        if self.cookie:
            cookies += f"; {_COOKIE}{self.cookie}"
        headers = [(b"cookie", cookies.encode())]
        if self.address.token:
            headers.append((b"authorization", f"Bearer {self.address.token}".encode()))
        return flight.FlightCallOptions(timeout=seconds, headers=headers)

    def info(self, descriptor: Descriptor) -> Info:
        with translated(self.address.url):
            info = self._client.get_flight_info(_descriptor(descriptor), self._options())
        notes = json.loads(info.app_metadata or "{}")
        return Info(
            schema=_without_driver_notes(info.schema),
            endpoints=[_endpoint(endpoint) for endpoint in info.endpoints],
            query_id=notes.get("query_id"),
            is_plan=notes.get("plan", False),
            warnings=notes.get("warnings", []),
        )

    def act(self, kind: str, body: bytes = b"", seconds: float | None = None) -> bytes:
        with translated(self.address.url):
            answers = self._client.do_action(flight.Action(kind, body), self._options(seconds))
            return b"".join(answer.body.to_pybytes() for answer in answers)

    def download(self, ticket: bytes) -> "Download":
        with translated(self.address.url):
            reader = self._client.do_get(flight.Ticket(ticket), self._options())
        return Download(self, reader)

    def upload(
        self, descriptor: Descriptor, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
    ) -> bytes:
        """Ends with the metadata `commit`, unless `batches` raises. Returns the server's answer."""
        url = self.address.url
        with translated(url):
            writer, answers = self._client.do_put(_descriptor(descriptor), schema, self._options())
        live.add(writer)
        try:
            for batch in batches:
                with translated(url):
                    writer.write_batch(batch)
            with translated(url):
                writer.write_metadata(b"commit")
                writer.done_writing()
                answer = answers.read()
                writer.close()
        except BaseException:
            with suppress(Error), translated(url):
                writer.write_batch(_invalid_batch(schema))
            with suppress(Error), translated(url):
                writer.close()
            raise
        return b"" if answer is None else bytes(answer)


class Download:
    """The batches of one DoGet. Another thread may cancel it."""

    def __init__(self, client: Client, reader: flight.FlightStreamReader) -> None:
        self._client = client
        self._reader = reader
        live.add(reader)

    def read(self) -> pa.RecordBatch | None:
        """The next batch, or None at the end."""
        try:
            with translated(self._client.address.url):
                return self._reader.read_chunk().data
        except StopIteration:
            return None

    def cancel(self) -> None:
        self._reader.cancel()


def _descriptor(descriptor: Descriptor) -> flight.FlightDescriptor:
    if isinstance(descriptor, bytes):
        return flight.FlightDescriptor.for_command(descriptor)
    return flight.FlightDescriptor.for_path(*descriptor)


def _without_driver_notes(schema: pa.Schema) -> pa.Schema:
    """Flight SQL describes each column for JDBC, in metadata that is not the user's."""
    fields = []
    for column in schema:
        metadata = column.metadata or {}
        kept = {key: it for key, it in metadata.items() if not key.startswith(b"ARROW:FLIGHT:SQL:")}
        fields.append(column.with_metadata(kept) if kept else column.remove_metadata())
    return pa.schema(fields, schema.metadata)


def _endpoint(endpoint: flight.FlightEndpoint) -> Endpoint:
    urls = (location.uri.decode() for location in endpoint.locations)
    return Endpoint(
        endpoint.ticket.ticket, next((it for it in urls if it.startswith("grpc")), None)
    )


def _invalid_batch(schema: pa.Schema) -> pa.RecordBatch:
    """A batch that claims one row and has none, for which the server fails the upload.

    pyarrow cannot cancel an upload, and ends it cleanly even when the writer is just dropped. Half
    a table would then pass for the whole.
    """
    empty = pa.RecordBatch.from_arrays([pa.nulls(0, it.type) for it in schema], schema=schema)
    # The `ArrowArray` of Arrow's C data interface: ten words, of which the first is the length.
    exported = (ctypes.c_int64 * 10)()
    empty._export_to_c(ctypes.addressof(exported))
    exported[0] = 1
    return pa.RecordBatch._import_from_c(ctypes.addressof(exported), schema)
