"""Pins the named exchanges of release 0.1.0: their statements, options, tickets, uploads, page
markers, actions and status codes, and the hash that picks a row's partition.

This file is never edited.
"""

import datetime
import json
import struct
from decimal import Decimal

import pyarrow as pa
import pyarrow.flight as flight
import pytest
from released_support import CALL, ENDLESS, Node, Session, columns, eventually, status, tuples

NUMBERS = "SELECT value AS n FROM range(1000)"
# DISTINCT spreads the work over the workers.
KEYED = "SELECT DISTINCT value % 97 AS k, value * 7919 % 20000 AS n FROM range(20000)"
PATH = flight.FlightDescriptor.for_path("e")


@pytest.fixture(scope="module")
def node():
    with Node("serve") as node:
        yield node


@pytest.fixture
def session(node):
    with Session(node.url) as session:
        yield session
        session.info("DROP EXCHANGE IF EXISTS e")


def tickets(info):
    assert not any(endpoint.locations for endpoint in info.endpoints)
    return [endpoint.ticket.ticket.decode() for endpoint in info.endpoints]


def numbers(session, ticket):
    return session.read(ticket)["n"].to_pylist()


def test_an_exchange_without_a_clause_keeps_the_order(session):
    assert tickets(session.info(f"CREATE EXCHANGE e AS {KEYED} ORDER BY n DESC")) == ["e/0"]
    assert numbers(session, "e/0") == list(range(19999, -1, -1))


@pytest.mark.parametrize("options", ["", "WITH (retain = true, buffer_size = '64KiB')"])
def test_order_by_holds_within_each_partition_of_a_hash_exchange(session, options):
    session.info("SET flightx.drivers = 3")
    session.info("SET datafusion.execution.batch_size = 512")
    sql = f"CREATE EXCHANGE e PARTITION BY HASH (k) INTO 3 {options} AS {KEYED} ORDER BY n DESC"
    assert tickets(session.info(sql)) == ["e/0", "e/1", "e/2"]
    parts = [numbers(session, f"e/{partition}") for partition in range(3)]
    assert all(part and part == sorted(part, reverse=True) for part in parts)
    assert sorted(sum(parts, [])) == list(range(20000))


def test_a_limit_counts_the_rows_of_all_partitions(session):
    session.info(f"CREATE EXCHANGE e PARTITION BY HASH (k) INTO 2 AS {KEYED} ORDER BY n LIMIT 50")
    assert sorted(numbers(session, "e/0") + numbers(session, "e/1")) == list(range(50))


def test_broadcast_gives_every_row_to_each_partition_in_order(session):
    info = session.info(f"CREATE EXCHANGE e BROADCAST TO 2 AS {NUMBERS} ORDER BY n DESC")
    assert [numbers(session, t) for t in tickets(info)] == [list(range(999, -1, -1))] * 2


def test_shared_gives_each_row_to_one_of_its_readers(session):
    assert tickets(session.info(f"CREATE EXCHANGE e SHARED AS {NUMBERS}")) == ["e/0"]
    streams = [session.open("e/0"), session.open("e/0")]
    assert sorted(n for s in streams for n in s.read_all()["n"].to_pylist()) == list(range(1000))


def test_an_exchange_is_described_by_its_path_and_outlives_its_connection(node, session):
    with Session(node.url) as maker:
        made = maker.info("create exchange E partition by hash (N) into 2 as SELECT 1 AS n;")
    found = session.client.get_flight_info(PATH, CALL)
    [listed] = session.client.list_flights(options=CALL)
    for info in [made, found, listed]:
        assert (info.descriptor.path, tickets(info)) == ([b"E"], ["E/0", "E/1"])
        assert info.schema == pa.schema([("n", pa.int64())])
    assert session.client.get_schema(PATH, CALL).schema == made.schema
    assert [numbers(session, "e/0"), numbers(session, "E/1")] == [[], [1]]


def test_a_name_may_hold_any_character(session):
    assert tickets(session.info('CREATE EXCHANGE "a/b?c é" AS SELECT 1 AS n')) == ["a/b?c é/0"]
    assert numbers(session, "a/b?c é/0") == [1]
    assert not session.info('DROP EXCHANGE "a/b?c é"').endpoints


def test_there_may_be_4096_partitions(session):
    assert len(session.info("CREATE EXCHANGE e PARTITION BY HASH (k) INTO 4096").endpoints) == 4096


@pytest.mark.parametrize(
    "options",
    [
        "buffer_size = 65536",
        "buffer_size = '1.5 mb'",
        "BUFFER_SIZE = '.5M', Retain = 'TRUE'",
        "retain = false, commit = FALSE, producers = 1",
        "producers = '4096', commit = 'true'",
        "stall_timeout = 2, idle_timeout = 1e3",
        "stall_timeout = 0.5, idle_timeout = '1e3'",
        "stall_timeout = '.5s', idle_timeout = '5 MIN'",
        "stall_timeout = '1ms', idle_timeout = '365d'",
        "stall_timeout = '+1.5m', idle_timeout = ' 1H '",
    ],
)
def test_spellings_of_options(session, options):
    assert tickets(session.info(f"CREATE EXCHANGE e WITH ({options})")) == ["e/0"]


def test_only_a_retained_partition_can_be_read_again(session):
    session.info(f"CREATE EXCHANGE e WITH (retain = true) AS {NUMBERS} ORDER BY n")
    assert numbers(session, "e/0") == numbers(session, "e/0") == list(range(1000))
    session.info("DROP EXCHANGE e")
    session.info(f"CREATE EXCHANGE e AS {NUMBERS}")
    assert len(numbers(session, "e/0")) == 1000
    with status("FAILED_PRECONDITION"):
        session.read("e/0")


def test_partitions_larger_than_the_buffer_can_be_read_in_turn(session):
    options = "WITH (buffer_size = '16KiB', stall_timeout = '10ms')"
    session.info(f"CREATE EXCHANGE e PARTITION BY HASH (k) INTO 2 {options} AS {KEYED}")
    first = numbers(session, "e/0")
    unread = session.records("SHOW EXCHANGES")[1]
    assert unread["state"] == "spilling" and unread["spilled_bytes"] > 0
    assert sorted(first + numbers(session, "e/1")) == list(range(20000))


def test_an_idle_exchange_expires(session):
    session.info("CREATE EXCHANGE e WITH (idle_timeout = '10ms') AS SELECT 1")
    eventually(lambda: not session.rows("SHOW EXCHANGES"))
    with status("NOT_FOUND"):
        session.read("e/0")


def test_show_exchanges_follows_a_partition(session):
    def shown():
        [row] = session.rows("SHOW EXCHANGES")
        return row[:9]

    session.info("CREATE EXCHANGE e")
    assert shown() == ("e", 0, "waiting", 0, 0, 0, 0, 0, None)
    session.upload("e", pa.table({"n": [1, 2, 3]}))
    assert numbers(session, "e/0") == [1, 2, 3]
    assert eventually(lambda: shown() == ("e", 0, "finished", 0, 3, 3, 0, 0, None))
    session.info("DROP EXCHANGE e")
    session.info(f"CREATE EXCHANGE e WITH (buffer_size = '64KiB') AS {ENDLESS}")
    assert eventually(lambda: shown()[2] == "backpressured")


def test_uploads_end_the_exchange_and_may_differ_in_encoding(session):
    session.info("CREATE EXCHANGE e WITH (producers = 2, commit = true)")
    [listed] = session.client.list_flights(options=CALL)
    assert listed.schema.names == []
    assert session.upload("e", pa.table({"s": ["a", None]}), commit=True)["rows"] == 2
    with status("INVALID_ARGUMENT"):
        session.upload("e", pa.table({"other": [1]}), commit=True)
    coded = pa.table({"s": pa.array(["b"]).dictionary_encode()})
    assert session.upload("e", coded, commit=True)["rows"] == 1
    with status("FAILED_PRECONDITION"):
        session.upload("e", coded, commit=True)
    assert session.read("e/0") == pa.table({"s": ["a", None, "b"]})


def test_an_upload_without_its_commit_fails_the_exchange(session):
    session.info("CREATE EXCHANGE e WITH (commit = true)")
    with status("FAILED_PRECONDITION"):
        session.upload("e", pa.table({"n": [1]}))
    with status("ABORTED"):
        session.read("e/0")
    [row] = session.records("SHOW EXCHANGES")
    assert row["state"] == "failed" and row["error"]


def test_readers_get_plain_nullable_types(session):
    arrays = {
        "view": pa.array(["a"], pa.string_view()),
        "bytes": pa.array([b"a"], pa.binary_view()),
        "coded": pa.array(["a"]).dictionary_encode(),
        "runs": pa.RunEndEncodedArray.from_arrays([1], [7]),
        "short": pa.array([Decimal("1.5")], pa.decimal32(5, 1)),
        "items": pa.array([[1]], pa.list_view(pa.int64())),
    }
    schema = pa.schema(pa.field(name, it.type, nullable=False) for name, it in arrays.items())
    session.info("CREATE EXCHANGE e")
    session.upload("e", pa.table(arrays, schema))
    table = session.read("e/0")
    assert [kind for _, kind in columns(table.schema)] == [
        "string",
        "binary",
        "string",
        "int64",
        "decimal128(5, 1)",
        "list<item: int64>",
    ]
    assert all(field.nullable for field in table.schema)
    assert tuples(table) == [("a", b"a", "a", 7, Decimal("1.5"), [1])]


def test_messages_stay_under_four_mebibytes(session):
    session.info("CREATE EXCHANGE e")
    session.upload("e", pa.table({"s": ["x" * 10_000] * 1000}))
    batches = [chunk.data for chunk in session.open("e/0")]
    assert sum(map(len, batches)) == 1000
    assert max(map(pa.ipc.get_record_batch_size, batches)) < 4 << 20


@pytest.mark.parametrize("compression", ["", "none", "lz4", "zstd", "auto"])
def test_an_acknowledging_reader_resumes_by_page(session, compression):
    session.info("CREATE EXCHANGE e WITH (buffer_size = '1MiB')")
    sent = pa.table({"n": range(20_000)})
    session.upload("e", pa.Table.from_batches(sent.to_batches(5000)))
    lane, suffix = {"name": "e", "partition": 0}, compression and f"&compression={compression}"
    pages = []
    while True:
        stream = session.open(f"e/0?page={len(pages)}&window=1{suffix}")
        chunk = stream.read_chunk()
        stream.cancel()
        marker = json.loads(chunk.app_metadata.to_pybytes())
        if "end" in marker:
            break
        assert marker["page"].items() >= {"number": len(pages), "rows": len(chunk.data)}.items()
        assert isinstance(marker["page"]["prompt"], bool)
        pages.append(chunk.data)
        assert session.act("acknowledge", lane | {"page": len(pages), "window": 1}) == []
    assert chunk.data is None
    assert marker["end"].items() >= {"pages": len(pages), "rows": 20_000}.items()
    assert pa.Table.from_batches(pages) == sent
    assert session.act("close", lane) == []


def test_a_batch_of_actions_says_how_many_were_done(session):
    session.info("CREATE EXCHANGE e BROADCAST TO 2")
    session.upload("e", pa.table({"n": [1]}))
    stream = session.open("e/0?page=0&window=65536")
    stream.read_chunk()
    batch = [
        {"acknowledge": {"name": "e", "partition": 0, "page": 1, "window": 65536}},
        {"close": {"name": "e", "partition": 1}},
    ]
    [answer] = session.act("lane_batch", batch)
    assert json.loads(answer)["done"] == 2
    assert [row["buffered_bytes"] for row in session.records("SHOW EXCHANGES")] == [0, 0]
    stream.cancel()


def test_status_codes_of_mistakes(session):
    session.info("CREATE EXCHANGE e PARTITION BY HASH (k) INTO 2")
    for code, call in [
        ("INVALID_ARGUMENT", lambda: session.read("e/one")),
        ("INVALID_ARGUMENT", lambda: session.act("acknowledge", b"{")),
        ("INVALID_ARGUMENT", lambda: session.upload("e", pa.table({"no_key": [1]}))),
        ("INVALID_ARGUMENT", lambda: session.info("CREATE EXCHANGE f BROADCAST TO 0")),
        ("INVALID_ARGUMENT", lambda: session.info("CREATE EXCHANGE f AS SELECT nothing")),
        ("INVALID_ARGUMENT", lambda: session.info("CREATE EXCHANGE f WITH (retain = 'soon')")),
        ("NOT_FOUND", lambda: session.read("f/0")),
        ("NOT_FOUND", lambda: session.info("DROP EXCHANGE f")),
        ("NOT_FOUND", lambda: session.upload("f", pa.table({"k": [1]}))),
        ("OUT_OF_RANGE", lambda: session.read("e/2")),
        ("FAILED_PRECONDITION", lambda: session.info("CREATE EXCHANGE E")),
    ]:
        with status(code):
            call()


def test_a_failure_or_a_drop_reaches_the_reader_as_an_error(session):
    session.info("CREATE EXCHANGE e AS SELECT 1 / (value - 5) FROM range(10)")
    with status("ABORTED"):
        session.read("e/0")
    session.info("DROP EXCHANGE e")
    session.info(f"CREATE EXCHANGE e WITH (buffer_size = '64KiB') AS {ENDLESS}")
    stream = session.open("e/0")
    stream.read_chunk()
    with status("FAILED_PRECONDITION"):
        session.read("e/0")
    session.info("DROP EXCHANGE e")
    with status("ABORTED"):
        stream.read_all()


def chain(length, words):
    state = 0x13198A2E03707344
    for word in [length, *words]:
        product = (state ^ word) * 0x9E3779B97F4A7C15
        state = product % 2**64 ^ product >> 64
    return state


def word_of(value):
    match value:
        case None:
            return 0x243F6A8885A308D3
        case int():
            return value % 2**64
        case float():
            return struct.unpack("<Q", struct.pack("<d", value))[0] if value else 0
        case Decimal():
            return word_of(int(value.scaleb(-value.as_tuple().exponent)))
        case datetime.datetime():
            return word_of((value - datetime.datetime(1970, 1, 1)) // datetime.timedelta(0, 0, 1))
        case datetime.date():
            return word_of((value - datetime.date(1970, 1, 1)).days)
        case str():
            return word_of(value.encode())
        case bytes():
            padded = value.ljust(max(16, len(value) + -len(value) % 16), b"\0")
            return chain(len(value), struct.unpack(f"<{len(padded) // 8}Q", padded))
        case dict():
            return word_of(list(value.values()))
        case _:
            return chain(len(value), map(word_of, value))


def partition_of(keys, partitions):
    """What a client computes from the release's docs/hash.md."""
    half = 0xA4093822
    for word in map(word_of, keys):
        high = (word >> 32) * 0x9E3779B1 % 2**32
        half ^= word % 2**32 ^ high ^ high >> 15
        half = (half ^ half >> 16) * 0x7FEB352D % 2**32
        half = (half ^ half >> 15) * 0x846CA68B % 2**32
        half ^= half >> 16
    return half * partitions >> 32


def assert_placed_by_the_hash(session, rows):
    parts = [tuples(session.read(f"e/{partition}")) for partition in range(5)]
    assert sum(map(len, parts)) == rows
    for partition, part in enumerate(parts):
        assert [row for row in part if partition_of(row, 5) != partition] == []


KEYS = [
    (pa.bool_(), lambda n: n % 2 == 0),
    (pa.int8(), lambda n: n),
    (pa.int32(), lambda n: n * 1_000_003),
    (pa.int64(), lambda n: n * 10**16),
    (pa.uint64(), lambda n: 2**63 + n),
    (pa.float32(), lambda n: n / -4),
    (pa.float64(), lambda n: n / 7),
    (pa.decimal128(12, 2), lambda n: Decimal(n) / 4),
    (pa.date32(), lambda n: datetime.date(1970, 1, 1) + datetime.timedelta(n * 300)),
    (pa.timestamp("us"), lambda n: datetime.datetime(2026, 1, 1) + datetime.timedelta(n, n)),
    (pa.string(), lambda n: "é" * (n % 20) + str(n)),
    (pa.string_view(), lambda n: "x" * (n % 40)),
    (pa.dictionary(pa.int32(), pa.string()), str),
    (pa.binary(), lambda n: bytes(range(n % 40))),
    (pa.list_(pa.int64()), lambda n: [n, None, 1][: n % 4]),
    (pa.struct([("a", pa.int32()), ("b", pa.string())]), lambda n: {"a": n, "b": str(n)}),
    (pa.map_(pa.string(), pa.int64()), lambda n: [("b", n), ("a", None)]),
]


@pytest.mark.parametrize("kind, make", KEYS, ids=[str(kind) for kind, _ in KEYS])
def test_the_hash_places_uploaded_rows(session, kind, make):
    session.info("CREATE EXCHANGE e PARTITION BY HASH (k) INTO 5")
    session.upload("e", pa.table({"k": pa.array([None, *map(make, range(-100, 100))], kind)}))
    assert_placed_by_the_hash(session, 201)


def test_the_hash_places_the_rows_of_a_query_by_several_keys(session):
    query = "SELECT value AS a, 'k' || (value % 7) AS b, nullif(value % 3, 0) AS c FROM range(2000)"
    session.info(f"CREATE EXCHANGE e PARTITION BY HASH (a, b, c) INTO 5 AS {query}")
    assert_placed_by_the_hash(session, 2000)
