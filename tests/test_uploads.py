"""DoPut into named exchanges: several producers, backpressure, and producers that do not finish."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
import pytest
from flight_sql_wire import encode
from flights import (
    BY_KEY,
    CALL,
    KEYS,
    ROWS,
    assert_every_row_once,
    assert_split_by_key,
    connect,
    create,
    drain,
    open_ticket,
    read,
    read_at_once,
    refused,
    standing_still,
    tickets,
    total,
    wait_for_state,
)
from support import eventually

SCHEMA = pa.schema([("id", pa.int64()), ("k", pa.int64()), ("pad", pa.binary())])
BATCH_ROWS = 128
# The server's window for an upload is 16 MiB, so ten times two of them is ROWS rows of this.
WIDE = 6 << 10


def batches(ids, pad_bytes=8):
    pad = pa.array([b"x" * pad_bytes] * BATCH_ROWS)
    for start in range(0, len(ids), BATCH_ROWS):
        some = np.array(ids[start : start + BATCH_ROWS])
        yield pa.record_batch([some, some % KEYS, pad[: len(some)]], schema=SCHEMA)


def put(client, name, schema=SCHEMA, options=CALL):
    return client.do_put(flight.FlightDescriptor.for_path(name), schema, options)[0]


def upload(url, name, ids, pad_bytes=8, commit=False):
    with connect(url) as client, put(client, name) as writer:
        for batch in batches(ids, pad_bytes):
            writer.write_batch(batch)
        if commit:
            writer.write_metadata(b"commit")


def upload_table(url, name, table, options=CALL):
    with connect(url) as client, put(client, name, table.schema, options) as writer:
        writer.write_table(table)


def wait_for_rows(server, name):
    eventually(lambda: total(server, name, "rows_in"), "the first rows")


def test_two_uploaders_into_one_hash_exchange(server):
    create(server, "e", f"{BY_KEY} 3", None, producers=2, buffer_size="2MiB", stall_timeout="20s")
    with ThreadPoolExecutor() as pool:
        readers = pool.submit(read_at_once, server.url, tickets("e", 3))
        eventually(lambda: total(server, "e", "readers") == 3, "readers that wait for the schema")
        halves = [pool.submit(upload, server.url, "e", range(n, ROWS, 2), WIDE) for n in range(2)]
        assert [half.result() for half in halves] == [None, None]
        assert_split_by_key(readers.result())


def test_an_upload_waits_for_its_reader(server):
    create(server, "e", query=None)
    with ThreadPoolExecutor() as pool:
        uploading = pool.submit(upload, server.url, "e", range(ROWS // 2), WIDE)
        assert standing_still(server, "e")["rows_in"] < ROWS / 100 and not uploading.done()
        assert read(server.url, "e/0") == [(n, n % KEYS) for n in range(ROWS // 2)]
        uploading.result()


def test_with_retain_one_script_uploads_first_and_reads_afterwards(server):
    create(server, "e", f"{BY_KEY} 3", None, retain=True, buffer_size="1MiB")
    upload(server.url, "e", range(ROWS // 2), WIDE)
    assert_split_by_key([read(server.url, ticket) for ticket in tickets("e", 3)], ROWS // 2)


def test_an_upload_and_a_query_are_partitioned_alike(server):
    words = [f"word {n}" for n in range(KEYS)]
    create(server, "sql", f"{BY_KEY} 4", f"SELECT 'word ' || value AS k FROM range({KEYS})")
    create(server, "put", f"{BY_KEY} 4", None)
    upload_table(server.url, "put", pa.table({"k": pa.array(words).dictionary_encode()}))
    with connect(server.url) as client:
        names = tickets("sql", 4) + tickets("put", 4)
        keys = [sorted(open_ticket(client, name).read_all()["k"].to_pylist()) for name in names]
    assert keys[:4] == keys[4:] and all(keys) and sum(map(len, keys[:4])) == KEYS


UPLOADER = """
import sys, pyarrow as pa, pyarrow.flight as flight
batch = pa.record_batch({"id": range(8192), "k": range(8192)})
client = flight.connect(sys.argv[1])
writer, _ = client.do_put(flight.FlightDescriptor.for_path("e"), batch.schema)
for _ in range(int(sys.argv[2])):
    writer.write_batch(batch)
sys.stdin.read()
"""


@pytest.mark.parametrize("count", [2, 10_000], ids=["between batches", "while held back"])
def test_a_killed_uploader_fails_the_exchange(server, count):
    create(server, "e", query=None)
    command = [sys.executable, "-c", UPLOADER, server.url, str(count)]
    with connect(server.url) as client, subprocess.Popen(command, stdin=subprocess.PIPE) as child:
        try:
            stream = open_ticket(client, "e/0")
            stream.read_chunk()
            if count > 2:
                wait_for_state(server, "e", "backpressured")
        finally:
            child.kill()
        with refused("ABORTED", "upload"):
            drain(stream)
    assert "upload" in wait_for_state(server, "e", "failed")[0]["error"]


def frame(kind, payload, flags=0, stream=1):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def start_of_an_upload(name, batch):
    """The HTTP/2 frames of a DoPut, since pyarrow has no way to cancel one."""
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": "/arrow.flight.protocol.FlightService/DoPut",
        ":authority": "localhost",
        "content-type": "application/grpc",
    }
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers.items()).encode()
    schema, rows = (pa.ipc.read_message(part.serialize()) for part in (batch.schema, batch))
    messages = [
        encode(
            (1, flight.FlightDescriptor.for_path(name).serialize()), (2, bytes(schema.metadata))
        ),
        encode((2, bytes(rows.metadata)), (1000, bytes(rows.body))),
    ]
    data = b"".join(len(message).to_bytes(5) + message for message in messages)
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, b"", stream=0)
    return preface + frame(1, block, flags=4) + frame(0, data)


@pytest.mark.parametrize(
    "ending",
    [frame(3, (8).to_bytes(4)), frame(3, bytes(4)), frame(0, (99).to_bytes(5) + b"x", flags=1)],
    ids=["cancelled", "reset without an error", "ended inside a message"],
)
def test_an_upload_that_stops_on_a_living_connection_fails_the_exchange(server, ending):
    create(server, "e", query=None)
    with socket.create_connection(("127.0.0.1", server.port)) as raw, connect(server.url) as client:
        raw.sendall(start_of_an_upload("e", next(batches(range(100)))))
        stream = open_ticket(client, "e/0")
        assert stream.read_chunk().data.num_rows == 100
        raw.sendall(ending)
        with refused("ABORTED", "upload"):
            drain(stream)


def test_one_broken_upload_fails_the_other_producers(server, cluster):
    create(server, "e", query=None, producers=2)
    proxy = cluster.proxy(server.port)
    with connect(proxy.url) as client, ThreadPoolExecutor() as pool:
        doomed = put(client, "e")
        doomed.write_batch(next(batches(range(100), WIDE)))
        wait_for_rows(server, "e")
        healthy = pool.submit(upload, server.url, "e", range(ROWS), WIDE)
        wait_for_state(server, "e", "backpressured")
        assert proxy.cut() == 1
        with refused("ABORTED", "upload"):
            healthy.result()
        with pytest.raises(flight.FlightError):
            doomed.close()


def test_commit_tells_an_exception_from_the_end(server):
    create(server, "e", query=None, commit=True)
    with (
        connect(server.url) as client,
        refused("FAILED_PRECONDITION", "commit"),
        put(client, "e") as writer,
    ):
        writer.write_batch(next(batches(range(100))))
        raise RuntimeError("the producer fails, and pyarrow ends the upload cleanly")
    with refused("ABORTED", "commit"):
        read(server.url, "e/0")


def test_commit_comes_alone_or_with_the_last_batch_but_must_be_last(server):
    create(server, "e", query=None, commit=True, producers=2)
    upload(server.url, "e", range(100), commit=True)
    with connect(server.url) as client:
        with put(client, "e") as writer:
            writer.write_with_metadata(next(batches(range(100, 200))), b"commit")
        assert_every_row_once([read(server.url, "e/0")], 200)

        create(server, "early", query=None, commit=True)
        with refused("FAILED_PRECONDITION", "commit"), put(client, "early") as writer:
            writer.write_metadata(b"commit")
            writer.write_batch(next(batches(range(100))))


def test_bad_uploads_harm_neither_the_exchange_nor_its_readers(server):
    create(server, "e", f"{BY_KEY} 2", None, producers=2)
    create(server, "fed", query="SELECT 1 AS id, 1 AS k")
    good = pa.table(next(batches(range(10))))
    with ThreadPoolExecutor() as pool:
        readers = pool.submit(read_at_once, server.url, tickets("e", 2))
        with refused("INVALID_ARGUMENT", "'k'"):
            upload_table(server.url, "e", good.drop_columns("k"))
        upload(server.url, "e", range(0, ROWS, 2))
        for name, table, code, why in [
            ("e", good.drop_columns("pad"), "INVALID_ARGUMENT", "pad"),
            ("e", good.rename_columns(["id", "k", "other"]), "INVALID_ARGUMENT", "other"),
            ("e", good.set_column(0, "id", good["id"].cast("int32")), "INVALID_ARGUMENT", "Int32"),
            ("nothing", good, "NOT_FOUND", "'nothing'"),
            ("fed", good, "FAILED_PRECONDITION", "query"),
        ]:
            with refused(code, why):
                upload_table(server.url, name, table)
        upload(server.url, "e", range(1, ROWS, 2))
        with refused("FAILED_PRECONDITION", "producers"):
            upload_table(server.url, "e", good)
        assert_split_by_key(readers.result())
    assert read(server.url, "fed/0") == [(1, 1)]


def test_an_upload_of_no_rows_sets_the_schema_and_ends_the_exchange(server):
    create(server, "e", "BROADCAST TO 2", None)
    path = flight.FlightDescriptor.for_path("e")
    with connect(server.url) as client:
        assert [len(info.endpoints) for info in client.list_flights()] == [2]
        upload(server.url, "e", range(0))
        assert client.get_schema(path, CALL).schema == SCHEMA
        assert open_ticket(client, "e/1").read_all() == SCHEMA.empty_table()


def test_drop_ends_readers_that_wait_for_the_schema_and_uploads_that_wait_for_room(server):
    create(server, "unfed", query=None)
    create(server, "unread", query=None)
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(read, server.url, "unfed/0")
        uploader = pool.submit(upload, server.url, "unread", range(ROWS), WIDE)
        eventually(lambda: total(server, "unfed", "readers"), "the reader")
        wait_for_state(server, "unread", "backpressured")
        server.sql("DROP EXCHANGE unfed", "DROP EXCHANGE unread")
        for waiting in [reader, uploader]:
            with refused("ABORTED", "dropped"):
                waiting.result()


def test_an_upload_that_nobody_will_read_is_told_so(server):
    create(server, "e", query=None)
    with connect(server.url) as client, ThreadPoolExecutor() as pool:
        uploader = pool.submit(upload, server.url, "e", range(ROWS), WIDE)
        stream = open_ticket(client, "e/0")
        stream.read_chunk()
        stream.cancel()
        with refused("ABORTED", "reader"):
            uploader.result()


@pytest.mark.parametrize("retain", [False, True])
def test_any_upload_comes_back_in_plain_types(server, retain):
    texts = ["a text too long to be held in a view", None, "short"]
    plain = pa.table(
        {
            "k": [1, 2, 3],
            "view": texts,
            "dictionary": texts,
            "runs": texts,
            "lists": [[1], [], None],
            "nested": [{"text": text} for text in texts],
            "money": pa.array([1, None, 3], pa.decimal128(9, 2)),
        }
    )
    encoded = pa.table(
        {
            "k": plain["k"],
            "view": pa.array(texts, pa.string_view()),
            "dictionary": pa.array(texts).dictionary_encode(),
            "runs": pa.RunEndEncodedArray.from_arrays([1, 2, 3], texts),
            "lists": pa.array([[1], [], None], pa.list_view(pa.int64())),
            "nested": pa.array(plain["nested"].to_pylist(), pa.struct({"text": pa.string_view()})),
            "money": pa.array([1, None, 3], pa.decimal64(9, 2)),
        }
    )
    create(server, "e", f"{BY_KEY} 2", None, retain=retain)
    compressed = pa.ipc.IpcWriteOptions(compression="zstd")
    upload_table(server.url, "e", encoded, flight.FlightCallOptions(write_options=compressed))
    with connect(server.url) as client:
        parts = [open_ticket(client, ticket).read_all() for ticket in tickets("e", 2)]
    assert pa.concat_tables(parts).sort_by("k") == plain


def test_uploads_may_encode_a_column_differently(server):
    create(server, "e", query=None, producers=3)
    words = pa.array(f"word {n}" for n in range(1000))
    narrow = words[:3].cast(pa.dictionary(pa.int8(), pa.string()))
    for column in [narrow, words.dictionary_encode(), words.cast(pa.string_view())]:
        upload_table(server.url, "e", pa.table({"word": column}))
    with connect(server.url) as client:
        got = open_ticket(client, "e/0").read_all()["word"].to_pylist()
    assert got == words[:3].to_pylist() + words.to_pylist() * 2


def test_uploads_may_differ_in_offsets_and_item_names_and_the_first_sets_the_metadata(server):
    create(server, "e", query=None, producers=2)
    first = pa.table(
        {"text": ["a"], "nested": [{"list": ["b"]}]}, metadata={"made by": "the first"}
    )
    large = pa.struct({"list": pa.large_list(pa.field("element", pa.large_string()))})
    upload_table(server.url, "e", first)
    upload_table(
        server.url, "e", first.cast(pa.schema({"text": pa.large_string(), "nested": large}))
    )
    with connect(server.url) as client:
        got = open_ticket(client, "e/0").read_all()
    assert got.equals(pa.concat_tables([first, first]), check_metadata=True)


def test_one_batch_far_larger_than_the_buffer_leaves_in_small_messages(server):
    create(server, "e", query=None, buffer_size="8MiB")
    table = pa.table({"text": ["x" * 1000] * 40_000 + ["y" * (5 << 20)]})
    with connect(server.url) as client, ThreadPoolExecutor() as pool:
        uploading = pool.submit(upload_table, server.url, "e", table)
        got = [chunk.data for chunk in open_ticket(client, "e/0")]
        uploading.result()
    assert pa.Table.from_batches(got) == table
    assert [batch.num_rows for batch in got if batch.nbytes >= 4 << 20] == [1]
