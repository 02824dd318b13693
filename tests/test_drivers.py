"""The calls of the C++, ODBC and JDBC drivers, made in their order and with their types.

pyarrow's Flight client is the C++ one, so the hangs here are those of the real transport.
"""

import datetime

import pyarrow as pa
import pyarrow.flight as flight
import pytest
from adbc_driver_flightsql import dbapi
from flight_sql_wire import command, decode, fetch, prepare
from flights import CALL
from support import Cluster, execute
from watched import in_background

EVENTS = """CREATE TABLE events AS SELECT 1 AS id, 'a' AS name, 12.5::DECIMAL(9, 2) AS price,
    TIMESTAMP '2024-05-06 07:08:09.123' AS at, TIME '07:08:09' AS clock, DATE '2024-05-06' AS day,
    arrow_cast(TIMESTAMP '2024-05-06 07:08:09', 'Timestamp(s, "UTC")') AS zoned,
    arrow_cast(DATE '2024-05-06', 'Date64') AS long_day"""
JAVA = [("grpc.primary_user_agent", "grpc-java-netty/1.71.0")]
SETTING = "SELECT value FROM information_schema.df_settings WHERE name = 'flightx.drivers'"


@pytest.fixture(scope="module")
def shared_server():
    with Cluster() as cluster:
        yield cluster.serve("-c", EVENTS)


@pytest.fixture
def client(server):
    with server.connect() as opened:
        yield opened


def schema_of(message):
    return pa.ipc.read_schema(pa.py_buffer(message))


def test_an_update_is_answered_before_the_client_closes_its_side(client):
    for sql, count in [("CREATE TABLE u (n INT)", 0), ("INSERT INTO u VALUES (1), (2)", 2)]:
        update = command("CommandStatementUpdate", (1, sql))
        writer, answers = client.do_put(update, pa.schema([]), CALL)
        assert decode(answers.read().to_pybytes()).get(1, 0) == count
        writer.close()

    parameters = pa.record_batch({"n": [3, 4]})
    update = command("CommandStatementUpdate", (1, "INSERT INTO u VALUES (?)"))
    writer, answers = client.do_put(update, parameters.schema, CALL)
    with writer:
        writer.write_batch(parameters)
    assert execute(client, "SELECT sum(n) AS n FROM u")["n"][0].as_py() == 10


class Handshake(flight.ClientAuthHandler):
    """ODBC's writes an empty request, perhaps a little late, and reads nothing."""

    def __init__(self, *steps):
        super().__init__()
        self.steps, self.token = steps, b""

    def authenticate(self, outgoing, incoming):
        for step in self.steps:
            if step == "write":
                outgoing.write(b"")
            elif step == "read":
                self.token = incoming.read()
            else:
                step()

    def get_token(self):
        return self.token


@pytest.mark.parametrize("steps", ["write", "pause write", "write read", "read", "pause"])
def test_a_handshake_ends_in_whatever_order_its_client_goes(server, client, steps):
    def pause():
        server.sql("SELECT count(*) FROM range(100000)")

    handshake = Handshake(*(pause if step == "pause" else step for step in steps.split()))
    in_background(client.authenticate, handshake, CALL).result(CALL.timeout)
    assert execute(client, "SELECT 1").num_rows == 1


def test_the_token_of_a_handshake_names_a_session_on_any_connection(server):
    with server.connect() as first, server.connect() as second:
        mine = flight.FlightCallOptions(headers=[first.authenticate_basic_token("me", "any")])
        execute(first, "SET flightx.drivers = 37", mine)
        assert execute(second, SETTING, mine)["value"].to_pylist() == ["37"]
        assert execute(second, SETTING)["value"].to_pylist() != ["37"]


@pytest.mark.parametrize(
    ("column", "number"),
    [
        ("at", 1_714_979_289_123),
        ("zoned", 1_714_979_289_000),
        ("clock", 25_689_000),
        ("day", 19_849),
        ("long_day", 19_849),
    ],
)
def test_jdbc_writes_milliseconds_and_days_into_the_announced_type(client, column, number):
    prepared = prepare(client, f"SELECT id FROM events WHERE {column} = ?")
    [parameter] = schema_of(prepared[3])
    raw = pa.array([number], pa.int64() if parameter.type.bit_width == 64 else pa.int32())
    batch = pa.record_batch([raw.view(parameter.type)], schema=pa.schema([parameter]))
    handle = (1, prepared[1])
    writer, _ = client.do_put(command("CommandPreparedStatementQuery", handle), batch.schema, CALL)
    with writer:
        writer.write_batch(batch)
    assert fetch(client, "CommandPreparedStatementQuery", handle).to_pylist() == [{"id": 1}]


def test_a_finer_timestamp_than_announced_keeps_its_digits(server):
    moment = datetime.datetime(2024, 5, 6, 7, 8, 9, 123_001)
    with dbapi.connect(server.url, autocommit=True) as db, db.cursor() as cursor:
        sql = "SELECT at = $1, at < $1 FROM events"
        assert cursor.execute(sql, (moment,)).fetchall() == [(False, True)]


@pytest.mark.parametrize(
    ("sql", "types"),
    [
        ("SELECT id FROM events LIMIT ? OFFSET ?", "int64 int64"),
        ("SELECT CAST(? AS INT), ?::DOUBLE, TRY_CAST(? AS DATE)", "int32 double date32[day]"),
        ("SELECT id FROM events WHERE ? AND NOT ?", "bool bool"),
        ("SELECT id FROM events WHERE ?", "bool"),
        ("SELECT lower(?), name || ?, substr(name, ?) FROM events", "string string int64"),
        ("SELECT coalesce(?, id), CASE WHEN ? THEN ? ELSE id END FROM events", "int64 bool int64"),
        ("SELECT id FROM events WHERE id IN (SELECT id + ? FROM events)", "int64"),
        ("SELECT id FROM events WHERE at BETWEEN ? AND ?", "timestamp[ms] timestamp[ms]"),
        ("INSERT INTO events (id, at) VALUES (?, ?)", "int64 timestamp[ms]"),
        ("UPDATE events SET at = ? WHERE id = ?", "timestamp[ms] int64"),
        ("SELECT ?, ? IS NULL", "null null"),
    ],
)
def test_a_parameter_has_the_type_that_its_place_needs(client, sql, types):
    assert [str(it) for it in schema_of(prepare(client, sql)[3]).types] == types.split()


def test_java_can_bind_nothing_to_null_and_so_is_told_text(server):
    with server.connect(generic_options=JAVA) as client:
        assert schema_of(prepare(client, "SELECT ?")[3]).types == [pa.string()]


def test_columns_have_precision_scale_and_type_name_wherever_a_driver_looks(client):
    def facts(schema):
        keys = [f"ARROW:FLIGHT:SQL:{key}".encode() for key in ["TYPE_NAME", "PRECISION", "SCALE"]]
        return {it.name: b" ".join(it.metadata.get(key, b"-") for key in keys) for it in schema}

    sql = "SELECT * FROM events"
    query = command("CommandStatementQuery", (1, sql))
    [table] = fetch(client, "CommandGetTables", (3, "events"), (5, 1)).to_pylist()
    for schema in [
        client.get_flight_info(query, CALL).schema,
        client.get_schema(query, CALL).schema,
        fetch(client, "CommandStatementQuery", (1, sql)).schema,
        schema_of(prepare(client, sql)[2]),
        schema_of(table["table_schema"]),
    ]:
        assert facts(schema) == {
            "id": b"BIGINT 19 0",
            "name": b"VARCHAR - -",
            "price": b"DECIMAL 9 2",
            "at": b"TIMESTAMP 29 9",
            "clock": b"TIME 18 9",
            "day": b"DATE 10 -",
            "zoned": b"TIMESTAMP WITH TIME ZONE 25 0",
            "long_day": b"DATE 10 -",
        }
    assert not any(field.metadata for field in execute(client, sql).schema)


def test_sql_info_has_every_key_in_the_width_that_drivers_cast_it_to(client):
    info = fetch(client, "CommandGetSqlInfo").combine_chunks()
    values = info["value"].chunk(0)
    members = [values.type[code].name for code in values.type_codes.to_pylist()]
    kinds = dict(zip(info["info_name"].to_pylist(), members, strict=True))
    assert set(kinds) >= {*range(6), *range(8, 12), 100, 101, *range(500, 577)}
    longs = {503, 505, 507, *range(541, 556), *range(557, 563)}
    bitmasks = {8, 100, 101, 522, 525, 526, 528, 533, 534, 535, 538, 540, 564, *range(567, 572)}
    assert {key for key, kind in kinds.items() if kind == "bigint_value"} == longs
    assert {key for key, kind in kinds.items() if kind == "int32_bitmask"} == bitmasks
    assert kinds[517] == "int32_to_int32_list_map"
