//! Other ways in which cutting a plan into tasks can change its answer. Each test checks the answer,
//! and that the plan has the shape in which the fault would show.

use crate::cluster::{Cluster, WORKERS};

#[test]
fn a_top_n_prunes_its_own_scan_and_starts_afresh_each_time() {
    let cluster = Cluster::over_samples();
    cluster.set("flightx.drivers", 1).set("datafusion.execution.parquet.pushdown_filters", true);
    for _ in 0..2 {
        let report = cluster.check_sorted("SELECT id, x FROM events ORDER BY id LIMIT 5", 1);
        report.runs("TopN", WORKERS).stacks("TopN", "TableScan");
        assert!(report.rows("TableScan") < 12_000, "{report}");
        cluster.check("SELECT min(x), max(k) FROM events WHERE g > 3").runs("TableScan", WORKERS);
    }
}

#[test]
fn every_row_group_is_scanned_once() {
    let cluster = Cluster::over_samples();
    for drivers in [1, 3, 8] {
        let report =
            cluster.set("flightx.drivers", drivers).check("SELECT sum(x + id) FROM events");
        assert_eq!(report.runs("TableScan", WORKERS).rows("TableScan"), 12_000);
    }
}

#[test]
fn a_scalar_subquery_runs_once_over_all_of_its_rows() {
    let cluster = Cluster::over_samples();
    let report = cluster.check("SELECT count(*) FROM events WHERE x > (SELECT avg(y) FROM pairs)");
    assert_eq!(report.runs("TableScan", WORKERS).rows("TableScan[pairs"), 8000);
    for sql in [
        "SELECT g, (SELECT max(y) FROM pairs WHERE k < (SELECT min(g) FROM kinds)) FROM holed",
        "SELECT g, (SELECT k FROM pairs WHERE k + y < 0) FROM holed",
        "SELECT g, (SELECT record FROM typed WHERE id = 7), (SELECT word FROM typed WHERE id = 8)
         FROM holed",
        "SELECT sum(x * (SELECT max(g) FROM holed)) FROM events GROUP BY g",
        "SELECT count(*) FROM events a WHERE x = (SELECT max(x) FROM events b WHERE b.k = a.k)",
    ] {
        cluster.check(sql).runs("TableScan", WORKERS);
    }
    // One row in each of two tasks.
    let two = "SELECT id FROM events WHERE g = (SELECT g FROM kinds WHERE g IN (15, 44))";
    let error = cluster.answer(two).unwrap_err();
    assert!(error.contains("more than one row"), "{error}");
}

#[test]
fn a_recursive_cte_stays_whole_and_a_materialised_one_is_computed_once() {
    let cluster = Cluster::over_samples();
    let steps = "WITH RECURSIVE r(n) AS
        (SELECT 15 UNION ALL SELECT n + 1 FROM r JOIN kinds ON g = n WHERE n < 25)";
    let report =
        cluster.check(&format!("{steps} SELECT n, sum(x) FROM r JOIN events ON n = g GROUP BY n"));
    report.runs("RecursiveQuery", 1).runs("TableScan[events", WORKERS);
    let totals = "(SELECT k, sum(x) AS t FROM events GROUP BY k)";
    let twice = "SELECT count(*) FROM c a JOIN c b ON a.k = b.t";
    cluster.check(&format!("WITH c AS {totals} {twice}")).runs("HashJoin", WORKERS);
    cluster.set("datafusion.sql_parser.dialect", "postgresql");
    for query in [twice, "SELECT k FROM c WHERE t = (SELECT max(t) FROM c)"] {
        let expected = cluster.lake.answer(&format!("WITH c AS {totals} {query}")).unwrap();
        let report =
            cluster.expect(&format!("WITH c AS MATERIALIZED {totals} {query}"), &expected, 0);
        report.runs("KeepRows[", WORKERS).runs("TableScan[events", WORKERS);
        assert_eq!(report.find("TableScan[events").len(), 1, "{report}");
    }
}

#[test]
fn a_union_branch_that_cannot_be_split_appears_once() {
    let cluster = Cluster::over_samples();
    for drivers in [1, 2] {
        cluster.set("flightx.drivers", drivers);
        for branch in [
            "SELECT 1",
            "VALUES (1), (2)",
            "SELECT * FROM range(100)",
            "SELECT max(y) FROM pairs",
            "(SELECT k FROM pairs ORDER BY k LIMIT 9)",
        ] {
            let sql =
                format!("SELECT count(*), sum(x) FROM (SELECT x FROM events UNION ALL {branch})");
            cluster.check(&sql).runs("Union", WORKERS).sends("ROUND_ROBIN");
        }
    }
    let sql = "SELECT n, count(*) FROM events JOIN (VALUES (1, 'a'), (2, 'b')) v(g, n) USING (g) GROUP BY n";
    cluster.check(sql).runs("HashJoin", WORKERS).runs("Values", 1);
}

#[test]
fn limits_are_kept_and_apply_to_all_tasks_together() {
    let cluster = Cluster::over_samples();
    for sql in [
        "SELECT count(*) FROM (SELECT id FROM events LIMIT 50) l JOIN events USING (id)",
        "SELECT count(*) FROM (SELECT id FROM events WHERE x > 0 LIMIT 3000 OFFSET 7)",
        "SELECT count(*) FROM (SELECT id FROM events WHERE x > 0 OFFSET 5000)",
        "SELECT count(x) FROM (SELECT x FROM events JOIN pairs USING (k) LIMIT 70)",
        "SELECT count(*) FROM (SELECT DISTINCT k FROM events LIMIT 40)",
        "SELECT sum(x * 0 + 1) FROM (SELECT x FROM events LIMIT 10 OFFSET 5)",
    ] {
        cluster.check(sql).runs("TableScan", WORKERS).runs("Limit[", 1);
    }
    let top = "SELECT x, id FROM events ORDER BY x DESC, id LIMIT 25 OFFSET 10";
    cluster.check_sorted(top, 2).runs("TopN[*limit = 35", WORKERS).runs("Limit[offset = 10", 1);
}

#[test]
fn an_order_from_below_an_exchange_is_restored_above_it() {
    let cluster = Cluster::over_samples();
    let numbered = "(SELECT id, g, row_number() OVER (ORDER BY id) AS n FROM events WHERE x > 500)";
    let sql =
        format!("SELECT id, lag(n) OVER (PARTITION BY g ORDER BY id) FROM {numbered} ORDER BY id");
    cluster.tight().check_sorted(&sql, 1).stacks("Sort", "LocalExchange[HASH");
    let sql = "SELECT g, array_agg(id ORDER BY id DESC), first_value(x ORDER BY id)
        FROM (SELECT * FROM events ORDER BY g, id LIMIT 900) GROUP BY g ORDER BY g";
    cluster.check_sorted(sql, 1).sends("HASH");
    // Each branch's tag is constant in each of its drivers, but not after an exchange.
    let sql = "SELECT tag, count(*), sum(v) FROM
        (SELECT 1 AS tag, x AS v FROM events UNION ALL SELECT 2, y FROM pairs) GROUP BY tag ORDER BY tag";
    cluster.check_sorted(sql, 1).runs("Union", WORKERS);
}

#[test]
fn a_window_sees_its_whole_partition() {
    let cluster = Cluster::over_samples();
    let sql =
        "SELECT id, row_number() OVER (ORDER BY x, id), count(*) OVER () FROM events WHERE g = 3";
    cluster.check(sql).runs("Window", 1).runs("TableScan", WORKERS);
    let sql = "SELECT id, rank() OVER (PARTITION BY g ORDER BY x) FROM events WHERE k < 500";
    cluster.check(sql).runs("Window[partitionBy = [g]", WORKERS);
    // This window can use the aggregate's exchange.
    let sql = "SELECT g, sum(sum(x)) OVER (PARTITION BY g, g % 2) FROM events GROUP BY g";
    cluster.set("flightx.drivers", 4).check(sql).runs("Window", WORKERS);
}

#[test]
fn totals_appear_once_even_over_no_rows() {
    let cluster = Cluster::over_samples();
    for filter in ["x > 0", "x + id < -5000"] {
        for groups in ["ROLLUP (g, hot % 2)", "CUBE (g)", "GROUPING SETS ((g), (), (k % 3))"] {
            let sql = format!(
                "SELECT g, grouping(g), count(*) FROM events WHERE {filter} GROUP BY {groups}"
            );
            cluster.check(&sql).runs("Aggregate", WORKERS);
        }
        let report = cluster.check(&format!("SELECT count(*), sum(x) FROM events WHERE {filter}"));
        report.runs("Aggregate[PARTIAL", WORKERS).runs("Aggregate[FINAL", 1);
    }
}

#[test]
fn volatile_values_are_drawn_once_and_settings_reach_the_workers() {
    let cluster = Cluster::over_samples();
    let sql = "SELECT max(n) FROM (SELECT count(DISTINCT r) AS n
        FROM (SELECT g, random() AS r FROM kinds) JOIN events USING (g) GROUP BY g)";
    cluster.joins("broadcast").check(sql).runs("HashJoin[*BROADCAST", WORKERS);
    let sql = "SELECT count(DISTINCT now() + CAST(x * 0 || ' days' AS INTERVAL)) FROM events";
    cluster.check(sql).runs("TableScan", WORKERS);

    cluster.set("datafusion.execution.time_zone", "+05:00");
    let sql =
        "SELECT DISTINCT to_unixtime(to_timestamp('1970-01-02T00:00:0' || (g * 0))) FROM kinds";
    let (answer, report) = cluster.run(sql);
    assert_eq!(answer.rows, [[(19 * 3600).to_string()]]);
    report.runs("TableScan", WORKERS);
}

#[test]
fn inputs_that_meet_are_routed_alike() {
    let cluster = Cluster::over_samples();
    let counts = |table| format!("SELECT k, count(*) AS c FROM {table} GROUP BY k");
    // Three drivers in three tasks: a hash that is used twice would leave drivers without rows.
    cluster.set("flightx.drivers", 3).joins("partitioned");
    for other in
        ["(SELECT k FROM events WHERE x > 0)", "(SELECT nullif(v, 9) AS k FROM range(3000) r(v))"]
    {
        let (events, other) = (counts("events"), counts(other));
        let sql = format!("SELECT k, sum(c) FROM ({events} UNION ALL {other}) GROUP BY k");
        cluster.check(&sql).runs("Interleave", WORKERS);
        let sql =
            format!("SELECT count(*), sum(a.c * b.c) FROM ({events}) a JOIN ({other}) b USING (k)");
        cluster.check(&sql).runs("HashJoin[*PARTITIONED", WORKERS);
    }
}

#[test]
fn equal_keys_of_every_type_meet() {
    let cluster = Cluster::over_samples();
    cluster.joins("partitioned");
    for keys in ["f", "b, d", "at, day, bytes", "b, word", "list", "record"] {
        let sql = format!("SELECT count(*), min(id) FROM typed GROUP BY {keys}");
        cluster.check(&sql).runs("Aggregate[FINAL", WORKERS);
    }
    for sql in [
        "SELECT count(*) FROM typed a JOIN (SELECT DISTINCT concat(word, '') AS w FROM typed) ON word = w",
        "SELECT count(*) FROM typed a JOIN (SELECT -f AS f FROM typed WHERE id < 2) b ON a.f = b.f",
        "SELECT count(*) FROM events e JOIN holed h ON e.g IS NOT DISTINCT FROM h.g",
        "SELECT a.*, b.record FROM typed a JOIN typed b ON a.id = b.id + 1",
    ] {
        cluster.check(sql).runs("HashJoin[*PARTITIONED", WORKERS);
    }
}

/// DataFusion alone overlooks the copies, so these are compared with a count of them.
#[test]
fn except_all_and_intersect_all_count_equal_rows() {
    let cluster = Cluster::over_samples();
    let (left, right) = ("SELECT g, k % 3 AS k FROM events", "SELECT y % 9, k % 3 FROM pairs");
    for (operator, copies) in [("EXCEPT ALL", "a - b"), ("INTERSECT ALL", "least(a, b)")] {
        let counted = format!(
            "SELECT g, k FROM (SELECT g, k, unnest(range({copies})) FROM (
                SELECT g, k, sum(side) AS a, sum(1 - side) AS b
                FROM (SELECT *, 1 AS side FROM ({left}) UNION ALL SELECT *, 0 FROM ({right}))
                GROUP BY g, k))"
        );
        let expected = cluster.lake.answer(&counted).unwrap();
        assert!((100..12_000).contains(&expected.rows.len()));
        let sql = format!("{left} {operator} {right}");
        cluster.expect(&sql, &expected, 0).runs("HashJoin", WORKERS);
        cluster.answer(&format!("CREATE OR REPLACE VIEW both_sides AS {sql}")).unwrap();
        cluster.expect("SELECT * FROM both_sides", &expected, 0);
    }
    let (three, two) = ("VALUES (1), (1), (1), (NULL), (NULL)", "VALUES (1.0), (1.0), (NULL)");
    for (sql, rows) in [
        (format!("({three}) EXCEPT ALL ({two})"), "2"),
        (format!("({three}) INTERSECT ALL ({two})"), "3"),
        (format!("({three}) EXCEPT ALL (VALUES (1)) EXCEPT ALL (VALUES (1))"), "3"),
        (format!("({three}) EXCEPT ALL (({three}) INTERSECT ALL ({two}))"), "2"),
        (format!("({three}) EXCEPT ({two})"), "0"),
        (format!("({three}) INTERSECT ({two})"), "2"),
        ("(VALUES (0e0), (-0e0)) EXCEPT ALL (VALUES (0e0))".to_owned(), "1"),
    ] {
        let inside = cluster.answer(&format!("SELECT (SELECT count(*) FROM ({sql}))")).unwrap();
        assert_eq!(inside.rows, [[rows]], "{sql}");
    }
    let taken = cluster.answer(r#"SELECT 1 AS "$left_copy" FROM range(3) EXCEPT ALL SELECT 1"#);
    assert!(taken.is_err_and(|error| error.contains("$left_copy")));
}

#[test]
fn both_zeros_are_one_partition_of_a_window_as_they_are_one_group() {
    let cluster = Cluster::over_samples();
    let groups = cluster.lake.answer("SELECT count(*) AS n FROM typed GROUP BY f").unwrap();
    assert_eq!(groups.rows.len(), 5);
    for key in ["f", "CAST(f AS REAL)", "id % 1, f"] {
        let sql = format!(
            "SELECT n FROM (SELECT count(*) OVER (PARTITION BY {key}) AS n,
                row_number() OVER (PARTITION BY {key} ORDER BY id) AS place FROM typed) WHERE place = 1"
        );
        cluster.expect(&sql, &groups, 0).runs("Window", WORKERS);
    }
}

#[test]
fn a_like_of_several_pieces_keeps_the_same_rows_wherever_it_stands() {
    let cluster = Cluster::over_samples();
    let text = "CAST(id AS VARCHAR)";
    for condition in [
        format!("{text} LIKE '%1%2%'"),
        format!("nullif({text}, '7') NOT LIKE '1%1'"),
        format!("CASE WHEN g > 9 THEN {text} LIKE '%12%2' ELSE CAST(x AS VARCHAR) LIKE '1%0%' END"),
    ] {
        let sql = format!("SELECT x, id FROM events WHERE {condition}");
        let (expected, report) = (cluster.lake.answer(&sql).unwrap(), cluster.check(&sql));
        assert!((1..12_000).contains(&expected.rows.len()), "{sql}");
        assert_eq!(report.runs("Filter", WORKERS).rows("Filter"), expected.rows.len());
    }
}
