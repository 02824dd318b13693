"""One statement through `flightx sql`, with every scan spread over all workers."""

import subprocess

import pyarrow as pa
from support import BINARY, DEADLINE_SECONDS

SPREAD = "SET flightx.min_split_size = '0'"


def run(sql, *args):
    command = [BINARY, "sql", *args, "--format", "arrow", "-c", SPREAD, "-c", sql]
    return subprocess.run(command, input=b"", capture_output=True, timeout=DEADLINE_SECONDS)


def query(sql, *args):
    done = run(sql, *args)
    assert done.returncode == 0, done.stderr.decode()
    return pa.ipc.open_stream(done.stdout).read_all()


def rows(sql, *args):
    return [tuple(row.values()) for row in query(sql, *args).to_pylist()]


def error(sql, *args):
    done = run(sql, *args)
    assert done.returncode == 1, done.stderr.decode()
    return done.stderr.decode()
