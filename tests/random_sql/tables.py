"""The tables: few rows in several files, with few distinct values, so that rows meet and tie.

All have the columns `k` and `g`, for USING and NATURAL. Their other columns begin with the table's
name, and `t_id` is unique in table `t`.
"""

import math
import random
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa

from .scope import Column, Kind

ROWS = {"a": 20, "b": 14, "c": 7, "e": 0}
KEY_TYPES = {"a": pa.int32(), "b": pa.int64(), "c": pa.int32(), "e": pa.int64()}
NULL_SHARE = 0.18

TEXTS = ["", "a", "A", "ab", "a_b", "b", "é", "longer than twelve bytes"]
DECIMALS = ["0", "0.10", "0.30", "1", "-1.10", "2.50", "19.99", "-19.99", "99999.99"]
FLOATS = [0.0, -0.0, 0.25, 1.0, -1.5, 2.0, 3.0, 100.5, math.nan, math.inf]
DATES = ["1969-12-31", "2023-12-31", "2024-01-31", "2024-02-29", "2024-03-01", "9999-12-31"]
TIMESTAMPS = [
    "1969-12-31 23:59:59",
    "2024-01-31 00:00:00",
    "2024-02-29 12:30:00",
    "2024-03-01 00:00:00",
    "2024-03-01 06:00:00.5",
    "2025-06-01 18:00:00",
    "9999-12-31 00:00:00",
]
EDGES = [0, 1, -1, 2**31 - 1, -(2**31), 2**31, 2**53 + 1, 2**63 - 1]


def layout(table):
    """For each column but the unique one: its name, its kind, its type and its possible values."""
    decimal = pa.decimal128(20, 4) if table == "b" else pa.decimal128(10, 2)
    floating = pa.float32() if table == "c" else pa.float64()
    timestamps = [datetime.fromisoformat(text) for text in TIMESTAMPS]
    columns = [
        ("k", Kind.INTEGER, KEY_TYPES[table], range(6)),
        ("g", Kind.TEXT, pa.string(), TEXTS[:4]),
        (f"{table}_n", Kind.INTEGER, pa.int64(), range(-3, 9)),
        (f"{table}_dec", Kind.DECIMAL, decimal, [Decimal(text) for text in DECIMALS]),
        (f"{table}_f", Kind.FLOAT, floating, FLOATS),
        (f"{table}_s", Kind.TEXT, pa.string(), TEXTS),
        (f"{table}_ok", Kind.BOOLEAN, pa.bool_(), [True, False]),
        (f"{table}_day", Kind.DATE, pa.date32(), [date.fromisoformat(text) for text in DATES]),
        (f"{table}_at", Kind.TIMESTAMP, pa.timestamp("us"), timestamps),
    ]
    if table == "c":
        columns.append(("c_edge", Kind.INTEGER, pa.int64(), EDGES))
    return columns


def columns_of(table, alias):
    """The unique column comes first."""
    unique = Column(f"{table}_id", Kind.INTEGER, alias)
    return [unique, *(Column(name, kind, alias) for name, kind, _, _ in layout(table))]


def pick_table(dice):
    return dice.choices(list(ROWS), weights=[10, 10, 8, 1])[0]


def write_tables(lake, seed):
    draw = random.Random(seed)
    for table, rows in ROWS.items():
        columns = {f"{table}_id": pa.array(draw.sample(range(rows), rows), pa.int64())}
        for name, _, data_type, values in layout(table):
            cells = [
                None if draw.random() < NULL_SHARE else draw.choice(values) for _ in range(rows)
            ]
            columns[name] = pa.array(cells, data_type)
        lake.table(table, files=3, **columns)
