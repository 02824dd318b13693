"""Values and conditions over the columns of a scope.

Each form is a template whose holes name what fills them, such as `{integer}` for any integer value.
`depth` says how many more forms may nest.
"""

import re

from . import literals
from .scope import NUMBERS, Kind

FORMS_OF_ANY_KIND = [
    "coalesce({same}, {same})",
    "nullif({same}, {same})",
    "CASE WHEN {condition} THEN {same} ELSE {same} END",
    "CASE WHEN {condition} THEN {same} END",
    "CASE {integer} WHEN 1 THEN {same} WHEN 2 THEN {same} END",
    "greatest({same}, {same})",
    "least({same}, {same})",
]

FORMS = {
    Kind.INTEGER: [
        "({integer} + {integer})",
        "({integer} - {literal})",
        "({integer} * {integer})",
        "({integer} / nullif({integer}, 0))",
        "({integer} % 3)",
        "(- {integer})",
        "abs({integer})",
        "length({text})",
        "CAST({boolean} AS INTEGER)",
        "({date} - {date})",
        "extract(year FROM {date})",
        "extract(month FROM {timestamp})",
        "extract(hour FROM {timestamp})",
        "date_diff('day', {date}, {date})",
    ],
    Kind.DECIMAL: [
        "({decimal} + {decimal})",
        "({decimal} - {literal})",
        "({decimal} * {literal})",
        "({decimal} * ({integer} % 10))",
        "(- {decimal})",
        "abs({decimal})",
        "round({decimal}, 1)",
        "floor({decimal})",
        "CAST({integer} % 100 AS DECIMAL(10, 2))",
    ],
    Kind.FLOAT: [
        "({float} + {float})",
        "({float} - {literal})",
        "({float} * 2)",
        "(- {float})",
        "abs({float})",
        "floor({float})",
        "CAST({integer} % 100 AS DOUBLE)",
    ],
    Kind.TEXT: [
        "({text} || {text})",
        "upper({text})",
        "substr({text}, 1, 2)",
        "replace({text}, 'a', 'b')",
        "CAST({integer} AS VARCHAR)",
    ],
    Kind.BOOLEAN: ["{condition}"] * 7,
    Kind.DATE: [
        "CAST({timestamp} AS DATE)",
        "CAST({date} - {interval} AS DATE)",
        "CAST(date_trunc('month', {date}) AS DATE)",
        "({date} - 1)",
    ],
    Kind.TIMESTAMP: [
        "({timestamp} + {interval})",
        "({timestamp} - {interval})",
        "({date} + INTERVAL '12 hours')",
        "CAST({date} AS TIMESTAMP)",
        "date_trunc('day', {timestamp})",
    ],
}

TESTS_OF_ANY_KIND = [
    *["{same} {compared} {same}", "{same} {compared} {literal}"] * 3,
    "{same} IS {not}NULL",
    "{same} IS {not}DISTINCT FROM {same}",
    "{same} {not}BETWEEN {literal} AND {literal}",
    "{same} {not}IN ({literal}, {literal})",
    "{same} {not}IN ({literal}, {same}, {literal}, NULL)",
]

TESTS = {
    Kind.INTEGER: [],
    Kind.DECIMAL: ["{decimal} {compared} ({integer} % 100)"],
    Kind.FLOAT: ["{float} {compared} ({integer} % 100)", "isnan({float})"],
    Kind.TEXT: ["{text} {not}LIKE 'a%'", "{text} {not}LIKE '%!_b' ESCAPE '!'", "{text} ILIKE '_B'"],
    Kind.BOOLEAN: ["{boolean}", "{boolean} IS {not}TRUE", "{boolean} IS {not}FALSE"],
    Kind.DATE: ["{date} {compared} {timestamp}"],
    Kind.TIMESTAMP: ["{timestamp} - {timestamp} {compared} {fixed_interval}"] * 3,
}

CONNECTIVES = [
    "{condition} AND {condition}",
    "{condition} OR {condition}",
    "{condition} OR {condition}",
    "NOT {condition}",
]

QUOTIENTS = ["({decimal} / nullif({decimal}, 0))", "({decimal} / 3)", "({float} / 3)"]


class Expressions:
    """`make_subqueries` is called with this object, since each of the two holds the other."""

    def __init__(self, dice, make_subqueries):
        self.dice = dice
        self.subqueries = make_subqueries(self)

    def value(self, scope, kind, depth=1):
        dice = self.dice
        if scope.nesting > 0 and dice.chance(0.08):
            return self.subqueries.scalar(scope, kind)
        if depth <= 0 or dice.chance(0.5):
            return self.leaf(scope, kind)
        form = dice.choice(FORMS[kind] if dice.chance(0.65) else FORMS_OF_ANY_KIND)
        return self.fill(form, scope, kind, depth - 1)

    def leaf(self, scope, kind):
        dice = self.dice
        outer = [column for column in scope.outer if column.kind == kind]
        columns = outer if outer and dice.chance(0.15) else scope.of_kind(kind)
        if not columns or dice.chance(0.05):
            return literals.constant(dice, kind)
        merged = [column for column in columns if not column.table]
        return str(dice.choice(merged if merged and dice.chance(0.4) else columns))

    def condition(self, scope, depth=1):
        dice = self.dice
        if scope.nesting > 0 and dice.chance(0.2):
            return self.subqueries.condition(scope)
        if depth > 0 and dice.chance(0.3):
            return f"({self.fill(dice.choice(CONNECTIVES), scope, None, depth - 1)})"
        kind = dice.kind()
        return f"({self.fill(dice.choice(TESTS_OF_ANY_KIND + TESTS[kind]), scope, kind, depth)})"

    def link(self, left, right):
        """A comparison between two lists of columns, as in ON or in a correlated subquery."""
        dice = self.dice
        pairs = [(a, b) for a in left for b in right if a.kind == b.kind]
        if not pairs:
            return "true"
        kind = dice.kind()
        a, b = dice.choice([pair for pair in pairs if pair[0].kind == kind] or pairs)
        operator = dice.pick("=", "=", "=", "IS NOT DISTINCT FROM", dice.comparison(), "<")
        if a.kind in NUMBERS and dice.chance(0.1):
            return f"({a} {operator} ({b} + 1))"
        return f"({a} {operator} {b})"

    def rounded(self, scope):
        """A value that may stand only last in the result: the engines differ in digits or type."""
        form = self.dice.choice([*QUOTIENTS, "({timestamp} - {timestamp})"])
        return self.fill(form, scope, None, 0)

    def fill(self, form, scope, kind, depth):
        dice = self.dice

        def hole(found):
            match found[1]:
                case "same":
                    return self.value(scope, kind, depth)
                case "condition":
                    return self.condition(scope, depth)
                case "literal":
                    return literals.literal(dice, kind)
                case "interval":
                    return literals.interval(dice)
                case "fixed_interval":
                    return literals.fixed_interval(dice)
                case "compared":
                    return dice.comparison()
                case "not":
                    return dice.pick("", "NOT ")
                case other:
                    return self.value(scope, Kind[other.upper()], depth)

        return re.sub(r"\{(\w+)\}", hole, form)
