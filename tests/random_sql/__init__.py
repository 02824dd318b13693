"""Random queries whose rows flightx and DuckDB must agree on.

    tables                                   small tables, full of NULLs, ties and edge values
    queries -> sources, aggregates, windows  a query from a seed, clause by clause
            -> expressions, subqueries       its values and conditions, from `scope` and `literals`
    trial -> compare, report                 both engines' answers, and what went wrong

Every query has one right answer. Floats are small multiples of 1/4, so their sums are exact in any
order. A quotient, which each engine rounds in its own way, only ever stands last in the result.
Whatever depends on an order gets a total one.
"""
