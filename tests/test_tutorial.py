"""Follows docs/tutorial.md: runs each of its commands, and holds it to what it shows and claims."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest
from support import BINARY, DEADLINE_SECONDS, eventually

TUTORIAL = (Path(__file__).parent.parent / "docs" / "tutorial.md").read_text()
SERVER = "grpc://127.0.0.1:50051"
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}
SIZE = r"([\d.]+) (B|KiB|MiB)\b"


def figures(line):
    """The line without what varies between runs, and the figures that must stay near."""
    line = re.sub(r"[\d.]+ m?s\b|\d+ pages?", "_", line.rstrip())
    sizes = [float(number) * UNITS[unit] for number, unit in re.findall(SIZE, line)]
    # How many partial counts there are depends on which driver gets to a file first.
    counts = r"(?<![\d,])([1-4]\d) rows"
    numbers = sizes + [int(count) for count in re.findall(counts, line)]
    return re.sub(f"{SIZE}|{counts}", "_", line), numbers


def assert_shows(excerpt, printed):
    lines = map(figures, printed.splitlines())
    for line in excerpt.splitlines():
        words, shown = figures(line)
        numbers = next((numbers for text, numbers in lines if text == words), None)
        assert numbers is not None, f"no '{line}' at its place in:\n{printed}"
        assert all(a / 2 <= b <= a * 2 for a, b in zip(shown, numbers, strict=True)), printed


def network_bytes(plan):
    return sum(float(n) * UNITS[unit] for n, unit in re.findall(f"{SIZE} on the network", plan))


def test_the_tutorial_from_start_to_end(cluster, tmp_path, monkeypatch, request):
    blocks = re.findall(r"^```(\w+)\n(.*?)\n```$", TUTORIAL, re.MULTILINE | re.DOTALL)
    (tmp_path / "flightx").symlink_to(BINARY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.delenv("FLIGHTX_TOKEN", raising=False)

    def block(language):
        kind, text = blocks.pop(0)
        assert kind == language
        return text

    def run(command):
        options = {"stdin": subprocess.DEVNULL, "text": True, "timeout": 3 * DEADLINE_SECONDS}
        return subprocess.check_output(["sh", "-c", command], **options)

    def in_a_terminal(command):
        assert SERVER in command
        arguments = ["-c", command.replace(SERVER, server.url)]
        terminal = pexpect.spawn("sh", arguments, encoding="utf-8", timeout=DEADLINE_SECONDS)
        request.addfinalizer(lambda: terminal.close(force=True))
        return terminal

    def typed():
        """Types the next block at the prompt, and checks the excerpt that follows it."""
        for statement in block("sql").splitlines():
            shell.sendline(statement)
            shell.expect_exact("flightx> ")
            assert "error" not in shell.before, shell.before
        if blocks[0][0] == "text":
            assert_shows(block("text"), shell.before)
        return shell.before

    generate, serve = block("sh").splitlines()
    run(generate)
    # The default ports may be taken. The command ends in --ui, which gets a free one.
    assert serve.startswith("flightx serve ") and serve.endswith(" --ui")
    server = cluster.serve(*shlex.split(serve)[2:], "127.0.0.1:0")
    shell = in_a_terminal(block("sh"))
    shell.expect_exact("flightx> ")

    typed()
    assert typed().count("RemoteSource") == 2
    assert 0 < network_bytes(typed()) < 20_000
    broadcast, partitioned = network_bytes(typed()), network_bytes(typed())
    assert partitioned > 100 * broadcast

    reader = in_a_terminal(block("sh"))

    def stages():
        newest = server.api("/api/queries")["queries"][0]
        query = server.api(f"/api/queries/{newest['id']}")
        stats = [fragment["stats"] for fragment in query["fragments"] if "stats" in fragment]
        states = [(each["state"], each["buffer_fill"] > 0.8) for each in stats]
        return states, (query["verdict"] or {}).get("bottleneck")

    full, done = ("backpressured", True), ("finished", False)
    eventually(lambda: stages() == ([full, full, done, full], "client"), "the buffers to fill")
    reader.sendline()
    reader.expect(pexpect.EOF)
    assert reader.before.strip() == block("text")
    eventually(lambda: stages()[0] == [done] * 4, "the buffers to empty")

    typed()
    newest = server.api("/api/queries")["queries"][0]
    findings = server.api(f"/api/queries/{newest['id']}")["verdict"]["findings"]
    assert any(each["kind"] == "hot_key" and "= [800]" in each["text"] for each in findings)

    typed()
    run(block("sh").replace(SERVER, server.url).replace("python3", sys.executable))
    [parts] = server.api("/api/exchanges")["exchanges"]
    assert parts["attention"] == [1]

    demo = run(block("sh"))
    assert demo.count("\nVerdict: ") == 3 and "join_distribution" not in demo
    assert re.findall(r"distribution = (\w+)", demo) == ["BROADCAST", "PARTITIONED"]
    assert blocks == []


@pytest.mark.parametrize(
    "printed", ["Sort  600,572 rows, 9.00 MiB", "Sort  600,571 rows, 1.00 MiB"]
)
def test_an_excerpt_that_has_gone_stale_is_noticed(printed):
    with pytest.raises(AssertionError):
        assert_shows("Sort  600,572 rows, 1.00 MiB", printed)
