//! Filters from joins to scans: they remove rows, and never change an answer.

use crate::cluster::{Cluster, WORKERS};

#[test]
fn a_selective_build_side_keeps_rows_out_of_the_exchanges() {
    let cluster = Cluster::over_samples();
    for (distribution, key) in [("partitioned", "k"), ("partitioned", "s"), ("broadcast", "k")] {
        let sql = format!("SELECT id FROM events JOIN pairs USING ({key}) WHERE y = 3");
        let report = cluster.joins(distribution).set("flightx.runtime_filters", true).check(&sql);
        report.runs("RuntimeFilter", WORKERS).stacks("RuntimeFilter", "TableScan[events");
        assert!(report.rows("RuntimeFilter") < 1200, "{report}");

        let report = cluster.set("flightx.runtime_filters", false).check(&sql);
        assert_eq!(report.lacks("RuntimeFilter").rows("TableScan[events"), 12_000);
    }
}

#[test]
fn a_filter_passes_through_joins_aggregates_and_unions() {
    let cluster = Cluster::over_samples();
    cluster.joins("partitioned");
    for probe in [
        "SELECT k, sum(x) AS v FROM events GROUP BY k",
        "SELECT k, x AS v FROM events UNION ALL SELECT id, x FROM events",
        "SELECT a.k, b.x AS v FROM events a LEFT JOIN events b ON a.k = b.id",
    ] {
        let sql = format!(
            "SELECT k, v FROM (SELECT k FROM pairs WHERE y = 3) b JOIN ({probe}) p USING (k)"
        );
        let report = cluster.check(&sql);
        let filtered = report.runs("RuntimeFilter", WORKERS).find("RuntimeFilter").len();
        assert!(report.rows("RuntimeFilter") < 1200 * filtered, "{report}");
    }
}

#[test]
fn a_filter_stops_where_fewer_rows_would_change_the_others() {
    let cluster = Cluster::over_samples();
    for probe in [
        "SELECT k, x AS v FROM events ORDER BY id LIMIT 6000",
        "SELECT k, row_number() OVER (PARTITION BY g ORDER BY id) AS v FROM events",
        "SELECT max(k) AS k, count(*) AS v FROM events GROUP BY id / 2",
        "SELECT k, count(*) AS v FROM events GROUP BY ROLLUP (k)",
    ] {
        let sql = format!(
            "SELECT k, v FROM (SELECT k FROM pairs WHERE y = 3) b JOIN ({probe}) p USING (k)"
        );
        cluster.check(&sql).lacks("RuntimeFilter");
    }
}

#[test]
fn joins_that_keep_unmatched_or_null_probe_rows_get_no_filter() {
    let cluster = Cluster::over_samples();
    let few = "(SELECT g FROM holed WHERE g IS NULL OR g = 1)";
    for from in [
        format!("events e LEFT JOIN {few} h ON e.g = h.g"),
        format!("events e FULL JOIN {few} h ON e.g = h.g"),
        format!("events e JOIN {few} h ON e.g IS NOT DISTINCT FROM h.g"),
        format!("events e WHERE NOT EXISTS (SELECT 1 FROM {few} h WHERE e.g = h.g)"),
        format!("events e WHERE g NOT IN {few}"),
    ] {
        cluster.check(&format!("SELECT count(*), sum(x) FROM {from}")).lacks("RuntimeFilter");
    }
}

#[test]
fn keys_of_every_type_pass_their_own_filter() {
    let cluster = Cluster::over_samples();
    for key in ["id", "f", "b", "d", "at", "day", "bytes", "word", "list"] {
        let sql = format!(
            "SELECT count(*), sum(a.id) FROM typed a
             JOIN (SELECT {key} FROM typed WHERE id IN (1, 2, 3)) b ON a.{key} = b.{key}"
        );
        cluster.check(&sql).runs("RuntimeFilter", WORKERS);
    }
}

#[test]
fn a_build_side_without_rows_spares_the_scan() {
    let sql = "SELECT count(*) FROM events JOIN pairs USING (k) WHERE y = 3 AND pairs.s = 'none'";
    let report = Cluster::over_samples().joins("partitioned").check(sql);
    assert_eq!(report.runs("RuntimeFilter", WORKERS).rows("RuntimeFilter"), 0);
}
