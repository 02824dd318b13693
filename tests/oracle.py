"""A lake whose comparison with DuckDB allows for NaN and for the last digits of an average."""

import json

from random_sql.compare import plain_rows, same_row
from sql_cases import Lake


class Oracle(Lake):
    def register(self, name):
        """DuckDB holds the rows in memory, so that no file's statistics can mislead it."""
        super().register(name)
        self.duckdb.sql(f"DROP VIEW {name}")
        self.duckdb.sql(f"CREATE TABLE {name} AS FROM '{self.folder / name}/*.parquet'")

    def agrees(self, sql, ordered=False):
        """Requires DuckDB's rows, under the session's settings as they are."""
        found = plain_rows(self.run(sql), ordered)
        wanted = plain_rows(self.duckdb.sql(sql).to_arrow_table(), ordered)
        # pytest would take minutes to show how two long lists differ.
        wrong = [pair for pair in zip(found, wanted, strict=False) if not same_row(*pair)]
        assert (len(found), wrong[:3]) == (len(wanted), []), sql

    def agrees_however_joined(self, sql):
        for how in ["partitioned", "automatic"]:
            self.run(f"SET flightx.join_distribution = '{how}'")
            self.agrees(sql)

    def explain(self, sql, options=""):
        return self.run(f"EXPLAIN {options} {sql}")["plan"][0].as_py()

    def analyzed_operators(self, sql):
        report = json.loads(self.explain(sql, "(ANALYZE, FORMAT JSON)"))
        return [each for fragment in report["fragments"] for each in walk(fragment["plan"])]


def walk(operator):
    yield operator
    for child in operator["children"]:
        yield from walk(child)
