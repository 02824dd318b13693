"""Constants, mostly of values that the tables hold."""

from .scope import Kind
from .tables import DATES, DECIMALS, TEXTS, TIMESTAMPS


def literal(dice, kind):
    """As people write it beside a column. Alone, `1.5` has another type in each engine."""
    match kind:
        case Kind.INTEGER:
            return dice.pick("0", "1", "2", "3", "5", "(-1)")
        case Kind.DECIMAL:
            return f"({dice.choice(DECIMALS)})"
        case Kind.FLOAT:
            return dice.pick("0", "0.25", "1", "(-1.5)", "3.0", "100.5")
        case Kind.TEXT:
            return f"'{dice.choice(TEXTS)}'"
        case Kind.BOOLEAN:
            return dice.pick("true", "false")
        case Kind.DATE:
            return f"DATE '{dice.choice(DATES)}'"
        case Kind.TIMESTAMP:
            return f"TIMESTAMP '{dice.choice(TIMESTAMPS)}'"


def constant(dice, kind):
    """Of the same type in both engines, wherever it stands."""
    match kind:
        case Kind.DECIMAL:
            return f"CAST('{dice.choice(DECIMALS)}' AS DECIMAL(10, 2))"
        case Kind.FLOAT:
            return f"CAST('{dice.pick('0', '-0.0', '1', '-1.5', 'NaN')}' AS DOUBLE)"
        case _:
            return literal(dice, kind)


def fixed_interval(dice):
    """One without months, whose length is the same from any day."""
    return f"INTERVAL '{dice.pick('1 day', '30 days', '6 hours', '30 hours', '90 minutes')}'"


def interval(dice):
    if dice.chance(0.3):
        return f"INTERVAL '{dice.pick('1 month', '1 year', '1 month 2 days')}'"
    return fixed_interval(dice)
