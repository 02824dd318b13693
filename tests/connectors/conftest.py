"""Fixtures for the tests that `.ci/connectors` runs. Ray and Spark stay on this machine."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
from dying import DyingInlet
from package_support import ENVIRONMENT

import flightx

os.environ["PYTHONPATH"] = os.pathsep.join([ENVIRONMENT["PYTHONPATH"], os.path.dirname(__file__)])
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# This keeps Ray on 127.0.0.1, on Linux too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="module")
def fx():
    with flightx.start(token="sesame") as connection:
        yield connection


@pytest.fixture(scope="session")
def ray_cluster():
    """There is only one, since a process keeps the token of its first."""
    import ray

    with tempfile.TemporaryDirectory() as home:
        # Without this file, Ray asks the clouds' metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HOME", home)
            ray.init(address="local", num_cpus=2, include_dashboard=False, _temp_dir=home)
        yield
        ray.shutdown()


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    # Two threads, and three attempts for each task.
    builder = SparkSession.builder.master("local[2,3]").config("spark.ui.enabled", False)
    builder.config("spark.driver.host", "127.0.0.1")
    builder.config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
    with builder.getOrCreate() as session:
        yield session


@pytest.fixture
def dying_uploads(tmp_path, monkeypatch):
    monkeypatch.setattr("flightx._producers.Inlet", partial(DyingInlet, tmp_path))
    yield
    assert {"during", "after"} <= {marker.name for marker in tmp_path.iterdir()}
