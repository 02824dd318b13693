"""Flight SQL through ADBC and Polars, and by hand for the calls that only other drivers make."""

import datetime
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from adbc_driver_flightsql import ConnectionOptions, DatabaseOptions, dbapi
from adbc_driver_manager import AdbcStatusCode, Error
from flight_sql_wire import act, command, encode, fetch, packed, prepare, update
from flights import (
    CALL,
    KEYS,
    ROWS,
    SMALL_BUFFERS,
    assert_every_row_once,
    assert_split_by_key,
    drop_all,
    pairs,
    refused,
)
from support import DEADLINE_SECONDS, Cluster, eventually

# 192 MiB: ten times the 16 MiB to which ADBC's window can grow, and the buffers.
LARGE = f"SELECT value AS id, value % {KEYS} AS k, repeat('x', 3072) AS pad FROM range({ROWS})"
ENDLESS = "SELECT value FROM range(1000000000000000)"
PETS = pa.table({"id": [1, 2, 3], "name": ["Rex", "Tom", None], "kg": [30.5, 4.0, 0.1]})
OPTION = ConnectionOptions.OPTION_SESSION_OPTION_PREFIX.value


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lake")


@pytest.fixture(scope="module")
def shared_server(folder):
    pq.write_table(PETS, folder / "pets.parquet")
    view = "CREATE VIEW heavy_pets AS SELECT name FROM pets WHERE kg > 10"
    with Cluster() as cluster:
        yield cluster.serve("--data", folder, "--allow-write", folder, "-c", view)


@pytest.fixture
def server(shared_server):
    yield shared_server
    drop_all(shared_server)


def adbc(server, **options):
    limits = [DatabaseOptions.TIMEOUT_FETCH, DatabaseOptions.TIMEOUT_QUERY]
    options |= {limit.value: str(DEADLINE_SECONDS) for limit in limits}
    return dbapi.connect(server.url, db_kwargs=options, autocommit=True)


@pytest.fixture
def connection(server):
    with adbc(server) as opened:
        yield opened


@pytest.fixture
def cursor(connection):
    with connection.cursor() as opened:
        yield opened


@pytest.fixture
def client(server):
    with server.connect() as opened:
        yield opened


def rows(connection, sql, parameters=None):
    with connection.cursor() as cursor:
        return cursor.execute(sql, parameters).fetchall()


def state_of(server, sql):
    return [row["state"] for row in server.sql("SHOW QUERIES") if row["sql"] == sql]


def test_a_large_result_comes_whole_in_messages_under_four_mebibytes(server):
    limit = {DatabaseOptions.WITH_MAX_MSG_SIZE.value: str(4 << 20)}
    with adbc(server, **limit) as connection, connection.cursor() as cursor:
        for setting in SMALL_BUFFERS:
            cursor.execute(setting)
        assert_every_row_once(map(pairs, cursor.execute(LARGE).fetch_record_batch()))
        cursor.execute("SET flightx.output_buffer_size = '64MiB'")
        cursor.execute("SET flightx.page_size = '16MiB'")
        cursor.execute("SET datafusion.execution.batch_size = 8192")
        assert cursor.execute(f"{LARGE} LIMIT 10000").fetch_arrow_table().num_rows == 10_000


def test_results_have_plain_types(cursor):
    sql = """SELECT name, arrow_cast(name, 'Dictionary(Int32, Utf8)') AS coded, [name] AS names,
             arrow_cast(name, 'BinaryView') AS bytes FROM pets ORDER BY id"""
    table = cursor.execute(sql).fetch_arrow_table()
    assert table.schema.types == [pa.string(), pa.string(), pa.list_(pa.string()), pa.binary()]
    assert table["coded"] == PETS["name"]
    assert cursor.adbc_execute_schema(sql) == table.schema


@pytest.mark.parametrize(
    "sql, parameters, expected",
    [
        ("SELECT name FROM pets WHERE id = $1", (2,), [("Tom",)]),
        ("SELECT id FROM pets WHERE kg > ? AND name <> ?", (1, "Rex"), [(2,)]),
        ("SELECT id FROM pets WHERE id IN ($2, $1, $2) ORDER BY id", (3, 1), [(1,), (3,)]),
        ("SELECT id FROM pets WHERE name = $2", ("unused", "Rex"), [(1,)]),
        ("SELECT * FROM (VALUES (?, ?))", (1, "a"), [(1, "a")]),
        ("SELECT id FROM pets WHERE name = ?", ("' OR '' = '",), []),
        ("SELECT id FROM pets WHERE name LIKE ?", ("T%",), [(2,)]),
        ("SELECT id FROM pets WHERE id = ?", (None,), []),
        ("SELECT id FROM pets WHERE id >= ? ORDER BY id", (2.5,), [(3,)]),
        ("SELECT id FROM pets ORDER BY id LIMIT ?", (1,), [(1,)]),
        ("SELECT '?', id + ? FROM pets WHERE id = ?", (10, 1), [("?", 11)]),
        ("SELECT (SELECT max(id) FROM pets WHERE id < ?)", (3,), [(2,)]),
        ("SELECT ?, ?, ?", values := (datetime.date(2020, 2, 29), Decimal("1.5"), b"\0"), [values]),
    ],
)
def test_parameters(connection, sql, parameters, expected):
    assert rows(connection, sql, parameters) == expected


def test_a_prepared_statement_runs_again_with_other_parameters(cursor):
    sql = "SELECT name FROM pets WHERE id = $1 AND kg < $2"
    assert cursor.adbc_prepare(sql).types == [pa.int64(), pa.float64()]
    assert cursor.execute(sql, (1, 99)).fetchall() == [("Rex",)]
    assert cursor.execute(sql, (2, 99)).fetchall() == [("Tom",)]
    assert cursor.execute(sql, (1, 9)).fetchall() == []


@pytest.mark.parametrize(
    "sql, parameters, why",
    [
        ("SELEC 1", None, "SELEC"),
        ("SELECT colour FROM pets", None, "colour"),
        ("SELECT 1 / (id - 2) FROM pets", None, "Divide by zero"),
        ("SELECT name FROM pets WHERE id = $1", None, "1 parameter, but is bound to 0"),
        ("SELECT name FROM pets WHERE id = $who", (1,), "who"),
        ("CREATE VIEW v AS SELECT ?", (1,), "cannot hold parameters"),
        ("SELECT $4000000000", (1,), "65535"),
        ("SELECT ?", pa.record_batch({"id": [2, 1]}), "one row of parameters, not 2"),
        ("SELECT name FROM pets WHERE id = $1 AND kg = $2", (1,), "2 parameters"),
        ("SELECT name FROM pets WHERE id = $1", (1, 2), "1 parameter"),
        ("SELECT name FROM pets WHERE id = $1", ("one",), "one"),
    ],
)
def test_an_error_names_its_cause_and_the_connection_lives_on(connection, sql, parameters, why):
    with pytest.raises((Error, pa.ArrowException), match=why):
        rows(connection, sql, parameters)
    assert rows(connection, "SELECT count(*) FROM pets") == [(3,)]


def test_updates_count_their_rows(connection, cursor, folder):
    def count(sql, parameters=None):
        cursor.executemany(sql, parameters)
        return cursor.rowcount

    cursor.executescript("CREATE TABLE notes (id INT, note VARCHAR)")
    try:
        insert = "INSERT INTO notes VALUES (?, ?)"
        assert count(insert, [(1, "a"), (2, None), (3, "c"), (4, "d")]) == 4
        assert count("UPDATE notes SET note = ?, id = id * ? WHERE id > ?", [("z", 2.5, 3.5)]) == 1
        assert count("DELETE FROM notes WHERE note = ?", [("c",), ("none",)]) == 1
        assert count(insert, PETS.select(["id", "name"]).slice(0, 0).to_reader()) == 0
        with pytest.raises(Error, match="many"):
            count(insert, [("many", "b")])
        assert count(f"COPY notes TO '{folder}/out/notes.parquet'") == 3
        expected = [(1, "a"), (2, None), (10, "z")]
        assert rows(connection, "SELECT * FROM notes ORDER BY id") == expected
        assert pq.read_table(folder / "out/notes.parquet").num_rows == 3
    finally:
        rows(connection, "DROP TABLE notes")


def test_preparing_a_statement_does_not_run_it(server, cursor):
    for sql in ["CREATE EXCHANGE e AS SELECT 1", "DROP VIEW heavy_pets"]:
        cursor.adbc_prepare(sql)
    assert server.sql("SHOW EXCHANGES") == []
    assert server.sql("SELECT * FROM heavy_pets") == [{"name": "Rex"}]


def test_settings_belong_to_the_session(server, connection):
    setting = "SELECT value FROM information_schema.df_settings WHERE name = 'flightx.drivers'"
    cookies = {DatabaseOptions.WITH_COOKIE_MIDDLEWARE.value: "true"}
    default = rows(connection, setting)
    with adbc(server) as by_sql, adbc(server, **cookies) as by_option:
        rows(by_sql, "SET flightx.drivers = 37")
        options = by_option.adbc_connection
        options.set_options(**{f"{OPTION}flightx.drivers": "41"})
        assert [rows(c, setting) for c in (by_sql, by_option)] == [[("37",)], [("41",)]]
        assert rows(connection, setting) == default
        assert options.get_option(f"{OPTION}flightx.drivers") == "41"

        for name, value in [("flightx.colour", "red"), ("flightx.drivers", "many")]:
            with pytest.raises(Error, match=name):
                options.set_options(**{OPTION + name: value})
        erase = ConnectionOptions.OPTION_ERASE_SESSION_OPTION_PREFIX.value
        options.set_options(**{f"{erase}flightx.drivers": ""})
        assert rows(by_option, setting) == default


def test_the_current_schema_is_a_session_option(server, connection):
    server.sql("CREATE SCHEMA zoo", "CREATE VIEW zoo.pets AS SELECT 'lion' AS name")
    assert connection.adbc_current_db_schema == "public"
    connection.adbc_current_db_schema = "zoo"
    assert connection.adbc_current_db_schema == "zoo"
    assert rows(connection, "SELECT name FROM pets") == [("lion",)]
    server.sql("DROP SCHEMA zoo CASCADE")


def test_metadata(connection):
    assert connection.adbc_get_info()["vendor_name"] == "flightx"
    assert {"TABLE", "VIEW"} <= set(connection.adbc_get_table_types())
    assert connection.adbc_get_table_schema("pets") == PETS.schema
    with pytest.raises(Error) as caught:
        connection.adbc_get_table_schema("nothing")
    assert caught.value.status_code == AdbcStatusCode.NOT_FOUND

    def tables(**filters):
        [catalog] = connection.adbc_get_objects(**filters).read_all().to_pylist()
        assert catalog["catalog_name"] == connection.adbc_current_catalog
        return {
            table["table_name"]: (table["table_type"], len(table["table_columns"]))
            for schema in catalog["catalog_db_schemas"]
            for table in schema["db_schema_tables"]
        }

    assert tables(db_schema_filter="public") == {"pets": ("TABLE", 3), "heavy_pets": ("VIEW", 1)}
    assert tables(table_name_filter="h%pet_") == {"heavy_pets": ("VIEW", 1)}


def test_partitions_of_a_result_outlive_their_connection(server):
    with adbc(server) as planner, planner.cursor() as cursor:
        sql = "SELECT name FROM pets WHERE id = ?"
        [partition], schema = cursor.adbc_execute_partitions(sql, (2,))
    with adbc(server) as reader, reader.cursor() as cursor:
        cursor.adbc_read_partition(partition)
        assert cursor.fetch_arrow_table() == pa.table({"name": ["Tom"]}, schema)


def test_adbc_makes_an_exchange_and_reads_its_partitions(server, cursor, client):
    for setting in SMALL_BUFFERS:
        cursor.execute(setting)
    options = "WITH (buffer_size = '1MiB', stall_timeout = '100ms')"
    cursor.execute(f"CREATE EXCHANGE e PARTITION BY HASH (k) INTO 3 {options} AS {LARGE}")
    assert cursor.execute("SHOW EXCHANGES").fetch_arrow_table()["partition"].to_pylist() == [
        0,
        1,
        2,
    ]
    parts = []
    for endpoint in client.get_flight_info(flight.FlightDescriptor.for_path("e")).endpoints:
        cursor.adbc_read_partition(encode((3, endpoint.serialize())))
        parts.append([pair for batch in cursor.fetch_record_batch() for pair in pairs(batch)])
    assert_split_by_key(parts)


def test_polars(connection):
    assert pl.read_database("SELECT * FROM pets ORDER BY id", connection).equals(pl.DataFrame(PETS))
    for setting in SMALL_BUFFERS:
        rows(connection, setting)
    frames = pl.read_database(LARGE, connection, iter_batches=True)
    assert_every_row_once(frame.select("id", "k").rows() for frame in frames)


def test_closing_a_cursor_early_frees_the_query(server, connection):
    with connection.cursor() as cursor:
        assert len(cursor.execute(ENDLESS).fetchmany(200)) == 200
        assert not server.is_idle()
    eventually(server.is_idle, "the query to stop")


def test_adbc_cancels_a_query_that_has_no_rows_yet(server, cursor):
    sql = f"{ENDLESS} WHERE value % 7 = 8"

    # In the main thread, ADBC would raise KeyboardInterrupt.
    with ThreadPoolExecutor() as pool:
        fetching = pool.submit(lambda: cursor.execute(sql).fetchall())
        eventually(lambda: state_of(server, sql) == ["running"], "the query to run")
        cursor.adbc_cancel()
        with pytest.raises((Error, pa.ArrowException, OSError), match="(?i)cancel"):
            fetching.result()
    eventually(lambda: state_of(server, sql) == ["cancelled"], "the query to be cancelled")


@pytest.mark.parametrize("action", ["CancelFlightInfo", "CancelQuery"])
def test_cancel_actions(server, client, action):
    info = client.get_flight_info(command("CommandStatementQuery", (1, ENDLESS)), CALL)
    stream = client.do_get(info.endpoints[0].ticket, CALL)
    stream.read_chunk()
    if action == "CancelQuery":
        act(client, action, packed("ActionCancelQueryRequest", (1, info.serialize())))
    else:
        assert act(client, action, encode((1, info.serialize()))) == {1: 1}
    query_id = json.loads(info.app_metadata)["query_id"]
    with refused("ABORTED", "cancelled"):
        stream.read_all()
    assert [q["state"] for q in server.sql("SHOW QUERIES") if q["id"] == query_id] == ["cancelled"]


def test_the_catalog_calls_of_a_database_browser(client):
    [catalog] = fetch(client, "CommandGetCatalogs")["catalog_name"].to_pylist()
    schemas = fetch(client, "CommandGetDbSchemas", (1, catalog), (2, "pub%"))
    assert schemas.to_pylist() == [{"catalog_name": catalog, "db_schema_name": "public"}]
    [table] = fetch(client, "CommandGetTables", (2, "public"), (4, "TABLE"), (5, 1)).to_pylist()
    assert table["table_name"] == "pets"
    assert pa.ipc.read_schema(pa.py_buffer(table["table_schema"])) == PETS.schema

    for name in ["PrimaryKeys", "ExportedKeys", "ImportedKeys", "CrossReference"]:
        keys = fetch(client, f"CommandGet{name}", (3, "pets"))
        assert keys.num_rows == 0 and "key_sequence" in keys.column_names

    types = fetch(client, "CommandGetXdbcTypeInfo")["type_name"].to_pylist()
    assert {"BIGINT", "VARCHAR", "DECIMAL", "TIMESTAMP"} <= set(types)
    assert fetch(client, "CommandGetXdbcTypeInfo", (1, 4))["type_name"].to_pylist() == ["INTEGER"]

    info = {
        row["info_name"]: row["value"] for row in fetch(client, "CommandGetSqlInfo").to_pylist()
    }
    name, read_only, transactions, cancel, quote, keywords, numeric = 0, 3, 8, 9, 504, 508, 509
    assert [info[key] for key in (name, read_only, transactions, cancel, quote)] == [
        *("flightx", False, 0, True, '"')
    ]
    assert "EXCHANGE" in info[keywords] and "ABS" in map(str.upper, info[numeric])
    assert fetch(client, "CommandGetSqlInfo", (1, quote)).num_rows == 1


def test_the_calls_of_the_jdbc_driver(server, client):
    """It prepares every statement, and takes one without result columns for an update."""

    def columns(prepared):
        return pa.ipc.read_schema(pa.py_buffer(prepared[2])).names if prepared.get(2) else []

    query = prepare(client, "SELECT name FROM heavy_pets")
    assert columns(query) == ["name"]
    handle = (1, query[1])
    assert fetch(client, "CommandPreparedStatementQuery", handle).to_pylist() == [{"name": "Rex"}]
    close = flight.Action(
        "ClosePreparedStatement", packed("ActionClosePreparedStatementRequest", handle)
    )
    list(client.do_action(close, CALL))

    for sql, count in [
        ("CREATE TABLE jdbc (n INT)", 0),
        ("INSERT INTO jdbc VALUES (1), (2)", 2),
        ("SET flightx.drivers = 3", 0),
        ("CREATE EXCHANGE e AS SELECT 1", 0),
    ]:
        prepared = prepare(client, sql)
        assert columns(prepared) == []
        assert update(client, "CommandPreparedStatementUpdate", (1, prepared[1])) == count
    assert len(server.sql("SHOW EXCHANGES")) == 1
    assert update(client, "CommandStatementUpdate", (1, "DROP TABLE jdbc")) == 0


def test_bad_commands_are_refused(client):
    for descriptor, code, why in [
        (command("CommandStatementSubstraitPlan"), "UNIMPLEMENTED", "Substrait"),
        (command("CommandPreparedStatementQuery", (1, b"\xff")), "NOT_FOUND", "prepared"),
        (flight.FlightDescriptor.for_command(b"\xff\xfe"), "INVALID_ARGUMENT", "UTF-8"),
        (flight.FlightDescriptor.for_command(""), "INVALID_ARGUMENT", "statement"),
    ]:
        with refused(code, why):
            client.get_flight_info(descriptor, CALL)
    with refused("UNIMPLEMENTED", "dance"):
        act(client, "dance")
    for action in ["CreatePreparedStatement", "CancelFlightInfo", "SetSessionOptions"]:
        with refused("INVALID_ARGUMENT"):
            act(client, action, b"\xff")


def test_adbc_gives_the_token_as_a_header_or_as_a_password(cluster):
    server = cluster.serve(env={"FLIGHTX_TOKEN": "sesame"})
    header = DatabaseOptions.AUTHORIZATION_HEADER.value
    for options in [{header: "Bearer sesame"}, {"username": "anyone", "password": "sesame"}]:
        with adbc(server, **options) as connection:
            assert rows(connection, "SELECT ?", (1,)) == [(1,)]
    with pytest.raises(Error, match="token is wrong"):
        adbc(server, username="anyone", password="barley")
