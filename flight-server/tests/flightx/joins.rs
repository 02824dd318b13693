//! Ways in which spreading a join over tasks can change its answer. Each test checks the answer, and
//! that the plan has the shape in which the fault would show.

use crate::cluster::{Cluster, WORKERS};

#[test]
fn a_join_that_emits_build_rows_is_never_broadcast() {
    let cluster = Cluster::over_samples();
    let matched = "SELECT 1 FROM events e WHERE e.g = d.g AND e.x > 990";
    let queries = [
        "SELECT d.g, count(e.id) FROM kinds d LEFT JOIN events e ON d.g = e.g GROUP BY 1".into(),
        "SELECT d.g, e.g, count(*) FROM kinds d FULL JOIN events e ON d.g = e.g GROUP BY 1, 2"
            .into(),
        format!("SELECT g FROM kinds d WHERE EXISTS ({matched})"),
        format!("SELECT g FROM kinds d WHERE NOT EXISTS ({matched})"),
        format!("SELECT g FROM kinds d WHERE g > 40 OR EXISTS ({matched})"),
    ];
    for distribution in ["automatic", "broadcast"] {
        cluster.joins(distribution);
        for sql in &queries {
            let report = cluster.check(sql);
            report.runs("HashJoin", WORKERS);
            report.lacks("HashJoin[LEFT*BROADCAST").lacks("HashJoin[FULL*BROADCAST");
        }
    }
}

#[test]
fn joins_without_keys_broadcast_only_where_the_probe_side_decides() {
    let cluster = Cluster::over_samples();
    let counts = "SELECT count(*), count(d.g), count(t.id) FROM kinds d";
    let near = "typed t ON t.id BETWEEN d.g * 25 AND d.g * 25 + 3";
    let report = cluster.check(&format!("{counts} LEFT JOIN {near}"));
    report.runs("NestedLoopJoin[RIGHT*BROADCAST", WORKERS);
    cluster.check(&format!("{counts} FULL JOIN {near}")).runs("NestedLoopJoin[FULL", 1);
    let report = cluster.check("SELECT sum(e.x * h.g) FROM events e CROSS JOIN holed h");
    report.runs("CrossJoin", WORKERS).sends("BROADCAST");
}

#[test]
fn an_as_of_join_sees_its_whole_right_side() {
    let sql = "SELECT t.id, p.k FROM typed t ASOF JOIN pairs p MATCH_CONDITION (t.id >= p.k)";
    let cluster = Cluster::over_samples();
    cluster.check(sql).runs("AsOfJoin", WORKERS).sends("BROADCAST");
    cluster.tight().check(&format!("{sql} ON t.id % 7 = p.y")).runs("AsOfJoin", WORKERS);
}

/// Unmatched build rows come from whichever driver finishes last, so every driver must run.
#[test]
fn unmatched_build_rows_appear_once_with_any_number_of_drivers() {
    let cluster = Cluster::over_samples();
    let sql = "SELECT d.g, h.g FROM kinds d FULL JOIN holed h ON d.g < h.g * 5";
    for drivers in [1, 2, 7] {
        cluster.set("flightx.drivers", drivers).check(sql).runs("NestedLoopJoin[FULL", 1);
    }
}

#[test]
fn a_join_in_one_task_takes_rows_that_have_lost_their_partitioning_key() {
    let sql = "SELECT count(*), count(n) FROM holed
        FULL JOIN (SELECT count(*) AS n FROM events GROUP BY k) ON n < g";
    Cluster::over_samples().check(sql).runs("NestedLoopJoin[FULL", 1);
}

#[test]
fn not_in_sees_every_null_and_every_row_of_its_subquery() {
    let cluster = Cluster::over_samples();
    for distribution in ["automatic", "partitioned"] {
        cluster.joins(distribution);
        for condition in [
            "g NOT IN (SELECT g FROM holed)",
            "g NOT IN (SELECT g FROM holed WHERE g + 1 < 0)",
            "g NOT IN (SELECT g FROM holed WHERE g < 2)",
            "k NOT IN (SELECT k FROM pairs)",
        ] {
            let report = cluster.check(&format!("SELECT count(*) FROM events WHERE {condition}"));
            report.runs("HashJoin[RIGHT ANTI*null-aware*BROADCAST", WORKERS);
        }
        for sql in [
            "SELECT g FROM kinds WHERE g NOT IN (SELECT g FROM events)",
            "SELECT g FROM kinds WHERE g = 20 OR g NOT IN (SELECT g FROM holed)",
            "SELECT g FROM kinds d WHERE g NOT IN (SELECT g FROM events e WHERE e.k = d.g)",
        ] {
            cluster.check(sql).lacks("HashJoin[*null-aware*PARTITIONED");
        }
    }
}

/// DataFusion's join filter finds a key's table by DataFusion's hash, once a build side has more
/// than 150 keys. A session must not be able to bring it back.
#[test]
fn a_partitioned_join_loses_no_match_to_a_dynamic_filter() {
    let cluster = Cluster::over_samples();
    cluster.joins("partitioned").set("datafusion.execution.parquet.pushdown_filters", true);
    cluster.set("datafusion.optimizer.enable_dynamic_filter_pushdown", true);
    for key in ["k", "s"] {
        let sql = format!("SELECT count(*), sum(x * y) FROM events JOIN pairs USING ({key})");
        cluster.check(&sql).runs("HashJoin[INNER*PARTITIONED", WORKERS);
    }
}

#[test]
fn a_sort_that_datafusion_cannot_plan_in_parallel_still_runs() {
    let joined = "SELECT v, g FROM range(30) AS numbers(v) JOIN holed ON v = g";
    let sql = format!("SELECT g, v FROM ({joined}) ORDER BY g NULLS FIRST, v LIMIT 3");
    let cluster = Cluster::over_samples();
    cluster.joins("broadcast").check_sorted(&sql, 2);
}
