"""flightx from Python: SQL, uploads, and the rows of a query as shards for other processes.

`start` runs a server on this machine, and `connect` joins one that is running. Both give a
`Connection`. The modules `ray`, `spark`, `dask` and `torch` hand shards to those libraries, and
each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

from ._connection import Connection, connect
from ._errors import Error
from ._local import start
from ._result import Result
from ._shards import Shard, Shards

__all__ = ["Connection", "Error", "Result", "Shard", "Shards", "connect", "start"]

if TYPE_CHECKING:
    from . import dask as dask
    from . import ray as ray
    from . import spark as spark
    from . import torch as torch

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name in ("dask", "ray", "spark", "torch"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__version__":
            from importlib.metadata import PackageNotFoundError, version

            try:
                return version(__name__)
            except PackageNotFoundError:
                pass
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
