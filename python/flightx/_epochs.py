"""Which rows make each batch of an epoch. It is arithmetic alone, and reads nothing.

The shards are cut into blocks, and each epoch puts the blocks in a new order. That sequence is cut
into a run of rows for each rank. A rank reads its run a window at a time, mixes the rows of the
window, and cuts them into batches. So any batch can be found without reading those before it.

    shards    |a a a a a a|b b b|c c c c c|
    epoch     |c c|a a|b|a a|c|b b|c c|a a|
    ranks     |   rank 0    |   rank 1    |
    windows   |      |      |      |      |
"""

import hashlib
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

_BLOCKS_PER_WINDOW = 4


@dataclass(frozen=True)
class Span:
    """Rows that are next to each other in one shard."""

    shard: int
    first_row: int
    rows: int


@dataclass(frozen=True)
class Layout:
    """All that decides the batches, apart from the epoch and the rank."""

    shard_rows: tuple[int, ...]
    batch_size: int
    window_batches: int
    world_size: int
    shuffle: bool
    seed: int
    drop_last: bool

    @property
    def batches(self) -> int:
        """Of each rank."""
        rows = sum(self.shard_rows)
        step_rows = self.batch_size * self.world_size
        return rows // step_rows if self.drop_last else -(-rows // step_rows)

    def permutation(self, count: int, *place: int) -> NDArray[np.intp]:
        """numpy promises that this old generator never changes, so a checkpoint stays good."""
        if not self.shuffle:
            return np.arange(count)
        digest = hashlib.sha256(repr((self.seed, *place)).encode()).digest()
        return np.random.RandomState(np.frombuffer(digest, "<u4")).permutation(count)


class Run:
    """One rank's rows in one epoch."""

    def __init__(self, layout: Layout, epoch: int, rank: int) -> None:
        self._layout = layout
        self._epoch = epoch
        self._rank = rank

        block_rows = max(1, layout.window_batches * layout.batch_size // _BLOCKS_PER_WINDOW)
        blocks = [
            Span(shard, first, min(block_rows, rows - first))
            for shard, rows in enumerate(layout.shard_rows)
            for first in range(0, rows, block_rows)
        ]
        self._blocks = [blocks[place] for place in layout.permutation(len(blocks), epoch)]
        self._block_starts = [0, *accumulate(block.rows for block in self._blocks)]

        total = sum(layout.shard_rows)
        self._start = total * rank // layout.world_size
        self._rows = total * (rank + 1) // layout.world_size - self._start
        # A rank with too few rows to give every batch one repeats a row of the next rank.
        self._rows = max(self._rows, layout.batches)
        if layout.drop_last:
            self._rows = layout.batches * layout.batch_size

    def first_row(self, batch: int) -> int:
        """Batches are full as long as that leaves a row for each later one."""
        later_batches = self._layout.batches - batch
        return min(batch * self._layout.batch_size, self._rows - later_batches)

    def window_of(self, batch: int) -> range:
        """The batches that are mixed with this one."""
        size = self._layout.window_batches
        first = batch - batch % size
        return range(first, min(first + size, self._layout.batches))

    def spans(self, window: range) -> list[Span]:
        position = self._start + self.first_row(window.start)
        end = self._start + self.first_row(window.stop)
        spans: list[Span] = []
        while position < end:
            wrapped = position % self._block_starts[-1]
            place = bisect_right(self._block_starts, wrapped) - 1
            block = self._blocks[place]
            skipped = wrapped - self._block_starts[place]
            rows = min(block.rows - skipped, end - position)
            spans.append(Span(block.shard, block.first_row + skipped, rows))
            position += rows
        return spans

    def order(self, window: range) -> NDArray[np.intp]:
        """Of the rows of the window's spans."""
        rows = self.first_row(window.stop) - self.first_row(window.start)
        return self._layout.permutation(rows, self._epoch, self._rank, window.start)
