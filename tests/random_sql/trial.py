"""Runs one query on both engines, and judges the answers."""

import re
from dataclasses import dataclass
from enum import Enum

import duckdb
import pyarrow as pa
import pyarrow.flight as flight
from support import execute

from .compare import plain_rows, same_rows
from .queries import Query

OVERFLOW = re.compile("overflow|out of range", re.IGNORECASE)
QUERY_SECONDS = 60


class Verdict(Enum):
    AGREED = "agreed"
    OVERFLOWED = "overflowed"
    # DuckDB refused the query, or gave other rows without its optimiser.
    NO_ORACLE = "without an oracle"
    WRONG_ROWS = "wrong rows"
    # flightx gave other rows, or an error, with the joins in their written order.
    ORDER_MATTERS = "changed by the order of joins"
    ERROR = "errors"


@dataclass(frozen=True)
class Outcome:
    number: int
    query: Query
    verdict: Verdict
    # Rows, or the text of an error. Kept only where the engines did not agree.
    flightx: list | str = ""
    # DuckDB's, or for ORDER_MATTERS those of the written order.
    expected: list | str = ""


class Engines:
    """A session of each engine, for one thread."""

    def __init__(self, server, lake):
        self.client = server.connect()
        self.run("SET flightx.min_split_size = 0")
        self.lake = lake
        self.open_duckdb()

    def open_duckdb(self):
        """With the tables in memory, so that no file's statistics can mislead the oracle."""
        self.duckdb = duckdb.connect(config={"threads": 1})
        self.duckdb.execute("SET default_null_order = 'nulls_last_on_asc_first_on_desc'")
        self.duckdb.execute("SET integer_division = true")
        for name in self.lake.names:
            files = self.lake.folder / name / "*.parquet"
            self.duckdb.execute(f"CREATE TABLE {name} AS FROM '{files}'")

    def close(self):
        self.client.close()
        self.duckdb.close()

    def run(self, sql):
        return execute(self.client, sql, flight.FlightCallOptions(timeout=QUERY_SECONDS))

    def ask_flightx(self, query):
        try:
            self.run(f"SET flightx.join_distribution = '{query.join_distribution}'")
            return plain_rows(self.run(query.sql), query.is_ordered)
        except (flight.FlightError, pa.ArrowException, OSError) as error:
            return str(error).split(". Detail: ")[0].split(". gRPC client debug")[0]

    def ask_flightx_as_written(self, query):
        self.run("SET datafusion.optimizer.join_reordering = false")
        answer = self.ask_flightx(query)
        self.run("SET datafusion.optimizer.join_reordering = true")
        return answer

    def ask_duckdb(self, query):
        try:
            return plain_rows(self.duckdb.sql(query.sql).to_arrow_table(), query.is_ordered)
        except (duckdb.InternalException, duckdb.FatalException) as error:
            # The database may refuse every query after one of these.
            self.open_duckdb()
            return str(error)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            return str(error)

    def ask_duckdb_unoptimised(self, query):
        self.duckdb.execute("PRAGMA disable_optimizer")
        answer = self.ask_duckdb(query)
        self.duckdb.execute("PRAGMA enable_optimizer")
        return answer

    def judge(self, number, query):
        """The order of joins must not matter, even where DuckDB is no oracle."""
        ours = self.ask_flightx(query)
        outcome = self.against_duckdb(number, query, ours)
        if (
            not query.has_join_order
            or isinstance(ours, str)
            or outcome.verdict == Verdict.WRONG_ROWS
        ):
            return outcome
        written = self.ask_flightx_as_written(query)
        # The order decides which rows an expression meets, and so whether it overflows.
        is_fine = OVERFLOW.search(written) if isinstance(written, str) else same_rows(ours, written)
        return outcome if is_fine else Outcome(number, query, Verdict.ORDER_MATTERS, ours, written)

    def against_duckdb(self, number, query, ours):
        theirs = self.ask_duckdb(query)
        if isinstance(theirs, str):
            verdict = Verdict.OVERFLOWED if OVERFLOW.search(theirs) else Verdict.NO_ORACLE
            return Outcome(number, query, verdict, expected=theirs)
        if isinstance(ours, str):
            verdict = Verdict.OVERFLOWED if OVERFLOW.search(ours) else Verdict.ERROR
        elif same_rows(ours, theirs):
            return Outcome(number, query, Verdict.AGREED)
        else:
            again = self.ask_duckdb_unoptimised(query)
            is_in_doubt = not isinstance(again, str) and not same_rows(again, theirs)
            verdict = Verdict.NO_ORACLE if is_in_doubt else Verdict.WRONG_ROWS
        return Outcome(number, query, verdict, ours, theirs)
