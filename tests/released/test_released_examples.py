"""Pins the Python examples of release 0.1.0: their frozen copies run, and print the same.

This file is never edited.
"""

import subprocess
import sys

import pytest
from released_support import DEADLINE, HERE, Node, environment

PRINTED = {
    "adbc_query": ["columns: ['n', 'square']", "rows: [(3, 9), (4, 16), (5, 25)]"],
    "dask_job": ["1000000 visits by 5000 visitors"],
    "fan_out": [
        f"partition {n}: {1000 * keys} rows of {keys} customers"
        for n, keys in enumerate([247, 232, 253, 268])
    ],
    "polars_frames": [
        "total: 499999500000",
        f"medians: {[(shop, 499_995.0 + shop) for shop in range(10)]}",
    ],
    "upload": [
        f"partition {n}: {200 * keys} rows of {keys} sensors"
        for n, keys in enumerate([330, 309, 361])
    ],
}


@pytest.fixture(scope="module")
def node():
    with Node("serve") as node:
        yield node


@pytest.mark.parametrize("name", PRINTED)
def test_example(node, name):
    command = [sys.executable, HERE / "examples" / f"{name}.py", node.url]
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment(), timeout=DEADLINE
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == PRINTED[name]
