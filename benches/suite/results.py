"""Every measurement, kept as JSON so that a run that is cut short loses nothing."""

import json
import os
import platform
import re
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Runs:
    """One contender on one query, with a figure per round."""

    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    loopback_bytes: list[float] = field(default_factory=list)
    tasks_by_stage: list[int] = field(default_factory=list)


@dataclass
class Entry:
    """One part of the benchmark: runs by contender and query, or finished Markdown."""

    title: str
    machine: str
    runs: dict[str, dict[str, Runs]] = field(default_factory=dict)
    markdown: str = ""
    problems: list[str] = field(default_factory=list)

    def medians(self, contender: str, figure: str = "seconds") -> dict[str, float]:
        """By query, for those that every contender has run."""
        done = [q for q in self.runs[contender] if all(q in runs for runs in self.runs.values())]
        return {q: statistics.median(getattr(self.runs[contender][q], figure)) for q in done}

    def total(self, contender: str, figure: str = "seconds") -> float:
        return sum(self.medians(contender, figure).values())

    def round_totals(self, contender: str) -> list[float]:
        """Of the rounds that were completed."""
        queries = [self.runs[contender][query].seconds for query in self.medians(contender)]
        return [sum(seconds) for seconds in zip(*queries, strict=False)]


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries: dict[str, Entry] = {}
        for key, saved in json.loads(path.read_text() if path.exists() else "{}").items():
            runs = {
                contender: {query: Runs(**runs) for query, runs in queries.items()}
                for contender, queries in saved["runs"].items()
            }
            self.entries[key] = Entry(**(saved | {"runs": runs}))

    def begin(self, key: str, title: str) -> Entry:
        self.entries[key] = Entry(title, machine())
        return self.entries[key]

    def save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps({key: asdict(e) for key, e in self.entries.items()}))
        partial.replace(self._path)


def machine() -> str:
    info = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", info)
    vectors = [name for name in ["avx2", "avx512f"] if re.search(rf"\b{name}\b", info)]
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = model[1] if model else platform.machine()
    cores = len(os.sched_getaffinity(0))
    return ", ".join([f"{cores} cores of {processor}", *vectors, f"{memory:.0f} GiB"])
