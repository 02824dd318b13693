"""EVENLY, SHUFFLE, RANGE and partitions by an expression, on the coordinator and on the workers."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from flights import ROWS, create, drop_all, refused
from homes import SCAN, Nodes, tables_of, write_big
from support import Cluster


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_big(tmp_path_factory.mktemp("partitionings"))


@pytest.fixture(scope="module")
def three_workers(folder):
    with Cluster() as cluster:
        yield cluster.serve("--workers", 3, "--data", folder, "--set", "min_split_size=0")


@pytest.fixture(params=["coordinator", "workers"])
def split(request, three_workers):
    """Makes an exchange, and returns its partitions."""

    def split(clause, query):
        info = create(three_workers, "x", clause, query, serve_from=request.param)
        try:
            return tables_of(three_workers, info)
        finally:
            three_workers.sql("DROP EXCHANGE x")

    yield split
    drop_all(three_workers)


def column(parts, name):
    return [part[name].to_pylist() for part in parts]


def assert_even(parts):
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.parametrize("shuffle", ["", "SHUFFLE", "SHUFFLE SEED 3"])
@pytest.mark.parametrize(("step", "count"), [(1, 7), (613, 16), (20_000, 9), (10**6, 3), (50, 1)])
def test_even_counts_differ_by_at_most_one(split, shuffle, step, count):
    query = f"SELECT id, k FROM big WHERE (id + 1) % {step} = 0"
    parts = split(f"PARTITION EVENLY INTO {count} {shuffle}", query)
    assert len(parts) == count and parts[0].column_names == ["id", "k"]
    assert_even(parts)
    assert sorted(sum(column(parts, "id"), [])) == list(range(step - 1, ROWS, step))


def test_a_shuffle_mixes_sorted_and_equal_rows(split):
    parts = split("PARTITION EVENLY INTO 4 SHUFFLE SEED 1", "SELECT id FROM big")
    for ids in column(parts, "id"):
        assert abs(np.mean(ids) / ROWS - 0.5) < 0.02
        assert abs(np.corrcoef(ids[:-1], ids[1:])[0, 1]) < 0.05
    parts = split("PARTITION EVENLY INTO 4 SHUFFLE SEED 1", "SELECT id * 2 / 65536 AS v FROM big")
    for labels in column(parts, "v"):
        assert 0.47 < np.mean(labels) < 0.53 and 0.47 < np.mean(np.diff(labels) != 0) < 0.53


def test_a_shuffle_depends_only_on_the_rows_and_the_seed(cluster, folder, three_workers):
    columns = "k, CAST(id % 5 AS VARCHAR) AS text, [k] AS list, k / 2.0 AS half, -k AS negative"
    query = f"SELECT {columns} FROM big WHERE id < 20000"

    def shards(server, seed, serve_from, query=query):
        clause = f"PARTITION EVENLY INTO 5 SHUFFLE SEED {seed}"
        parts = tables_of(server, create(server, "s", clause, query, serve_from=serve_from))
        server.sql("DROP EXCHANGE s")
        return parts

    one_worker = cluster.serve("--workers", 1, "--data", folder)
    wanted = shards(three_workers, 9, "workers")
    assert shards(three_workers, 9, "coordinator") == wanted
    assert shards(one_worker, 9, "workers") == wanted
    assert shards(one_worker, 9, "workers", query.replace("big", "(FROM big ORDER BY k)")) == wanted
    assert shards(three_workers, 10, "workers") != wanted


def test_a_shuffle_works_on_more_than_memory(cluster, folder):
    nodes = Nodes(cluster, folder, workers=2, worker_args=["--memory-limit", "48MiB"])
    query = f"{SCAN} UNION ALL {SCAN}"
    clause = "PARTITION EVENLY INTO 3 SHUFFLE SEED 1"
    parts = tables_of(nodes.server, create(nodes.server, "x", clause, query, serve_from="workers"))
    assert_even(parts)
    assert Counter(sum(column(parts, "id"), [])) == dict.fromkeys(range(ROWS), 2)


def test_a_shuffle_works_on_more_fingerprints_than_memory(cluster, tmp_path):
    rows = 1_200_000
    pq.write_table(pa.table({"id": np.arange(rows)}), tmp_path / "ids.parquet", 1 << 16)
    small = ["--memory-limit", "40MiB", "--set", "drivers=4", "--set", "min_split_size=0"]
    server = cluster.serve("--workers", 2, "--data", tmp_path, *small)
    clause = "PARTITION EVENLY INTO 2 SHUFFLE SEED 1 WITH (serve_from = 'workers')"
    server.sql(f"CREATE EXCHANGE x {clause} AS FROM ids")
    info = server.connect().get_flight_info(flight.FlightDescriptor.for_path("x"))
    parts = tables_of(server, info)
    assert_even(parts)
    assert np.array_equal(np.sort(pa.concat_tables(parts)["id"]), np.arange(rows))


@pytest.mark.parametrize("key", ["id", "id * id", "ln(id + 1)", "CAST(k AS VARCHAR)"])
def test_ranges_are_near_even_and_sorted_in_turn(split, key):
    parts = split("PARTITION BY RANGE (v) INTO 6", f"SELECT {key} AS v FROM big ORDER BY v")
    assert all(0.8 < len(part) * 6 / ROWS < 1.2 for part in parts)
    whole = sum(column(parts, "v"), [])
    assert len(whole) == ROWS and whole == sorted(whole)


def test_a_range_keeps_equal_keys_together_and_nulls_last(split):
    query = "SELECT nullif(k % 3, 0) AS a, CASE WHEN id % 2 = 0 THEN 0 ELSE k END AS b FROM big"
    parts = split("PARTITION BY RANGE (a, B) INTO 5", f"{query} ORDER BY a, b")
    keys = [list(zip(*column([it], "a"), *column([it], "b"), strict=True)) for it in parts]
    whole = sum(keys, [])
    assert whole == sorted(whole, key=lambda key: (key[0] is None, key[0], key[1]))
    assert sum(len(set(part)) for part in keys) == len(set(whole)) and len(whole) == ROWS
    assert not any(split("PARTITION BY RANGE (id) INTO 3", "SELECT id FROM big WHERE id < 0"))


def test_an_expression_names_the_partition(split):
    parts = split("PARTITION BY (K % 3 + 1) INTO 5", "SELECT id, k FROM big")
    assert [{k % 3 + 1 for k in keys} for keys in column(parts, "k")] == [
        set(),
        {1},
        {2},
        {3},
        set(),
    ]
    assert len(pa.concat_tables(parts)) == ROWS
    for value, words in [("k", "4"), ("-1", "-1"), ("nullif(k % 2, 1)", "NULL")]:
        with refused("ABORTED", "PARTITION BY", words):
            split(f"PARTITION BY ({value}) INTO 4", "SELECT k FROM big WHERE k < 5")


@pytest.mark.parametrize(
    ("clause", "query", "words"),
    [
        ("PARTITION BY (k * 1.5) INTO 2", SCAN, "a partition is an integer"),
        ("PARTITION BY (nope) INTO 2", SCAN, "nope"),
        ("PARTITION BY (sum(k)) INTO 2", SCAN, "one value for each row"),
        ("PARTITION BY (unnest([0, 1])) INTO 2", SCAN, "one value for each row"),
        ("PARTITION BY RANGE (kk) INTO 2", SCAN, "kk"),
        ("PARTITION BY HASH (kk) INTO 2", SCAN, "kk"),
        ("PARTITION BY RANGE (k) INTO 2", None, "needs AS"),
        ("PARTITION EVENLY INTO 2 SHUFFLE", f"{SCAN} ORDER BY id", "ORDER BY"),
        ("PARTITION EVENLY INTO 2 SHUFFLE SEED -1", SCAN, "a seed"),
        ("(a INT)", SCAN, "declares 1 column"),
        ("(a INT, A INT)", None, "twice"),
    ],
)
def test_a_wrong_clause_is_refused_and_leaves_nothing(split, three_workers, clause, query, words):
    with refused("INVALID_ARGUMENT", words):
        split(clause, query)
    assert not three_workers.sql("SHOW EXCHANGES")


def test_declared_types_put_equal_keys_in_one_partition(split):
    def keys(kind):
        query = f"SELECT DISTINCT CAST(k AS {kind}) FROM big"
        parts = split("(key BIGINT) PARTITION BY HASH (key) INTO 4", query)
        return [sorted(keys) for keys in column(parts, "key")]

    assert keys("INT") == keys("DOUBLE") == keys("DECIMAL(9, 2)")


@pytest.mark.parametrize("clause", ['HASH ("X")', 'RANGE ("X")', '("X")', 'HASH ("$key")'])
def test_a_key_is_the_column_of_its_exact_name(split, clause):
    query = 'SELECT value AS x, value % 2 AS "X", value % 2 AS "$key", 7 AS x2 FROM range(40)'
    parts = split(f"PARTITION BY {clause} INTO 3", query)
    assert parts[0].column_names == ["x", "X", "$key", "x2"]
    assert sum(len(set(keys)) for keys in column(parts, "X")) == 2


def test_an_expression_means_what_was_written(split):
    quotes = "'é''''b'"
    value = f"\n CASE WHEN s = {quotes} THEN - -1 ELSE 0 END -- a comment\n"
    parts = split(f"/* é */ PARTITION BY ({value}) INTO 2", f"SELECT {quotes} AS s")
    assert list(map(len, parts)) == [0, 1]


def test_a_shuffle_takes_the_top_rows(split):
    parts = split("PARTITION EVENLY INTO 2 SHUFFLE", "SELECT k FROM big ORDER BY id LIMIT 100")
    keys = sum(column(parts, "k"), [])
    assert sorted(keys) == list(range(100)) != keys


@pytest.mark.parametrize("repeated", [0, 1, 300, 30_000])
def test_a_shuffle_is_the_same_order_however_it_is_cut_and_whatever_repeats(split, repeated):
    query = f"SELECT CASE WHEN id < {repeated} THEN id / 3 ELSE id END AS id FROM big"
    [whole] = column(split("PARTITION EVENLY INTO 1 SHUFFLE SEED 7", query), "id")
    parts = split("PARTITION EVENLY INTO 61 SHUFFLE SEED 7", query)
    assert_even(parts)
    assert sum(column(parts, "id"), []) == whole
    assert Counter(whole) == Counter(n // 3 if n < repeated else n for n in range(ROWS))
    assert np.mean(np.diff(whole) == 0) < 0.001


# Some of these travel packed into one column, and the others beside it.
MANY_TYPES = """SELECT id % 3 = 0 AS flag, id / 2 AS id, [k] AS list, nullif(k, 5) AS k,
        CAST(k AS DECIMAL(38, 20)) AS wide, CAST(id / 2 AS DECIMAL(15, 2)) AS "$packed",
        nullif(left(pad, k), '') AS text, CAST(left(pad, 3) AS BYTEA) AS bytes, NULL AS nothing,
        to_timestamp(k) AT TIME ZONE 'Asia/Tokyo' AS moment, CAST(k AS DATE) AS day, 0.5 AS half,
        k * k * k * k * -k AS large,
        arrow_cast(left(pad, 1), 'Dictionary(Int32, Utf8)') AS coded, INTERVAL '1 day' AS span
    FROM big CROSS JOIN range(2) WHERE id < 3000 AND (value = 0 OR id < 100)"""
CONSTANTS = "SELECT 1 AS a, 'b' AS b, 2.5 AS c, 'd' AS d FROM range(9)"
LONG_ROWS = "SELECT id, k, -k AS minus, repeat(pad, 100 * k) AS pad FROM big WHERE id < 12"


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("query", [MANY_TYPES, CONSTANTS, LONG_ROWS], ids=["types", "same", "long"])
def test_a_shuffle_keeps_every_value_and_type(split, query, count):
    [plain] = split("PARTITION EVENLY INTO 1", query)
    parts = split(f"PARTITION EVENLY INTO {count} SHUFFLE", query)
    assert_even(parts)
    mixed = pa.concat_tables(parts)
    assert mixed.schema == plain.schema
    assert sorted(map(repr, mixed.to_pylist())) == sorted(map(repr, plain.to_pylist()))
