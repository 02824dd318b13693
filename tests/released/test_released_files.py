"""Pins how release 0.1.0 reads and writes Parquet: which files make a table, how their columns are
united, Hive folders, COPY and its options, S3's settings, and that the files which that release
wrote, in `written/`, read the same.

This file is never edited.
"""

import datetime
import json
import shutil
from decimal import Decimal

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer
from released_support import HERE, Node, Session, columns, output, status, tuples

DAY = datetime.date(2026, 1, 2)
MOMENT = datetime.datetime(2026, 1, 2, 3, 4, 5)
ZONE = datetime.timezone(datetime.timedelta(hours=2))
# A column of written/types.parquet, its type, and its value in the first row.
TYPES = [
    ("flag", "bool", True),
    ("tiny", "int8", -7),
    ("Big", "int64", 2**53 + 1),
    ("huge", "uint64", 2**64 - 1),
    ("single", "float", 1.5),
    ("wide", "double", 0.1),
    ("price", "decimal128(12, 2)", Decimal("12345.67")),
    ("words", "string", "é日"),
    ("bytes", "binary", b"\x00\xff"),
    ("coded", "string", "a"),
    ("day", "date32[day]", DAY),
    ("clock", "time64[us]", MOMENT.time()),
    ("seconds", "timestamp[s]", MOMENT),
    ("zoned", "timestamp[ns, tz=+02:00]", MOMENT.replace(microsecond=6, tzinfo=ZONE)),
    ("items", "list<item: int64>", [1, None]),
    ("pair", "struct<x: int64, Y: string>", {"x": 1, "Y": "z"}),
    ("lookup", "map<string, int64>", [("k", 1)]),
]
# Each table in written/, with its columns and its rows.
WRITTEN = {
    "types.parquet": (
        [*((name, kind) for name, kind, _ in TYPES), ("id", "int64")],
        [(*(value for _, _, value in TYPES), 1), (*[None] * len(TYPES), 2)],
    ),
    "empty": ([("n", "int64"), ("s", "string")], []),
    "typed": (
        [
            *(("n", "int64"), ("i", "int64"), ("f", "double"), ("b", "bool")),
            *(("d", "date32[day]"), ("t", "timestamp[us]"), ("s", "string")),
        ],
        [
            (1, -12, 2.0, True, DAY, MOMENT.replace(microsecond=500_000), "007"),
            (2, None, None, None, None, None, "1.10"),
        ],
    ),
    "escaped": (
        [("n", "int64"), ("Key", "string")],
        [(1, "a/b=c 100%"), (2, "NULL"), (3, ""), (4, ".x"), (5, None)],
    ),
    "kept": ([("n", "int64"), ("k", "int16")], [(1, 7)]),
}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return tmp_path_factory.mktemp("lake")


@pytest.fixture(scope="module")
def node(lake):
    rights = ["--allow-read", HERE / "written", "--allow-read", lake, "--allow-write", lake]
    with Node("serve", *rights) as node:
        yield node


@pytest.fixture
def session(node):
    with Session(node.url) as session:
        yield session


@pytest.fixture
def folder(lake):
    (lake / "t").mkdir()
    yield lake / "t"
    shutil.rmtree(lake / "t")


def put(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(arrays), path)


def numbers(session, source):
    return [n for (n,) in session.rows(f"SELECT n FROM {source} ORDER BY n")]


def leaves(root):
    return {file.parent.relative_to(root) for file in root.rglob("*.parquet")}


@pytest.mark.parametrize("name", WRITTEN)
def test_what_the_release_wrote_reads_the_same(session, name):
    table = session.table(f"SELECT * FROM '{HERE}/written/{name}' ORDER BY 1")
    assert (columns(table.schema), tuples(table)) == WRITTEN[name]


def test_the_same_statements_write_the_same_folders_and_rows(session, folder):
    output("sql", "-f", HERE / "written/write.sql", cwd=folder)
    assert leaves(folder) == leaves(HERE / "written")
    for name, (_, rows) in WRITTEN.items():
        assert session.rows(f"SELECT * FROM '{folder}/{name}' ORDER BY 1") == rows


def test_which_files_make_a_table(session, folder):
    names = ["a.parquet", "b.parquet", "sub/c.parquet", "sub/part-0", "_2024.parquet"]
    for n, name in enumerate([*names, ".hidden.parquet", "_temporary/x.parquet"]):
        put(folder / name, n=[n])
    for name in ["_SUCCESS", "a.crc", "notes.md", "README", "LICENSE", "Thumbs.db", "desktop.ini"]:
        (folder / name).write_text("not Parquet")
    for pattern, expected in {
        "": [0, 1, 2, 3, 4],
        "sub/part-0": [3],
        "?.parquet": [0, 1],
        "[b-z].parquet": [1],
        "{a,x}.parquet": [0],
        "**/c*.parquet": [2],
        "s*": [2, 3],
        ".h*": [5],
    }.items():
        assert numbers(session, f"'{folder}/{pattern}'") == expected, pattern
    assert numbers(session, f"read_parquet('{folder}/sub')") == [2, 3]


def test_columns_are_united_by_name(session, folder):
    small = pa.array([1], pa.int32())
    put(folder / "a.parquet", n=small, mixed=[1], at=pa.array([MOMENT], pa.timestamp("ms")))
    put(
        folder / "b.parquet", at=pa.array([MOMENT], pa.timestamp("us")), mixed=[0.5], N=[2], s=["x"]
    )
    table = session.table(f"SELECT * FROM '{folder}' ORDER BY n")
    expected = [("n", "int64"), ("mixed", "double"), ("at", "timestamp[us]"), ("s", "string")]
    assert columns(table.schema) == expected
    assert tuples(table) == [(1, 1.0, MOMENT, None), (2, 0.5, MOMENT, "x")]


def test_hive_folders_of_other_writers(session, folder):
    for n, name in enumerate(["k=7/", "k=NULL/", "k=__HIVE_DEFAULT_PARTITION__/", ""]):
        put(folder / f"{name}x.parquet", n=[n])
    assert session.rows(f"SELECT k FROM '{folder}' ORDER BY n") == [(7,), *[(None,)] * 3]
    assert numbers(session, f"'{folder}' WHERE k = 7") == [0]


def test_an_external_table_picks_columns_and_follows_its_files(session, folder):
    put(folder / "month=01/a.parquet", other=[0], n=[1], s=[b"x"])
    where = f"STORED AS PARQUET LOCATION '{folder}/'"
    session.info(f"CREATE EXTERNAL TABLE picked (n INT) {where} PARTITIONED BY (month INT)")
    session.info(f"CREATE EXTERNAL TABLE whole {where} OPTIONS (binary_as_string true)")
    assert session.rows("SELECT * FROM whole") == [(0, 1, "x", "01")]
    put(folder / "month=02/b.parquet", n=[2])
    table = session.table("SELECT * FROM picked ORDER BY n")
    assert columns(table.schema) == [("n", "int32"), ("month", "int32")]
    assert tuples(table) == [(1, 1), (2, 2)]
    session.info("DROP TABLE whole")
    assert numbers(session, f"'{folder}'") == [1, 2]


def test_copy_to_one_file_keeps_the_order_and_overwrites_only_if_told(session, folder):
    file = folder / "a.parquet"
    copy = f"COPY (SELECT value AS n FROM range(20000) ORDER BY n DESC) TO '{file}'"
    assert session.table(copy) == pa.table({"count": pa.array([20000], pa.uint64())})
    assert pq.read_table(file)["n"].to_pylist() == list(range(19999, -1, -1))
    with status("INVALID_ARGUMENT"):
        session.info(copy)
    session.info(f"COPY (SELECT max(n) AS n FROM '{file}') TO '{file}' OPTIONS (overwrite true)")
    assert numbers(session, f"'{file}'") == [19999]
    assert list(folder.iterdir()) == [file]


def test_copy_to_a_folder_leaves_only_parquet(session, folder):
    copy = f"COPY (SELECT value AS n, value % 2 AS k FROM range(4)) TO '{folder}' STORED AS PARQUET"
    session.info(copy)
    session.info(f"{copy} PARTITIONED BY (k) OPTIONS ('overwrite' 'TRUE')")
    assert sorted(path.name for path in folder.iterdir()) == ["k=0", "k=1"]
    assert {path.suffix for path in folder.glob("*/*")} == {".parquet"}
    assert pq.read_table(folder / "k=1").sort_by("n").to_pydict() == {"n": [1, 3]}


def codec(metadata):
    return metadata.row_group(0).column(0).compression


@pytest.mark.parametrize(
    "options, probe, expected",
    [
        ("overwrite false", codec, "ZSTD"),
        ("compression zstd", codec, "ZSTD"),
        ("compression 'zstd(9)'", codec, "ZSTD"),
        ("'format.compression' 'SNAPPY'", codec, "SNAPPY"),
        ("compression lz4_raw", codec, "LZ4"),
        ("compression gzip", codec, "GZIP"),
        ("compression brotli", codec, "BROTLI"),
        ("compression none", codec, "UNCOMPRESSED"),
        ("compression uncompressed, format parquet", codec, "UNCOMPRESSED"),
        ("row_group_size 4", lambda m: m.num_row_groups, 3),
        ("max_row_group_size 5", lambda m: m.num_row_groups, 2),
        ("dictionary_enabled false", lambda m: m.row_group(0).column(0).has_dictionary_page, False),
        ("statistics_enabled none", lambda m: m.row_group(0).column(0).is_stats_set, False),
        ("writer_version '2.0'", lambda m: m.format_version[0], "2"),
        ("data_pagesize_limit 1024, bloom_filter_on_write true", lambda m: m.num_rows, 10),
    ],
)
def test_options_of_copy(session, folder, options, probe, expected):
    session.info(f"COPY (SELECT * FROM range(10)) TO '{folder}/a.parquet' OPTIONS ({options})")
    assert probe(pq.read_metadata(folder / "a.parquet")) == expected


def test_a_folder_with_the_marker_of_a_broken_copy_is_not_read(session, folder):
    put(folder / "a.parquet", n=[1])
    (folder / "_flightx_incomplete").touch()
    with status("INVALID_ARGUMENT"):
        numbers(session, f"'{folder}'")
    session.info(f"COPY (SELECT 2 AS n) TO '{folder}' OPTIONS (overwrite true)")
    assert numbers(session, f"'{folder}'") == [2]


def test_clients_stay_within_the_allowed_paths(session, tmp_path):
    put(tmp_path / "a.parquet", n=[1])
    with status("INVALID_ARGUMENT"):
        numbers(session, f"'{tmp_path}/a.parquet'")
    with status("INVALID_ARGUMENT"):
        session.info(f"COPY (SELECT 1) TO '{tmp_path}/b.parquet'")


@pytest.fixture(scope="module")
def endpoint():
    """A mock of S3 on loopback, with a bucket `lake`."""
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    s3 = boto3.Session("key", "secret", region_name="us-east-1").client("s3", endpoint_url=url)
    s3.create_bucket(Bucket="lake")
    yield url
    server.stop()


def test_s3_takes_its_settings_from_variables_or_a_profile(endpoint, tmp_path):
    def sql(statement, **variables):
        env = {"HOME": str(tmp_path), "AWS_ENDPOINT_URL": endpoint} | variables
        return json.loads(output("sql", "--format", "ndjson", "-c", statement, env=env))

    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
    copy = "COPY (SELECT 1 AS n, 7 AS k) TO 's3://lake/t/' PARTITIONED BY (k)"
    assert sql(copy, **keys, AWS_REGION="us-east-1") == {"count": 1}
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(
        "[lake]\naws_access_key_id = key\naws_secret_access_key = secret\n"
    )
    assert sql("SELECT * FROM 's3://lake/t/**/*.parquet'", AWS_PROFILE="lake") == {"n": 1, "k": 7}
