"""`flightx.spark` on a real Spark, whose tasks get killed."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from dying import QUERY, ROWS, DyingShard
from package_support import values

import flightx

MOMENT = dt.datetime(2024, 1, 2, 3, 4, 5, 6)


def test_types_that_spark_lacks_are_converted(fx, spark):
    unsigned = pa.struct([("n", pa.list_(pa.uint32()))])
    columns = {
        "u8": (255, pa.uint8(), 255),
        "u64": (2**64 - 1, pa.uint64(), Decimal(2**64 - 1)),
        "a.b `c": ({"n": [2**32 - 1]}, unsigned, {"n": [2**32 - 1]}),
        "map": ([(1, 2)], pa.map_(pa.uint8(), pa.uint16()), [(1, 2)]),
        "vector": (np.float16([1.5, 2]), pa.list_(pa.float16(), 2), [1.5, 2]),
        "local": (MOMENT, pa.timestamp("ns"), MOMENT),
        "instant": (0, pa.timestamp("s", "Asia/Tokyo"), dt.datetime.fromtimestamp(0, dt.UTC)),
        "time": (MOMENT.time(), pa.time64("us"), "03:04:05.000006"),
        "span": (1, pa.duration("s"), dt.timedelta(seconds=1)),
        "day": (MOMENT.date(), pa.date64(), MOMENT.date()),
        "bytes": (b"ab", pa.binary(2), b"ab"),
        "text": ("é", pa.large_string(), "é"),
        "nothing": (None, pa.null(), None),
    }
    fx.upload("types", {name: pa.array([it[0], None], it[1]) for name, it in columns.items()})
    frame = flightx.spark.read(spark, fx.exchange("FROM types", into=3))
    expected = [{name: it[2] for name, it in columns.items()}, dict.fromkeys(columns)]
    assert frame.rdd.getNumPartitions() == 3
    assert frame.toArrow().sort_by("u8").to_pylist() == expected
    assert flightx.spark.write(frame, fx, into=2).to_arrow().sort_by("u8").to_pylist() == expected


def test_row_numbers_and_two_frames_at_once(fx, spark):
    numbers = fx.exchange(
        "SELECT value, row_number() OVER (ORDER BY value) n FROM range(3)", into=2
    )
    left = flightx.spark.read(spark, numbers)
    right = flightx.spark.read(spark, fx.exchange("SELECT 2 AS value, 'b' AS text", into=1))
    assert [tuple(row) for row in left.join(right, "value").collect()] == [(2, 3, "b")]


def test_what_spark_cannot_hold_is_refused_by_name(fx, spark):
    with pytest.raises(TypeError, match="column 'gap' has the type month_day_nano_interval"):
        flightx.spark.read(spark, fx.exchange("SELECT INTERVAL '1 month' AS gap", into=1))
    fine = fx.exchange("SELECT TIMESTAMP '2024-01-01 00:00:00.000000001' AS fine", into=1)
    with pytest.raises(Exception, match="cannot hold the column 'fine'"):
        flightx.spark.read(spark, fine).collect()


def test_a_killed_read_is_retried(fx, spark, tmp_path):
    shards = [DyingShard(shard, tmp_path / "killed") for shard in fx.exchange(QUERY, into=3)]
    table = flightx.spark.read(spark, shards).select("value").toArrow()
    assert (tmp_path / "killed").exists()
    assert sorted(table["value"].to_pylist()) == list(range(ROWS))


def test_killed_writes_count_once(fx, spark, dying_uploads):
    written = flightx.spark.write(spark.range(ROWS, numPartitions=7), fx, into=3, producers=4)
    assert sorted(values(written, "id")) == list(range(ROWS))


def test_frames_whose_partitions_spark_decides(fx, spark):
    counts = spark.range(100).selectExpr("id % 10 AS key").groupBy("key").count()
    assert values(flightx.spark.write(counts, fx, into=2, by="key"), "count") == [10] * 10
    assert values(flightx.spark.write(counts.where("false"), fx, into=2), "count") == []
