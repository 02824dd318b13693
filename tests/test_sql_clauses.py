"""USING, names, and clauses that other engines have: each gives the right rows, or is refused."""

import pyarrow as pa
import pytest


@pytest.fixture
def shop(lake):
    lake.table("users", name=["ann", "bob"], id=[1, 2])
    lake.table("orders", ID=[2, 3], total=[20, 30])
    lake.table("refunds", id=[3, 4], back=[5, 6])
    return lake


def test_using_makes_one_column_that_comes_first(shop):
    ann, bob, nobody = (1, "ann", None), (2, "bob", 20), (3, None, 30)
    kinds = {"": [bob], "LEFT": [ann, bob], "RIGHT": [bob, nobody], "FULL": [ann, bob, nobody]}
    for kind, rows in kinds.items():
        for tables in [f"users {kind} JOIN orders USING (id)", f"users NATURAL {kind} JOIN orders"]:
            assert shop.run(f"SELECT * FROM {tables}").column_names == ["id", "name", "total"]
            shop.expect(f"SELECT * FROM {tables}", *rows)
            shop.expect(f"SELECT j.* FROM ({tables}) j WHERE j.id > 0", *rows)
            shop.agrees(f"SELECT id, users.id, orders.id FROM {tables} WHERE id < 9 ORDER BY id")
            shop.agrees(f"SELECT id + 1, count(*) FROM {tables} GROUP BY id HAVING id > 1")
    chain = "users FULL JOIN orders USING (id) FULL JOIN (FROM refunds) USING (id)"
    shop.agrees(f"SELECT id, name, total, back FROM {chain}")
    shop.agrees(f"SELECT (SELECT count(*) FROM range(9) r(n) WHERE n < id) FROM {chain}")
    star = f"SELECT * EXCLUDE (name) REPLACE (-id AS id, 0 AS back) FROM range(1) r(n), {chain}"
    shop.expect(f"{star} WHERE id = 3", (0, -3, 30, 0))
    shop.expect("SELECT * FROM users ANTI JOIN orders USING (id)", ("ann", 1))
    assert "ambiguous" in shop.error("SELECT id FROM users JOIN orders USING (id), refunds")
    assert "Did you mean 'id'" in shop.error("SELECT 1 FROM users JOIN orders USING (idd)")


def test_null_safe_and_strict_equalities_keep_their_meanings(lake):
    lake.table("l", id=[1, 2, 3, 4], k=[1, None, 2, None], g=[None, 7, 5, None])
    lake.table("r", k=[1, None, 2, None], g=[None, 7, 5, None])
    safe = "l.k IS NOT DISTINCT FROM r.k"
    for kind in ["", "LEFT", "RIGHT", "FULL"]:
        lake.agrees(f"SELECT id, r.g FROM l {kind} JOIN r ON {safe} AND l.g = r.g")
        lake.agrees(f"SELECT id, r.g FROM l {kind} JOIN r ON {safe} WHERE l.g = r.g")
    lake.agrees(f"SELECT n.id FROM l JOIN r ON {safe} JOIN l n ON n.g = l.g")
    lake.agrees(f"SELECT id FROM l WHERE NOT EXISTS (SELECT 1 FROM r WHERE {safe} AND l.g = r.g)")
    assert "HashJoin" in lake.rows(f"EXPLAIN SELECT id FROM l JOIN r ON {safe}")[0][0]


def test_result_columns_may_share_a_name(shop):
    for sql, names in [
        ("SELECT id, * FROM users", ["id", "name", "id"]),
        ("SELECT *, * FROM users", ["name", "id", "name", "id"]),
        ("SELECT id AS Key, name AS Key FROM users", ["Key", "Key"]),
        ("SELECT max(id), max(id) FROM users", ["max(users.id)"] * 2),
        ("SELECT * FROM (SELECT id, id, name FROM users) WHERE id > 0", ["id", "id", "name"]),
        ("SELECT -id AS id FROM users ORDER BY users.id", ["id"]),
    ]:
        shop.agrees(sql)
        assert shop.run(sql).column_names == names
    shop.agrees("SELECT id, id::DOUBLE FROM users")
    shop.expect("SELECT CAST(id AS TEXT) FROM users ORDER BY id DESC", "2", "1", ordered=True)
    assert "two columns named 'id'" in shop.error("CREATE VIEW v AS SELECT id, id FROM users")


def test_a_name_is_a_column_where_that_has_a_value_and_else_an_alias(lake):
    lake.table("t", Shop=[1, 2, 9], amount=[50, 60, 1], City=["Oslo", "OSLO", "Rome"])
    for alias in ["shop", "Shop"]:
        lake.expect(f"SELECT sum(amount) AS {alias} FROM t GROUP BY shop HAVING shop < 3", 50, 60)
        lake.expect(f"SELECT sum(shop) AS {alias} FROM t GROUP BY city HAVING shop > 1", 2, 9)
    first = "QUALIFY row_number() OVER (PARTITION BY city) = 1"
    lake.expect(f"SELECT lower(city) AS city FROM t {first}", "oslo", "oslo", "rome")
    lake.agrees("SELECT amount + 1 AS a, a * 2 AS b, b - a FROM t WHERE b > 4")
    assert "another value each time" in lake.error("SELECT random() AS r, r + 1 FROM t")


def test_clauses_that_are_honoured(lake):
    lake.table("t", id=[1, 2, 3], g=["a", "a", "b"], v=[5, None, 7], s=["a_b", "axb", "a\\b"])
    for sql in [
        "FROM t",
        "SELECT id FROM t WHERE s LIKE 'a!_b' ESCAPE '!' OR s ILIKE 'A\\B' ESCAPE '!'",
        "SELECT id, lag(v, 1, id) OVER w, lead(v, 1, -id) OVER w FROM t WINDOW w AS (ORDER BY id)",
        "SELECT id, last_value(v IGNORE NULLS) OVER (ORDER BY id) FROM t",
        "SELECT id, last_value(nullif(v, 7) IGNORE NULLS) OVER (ORDER BY id) FROM t",
        "SELECT id, lag(id + -abs(v) IGNORE NULLS) OVER (ORDER BY id) FROM t",
        "SELECT id, last_value(sum(v) IGNORE NULLS) OVER (ORDER BY id) FROM t GROUP BY id",
        "SELECT * FROM (SELECT g, id, v FROM t) PIVOT (sum(v) AS s, count(*) n FOR id IN (1, 3))",
        "SELECT * FROM (SELECT g, id, v FROM t) UNPIVOT (x FOR what IN (id, v))",
        "SELECT * FROM (SELECT g, id, v FROM t) UNPIVOT INCLUDE NULLS (x FOR what IN (id, v))",
    ]:
        lake.agrees(sql)
    lake.agrees("SELECT g, v FROM t ORDER BY ALL DESC", ordered=True)
    lake.agrees("SELECT id FROM t ORDER BY id OFFSET 1 ROW FETCH FIRST ROW ONLY")
    lake.expect("SELECT g, sum(id) FROM t GROUP BY g WITH ROLLUP", ("a", 3), ("b", 3), (None, 6))
    lake.expect("SELECT datediff(day, now(), dateadd(week, id, now())) FROM t", 7, 14, 21)
    lake.expect("SELECT listagg(id::TEXT, '-') WITHIN GROUP (ORDER BY g, id DESC) FROM t", "2-1-3")
    lake.expect("SELECT id FROM t PREWHERE id > 1 WHERE id < 3", 2)
    texts = "SELECT DISTINCT x FROM (VALUES (9007199254740992), (9007199254740993)) v(x)"
    lake.expect(f"SELECT count(*) FROM ({texts} EXCEPT ALL SELECT 9007199254740992::DOUBLE)", 1)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * ILIKE 'v%' FROM range(1)",
        "SELECT 1 FROM range(1) WITH ORDINALITY",
        "SELECT 1 FROM range(1) r TABLESAMPLE BERNOULLI (1) REPEATABLE (7)",
        "SELECT 1 FROM range(1) GROUP BY value WITH TOTALS",
        "SELECT 1 FROM range(1) FETCH FIRST 1 ROW WITH TIES",
        "SELECT 1 FROM range(1) SETTINGS a = 1",
        "SELECT 1 FROM range(1) r START WITH value = 1 CONNECT BY value = 2",
        "SELECT 1 FROM range(1) r(a INT)",
        "SELECT abs(value) FILTER (WHERE false) FROM range(1)",
        "SELECT abs(value) OVER () FROM range(1)",
        "SELECT rank() FILTER (WHERE false) OVER () FROM range(1)",
        "SELECT sum(0.5)(value) FROM range(1)",
        "SELECT s COLLATE nocase FROM (SELECT 'a' AS s)",
        "SELECT 1 FROM range(1) a CROSS APPLY range(1) b",
    ],
)
def test_clauses_that_are_refused_with_their_position(lake, sql):
    assert " is not supported at Line: 1, Column: " in lake.error(sql)


def test_an_unknown_function_gets_a_suggestion(lake):
    assert "Did you mean 'upper'? at Line: 1, Column: 11" in lake.error("SELECT 1, uper('a')")
    assert "needs an OVER" in lake.error("SELECT row_number()")


def test_samples_and_random_orders_are_fair(lake):
    lake.table("t", files=6, id=range(60_000))
    for rows in [
        "t TABLESAMPLE BERNOULLI (10)",
        "t TABLESAMPLE (6000 ROWS)",
        "(FROM t ORDER BY random() LIMIT 6000)",
        "(SELECT * FROM t QUALIFY row_number() OVER (ORDER BY random()) <= 6000)",
    ]:
        # Each of these would be 1000, and 800 is more than six standard deviations away.
        counts = lake.rows(f"SELECT count(*) FROM {rows} GROUP BY id / 10000")
        assert len(counts) == 6 and all(800 < count < 1200 for (count,) in counts), rows


def test_keys_are_enforced_and_a_refused_change_leaves_the_table_as_it_was(lake):
    lake.table("t", n=[1, 2, 2])
    lake.run("CREATE TABLE keyed (id BIGINT PRIMARY KEY, code TEXT UNIQUE)")
    lake.names.append("keyed")
    lake.run("INSERT INTO keyed SELECT DISTINCT n, NULL FROM t")
    for change, cause in [
        ("INSERT INTO keyed SELECT n + 5, NULL FROM t", "PRIMARY KEY (id) would have (7) twice"),
        ("INSERT INTO keyed VALUES (3, 'a'), (1, 'b')", "(1) twice"),
        ("INSERT INTO keyed VALUES (NULL, 'a')", "null"),
        ("UPDATE keyed SET code = 'a'", "UNIQUE (code) would have (a) twice"),
        ("CREATE TABLE other (n BIGINT PRIMARY KEY) AS SELECT n FROM t", "(2) twice"),
    ]:
        assert cause.lower() in lake.error(change).lower()
    lake.run("UPDATE keyed SET id = id + 1")
    lake.expect("SELECT * FROM keyed", (2, None), (3, None))


def test_inserted_rows_can_be_changed_and_overwritten(lake):
    lake.run("CREATE TABLE changed (a INT DEFAULT 4, b INT NOT NULL)")
    lake.names.append("changed")
    lake.run("INSERT INTO changed (b) VALUES (1), (2)")
    lake.run("UPDATE changed SET b = b + 1")
    lake.run("DELETE FROM changed WHERE b = 2")
    assert "'b' is declared as non-nullable" in lake.error("UPDATE changed SET b = NULL")
    lake.expect("SELECT * FROM changed", (4, 3))
    lake.run("INSERT OVERWRITE changed VALUES (1, 2)")
    lake.expect("SELECT * FROM changed", (1, 2))


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT sum(k), sum(k::DOUBLE), max(k + 0), max(k::BIGINT + 0) FROM t",
        "SELECT id, max(k) a, max(k::TEXT) b FROM t GROUP BY id HAVING min(k::TEXT) <> '9'",
        "SELECT max(k) OVER () a, max(k::TEXT) OVER () b FROM t",
        "SELECT id, rank() OVER (ORDER BY k) a, rank() OVER (ORDER BY k::TEXT) b FROM t",
        "SELECT k FROM (SELECT -k AS k, id FROM t ORDER BY t.k LIMIT 2) u WHERE id > 0",
        "WITH u AS (SELECT -k AS k FROM t ORDER BY t.k LIMIT 2) SELECT u.k FROM u",
        "SELECT id, (SELECT t.k FROM t u WHERE u.id < t.id ORDER BY u.k LIMIT 1) FROM t",
        "SELECT id FROM t WHERE id IN (SELECT u.k - 8 FROM t u WHERE u.id = t.id OR u.k > 9)",
        "SELECT id FROM t WHERE id + 8 IN (SELECT u.k FROM t u WHERE u.id = t.id OR u.k > 9)",
        "SELECT k a FROM t UNION ALL SELECT DISTINCT id b FROM t UNION SELECT 1.5 c ORDER BY a",
        "WITH u AS (SELECT k a FROM t UNION ALL SELECT DISTINCT k b FROM t UNION ALL SELECT id c "
        "FROM t) SELECT a FROM u WHERE a < (SELECT max(a) FROM u)",
    ],
)
def test_names_that_datafusion_would_mix_up(lake, sql):
    lake.table("t", id=[1, 2, 3], k=pa.array([9, 10, 100], pa.int32()))
    lake.agrees(sql)
