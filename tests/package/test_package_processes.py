"""The Python package as a process: starting a server, dying, Ctrl-C, progress and imports."""

import re
import signal
import subprocess

import pexpect
import psutil
import pytest
from package_support import (
    ENDLESS,
    ENVIRONMENT,
    ROOT,
    command,
    has_ended,
    manual,
    output,
    values,
    with_tpch,
)
from support import DEADLINE_SECONDS, eventually

import flightx


def test_start_takes_the_flags_of_serve_and_close_stops_it(tmp_path):
    (tmp_path / "a b.csv").write_text("value\n1\n")
    before = set(psutil.Process().children())
    options = {"tables": {"t": tmp_path / "a b.csv"}, "settings": {"runtime_filters": False}}
    with flightx.start(tmp_path, workers=3, ui=True, memory_limit="1GiB", **options) as fx:
        assert values(fx.sql('FROM "a b" UNION ALL FROM t')) == [1, 1]
        assert values(fx.sql("SHOW flightx.runtime_filters")) == ["false"]
        assert values(fx.sql("SHOW WORKERS"), "memory_limit_bytes") == [1 << 30] * 3
        assert fx.ui_url.startswith("http://127.0.0.1:")
        shards = fx.exchange("FROM t", into=1, name="named")
    assert set(psutil.Process().children()) == before
    with pytest.raises(flightx.Error, match="its connection was closed"):
        shards[0].to_arrow()


def test_a_server_that_cannot_start_says_why(tmp_path):
    with pytest.raises(flightx.Error, match="did not start: .*missing"):
        flightx.start(tmp_path / "missing")
    with pytest.raises(flightx.Error, match="did not start: .*--memory-limt"):
        flightx.start(memory_limt="1GiB")


def test_the_server_ends_with_a_killed_python_whose_fork_lives_on(tmp_path):
    script = """
        import os, sys, flightx

        fx = flightx.start(spill_dir=sys.argv[1])
        shards = fx.exchange("FROM range(100000)", into=1)
        shards.to_arrow()
        if not os.fork():
            shards.to_arrow()
            print("ready", flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command(script, tmp_path), env=ENVIRONMENT, **pipes) as python:
        assert python.stdout.readline() == b"ready\n"
        family = psutil.Process(python.pid).children(recursive=True)
        [server] = [process for process in family if "serve" in process.cmdline()]
        assert len(family) == 3 and any(tmp_path.iterdir())
        python.kill()
        eventually(lambda: has_ended(server), "the server to end")
    eventually(lambda: all(map(has_ended, family)), "the fork and its deputy to end")
    assert not any(tmp_path.iterdir())


def test_python_exits_cleanly_in_the_middle_of_a_read():
    script = """
        import flightx

        fx = flightx.start()
        batches = iter(fx.sql("FROM range(1000000000000)"))
        print(next(batches).num_rows > 0)
    """
    assert output(script) == "True\n"


def test_ctrl_c_cancels_the_work_that_a_terminal_shows():
    script = """
        import sys, time, flightx

        fx = flightx.start()
        endless = sys.argv[1]
        for work in [
            lambda: fx.sql(endless).to_arrow(),
            lambda: fx.sql(f"CREATE TABLE t AS {endless} WHERE value > ?", [0]),
            lambda: fx.exchange(endless, into=1).to_arrow(),
        ]:
            try:
                work()
            except KeyboardInterrupt:
                for name in fx.sql("SHOW EXCHANGES").to_arrow()["name"]:
                    fx.shards(name.as_py()).drop()
                states = ["running"]
                while "running" in states:
                    time.sleep(0.05)
                    states = fx.sql("SHOW QUERIES").to_arrow()["state"].to_pylist()
                print("cancelled", states.count("cancelled"))
    """
    python, *arguments = command(script, ENDLESS)
    environment = ENVIRONMENT | {"TERM": "xterm"}
    options = {"env": environment, "timeout": DEADLINE_SECONDS, "encoding": "utf-8"}
    with pexpect.spawn(python, arguments, **options) as terminal:
        for count in [1, 2, 3]:
            terminal.expect(r"\rRunning .*\d s")
            terminal.sendintr()
            terminal.expect_exact(f"\r\x1b[Kcancelled {count}")
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


def test_there_is_no_progress_in_a_pipe(server):
    script = "import sys, flightx; flightx.connect(sys.argv[1]).sql(sys.argv[2]).to_arrow()"
    arguments = command(script, server.url, ENDLESS)

    def has_run_long():
        queries = server.sql("SHOW QUERIES")
        return any(it["sql"] == ENDLESS and it["elapsed_ms"] > 1000 for it in queries)

    with subprocess.Popen(arguments, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as python:
        eventually(has_run_long, "the query to run")
        python.send_signal(signal.SIGINT)
        said = python.stderr.read()
    assert said.startswith("Traceback") and said.endswith("KeyboardInterrupt\n")
    eventually(server.is_idle, "the query to end")


def test_extras_are_imported_late_and_named_if_missing():
    script = """
        import sys, flightx

        libraries = {"ray": "ray", "spark": "pyspark", "dask": "dask", "torch": "torch"}
        assert not {*libraries.values(), "pandas", "polars"} & set(sys.modules)
        for extra, library in libraries.items():
            sys.modules[library] = None
            try:
                getattr(flightx, extra)
            except ImportError as error:
                print(error)
    """
    hints = re.findall(r"pip install 'flightx\[(\w+)\]'", output(script))
    assert hints == ["ray", "spark", "dask", "torch"]


def test_every_module_opens_with_a_paragraph():
    files = list((ROOT / "python/flightx").glob("*.py"))
    assert files and [file for file in files if not file.read_text().startswith('"""')] == []


def test_the_manual_as_far_as_it_needs_no_heavy_library(tmp_path):
    printed = output(manual(up_to="### Ray"), cwd=with_tpch(tmp_path))
    assert "ARGENTINA" in printed and printed.endswith("(1 row)\n")


def test_the_readme(tmp_path):
    printed = output(manual("README.md"), cwd=with_tpch(tmp_path))
    assert sum(map(int, printed.split())) == 15_000 // 4
