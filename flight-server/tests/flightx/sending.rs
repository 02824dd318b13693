//! A plan must mean on a worker what it meant on the coordinator, however odd, deep or large.

use std::sync::Arc;

use crate::cluster::{Cluster, WORKERS};
use crate::lake::{Lake, numbered};

#[test]
fn nothing_is_lost_from_a_plan_on_its_way_to_a_worker() {
    let cluster = Cluster::over_samples();
    for sql in [
        "SELECT g FROM events INTERSECT SELECT g FROM holed",
        "SELECT k FROM events EXCEPT (SELECT k FROM pairs INTERSECT SELECT id FROM events)",
        "SELECT count(*) FROM events WHERE x > 0",
        "SELECT count(*) FROM (SELECT 1 FROM events WHERE x > 0 LIMIT 100000)",
        "SELECT g, count(DISTINCT k), median(x), sum(x) FILTER (WHERE k > 9),
            last_value(k ORDER BY id) IGNORE NULLS FROM events GROUP BY g",
        "SELECT id, unnest(list), record['t'] AS t, TRY_CAST(word AS INT) AS n FROM typed",
        "SELECT id FROM events WHERE s ILIKE 'TOO%1_' AND s SIMILAR TO '%(1|2)' AND s !~ '99'",
    ] {
        cluster.check(sql).runs("TableScan", WORKERS);
    }
}

#[test]
fn deep_and_large_plans_reach_the_workers() {
    let cluster = Cluster::over_samples();
    let joins: String = (1..60).map(|n| format!(" JOIN holed t{n} ON t0.g = t{n}.g")).collect();
    let report = cluster.check(&format!("SELECT t0.g, t59.g AS last FROM holed t0{joins}"));
    assert_eq!(report.runs("HashJoin", WORKERS).find("HashJoin").len(), 59);
    let nested = (0..120).fold("g".to_owned(), |inner, n| format!("{inner} * 1.5 - {n}"));
    cluster.check(&format!("SELECT {nested} AS n FROM kinds")).runs("TableScan", WORKERS);
    // More than the 4 MiB that gRPC takes by default.
    let sql = "SELECT count(*) FROM kinds WHERE strpos(repeat('kind 1', 900000), name) > 0";
    cluster.check(sql).runs("Filter", WORKERS);
}

#[test]
fn rows_larger_than_any_buffer_pass() {
    let lake = Lake::new();
    lake.table("wide", 1, numbered("repeat('x', v % 2 * (5000000 + v)) AS text", 6, 3));
    let cluster = Cluster::over(Arc::new(lake));
    let sql = "SELECT octet_length(text), count(*) FROM wide GROUP BY text";
    cluster.tight().check(sql).runs("Aggregate[FINAL", WORKERS);
}

#[test]
fn window_functions_keep_their_filter_their_direction_and_ignore_nulls() {
    let cluster = Cluster::over_samples();
    let over = |functions: &str| {
        format!(
            "SELECT id, {functions} FROM typed WINDOW up AS (PARTITION BY day ORDER BY id),
                down AS (PARTITION BY day ORDER BY id DESC ROWS BETWEEN 3 PRECEDING AND 1 FOLLOWING)"
        )
    };
    for functions in [
        "lag(f) IGNORE NULLS OVER up, nth_value(b, 2) IGNORE NULLS OVER up, count(DISTINCT d) OVER up",
        "sum(id) FILTER (WHERE b) OVER up, count(*) FILTER (WHERE f > 0) OVER down AS n",
        // One sort serves both windows, if the functions of one are reversed.
        "lag(id) OVER up, lag(id, 2) OVER down, nth_value(id, 2) OVER down, sum(id) OVER down",
        "first_value(f) IGNORE NULLS OVER down, lead(f) IGNORE NULLS OVER up",
    ] {
        cluster.check(&over(functions)).runs("Window", WORKERS);
    }
    // This aggregate keeps NULLs, so its filter cannot be folded into its argument.
    let report = cluster.check(&over("array_agg(f) FILTER (WHERE b) OVER down"));
    report.runs("Window", 1).runs("TableScan", WORKERS);
    assert_eq!(report.0["attempt"], 1);
    cluster.becomes_idle();
}
