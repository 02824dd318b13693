"""The shell in a real pseudo-terminal, judged by what a terminal emulator shows."""

import os
import re
import signal
import termios
import time

import pexpect
import pyarrow as pa
import pyarrow.parquet as pq
import pyte
import pytest
from support import BINARY, DEADLINE_SECONDS, eventually

COLUMNS, LINES = 80, 150
CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"
SLOW = "SELECT sum(a.id * b.id % (c.id + 1)) FROM trips a, trips b, trips c;"


class Terminal:
    def __init__(self, args, answers=True, **environment):
        inherited = {k: v for k, v in os.environ.items() if not re.match("FLIGHTX_|NO_COLOR", k)}
        self.process = pexpect.spawn(
            BINARY,
            [str(arg) for arg in args],
            env=inherited | {"TERM": "xterm", "XDG_STATE_HOME": os.getcwd()} | environment,
            dimensions=(LINES, COLUMNS),
        )
        self.screen = pyte.Screen(COLUMNS, LINES)
        if answers:
            self.screen.write_process_input = self.process.send
        self.stream = pyte.ByteStream(self.screen)
        self.received = b""

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def read(self):
        """Takes in what has been printed. Returns False once the process has ended."""
        try:
            data = self.process.read_nonblocking(65536, timeout=0.05)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.received += data
        self.stream.feed(data)
        return True

    def wait_for(self, pattern):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not (found := re.search(pattern, self.text)):
            assert self.read() and time.monotonic() < deadline, f"no {pattern} in:\n{self.text}"
        return found

    def type(self, keys):
        self.process.send(keys)

    def enter(self, line):
        """Runs `line`, and returns what stands between it and the next prompt."""
        before = self.wait_for(r"(?s)\A(.*)flightx>\Z")[1]
        self.type(line + "\r")
        return self.wait_for(rf"(?s)\A{re.escape(before)}flightx> [^\n]*\n(.*)flightx>\Z")[1]

    def exit_code(self):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while self.read():
            assert time.monotonic() < deadline, self.text
        return self.process.wait()


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = range(5000)
    trips = {"id": ids, "PassengerCount": [n % 4 for n in ids], "note": ["long " * 40] * len(ids)}
    pq.write_table(pa.table(trips), "trips.parquet", row_group_size=1250)
    opened = []

    def open_terminal(*args, command=("sql", "trips.parquet"), **options):
        opened.append(Terminal([*command, *args], **options))
        return opened[-1]

    yield open_terminal
    for each in opened:
        each.process.close(force=True)


@pytest.fixture
def shell(terminal):
    shell = terminal()
    shell.wait_for(r"flightx>\Z")
    return shell


def test_a_statement_takes_several_lines_and_is_highlighted(shell):
    shell.type("SELECT 'a;\r")
    shell.wait_for(r"\.\.>\Z")
    shell.type("b' AS s, count(*) AS n FROM trips;\r")
    shell.wait_for(r"│ a;\\nb │ 5000 │\n└.*\n1 row in .*\nflightx>\Z")
    line = next(n for n, text in enumerate(shell.screen.display) if "SELECT" in text)
    colours = {shell.screen.buffer[line][shell.screen.display[line].index(c)].fg for c in "S'"}
    assert len(colours) == 2 and "default" not in colours
    shell.type(CTRL_D)
    assert shell.exit_code() == 0


def test_history_outlives_the_shell_and_is_private(terminal, shell, tmp_path):
    shell.enter("SELECT 'remember me';")
    shell.enter(" SELECT 'forget me';")
    shell.type(CTRL_D)
    assert shell.exit_code() == 0
    assert (tmp_path / "flightx" / "history").stat().st_mode & 0o077 == 0
    again = terminal()
    again.wait_for(r"flightx>\Z")
    again.type(UP)
    again.wait_for(r"flightx> SELECT 'remember me';\Z")


def test_tab_completes_keywords_tables_columns_and_paths(shell):
    shell.enter("CREATE VIEW just_made AS SELECT 1 AS n;")
    for typed, completed in [
        ("SELE", "SELECT"),
        ("SELECT passe", "SELECT PassengerCount"),
        ("SELECT * FROM ju", "SELECT * FROM just_made"),
        ("SELECT * FROM 'tr", "SELECT * FROM 'trips.parquet"),
        (".tab", ".tables"),
    ]:
        shell.type(typed + "\t")
        shell.wait_for(rf"flightx> {re.escape(completed)}\Z")
        shell.type(CTRL_C)
        shell.wait_for(r"flightx>\Z")


def test_commands_in_both_spellings(shell, tmp_path):
    (tmp_path / "my script.sql").write_text("SELECT 1 AS one;\nSELECT 2 AS two")
    assert ".format [FORMAT]" in shell.enter(".help")
    assert re.search(r"┤\n│ public +│ trips +│ BASE TABLE │\n└", shell.enter("\\tables"))
    assert " trips " in shell.enter("SHOW TABLES;")
    assert "PassengerCount" in shell.enter("DESCRIBE trips;")
    assert "did you mean .tables?" in shell.enter(".tabels")
    assert "binary" in shell.enter(".format arrow")
    shell.enter("\\format csv")
    shell.enter(".timer off")
    assert shell.enter("SELECT 7 AS n;") == "n\n7\n1 row\n"
    assert shell.enter(".read my script.sql") == "one\n1\ntwo\n2\n"
    shell.type("\\quit\r")
    assert shell.exit_code() == 0


def test_an_error_shows_a_caret_and_the_nearest_name_and_the_shell_goes_on(shell):
    printed = shell.enter("SELECT id, PasengerCount FROM trips;")
    assert "PassengerCount" in printed.replace("\n", "")
    assert printed.endswith("1 | SELECT id, PasengerCount FROM trips;\n  |            ^\n")
    assert "│ 42 │" in shell.enter("SELECT 42 AS n;")


def test_a_result_at_the_prompt_is_cut_to_fit_and_says_so(shell):
    printed = shell.enter("SELECT * FROM trips;")
    table = printed[: printed.index("┘") + 1].splitlines()
    assert len(table) == 100 + 4
    assert all(line[-1] in "┐│┤┘" for line in table)
    assert "First 100 rows" in printed and "shortened" in printed


def test_a_result_of_exactly_the_limit_is_not_called_cut(shell):
    shell.enter(".maxrows 3")
    assert "\n3 rows in " in shell.enter("SELECT id FROM trips WHERE id < 3;")


def test_a_script_on_a_terminal_loses_nothing(terminal):
    script = terminal("-c", "SELECT id, repeat('z', 200) AS s FROM trips LIMIT 120")
    assert script.exit_code() == 0
    assert script.received.count(b"z") == 200 * 120
    assert all(line[-1] in "│┘" for line in script.text.splitlines())


def test_data_cannot_drive_the_terminal(shell):
    for form in ["table", "csv"]:
        shell.enter(f".format {form}")
        assert r"\x1b]0;owned\x07" in shell.enter("SELECT chr(27) || ']0;owned' || chr(7) AS s;")
    assert shell.screen.title == ""


def test_progress_shows_stages_and_ctrl_c_cancels_on_every_worker(terminal, cluster, tmp_path):
    server = cluster.serve("--workers", "0", "--data", tmp_path)
    workers = [cluster.worker(server) for _ in range(2)]
    shell = terminal(command=["sql", "--connect", server.url])
    shell.enter("SET flightx.min_split_size = '0';")
    shell.type(SLOW + "\r")
    shell.wait_for(r"Running.*(\n.*)*Stage 1 .* rows .*/s  buffer [█░]{10} +\d+%")
    assert all(worker.status()["tasks"] > 0 for worker in workers)
    shell.type(CTRL_C)
    shell.wait_for(r"Cancelled\.\nflightx>\Z")
    assert "Stage" not in shell.text and "Running" not in shell.text
    eventually(lambda: all(node.is_idle() for node in [server, *workers]), "every task to end")
    assert "│ 42 │" in shell.enter("SELECT 42 AS n;")


def test_the_demo_ends_in_the_shell_on_its_tables(terminal, tpch):
    shell = terminal(command=["demo", "--scale", "0.02", "--dir", tpch])
    shell.wait_for(r"(?s)Verdict: .*Your turn.*flightx>\Z")
    shell.type("SELECT count(*) AS nations FROM nation;\r")
    shell.wait_for(r"│ +25 │\n└.*\n1 row in .*\nflightx>\Z")
    shell.type(CTRL_D)
    assert shell.exit_code() == 0


def test_sigterm_at_the_prompt_restores_the_terminal(shell):
    def echoes():
        return bool(termios.tcgetattr(shell.process.child_fd)[3] & termios.ECHO)

    assert not echoes()
    shell.process.kill(signal.SIGTERM)
    assert shell.exit_code() == 143
    assert echoes()


@pytest.mark.parametrize("name", ["dumb", "xterm"])
def test_a_terminal_that_never_answers_still_gets_a_prompt(terminal, name):
    shell = terminal(answers=False, TERM=name)
    shell.wait_for(r"flightx>\Z")
    shell.type("SELECT 42 AS n;\r")
    shell.wait_for(r"(?s)│ 42 │.*flightx>\Z")
    shell.type("exit\r")
    assert shell.exit_code() == 0
