"""The documented examples, run as a user would run them."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import BINARY, DEADLINE_SECONDS, Cluster

ROOT = Path(__file__).parent.parent


def output(*command):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=DEADLINE_SECONDS, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def server():
    with Cluster() as cluster:
        yield cluster.serve()


@pytest.fixture
def example(server):
    yield lambda name: output(sys.executable, f"examples/{name}.py", server.url)
    assert server.sql("SHOW EXCHANGES") == []


def partitions(text):
    found = re.findall(r"partition \d+: (\d+) rows of (\d+)", text)
    return [int(rows) for rows, _ in found], [int(keys) for _, keys in found]


def test_fan_out(example):
    rows, keys = partitions(example("fan_out"))
    assert len(rows) == 4 and min(keys) > 0 and sum(keys) == 1000
    assert rows == [1000 * count for count in keys]


def test_upload(example):
    rows, keys = partitions(example("upload"))
    assert len(rows) == 3 and min(keys) > 0 and sum(keys) == 1000
    assert rows == [200 * count for count in keys]


def test_adbc(example):
    assert example("adbc_query") == "columns: ['n', 'square']\nrows: [(3, 9), (4, 16), (5, 25)]\n"


def test_polars(example):
    medians = [(shop, 499_995.0 + shop) for shop in range(10)]
    assert example("polars_frames") == f"total: {sum(range(1_000_000))}\nmedians: {medians}\n"


def test_dask(example):
    assert example("dask_job") == "1000000 visits by 5000 visitors\n"


def test_the_python_in_the_manual(server):
    """The blocks of each page run as one script."""
    for page, expected in [("clients.md", "1000000\n"), ("protocol.md", "100000\n")]:
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
        script = "\n".join(blocks).replace("grpc://127.0.0.1:50051", server.url)
        assert output(sys.executable, "-c", script).startswith(expected)


def test_the_library_shuffles_between_two_processes():
    """`cargo build --example shuffle` puts the example beside the binary."""
    lines = output(Path(BINARY).parent / "examples" / "shuffle").splitlines()
    first, second = (ast.literal_eval(line.split(" counted ")[1]) for line in lines)
    assert first and second and not first.keys() & second.keys()
    assert first | second == dict.fromkeys(range(10), 200_000)


@pytest.mark.skipif(not shutil.which("cargo"), reason="needs cargo")
def test_the_library_does_not_depend_on_datafusion():
    tree = output("cargo", "tree", "--locked", "-p", "flightx-exchange", "--prefix", "none")
    crates = {line.split()[0] for line in tree.splitlines() if line}
    assert "arrow-flight" in crates
    assert not [crate for crate in crates if crate.startswith(("datafusion", "sqlparser"))]
