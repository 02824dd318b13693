"""Sums up a run. Failures are grouped by kind, and each kind shows its shortest queries."""

import re
from collections import Counter, defaultdict

from .compare import same_row
from .trial import Verdict

QUERIES_PER_KIND = 3
ROWS_SHOWN = 4


def summary(outcomes):
    counts = Counter(outcome.verdict for outcome in outcomes)
    return ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict)


def report(outcomes, seed):
    kinds = defaultdict(list)
    for outcome in outcomes:
        kinds[kind_of(outcome)].append(outcome)
    lines = []
    for kind, group in sorted(kinds.items(), key=lambda item: -len(item[1])):
        lines.append(f"\n=== {len(group)} x {kind}")
        for outcome in sorted(group, key=lambda it: len(it.query.sql))[:QUERIES_PER_KIND]:
            query = outcome.query
            lines.append(f"seed {seed}, query {outcome.number}, {query.join_distribution} joins")
            lines.append(f"  {query.sql}")
            lines.append(f"  flightx: {shown(outcome.flightx, outcome.expected)}")
            other = "written:" if outcome.verdict == Verdict.ORDER_MATTERS else "DuckDB: "
            lines.append(f"  {other} {shown(outcome.expected, outcome.flightx)}")
    return "\n".join(lines)


def kind_of(outcome):
    errors = [answer for answer in (outcome.flightx, outcome.expected) if isinstance(answer, str)]
    error = "".join(errors).removeprefix("Flight returned ").split("with message: ")[-1]
    if not error:
        return f"{outcome.verdict.value} in {outcome.query.shape}"
    # Without names, numbers and expressions, which differ from query to query.
    words = re.sub(r"'[^']*'|\"[^\"]*\"|[({\[].*|\S*[\d_]\S*", "_", " ".join(error.split()))
    return words[:110]


def shown(answer, other):
    """An error, or the rows from the first that the other engine does not have there."""
    if isinstance(answer, str):
        return " ".join(answer.split())[:400]
    start = 0
    if not isinstance(other, str):
        while start < min(len(answer), len(other)) and same_row(answer[start], other[start]):
            start += 1
    return f"{len(answer)} rows, from row {start}: {answer[start : start + ROWS_SHOWN]}"
