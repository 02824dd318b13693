"""Pins the Flight SQL of release 0.1.0: what ADBC sees, and by hand the calls of other drivers.

This file is never edited.
"""

import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.flight as flight
import pytest
from adbc_driver_flightsql import dbapi
from adbc_driver_manager import AdbcStatusCode, Error
from released_support import CALL, DEADLINE, ENDLESS, Node, Session, status, tuples

SETUP = """CREATE TABLE pets (id BIGINT, name VARCHAR) AS VALUES (1, 'Rex'), (2, 'Tom');
           CREATE VIEW names AS SELECT name FROM pets"""
PETS = pa.schema([("id", pa.int64()), ("name", pa.string())])


@pytest.fixture(scope="module")
def node():
    with Node("serve", "-c", SETUP) as node:
        yield node


@pytest.fixture
def session(node):
    with Session(node.url) as session:
        yield session


@pytest.fixture
def adbc(node):
    calls = ["fetch", "query", "update"]
    options = {f"adbc.flight.sql.rpc.timeout_seconds.{it}": str(DEADLINE) for it in calls}
    with dbapi.connect(node.url, db_kwargs=options, autocommit=True) as connection:
        yield connection


def rows(connection, sql, parameters=None):
    with connection.cursor() as cursor:
        return cursor.execute(sql, parameters).fetchall()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(fields):
    """A protobuf message of integers, text and bytes, by field number."""
    message = b""
    for number, value in fields.items():
        if isinstance(value, int):
            message += varint(number << 3) + varint(value)
        else:
            body = value.encode() if isinstance(value, str) else value
            message += varint(number << 3 | 2) + varint(len(body)) + body
    return message


def decode(message):
    rest, fields = iter(message), {}

    def number(first):
        return first if first < 128 else first & 127 | number(next(rest)) << 7

    for first in rest:
        tag, value = number(first), number(next(rest))
        fields[tag >> 3] = bytes(next(rest) for _ in range(value)) if tag & 7 == 2 else value
    return fields


def packed(name, fields=None):
    kind = f"type.googleapis.com/arrow.flight.protocol.sql.{name}"
    return encode({1: kind, 2: encode(fields or {})})


def update(session, command):
    descriptor = flight.FlightDescriptor.for_command(command)
    writer, answers = session.client.do_put(descriptor, pa.schema([]), CALL)
    with writer:
        writer.done_writing()
        answer = answers.read()
    return decode(answer.to_pybytes()).get(1, 0)


def prepare(session, sql):
    """The handle, and the names of the result's columns."""
    request = packed("ActionCreatePreparedStatementRequest", {1: sql})
    [answer] = session.act("CreatePreparedStatement", request)
    fields = decode(decode(answer)[2])
    return fields[1], pa.ipc.read_schema(pa.py_buffer(fields[2])).names if fields.get(2) else []


def test_parameters(adbc):
    assert rows(adbc, "SELECT id FROM pets WHERE id > ? AND name <> ?", (0, "Rex")) == [(2,)]
    assert rows(adbc, "SELECT id FROM pets WHERE name = $2 AND id = $1", (1, "Rex")) == [(1,)]
    assert rows(adbc, "SELECT '?', id FROM pets ORDER BY id LIMIT ?", (1,)) == [("?", 1)]
    values = (datetime.date(2020, 2, 29), Decimal("1.5"), b"\0", None)
    assert rows(adbc, "SELECT ?, ?, ?, ?", values) == [values]
    with adbc.cursor() as cursor:
        assert cursor.adbc_prepare("SELECT 1 FROM pets WHERE id = $1").types == [pa.int64()]
        assert cursor.adbc_execute_schema("SELECT * FROM pets") == PETS


def test_an_update_runs_once_per_row_of_parameters(adbc):
    with adbc.cursor() as cursor:
        cursor.executescript("CREATE TABLE notes (id INT)")
        cursor.executemany("INSERT INTO notes VALUES (?)", [(1,), (2,), (3,)])
        assert cursor.rowcount == 3
        cursor.executemany("DELETE FROM notes WHERE id = ?", [(2,), (9,)])
        assert cursor.rowcount == 1
    assert rows(adbc, "SELECT id FROM notes ORDER BY id") == [(1,), (3,)]
    rows(adbc, "DROP TABLE notes")


def test_a_result_is_one_partition(adbc):
    with adbc.cursor() as cursor:
        [partition], schema = cursor.adbc_execute_partitions("SELECT * FROM pets ORDER BY id DESC")
        cursor.adbc_read_partition(partition)
        assert (schema, cursor.fetchall()) == (PETS, [(2, "Tom"), (1, "Rex")])


def test_creating_an_exchange_does_not_use_up_its_rows(adbc, session):
    assert rows(adbc, "CREATE EXCHANGE e AS SELECT 7 AS n") == []
    assert tuples(session.read("e/0")) == [(7,)]
    session.info("DROP EXCHANGE e")


def test_session_options(adbc):
    name, options = "adbc.flight.sql.session.option.flightx.drivers", adbc.adbc_connection
    options.set_options(**{name: "3"})
    assert options.get_option(name) == rows(adbc, "SHOW flightx.drivers")[0][1] == "3"
    options.set_options(**{"adbc.flight.sql.session.optionerase.flightx.drivers": ""})
    assert options.get_option(name) == "auto"
    assert (adbc.adbc_current_catalog, adbc.adbc_current_db_schema) == ("datafusion", "public")
    adbc.adbc_current_db_schema = "information_schema"
    assert rows(adbc, "SELECT table_type FROM tables WHERE table_name = 'names'") == [("VIEW",)]


def test_a_cookie_carries_the_session_to_another_connection(node):
    cookies = []

    class Keeper(flight.ClientMiddleware):
        def received_headers(self, headers):
            cookies.extend(headers.get("set-cookie", []))

    class Keepers(flight.ClientMiddlewareFactory):
        def start_call(self, info):
            return Keeper()

    with Session(node.url, middleware=[Keepers()]) as first:
        first.info("SET flightx.drivers = 3")
    cookie = cookies[0].split(";")[0]
    assert cookie.startswith("flightx_session=")
    with Session(node.url) as second:
        headers = [(b"cookie", cookie.encode())]
        second.call = flight.FlightCallOptions(timeout=DEADLINE, headers=headers)
        assert second.records("SHOW flightx.drivers")[0]["value"] == "3"
        assert list(map(decode, second.act("CloseSession"))) == [{1: 1}]
        with status("NOT_FOUND"):
            second.info("SELECT 1")


def test_metadata_through_adbc(adbc):
    assert adbc.adbc_get_info()["vendor_name"] == "flightx"
    assert {"TABLE", "VIEW"} <= set(adbc.adbc_get_table_types())
    assert adbc.adbc_get_table_schema("pets") == PETS
    with pytest.raises(Error) as caught:
        adbc.adbc_get_table_schema("nothing")
    assert caught.value.status_code == AdbcStatusCode.NOT_FOUND


def test_metadata_by_hand(session):
    def fetch(name, fields=None):
        return session.rows(packed(f"CommandGet{name}", fields))

    assert ("datafusion",) in fetch("Catalogs")
    assert fetch("DbSchemas", {1: "datafusion", 2: "pub%"}) == [("datafusion", "public")]
    assert fetch("Tables", {3: "na_es"}) == [("datafusion", "public", "names", "VIEW")]
    [(*table, schema)] = fetch("Tables", {3: "pets", 4: "TABLE", 5: 1})
    assert table == ["datafusion", "public", "pets", "TABLE"]
    assert pa.ipc.read_schema(pa.py_buffer(schema)) == PETS
    for name in ["PrimaryKeys", "ExportedKeys", "ImportedKeys", "CrossReference"]:
        assert fetch(name, {3: "pets"}) == []
    types = {row[:2] for row in fetch("XdbcTypeInfo")}
    assert {("BIGINT", -5), ("INTEGER", 4), ("VARCHAR", 12), ("DECIMAL", 3)} <= types
    name, read_only, cancels, quote = 0, 3, 9, 504
    expected = {name: "flightx", read_only: False, cancels: True, quote: '"'}
    assert dict(fetch("SqlInfo")).items() >= expected.items()


def test_a_prepared_statement_without_columns_runs_as_an_update(session):
    """The JDBC driver prepares every statement, and tells the two kinds apart in this way."""
    handle, names = prepare(session, "SELECT name FROM names ORDER BY 1")
    query = packed("CommandPreparedStatementQuery", {1: handle})
    assert (names, session.rows(query)) == (["name"], [("Rex",), ("Tom",)])
    session.act(
        "ClosePreparedStatement", packed("ActionClosePreparedStatementRequest", {1: handle})
    )
    with status("NOT_FOUND"):
        session.info(query)
    for sql, count in [("CREATE TABLE t (n INT)", 0), ("INSERT INTO t VALUES (1), (2)", 2)]:
        handle, names = prepare(session, sql)
        assert names == []
        assert update(session, packed("CommandPreparedStatementUpdate", {1: handle})) == count
    assert update(session, packed("CommandStatementUpdate", {1: "DROP TABLE t"})) == 0


@pytest.mark.parametrize("action", ["CancelFlightInfo", "CancelQuery"])
def test_cancelling(session, action):
    info = session.info(packed("CommandStatementQuery", {1: ENDLESS}))
    stream = session.open(info.endpoints[0].ticket)
    stream.read_chunk()
    if action == "CancelQuery":
        [answer] = session.act(action, packed("ActionCancelQueryRequest", {1: info.serialize()}))
        answer = decode(answer)[2]
    else:
        [answer] = session.act(action, encode({1: info.serialize()}))
    assert decode(answer) == {1: 1}
    with status("ABORTED"):
        stream.read_all()


def test_the_list_of_actions(session):
    assert {action.type for action in session.client.list_actions(CALL)} >= {
        *("acknowledge", "close", "lane_batch", "status", "query", "kill"),
        *("CancelFlightInfo", "CancelQuery", "CreatePreparedStatement", "ClosePreparedStatement"),
        *("SetSessionOptions", "GetSessionOptions", "CloseSession"),
    }
