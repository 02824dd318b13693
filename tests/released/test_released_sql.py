"""Pins the SQL of release 0.1.0 as plain Flight runs it: statements, settings with their defaults
and spellings, the columns of SHOW, the names and types of results, and status codes.

This file is never edited.
"""

import datetime
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.flight as flight
import pyarrow.parquet as pq
import pytest
from released_support import CALL, Node, Session, columns, status

PETS = {"Id": [1, 2, 3], "Name": ["Rex", "Tom", None], "kg": [30.5, 4.0, 0.5], "owner": [7, 7, 9]}
OWNERS = {"owner": [7, 8], "town": ["Oslo", "Lima"]}
DEFAULTS = {
    "output_buffer_size": "32MiB",
    "exchange_buffer_size": "32MiB",
    "page_size": "1MiB",
    "join_distribution": "automatic",
    "broadcast_limit": "32MiB",
    "compression": "auto",
    "runtime_filters": "true",
    "min_split_size": "4MiB",
}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    pq.write_table(pa.table(PETS), folder / "pets.parquet")
    pq.write_table(pa.table(OWNERS), folder / "owners.parquet")
    with Node("serve", "--data", folder) as node:
        yield node


@pytest.fixture
def session(node):
    with Session(node.url) as session:
        yield session


def setting(session, name):
    [row] = session.records(f"SHOW {name}")
    assert row["name"] == name
    return row["value"]


def test_settings_keep_their_defaults(session):
    shown = {row["name"]: row["value"] for row in session.records("SHOW ALL")}
    assert {name: shown[f"flightx.{name}"] for name in DEFAULTS} == DEFAULTS


@pytest.mark.parametrize(
    "name, spellings",
    {
        "output_buffer_size": {"'64KiB'": "64KiB", "65536": "64KiB", "' 1.5 gb '": "1500000000B"},
        "exchange_buffer_size": {"'2M'": "2MiB", "'1g'": "1GiB", "'1TiB'": "1TiB", "'7B'": "7B"},
        "page_size": {"'.5m'": "512KiB", "'64kb'": "64000B", "'128 MiB'": "128MiB", "1": "1B"},
        "broadcast_limit": {"0": "0B", "'1.5MiB'": "1536KiB"},
        "min_split_size": {"'0'": "0B", "'1K'": "1KiB"},
        "join_distribution": {
            "'automatic'": "automatic",
            "' BROADCAST '": "broadcast",
            "partitioned": "partitioned",
        },
        "compression": {"'auto'": "auto", "'none'": "none", "'LZ4'": "lz4", "zstd": "zstd"},
        "runtime_filters": {"true": "true", "false": "false", "'FALSE'": "false"},
    }.items(),
)
def test_settings_keep_their_spellings(session, name, spellings):
    for literal, shown in spellings.items():
        assert not session.info(f"SET flightx.{name} = {literal}").endpoints
        assert setting(session, f"flightx.{name}") == shown
    session.info(f"RESET flightx.{name}")
    assert setting(session, f"flightx.{name}") == DEFAULTS[name]


def test_drivers_are_a_number_or_auto(session):
    """The release shows `auto` as the number that it stands for, which depends on the machine."""
    automatic = setting(session, "flightx.drivers")
    for back in ["SET flightx.drivers = 'AUTO'", "RESET flightx.drivers"]:
        session.info("SET flightx.drivers = 37")
        assert setting(session, "flightx.drivers") == "37"
        session.info(back)
        assert setting(session, "flightx.drivers") == automatic


def test_settings_belong_to_the_connection(node, session):
    session.info("SET FLIGHTX.Page_Size TO '2M'")
    session.info("SET datafusion.execution.batch_size = 100")
    session.info("SET TIME ZONE = '+02:00'")
    assert setting(session, "flightx.page_size") == "2MiB"
    assert setting(session, "datafusion.execution.batch_size") == "100"
    assert setting(session, "datafusion.execution.time_zone") == "+02:00"
    with Session(node.url) as other:
        assert setting(other, "flightx.page_size") == "1MiB"


@pytest.mark.parametrize(
    "sql, names",
    {
        "SHOW WORKERS": "name url state #cores version #tasks #buffered_bytes #memory_bytes "
        "#memory_limit_bytes #rows_scanned #rows_joined #rows_aggregated",
        "SHOW QUERIES": "id state #elapsed_ms #rows #network_bytes #attempt sql error",
        "SHOW EXCHANGES": "name #partition state #readers #rows_in #rows_out #buffered_bytes "
        "#spilled_bytes error",
        "SHOW TABLES": "table_catalog table_schema table_name table_type",
        "SHOW COLUMNS FROM pets": "table_catalog table_schema table_name column_name data_type "
        "is_nullable",
        "DESCRIBE pets": "column_name data_type is_nullable",
        "SHOW flightx.drivers": "name value",
        "SHOW ALL VERBOSE": "name value description",
        "EXPLAIN SELECT 1": "plan",
    }.items(),
)
def test_listings_keep_their_leading_columns(session, sql, names):
    """A name with # is a number, and any other is text."""
    expected = [(n.strip("#"), "int64" if "#" in n else "string") for n in names.split()]
    assert columns(session.table(sql).schema)[: len(expected)] == expected


def test_the_catalog_shows_tables_and_columns(session):
    tables = [row[:4] for row in session.rows("SHOW TABLES")]
    assert ("datafusion", "public", "pets", "BASE TABLE") in tables
    described = [row[:3] for row in session.rows("DESCRIBE owners")]
    assert described == [("owner", "Int64", "YES"), ("town", "Utf8View", "YES")]
    sql = "SELECT column_name FROM information_schema.columns WHERE table_name = 'pets'"
    assert session.rows(f"{sql} ORDER BY ordinal_position") == [(name,) for name in PETS]
    assert session.rows("SELECT count(*) FROM datafusion.public.pets") == [(3,)]


def test_show_workers(session):
    workers = {(row["name"], row["state"]) for row in session.records("SHOW WORKERS")}
    assert workers == {("worker-1", "active"), ("worker-2", "active")}


QUERIES = {
    "SELECT id FROM pets ORDER BY name": [(1,), (2,), (3,)],
    "SELECT id FROM pets ORDER BY name DESC LIMIT 2 OFFSET 1": [(2,), (1,)],
    "SELECT owner, sum(kg) FROM pets GROUP BY 1 HAVING count(*) > 1": [(7, 34.5)],
    "SELECT owner, count(*) FROM pets GROUP BY ROLLUP (owner) ORDER BY 1": [
        (7, 2),
        (9, 1),
        (None, 3),
    ],
    "SELECT count(DISTINCT owner), count(name), median(kg) FROM pets": [(2, 2, 4.0)],
    "SELECT id, town FROM pets FULL JOIN owners USING (OWNER) ORDER BY id": [
        (1, "Oslo"),
        (2, "Oslo"),
        (3, None),
        (None, "Lima"),
    ],
    "SELECT id FROM pets NATURAL JOIN owners ORDER BY id": [(1,), (2,)],
    "SELECT id FROM pets WHERE owner NOT IN (SELECT owner FROM owners)": [(3,)],
    "SELECT town FROM owners WHERE town NOT IN (SELECT name FROM pets)": [],
    "SELECT town FROM owners o WHERE EXISTS (SELECT 1 FROM pets WHERE owner = o.owner)": [
        ("Oslo",)
    ],
    "SELECT id FROM pets WHERE kg > (SELECT avg(kg) FROM pets)": [(1,)],
    "SELECT rank() OVER (PARTITION BY owner ORDER BY kg) FROM pets ORDER BY id": [(2,), (1,), (1,)],
    "SELECT owner FROM pets EXCEPT SELECT owner FROM owners": [(9,)],
    "SELECT owner FROM pets INTERSECT SELECT owner FROM owners": [(7,)],
    "SELECT 1 AS a, 2 AS b UNION ALL BY NAME SELECT 4 AS B, 3 AS A ORDER BY a": [(1, 2), (3, 4)],
    "WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM r WHERE n < 4) "
    "SELECT sum(n) FROM r": [(10,)],
    "SELECT unnest([1, 2]) AS n ORDER BY n": [(1,), (2,)],
    "SELECT * FROM generate_series(1, 2) ORDER BY 1": [(1,), (2,)],
    "SELECT upper(name) || '!', name LIKE 'R%x', name ~ '^T' FROM pets WHERE id = 1": [
        ("REX!", True, False)
    ],
    "SELECT 7 / 2, 7 % 2, '5'::INT, substr('héllo', 2, 2), encode('a', 'hex'), left(md5(''), 4)": [
        (3, 1, 5, "él", "61", "d41d")
    ],
    "SELECT DATE '2026-01-31' + INTERVAL '1 month', 1.25::DECIMAL(5, 2)": [
        (datetime.date(2026, 2, 28), Decimal("1.25"))
    ],
    "\ufeff-- a comment\nVALUES (1, 'a');;": [(1, "a")],
}


@pytest.mark.parametrize("sql", QUERIES)
def test_queries(session, sql):
    assert session.rows(sql) == QUERIES[sql]


@pytest.mark.parametrize(
    "sql, expected",
    {
        'SELECT id, "NAME", kg AS Weight FROM PETS': "Id int64; Name string; Weight double",
        "SELECT count(*), sum(id), avg(kg) FROM pets": "count(*) int64; sum(pets.Id) int64; "
        "avg(pets.kg) double",
        "SELECT * FROM range(1)": "value int64",
        "VALUES (1, 1.5, 'a', true)": "column1 int64; column2 double; column3 string; column4 bool",
        "SELECT 1::INT AS i, 1::REAL AS r, 1::DECIMAL(5, 2) AS d, 'a'::VARCHAR AS v": "i int32; "
        "r float; d decimal128(5, 2); v string",
        "SELECT DATE '2026-01-01' AS d, TIMESTAMP '2026-01-01 10:00:00' AS t": "d date32[day]; "
        "t timestamp[ns]",
        "SELECT [name] AS l, arrow_cast(name, 'Dictionary(Int32, Utf8)') AS d FROM pets": "l "
        "list<item: string>; d string",
    }.items(),
)
def test_names_and_types_of_results(session, sql, expected):
    schema = session.table(sql).schema
    assert "; ".join(map(" ".join, columns(schema))) == expected
    assert all(field.nullable for field in schema)
    described = session.client.get_schema(flight.FlightDescriptor.for_command(sql), CALL)
    assert described.schema == schema


def test_an_ordered_result_has_one_endpoint_whose_ticket_works_once_anywhere(node, session):
    info = session.info("SELECT value * 7919 % 20000 AS n FROM range(20000) ORDER BY n")
    [endpoint] = info.endpoints
    assert endpoint.ticket.ticket.startswith(b"@")
    with Session(node.url) as other:
        assert other.read(endpoint.ticket)["n"].to_pylist() == list(range(20000))
    with status("NOT_FOUND"):
        session.read(endpoint.ticket)


def test_tables_and_views_belong_to_the_server(node, session):
    for sql in [
        "CREATE SCHEMA zoo",
        "CREATE TABLE zoo.t AS SELECT id, name FROM pets",
        "CREATE TABLE IF NOT EXISTS zoo.t (other INT)",
        "CREATE OR REPLACE VIEW zoo.v AS SELECT * FROM zoo.t",
    ]:
        info = session.info(sql)
        assert not info.endpoints and not info.schema.names
    with status("FAILED_PRECONDITION"):
        session.info("CREATE TABLE zoo.t AS SELECT 1")
    for sql, count in [
        ("INSERT INTO zoo.t VALUES (4, 'Kit'), (5, 'Bo')", 2),
        ("UPDATE zoo.t SET name = 'Max' WHERE id = 1", 1),
        ("DELETE FROM zoo.t WHERE id BETWEEN 2 AND 4", 3),
    ]:
        assert session.table(sql) == pa.table({"count": pa.array([count], pa.uint64())})
    # A change has run when GetFlightInfo returns, whether or not its count is read.
    session.info("INSERT INTO zoo.t VALUES (6, NULL)")
    with Session(node.url) as other:
        assert other.rows("SELECT * FROM zoo.v ORDER BY id") == [(1, "Max"), (5, "Bo"), (6, None)]
    for sql in ["VIEW zoo.v", "TABLE zoo.t", "TABLE IF EXISTS zoo.t", "SCHEMA zoo"]:
        assert not session.info(f"DROP {sql}").endpoints


def test_prepare_and_execute(session):
    session.info("PREPARE named (BIGINT) AS SELECT name FROM pets WHERE id = $1")
    assert session.rows("EXECUTE named (2)") == [("Tom",)]
    assert not session.info("DEALLOCATE named").endpoints


@pytest.mark.parametrize("by_statement", [True, False])
def test_a_query_is_listed_and_can_be_killed(session, by_statement):
    def listed():
        return [row["state"] for row in session.records("SHOW QUERIES") if row["id"] == query]

    query, stream = session.start()
    assert listed() == ["running"]
    if by_statement:
        assert not session.info(f"KILL QUERY '{query}'").endpoints
    else:
        assert session.act("kill", query.encode()) == []
    with status("ABORTED") as caught:
        stream.read_all()
    assert f"query {query} was cancelled" in str(caught.value)
    assert listed() == ["cancelled"]


def test_show_queries_has_the_newest_first(session):
    session.rows("SELECT id FROM pets")
    with status("ABORTED"):
        session.rows("SELECT 1 / (id - 2) FROM pets")
    failed, finished = session.records("SHOW QUERIES")[:2]
    assert failed["state"] == "failed" and "Divide by zero" in failed["error"]
    expected = {"sql": "SELECT id FROM pets", "state": "finished", "rows": 3, "attempt": 1}
    assert finished.items() >= (expected | {"error": None}).items()


@pytest.mark.parametrize(
    "options, word",
    {
        "": "Fragment 0",
        "VERBOSE": "Fragment 0",
        "(TYPE DISTRIBUTED, FORMAT TEXT)": "Fragment 0",
        "ANALYZE": "Fragment 0",
        "ANALYZE VERBOSE": "Fragment 0",
        "(TYPE LOGICAL)": "pets",
        "(FORMAT GRAPHVIZ)": "digraph",
        "(ANALYZE, FORMAT GRAPHVIZ)": "digraph",
        "FORMAT JSON": '"fragments"',
        "(analyze false, verbose true, format json)": '"fragments"',
    }.items(),
)
def test_explain_gives_one_row_of_text(session, options, word):
    [[plan]] = session.rows(f"EXPLAIN {options} SELECT id FROM pets")
    assert word in plan


def test_status_codes_of_mistakes(session):
    for sql in [
        "",
        "SELEC 1",
        "SELECT colour FROM pets",
        "SELECT * FROM nowhere",
        "SET flightx.colour = 'red'",
        "SET flightx.drivers = 'many'",
        "SET flightx.page_size = '5 apples'",
    ]:
        with status("INVALID_ARGUMENT"):
            session.info(sql)
    with status("NOT_FOUND"):
        session.info("KILL QUERY 'nothing'")
    with status("NOT_FOUND"):
        session.act("query", b"nothing")
    with status("UNIMPLEMENTED"):
        session.act("dance")


def test_a_query_has_an_id_and_a_record(session):
    info = session.info("SELECT 1")
    session.read(info.endpoints[0].ticket)
    query = json.loads(info.app_metadata)["query_id"]
    [record] = map(json.loads, session.act("query", query.encode()))
    assert record.items() >= {"id": query, "sql": "SELECT 1", "state": "finished"}.items()
