"""`start`: a server on this machine, and a connection that owns it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ._connection import Connection, connect
from ._node import Node, flags

Folder = str | os.PathLike[str]


def start(
    data: Folder | Sequence[Folder] | None = None,
    *,
    workers: int = 2,
    token: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Connection:
    """Starts a server on a free port of this machine, and connects to it.

    Each file and folder in `data` becomes a table. `options` are the flags of `flightx serve`, as
    in `memory_limit="4GiB"`, `allow_write="out"`, `tables={"trips": "s3://bucket/trips"}`,
    `settings={"query_timeout": "1m"}` or `ui=True`.

    The server stops when the connection is closed, or when this process ends in any way.
    """
    return serve({"data": data, "workers": workers, **options}, token, progress, {})


def serve(
    options: dict[str, Any], token: str | None, progress: bool, variables: Mapping[str, str]
) -> Connection:
    options = {"listen": "127.0.0.1:0", **options}
    if options.get("ui") is True:
        options["ui"] = "127.0.0.1:0"
    token = os.environ.get("FLIGHTX_TOKEN", "") if token is None else token
    with ExitStack() as nodes:
        server = Node("serve", flags(options), {**variables, "FLIGHTX_TOKEN": token})
        nodes.callback(server.stop)
        tls_ca = options.get("tls_ca") if options.get("tls_cert") else None
        connection = connect(server.url, token=token, tls_ca=tls_ca, progress=progress)
        connection.ui_url = server.ui_url
        connection._nodes = nodes.pop_all()
    return connection
