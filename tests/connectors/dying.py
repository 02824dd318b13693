"""A shard and an upload that kill their process once, halfway, to make a library retry its task."""

import os
import signal
from pathlib import Path

import flightx
from flightx._producers import Inlet

ROWS = 200_000
# Enough for several batches in each of a few shards.
QUERY = f"SELECT value, repeat('x', 100) AS filler FROM range({ROWS})"


def die_once(marker):
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def dying_after_one(batches, marker):
    for batch in batches:
        yield batch
        die_once(marker)


class DyingShard(flightx.Shard):
    def __init__(self, shard, marker):
        self.__dict__.update(shard.__dict__, marker=marker)

    def __iter__(self):
        return dying_after_one(super().__iter__(), self.marker)


class DyingInlet:
    """One task dies in the middle of its upload, and one just after its commit."""

    def __init__(self, folder, address, name):
        self._folder = folder
        self._inlet = Inlet(address, name)

    def write(self, producer, schema, batches):
        rows = self._inlet.write(
            producer, schema, dying_after_one(batches, self._folder / "during")
        )
        if rows:
            die_once(self._folder / "after")
        return rows
