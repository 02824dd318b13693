"""The FROM clause: tables, subqueries, and chains of joins between them."""

from dataclasses import dataclass

from .aggregates import aggregate
from .scope import Column, Scope
from .tables import columns_of, pick_table

JOIN_TYPES = ["JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"]


@dataclass(frozen=True)
class Source:
    sql: str
    # Each with its table's alias.
    qualified: list[Column]
    # What `*` stands for, in which the key of USING comes once.
    star: list[Column]
    # Columns that together tell all rows apart, if any are known.
    unique: list[Column] | None = None

    def has_one(self, name):
        return [column.name for column in self.star].count(name) == 1

    def columns(self):
        merged = [c for c in self.star if not c.table and self.has_one(c.name)]
        return self.qualified + merged


def table(dice):
    name = pick_table(dice)
    alias = dice.name("t")
    columns = columns_of(name, alias)
    return Source(f"{name} {alias}", columns, columns, unique=columns[:1])


def aliased(dice, sql, outputs):
    """A subquery in brackets or the name of a CTE, whose columns are `outputs`."""
    alias = dice.name("t")
    columns = [Column(output.name, output.kind, alias) for output in outputs]
    return Source(f"{sql} {alias}", columns, columns)


def join(expressions, left, right):
    dice = expressions.dice
    unique = left.unique and right.unique and left.unique + right.unique
    shared = [column for column in right.star if column.name in {c.name for c in left.star}]
    keys = [column for column in shared if left.has_one(column.name)]
    join_type = dice.choice(JOIN_TYPES)
    merged = []
    if keys and keys == shared and dice.chance(0.12):
        merged = keys
        sql = f"NATURAL {join_type} {right.sql}"
    elif keys and dice.chance(0.3):
        merged = dice.sample(keys, min(len(keys), dice.pick(1, 1, 2)))
        sql = f"{join_type} {right.sql} USING ({', '.join(key.name for key in merged)})"
    elif dice.chance(0.05):
        sql = f"CROSS JOIN {right.sql}"
    else:
        sql = f"{join_type} {right.sql} ON {join_condition(expressions, left, right)}"
    names = {key.name for key in merged}
    star = [Column(key.name, key.kind) for key in merged]
    star += [column for column in left.star + right.star if column.name not in names]
    return Source(f"{left.sql} {sql}", left.qualified + right.qualified, star, unique)


def join_condition(expressions, left, right):
    dice = expressions.dice
    links = dice.pick(1, 1, 2)
    terms = [expressions.link(left.qualified, right.qualified) for _ in range(links)]
    if dice.chance(0.25):
        terms.append(expressions.condition(Scope(left.qualified + right.qualified), 0))
    return dice.pick(" AND ", " AND ", " AND ", " OR ").join(terms)


def lateral(expressions, left):
    """Joins a subquery that is correlated with `left`."""
    dice = expressions.dice
    subqueries = expressions.subqueries
    inner_table, scope = subqueries.open(Scope(left.qualified, nesting=1))
    output = Column(dice.name("c"), dice.kind())
    if dice.chance(0.4):
        value, limit = aggregate(expressions, scope, output.kind), ""
    else:
        value = expressions.value(scope, output.kind)
        limit = subqueries.first(scope, dice.pick(1, 2)) if dice.chance(0.5) else ""
    query = f"(SELECT {value} AS {output} FROM {inner_table}{subqueries.where(scope)}{limit})"
    right = aliased(dice, f"LATERAL {query}", [output])
    sql = dice.pick(f"CROSS JOIN {right.sql}", f"LEFT JOIN {right.sql} ON true")
    return Source(f"{left.sql} {sql}", left.qualified + right.qualified, left.star + right.star)
