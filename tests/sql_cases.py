"""Runs SQL on three workers over tables that a test writes, and compares the rows."""

import json

import duckdb
import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from support import execute

JOINS = ["automatic", "partitioned"]


class Lake:
    """A folder of tables, known under the same names to a session of flightx and to DuckDB."""

    def __init__(self, server, folder):
        self.folder, self.client, self.names = folder, server.connect(), []
        self.run("SET flightx.min_split_size = 0")
        self.duckdb = duckdb.connect()
        self.duckdb.sql("SET default_null_order = 'nulls_last_on_asc_first_on_desc'")
        self.duckdb.sql("SET integer_division = true")

    def table(self, name, /, files=3, **columns):
        rows = pa.table(columns)
        step = max(1, -(-len(rows) // files))
        (self.folder / name).mkdir()
        for start in range(0, max(1, len(rows)), step):
            pq.write_table(rows.slice(start, step), self.folder / name / f"{start}.parquet")
        self.register(name)

    def register(self, name):
        """For a folder whose files the test has written itself."""
        path = self.folder / name
        self.run(f"CREATE EXTERNAL TABLE {name} STORED AS PARQUET LOCATION '{path}'")
        self.names.append(name)
        self.duckdb.sql(f"CREATE VIEW {name} AS FROM read_parquet('{path}/*', union_by_name=true)")

    def run(self, sql):
        return execute(self.client, sql)

    def rows(self, sql):
        return tuples(self.run(sql))

    def expect(self, sql, *rows, ordered=False):
        """A row of one column may be given as its bare value."""
        wanted = [row if isinstance(row, tuple) else (row,) for row in rows]
        arrange = list if ordered else lambda rows: sorted(rows, key=sort_key)
        for joins in JOINS if " JOIN " in sql or sql.count("SELECT") > 1 else JOINS[:1]:
            self.run(f"SET flightx.join_distribution = '{joins}'")
            assert arrange(self.rows(sql)) == arrange(wanted), f"{joins}: {sql}"

    def agrees(self, sql, ordered=False):
        """Requires DuckDB's rows."""
        self.expect(sql, *tuples(self.duckdb.sql(sql).to_arrow_table()), ordered=ordered)

    def error(self, sql):
        with pytest.raises((flight.FlightError, pa.ArrowException)) as raised:
            self.run(sql)
        return str(raised.value).split(". Detail: ")[0].split(". gRPC client debug")[0]

    def warnings(self, sql):
        """Those that come with the statement's answer, as one text."""
        info = self.client.get_flight_info(flight.FlightDescriptor.for_command(sql))
        for endpoint in info.endpoints:
            self.client.do_get(endpoint.ticket).read_all()
        return "\n".join(json.loads(info.app_metadata).get("warnings", []))

    def close(self):
        for name in self.names:
            self.run(f"DROP TABLE IF EXISTS {name}")
        self.client.close()


def tuples(table):
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def sort_key(row):
    """Equal numbers of different types sort alike."""

    def key(value):
        try:
            return (0, float(value), "") if value == value else (1, 0, "")
        except (TypeError, ValueError):
            return (2, 0, repr(value))

    return [key(value) for value in row]
