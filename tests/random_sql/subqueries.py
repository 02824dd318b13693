"""Subqueries inside expressions. Most are correlated, and they nest as deep as the scope allows."""

from .aggregates import aggregate
from .scope import Kind
from .tables import columns_of, pick_table


class Subqueries:
    def __init__(self, expressions):
        self.expressions = expressions
        self.dice = expressions.dice

    def scalar(self, outer, kind):
        """It never has more than one row."""
        dice = self.dice
        table, scope = self.open(outer)
        unique = scope.columns[0]
        shape = dice.pick("aggregate", "aggregate", "lookup", "first")
        if shape == "aggregate":
            call = aggregate(self.expressions, scope, kind)
            having = " HAVING count(*) > 1" if dice.chance(0.1) else ""
            return f"(SELECT {call} FROM {table}{self.where(scope)}{having})"
        value = self.expressions.value(scope, kind)
        if shape == "lookup":
            keys = [column for column in scope.outer if column.kind == Kind.INTEGER]
            return f"(SELECT {value} FROM {table} WHERE {unique} = {dice.choice(keys or [3])})"
        return f"(SELECT {value} FROM {table}{self.where(scope)}{self.first(scope, 1)})"

    def condition(self, outer):
        dice = self.dice
        table, scope = self.open(outer)
        rest = f"FROM {table}{self.where(scope)}"
        negation = dice.pick("", "NOT ")
        shape = dice.pick("EXISTS", "EXISTS", "IN", "IN", "ANY", "ALL")
        if shape == "EXISTS":
            if dice.chance(0.15):
                rest += f" GROUP BY {dice.choice(scope.columns)} HAVING count(*) > 1"
            return f"({negation}EXISTS (SELECT 1 {rest}))"
        kind = dice.kind()
        left = self.expressions.value(outer.without_subqueries(), kind)
        operator = f"{negation}IN" if shape == "IN" else f"{dice.comparison()} {shape}"
        return f"({left} {operator} (SELECT {self.rows(scope, kind, rest)}))"

    def rows(self, scope, kind, rest):
        """One column of any number of rows, from after the word SELECT."""
        dice = self.dice
        if dice.chance(0.15):
            call = aggregate(self.expressions, scope, kind)
            return f"{call} {rest} GROUP BY {dice.choice(scope.columns)}"
        limit = self.first(scope, 3) if dice.chance(0.12) else ""
        return f"{self.expressions.value(scope, kind)} {rest}{limit}"

    def open(self, outer):
        """A table with its alias, and the scope of a subquery that reads it."""
        table = pick_table(self.dice)
        alias = self.dice.name("s")
        scope = outer.inside(columns_of(table, alias))
        return f"{table} {alias}", scope.without_outer() if self.dice.chance(0.2) else scope

    def where(self, scope):
        dice = self.dice
        terms = []
        if scope.outer:
            links = dice.pick(1, 1, 1, 2)
            terms += [self.expressions.link(scope.columns, scope.outer) for _ in range(links)]
        if dice.chance(0.4):
            terms.append(self.expressions.condition(scope, 0))
        return " WHERE " + dice.pick(" AND ", " AND ", " OR ").join(terms) if terms else ""

    def first(self, scope, rows):
        """The unique column ends the order, and makes it total."""
        unique, *others = scope.columns
        return f" ORDER BY {self.dice.choice(others)}{self.dice.direction()}, {unique} LIMIT {rows}"
