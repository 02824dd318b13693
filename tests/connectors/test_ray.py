"""`flightx.ray` on a real Ray cluster, whose tasks and actors get killed."""

import pandas as pd
import psutil
import pyarrow as pa
import pytest
import ray.data
from dying import QUERY, ROWS, DyingShard
from package_support import has_ended, values
from support import eventually

import flightx

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_types_and_empty_shards_survive_the_way_there_and_back(fx):
    query = """SELECT value, row_number() OVER (ORDER BY value) AS "a.b c", [value] AS list,
                      {'a': value} AS struct, DATE '2024-01-01' AS day, nullif(value, 1) AS holes
               FROM range(3)"""
    shards = fx.exchange(query, into=5)
    expected = shards.to_arrow().sort_by("value")
    dataset = flightx.ray.read(shards)
    assert sorted(dataset.take_all(), key=lambda row: row["value"]) == expected.to_pylist()
    assert (
        flightx.ray.write(dataset, fx, into=2, by="a.b c").to_arrow().sort_by("value") == expected
    )


def test_no_rows_at_all(fx):
    dataset = flightx.ray.read(fx.exchange("SELECT 1 AS value WHERE false", into=2))
    assert dataset.count() == 0 and dataset.schema().names == ["value"]
    assert [values(shard) for shard in flightx.ray.write(dataset, fx, into=2)] == [[], []]


def test_blocks_of_pandas_with_columns_of_nulls(fx):
    frames = [
        pd.DataFrame({"value": [1], "text": [None]}),
        pd.DataFrame({"value": [2], "text": "a"}),
    ]
    written = flightx.ray.write(ray.data.from_pandas(frames), fx, into=1)
    assert written.to_arrow().sort_by("value")["text"].to_pylist() == [None, "a"]


def test_a_killed_read_is_retried(fx, tmp_path):
    shards = [DyingShard(shard, tmp_path / "killed") for shard in fx.exchange(QUERY, into=3)]
    table = pa.concat_tables(ray.get(flightx.ray.read(shards).to_arrow_refs()))
    assert (tmp_path / "killed").exists()
    assert sorted(table["value"].to_pylist()) == list(range(ROWS))


def test_killed_writes_count_once(fx, dying_uploads):
    written = flightx.ray.write(ray.data.range(ROWS, override_num_blocks=4), fx, into=3, by="id")
    assert sorted(values(written, "id")) == list(range(ROWS))


def workers_of(fx):
    found = []
    for process in psutil.Process().children(recursive=True):
        if not has_ended(process) and f"--join={fx.url}" in process.cmdline():
            found.append(process)
    return found


def test_workers_are_actors_that_come_back_and_end_with_the_connection(tmp_path):
    (tmp_path / "t.csv").write_text("value\n1\n2\n")
    with flightx.ray.start(tmp_path, workers=3, token="sesame") as fx:
        first, second, third = workers_of(fx)
        assert flightx.ray.read(fx.exchange("FROM t", into=3)).sum("value") == 3
        names = set(values(fx.sql("SHOW WORKERS"), "name"))
        first.kill()
        second.parent().kill()

        def has_two_new_workers():
            rows = fx.sql("SHOW WORKERS").to_arrow().to_pylist()
            active = {row["name"] for row in rows if row["state"] == "active"}
            return len(active) == 3 and len(active - names) == 2

        eventually(has_two_new_workers, "Ray to restart the actors")
        assert flightx.ray.read(fx.exchange("FROM t", into=3)).sum("value") == 3
        workers = [second, *workers_of(fx)]
    eventually(lambda: all(map(has_ended, workers)), "the workers to end")


def test_actors_that_find_no_room_are_an_error():
    with pytest.raises(flightx.Error, match="only 0 of 1 workers started"):
        flightx.ray.start(workers=1, actor_options={"num_cpus": 100}, timeout=1)
