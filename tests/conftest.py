"""Fixtures for every test. `FLIGHTX_BIN` names the binary under test."""

import subprocess

import pytest
from buckets import bucket, endpoint, environment, proxy  # noqa: F401
from flights import drop_all
from sql_cases import Lake
from support import BINARY, DEADLINE_SECONDS, Cluster
from watched import write_table


@pytest.fixture
def cluster():
    with Cluster() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def shared_server():
    with Cluster() as cluster:
        yield cluster.serve()


@pytest.fixture
def server(shared_server):
    """A server without tables, whose exchanges are dropped after each test."""
    yield shared_server
    drop_all(shared_server)


@pytest.fixture(scope="module")
def sql_server(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    with Cluster() as cluster:
        yield cluster.serve("--workers", 3, "--allow-read", folder, "--allow-write", folder)


@pytest.fixture
def lake(sql_server, tmp_path):
    lake = Lake(sql_server, tmp_path)
    yield lake
    lake.close()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def tpch(tmp_path_factory):
    """A folder of the TPC-H tables at scale 0.02: 120,000 line items."""
    folder = tmp_path_factory.mktemp("tpch")
    generate = [BINARY, "demo", "--scale", "0.02", "--dir", folder, "--generate-only"]
    subprocess.run(generate, check=True, capture_output=True, timeout=DEADLINE_SECONDS)
    return folder
