"""The first rows of a result as text for a terminal, and as HTML for a notebook.

Names and values are the user's data, so neither control characters nor markup get through.
"""

import html
import unicodedata

import pyarrow as pa

SHOWN_ROWS = 20
_CELL_CHARACTERS = 48


def printable(text: str) -> str:
    return "".join(it if it.isprintable() else repr(it)[1:-1] for it in text)


def plan_text(plan: str) -> str:
    return "\n".join(map(printable, plan.rstrip("\n").split("\n")))


def plan_html(plan: str) -> str:
    return f"<pre>{html.escape(plan_text(plan))}</pre>"


def table_text(table: pa.Table, is_whole: bool) -> str:
    columns = []
    for field, cells in zip(table.schema, _columns(table), strict=True):
        width = max(map(_width, cells))
        padded = [_pad(cell, width, _is_number(field.type)) for cell in cells]
        columns.append([*padded[:2], "─" * width, *padded[2:]])
    lines = ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
    return "\n".join([*lines, _count(table, is_whole)])


def table_html(table: pa.Table, is_whole: bool) -> str:
    rows = []
    for place, row in enumerate(zip(*_columns(table), strict=True)):
        tag = "th" if place == 0 else "td"
        cells = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        rows.append(f"<tr>{cells}</tr>")
    head = "".join(rows[:2])
    body = "".join(rows[2:])
    count = _count(table, is_whole)
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{count}</p>"


def _columns(table: pa.Table) -> list[list[str]]:
    """Each has its name, its type, and then its values."""
    shown = table.slice(0, SHOWN_ROWS)
    return [
        [_shortened(text) for text in [field.name, str(field.type), *map(_value, values)]]
        for field, values in zip(shown.schema, shown.columns, strict=True)
    ]


def _value(scalar: pa.Scalar) -> str:
    if not scalar.is_valid:
        return "NULL"
    try:
        return str(scalar.as_py())
    except (ValueError, OverflowError):
        # Python's own types lack nanoseconds, and years after 9999.
        return " ".join(pa.repeat(scalar, 1).to_string().strip()[1:-1].split())


def _shortened(text: str) -> str:
    text = printable(text[: _CELL_CHARACTERS + 1])
    return text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 1] + "…"


def _is_number(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def _width(text: str) -> int:
    spacing = (it for it in text if not unicodedata.combining(it))
    return sum(2 if unicodedata.east_asian_width(it) in "WF" else 1 for it in spacing)


def _pad(text: str, width: int, to_the_right: bool) -> str:
    padding = " " * (width - _width(text))
    return padding + text if to_the_right else text + padding


def _count(table: pa.Table, is_whole: bool) -> str:
    if not is_whole:
        return f"(the first {SHOWN_ROWS} of at least {table.num_rows:,} rows)"
    if table.num_rows > SHOWN_ROWS:
        return f"(the first {SHOWN_ROWS} of {table.num_rows:,} rows)"
    return "(1 row)" if table.num_rows == 1 else f"({table.num_rows} rows)"
