"""Delta Lake tables that the `deltalake` package wrote, and the raw files of other formats."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from delta_logs import actions, commit, delete_rows, with_features
from deltalake import DeltaTable, WriterProperties, write_deltalake
from one_statement import rows, run


@pytest.fixture
def table(lake):
    return lake.folder / "a table%"


def append(table, rows=None, **options):
    write_deltalake(table, pa.table(rows), mode="append", **options)


@pytest.fixture
def changed(table):
    """900 of 1,000 rows are left, after a delete, a checkpoint and an update."""
    append(table, {"id": range(1000), "v": [1] * 1000})
    DeltaTable(table).delete("id % 10 = 0")
    DeltaTable(table).create_checkpoint()
    DeltaTable(table).update({"v": "2"}, predicate="id < 10")
    return table


def test_deleted_rows_are_gone_and_old_versions_stay(lake, changed):
    totals = "SELECT count(*), sum(v) FROM"
    for source in [f"'{changed}'", f"'{changed}/'", f"read_delta('{changed}')"]:
        lake.expect(f"{totals} {source}", (900, 909))
        assert lake.warnings(f"{totals} {source}") == ""
    lake.expect(f"{totals} read_delta('{changed}', version => 0)", (1000, 1000))
    lake.expect(f"{totals} read_delta('{changed}', version => 1)", (900, 900))
    assert "no version 7" in lake.error(f"{totals} read_delta('{changed}', version => 7)")
    assert "no _delta_log" in lake.error(f"{totals} read_delta('{lake.folder}')")
    assert rows(f'{totals} "{changed.name}"', "--data", changed.parent) == [(900, 909)]
    assert rows(f"{totals} t", "--table", f"t={changed}") == [(900, 909)]


def test_a_checkpoint_stands_for_the_commits_before_it(lake, changed):
    for version in range(2):
        (changed / "_delta_log" / f"{version:020}.json").unlink()
    lake.expect(f"SELECT count(*), sum(v) FROM '{changed}'", (900, 909))


def test_raw_files_are_read_as_before_with_a_warning(lake, changed):
    for source in [f"read_parquet('{changed}')", f"'{changed}/*.parquet'", f"'{lake.folder}'"]:
        lake.expect(f"SELECT count(*) FROM {source}", 2800)
        assert "deleted rows" in lake.warnings(f"SELECT count(*) FROM {source}")
    done = run(f"SELECT count(*) FROM '{changed}/*.parquet'")
    assert done.stderr.decode().count("deleted rows") == 1


def test_a_table_follows_its_log_through_changes_of_schema(lake, table):
    append(table, {"id": [1], "s": [{"a": 1}]})
    lake.run(f"CREATE EXTERNAL TABLE followed STORED AS DELTA LOCATION '{table}'")
    lake.names.append("followed")
    append(table, {"id": [2], "s": [{"a": 2, "b": "x"}], "more": [1.5]}, schema_mode="merge")
    wanted = [(1, {"a": 1, "b": None}, None), (2, {"a": 2, "b": "x"}, 1.5)]
    lake.expect("SELECT id, s, more FROM followed", *wanted)
    write_deltalake(table, pa.table({"id": ["one"]}), mode="overwrite", schema_mode="overwrite")
    lake.expect("SELECT * FROM followed", "one")
    DeltaTable(table).delete()
    assert lake.run("SELECT * FROM followed").to_pydict() == {"id": []}


def test_every_type_and_partition_value(lake, table):
    keys = {
        "text": ["a/b=c 100%é", "007", None],
        "day": [date(2024, 2, 29), date(1969, 12, 31), None],
        "small": pa.array([-1, 7, None], pa.int16()),
        "flag": [True, False, None],
        "at": [datetime(2024, 1, 2, 3, 4, 5, 6, UTC), datetime(1999, 1, 1, tzinfo=UTC), None],
        "price": [Decimal("1.50"), Decimal("20.00"), None],
    }
    others = {
        "n": [1, 2, 3],
        "local": [datetime(2024, 1, 2, 3, 4, 5), None, None],
        "bytes": [b"\0\xff", b"", None],
        "list": [[1, None], [], None],
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int64())),
    }
    append(table, keys | others, partition_by=list(keys))
    found = lake.run(f"SELECT * FROM '{table}' ORDER BY n")
    assert found.to_pydict() == pa.table(keys | others).to_pydict()
    assert found.column_names == [*keys, *others]
    lake.expect(f"SELECT n FROM '{table}' WHERE text = '007' AND day < '2000-01-01'", 2)


@pytest.mark.parametrize(
    "condition",
    ["id = 25", "id BETWEEN 20 AND 29", "id IN (21, 22, 23, 24)", "25 < id", "name >= 'c'"]
    + ["day > '2024-02-15'", "ratio < -15", "note IS NOT NULL", "id > 19 OR name = 'z'"],
)
def test_the_logs_statistics_skip_files(lake, table, condition):
    for part, letter in enumerate("abc"):
        ids = range(10 * part, 10 * part + 10)
        columns = {"id": ids, "name": [letter] * 10, "ratio": [-10.0 * part] * 10}
        note = pa.array(["x" if part == 2 else None] * 10, pa.string())
        append(table, columns | {"day": [date(2024, part + 1, 1)] * 10, "note": note})
    *skipped, kept = [table / add["path"] for add in actions(table, "add")]
    wanted = lake.rows(f"SELECT id FROM read_parquet('{kept}') WHERE {condition}")
    for file in skipped:
        file.unlink()
    assert wanted
    lake.expect(f"SELECT id FROM '{table}' WHERE {condition}", *wanted)
    assert "does not exist" in lake.error(f"SELECT sum(id) FROM '{table}'")


def test_rough_statistics_hide_no_row(lake, table):
    at = datetime(2024, 1, 1, 0, 0, 0, 999, UTC)
    append(table, {"at": [at, at], "v": [1.0, float("nan")], "s": ["z" * 100 + "b"] * 2})
    conditions = {f"at >= '{at}'": 2, "v > 5": 1, f"s > '{'z' * 100}a'": 2}
    for condition, count in conditions.items():
        lake.expect(f"SELECT count(*) FROM '{table}' WHERE {condition}", count)


@pytest.mark.parametrize("storage", ["i", "u"])
def test_deletion_vectors(lake, table, storage):
    count = 300_000
    columns = {"id": range(count), "pad": [f"{n * 7919 % 10**9:040}" for n in range(count)]}
    properties = WriterProperties(max_row_group_size=40_000, compression="UNCOMPRESSED")
    append(table, columns, writer_properties=properties)
    deleted = {0, *range(39_990, 40_010), *range(5, count, 97), count - 1}
    [add] = actions(table, "add")
    assert add["size"] > 8 << 20, "the file should be read in several splits"
    delete_rows(table, add, deleted, storage)
    kept = [n for n in range(count) if n not in deleted]
    assert lake.run(f"SELECT id FROM '{table}' ORDER BY id")["id"].to_pylist() == kept
    lake.expect(f"SELECT count(*), min(id), max(id) FROM '{table}'", (len(kept), 1, count - 2))
    [(plan,)] = lake.rows(f"EXPLAIN (ANALYZE, FORMAT JSON) SELECT sum(id) FROM '{table}'")
    tasks = json.loads(plan)["fragments"][-1]["stats"]["task_stats"]
    assert [task["node"][:6] for task in tasks if task["input_rows"]][:2] == ["worker"] * 2
    lake.expect(f"SELECT id FROM '{table}' ORDER BY id DESC LIMIT 1", count - 2)
    lake.expect(f"SELECT id FROM '{table}' WHERE id BETWEEN 39989 AND 40010", 39_989, 40_010)
    lake.expect(f"SELECT count(*) FROM (SELECT id FROM '{table}' WHERE id < 40000 LIMIT 39999)",
                sum(n < 40_000 for n in kept))  # fmt: skip
    lake.expect(f"SELECT t.id FROM '{table}' t JOIN (VALUES (5), (6)) v (id) USING (id)", 6)
    lake.expect(f"SELECT count(*) FROM read_delta('{table}', version => 0)", count)


def mapped(name, stored, number, kind="long"):
    metadata = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": stored}
    return {"name": name, "type": kind, "nullable": True, "metadata": metadata}


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping(lake, table, mode):
    """`a` and `b` have swapped names, and `c` was dropped and then added again."""

    def field(name, number, kind=None):
        stored = name if mode == "name" else f"other {number}"
        return pa.field(stored, kind or pa.int64(), metadata={"PARQUET:field_id": str(number)})

    item = pa.struct([field("col-x", 5)])
    schema = pa.schema(
        [field("a", 1), field("b", 2), field("c", 3), field("col-l", 4, pa.list_(item))]
    )
    table.mkdir()
    pq.write_table(pa.table([[1], [2], [3], [[(4,)]]], schema=schema), table / "f.parquet")
    items = {"type": "struct", "fields": [mapped("x", "col-x", 5)]}
    items = {"type": "array", "elementType": items, "containsNull": True}
    fields = [mapped("b", "a", 1), mapped("a", "b", 2), mapped("c", "col-c", 6)]
    fields += [mapped("l", "col-l", 4, items), mapped("key", "col-k", 7)]
    metadata = {
        "id": "mapped",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": ["key"],
        "configuration": {"delta.columnMapping.mode": mode, "delta.columnMapping.maxColumnId": "7"},
    }
    add = {"path": "f.parquet", "size": (table / "f.parquet").stat().st_size, "dataChange": True}
    add |= {"modificationTime": 1, "partitionValues": {"col-k": "9"}}
    commit(table, with_features("columnMapping"), {"metaData": metadata}, {"add": add})
    wanted = {"b": 1, "a": 2, "c": None, "l": [{"x": 4}], "key": 9}
    assert lake.run(f"SELECT * FROM '{table}' WHERE a = 2 AND b = 1").to_pylist() == [wanted]
    lake.expect(f"SELECT count(*) FROM '{table}'", 1)


def test_an_unknown_feature_is_refused_by_name_and_stops_no_start(lake, table):
    append(table, {"id": [1]})
    commit(table, with_features("rowsInAnotherDimension"))
    assert "rowsInAnotherDimension" in lake.error(f"SELECT * FROM '{table}'")
    done = run("SELECT 1", "--data", lake.folder)
    assert (done.returncode, b"rowsInAnotherDimension" in done.stderr) == (0, True)


def test_a_log_cannot_lead_out_of_the_allowed_paths(cluster, tmp_path):
    for name in ["data", "vector", "link", "remote"]:
        append(tmp_path / "open" / name, {"id": [1, 2]})
    server = cluster.serve("--allow-read", tmp_path / "open")
    adds = {table.name: actions(table, "add")[0] for table in (tmp_path / "open").iterdir()}
    secret = (tmp_path / "open/link" / adds["link"]["path"]).rename(tmp_path / "secret.parquet")
    (tmp_path / "open/link" / adds["link"]["path"]).symlink_to(secret)
    commit(tmp_path / "open/data", {"add": adds["data"] | {"path": "../../secret.parquet"}})
    delete_rows(tmp_path / "open/vector", adds["vector"], [0], tmp_path / "secret.bin")
    commit(tmp_path / "open/remote", {"add": adds["remote"] | {"path": f"http{server.url[4:]}/a"}})
    for name in adds:
        with pytest.raises(pa.ArrowInvalid, match="another store|is not allowed"):
            server.sql(f"SELECT sum(id) FROM '{tmp_path}/open/{name}'")


@pytest.fixture
def others(lake):
    """The names that Iceberg and Hudi give their files. flightx reads none of their logs."""
    for name in ["iceberg/data/k=1/a.parquet", "hudi/k=1/a.parquet"]:
        (lake.folder / name).parent.mkdir(parents=True)
        pq.write_table(pa.table({"n": [1]}), lake.folder / name)
    for name in ["iceberg/metadata/00000-a.metadata.json", "hudi/.hoodie/hoodie.properties"]:
        (lake.folder / name).parent.mkdir()
        (lake.folder / name).write_text("{}")
    return lake.folder


@pytest.mark.parametrize(
    ("path", "kind"),
    [("iceberg/data", "Iceberg"), ("iceberg/**/*.parquet", "Iceberg"), ("ice*/data", "Iceberg")]
    + [("hudi", "Hudi"), ("hudi/k=1/a.parquet", "Hudi")],
)
def test_the_raw_files_of_other_formats_come_with_a_warning(lake, others, path, kind):
    lake.expect(f"SELECT n FROM '{others / path}'", 1)
    warning = lake.warnings(f"SELECT n FROM '{others / path}'")
    assert kind in warning and "deleted rows" in warning


def test_copy_writes_into_no_table_format(lake, others, changed):
    assert "is an Iceberg table" in lake.error(f"SELECT * FROM '{others}/iceberg'")
    before = sorted(others.rglob("*"))
    for table, kind in [
        (changed, "Delta"),
        (others / "iceberg", "Iceberg"),
        (others / "hudi", "Hudi"),
    ]:
        for target in [
            "/' OPTIONS (overwrite true)",
            "/' OPTIONS (append true)",
            "/new/a.parquet'",
        ]:
            assert kind in lake.error(f"COPY (SELECT 1 AS n) TO '{table}{target}")
    assert "does not write into" in lake.error(
        f"COPY (SELECT 1) TO '{others}/' OPTIONS (overwrite true)"
    )
    assert "Delta" in lake.error(f"COPY (SELECT 1) TO '{others}/new/_delta_log/0.json'")
    assert sorted(others.rglob("*")) == before
