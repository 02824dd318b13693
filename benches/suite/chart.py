"""The total times of TPC-H as bars, with a panel for each scale."""

from html import escape

from .report import LABELS
from .results import Results

WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 720, 220, 420, 26
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328; dominant-baseline: central }
.title { font-weight: 600; font-size: 14px }
.ground { fill: #fff } .ours { fill: #0969da } .theirs { fill: #afb8c1 }
line { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } line { stroke: #e6edf3 }
  .ground { fill: #0d1117 } .ours { fill: #4493f8 } .theirs { fill: #59636e }
}"""


def svg(results: Results) -> str | None:
    shapes, y = [], 0
    for key, entry in results.entries.items():
        if not (key.startswith("tpch") and entry.runs and all(entry.runs.values())):
            continue
        y += ROW_HEIGHT
        title = f"{entry.title}: total seconds, with the range of the rounds. Shorter is faster."
        shapes.append(f'<text class="title" x="16" y="{y}">{escape(title)}</text>')
        scale = BAR_WIDTH / max(max(entry.round_totals(name)) for name in entry.runs)
        for name in sorted(entry.runs, key=entry.total):
            y += ROW_HEIGHT
            total, rounds = entry.total(name), entry.round_totals(name)
            low, high = (LABEL_WIDTH + scale * seconds for seconds in (min(rounds), max(rounds)))
            kind = "ours" if name.startswith("flightx") else "theirs"
            shapes += [
                f'<text x="{LABEL_WIDTH - 10}" y="{y}" text-anchor="end">{LABELS[name]}</text>',
                f'<rect class="{kind}" x="{LABEL_WIDTH}" y="{y - 9}" '
                f'width="{scale * total:.1f}" height="18" rx="2"/>',
                f'<line x1="{low:.1f}" x2="{high:.1f}" y1="{y}" y2="{y}"/>',
                f'<text x="{max(high, LABEL_WIDTH + scale * total) + 8:.1f}" y="{y}">'
                f"{total:.{1 if total >= 10 else 2}f}</text>",
            ]
        y += ROW_HEIGHT // 2
    if not shapes:
        return None
    size = f'width="{WIDTH}" height="{y + ROW_HEIGHT // 2}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">'
    head += f"<title>Total times of TPC-H</title><style>{STYLE}</style>"
    return "\n".join([head, f'<rect class="ground" {size}/>', *shapes, "</svg>\n"])
