"""The results as Markdown."""

from statistics import median, quantiles

from .results import Entry, Results

LABELS = {
    "flightx": "flightx",
    "flightx-no-filters": "flightx, no runtime filters",
    "peer": "datafusion-distributed",
    "peer-lz4": "datafusion-distributed, LZ4",
    "datafusion": "DataFusion, one process",
    "duckdb": "DuckDB",
}
PEERS = ["peer", "peer-lz4"]


def table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [head, *rows]]
    return "\n".join([lines[0], "|---|" + "---:|" * (len(head) - 1), *lines[1:]])


def spread(middle: float, figures: list[float]) -> str:
    return f"{middle:.2f} ({min(figures):.2f} to {max(figures):.2f})"


def better_peer(entry: Entry) -> str | None:
    return min((name for name in PEERS if name in entry.runs), key=entry.total, default=None)


def totals(entry: Entry, base: str) -> str:
    def row(name: str) -> list[str]:
        stages = [runs.tasks_by_stage for runs in entry.runs[name].values()]
        return [
            LABELS.get(name, name),
            spread(entry.total(name), entry.round_totals(name)),
            f"{entry.total(name) / entry.total(base):.2f}",
            f"{entry.total(name, 'cpu_seconds'):.1f}",
            f"{entry.total(name, 'loopback_bytes') / 1e9:.3f}",
            str(sum(max(tasks, default=0) > 1 for tasks in stages)),
        ]

    head = ["contender", "total s", "ratio", "CPU s", "GB on loopback", "queries on both workers"]
    return table(head, [row(name) for name in entry.runs])


def tpch(entry: Entry) -> str:
    peer = better_peer(entry)
    seconds = {name: entry.medians(name) for name in entry.runs}
    base = peer or next(iter(entry.runs))
    head = ["ms", *(LABELS[name] for name in seconds)]
    rows = [[q, *(f"{s[q] * 1000:.0f}" for s in seconds.values())] for q in seconds[base]]
    parts = [totals(entry, base)]
    if peer and "flightx" in seconds:
        ratios = {q: ours / seconds[peer][q] for q, ours in seconds["flightx"].items()}
        worst = max(ratios, key=ratios.__getitem__)
        parts.append(
            f'Ratios are to "{LABELS[peer]}", the faster setting of that peer. '
            f"The highest for one query is {ratios[worst]:.2f}, in {worst}."
        )
        head.append("ratio")
        rows = [[*row, f"{ratios[row[0]]:.2f}"] for row in rows]
    return "\n\n".join([*parts, table(head, rows)])


def tiny(entry: Entry) -> str:
    base = entry.total(better_peer(entry) or "flightx")

    def row(name: str) -> list[str]:
        ms = [seconds * 1000 for seconds in entry.runs[name]["tiny"].seconds]
        figure = spread(median(ms), quantiles(ms, n=10))
        return [LABELS[name], figure, f"{entry.total(name) / base:.2f}"]

    head = ["contender", "ms (10th to 90th percentile)", "ratio"]
    return table(head, [row(name) for name in entry.runs])


def links(entry: Entry) -> str:
    def row(name: str) -> list[str]:
        uncompressed = entry.total(f"{name.split(',')[0]}, `none`")
        figure = spread(entry.total(name), entry.round_totals(name))
        sent = f"{entry.total(name, 'loopback_bytes') / 1e9:.3f}"
        return [name, figure, f"{entry.total(name) / uncompressed:.2f}", sent]

    head = ["link and compression", "total s", "of `none`", "GB on loopback"]
    return table(head, [row(name) for name in entry.runs])


def markdown(results: Results) -> str:
    machines = sorted({entry.machine for entry in results.entries.values()})
    parts = [f"Measured on {machine}." for machine in machines]
    for key, entry in results.entries.items():
        parts.append(f"### {entry.title}")
        if entry.markdown:
            parts.append(entry.markdown)
        elif entry.runs and all(entry.runs.values()):
            parts.append({"tiny": tiny, "links": links}.get(key, tpch)(entry))
        parts += [f"**Wrong:** {problem}" for problem in dict.fromkeys(entry.problems)]
    return "\n\n".join(parts)
