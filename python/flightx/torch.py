"""Shards as a PyTorch dataset, for any number of ranks and of a DataLoader's workers.

`_epochs` says which rows make each batch, and a rank's workers each take a range of its batches. A
worker has only a copy of the dataset, so the place where the next iteration begins is kept in
shared memory. That is how an epoch follows the last, and how `set_epoch` reaches the workers.
"""

import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa

from ._errors import Error, needs_extra
from ._shards import Shard, listed
from ._text import whole_number

with needs_extra("torch"):
    import torch
    import torch.distributed
    from torch.utils.data import IterableDataset, get_worker_info

    from ._epochs import Layout, Run, Span
    from ._tensors import to_tensors

__all__ = ["Dataset"]

_RANKS_PER_MACHINE = 64
_MAX_WORKERS = 256
# The fields of each worker's bookmark.
_EPOCH, _BATCH, _IS_WITH_WORKERS = range(3)


class Dataset(IterableDataset[Any]):
    """Gives whole batches, so use it alone or with `DataLoader(dataset, batch_size=None)`.

    Each iteration is the next epoch, in a new order. Every rank gets `len(dataset)` batches, and
    the ranks together get every row once, however many shards there are and however uneven. Only a
    rank that has fewer rows than batches repeats one. `drop_last` keeps to full batches.

    A batch is a dict of tensors, with lists for what is not numeric, or else what `transform` makes
    of a `pyarrow.RecordBatch`. About `buffer_rows` are mixed at a time. `rank` and `world_size` are
    by default those of `torch.distributed`, or the variables RANK and WORLD_SIZE.

    Making it waits until the shards are whole.
    """

    def __init__(
        self,
        shards: Shard | Iterable[Shard],
        batch_size: int = 256,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        buffer_rows: int = 65_536,
        transform: Callable[[pa.RecordBatch], Any] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        batch_size = whole_number("batch_size", batch_size, 1)
        if (rank is None) != (world_size is None):
            raise ValueError("give both rank and world_size, or neither")
        self._given_place = None
        if rank is not None and world_size is not None:
            self._given_place = (
                whole_number("rank", rank, 0),
                whole_number("world_size", world_size, 1),
            )
            if rank >= world_size:
                raise ValueError(f"there is no rank {rank} with a world_size of {world_size}")
        self._pickled_place: tuple[int, int] | None = None

        self._shards = listed(shards)
        names = self._shards[0].schema.names
        if transform is None and len(set(names)) < len(names):
            raise ValueError(f"the columns of a batch need different names, and are {names}")
        self._transform = transform or to_tensors
        self._one_rank_layout = Layout(
            window_batches=max(1, whole_number("buffer_rows", buffer_rows, 1) // batch_size),
            seed=whole_number("seed", seed, 0),
            shard_rows=tuple(shard._count() for shard in self._shards),
            batch_size=batch_size,
            world_size=1,
            shuffle=bool(shuffle),
            drop_last=bool(drop_last),
        )
        self._rows_checksum = self._checksum()

        shape = (_RANKS_PER_MACHINE, _MAX_WORKERS, 3)
        self._all_bookmarks = torch.zeros(shape, dtype=torch.int64, device="cpu")
        self._all_bookmarks.share_memory_()
        self._latest: _Iteration | None = None
        self._loaded_in_worker: dict[str, Any] | None = None

    def _checksum(self) -> int:
        """Of the counts and a few rows, which tell an exchange that was made again differently."""
        counts = self._one_rank_layout.shard_rows
        checksum = zlib.crc32(repr(counts).encode())
        for shard in [place for place, rows in enumerate(counts) if rows][:4]:
            [row] = self._read(Span(shard, counts[shard] // 2, 1))
            for column in row.columns:
                checksum = zlib.crc32(column.to_string().encode(), checksum)
        return checksum

    def _place(self) -> tuple[int, int]:
        """The rank and the world's size. The process group may be younger than the dataset."""
        if self._given_place:
            return self._given_place
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        if self._pickled_place and get_worker_info():
            return self._pickled_place
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        return 0, 1

    def _layout(self) -> Layout:
        return replace(self._one_rank_layout, world_size=self._place()[1])

    def _bookmarks(self) -> torch.Tensor:
        """Those that the caller moves, its own first. Between them, a rank's workers move all."""
        rank, world_size = self._place()
        worker, workers = _worker()
        # A dataset may be set up first, and handed to the ranks afterwards.
        ranks = slice(None) if world_size == 1 else slice(rank % _RANKS_PER_MACHINE, None, 1 << 30)
        return self._all_bookmarks[ranks, worker::workers]

    def _begin_next_at(self, epoch: int, batch: int) -> None:
        bookmark = [epoch, batch, get_worker_info() is not None]
        self._bookmarks()[:] = torch.tensor(bookmark, device="cpu")

    def __len__(self) -> int:
        return self._layout().batches

    def __iter__(self) -> Iterator[Any]:
        epoch, batch, _ = self._bookmarks()[0, 0].tolist()
        self._latest = _Iteration(self, epoch, batch)
        if loaded := self._loaded_in_worker:
            self._loaded_in_worker = None
            self._latest.load_state_dict(loaded)
        return self._latest

    def set_epoch(self, epoch: int) -> None:
        """Names the epoch of the next iteration. A loaded state of that epoch keeps its place."""
        epoch = whole_number("epoch", epoch, 0)
        next_epoch, batch, _ = self._bookmarks()[0, 0].tolist()
        self._begin_next_at(epoch, batch if epoch == next_epoch else 0)
        self._latest = None

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was given. It is the same on every rank."""
        epoch, batch, is_with_workers = self._bookmarks()[0, 0].tolist()
        if is_with_workers and not get_worker_info():
            raise RuntimeError(
                "a DataLoader's workers read ahead, so the dataset cannot tell its place: use "
                "torchdata's StatefulDataLoader and its state_dict(), or num_workers=0, or call "
                "set_epoch() first to save the start of an epoch"
            )
        if self._latest and (get_worker_info() or not self._latest.has_ended):
            return self._latest.state_dict()
        return self._state(epoch, batch, len(self))

    def _state(self, epoch: int, batch: int, end: int) -> dict[str, Any]:
        layout = asdict(self._layout())
        layout["buffer_rows"] = layout.pop("window_batches") * layout["batch_size"]
        layout["rows"] = sum(layout.pop("shard_rows"))
        layout["checksum of the rows"] = self._rows_checksum
        layout["count of workers"] = _worker()[1]
        return {"epoch": epoch, "batch": batch, "end": end, "layout": layout}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next iteration goes on from `state`, which needs the same rows and arguments."""
        self._check(state)
        if get_worker_info():
            self._loaded_in_worker = state
        else:
            self._begin_next_at(state["epoch"], state["batch"])
            self._latest = None

    def _check(self, state: dict[str, Any]) -> None:
        if not isinstance(state.get("layout"), dict):
            raise ValueError("this is not the state of a flightx.torch.Dataset")
        for name, ours in self._state(0, 0, 0)["layout"].items():
            if (saved := state["layout"].get(name)) != ours:
                raise ValueError(f"cannot resume: the state's {name} is {saved}, and not {ours}")

    def _batches(self, epoch: int, batches: range) -> Generator[pa.RecordBatch, None, None]:
        run = Run(self._layout(), epoch, self._place()[0])
        batch = batches.start
        while batch < batches.stop:
            window = run.window_of(batch)
            parts = [part for span in run.spans(window) for part in self._read(span)]
            rows = _mixed(parts, run.order(window))
            del parts
            offset = run.first_row(window.start)
            for number in range(batch, min(window.stop, batches.stop)):
                first = run.first_row(number)
                part = rows.slice(first - offset, run.first_row(number + 1) - first)
                yield part.combine_chunks().to_batches()[0]
            batch = window.stop

    def _read(self, span: Span) -> list[pa.RecordBatch]:
        parts = []
        missing = span.rows
        shard = self._shards[span.shard]
        with closing(shard._batches(span.first_row)) as batches:
            for batch in batches:
                if batch.num_rows:
                    parts.append(batch.slice(0, missing))
                    missing -= parts[-1].num_rows
                if not missing:
                    return parts
        raise Error(f"{shard} has fewer rows than when the dataset was made", "OUT_OF_RANGE")

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned has no process group to ask for its rank."""
        return self.__dict__ | {"_latest": None, "_pickled_place": self._place()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not self._all_bookmarks.is_shared():
            self._all_bookmarks.share_memory_()


class _Iteration(Iterator[Any]):
    """One worker's part of one epoch. StatefulDataLoader saves and loads its state."""

    def __init__(self, dataset: Dataset, epoch: int, first_batch: int) -> None:
        self._dataset = dataset
        worker, workers = _worker()
        # A DataLoader asks its workers in turn, so the first ones take the extra batches.
        share, extra = divmod(len(dataset) - first_batch, workers)
        start = first_batch + worker * share + min(worker, extra)
        self._go_to(epoch, range(start, start + share + (worker < extra)))

    def _go_to(self, epoch: int, batches: range) -> None:
        self._epoch = epoch
        self._remaining = batches
        self._source: Iterator[pa.RecordBatch] | None = None
        self.has_ended = False
        self._dataset._begin_next_at(epoch + 1, 0)

    def __next__(self) -> Any:
        if not self._remaining:
            self.has_ended = True
            self._source = None
            raise StopIteration
        # After an error, a new source gives the same batch again.
        source = self._source or self._dataset._batches(self._epoch, self._remaining)
        self._source = None
        batch = self._dataset._transform(next(source))
        self._source = source
        self._remaining = self._remaining[1:]
        return batch

    def state_dict(self) -> dict[str, Any]:
        return self._dataset._state(self._epoch, self._remaining.start, self._remaining.stop)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._dataset._check(state)
        self._go_to(state["epoch"], range(state["batch"], state["end"]))


def _worker() -> tuple[int, int]:
    """This worker's number, and how many the rank has."""
    info = get_worker_info()
    if info and info.num_workers > _MAX_WORKERS:
        raise ValueError(f"a DataLoader may have at most {_MAX_WORKERS} workers")
    return (info.id, info.num_workers) if info else (0, 1)


def _mixed(parts: list[pa.RecordBatch], order: Any) -> pa.Table:
    try:
        return pa.Table.from_batches(parts).take(order)
    except pa.ArrowInvalid as error:
        raise ValueError(f"the rows are too large to mix, so lower buffer_rows: {error}") from None
