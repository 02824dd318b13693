"""Calls of window functions.

A function that tells tied rows apart, like `lag` or any with a ROWS frame, is used only where the
source has unique columns to end the order with.
"""

from .aggregates import aggregate
from .literals import fixed_interval
from .scope import Kind

RANKS = ("rank(", "dense_rank(", "row_number(", "ntile(")


def window(expressions, scope, unique, kind):
    """`unique` holds columns that together tell all rows apart, or is None."""
    dice = expressions.dice
    scope = scope.without_outer().without_subqueries()
    key = dice.choice(scope.columns)
    order = f"ORDER BY {key}{dice.direction()}"
    if unique and dice.chance(0.55):
        total_order = ", ".join([order, *map(str, unique)])
        call, rest = by_position(expressions, scope, kind, total_order)
    elif kind == Kind.INTEGER and dice.chance(0.35):
        call, rest = dice.pick("rank()", "dense_rank()"), order
    else:
        call = aggregate(expressions, scope, kind, may_be_distinct=False)
        rest = dice.pick("", order, f"{order} {frame_of_peers(dice, key)}")
    partition = f"PARTITION BY {dice.choice(scope.columns)} " if dice.chance(0.6) else ""
    whole = f"{call} OVER ({(partition + rest).strip()})"
    # These are unsigned in flightx, which docs/sql.md lists as a difference.
    return f"CAST({whole} AS BIGINT)" if call.startswith(RANKS) else whole


def by_position(expressions, scope, kind, order):
    """A call that needs a total order, and that order with the call's frame."""
    dice = expressions.dice
    if kind == Kind.INTEGER and dice.chance(0.3):
        return dice.pick("row_number()", "ntile(3)"), order
    value = expressions.leaf(scope, kind)
    nulls = " IGNORE NULLS" if dice.chance(0.15) else ""
    if dice.chance(0.35):
        extra = dice.pick("", ", 2", f", 1, {expressions.leaf(scope, kind)}")
        return f"{dice.pick('lag', 'lead')}({value}{extra}{nulls})", order
    call = dice.pick(
        f"first_value({value}{nulls})",
        f"last_value({value}{nulls})",
        f"nth_value({value}, 2)",
        *[aggregate(expressions, scope, kind, may_be_distinct=False)] * 3,
    )
    return call, f"{order} {frame(dice, 'ROWS', 1, 3)}"


def frame_of_peers(dice, key):
    if dice.chance(0.3):
        return frame(dice, "GROUPS", 1, 2)
    if key.kind in (Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT):
        return frame(dice, "RANGE", 1, 2)
    if key.kind == Kind.TIMESTAMP:
        return frame(dice, "RANGE", fixed_interval(dice), "INTERVAL '40 days'")
    return "RANGE BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING"


def frame(dice, unit, near, far):
    bounds = [
        "UNBOUNDED PRECEDING",
        f"{far} PRECEDING",
        f"{near} PRECEDING",
        "CURRENT ROW",
        f"{near} FOLLOWING",
        f"{far} FOLLOWING",
        "UNBOUNDED FOLLOWING",
    ]
    start, end = sorted(dice.sample(range(len(bounds)), 2))
    return f"{unit} BETWEEN {bounds[start]} AND {bounds[end]}"
