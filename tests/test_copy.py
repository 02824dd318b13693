"""COPY that adds to a lake, writes CSV and JSON, and makes files that other programs read."""

import json
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time
from decimal import Decimal

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from one_statement import rows
from oracle import walk

BY_K = "PARTITIONED BY (k)"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def load(lake, values, options="", keys=BY_K):
    query = f"SELECT * FROM (VALUES {values}) AS t (k, n)"
    return f"COPY ({query}) TO '{lake.folder}/t/' {keys} {options and f'OPTIONS ({options})'}"


def test_append_adds_and_overwrite_of_partitions_replaces_only_those(lake):
    all_rows = f"SELECT k, n FROM '{lake.folder}/t'"
    lake.run(load(lake, "(1, 1), (2, 2), (NULL, 3)", "append true"))
    assert "append true" in lake.error(load(lake, "(1, 4)"))
    lake.run(load(lake, "(1, 4)", "append true"))
    lake.expect(all_rows, (1, 1), (1, 4), (2, 2), (None, 3))
    lake.run(load(lake, "(1, 5), (3, 6), (NULL, 7)", "overwrite 'partitions'"))
    lake.expect(all_rows, (1, 5), (2, 2), (3, 6), (None, 7))
    assert len(files(lake.folder)) == 4


def test_a_partition_is_known_by_its_value_and_not_its_spelling(lake):
    for name in ["t/K=01/a.parquet", "t/K=02/a.parquet"]:
        (lake.folder / name).parent.mkdir(parents=True)
        pq.write_table(pa.table({"n": [0]}), lake.folder / name)
    lake.run(load(lake, "(1, 5)", "overwrite 'partitions'"))
    lake.expect(f"SELECT k::INT, n FROM '{lake.folder}/t'", (1, 5), (2, 0))


def test_a_key_of_a_coarser_type_replaces_no_partition(lake):
    for old, new in [
        ("TIMESTAMP '2026-01-01 10:00'", "DATE '2026-01-01'"),
        (1.2, "1::DECIMAL(5, 0)"),
    ]:
        lake.run(load(lake, f"({old}, 1)", "overwrite true"))
        assert "which the folder of" in lake.error(
            load(lake, f"({new}, 2)", "overwrite 'partitions'")
        )
        lake.expect(f"SELECT n FROM '{lake.folder}/t'", 1)


def test_an_append_keeps_old_rows_readable(lake):
    lake.run(load(lake, "(1, '9999-12-31'::TIMESTAMP(6))"))
    new = "(1, TIMESTAMP '2026-01-01')"
    assert "timestamp_unit" in lake.error(load(lake, new, "append true"))
    lake.run(load(lake, new, "append true, timestamp_unit 'us'"))
    lake.expect(f"SELECT n FROM '{lake.folder}/t'", datetime(9999, 12, 31), datetime(2026, 1, 1))


@pytest.mark.parametrize("kind", ["parquet", "csv", "json"])
def test_a_load_without_rows_changes_nothing(lake, kind):
    nothing = f"COPY (SELECT 1 AS k, 1 AS n WHERE false) TO '{lake.folder}/t/' {BY_K}"
    lake.run(f"{nothing} OPTIONS (format {kind})")
    lake.run(load(lake, "(1, 1)", f"append true, format {kind}"))
    [file] = files(lake.folder)
    for option in ["append true", "overwrite 'partitions'"]:
        lake.expect(f"{nothing} OPTIONS ({option}, format {kind})", 0)
    assert files(lake.folder) == [file]


@pytest.mark.parametrize("option", ["append true", "overwrite 'partitions'"])
def test_a_load_that_fails_or_does_not_fit_leaves_the_target_as_it_was(lake, option):
    lake.run(load(lake, "(1, 1), (2, 2)"))
    before = files(lake.folder)
    failing = "SELECT value % 2 AS k, 1 / (90000 - value) AS n FROM range(100000)"
    for sql, cause in {
        f"COPY ({failing}) TO '{lake.folder}/t/' {BY_K} OPTIONS ({option})": "zero",
        load(lake, "(1, 0.5::DOUBLE)", option): "could be rounded",
        load(lake, "(1, 'one')", option): "could no longer be read",
        load(lake, "(1, 1)", option, "PARTITIONED BY (n)"): "is partitioned by (k)",
        load(lake, "(1, 1)", f"{option}, format csv"): "CSV files, and",
        load(lake, "(1, 1)", "append true, overwrite true"): "not both",
        f"COPY (SELECT 1) TO '{lake.folder}/a.parquet' OPTIONS (append true)": "one file",
    }.items():
        assert cause in lake.error(sql)
    assert files(lake.folder) == before


def test_appends_at_once_all_land(lake, sql_server):
    def append(number):
        sql = load(lake, f"(1, {number}), (2, {number})", "append true")
        return rows(sql) if number % 2 else sql_server.sql(sql)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(append, range(8)))
    lake.expect(f"SELECT count(*), sum(n) FROM '{lake.folder}/t'", (16, 56))
    assert {file.suffix for file in files(lake.folder)} == {".parquet"}


def test_compacting_gives_one_file_for_each_partition(lake):
    for n in range(200):
        (lake.folder / f"small/k={n % 40}").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"n": [n]}), lake.folder / f"small/k={n % 40}/{n}.parquet")
    lake.run(f"COPY '{lake.folder}/small' TO '{lake.folder}/t/' {BY_K}")
    assert len(files(lake.folder / "t")) == 40
    lake.expect(f"SELECT count(DISTINCT n) FROM '{lake.folder}/t' WHERE n % 40 = k", 200)


@pytest.mark.parametrize("has_disk", [True, False])
def test_rows_beyond_a_writers_memory_keep_their_order(tmp_path, has_disk):
    query = "SELECT value AS n, value % 40 AS k, repeat('x', 2000) AS pad FROM range(80000)"
    sql = f"COPY ({query} ORDER BY n) TO '{tmp_path}/' {BY_K} OPTIONS (compression snappy)"
    rows(sql, *([] if has_disk else ["--spill-limit", "1KiB"]))
    assert (len(files(tmp_path)) == 40) == has_disk
    for k in range(40):
        parts = [pq.read_table(file, columns=["n"]) for file in files(tmp_path / f"k={k}")]
        assert pa.concat_tables(parts)["n"].to_pylist() == list(range(k, 80000, 40))


@pytest.mark.parametrize("order", ["", "ORDER BY n DESC"])
def test_a_single_file_is_written_by_a_worker(lake, order):
    lake.table("source", n=range(100))
    sql = f"COPY (SELECT n FROM source {order}) TO '{lake.folder}/one.parquet'"
    [(plan,)] = lake.rows(f"EXPLAIN (FORMAT JSON) {sql}")
    root = json.loads(plan)["fragments"][0]["plan"]
    assert "TableWriter" in plan and "TableWriter" not in [each["name"] for each in walk(root)]
    lake.expect(sql, 100)
    found = pq.read_table(lake.folder / "one.parquet")["n"].to_pylist()
    assert (found if order else sorted(found, reverse=True)) == list(range(99, -1, -1))


def test_an_empty_partition_value_is_kept_with_a_warning_or_written_as_null(lake):
    assert "empty_partition 'null'" in lake.warnings(load(lake, "('', 1)"))
    lake.expect(f"SELECT k FROM '{lake.folder}/t'", "")
    assert lake.warnings(load(lake, "('', 1)", "overwrite true, empty_partition 'null'")) == ""
    assert [file.parent.name for file in files(lake.folder)] == ["k=__HIVE_DEFAULT_PARTITION__"]


TEXT = {
    "n": [1, 2, None],
    "name, quoted": ['a "b", c\nd', "é\t=1+1", "00501"],
    "day": [date(2024, 1, 2), None, date(1, 1, 1)],
    "at": [datetime(2024, 1, 2, 3, 4, 5, 6), None, None],
    "ratio": [0.1, 1e300, -2.0],
}


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz", "a.ndjson", "a.jsonl.zst"])
def test_csv_and_json_read_back(lake, name):
    lake.table("source", **TEXT)
    path = lake.folder / name
    lake.expect(f"COPY (SELECT * FROM source ORDER BY n) TO '{path}'", 3)
    assert lake.run(f"SELECT * FROM '{path}'").to_pydict() == TEXT
    other = duckdb.sql(f"""SELECT n, "name, quoted", ratio FROM '{path}'""").to_arrow_table()
    assert other.to_pydict() == {name: TEXT[name] for name in other.column_names}
    assert "already exists" in lake.error(f"COPY source TO '{path}'")


def test_options_of_csv(lake):
    path = lake.folder / "a.txt"
    query = "SELECT '=1+1' AS a, '' AS b, NULL AS c, -1 AS d"
    for options, text in {
        "format csv": 'a,b,c,d\r\n=1+1,"",,-1\r\n',
        "format csv, header false, delimiter ';'": '=1+1;"";;-1\r\n',
        "format 'excel-csv'": '\ufeffa,b,c,d\r\n\'=1+1,"",,-1\r\n',
    }.items():
        lake.run(f"COPY ({query}) TO '{path}' OPTIONS ({options}, overwrite true)")
        assert path.read_bytes().decode() == text
    lake.run(f"COPY (SELECT * FROM (VALUES (1), (NULL)) t (n)) TO '{lake.folder}/one.csv'")
    lake.expect(f"SELECT n FROM '{lake.folder}/one.csv'", 1, None)
    for number in range(2):
        lake.run(load(lake, f"(1, {number})", "format csv, compression gzip, append true"))
    lake.expect(f"SELECT k, n FROM '{lake.folder}/t'", (1, 0), (1, 1))
    assert "has a header" in lake.error(
        load(lake, "(1, 2)", "format csv, append true, header false")
    )
    assert pyarrow.csv.read_csv(files(lake.folder / "t")[0]).column_names == ["n"]


MOMENT, ID = datetime(2026, 1, 2, 3, 4, 5), uuid.UUID(int=2**127 + 5)
# SQL for a value, the value, and its type in DuckDB.
TYPES = {
    "flag": ("true", True, "BOOLEAN"),
    "tiny": ("-7::TINYINT", -7, "TINYINT"),
    "huge": ("arrow_cast(18446744073709551615, 'UInt64')", 2**64 - 1, "UBIGINT"),
    "single": ("1.5::REAL", 1.5, "FLOAT"),
    "wide": ("0.1::DOUBLE", 0.1, "DOUBLE"),
    "price": ("'12.34'::DECIMAL(12, 2)", Decimal("12.34"), "DECIMAL(12,2)"),
    "words": ("'é日'", "é日", "VARCHAR"),
    "bytes": ("X'00ff'", b"\0\xff", "BLOB"),
    "day": ("DATE '2026-01-02'", MOMENT.date(), "DATE"),
    "long_day": ("arrow_cast(DATE '2026-01-02', 'Date64')", MOMENT.date(), "DATE"),
    "clock": ("arrow_cast('03:04:05', 'Time32(Second)')", time(3, 4, 5), "TIME"),
    "seconds": (f"'{MOMENT}'::TIMESTAMP(0)", MOMENT, "TIMESTAMP"),
    "nanos": (f"'{MOMENT}'::TIMESTAMP", MOMENT, "TIMESTAMP_NS"),
    "items": (f"['{MOMENT}'::TIMESTAMP(0)]", [MOMENT], "TIMESTAMP[]"),
    "viewed": ("arrow_cast([1], 'ListView(Int64)')", [1], "BIGINT[]"),
    "pair": ("named_struct('x', 1.5::DOUBLE)", {"x": 1.5}, "STRUCT(x DOUBLE)"),
}
EVERY_TYPE = "SELECT " + ", ".join(f"{sql} AS {name}" for name, (sql, _, _) in TYPES.items())
VALUES = {name: value for name, (_, value, _) in TYPES.items()}


@pytest.fixture
def every_type(lake):
    lake.run(f"COPY ({EVERY_TYPE}) TO '{lake.folder}/types.parquet'")
    return lake.folder / "types.parquet"


def test_every_type_reads_back_in_pyarrow_duckdb_and_polars(lake, every_type):
    assert pq.read_table(every_type).to_pylist() == [VALUES]
    found = duckdb.read_parquet(str(every_type))
    assert list(map(str, found.types)) == [kind for _, _, kind in TYPES.values()]
    assert found.fetchall() == [tuple(VALUES.values())]
    assert pl.read_parquet(every_type).to_dicts() == [VALUES]
    assert lake.run(f"SELECT * FROM '{every_type}'") == lake.run(EVERY_TYPE)
    lake.expect(f"SELECT count(*) FROM '{every_type}' WHERE seconds = '{MOMENT}' AND wide < 1", 1)


@pytest.mark.skipif("OLD_POLARS" not in os.environ, reason=".ci/run installs an older Polars")
def test_every_type_reads_back_in_an_older_polars(lake, every_type):
    floats = "SELECT unnest([0.0, -0.0, 'NaN']::DOUBLE[]) AS v"
    lake.run(f"COPY ({floats}) TO '{lake.folder}/floats.parquet' OPTIONS (row_group_size 1)")
    script = f"""import polars as pl
print(pl.__version__[:4], pl.read_parquet('{every_type}').to_dicts())
print(pl.scan_parquet('{lake.folder}/floats.parquet').filter(pl.col('v') >= 0).collect().height)"""
    env = os.environ | {"PYTHONPATH": os.environ["OLD_POLARS"]}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == f"1.38 {[VALUES]}\n3\n", done.stderr


def test_uuid_and_json_columns_keep_their_types(lake):
    source, copy = lake.folder / "source.parquet", lake.folder / "copy.parquet"
    columns = f"""'{ID}'::UUID AS id, '{{"a": 1}}'::JSON AS doc, ['{ID}'::UUID] AS ids"""
    duckdb.sql(f"COPY (SELECT {columns}, 1 AS n) TO '{source}'")
    query = f"""SELECT a.id AS renamed, b.doc, ids, upper(b.doc) AS text, '{ID}'::UUID AS made
                FROM '{source}' a JOIN (SELECT DISTINCT n, doc FROM '{source}') b USING (n)"""
    lake.run(f"COPY ({query} ORDER BY 1) TO '{copy}'")
    found = duckdb.read_parquet(str(copy))
    assert list(map(str, found.types)) == ["UUID", "JSON", "UUID[]", "VARCHAR", "UUID"]
    assert found.fetchall() == [(ID, '{"a": 1}', [ID], '{"A": 1}', ID)]
    assert pq.read_table(copy)["renamed"].to_pylist() == pq.read_table(source)["id"].to_pylist()
    assert lake.run(f"SELECT * FROM '{copy}'").to_pylist() == lake.run(query).to_pylist()


def test_the_unit_of_timestamps_can_be_chosen(lake):
    at = f"'{MOMENT}.123456789'::TIMESTAMP"
    query = f"SELECT {at} AS at, [{at} AT TIME ZONE 'UTC'] AS nested"
    lake.run(f"COPY ({query}) TO '{lake.folder}/a.parquet' OPTIONS (timestamp_unit 'us')")
    found = pq.read_table(lake.folder / "a.parquet")
    assert [found["at"].type.unit, found["nested"].type.value_type.unit] == ["us", "us"]
    cut = MOMENT.replace(microsecond=123456)
    assert found.to_pylist() == [{"at": cut, "nested": [cut.replace(tzinfo=UTC)]}]
