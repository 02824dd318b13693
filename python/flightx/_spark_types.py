"""Arrow's types as Spark takes them. No value changes: one that would is an error.

Spark has no unsigned integers, so each becomes the next wider type, as in Spark's own reader of
Parquet. Its times count microseconds, and it has no time of day.
"""

import pyarrow as pa

from ._errors import Error
from ._values import with_leaves

_MAX_DECIMAL_DIGITS = 38
_WIDER = [
    (pa.types.is_uint8, pa.int16()),
    (pa.types.is_uint16, pa.int32()),
    (pa.types.is_uint32, pa.int64()),
    (pa.types.is_uint64, pa.decimal128(20, 0)),
    (pa.types.is_float16, pa.float32()),
    (pa.types.is_date64, pa.date32()),
    (pa.types.is_duration, pa.duration("us")),
    (pa.types.is_time, pa.string()),
    (pa.types.is_large_string, pa.string()),
    (pa.types.is_large_binary, pa.binary()),
    (pa.types.is_fixed_size_binary, pa.binary()),
]


def schema_for_spark(schema: pa.Schema) -> pa.Schema:
    fields = []
    for field in schema:
        try:
            fields.append(pa.field(field.name, _with_plain_lists(with_leaves(field.type, _leaf))))
        except TypeError as error:
            message = f"the column '{field.name}' has the type {error}, which Spark lacks: cast it"
            raise TypeError(message) from None
    return pa.schema(fields)


def _leaf(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return with_leaves(kind.storage_type, _leaf)
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", "UTC" if kind.tz else None)
    if pa.types.is_decimal(kind):
        digits = kind.precision - min(kind.scale, 0)
        if digits > _MAX_DECIMAL_DIGITS:
            raise TypeError(kind)
        return pa.decimal128(digits, max(kind.scale, 0))
    if pa.types.is_interval(kind) or pa.types.is_union(kind):
        raise TypeError(kind)
    return next((wider for is_kind, wider in _WIDER if is_kind(kind)), kind)


def _with_plain_lists(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct((it.name, _with_plain_lists(it.type)) for it in kind)
    if pa.types.is_map(kind):
        return pa.map_(_with_plain_lists(kind.key_type), _with_plain_lists(kind.item_type))
    if pa.types.is_nested(kind):
        return pa.list_(_with_plain_lists(kind.value_type))
    return kind


def batch_for_spark(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    columns = []
    for column, field in zip(batch.columns, schema, strict=True):
        try:
            columns.append(column.cast(field.type))
        except pa.ArrowInvalid as error:
            message = (
                f"Spark cannot hold the column '{field.name}', so cast it in the query: {error}"
            )
            raise Error(message, "INVALID_ARGUMENT") from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)
