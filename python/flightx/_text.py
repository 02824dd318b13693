"""The text of CREATE EXCHANGE, from Python's arguments. Names and values are quoted here alone."""

import operator
import re
from collections.abc import Mapping, Sequence

Keys = str | Sequence[str] | None
OptionValue = str | int | bool


def quoted_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name is a str, not {type(name).__name__}")
    return '"' + name.replace('"', '""') + '"'


def whole_number(what: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{what} must be at least {least}, not {value}")
    return operator.index(value)


def partitioning(into: int, by: Keys, shuffle: bool, seed: int | None) -> str:
    into = whole_number("into", into, 1)
    if seed is not None and not shuffle:
        raise ValueError("a seed needs shuffle=True")
    if by is not None:
        keys = [by] if isinstance(by, str) else list(by)
        if shuffle:
            raise ValueError("by and shuffle each decide a row's shard, so give only one")
        if not keys:
            raise ValueError("by must name at least one column")
        return f"PARTITION BY HASH ({', '.join(map(quoted_name, keys))}) INTO {into}"
    words = [f"PARTITION EVENLY INTO {into}"]
    if shuffle:
        words.append("SHUFFLE")
    if seed is not None:
        words.append(f"SEED {whole_number('seed', seed, 0)}")
    return " ".join(words)


def create_exchange(name: str, partitioning: str, options: Mapping[str, OptionValue]) -> str:
    """Up to where AS would follow."""
    settings = (f"{quoted_name(key)} = {_literal(value)}" for key, value in options.items())
    return f"CREATE EXCHANGE {quoted_name(name)} {partitioning} WITH ({', '.join(settings)})"


def _literal(value: OptionValue) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return "'" + text.replace("'", "''") + "'"


def with_lines_shifted(message: str, lines: int) -> str:
    """An error's position in the user's query, which began after `lines` lines of ours."""

    def shift(found: re.Match[str]) -> str:
        line = int(found[1]) - lines
        return f" at Line: {line}, Column: {found[2]}" if line > 0 else ""

    return re.sub(r" at Line: (\d+), Column: (\d+)", shift, message)
