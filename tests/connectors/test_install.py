"""The package as users get it: from a wheel and from a git URL, in a fresh environment.

Both builds use CARGO_TARGET_DIR, and the profile that FLIGHTX_WHEEL_PROFILE names. The git URL
gives the last commit, and not the working tree.
"""

import os
import subprocess
import sys
import tarfile
import venv

import pytest
from package_support import ROOT

BUILD_SECONDS = 3 * 3600
BUILD_ARGUMENTS = ["--profile", os.environ.get("FLIGHTX_WHEEL_PROFILE", "dev"), "--strip"]
USE = """
import importlib.metadata, importlib.resources, sys, flightx

assert flightx.__file__.startswith(sys.prefix)
assert importlib.resources.files(flightx).joinpath("py.typed").is_file()
installed = {it.name for it in importlib.metadata.distributions()}
assert installed - {"pip", "setuptools"} == {"flightx", "pyarrow"}, installed
with flightx.start(data="tpch") as fx:
    shards = fx.exchange("SELECT * FROM nation WHERE n_nationkey < ?", [20], into=2)
    print(flightx.__version__, [shard.to_arrow().num_rows for shard in shards])
"""

pytestmark = pytest.mark.timeout(BUILD_SECONDS)


def run(*command, cwd, **variables):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("FLIGHTX_", "PYTHONPATH"))}
    streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(command, cwd=cwd, env=clean | variables, **streams)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def maturin(*arguments):
    run(sys.executable, "-m", "maturin", *arguments, cwd=ROOT / "python")


def install_and_use(requirement, folder):
    venv.create(folder / "venv", with_pip=True)
    programs = folder / "venv/bin"
    install = [programs / "pip", "install", "--no-cache-dir", requirement]
    run(*install, cwd=folder, MATURIN_PEP517_ARGS=" ".join(BUILD_ARGUMENTS))

    demo = ["demo", "--scale", "0.01", "--dir", "tpch"]
    assert "l_returnflag" in run(programs / "flightx", *demo, cwd=folder, PATH="")
    version = run(programs / "python", "-m", "flightx", "--version", cwd=folder, PATH="").split()[1]
    assert run(programs / "python", "-c", USE, cwd=folder, PATH="") == f"{version} [10, 10]\n"


def test_install_from_a_wheel(tmp_path):
    maturin("build", *BUILD_ARGUMENTS, "--out", tmp_path)
    [wheel] = tmp_path.glob("flightx-*-py3-none-*.whl")
    install_and_use(wheel, tmp_path)


def test_install_from_a_git_url(tmp_path):
    install_and_use(f"git+{ROOT.as_uri()}#subdirectory=python", tmp_path)


def test_the_source_distribution_has_the_whole_workspace(tmp_path):
    maturin("sdist", "--out", tmp_path)
    [archive] = tmp_path.glob("*.tar.gz")
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    [unpacked] = tmp_path.glob("flightx-*/")
    assert (unpacked / "flightx/__init__.py").exists()
    assert (unpacked / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert "flightx-exchange" in run("cargo", "tree", "--depth", "1", cwd=unpacked)
