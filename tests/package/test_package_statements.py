"""The Python package: statements, their parameters and results, and uploads."""

import datetime as dt
import enum
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from certificates import Authority
from package_support import ENDLESS, values
from support import eventually, free_port

import flightx


@pytest.fixture
def fx(server):
    with flightx.connect(server.url) as connection:
        yield connection


def test_a_result_in_every_form(fx):
    query = "SELECT value, value::text AS text FROM range(3) ORDER BY value"
    expected = {"value": [0, 1, 2], "text": ["0", "1", "2"]}
    assert fx.sql(query).to_arrow().to_pydict() == expected
    assert fx.sql(query).to_pandas().to_dict("list") == expected
    assert fx.sql(query).to_polars().to_dict(as_series=False) == expected
    assert pl.DataFrame(fx.sql(query)).to_dict(as_series=False) == expected
    assert pa.Table.from_batches(fx.sql(query)).to_pydict() == expected
    assert duckdb.from_arrow(fx.sql(query)).sum("value").fetchall() == [(3,)]


def test_a_result_has_no_metadata_of_flight_sql(fx):
    result = fx.sql("SELECT ? AS a", [1])
    schemas = [result.schema, next(iter(result)).schema, result.to_arrow().schema]
    assert [schema.field("a").metadata for schema in schemas] == [None] * 3


def test_an_empty_result_has_its_columns(fx):
    result = fx.sql("SELECT 1 AS a WHERE false")
    assert pa.table(result).schema.names == result.to_polars().columns == ["a"]
    assert repr(result).endswith("(0 rows)")


def test_a_result_is_read_again(fx):
    kept = fx.sql("SELECT random() AS value")
    assert values(kept) == values(kept) == pa.table(kept)["value"].to_pylist()
    streamed = fx.sql("SELECT * FROM range(200000) WHERE value < ?", [100_000])
    assert pa.table(streamed).num_rows == pa.table(streamed).num_rows == 100_000


def test_other_statements_run_at_once_and_only_once(fx):
    assert repr(fx.sql("CREATE TEMP TABLE t (value INT)")) == "OK"
    inserted = fx.sql("INSERT INTO t VALUES (?), (?)", [1, 2])
    assert values(fx.sql("SELECT * FROM t ORDER BY 1")) == [1, 2]
    assert pa.table(inserted) == pa.table(inserted) and values(inserted, "count") == [2]
    assert values(fx.sql("SELECT count(*) AS value FROM t")) == [2]


def test_create_exchange_as_sql_leaves_the_rows_unread(fx):
    fx.sql("CREATE EXCHANGE made AS SELECT * FROM range(3)")
    assert values(fx.shards("made")) == [0, 1, 2]


class Colour(enum.Enum):
    RED = "red"


def test_parameters_of_every_type(fx):
    same = [None, True, -1, 2**64, 1.5, "it's ?", b"\0\xff", Decimal("1.25"), [1, None], {"a": 1}]
    same += [dt.date(2024, 2, 29), dt.time(1, 2, 3, 4), dt.timedelta(days=1, microseconds=1)]
    same += [dt.datetime(9999, 1, 2, 3, 4, 5, 6), dt.datetime(2024, 1, 1, tzinfo=dt.UTC), []]
    same += [pd.Timestamp("2024-01-01 00:00:00.000000001"), np.int8(3), np.float32(0.5)]
    identifier = uuid.uuid4()
    changed = [((1, 2), [1, 2]), (np.array([1.0]), [1.0]), (pd.NA, None), (pd.NaT, None)]
    changed += [(Colour.RED, "red"), (identifier, str(identifier)), (pa.scalar(7, pa.uint8()), 7)]
    changed += [(np.datetime64("2024-01-02"), dt.date(2024, 1, 2)), (bytearray(b"a"), b"a")]
    changed += [(pd.Series([1]), [1]), (pl.Series(["a"]), ["a"]), (pa.array([1]), [1])]
    changed += [(np.ones((1, 2)), [[1, 1]]), (np.array(3), 3), ({1: "a"}, [(1, "a")])]
    changed += [(np.timedelta64(1, "h"), dt.timedelta(hours=1))]
    for given, expected in [*zip(same, same, strict=True), *changed]:
        assert values(fx.sql("SELECT ? AS value", [given])) == [expected], given


def test_bad_parameters(fx):
    with pytest.raises(flightx.Error, match="has 2 parameters, but is bound to 1"):
        fx.sql("SELECT ?, ?", [1])
    with pytest.raises(TypeError, match=r"parameter 2 \(object\)"):
        fx.sql("SELECT ?, ?", [1, object()])
    with pytest.raises(TypeError, match="not a str"):
        fx.sql("SELECT ?", "a")


def test_errors_have_the_servers_message_alone(fx):
    with pytest.raises(flightx.Error) as planning:
        fx.sql("SELECT nope")
    copy = pickle.loads(pickle.dumps(planning.value))
    assert (str(copy), copy.code) == (
        "column 'nope' not found at Line: 1, Column: 8",
        "INVALID_ARGUMENT",
    )
    with pytest.raises(flightx.Error, match="Divide by zero error$") as running:
        fx.sql("SELECT 1 / (value - 50000) FROM range(100000)").to_arrow()
    assert running.value.code == "ABORTED"
    with pytest.raises(Exception, match="Divide by zero"):
        pa.table(fx.sql("SELECT 1 / (value - 50000) FROM range(100000)"))


def test_a_display_reads_little_and_keeps_text_as_text(fx, server):
    result = fx.sql('SELECT ? AS "<b>", value FROM range(1000000000000)', ["<script>\x1b[2J\n"])
    assert "<script>\\x1b[2J\\n" in repr(result) and "the first 20 of at least" in repr(result)
    assert "<th>&lt;b&gt;</th>" in result._repr_html_() and "<script" not in result._repr_html_()
    eventually(server.is_idle, "the query to end")
    small = fx.sql("SELECT 'é' AS name, 12 AS n, NULL::int AS missing")
    assert repr(small).splitlines()[-2:] == ["é          12     NULL", "(1 row)"]
    assert "10000-01-01" in repr(fx.sql("SELECT DATE '9999-12-31' + 1"))


def test_a_plan_is_shown_as_its_text(fx):
    plan = fx.sql("EXPLAIN SELECT * FROM range(3) WHERE value < 2")
    assert repr(plan).startswith("Fragment 0") and "\n" in repr(plan)
    assert plan._repr_html_().startswith("<pre>Fragment 0") and "&lt; 2" in plan._repr_html_()


def test_each_connection_is_a_session_that_survives_a_cut(fx, server, cluster):
    proxy = cluster.proxy(server.port)
    with flightx.connect(proxy.url) as other:
        other.upload("own", {"value": [1]}, temporary=True)
        assert proxy.cut()

        def read_again():
            try:
                return values(other.sql("SELECT * FROM own"))
            except flightx.Error as error:
                assert error.code == "UNAVAILABLE"

        assert eventually(read_again, "a new connection") == [1]
        with pytest.raises(flightx.Error, match="'own' not found"):
            fx.sql("SELECT * FROM own")


def test_a_result_on_the_workers_is_read_whole(fx):
    fx.sql("SET flightx.result_endpoints = 'workers'")
    result = fx.sql("SELECT value % 1000 AS value FROM range(100000) GROUP BY 1")
    assert sorted(values(result)) == list(range(1000))


def test_threads_share_a_connection(fx):
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda n: values(fx.sql("SELECT ? AS value", [n])), range(32))
        assert list(answers) == [[n] for n in range(32)]


def test_closing_ends_the_queries_of_other_threads(fx, server):
    kept = fx.sql("SELECT 1 AS value")
    kept.to_arrow()
    unread = fx.sql("SELECT 2")
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(fx.sql(ENDLESS).to_arrow)
        eventually(lambda: not server.is_idle(), "the query to start")
        fx.close()
        assert str(reading.exception()) == "the connection is closed"
    eventually(server.is_idle, "the query to end")
    assert values(kept) == [1] and "closed" in repr(unread)
    for use in [unread.to_arrow, lambda: fx.sql("SELECT 1"), lambda: fx.upload("t", {"a": [1]})]:
        with pytest.raises(flightx.Error, match="the connection is closed"):
            use()


def test_uploads_of_every_kind(fx):
    rows = {"a b": [1, 2], 'c"d': ["x", None], "list": [["y"], []]}
    table = pa.table(rows)
    filtered = pd.DataFrame(rows, index=[7, 3])
    indexed = filtered.set_index("a b")
    kinds = [rows, table, table.to_batches()[0], table.to_reader(), pl.DataFrame(rows)]
    for data in [*kinds, filtered, indexed, duckdb.from_arrow(table)]:
        assert fx.upload('my "odd".name', data, mode="replace", temporary=True) == 2
        assert fx.sql('FROM "my ""odd"".name"').to_arrow().to_pydict() == rows
    assert fx.upload("copy", fx.sql('FROM "my ""odd"".name"'), temporary=True) == 2
    assert fx.upload("empty", pa.Table.from_batches([], table.schema), temporary=True) == 0
    assert fx.sql("FROM empty").schema.names == list(rows)
    with pytest.raises(TypeError, match="cannot upload a list"):
        fx.upload("t", [1])


def test_the_modes_of_an_upload(fx):
    with pytest.raises(flightx.Error, match="not found"):
        fx.upload("modes", {"value": [0]}, mode="append")
    fx.upload("modes", {"value": [1]}, mode="create_append")
    fx.upload("modes", {"value": [2]}, mode="append")
    with pytest.raises(flightx.Error, match="already exists"):
        fx.upload("modes", {"value": np.arange(5_000_000)})
    assert values(fx.sql("FROM modes ORDER BY 1")) == [1, 2]


def test_one_batch_may_be_larger_than_a_message(fx):
    frame = pl.select(text=pl.int_range(30_000).cast(pl.String).str.zfill(10_000)).rechunk()
    assert fx.upload("large", frame, temporary=True) == 30_000
    assert values(fx.sql("SELECT sum(length(text)) AS value FROM large")) == [300_000_000]


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_an_upload_that_breaks_off_changes_nothing(fx, failure):
    batch = pa.record_batch({"value": [2]})

    def batches():
        yield batch
        raise failure

    fx.upload("whole", {"value": [1]}, temporary=True)
    with pytest.raises(failure):
        fx.upload(
            "whole", pa.RecordBatchReader.from_batches(batch.schema, batches()), mode="append"
        )
    assert values(fx.sql("FROM whole")) == [1]


def test_tokens_and_tls(tmp_path):
    authority = Authority(tmp_path)
    tls = {"tls_cert": authority.cert, "tls_key": authority.key, "tls_ca": authority.ca}
    with flightx.start(token="sesame", **tls) as fx:
        assert fx.url.startswith("grpc+tls://")
        with flightx.connect(fx.url, token="sesame", tls_ca=authority.ca) as other:
            shards = other.exchange("FROM range(10)", into=2)
            assert sorted(values(pickle.loads(pickle.dumps(shards)))) == list(range(10))
            assert "sesame" not in repr([other, shards, shards[0]])
        with pytest.raises(flightx.Error, match="token") as refused:
            flightx.connect(fx.url, token="wrong", tls_ca=authority.ca)
        assert refused.value.code == "UNAUTHENTICATED"
        with pytest.raises(flightx.Error, match="cannot reach"):
            flightx.connect(fx.url, token="sesame")


def test_nobody_at_the_address():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(flightx.Error, match=f"cannot reach grpc://{address}: .*refused"):
        flightx.connect(address)
    with pytest.raises(ValueError, match="grpc://HOST:PORT"):
        flightx.connect(f"http://{address}")
