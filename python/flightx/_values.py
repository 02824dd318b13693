"""Python's values as Arrow's: the parameters of a statement, and the rows of an upload."""

import datetime
import decimal
import enum
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

import pyarrow as pa

from ._rows import Rows

_MESSAGE_BYTES = 2 << 20
# Those of numpy, pandas and Polars, which need not be installed.
_COLUMN_TYPES = ("ndarray", "Series", "Index")


def parameter_row(parameters: Iterable[object] | None) -> pa.RecordBatch | None:
    if parameters is None:
        return None
    if isinstance(parameters, str | bytes | Mapping | Set) or not isinstance(parameters, Iterable):
        kind = type(parameters).__name__
        raise TypeError(f"parameters are a list, with a value for each ? or $n, and not a {kind}")
    columns = {}
    for number, value in enumerate(parameters, 1):
        try:
            columns[f"${number}"] = _one_value(value)
        except (pa.ArrowException, OverflowError, TypeError) as error:
            kind = type(value).__name__
            raise TypeError(f"parameter {number} ({kind}) has no SQL type: {error}") from None
    return pa.record_batch(columns) if columns else None


def _one_value(value: Any) -> pa.Array:
    if isinstance(value, pa.Scalar):
        return pa.repeat(value, 1)
    if pandas := sys.modules.get("pandas"):
        if value is pandas.NA or value is pandas.NaT:
            return pa.nulls(1)
        # pyarrow would drop the nanoseconds.
        if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
            return pa.array(pandas.Series([value]))
    if type(value).__name__ in ("datetime64", "timedelta64"):
        # Arrow has only these units, and numpy gives the others as Python's own types.
        if value.dtype.name.endswith(("[s]", "[ms]", "[us]", "[ns]")):
            return pa.array(value.reshape(1))
        value = value.item()
    if isinstance(value, Mapping) and not all(isinstance(key, str) for key in value):
        keys, items = pa.array(_plain(list(value))), pa.array(_plain(list(value.values())))
        return pa.MapArray.from_arrays([0, len(value)], keys, items)
    return pa.array([_plain(value)])


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, uuid.UUID | os.PathLike):
        return str(value)
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        return decimal.Decimal(value)
    if isinstance(value, datetime.time) and value.tzinfo:
        raise TypeError("a time of day cannot have a zone")
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value.to_pylist()
    if type(value).__name__ == "ndarray" and not value.ndim:
        return value[()]
    if isinstance(value, list | tuple | range | Set) or type(value).__name__ in _COLUMN_TYPES:
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value


def batches_of(data: Any) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    if isinstance(data, Rows):
        return data.schema, data._batches()
    if isinstance(data, pa.RecordBatchReader):
        return data.schema, data
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        data = from_pandas(data)
    elif isinstance(data, Mapping):
        data = pa.table(dict(data))
    elif not hasattr(data, "__arrow_c_stream__") and hasattr(data, "__arrow_c_array__"):
        data = pa.record_batch(data)
    if not hasattr(data, "__arrow_c_stream__"):
        raise TypeError(
            f"cannot upload a {type(data).__name__}: give a table or a frame with "
            "__arrow_c_stream__, or a dict of columns"
        )
    try:
        reader = pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid as error:
        raise TypeError(f"cannot upload a {type(data).__name__} as a table: {error}") from None
    return reader.schema, reader


def from_pandas(frame: Any) -> pa.Table:
    """An index becomes a column only if it has a name."""
    named_levels = [name for name in frame.index.names if name not in [None, *frame.columns]]
    if named_levels:
        frame = frame.reset_index(named_levels)
    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()


def with_leaves(kind: pa.DataType, leaf: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """`kind`, with what `leaf` makes of each type inside it that is not nested."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(with_leaves(field.type, leaf))

    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_list(kind):
        return pa.list_(inner(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), kind.list_size)
    return leaf(kind)


def without_views(schema: pa.Schema) -> pa.Schema:
    """Each slice of a view would be sent with the text of the whole column."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}

    def leaf(kind: pa.DataType) -> pa.DataType:
        return next((to for view, to in plain.items() if kind == view), kind)

    return pa.schema([it.with_type(with_leaves(it.type, leaf)) for it in schema], schema.metadata)


def messages(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """The rows as `schema` has them, in batches that are small enough to send."""
    for batch in batches:
        yield from _halved(batch if batch.schema.equals(schema) else batch.cast(schema))


def _halved(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    # A dictionary is sent once, however many slices use it.
    columns = (it.indices if pa.types.is_dictionary(it.type) else it for it in batch.columns)
    size = sum(column.nbytes for column in columns)
    if size <= _MESSAGE_BYTES or batch.num_rows <= 1:
        yield batch
    else:
        half = batch.num_rows // 2
        yield from _halved(batch.slice(0, half))
        yield from _halved(batch.slice(half))
