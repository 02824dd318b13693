"""Compares two results by their values, whatever types each engine chose for them."""

import math
from decimal import Decimal

import pyarrow as pa

NANOS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
NANOS_PER_DAY = 86_400 * NANOS["s"]


def plain_rows(table, is_ordered):
    rows = list(zip(*map(plain_values, table.columns), strict=True))
    return rows if is_ordered else sorted(rows, key=lambda row: [sort_key(v) for v in row])


def plain_values(column):
    """Times and intervals become nanoseconds, since Python's own types end with the year 9999."""
    data_type = column.type
    if pa.types.is_date32(data_type):
        return scaled(column.cast(pa.int32()), NANOS_PER_DAY)
    if pa.types.is_timestamp(data_type) or pa.types.is_duration(data_type):
        return scaled(column.cast(pa.int64()), NANOS[data_type.unit])
    if pa.types.is_interval(data_type):
        return [
            span and (30 * span.months + span.days) * NANOS_PER_DAY + span.nanoseconds
            for span in column.to_pylist()
        ]
    return column.to_pylist()


def scaled(integers, factor):
    return [None if value is None else value * factor for value in integers.to_pylist()]


def sort_key(value):
    if value is None:
        return (2, 0)
    return (0, value) if value == value else (1, 0)


def same_rows(ours, theirs):
    return len(ours) == len(theirs) and all(map(same_row, ours, theirs))


def same_row(ours, theirs):
    return len(ours) == len(theirs) and all(map(same_value, ours, theirs))


def same_value(ours, theirs):
    if ours == theirs:
        return True
    if not all(isinstance(value, int | float | Decimal) for value in (ours, theirs)):
        return False
    if not any(isinstance(value, float) for value in (ours, theirs)):
        return False
    if math.isnan(ours) or math.isnan(theirs):
        return math.isnan(ours) and math.isnan(theirs)
    # DuckDB divides decimals as doubles, and flightx keeps a fixed number of places.
    last_place = 10.0 ** ours.as_tuple().exponent if isinstance(ours, Decimal) else 0
    return math.isclose(ours, theirs, rel_tol=1e-6, abs_tol=min(last_place, 1e-4))
