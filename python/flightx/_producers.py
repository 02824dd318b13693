"""How the tasks of Ray, Spark and Dask write into an exchange.

Each task is a numbered producer, whose rows count only when it commits, and only once. So a task
may die, be retried, or race a copy of itself.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from . import _text, _values
from ._connection import Connection
from ._errors import Error
from ._flight import Address
from ._forks import new_client
from ._shards import Shards
from ._text import OptionValue

MAX_PRODUCERS = 4096


@dataclass(frozen=True)
class Inlet:
    """What a task needs in order to write."""

    address: Address
    name: str

    def write(self, producer: int, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        """Returns the rows of the attempt that counts."""
        schema = _values.without_views(schema).remove_metadata()
        path = (self.name, str(producer))
        answer = new_client(self.address).upload(path, schema, _values.messages(batches, schema))
        return int(json.loads(answer)["rows"])


def fill(
    connection: Connection,
    producers: int,
    run_tasks: Callable[[Inlet], object],
    partitioning: str,
    name: str | None,
    options: dict[str, OptionValue],
) -> Shards:
    """Makes an exchange, which is dropped again unless `run_tasks` has every producer commit."""
    if not isinstance(connection, Connection):
        raise TypeError(f"expected a flightx.Connection, not {type(connection).__name__}")
    fixed: dict[str, OptionValue] = {"producers": producers, "commit": True}
    if given := sorted(fixed.keys() & {option.lower() for option in options}):
        raise TypeError(f"the option {given[0]} cannot be set here")
    _text.whole_number("producers", producers, 1)
    exchange = connection._create_exchange(name, partitioning, options | fixed)
    try:
        run_tasks(Inlet(exchange.address, exchange.name))
        return connection._shards_of(exchange)
    except BaseException:
        with suppress(Error):
            exchange.drop()
        raise


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """One that fits the parts of a frame, some of which may have only NULLs in a column."""
    known = [schema.remove_metadata() for schema in schemas if schema]
    if not known:
        raise ValueError("there are no columns to write")
    return pa.unify_schemas(known, promote_options="permissive")


def conformed(table: pa.Table, schema: pa.Schema) -> list[pa.RecordBatch]:
    """The batches of `table`, with the columns of `schema`. Those that it lacks are NULL."""
    columns = [
        table[field.name].cast(field.type)
        if field.name in table.column_names and table.num_rows
        else pa.nulls(table.num_rows, field.type)
        for field in schema
    ]
    return list(pa.Table.from_arrays(columns, schema=schema).to_batches())
