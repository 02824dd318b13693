"""The FROM clause: tables, subqueries, and chains of joins between them."""

from dataclasses import dataclass, replace

from .aggregates import aggregate
from .scope import Column, Kind, Scope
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


def key_link(expressions, left, right):
    """Mostly an equality of small integers, so that many tables give a modest number of rows."""
    dice = expressions.dice
    sides = [
        [c for c in source.qualified if c.kind == Kind.INTEGER and c.name != "c_edge"]
        for source in (left, right)
    ]
    if not all(sides) or dice.chance(0.15):
        return expressions.link(left.qualified, right.qualified)
    a, b = map(dice.choice, sides)
    # The last two are true for some rows that an outer join has padded with NULL.
    forms = [f"{a} IS NOT DISTINCT FROM {b}", f"coalesce({a}, 1) = {b}"]
    return f"({dice.pick(*[f'{a} = {b}'] * 8, *forms)})"


def side_by_side(sql, left, right):
    return Source(sql, left.qualified + right.qualified, left.star + right.star)


def join_tree(expressions, relations):
    """Joins of mixed kinds: mostly a chain, but a right side may be a join in brackets."""
    dice = expressions.dice
    if len(relations) == 1:
        return relations[0]
    cut = len(relations) - 1 if dice.chance(0.7) else dice.randrange(1, len(relations))
    left = join_tree(expressions, relations[:cut])
    right = join_tree(expressions, relations[cut:])
    on = key_link(expressions, left, right)
    if dice.chance(0.2):
        on += f" AND {expressions.condition(Scope(left.qualified + right.qualified), 0)}"
    operand = right.sql if cut == len(relations) - 1 else f"({right.sql})"
    join_type = dice.pick("JOIN", "JOIN", *JOIN_TYPES)
    return side_by_side(f"{left.sql} {join_type} {operand} ON {on}", left, right)


def comma_list(expressions, relations):
    """Tables and joins in any order, and the conditions for WHERE that connect them."""
    dice = expressions.dice
    items = []
    while relations:
        size = dice.pick(1, 1, 1, 2)
        items.append(join_tree(expressions, relations[:size]))
        relations = relations[size:]
    source, conditions = items[0], []
    for item in items[1:]:
        # With none, it is a cross product. With two, the tables may form a cycle.
        links = dice.pick(0, *[1] * 12, 2)
        conditions += [key_link(expressions, source, item) for _ in range(links)]
        source = side_by_side("", source, item)
    dice.shuffle(items)
    return replace(source, sql=", ".join(item.sql for item in items)), conditions


def semi_join(expressions, outer):
    """A condition that is planned as a semi or an anti join with one more table."""
    dice = expressions.dice
    inner = table(dice)
    negation = dice.pick("", "NOT ")
    if dice.chance(0.6):
        link = key_link(expressions, outer, inner)
        return f"{negation}EXISTS (SELECT 1 FROM {inner.sql} WHERE {link})"
    kind = Kind.INTEGER
    tested = dice.choice(Scope(outer.qualified).of_kind(kind) or ["1"])
    listed = dice.choice(Scope(inner.qualified).of_kind(kind))
    where = dice.pick("", f" WHERE {listed} < 3")
    return f"{tested} {negation}IN (SELECT {listed} FROM {inner.sql}{where})"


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
