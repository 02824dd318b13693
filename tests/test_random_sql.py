"""Random queries on three workers, with DuckDB as the oracle. `random_sql/` makes and judges them.

A query that joins three tables or more must also give the same rows without join reordering.

FLIGHTX_RANDOM_QUERIES sets their number, and FLIGHTX_RANDOM_SEED decides them and the tables. A
query depends only on the seed and its own number, so a longer run begins with a shorter one.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from random_sql.queries import random_query
from random_sql.report import report, summary
from random_sql.tables import write_tables
from random_sql.trial import Engines, Verdict

QUERIES = int(os.environ.get("FLIGHTX_RANDOM_QUERIES", "300"))
SEED = int(os.environ.get("FLIGHTX_RANDOM_SEED", "1"))
CLIENTS = 2


def test_random_queries_agree_with_duckdb(sql_server, lake):
    write_tables(lake, SEED)

    def run_share(client):
        with closing(Engines(sql_server, lake)) as engines:
            numbers = range(client, QUERIES, CLIENTS)
            return [engines.judge(n, random_query(f"{SEED}/{n}")) for n in numbers]

    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = [outcome for share in pool.map(run_share, range(CLIENTS)) for outcome in share]

    def judged(*verdicts):
        return [outcome for outcome in outcomes if outcome.verdict in verdicts]

    failures = judged(Verdict.WRONG_ROWS, Verdict.ORDER_MATTERS, Verdict.ERROR)
    unjudged = judged(Verdict.OVERFLOWED, Verdict.NO_ORACLE)
    print(f"{summary(outcomes)}. The tables are in {lake.folder}")
    print(report(failures, SEED))
    print(f"\nNot counted as failures:\n{report(unjudged, SEED)}")
    assert len(failures) == 0, summary(outcomes)
    assert len(unjudged) <= 5 + QUERIES // 10, "too few queries were compared"
