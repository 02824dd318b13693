"""Files as other tools write them, through a cluster: finding, uniting, naming and writing them."""

import json
import os
import re
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from one_statement import error, query, rows, run
from support import eventually


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(path, table=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns) if table is None else table, path)


def files_in(folder):
    return sorted(str(path) for path in Path(folder).rglob("*") if path.is_file())


def test_every_data_file_is_read_and_nothing_else():
    names = ["A.PARQUET", "b.parq", "c.snappy.parquet", "part-00000", "my data/名前 100%#?.parquet"]
    for n, name in enumerate([*names, "my data/deep/er/e.parquet"]):
        put(f"lake/t/{name}", n=[n])
    for name in ["_SUCCESS", ".part-00000.crc", ".DS_Store", "README.md"]:
        Path("lake/t", name).write_text("not data")
    put("lake/t/_temporary/0/part.parquet", n=[100])
    everything = [(n,) for n in range(6)]
    assert rows("SELECT n FROM t ORDER BY n", "--data", "lake") == everything
    assert rows("SELECT n FROM x ORDER BY n", "--table", "x=lake/t/") == everything
    assert rows("SELECT n FROM 'lake/**/*.parquet' ORDER BY n") == [(2,), (4,), (5,)]
    assert rows("SELECT n FROM x", "--table", "x=lake/t/*/*.parquet") == [(4,)]
    assert rows("SELECT n FROM c", "lake/t/c.snappy.parquet") == [(2,)]


def test_tables_keep_the_names_of_their_files():
    put("lake/Yellow.Trips.parquet", n=[1])
    put("lake/Zones/a.parquet", n=[2])
    sql = 'SELECT a.n + b.n FROM "yellow.trips" a, ZONES b'
    assert rows(sql, "--data", "lake") == [(3,)]
    put("lake/Zones.parquet", n=[3])
    done = run(sql, "--data", "lake")
    assert done.returncode != 0
    assert "Zones.parquet" in done.stderr.decode()


@pytest.mark.parametrize("writer", ["pyarrow", "duckdb", "polars"])
def test_hive_folders_are_typed_and_pruned(writer):
    days = [date(2026, 1, 1), date(2026, 1, 2), None]
    source = pa.table({"n": [1, 2, 3], "day": days, "city": ["São Paulo", "a/b=c", "x"]})
    if writer == "pyarrow":
        pq.write_to_dataset(source, "t", partition_cols=["day", "city"])
    elif writer == "duckdb":
        duckdb.from_arrow(source).write_parquet("t", partition_by=["day", "city"])
    else:
        pl.from_arrow(source).write_parquet("t", partition_by=["day", "city"])
    assert query("SELECT * FROM 't' ORDER BY n").to_pylist() == source.to_pylist()
    sql = "SELECT n FROM t WHERE day = '2026-01-02'"
    assert rows(sql, "--table", "t=t") == [(2,)]
    [(plan,)] = rows(f"EXPLAIN {sql}", "--table", "t=t")
    assert re.search(r"TableScan\[t, 1 file\b", plan), plan


def test_files_are_united_by_column_name():
    put(
        "t/2023.parquet",
        id=pa.array([1], pa.int16()),
        airport_fee=pa.array([1.5], pa.float32()),
        kind=pa.array(["cab"]).dictionary_encode(),
        price=pa.array([Decimal("1.5")], pa.decimal128(3, 1)),
        at=pa.array([datetime(2023, 1, 1, tzinfo=UTC)], pa.timestamp("ms", "UTC")),
        stops=pa.array([[{"x": 1}]], pa.list_(pa.struct({"x": pa.int32()}))),
        tags=pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int32())),
        note=pa.nulls(1),
    )
    put(
        "t/2024.parquet",
        note=["late"],
        tags=pa.array([[("b", 2**40)]], pa.map_(pa.string(), pa.int64())),
        stops=pa.array(
            [[{"y": "b", "x": 2}]], pa.large_list(pa.struct({"y": pa.string(), "x": pa.int64()}))
        ),
        at=pa.array([datetime(2024, 1, 1, 0, 0, 0, 7, UTC)], pa.timestamp("us", "UTC")),
        price=pa.array([Decimal("100.25")], pa.decimal128(5, 2)),
        kind=pa.array(["bus"], pa.large_string()),
        Airport_fee=[2],
        id=[2**40],
        extra=[True],
    )
    assert query("SELECT * FROM 't' ORDER BY id").to_pydict() == {
        "id": [1, 2**40],
        "airport_fee": [1.5, 2.0],
        "kind": ["cab", "bus"],
        "price": [Decimal("1.5"), Decimal("100.25")],
        "at": [datetime(2023, 1, 1, tzinfo=UTC), datetime(2024, 1, 1, 0, 0, 0, 7, UTC)],
        "stops": [[{"x": 1, "y": None}], [{"x": 2, "y": "b"}]],
        "tags": [[("a", 1)], [("b", 2**40)]],
        "note": [None, "late"],
        "extra": [None, True],
    }
    sql = "SELECT min(id), max(price), min(kind), count(note), count(extra) FROM 't'"
    assert rows(sql) == [(1, Decimal("100.25"), "bus", 1, 1)]
    assert rows("SELECT id FROM 't' WHERE kind = 'cab' AND id < 70000 AND extra IS NULL") == [(1,)]


def test_a_conflict_names_both_files_and_the_column():
    put("t/a.parquet", zip=[1234])
    put("t/b.parquet", zip=["N1 9GU"])
    message = error("SELECT count(*) FROM 't'")
    assert all(part in message for part in ["'zip'", "t/a.parquet", "t/b.parquet"])


def test_sparks_timestamps_reach_the_year_9999():
    times = [datetime(1500, 1, 1), datetime(9999, 12, 31)]
    table = pa.table({"at": times})
    pq.write_table(table, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert rows("SELECT * FROM 't.parquet' ORDER BY 1") == [(time,) for time in times]


def test_names_match_in_any_case_and_keep_their_spelling(cluster):
    put("lake/Trips.parquet", VendorID=[1, 2, 2], Fare=[10, 20, 30])
    put("lake/vendors.parquet", vendorid=[1, 2], NAME=["Ann", "Bo"])
    put("lake/twins.parquet", id=[1], ID=[2])
    connect = ["--connect", cluster.serve("--data", "lake").url]
    sql = """SELECT vendorid, "name", sum(FARE) AS Total FROM trips JOIN Vendors
             USING (VENDORID) GROUP BY VendorId, name ORDER BY total"""
    expected = {"VendorID": [1, 2], "NAME": ["Ann", "Bo"], "Total": [10, 50]}
    assert query(sql, *connect).to_pydict() == expected
    assert rows("SELECT id, ID FROM twins", *connect) == [(1, 2)]
    assert "ambiguous" in error("SELECT Id FROM twins", *connect)
    assert "Did you mean 'Fare'?" in error("SELECT faer FROM trips", *connect)
    assert "Did you mean 'Trips'?" in error("SELECT * FROM trip", *connect)


def test_one_large_file_is_split_over_the_workers():
    pq.write_table(pa.table({"n": range(200_000)}), "t.parquet", row_group_size=10_000)
    sql = "SELECT sum(n), count(n + 1) FROM 't.parquet'"
    assert rows(sql) == [(sum(range(200_000)), 200_000)]
    [(report,)] = rows(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}")
    [source] = [f for f in json.loads(report)["fragments"] if f["type"] == "SOURCE"]
    assert source["tasks"] == 2


def test_ten_thousand_files():
    put("one.parquet", n=[1])
    content = Path("one.parquet").read_bytes()
    for folder in range(100):
        Path(f"t/k={folder}").mkdir(parents=True)
        for file in range(100):
            Path(f"t/k={folder}/{file}.parquet").write_bytes(content)
    # Every footer is read. Scanning every file as well takes a debug build half a minute.
    sql = "SELECT (SELECT count(*) FROM 't'), sum(n), sum(k) FROM 't' WHERE k % 20 = 1"
    assert rows(sql) == [(10_000, 500, 100 * sum(range(1, 100, 20)))]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("bad.parquet", lambda good: b"", "empty"),
        ("bad.parquet", lambda good: good[: len(good) // 2], "cut off"),
        ("bad.parquet", lambda good: b"<html>Not Found</html>", "not a Parquet file"),
        ("bad.parquet", lambda good: good[:4] + b"\xff" * 200 + good[204:], "cannot read"),
        ("bad.csv", lambda good: b"n\n1\n", "is CSV, in a table that is read as Parquet"),
        ("bad.json", lambda good: b'{"n": 1}\n', "is JSON, in a table that is read as Parquet"),
    ],
    ids=["empty", "cut", "html", "page", "csv", "json"],
)
def test_a_bad_file_among_good_ones_is_named(name, damage, cause):
    put("t/good.parquet", n=range(1000))
    Path("t", name).write_bytes(damage(Path("t/good.parquet").read_bytes()))
    message = error("SELECT sum(n) FROM 't'")
    assert f"t/{name}" in message
    assert cause in message


def test_paths_that_lead_nowhere_are_named():
    assert "lake/*.parquet" in error("SELECT * FROM 'lake/*.parquet'")
    assert "gone.parquet" in error("SELECT * FROM 'gone.parquet'")
    assert "gone.csv" in run("SELECT 1", "gone.csv").stderr.decode()


def test_a_file_that_a_worker_cannot_see_is_named(cluster, tmp_path):
    """The coordinator plans at GetFlightInfo, and the workers open their files at DoGet."""
    for name in "ab":
        put(f"t/{name}.parquet", n=[1, 2])
    coordinator = cluster.serve("--table", "t=t", "--workers", "0")
    cluster.worker(coordinator)
    eventually(lambda: coordinator.sql("SHOW WORKERS"), "the worker")
    with coordinator.connect() as client:
        info = client.get_flight_info(flight.FlightDescriptor.for_command("SELECT sum(n) FROM t"))
        os.rename("t/b.parquet", "elsewhere.parquet")
        with pytest.raises(pa.ArrowException, match=re.escape(f"{tmp_path}/t/b.parquet")):
            client.do_get(info.endpoints[0].ticket).read_all()
    assert coordinator.sql("SELECT sum(n) AS n FROM t") == [{"n": 3}]


def test_a_running_server_follows_the_files(cluster):
    put("t/a.parquet", n=[1])
    connect = [
        "--connect",
        cluster.serve("--table", "t=t", "-c", "CREATE VIEW v AS SELECT sum(n) FROM t").url,
    ]
    assert rows("SELECT * FROM v", *connect) == [(1,)]
    put("t/a.parquet", n=[5])
    put("t/b.parquet", n=[2], s=["new"])
    assert rows("SELECT * FROM v", *connect) == [(7,)]
    os.remove("t/a.parquet")
    assert rows("SELECT * FROM t", *connect) == [(2, "new")]


def test_copy_writes_in_parallel_what_other_tools_read():
    for part in range(4):
        numbers = range(part * 5000, (part + 1) * 5000)
        keys = [["a b", "c/d", None][n % 3] for n in numbers]
        put(f"in/{part}.parquet", N=numbers, Key=keys, s=[str(n) for n in numbers])
    assert rows("COPY (SELECT * FROM 'in') TO 'out/' PARTITIONED BY (key)") == [(20_000,)]
    expected = pq.read_table("in").select(["N", "s", "Key"]).sort_by("N")
    assert ds.dataset("out", partitioning="hive").to_table().sort_by("N").equals(expected)
    theirs = duckdb.sql("SELECT N, s, Key FROM 'out/**/*.parquet' ORDER BY N").fetchall()
    assert theirs == rows("SELECT * FROM 'out' ORDER BY n")
    writers = {Path(name).name.split("-")[1] for name in files_in("out")}
    assert len(writers) > 1


def test_copy_to_one_file_keeps_the_order():
    for part in range(4):
        put(f"in/{part}.parquet", n=range(part, 40_000, 4))
    rows("COPY (SELECT n FROM 'in' ORDER BY n DESC) TO 'o.parquet' OPTIONS (compression snappy)")
    assert pq.read_table("o.parquet")["n"].to_pylist() == list(reversed(range(40_000)))
    assert pq.read_metadata("o.parquet").row_group(0).column(0).compression == "SNAPPY"


def test_copy_replaces_files_only_when_told_to():
    put("t/old.parquet", n=[1, 2])
    assert "overwrite true" in error("COPY (SELECT 3 AS n) TO 't/'")
    rows("COPY (SELECT n * 10 AS n FROM 't') TO 't/' OPTIONS (overwrite true)")
    assert sorted(pq.read_table("t")["n"].to_pylist()) == [10, 20]
    rows("COPY (SELECT n FROM 't' WHERE n < 0) TO 't/' OPTIONS (overwrite true)")
    assert pq.read_table("t").to_pydict() == {"n": []}


def test_a_failed_copy_leaves_the_target_as_it_was():
    for part in range(4):
        put(f"in/{part}.parquet", n=range(part * 50_000, (part + 1) * 50_000))
    put("old/a.parquet", n=[1])
    failing = "COPY (SELECT 1 / (199999 - n) AS n FROM 'in')"
    assert "zero" in error(f"{failing} TO 'new/'")
    assert "zero" in error(f"{failing} TO 'old/' OPTIONS (overwrite true)")
    assert "new" in error("SELECT * FROM 'new'")
    visible = [name for name in files_in("new") + files_in("old") if "/." not in name]
    assert visible == ["old/a.parquet"]


def test_a_server_keeps_to_its_paths(cluster, tmp_path):
    for name in ["lake/t/a.parquet", "extra/a.parquet", "private/a.parquet"]:
        put(name, n=[1])
    connect = [
        "--connect",
        cluster.serve("--data", "lake", "--allow-read", "extra", "--allow-write", "out").url,
    ]
    assert rows("SELECT count(*) FROM t, 'extra/*.parquet'", *connect) == [(1,)]
    assert rows("COPY t TO 'out/t/'", *connect) == [(1,)]
    os.symlink(tmp_path / "private", "extra/link")
    os.symlink(tmp_path / "private", "out/link")
    for sql in [
        "SELECT * FROM 'private'",
        "SELECT * FROM 'lake/t/../../private/a.parquet'",
        "SELECT * FROM '*/a.parquet'",
        "SELECT * FROM 'extra/link/a.parquet'",
        "SELECT * FROM 'extra'",
        "EXPLAIN SELECT * FROM 'private'",
        "PREPARE p AS SELECT * FROM 'private'",
        "CREATE EXCHANGE e AS SELECT * FROM 'private'",
        "CREATE EXTERNAL TABLE p STORED AS PARQUET LOCATION 'private'",
        "COPY t TO 'lake/t/' OPTIONS (overwrite true)",
        "COPY t TO 'out/../private/new/'",
        "COPY t TO 'out/link/new/'",
        "SET datafusion.runtime.temp_directory = 'private'",
    ]:
        assert "not allowed" in error(sql, *connect), sql
    there = error("SELECT * FROM 'private/a.parquet'", *connect)
    missing = error("SELECT * FROM 'private/b.parquet'", *connect)
    assert there == missing.replace("b.parquet", "a.parquet")
    error("INSERT INTO t VALUES (2)", *connect)
    assert "takes a query" in error("EXPLAIN ANALYZE COPY t TO 'private/new/'", *connect)
    os.symlink(tmp_path / "private/a.parquet", "lake/t/b.parquet")
    assert "not allowed" in error("SELECT * FROM t", *connect)
    assert os.listdir("private") == ["a.parquet"]
    assert sorted(os.listdir("lake/t")) == ["a.parquet", "b.parquet"]
