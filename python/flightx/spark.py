"""Spark DataFrames from shards, and shards from Spark DataFrames: a task for each partition.

Rows cross as Arrow batches. It needs Spark 4, with this package on the executors too.
"""

import base64
import pickle
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa

from . import _producers, _text
from ._connection import Connection
from ._errors import needs_extra
from ._shards import Shard, Shards, listed
from ._spark_types import batch_for_spark, schema_for_spark

with needs_extra("spark"):
    from pyspark import TaskContext
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
    from pyspark.sql.pandas.types import from_arrow_schema
    from pyspark.sql.types import StructType

__all__ = ["read", "write"]

# Spark hides an option from its plans and logs if the name has "token" or "secret" in it.
_OPTION = "shards_with_secret_token"
_registered: "weakref.WeakSet[SparkSession]" = weakref.WeakSet()


def read(spark: SparkSession, shards: Shard | Iterable[Shard]) -> DataFrame:
    """A DataFrame with a partition for each shard."""
    found = listed(shards)
    schema = from_arrow_schema(schema_for_spark(found[0].schema), prefer_timestamp_ntz=True)
    if spark not in _registered:
        spark.dataSource.register(_Source)
        _registered.add(spark)
    encoded = base64.b64encode(pickle.dumps(found)).decode()
    return spark.read.format(_Source.name()).schema(schema).option(_OPTION, encoded).load()


class _Source(DataSource):
    @classmethod
    def name(cls) -> str:
        return "flightx"

    def reader(self, schema: StructType) -> DataSourceReader:
        return _Reader(pickle.loads(base64.b64decode(self.options[_OPTION])))


class _Reader(DataSourceReader):
    def __init__(self, shards: list[Shard]) -> None:
        self._shards = shards

    def partitions(self) -> list[InputPartition]:
        return [InputPartition(place) for place in range(len(self._shards))]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        shard = self._shards[partition.value]
        schema = schema_for_spark(shard.schema)
        for batch in shard:
            yield batch_for_spark(batch, schema)


def write(
    frame: DataFrame,
    connection: Connection,
    *,
    into: int,
    by: _text.Keys = None,
    shuffle: bool = False,
    seed: int | None = None,
    name: str | None = None,
    producers: int = 256,
    **options: _text.OptionValue,
) -> Shards:
    """Runs `frame` into a new exchange. The other keywords are those of `Connection.exchange`.

    Spark decides on its partitions as it runs, so they are coalesced to at most `producers`.
    """
    partitioning = _text.partitioning(into, by, shuffle, seed)
    schema = frame.limit(0).toArrow().schema

    def run_tasks(inlet: _producers.Inlet) -> None:
        # Spark would take a dot in a column's name for a field of a struct.
        numbered = frame.toDF(*(f"c{place}" for place in range(len(schema))))
        store = partial(_store, inlet, schema)
        stored = numbered.coalesce(producers).mapInArrow(store, "producer int").collect()
        unused = set(range(producers)) - {row.producer for row in stored}
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda number: inlet.write(number, schema, []), unused))

    return _producers.fill(connection, producers, run_tasks, partitioning, name, options)


def _store(
    inlet: _producers.Inlet, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    task = TaskContext.get()
    assert task
    number = task.partitionId()
    inlet.write(number, schema, (batch.rename_columns(schema.names) for batch in batches))
    yield pa.record_batch({"producer": pa.array([number], pa.int32())})
