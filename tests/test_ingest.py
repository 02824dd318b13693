"""Bulk uploads into tables, batches of updates and temporary tables, through ADBC."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from adbc_driver_flightsql import dbapi
from adbc_driver_manager import Error
from support import Cluster, eventually

pytestmark = pytest.mark.filterwarnings("ignore:Cannot disable autocommit")

ZONES = pa.table({"Id": [1, 2], "name": pa.array(["north", "south"]).dictionary_encode()})
MEBIBYTE = pa.record_batch({"pad": ["x" * 1024] * 1024})


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    pq.write_table(pa.table({"zone": [1, 1, 2, 3]}), folder / "trips.parquet")
    with Cluster() as cluster:
        yield cluster.serve("--data", folder, "--memory-limit", "128MiB")


def connect(server):
    return dbapi.connect(server.url, autocommit=True)


@pytest.fixture
def cursor(server):
    with connect(server) as connection, connection.cursor() as cursor:
        yield cursor
    server.sql("DROP TABLE IF EXISTS t")


def rows(cursor, sql):
    cursor.execute(sql)
    return cursor.fetchall()


def stream(count, then=None):
    def batches():
        yield from [MEBIBYTE] * count
        if then:
            raise then

    return pa.RecordBatchReader.from_batches(MEBIBYTE.schema, batches())


def test_every_mode(cursor, server):
    with pytest.raises(Error, match="not found"):
        cursor.adbc_ingest("t", ZONES, mode="append")
    assert cursor.adbc_ingest("t", ZONES) == 2
    joined = "SELECT name, count(*) FROM trips JOIN t ON zone = id GROUP BY name ORDER BY name"
    assert rows(cursor, joined) == [("north", 2), ("south", 1)]
    with pytest.raises(Error, match="already exists"):
        cursor.adbc_ingest("T", ZONES)
    cursor.adbc_ingest("T", pa.table({"NAME": ["east"], "id": pa.array([3], pa.int8())}), "append")
    cursor.adbc_ingest("t", pa.table({"id": [4]}), "create_append", db_schema_name="public")
    assert rows(cursor, "SELECT * FROM t WHERE id > 2 ORDER BY id") == [(3, "east"), (4, None)]
    cursor.adbc_ingest("t", pa.table({"other": [1.5]}), "replace")
    cursor.execute("UPDATE t SET other = 2 * other")
    assert server.sql("SELECT * FROM t") == [{"other": 3.0}]
    assert cursor.adbc_ingest("t", ZONES.to_batches()[0].slice(0, 0), "replace") == 0
    assert rows(cursor, "SELECT name FROM t") == []


def test_a_name_stays_a_name(cursor):
    name = 'a "b".c; DROP TABLE trips'
    for _ in range(2):
        cursor.adbc_ingest(name, pa.table({name: [1]}), "create_append")
    quoted = '"' + name.replace('"', '""') + '"'
    assert rows(cursor, f"SELECT sum({quoted}) FROM {quoted}") == [(2,)]
    cursor.execute(f"DROP TABLE {quoted}")


def test_an_upload_that_does_not_fit_changes_nothing(cursor):
    cursor.execute("CREATE TABLE t (id INT PRIMARY KEY, note VARCHAR DEFAULT 'none')")
    cursor.adbc_ingest("t", pa.table({"id": [1]}), "append")
    for columns, cause in [
        ({"id": [2, 1]}, "twice"),
        ({"id": [2.0, 2.5]}, "2.5 would not stay"),
        ({"id": [2, 2**40]}, "cannot become"),
        ({"id": [2], "nose": ["x"]}, "Did you mean 'note'"),
    ]:
        with pytest.raises(Error, match=cause):
            cursor.adbc_ingest("t", pa.table(columns), "append")
    with pytest.raises(Error, match="made of files"):
        cursor.adbc_ingest("trips", pa.table({"zone": [1]}), "append")
    assert rows(cursor, "SELECT * FROM t") == [(1, "none")]


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_an_upload_counts_against_the_memory_limit_and_a_broken_one_leaves_nothing(
    cursor, server, mode
):
    idle = server.status()["memory_bytes"]
    cursor.adbc_ingest("t", stream(20))
    assert server.status()["memory_bytes"] >= idle + (20 << 20)
    with pytest.raises(Error, match="(?i)memory"):
        cursor.adbc_ingest("t", stream(300), mode)
    with pytest.raises(Exception, match="the source broke"):
        cursor.adbc_ingest("t", stream(3, OSError("the source broke")), mode)
    assert rows(cursor, "SELECT count(*) FROM t") == [(20 * 1024,)]
    cursor.execute("DROP TABLE t")
    eventually(lambda: server.status()["memory_bytes"] <= idle, "the memory to be given back")


def test_uploads_at_once_all_land(cursor, server):
    def upload(number):
        with connect(server) as connection, connection.cursor() as own:
            own.adbc_ingest("t", pa.table({"n": [number]}), "create_append")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(upload, range(6)))
    assert rows(cursor, "SELECT count(*), sum(n) FROM t") == [(6, 15)]


def test_a_batch_of_updates_that_fails_leaves_no_rows(cursor):
    cursor.execute("CREATE TABLE t (id BIGINT PRIMARY KEY, v BIGINT)")
    cursor.executemany("INSERT INTO t VALUES (?, 1)", [(1,), (2,)])
    for sql, parameters in {
        "INSERT INTO t VALUES (?, 1)": [(3,), (4,), (3,)],
        "UPDATE t SET v = 10 / ?": [(2,), (0,)],
        "DELETE FROM t WHERE id = 2 / ?": [(1,), (0,)],
    }.items():
        with pytest.raises(Error, match="twice|zero"):
            cursor.executemany(sql, parameters)
        assert rows(cursor, "SELECT * FROM t ORDER BY id") == [(1, 1), (2, 1)]
    cursor.executemany("INSERT INTO t SELECT max(id) + ?, 0 FROM t", [(1,), (1,)])
    assert rows(cursor, "SELECT max(id) FROM t") == [(4,)]


def test_temporary_tables_belong_to_their_session(cursor, server):
    idle = server.status()["memory_bytes"]
    with connect(server) as connection, connection.cursor() as own:
        own.adbc_ingest("mine", stream(5), temporary=True)
        own.execute("CREATE TEMP TABLE trips AS SELECT max(zone) AS zone FROM trips")
        own.execute("INSERT INTO trips VALUES (7)")
        own.execute("CREATE TEMP VIEW both_zones AS SELECT sum(zone) FROM trips")
        assert rows(own, "SELECT * FROM both_zones") == [(10,)]
        assert rows(cursor, "SELECT count(*) FROM trips") == [(4,)]
        listed = "SELECT table_name FROM information_schema.tables WHERE table_name = 'mine'"
        assert (rows(own, listed), rows(cursor, listed)) == ([("mine",)], [])
        with pytest.raises(Error, match="must be temporary too"):
            own.execute("CREATE VIEW leak AS SELECT * FROM mine")
        own.execute("CREATE TABLE t AS SELECT count(*) FROM mine")
        own.adbc_ingest("trips", pa.table({"zone": [9]}), "replace")
        assert rows(own, "SELECT * FROM trips") == [(9,)]
        own.execute("DROP TABLE trips")
        assert rows(own, "SELECT count(*) FROM trips") == [(4,)]
        cursor.execute("CREATE TEMPORARY TABLE mine (n INT)")
        assert rows(cursor, "SELECT * FROM mine") == []
    assert rows(cursor, "SELECT * FROM t") == [(5 * 1024,)]
    given_back = idle + (1 << 20)
    eventually(lambda: server.status()["memory_bytes"] < given_back, "the session's tables to go")
