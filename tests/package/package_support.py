"""Runs Python as a user's own process would, with the package from this checkout."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
from support import BINARY, DEADLINE_SECONDS

ROOT = Path(__file__).parent.parent.parent
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "python")}
ENDLESS = "SELECT max(md5(value::text)) FROM range(1000000000000)"


def command(script, *arguments):
    return [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]


def output(script, *arguments, cwd=None):
    done = subprocess.run(
        command(script, *arguments),
        capture_output=True,
        text=True,
        timeout=DEADLINE_SECONDS,
        env=ENVIRONMENT,
        cwd=cwd,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def values(rows, column="value"):
    return rows.to_arrow()[column].to_pylist()


def manual(page="docs/python.md", up_to=None):
    """The Python of a page as one script, or that before a heading."""
    text = (ROOT / page).read_text()
    text = text[: text.index(f"\n{up_to}\n")] if up_to else text
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def with_tpch(folder):
    demo = [BINARY, "demo", "--scale", "0.01", "--dir", folder / "tpch", "--generate-only"]
    subprocess.run(demo, check=True, capture_output=True, timeout=DEADLINE_SECONDS)
    return folder
