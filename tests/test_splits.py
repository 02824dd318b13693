"""Splits go to the workers that ask for them, and each is of one version of its file."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from replacing import open_slowly, read_across, version, versions_in


def test_the_other_workers_read_the_splits_that_a_stalled_one_does_not_get_to(cluster, tmp_path):
    files, rows = 400, 2000
    for file in range(files):
        numbers = pa.array(range(file * rows, (file + 1) * rows))
        pq.write_table(pa.table({"n": numbers}), tmp_path / f"{file}.parquet")
    server = cluster.serve("--workers", 0, "--table", f"t={tmp_path}")
    cluster.worker(server)
    cluster.worker(server)
    _, proxy = cluster.worker_behind_proxy(server)
    server.logged("worker-3")
    proxy.flowing.clear()
    numbers = []
    with server.connect() as client:
        for chunk in open_slowly(client, "SELECT n FROM t"):
            numbers += chunk.data["n"].to_pylist()
            # With a third of the files dealt to each worker, this would never be reached.
            if len(numbers) > 0.85 * files * rows:
                proxy.flowing.set()
    assert proxy.bytes_from_server > rows * 8, "the stalled worker had a part"
    assert sorted(numbers) == list(range(files * rows))


def replace_keeping_time(path, body, in_place):
    """As `cp -p` does it, or as `rsync -t` does."""
    before = path.stat()
    written = path if in_place else path.with_name(".next")
    with open(written, "r+b" if in_place else "wb") as file:
        file.write(body)
    os.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))
    written.replace(path)
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)


@pytest.fixture
def served_file(cluster, tmp_path):
    path = tmp_path / "t.parquet"
    path.write_bytes(version(1))
    server = cluster.serve("--workers", 0, "--table", f"t={path}", "--allow-read", tmp_path)
    cluster.worker(server)
    cluster.worker(server)
    server.logged("worker-2")
    return server, path


@pytest.mark.parametrize("in_place", [True, False])
def test_a_replacement_of_the_same_size_and_time_gives_its_own_rows(served_file, in_place):
    server, path = served_file
    for number in [1, 2, 3]:
        replace_keeping_time(path, version(number), in_place)
        assert versions_in(server, "t") == versions_in(server, f"'{path}'") == {number}


@pytest.mark.parametrize("in_place", [True, False])
def test_a_file_that_is_replaced_under_a_scan_is_named_and_never_mixed(served_file, in_place):
    server, path = served_file
    seen, error = read_across(server, "t", lambda: replace_keeping_time(path, version(2), in_place))
    assert seen == {1}
    assert f"'{path}' is not the file that the query was planned for" in error
    assert versions_in(server, "t") == {2}
