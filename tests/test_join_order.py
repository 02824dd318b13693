"""Joins are ordered by cost, whatever order they are written in, with the same answers."""

from contextlib import closing, contextmanager

import pytest
from oracle import Oracle

SALES = 3000


@pytest.fixture(scope="module")
def lake(sql_server, tmp_path_factory):
    """A star around `sales`, with `cities` behind `shops`. Some keys are NULL or match nothing."""
    with closing(Oracle(sql_server, tmp_path_factory.mktemp("star"))) as lake:
        lake.table(
            "sales",
            id=range(SALES),
            item=[n * 7 % 110 if n % 50 else None for n in range(SALES)],
            shop=[n % 23 if n % 70 else None for n in range(SALES)],
            buyer=[n * 11 % 310 for n in range(SALES)],
            amount=[n % 17 for n in range(SALES)],
        )
        lake.table("items", item=range(5, 120), color=[n % 6 for n in range(5, 120)])
        lake.table("shops", shop=range(2, 26), city=[n % 9 or None for n in range(2, 26)])
        lake.table("buyers", buyer=range(300), age=[n % 40 for n in range(300)])
        lake.table("cities", files=1, city=range(3, 11), zone=[n % 3 for n in range(3, 11)])
        lake.table("returns", sale=[n * 13 for n in range(250)], why=[n % 4 for n in range(250)])
        yield lake


@contextmanager
def as_written(lake):
    lake.run("SET datafusion.optimizer.join_reordering = false")
    try:
        yield
    finally:
        lake.run("SET datafusion.optimizer.join_reordering = true")


STAR = "s.item = i.item AND s.shop = h.shop AND s.buyer = b.buyer"
CHAIN = "r.sale = s.id AND s.shop = h.shop AND h.city = c.city"
# In each, no condition connects the first two tables.
WORST_ORDERS = {
    "star": f"""SELECT color, city, sum(amount) AS total FROM items i, shops h, buyers b, sales s
                WHERE {STAR} AND age < 10 GROUP BY color, city""",
    "chain": f"SELECT id, why, zone FROM cities c, returns r, shops h, sales s WHERE {CHAIN}",
    "snowflake": f"""SELECT id, zone FROM cities c, items i, buyers b, returns r, shops h, sales s
                     WHERE {STAR} AND {CHAIN} AND color > 1""",
    "cross join": """SELECT id, color, age FROM items i CROSS JOIN buyers b
                     JOIN sales s ON s.item = i.item AND s.buyer = b.buyer WHERE age = 3""",
    "computed keys": """SELECT id, color, age FROM items i, buyers b, sales s
                        WHERE s.item + 1 = i.item AND s.buyer % 100 = b.buyer AND age = 3""",
    "computed columns": f"""SELECT id, CASE WHEN color > 0 THEN (60 % color) * (1 + age) END AS n
                            FROM items i, shops h, buyers b, sales s WHERE {STAR}""",
    "in a subquery": f"""SELECT why, count(*) AS n FROM returns WHERE sale IN (
                           SELECT id FROM items i, shops h, buyers b, sales s WHERE {STAR}
                         ) GROUP BY why""",
    "below an outer join": f"""SELECT sale, color FROM returns LEFT JOIN (
                                 SELECT id, color FROM items i, shops h, buyers b, sales s
                                 WHERE {STAR}
                               ) known ON sale = id""",
}


@pytest.mark.parametrize("case", WORST_ORDERS)
def test_connected_tables_are_never_crossed(lake, case):
    sql = WORST_ORDERS[case]
    lake.agrees_however_joined(sql)
    assert "CrossJoin" not in lake.explain(sql)


def test_without_reordering_the_written_order_stands(lake):
    sql = """SELECT count(*) AS n FROM sales a JOIN sales b ON a.shop = b.shop
             JOIN returns ON sale = a.id AND why = 0"""

    def most_rows_joined():
        joins = [each for each in lake.analyzed_operators(sql) if each["name"] == "HashJoin"]
        return max(joins, key=lambda join: join["stats"]["rows"])["stats"]["rows"]

    # The few returns come first, so that no join makes all pairs of a shop's sales.
    reordered = most_rows_joined()
    with as_written(lake):
        lake.agrees(sql)
        lake.run("SET flightx.runtime_filters = false")
        assert most_rows_joined() > 10 * reordered
    assert most_rows_joined() == reordered
    lake.run("SET flightx.runtime_filters = true")


def test_keys_that_only_the_written_order_needed_are_not_sent_on(lake):
    sql = f"""SELECT (amount + 1) * (why + zone) AS n
              FROM sales s, returns r, shops h, cities c WHERE {CHAIN} AND zone = 1"""
    lake.agrees_however_joined(sql)
    layouts = [line for line in lake.explain(sql).splitlines() if "Output layout" in line]
    [shops_of_the_zone] = [line for line in layouts if "zone" in line and "shop" in line]
    assert "city" not in shops_of_the_zone


def test_tables_that_nothing_connects_are_crossed_once(lake):
    sql = "SELECT zone, sum(amount) AS total FROM items i, cities c, sales s WHERE s.item = i.item"
    lake.agrees(f"{sql} GROUP BY zone")
    assert lake.explain(f"{sql} GROUP BY zone").count("CrossJoin") == 1


# Each would have other rows if its joins were moved as inner joins may be.
MIXES = {
    "left, then inner": """SELECT id, color, zone FROM sales s LEFT JOIN items i ON s.item = i.item
        JOIN shops h ON s.shop = h.shop JOIN cities c ON h.city = c.city WHERE zone = 1""",
    "inner on a padded column": """SELECT id, zone FROM sales s LEFT JOIN shops h ON s.shop = h.shop
        JOIN cities c ON coalesce(h.city, 3) = c.city JOIN returns ON sale = id""",
    "inner inside left": """SELECT id, zone FROM returns JOIN sales s ON sale = id
        LEFT JOIN (shops h JOIN cities c ON h.city = c.city) ON s.shop = h.shop""",
    "left on a padded column": """SELECT id, zone FROM sales s LEFT JOIN shops h ON s.shop = h.shop
        LEFT JOIN cities c ON c.city = h.city OR h.shop IS NULL JOIN returns ON sale = id""",
    "left on two tables": """SELECT id, zone FROM sales s JOIN items i ON s.item = i.item
        JOIN buyers b ON s.buyer = b.buyer LEFT JOIN cities c ON c.city = color AND age > 20""",
    "left with a condition on the kept side": """SELECT id, why FROM sales s
        LEFT JOIN returns ON sale = id AND amount > 8
        JOIN buyers b ON s.buyer = b.buyer AND age = 1""",
    "only the padded rows": """SELECT id, age FROM sales s LEFT JOIN items i ON s.item = i.item
        JOIN buyers b ON s.buyer = b.buyer WHERE color IS NULL""",
    "inner, then right": """SELECT id, i.item, why FROM sales s
        JOIN returns ON sale = id AND why = 0
        RIGHT JOIN items i ON s.item = i.item JOIN cities c ON c.city = color""",
    "full between inner joins": """SELECT id, h.shop, zone FROM returns JOIN sales s ON sale = id
        FULL JOIN shops h ON s.shop = h.shop JOIN cities c ON c.city = coalesce(h.city, 4)""",
    "two full joins": """SELECT id, h.shop, c.city FROM sales s FULL JOIN shops h ON s.shop = h.shop
        FULL JOIN cities c ON h.city = c.city LEFT JOIN returns ON sale = id WHERE why IS NULL""",
    "semi": f"""SELECT id FROM items i, shops h, buyers b, sales s
        WHERE {STAR} AND EXISTS (SELECT 1 FROM sales o WHERE o.item = i.item AND o.id < 40)""",
    "semi on two tables": f"""SELECT id FROM items i, shops h, buyers b, sales s
        WHERE {STAR} AND EXISTS (SELECT 1 FROM cities c WHERE c.city = h.city AND zone = color)""",
    "anti on a padded column": """SELECT id FROM sales s LEFT JOIN shops h ON s.shop = h.shop
        JOIN returns ON sale = id
        WHERE NOT EXISTS (SELECT 1 FROM cities c WHERE c.city = h.city)""",
    "semi and anti": """SELECT id FROM items i, buyers b, sales s
        WHERE s.item = i.item AND s.buyer = b.buyer AND id IN (SELECT sale FROM returns)
        AND NOT EXISTS (SELECT 1 FROM cities WHERE city = age)""",
    "not in, of a padded column": """SELECT id FROM sales s LEFT JOIN shops h ON s.shop = h.shop
        JOIN returns ON sale = id WHERE h.city NOT IN (SELECT city FROM cities)""",
    "not in a list with NULL": f"""SELECT id FROM items i, shops h, buyers b, sales s
        WHERE {STAR} AND age NOT IN (SELECT city FROM shops)""",
    "not in an empty list": """SELECT id FROM sales s LEFT JOIN shops h ON s.shop = h.shop
        JOIN returns ON sale = id
        WHERE h.city NOT IN (SELECT city FROM cities WHERE zone % 5 = 4)""",
    "exists or": """SELECT id FROM items i, returns, sales s WHERE s.item = i.item AND sale = id
        AND (why = 1 OR EXISTS (SELECT 1 FROM cities WHERE city = color))""",
    "NULL keys that meet": """SELECT id, other.shop FROM shops other, returns, sales s, shops h
        WHERE sale = id AND s.shop = h.shop AND h.city IS NOT DISTINCT FROM other.city""",
}


@pytest.mark.parametrize("case", MIXES)
def test_joins_of_mixed_kinds_keep_their_answer(lake, case):
    lake.agrees_however_joined(MIXES[case])


def test_a_star_keeps_the_written_order_of_its_columns(lake):
    lake.agrees(f"SELECT * FROM cities c, returns r, shops h, sales s WHERE {CHAIN}")


@pytest.mark.parametrize("shape", ["chain", "star"])
def test_a_join_of_sixty_tables_answers(lake, shape):
    tables = ", ".join(f"cities t{n * 7 % 60}" for n in range(60))
    links = " AND ".join(
        f"t{n}.city = t{n - 1 if shape == 'chain' else 0}.city" for n in range(1, 60)
    )
    sql = f"SELECT t0.city, t59.zone FROM {tables} WHERE {links}"
    # A cross product of so many tables would never end.
    assert "CrossJoin" not in lake.explain(sql)
    lake.agrees(sql)


def test_explain_analyze_has_an_estimate_beside_each_count(lake):
    operators = lake.analyzed_operators(WORST_ORDERS["star"])
    counted = [each for each in operators if "rows" in each.get("stats", {})]
    assert {"TableScan", "HashJoin", "Aggregate"} <= {each["name"] for each in counted}
    assert [each["name"] for each in counted if "estimated_rows" not in each] == []


def test_the_estimate_of_a_whole_table_is_exact(lake):
    operators = lake.analyzed_operators("SELECT sum(amount % 5) FROM sales")
    [scan] = [each for each in operators if each["name"] == "TableScan"]
    assert scan["estimated_rows"] == scan["stats"]["rows"] == SALES


@pytest.fixture(scope="module")
def chain(lake):
    """The join of `left_part` with the small `third_part` is the one to do first."""
    ids = range(2000)
    lake.table("left_part", id=ids, k=[n % 50 for n in ids], x=[n % 7 for n in ids])
    lake.table("right_part", k=[n % 50 for n in range(500)], y=[n % 5 for n in range(500)])
    lake.table("third_part", files=1, id=range(40), z=[n % 9 for n in range(40)])
    return """FROM left_part a JOIN right_part b ON a.k = b.k AND a.x <> b.y
              JOIN third_part c ON c.id = a.id"""


def test_a_condition_still_guards_one_that_was_written_after_it(lake, chain):
    lake.agrees_however_joined(f"SELECT count(*) {chain} AND c.z > 60 % (a.x - b.y)")


def test_projections_that_double_an_expression_are_planned_at_once(lake, chain):
    sql = f"SELECT a.x::DOUBLE AS v, b.y::DOUBLE AS u {chain}"
    [(v, u)] = lake.duckdb.sql(f"SELECT sum(v), sum(u) FROM ({sql})").fetchall()
    for _ in range(26):
        sql = f"SELECT v + u AS v, v - u AS u FROM ({sql}) t"
    lake.expect(f"SELECT sum(v), sum(u) FROM ({sql}) t", (v * 2**13, u * 2**13))


def test_a_lambda_keeps_its_columns(lake, chain):
    wanted = lake.duckdb.sql(f"SELECT count(*) {chain} AND greatest(a.x, 2) > b.y + c.z").fetchall()
    lake.run("SET datafusion.sql_parser.dialect = 'duckdb'")
    try:
        found = lake.run(
            f"SELECT count(*) {chain} AND array_any_match([a.x, 2], v -> v > b.y + c.z)"
        )
    finally:
        lake.run("SET datafusion.sql_parser.dialect = 'generic'")
    assert [(found[0][0].as_py(),)] == wanted


def test_an_aggregation_is_not_shared_if_only_its_filters_keep_it_from_failing(lake):
    lake.table(
        "texts", x=[n % 3 for n in range(30)], s=[str(n) if n % 3 else "?" for n in range(30)]
    )
    sums = "WITH t AS (SELECT x, sum(s::INT) AS v FROM texts GROUP BY x)"
    found = lake.run(
        f"{sums} SELECT a.v AS one, b.v AS two FROM t a, t b WHERE a.x = 1 AND b.x = 2"
    )
    assert found.to_pylist() == [{"one": 145, "two": 155}]
