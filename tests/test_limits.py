"""A node keeps to its queue, and refuses clearly what is past a stated limit."""

import random
import struct
from contextlib import suppress

import pyarrow as pa
import pyarrow.flight as flight
import pytest
from flight_sql_wire import encode, packed
from support import Cluster, eventually, execute
from watched import (
    FLIGHT_ERRORS,
    GROUPS,
    GROUPS_ANSWER,
    PATIENT,
    ROWS,
    SPREAD,
    Query,
    count_in_state,
    wait_until_idle,
)

MIB = 1 << 20


@pytest.fixture(scope="module")
def server(data):
    with Cluster() as cluster:
        yield cluster.serve("--data", data)


def occupy(server):
    """A query that keeps its slot until it is cancelled, since it waits for an upload."""
    name = f"awaited{len(server.sql('SHOW EXCHANGES'))}"
    server.sql(f"CREATE EXCHANGE {name} (n BIGINT)")
    query = Query(server, f"SELECT * FROM exchange('{name}')")
    reader = query.open()
    query.wait_until("running")
    return query, reader


def test_a_hundred_queries_at_once_all_finish(cluster, data):
    server = cluster.serve("--data", data, "--max-queries", 3)
    blockers = [occupy(server) for _ in range(3)]
    sql = "SELECT k, sum(n) AS total FROM t WHERE k = {} GROUP BY k"
    queries = [Query(server, sql.format(k)) for k in range(100)]
    rows = [query.start() for query in queries]
    eventually(
        lambda: count_in_state(server, "QUERIES", "queued") == 100, "a hundred queries to wait"
    )
    assert count_in_state(server, "QUERIES", "running") == 3
    for _, reader in blockers:
        reader.cancel()
    assert [each.result()[0] for each in rows] == GROUPS_ANSWER
    wait_until_idle(server)


def test_the_queue_is_bounded_and_some_statements_never_wait(cluster, data):
    server = cluster.serve("--data", data, "--max-queries", 1, "--max-queued", 2)
    blocker, _reader = occupy(server)
    doomed, patient = Query(server, GROUPS), Query(server, GROUPS)
    no_rows, rows = doomed.start(), patient.start()
    eventually(lambda: count_in_state(server, "QUERIES", "queued") == 2, "two queries to wait")
    with pytest.raises(FLIGHT_ERRORS, match="--max-queued"):
        server.sql(GROUPS)
    assert len(server.sql("SHOW WORKERS")) == 2
    assert "t" in [row["table_name"] for row in server.sql("SHOW TABLES")]
    server.sql("CREATE VIEW v AS SELECT 1", "DROP VIEW v")
    server.sql(f"CREATE EXCHANGE e AS {GROUPS}")
    exchanged = server.connect().do_get(flight.Ticket(b"e/0"), PATIENT).read_all()
    assert exchanged.to_pylist() == GROUPS_ANSWER
    server.sql("DROP EXCHANGE e", f"KILL QUERY '{doomed.id}'")
    with pytest.raises(flight.FlightError, match="cancelled"):
        no_rows.result()
    assert not rows.done()
    server.sql(f"KILL QUERY '{blocker.id}'")
    assert rows.result() == GROUPS_ANSWER


def test_a_query_that_has_been_read_leaves_its_slot_to_the_next(cluster, data):
    server = cluster.serve("--data", data, "--max-queries", 1, "--max-queued", 0)
    assert server.sql(SPREAD, *[GROUPS] * 30) == GROUPS_ANSWER
    assert server.is_idle()


def test_waiting_times_out_and_subqueries_use_their_parents_slot(cluster, data):
    server = cluster.serve("--data", data, "--max-queries", 1, "--queue-timeout", "2s")
    nested = """SELECT count(*) AS c FROM t
                WHERE n > (SELECT avg(n) FROM t WHERE n >= (SELECT min(k) FROM t))"""
    assert server.sql(SPREAD, nested) == [{"c": ROWS // 2}]
    _query, _reader = occupy(server)
    with pytest.raises(FLIGHT_ERRORS, match="--queue-timeout"):
        server.sql(GROUPS)


def test_sql_may_be_sixteen_mebibytes(server):
    sql = "SELECT octet_length('{}') AS n"
    assert server.sql(sql.format("x" * (16 * MIB - 100))) == [{"n": 16 * MIB - 100}]
    with pytest.raises(FLIGHT_ERRORS, match="16 MiB"):
        server.sql(sql.format("x" * 16 * MIB))


NESTED = {
    "parentheses": lambda n: "SELECT " + "(" * n + "1" + ")" * n + " AS v",
    "cases": lambda n: "SELECT " + "CASE WHEN true THEN " * n + "1" + " END" * n + " AS v",
    "subqueries": lambda n: "SELECT v FROM (" * n + "SELECT 1 AS v" + ")" * n,
}


@pytest.mark.parametrize("shape", NESTED)
def test_nesting_may_be_a_thousand_levels_deep(server, shape):
    assert server.sql(NESTED[shape](1000)) == [{"v": 1}]
    for depth in [1001, 10_000]:
        with pytest.raises(FLIGHT_ERRORS, match="1000 levels"):
            server.sql(NESTED[shape](depth))


def test_a_flat_chain_of_ten_thousand_ors_runs(server):
    chain = " OR ".join(f"n = {2 * n}" for n in range(10_000))
    assert server.sql(SPREAD, f"SELECT count(*) AS c FROM t WHERE {chain}") == [{"c": 10_000}]


def test_a_thousand_and_one_exchanges_are_too_many(server):
    with server.connect() as client:
        for n in range(1000):
            execute(client, f"CREATE EXCHANGE e{n}")
        with pytest.raises(FLIGHT_ERRORS, match="1,?000"):
            execute(client, "CREATE EXCHANGE last")
        for n in range(1000):
            execute(client, f"DROP EXCHANGE e{n}")
        execute(client, "CREATE EXCHANGE last")
        execute(client, "DROP EXCHANGE last")


def test_an_exchange_may_have_4096_partitions(server):
    create = "CREATE EXCHANGE wide PARTITION BY HASH (n) INTO {} AS SELECT n FROM t WHERE n < 9"
    for count in [4097, 2**64]:
        with pytest.raises(FLIGHT_ERRORS, match="4,?096"):
            server.sql(create.format(count))
    assert len(server.sql(create.format(4096), "SHOW EXCHANGES")) == 4096
    server.sql("DROP EXCHANGE wide")


def test_garbled_actions_and_commands_are_answered_or_refused(server):
    rng = random.Random(1)
    with server.connect() as client:
        info = client.get_flight_info(flight.FlightDescriptor.for_command("SELECT 1"), PATIENT)
        setting = encode((1, "flightx.drivers"), (2, encode((1, "2"))))
        lane = b'{"name":"e","partition":0,"page":1,"window":1}'
        bodies = {
            "query": b"q1_abcdef",
            "kill": b"q1_abcdef",
            "close": lane,
            "acknowledge": lane,
            "lane_batch": b'[{"acknowledge":%s},{"close":%s}]' % (lane, lane),
            "CancelFlightInfo": encode((1, info.serialize())),
            "CancelQuery": packed("ActionCancelQueryRequest", (1, info.serialize())),
            "CreatePreparedStatement": packed("ActionCreatePreparedStatementRequest", (1, "KILL")),
            "ClosePreparedStatement": packed("ActionClosePreparedStatementRequest", (1, "handle")),
            "SetSessionOptions": encode((1, setting)),
            None: packed("CommandPreparedStatementQuery", (1, "handle")),
        }
        for kind, body in list(bodies.items()) * 100:
            garbled, at = bytearray(body), rng.randrange(len(body))
            garbled[at : at + rng.choice([0, 1, 1, 1, 99])] = rng.randbytes(rng.choice([0, 1, 1]))
            # Any other error, such as a reset stream, would tell of a crash.
            with suppress(pa.ArrowInvalid, pa.ArrowKeyError, pa.ArrowNotImplementedError):
                if kind:
                    list(client.do_action((kind, bytes(garbled)), PATIENT))
                else:
                    command = flight.FlightDescriptor.for_command(bytes(garbled))
                    client.get_flight_info(command, PATIENT)
    assert "panicked" not in server.log
    assert server.sql(GROUPS) == GROUPS_ANSWER


def upload(server, column):
    """Uploads one column into a new exchange, and reads it back."""
    server.sql("DROP EXCHANGE IF EXISTS up", "CREATE EXCHANGE up WITH (retain = true)")
    batch = pa.RecordBatch.from_arrays([column], ["c"])
    with server.connect() as client:
        writer, _ = client.do_put(flight.FlightDescriptor.for_path("up"), batch.schema, PATIENT)
        with writer:
            writer.write_batch(batch)
        return client.do_get(flight.Ticket(b"up/0"), PATIENT).read_all()["c"]


def assert_upload_is_refused(server, column, why):
    with pytest.raises(FLIGHT_ERRORS, match=why):
        upload(server, column)
    with pytest.raises(FLIGHT_ERRORS):
        server.connect().do_get(flight.Ticket(b"up/0"), PATIENT).read_all()
    server.sql("DROP EXCHANGE up")
    wait_until_idle(server)


def test_a_message_may_be_256_mebibytes(server):
    largest = pa.array([bytes(255 * MIB)])
    assert upload(server, largest).chunk(0).equals(largest)
    assert_upload_is_refused(server, pa.array([bytes(256 * MIB)]), str(256 * MIB))


def corrupted(array, index, offset, replacement):
    """`array` with bytes of one buffer overwritten, behind the back of pyarrow's checks."""
    buffers = array.buffers()[: array.type.num_buffers]
    content = bytearray(buffers[index].to_pybytes())
    buffers[index] = pa.py_buffer(content)
    children = [array.values] if pa.types.is_list(array.type) else None
    copy = pa.Array.from_buffers(array.type, len(array), buffers, children=children)
    content[offset : offset + len(replacement)] = replacement
    return copy


TEXTS, FAR = pa.array(["one", "two", "three"]), struct.pack("<i", 1 << 30)
MALFORMED = {
    "text that is not UTF-8": lambda: corrupted(TEXTS, 2, 0, b"\xff"),
    "an offset beyond the text": lambda: corrupted(TEXTS, 1, 4, FAR),
    "an offset beyond the list": lambda: corrupted(pa.array([[1], [2], [3]]), 1, 4, FAR),
    "a key beyond the dictionary": lambda: pa.DictionaryArray.from_arrays(
        [0, 7], TEXTS, safe=False
    ),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_malformed_arrow_data_is_refused_and_reaches_no_reader(server, fault):
    assert_upload_is_refused(server, MALFORMED[fault](), "Arrow data is not valid")
