"""Dask DataFrames from shards, and shards from Dask DataFrames: a task for each partition."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from . import _producers, _text, _values
from ._connection import Connection
from ._errors import needs_extra
from ._shards import Shard, Shards, listed

with needs_extra("dask"):
    import dask.dataframe as dd
    import pandas as pd
    from dask.base import compute
    from dask.delayed import delayed

__all__ = ["read", "write"]


def read(shards: Shard | Iterable[Shard]) -> dd.DataFrame:
    """A DataFrame with a partition for each shard."""
    parts = [_Part(shard) for shard in listed(shards)]
    meta = _to_pandas(pa.Table.from_batches([], parts[0].shard.schema))
    frame: dd.DataFrame = dd.from_map(_load, parts, meta=meta, label="flightx")
    return frame


class _Part:
    """Hides from Dask that a shard can be iterated."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard


def _load(part: _Part) -> pd.DataFrame:
    return _to_pandas(part.shard.to_arrow())


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    frame: pd.DataFrame = table.to_pandas(types_mapper=_dtype, ignore_metadata=True)
    return frame


def _dtype(kind: pa.DataType) -> Any:
    """The same for every partition, with NULLs or without. Dask would turn objects into text."""
    if pa.types.is_floating(kind) or pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return None
    if pa.types.is_integer(kind):
        sign = "U" if pa.types.is_unsigned_integer(kind) else ""
        return pd.api.types.pandas_dtype(f"{sign}Int{kind.bit_width}")
    if pa.types.is_boolean(kind):
        return pd.BooleanDtype()
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return pd.StringDtype("pyarrow")
    return pd.ArrowDtype(kind)


def write(
    frame: dd.DataFrame,
    connection: Connection,
    *,
    into: int,
    by: _text.Keys = None,
    shuffle: bool = False,
    seed: int | None = None,
    name: str | None = None,
    **options: _text.OptionValue,
) -> Shards:
    """Computes `frame` into a new exchange. The keywords are those of `Connection.exchange`."""
    partitioning = _text.partitioning(into, by, shuffle, seed)
    if frame.npartitions > _producers.MAX_PRODUCERS:
        frame = frame.repartition(npartitions=_producers.MAX_PRODUCERS)
    parts = frame.to_delayed()
    schema = _schema_of(frame, parts)

    def run_tasks(inlet: _producers.Inlet) -> None:
        store = delayed(_store, pure=False)
        compute(*(store(part, inlet, number, schema) for number, part in enumerate(parts)))

    return _producers.fill(connection, len(parts), run_tasks, partitioning, name, options)


def _schema_of(frame: dd.DataFrame, parts: list[Any]) -> pa.Schema:
    """Only values tell the type of objects and categories, and that costs a pass over the frame."""
    schema = _schema_of_part(frame._meta)
    has_objects = any(pd.api.types.is_object_dtype(dtype) for dtype in frame.dtypes)
    has_categories = any(isinstance(dtype, pd.CategoricalDtype) for dtype in frame.dtypes)
    if not has_objects and not has_categories:
        return schema
    found = compute(*map(delayed(_schema_of_part), parts))
    return _producers.common_schema(found)


def _schema_of_part(part: pd.DataFrame) -> pa.Schema:
    """Partitions may each have categories of their own, so those become their values."""
    fields = _values.from_pandas(part).schema
    is_coded = pa.types.is_dictionary
    return pa.schema(it.with_type(it.type.value_type) if is_coded(it.type) else it for it in fields)


def _store(part: pd.DataFrame, inlet: _producers.Inlet, number: int, schema: pa.Schema) -> int:
    return inlet.write(number, schema, _producers.conformed(_values.from_pandas(part), schema))
