"""What a result, a shard and a set of shards share: the ways to read their rows."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ._errors import needs_extra

if TYPE_CHECKING:
    import pandas
    import polars

Batches = Generator[pa.RecordBatch, None, None]


class Rows(ABC):
    schema: pa.Schema

    @abstractmethod
    def _batches(self) -> Batches:
        """Nothing is read before the first batch is asked for."""

    def to_arrow(self) -> pa.Table:
        """All rows, in memory."""
        with closing(self._batches()) as batches:
            return pa.Table.from_batches(list(batches), self.schema)

    def to_pandas(self, **options: Any) -> "pandas.DataFrame":
        """`options` are those of `pyarrow.Table.to_pandas`."""
        with needs_extra("pandas"):
            import pandas  # noqa: F401
        frame: pandas.DataFrame = self.to_arrow().to_pandas(**options)
        return frame

    def to_polars(self) -> "polars.DataFrame":
        with needs_extra("polars"):
            import polars
        return polars.DataFrame(self.to_arrow())

    def to_reader(self) -> pa.RecordBatchReader:
        """The rows as they arrive."""
        return pa.RecordBatchReader.from_batches(self.schema, self._batches())

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_reader().__arrow_c_stream__(requested_schema)
