"""What the parts of the generator share: kinds of value, the columns in reach, and the dice."""

import itertools
import random
from dataclasses import dataclass, replace
from enum import Enum, auto


class Kind(Enum):
    INTEGER = auto()
    DECIMAL = auto()
    FLOAT = auto()
    TEXT = auto()
    BOOLEAN = auto()
    DATE = auto()
    TIMESTAMP = auto()


NUMBERS = [Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    # None for the merged column of USING or NATURAL.
    table: str | None = None

    def __str__(self):
        return f"{self.table}.{self.name}" if self.table else self.name


@dataclass(frozen=True)
class Scope:
    """What an expression may use."""

    columns: list[Column]
    # Those of the queries around this one.
    outer: tuple[Column, ...] = ()
    # How many levels of subquery may still be opened.
    nesting: int = 0

    def of_kind(self, kind):
        return [column for column in self.columns if column.kind == kind]

    def without_outer(self):
        return replace(self, outer=())

    def without_subqueries(self):
        return replace(self, nesting=0)

    def inside(self, columns):
        """The scope of a subquery over `columns`, which would capture a name without a table."""
        qualified = [column for column in self.columns if column.table]
        return Scope(columns, (*self.outer, *qualified), self.nesting - 1)


class Dice(random.Random):
    """The source of one query's choices, and of its aliases."""

    def __init__(self, seed):
        super().__init__(seed)
        self._numbers = itertools.count(1)

    def chance(self, probability):
        return self.random() < probability

    def pick(self, *options):
        return self.choice(options)

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def kind(self):
        return self.choice([*Kind, Kind.INTEGER, Kind.INTEGER, Kind.INTEGER])

    def direction(self):
        return self.pick("", "", " DESC") + self.pick("", "", "", " NULLS FIRST", " NULLS LAST")

    def comparison(self):
        return self.pick("=", "=", "<>", "<", "<=", ">", ">=")
