"""Whole queries. Each has one shape, which names what it is chiefly about, and holds others."""

from dataclasses import dataclass, replace

from . import sources
from .aggregates import aggregate, average
from .expressions import Expressions
from .scope import Column, Dice, Kind, Scope
from .subqueries import Subqueries
from .windows import window

SHAPES = {
    "expressions": 3,
    "joins": 4,
    "many joins": 4,
    "star": 1,
    "aggregates": 3,
    "subqueries": 5,
    "lateral": 1,
    "windows": 3,
    "set operations": 2,
    "shared CTE": 1,
}
SET_OPERATORS = ["UNION", "UNION ALL", "INTERSECT", "INTERSECT ALL", "EXCEPT", "EXCEPT ALL"]


@dataclass(frozen=True)
class Query:
    sql: str
    shape: str
    is_ordered: bool
    join_distribution: str
    # Whether a FROM clause has three tables or more, so that there is an order to choose.
    has_join_order: bool


@dataclass(frozen=True)
class Select:
    """A SELECT, with its list still open to one more item."""

    items: list[str]
    outputs: list[Column]
    # From the word FROM on.
    rest: str
    is_distinct: bool = False
    # An item that would suit as the last of a result, though the engines round it differently.
    rounded: str | None = None

    def __str__(self):
        return f"SELECT {'DISTINCT ' * self.is_distinct}{', '.join(self.items)} {self.rest}"


def random_query(seed):
    dice = Dice(seed)
    shape = dice.choices(list(SHAPES), weights=list(SHAPES.values()))[0]
    generator = Generator(dice)
    sql, is_ordered = generator.statement(shape)
    distribution = dice.pick("automatic", "partitioned", "broadcast")
    return Query(sql, shape, is_ordered, distribution, generator.has_join_order)


class Generator:
    """`depth` says how many more levels of subquery a FROM clause may have."""

    def __init__(self, dice):
        self.dice = dice
        self.expressions = Expressions(dice, Subqueries)
        self.has_join_order = False

    def statement(self, shape):
        """The text, and whether it gives its rows an order."""
        dice = self.dice
        if shape == "star":
            return self.star(), False
        if shape == "set operations":
            sql, outputs = self.set_operation(depth=1)
        elif shape == "shared CTE":
            sql, outputs = self.shared_cte()
        else:
            select = self.select(shape, depth=1)
            if select.rounded and not select.is_distinct and dice.chance(0.2):
                return str(replace(select, items=[*select.items, select.rounded])), False
            sql, outputs = str(select), select.outputs
        if dice.chance(0.25):
            return sql + self.order(outputs), True
        return sql, False

    def select(self, shape, depth):
        dice = self.dice
        if shape == "many joins":
            return self.many_joins(depth)
        joins = dice.pick(1, 1, 2, 2, 3) if shape == "joins" else int(dice.chance(0.2))
        source = self.source(joins, depth)
        if shape == "lateral":
            source = sources.lateral(self.expressions, source)
        nesting = dice.pick(1, 1, 2) if shape == "subqueries" else int(dice.chance(0.1))
        scope = Scope(source.columns(), nesting=nesting)
        match shape:
            case "aggregates":
                return self.grouped(source, scope)
            case "windows":
                return self.windowed(source, scope)
            case "subqueries":
                return self.with_subquery(source, scope)
            case "lateral":
                added = source.qualified[-1]
                return self.plain(source, scope, [(str(added), added.kind)])
            case _:
                return self.plain(source, scope, [], depth=2 if shape == "expressions" else 1)

    def many_joins(self, depth):
        """Three to five tables, as explicit joins or as a list with commas."""
        dice = self.dice
        self.has_join_order = True
        relations = [self.relation(depth) for _ in range(dice.randint(3, 5))]
        if dice.chance(0.5):
            source, conditions = sources.comma_list(self.expressions, relations)
        else:
            source, conditions = sources.join_tree(self.expressions, relations), []
        if dice.chance(0.35):
            conditions.append(sources.semi_join(self.expressions, source))
        if dice.chance(0.25):
            conditions.append(self.expressions.condition(Scope(source.qualified), 0))
        dice.shuffle(conditions)
        where = f" WHERE {' AND '.join(conditions)}" if conditions else ""
        shown = [dice.choice(relation.qualified) for relation in relations]
        return self.named([(str(c), c.kind) for c in shown], f"FROM {source.sql}{where}")

    def source(self, joins, depth):
        self.has_join_order |= joins >= 2
        source = self.relation(depth)
        for _ in range(joins):
            source = sources.join(self.expressions, source, self.relation(depth))
        return source

    def relation(self, depth):
        if depth <= 0 or self.dice.chance(0.85):
            return sources.table(self.dice)
        sql, outputs = self.inner_query(depth - 1)
        return sources.aliased(self.dice, f"({sql})", outputs)

    def inner_query(self, depth):
        dice = self.dice
        if dice.chance(0.15):
            return self.set_operation(depth)
        select = self.select(dice.pick("plain", "aggregates", "aggregates", "windows"), depth)
        order = self.order(select.outputs) if dice.chance(0.2) else ""
        return f"{select}{order}", select.outputs

    def named(self, values, rest, **options):
        """`values` holds pairs of an expression and its kind."""
        outputs = [Column(self.dice.name("c"), kind) for _, kind in values]
        items = [f"{sql} AS {output}" for (sql, _), output in zip(values, outputs, strict=True)]
        return Select(items, outputs, rest, **options)

    def values(self, scope, kinds, depth=1):
        return [(self.expressions.value(scope, kind, depth), kind) for kind in kinds]

    def kinds(self, most):
        return [self.dice.kind() for _ in range(self.dice.randint(1, most))]

    def filtered(self, source, scope):
        where = f" WHERE {self.expressions.condition(scope)}" if self.dice.chance(0.45) else ""
        return f"FROM {source.sql}{where}"

    def plain(self, source, scope, extra, depth=1):
        return self.named(
            self.values(scope, self.kinds(3), depth) + extra,
            self.filtered(source, scope),
            is_distinct=self.dice.chance(0.12),
            rounded=self.expressions.rounded(scope),
        )

    def with_subquery(self, source, scope):
        dice = self.dice
        subqueries = self.expressions.subqueries
        flat = scope.without_subqueries()
        row = self.values(flat, self.kinds(2), depth=0)
        kind = dice.kind()
        test = subqueries.condition(scope)
        rest = f"FROM {source.sql}"
        match dice.pick("scalar", "scalar", "compared", "test", "where", "or", "case", "aggregate"):
            case "scalar":
                row.append((subqueries.scalar(scope, kind), kind))
            case "compared":
                value = self.expressions.leaf(flat, kind)
                rest += f" WHERE {value} {dice.comparison()} {subqueries.scalar(scope, kind)}"
            case "test":
                row.append((test, Kind.BOOLEAN))
            case "where":
                rest += f" WHERE {test}"
            case "or":
                rest += f" WHERE {test} OR {self.expressions.condition(scope, 0)}"
            case "case":
                guard = self.expressions.condition(scope, 0)
                row.append((f"CASE WHEN {guard} THEN {subqueries.scalar(scope, kind)} END", kind))
            case "aggregate":
                counted = dice.pick(f"CASE WHEN {test} THEN 1 END", subqueries.scalar(scope, kind))
                row = [(f"count({counted})", Kind.INTEGER)]
        return self.named(row, rest)

    def grouped(self, source, scope):
        dice = self.dice
        keys = dice.sample(source.qualified, min(len(source.qualified), dice.pick(0, 1, 1, 2)))
        merged = [column for column in scope.columns if not column.table]
        if merged and dice.chance(0.5):
            keys = [dice.choice(merged)]
        calls = [(aggregate(self.expressions, scope, kind), kind) for kind in self.kinds(2)]
        rest = self.filtered(source, scope)
        if keys:
            grouping = dice.pick(*["{}"] * 8, "ROLLUP ({})", "CUBE ({})")
            rest += " GROUP BY " + grouping.format(", ".join(map(str, keys)))
        if dice.chance(0.2):
            call = aggregate(self.expressions, scope, Kind.INTEGER)
            limit = self.expressions.value(Scope([], nesting=scope.nesting), Kind.INTEGER, 0)
            rest += f" HAVING {call} {dice.comparison()} {limit}"
        row = [(str(key), key.kind) for key in keys] + calls
        return self.named(row, rest, rounded=average(self.expressions, scope))

    def windowed(self, source, scope):
        def call(kind):
            return window(self.expressions, scope, source.unique, kind)

        row = [(str(column), column.kind) for column in source.unique or source.qualified[:1]]
        row += [(call(kind), kind) for kind in self.kinds(2)]
        rest = self.filtered(source, scope)
        if self.dice.chance(0.12):
            rest += f" QUALIFY {call(Kind.INTEGER)} <= 2"
        return self.named(row, rest)

    def star(self):
        """The standard puts the keys of USING first and DuckDB does not, so `*` is read by name."""
        source = self.source(self.dice.pick(1, 1, 2), depth=0)
        names = [column.name for column in source.star]
        if len(set(names)) < len(names):
            return f"SELECT {source.qualified[0].table}.* FROM {source.sql}"
        shown = dict.fromkeys([*names[:2], *self.dice.sample(names, 3)])
        return f"SELECT {', '.join(shown)} FROM (SELECT * FROM {source.sql}) joined"

    def set_operation(self, depth):
        dice = self.dice
        kinds = self.kinds(2)

        def operand():
            source = self.source(int(dice.chance(0.15)), depth)
            scope = Scope(source.columns())
            values = self.values(scope, kinds, depth=int(dice.chance(0.3)))
            return self.named(values, self.filtered(source, scope), is_distinct=dice.chance(0.15))

        first = operand()
        sql = str(first)
        for _ in range(dice.pick(1, 1, 2)):
            sql += f" {dice.choice(SET_OPERATORS)} {operand()}"
        return sql, first.outputs

    def shared_cte(self):
        dice = self.dice
        body, outputs = self.inner_query(depth=0)
        name = dice.name("w")
        first = sources.aliased(dice, name, outputs)
        second = sources.aliased(dice, name, outputs)
        if dice.chance(0.6):
            source = sources.join(self.expressions, first, second)
            rest = f"FROM {source.sql}"
        else:
            source = first
            place = dice.randrange(len(outputs))
            greatest = f"(SELECT max({second.qualified[place]}) FROM {second.sql})"
            rest = f"FROM {first.sql} WHERE {first.qualified[place]} {dice.comparison()} {greatest}"
        select = self.named([(str(column), column.kind) for column in source.columns()], rest)
        hint = dice.pick("", "", "MATERIALIZED ", "NOT MATERIALIZED ")
        return f"WITH {name} AS {hint}({body}) {select}", select.outputs

    def order(self, outputs):
        """By every column, so that rows which tie are equal."""
        dice = self.dice
        keys = [f"{output}{dice.direction()}" for output in dice.sample(outputs, len(outputs))]
        limit = dice.pick("", " LIMIT 1", " LIMIT 5", " LIMIT 4 OFFSET 2")
        return f" ORDER BY {', '.join(keys)}{limit}"
