"""The default memory limit follows the cgroup of the process, and not only the one that is mounted.

The node runs in a mount namespace of its own, where made-up files cover the machine's cgroups.
"""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
from support import BINARY

UNSHARE = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else [])]
FILES = {
    "memory.max": "{limit}",
    "memory.limit_in_bytes": "{limit}",
    "memory.current": "0",
    "memory.usage_in_bytes": "0",
    "memory.stat": "anon 0\ntotal_rss 0",
}


def own_cgroup():
    """Where the memory controller is mounted, and this process's path below that."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controller: path for _, names, path in lines for controller in names.split(",")}
    if "memory" in paths:
        return Path("/sys/fs/cgroup/memory"), paths["memory"].strip("/")
    return Path("/sys/fs/cgroup"), paths.get("", "").strip("/")


def test_the_default_limit_is_that_of_a_nested_cgroup(tmp_path):
    mount, path = own_cgroup()
    if not path or subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("it needs a nested cgroup, and a mount namespace")
    own = tmp_path / path
    own.mkdir(parents=True)
    for folder in [own, *(parent for parent in own.parents if parent.is_relative_to(tmp_path))]:
        for name, text in FILES.items():
            (folder / name).write_text(text.format(limit=500 << 20 if folder == own else 1 << 50))
    cover = shlex.join(["mount", "--bind", str(tmp_path), str(mount)])
    show = shlex.join([str(BINARY), "sql", "--format", "csv", "-c", "SHOW WORKERS"])
    shown = subprocess.check_output([*UNSHARE, "sh", "-c", f"{cover} && {show}"], text=True)
    header, row, *_ = (line.split(",") for line in shown.splitlines())
    assert int(row[header.index("memory_limit_bytes")]) == 300 << 20
