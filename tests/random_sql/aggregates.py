"""Calls of aggregate functions, for a GROUP BY, a subquery or a window."""

from .scope import NUMBERS, Kind


def aggregate(expressions, scope, kind, may_be_distinct=True):
    """A call whose result is exact and of `kind`."""
    dice = expressions.dice
    # A call on outer columns alone would belong to the outer query.
    scope = scope.without_outer()
    functions = ["min", "max"]
    if kind in NUMBERS:
        functions += ["sum", "sum"]
    if kind == Kind.INTEGER:
        functions += ["count", "count", "count(*)", "count(*)"]
    if kind == Kind.BOOLEAN:
        functions = ["bool_and", "bool_or"]
    call = dice.choice(functions)
    if call != "count(*)":
        argument = expressions.value(scope, dice.kind() if call == "count" else kind)
        distinct = "DISTINCT " if may_be_distinct and dice.chance(0.15) else ""
        call = f"{call}({distinct}{argument})"
    if dice.chance(0.1):
        call += f" FILTER (WHERE {expressions.condition(scope.without_subqueries(), 0)})"
    return call


def average(expressions, scope):
    """Rounded, and so only for the last place in a result."""
    kind = expressions.dice.choice(NUMBERS)
    argument = expressions.value(scope.without_outer(), kind)
    return f"avg({argument} % 1000)" if kind == Kind.INTEGER else f"avg({argument})"
