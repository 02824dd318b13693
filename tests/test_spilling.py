"""Named exchanges and the disk: `retain`, the spill limit, and when the files go."""

import dask
import distributed
import pytest
from flights import (
    BY_KEY,
    KEYS,
    PAD_BYTES,
    ROWS,
    assert_split_by_key,
    connect,
    create,
    drain,
    open_ticket,
    pairs,
    read,
    read_at_once,
    refused,
    show,
    tickets,
    total,
)
from support import DEADLINE_SECONDS, eventually


def bytes_in(folder):
    def size(path):
        try:
            return path.stat().st_size
        except FileNotFoundError:
            return 0

    return sum(map(size, folder.rglob("*.spill")))


def retain_all(server, name, **options):
    create(server, name, f"{BY_KEY} 4", retain=True, **options)

    def on_disk():
        return total(server, name, "rows_in") == ROWS and not total(server, name, "buffered_bytes")

    eventually(on_disk, "every row to be on disk")


def test_retained_partitions_are_read_again_until_the_drop(cluster, tmp_path):
    server = cluster.serve("--spill-dir", tmp_path)
    retain_all(server, "e")
    assert server.status()["spilled_bytes"] == bytes_in(tmp_path) > ROWS * PAD_BYTES
    with connect(server.url) as client:
        abandoned = open_ticket(client, "e/1")
        abandoned.read_chunk()
        abandoned.cancel()
    twice = read_at_once(server.url, tickets("e", 4) * 2)
    assert_split_by_key(twice[:4])
    assert twice[:4] == twice[4:]
    assert total(server, "e", "rows_out") == ROWS
    server.sql("DROP EXCHANGE e")
    eventually(lambda: server.is_idle() and not bytes_in(tmp_path), "the files to go")


def test_dask_with_fewer_threads_than_partitions_retries_a_task(cluster, tmp_path):
    server = cluster.serve()
    create(server, "e", f"{BY_KEY} 8", retain=True)
    url, attempts = server.url, tmp_path / "attempts"
    attempts.mkdir()

    def load(partition):
        attempt = len(list(attempts.glob(f"{partition}-*")))
        (attempts / f"{partition}-{attempt}").touch()
        with connect(url) as client:
            stream = open_ticket(client, f"e/{partition}")
            first = pairs(stream.read_chunk().data)
            if (partition, attempt) == (3, 0):
                stream.cancel()
                raise RuntimeError("the task fails in the middle of its partition")
            return first + drain(stream)

    size = dict(processes=False, n_workers=1, threads_per_worker=2)
    loopback = dict(protocol="tcp://", host="127.0.0.1", scheduler_port=0)
    loopback |= dict(dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False})
    with (
        dask.config.set(temporary_directory=str(tmp_path)),
        distributed.Client(**size, **loopback) as workers,
    ):
        assert_split_by_key(workers.gather(workers.map(load, range(8), retries=1)))
    assert len(list(attempts.iterdir())) == 9


@pytest.mark.parametrize(
    "retain, why", [(False, "partition 1 is not being read"), (True, "is retained")]
)
def test_the_spill_limit_is_an_error_that_names_the_partition(cluster, tmp_path, retain, why):
    server = cluster.serve("--spill-dir", tmp_path, "--spill-limit", "4MiB")
    create(server, "e", f"{BY_KEY} 2", retain=retain)
    with refused("RESOURCE_EXHAUSTED", why, "spill limit of 4194304 bytes"):
        read(server.url, "e/0")
    assert all(why in row["error"] for row in show(server, "e"))
    eventually(lambda: server.is_idle() and not bytes_in(tmp_path), "the files to go")

    small = f"SELECT value AS id, value % {KEYS} AS k FROM range({ROWS})"
    create(server, "fits", f"{BY_KEY} 2", small, retain=retain)
    assert_split_by_key([read(server.url, ticket) for ticket in tickets("fits", 2)])


def test_a_disk_that_cannot_be_written_is_an_error_that_names_the_partition(cluster, tmp_path):
    folder = tmp_path / "spill"
    folder.mkdir()
    server = cluster.serve("--spill-dir", folder)
    create(server, "e", f"{BY_KEY} 2")
    folder.rename(tmp_path / "gone")
    folder.touch()
    with refused("RESOURCE_EXHAUSTED", "partition 1 is not being read", str(folder)):
        read(server.url, "e/0")


def test_an_idle_exchange_expires_with_its_files(cluster, tmp_path):
    server = cluster.serve("--spill-dir", tmp_path)
    create(server, "kept", query="SELECT 1")
    create(server, "unread", idle_timeout="1s")
    create(server, "unfed", query=None, idle_timeout="1s")
    create(server, "e", f"{BY_KEY} 4", retain=True, idle_timeout="5s")
    eventually(lambda: bytes_in(tmp_path), "pages on disk")
    eventually(lambda: len(server.sql("SHOW EXCHANGES")) == 1, "three exchanges to expire")
    assert show(server, "kept")
    eventually(lambda: not server.status()["tasks"] and not bytes_in(tmp_path), "the files to go")
    with refused("NOT_FOUND", "'e'"):
        read(server.url, "e/0")


def test_an_exchange_with_a_reader_does_not_expire(cluster):
    server = cluster.serve()
    create(server, "e", idle_timeout="3s")
    with connect(server.url) as client:
        stream = open_ticket(client, "e/0")
        create(server, "clock", query=None, idle_timeout="4s")
        eventually(lambda: not show(server, "clock"), "a longer timeout to pass")
        assert len(drain(stream)) == ROWS


def test_a_start_removes_the_files_of_a_crash_and_no_others(cluster, tmp_path):
    (tmp_path / "notes.txt").write_text("not the server's")
    crashing, living = (cluster.serve("--spill-dir", tmp_path) for _ in range(2))
    retain_all(crashing, "e")
    retain_all(living, "e")
    crashing.process.kill()
    crashing.process.wait()
    kept = living.status()["spilled_bytes"]
    assert bytes_in(tmp_path) > kept + ROWS * PAD_BYTES
    cluster.serve("--spill-dir", tmp_path)
    assert bytes_in(tmp_path) == kept
    assert_split_by_key(read_at_once(living.url, tickets("e", 4)))

    living.process.terminate()
    assert living.process.wait(DEADLINE_SECONDS) == 0
    assert not bytes_in(tmp_path) and (tmp_path / "notes.txt").exists()
