//! What runs on several workers, and what EXPLAIN says of it.

use crate::cluster::{Cluster, WORKERS};
use crate::report::number;

/// Requires the answer, and that every task of each such operator's fragment got rows.
#[track_caller]
fn spreads(cluster: &Cluster, pattern: &str, sql: &str) {
    let report = cluster.check(sql);
    for (fragment, _) in report.runs(pattern, WORKERS).find(pattern) {
        let tasks = fragment["stats"]["task_stats"].as_array().unwrap();
        let busy = tasks.iter().filter(|task| number(&task["input_rows"]) > 0);
        assert_eq!(busy.count(), WORKERS, "{report}");
    }
}

#[test]
fn outer_semi_and_anti_joins_run_on_every_worker() {
    let cluster = Cluster::over_samples();
    for kind in ["LEFT", "RIGHT", "FULL"] {
        let sql =
            format!("SELECT count(x), count(y) FROM events e {kind} JOIN pairs p ON e.k = p.k");
        spreads(&cluster, "HashJoin", &sql);
    }
    for (outer, inner) in [("events", "pairs"), ("pairs", "events")] {
        let select = format!("SELECT sum(k) FROM {outer} o WHERE");
        let exists = format!("EXISTS (SELECT 1 FROM {inner} i WHERE i.k = o.k)");
        spreads(&cluster, "HashJoin[*SEMI", &format!("{select} {exists}"));
        spreads(&cluster, "HashJoin[*ANTI", &format!("{select} NOT {exists}"));
        spreads(&cluster, "HashJoin[*MARK", &format!("{select} k < 9 OR {exists}"));
    }
}

#[test]
fn distinct_windows_and_set_operations_run_on_every_worker() {
    let cluster = Cluster::over_samples();
    for (pattern, sql) in [
        ("Aggregate", "SELECT DISTINCT s FROM events"),
        ("Aggregate", "SELECT DISTINCT ON (g) g, id FROM events ORDER BY g, x, id"),
        ("Aggregate[*keys = [k", "SELECT count(DISTINCT k) FROM events"),
        ("Window", "SELECT sum(x) OVER (PARTITION BY k ORDER BY id) FROM events"),
        ("Union", "SELECT k FROM events UNION ALL SELECT k FROM pairs"),
        ("Aggregate", "SELECT k FROM events UNION SELECT k FROM pairs"),
        ("HashJoin", "SELECT k FROM events INTERSECT SELECT k FROM pairs"),
        ("HashJoin", "SELECT k FROM events EXCEPT SELECT k FROM pairs"),
    ] {
        spreads(&cluster, pattern, sql);
    }
}

#[test]
fn sorts_and_scalar_subqueries_run_on_every_worker() {
    let cluster = Cluster::over_samples();
    let report = cluster.check_sorted("SELECT s, id FROM events ORDER BY s DESC, id", 2);
    report.runs("Sort", WORKERS).runs("RemoteMerge", 1);
    let sql = "SELECT sum(x) FROM events WHERE k > (SELECT avg(y) FROM pairs)";
    spreads(&cluster, "Aggregate[PARTIAL", sql);
    assert_eq!(
        cluster.explain(sql).fragments().iter().filter(|f| f["subquery"] == true).count(),
        1
    );
}

#[test]
fn a_small_table_does_not_confine_a_large_one() {
    let cluster = Cluster::over_samples();
    cluster.set("flightx.min_split_size", "16KiB");
    for kind in ["INNER", "LEFT", "RIGHT", "FULL"] {
        let sql =
            format!("SELECT count(x), count(name) FROM kinds d {kind} JOIN events e ON d.g = e.g");
        cluster.check(&sql).runs("TableScan[kinds", 1).runs("HashJoin", WORKERS);
    }
}

#[test]
fn a_join_is_broadcast_or_partitioned_by_size_unless_told() {
    let cluster = Cluster::over_samples();
    let sql = "SELECT name, x FROM events JOIN kinds USING (g)";
    cluster
        .explain(sql)
        .runs("HashJoin[*BROADCAST", WORKERS)
        .stacks("HashJoin", "TableScan[events");
    cluster.joins("partitioned").explain(sql).runs("HashJoin[*PARTITIONED", WORKERS);
    cluster.set("flightx.broadcast_limit", 100);
    cluster.joins("automatic").explain(sql).runs("HashJoin[*PARTITIONED", WORKERS);
    cluster.joins("broadcast").explain(sql).runs("HashJoin[*BROADCAST", WORKERS);
}

#[test]
fn explain_prints_the_plan_that_runs() {
    let cluster = Cluster::over_samples();
    let sql = "SELECT name, sum(y) FROM events JOIN kinds USING (g) JOIN pairs USING (k)
        WHERE x > (SELECT max(g) FROM holed) GROUP BY name ORDER BY name";
    assert_eq!(cluster.explain(sql).outline(), cluster.check_sorted(sql, 1).outline());
}
