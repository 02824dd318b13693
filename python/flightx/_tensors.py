"""A batch of Arrow columns as a dict of tensors. A column's type alone decides its form."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

# torch has few operators for its unsigned types above 8 bits, and no decimals.
_WIDER = [
    (pa.types.is_uint16, pa.int32()),
    (pa.types.is_uint32, pa.int64()),
    (pa.types.is_uint64, pa.int64()),
    (pa.types.is_decimal, pa.float64()),
]


def to_tensors(batch: pa.RecordBatch) -> dict[str, Any]:
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns[name] = _convert(column)
        except ValueError as error:
            raise ValueError(f"the column '{name}' cannot become a tensor: {error}") from None
    return columns


def _convert(column: pa.Array) -> Any:
    if isinstance(column, pa.FixedShapeTensorArray) and not column.null_count:
        return torch.from_numpy(np.array(column.to_numpy_ndarray()))
    if isinstance(column, pa.ExtensionArray) and _is_dense(column.type.storage_type):
        column = column.storage
    if _is_dense(column.type):
        return _tensor(column)
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if is_list and _is_dense(column.type.value_type):
        lengths = column.value_lengths().to_pylist()
        rows = _tensor(column.flatten()).split([length or 0 for length in lengths])
        return [None if n is None else row for n, row in zip(lengths, rows, strict=True)]
    return column.to_pylist()


def _is_dense(kind: pa.DataType) -> bool:
    if pa.types.is_fixed_size_list(kind):
        return _is_dense(kind.value_type)
    tests = [pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal]
    return any(is_kind(kind) for is_kind in tests)


def _tensor(column: pa.Array) -> torch.Tensor:
    if pa.types.is_fixed_size_list(column.type) and not column.null_count:
        items = _tensor(column.flatten())
        return items.reshape(len(column), column.type.list_size, *items.shape[1:])
    for is_kind, wider in _WIDER:
        if is_kind(column.type):
            column = column.cast(wider)
    if column.null_count and not pa.types.is_floating(column.type):
        raise ValueError("it has NULLs; use coalesce() in the query, or cast it to DOUBLE for NaN")
    # A copy, since Arrow's memory is read-only, and a view would keep the whole window alive.
    return torch.from_numpy(np.array(column.to_numpy(zero_copy_only=False)))
