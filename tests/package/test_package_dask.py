"""`flightx.dask`, on threads and on a cluster of processes that loses a worker."""

import datetime as dt
import os
import signal
from decimal import Decimal

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import Client
from package_support import ENVIRONMENT, values

import flightx

TYPES = """
    SELECT value, nullif(value + 9007199254740993, 9007199254740993) AS "large one",
           row_number() OVER (ORDER BY value) AS number, [value] AS list, {'a': value} AS struct,
           DATE '2024-01-01' AS day, 1.5::decimal(4, 2) AS price, 'text' AS text, value > 0 AS flag
    FROM range(3)"""


@pytest.fixture
def fx(server):
    with flightx.connect(server.url) as connection:
        yield connection


def test_types_survive_the_way_there_and_back(fx):
    shards = fx.exchange(TYPES, into=5)
    frame = flightx.dask.read(shards)
    computed = frame.compute()
    assert frame.npartitions == 5 and frame.dtypes.equals(computed.dtypes)
    expected = shards.to_arrow().sort_by("value").to_pylist()
    assert computed.sort_values("value").to_dict("records") == expected
    written = flightx.dask.write(frame, fx, into=2, by="large one")
    assert written.to_arrow().sort_by("value").to_pylist() == expected


def test_objects_and_categories_get_their_types_from_all_partitions(fx):
    rows = {"value": [0, 1], "day": [None, dt.date(2024, 1, 1)], "price": [None, Decimal("1.5")]}
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(pd.DataFrame(rows | {"kind": ["a", "b"]}), npartitions=2)
        written = flightx.dask.write(frame.astype({"kind": "category"}), fx, into=1)
    assert written.to_arrow().sort_by("value").to_pydict() == rows | {"kind": ["a", "b"]}


def test_a_failed_job_leaves_no_exchange(fx, server):
    frame = flightx.dask.read(fx.exchange("FROM range(10)", into=2, name="source"))
    with pytest.raises(ZeroDivisionError):
        flightx.dask.write(frame.map_partitions(lambda _: 1 / 0, meta=frame._meta), fx, into=2)
    assert {row["name"] for row in server.sql("SHOW EXCHANGES")} == {"source"}


def test_a_killed_worker_loses_and_repeats_no_rows(fx, tmp_path, monkeypatch):
    marker = tmp_path / "killed"

    def die_once_after_other_tasks(part):
        if not marker.exists() and any(tmp_path.iterdir()):
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / "passed").touch()
        return part

    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, threads_per_worker=1, **local):
        frame = flightx.dask.read(fx.exchange("FROM range(100000)", into=4))
        frame = frame.map_partitions(die_once_after_other_tasks, meta=frame._meta)
        written = flightx.dask.write(frame, fx, into=3, shuffle=True, seed=1)
    assert marker.exists() and sorted(values(written)) == list(range(100_000))
