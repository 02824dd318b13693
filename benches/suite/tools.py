"""The binaries, data and query texts, each built when it is first needed."""

import json
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from . import queries


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Tools:
    def __init__(
        self, root: Path, data: Path, flightx: Path | None, benches: Path | None, peer: Path | None
    ) -> None:
        self._root, self._data = root, data
        self._flightx, self._benches, self._peer = flightx, benches, peer

    @cached_property
    def flightx(self) -> Path:
        return self._flightx or build(self._root, "flightx", "--workspace")

    @cached_property
    def benches(self) -> Path:
        return self._benches or build(self._root, "flightx-benches", "--workspace")

    @cached_property
    def peer(self) -> Path:
        return self._peer or build(self._root / "benches/peer", "flightx-peer")

    def data(self, scale: float) -> Path:
        """The folder of TPC-H at `scale`, with its files in the page cache."""
        folder = (self._data / f"sf{scale:g}").resolve()
        command = ["demo", "--scale", f"{scale:g}", "--dir", str(folder), "--generate-only"]
        subprocess.run([self.flightx, *command], check=True, stdout=sys.stderr)
        for file in folder.glob("*/*.parquet"):
            file.read_bytes()
        return folder

    @cached_property
    def _texts(self) -> list[list[str]]:
        texts: list[list[str]] = json.loads(subprocess.check_output([self.benches, "tpch-texts"]))
        return texts

    def query(self, number: int, scale: float) -> str:
        return queries.statement(number, self._texts[number - 1][0], scale)

    def official_answer(self, number: int) -> str:
        return self._texts[number - 1][1]


def build(folder: Path, binary: str, *options: str) -> Path:
    note(f"Building {binary}")
    command = ["cargo", "build", "--release", "--locked", *options]
    said = subprocess.check_output(
        [*command, "--message-format=json-render-diagnostics"], cwd=folder
    )
    built = (json.loads(line).get("executable") for line in said.splitlines())
    return next(Path(path) for path in built if path and Path(path).name == binary)
