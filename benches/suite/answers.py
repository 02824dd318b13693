"""Whether two answers are the same."""

import math
from decimal import Decimal

import pyarrow as pa

Row = tuple[float | str, ...]
# Engines keep different numbers of decimals in an average or a quotient, six at the least.
BETWEEN_ENGINES = 2e-6
# The official answers are rounded to cents.
OFFICIAL = 0.00501
# Query 17 has 348406.02 for an exact 348406.054, within the 1% that the specification allows.
OFFICIAL_17 = 0.04


def rows(table: pa.Table) -> list[Row]:
    def cell(value: object) -> float | str:
        return float(value) if isinstance(value, int | float | Decimal) else str(value).strip()

    columns = [map(cell, column.to_pylist()) for column in table.columns]
    return list(zip(*columns, strict=True))


def difference(found: list[Row], expected: list[Row], tolerance: float) -> str | None:
    def same(a: float | str, b: float | str) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            return math.isclose(a, b, rel_tol=1e-13, abs_tol=tolerance)
        return a == b

    if len(found) != len(expected):
        return f"{len(found)} rows instead of {len(expected)}"
    for ours, theirs in zip(found, expected, strict=True):
        if len(ours) != len(theirs) or not all(map(same, ours, theirs)):
            return f"{ours} instead of {theirs}"
    return None


def disagreement(found: pa.Table, expected: pa.Table) -> str | None:
    """Ignores the order, since some queries leave that of ties open."""
    if found.equals(expected):
        return None
    return difference(sorted(rows(found)), sorted(rows(expected)), BETWEEN_ENGINES)


def against_official(number: int, table: pa.Table, answer: str) -> str | None:
    found = rows(table)
    if not found:
        return "no rows"
    kinds = [type(cell) for cell in found[0]]
    lines = [line.split("|") for line in answer.strip().splitlines()[1:]]
    expected = [
        tuple(kind(cell.strip()) for kind, cell in zip(kinds, line, strict=True)) for line in lines
    ]
    if number == 11:
        # The crate's copy of this answer has lost the last two digits of every key. The order
        # leaves ties open, so the values are compared in order and the rows as a set.
        found = [(float(key) // 100, value) for key, value in found]
        values = difference([row[1:] for row in found], [row[1:] for row in expected], OFFICIAL)
        return values or difference(sorted(found), sorted(expected), OFFICIAL)
    return difference(found, expected, OFFICIAL_17 if number == 17 else OFFICIAL)
