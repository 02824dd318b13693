//! Plans that deadlock a bounded exchange unless the planner and the tasks take care. The buffers
//! are far smaller than the data, and a query that hangs fails at the deadline.

use std::sync::Arc;

use flightx::NodeOptions;

use crate::cluster::{Cluster, WORKERS, eventually, id_of};
use crate::lake::{Lake, numbered, samples};

fn tight() -> Cluster {
    let cluster = Cluster::over_samples();
    // A filter would empty the very exchanges that are meant to fill.
    cluster.tight().set("flightx.runtime_filters", false);
    cluster
}

/// With DataFusion's join filter, the drivers of the lower join would wait for those that the upper
/// join, finding its build side empty, never runs.
#[test]
fn a_broadcast_join_below_a_mostly_empty_partitioned_join() {
    let cluster = tight();
    cluster.set("flightx.broadcast_limit", "1KiB");
    cluster.set("datafusion.optimizer.enable_join_dynamic_filter_pushdown", true);
    let report = cluster.check(
        "SELECT count(*), sum(j.g) FROM (SELECT k % 1 + 7 AS k FROM pairs WHERE k < 2000) a JOIN
            (SELECT f.k, f.g FROM holed h JOIN
                (SELECT e.k, e.g % 5 AS g FROM pairs p RIGHT JOIN events e ON p.k = e.k) f
             ON h.g = f.g) j
         ON a.k = j.k",
    );
    report.runs("HashJoin", WORKERS).stacks("HashJoin[*PARTITIONED", "HashJoin[*BROADCAST");
}

/// Short of memory, this join reads its build side in chunks, and its drivers can wait for each
/// other.
#[test]
fn a_nested_loop_join_that_runs_out_of_memory() {
    let lake = Lake::new();
    lake.table("long", 100, numbered("v AS a, repeat('x', 4000) || v AS text", 3000, 3));
    lake.table("short", 100, numbered("v * 50 AS b", 30, 3));
    let cluster = Cluster::start(Arc::new(lake), 2, NodeOptions::default().memory_limit(8 << 20));
    cluster.buffers(64 << 10, 16 << 10).set("datafusion.execution.batch_size", 64);
    cluster.set("datafusion.optimizer.join_reordering", false);
    let sql = "SELECT count(*), sum(a + b), sum(octet_length(text || b)) FROM long JOIN short ON a < b - 1400";
    cluster.check(sql).runs("NestedLoopJoin", 2);
    cluster.becomes_idle();
}

#[test]
fn a_merge_never_stands_directly_on_an_exchange_that_splits() {
    let cluster = tight();
    cluster.joins("partitioned");
    // The sort key is constant in each branch, so DataFusion plans no sort.
    let sql = "SELECT 1 AS tag, id, y FROM events JOIN pairs USING (k)
        UNION ALL SELECT 2, k, y FROM pairs ORDER BY tag";
    cluster.check_sorted(sql, 1).stacks("Sort", "HashJoin").runs("RemoteMerge", 1);

    // DataFusion would keep the order through the repartition, in which neighbours go one way.
    cluster.set("datafusion.optimizer.prefer_existing_sort", true);
    let sql = "SELECT run, id, sum(x) OVER (PARTITION BY run ORDER BY id)
        FROM (SELECT id / 2000 AS run, id, x FROM events ORDER BY 1, 2 LIMIT 8000) ORDER BY 1, 2";
    cluster.check_sorted(sql, 2).stacks("Sort", "LocalExchange[HASH");
}

#[test]
fn a_sort_merge_join_sorts_after_its_exchanges() {
    let cluster = tight();
    cluster.set("datafusion.optimizer.prefer_hash_join", false).joins("partitioned");
    for kind in ["INNER", "FULL"] {
        let sql = format!(
            "SELECT count(*), sum(x), sum(y) FROM (SELECT * FROM events ORDER BY k, id LIMIT 9000) e
             {kind} JOIN pairs p ON e.k = p.k"
        );
        cluster.check(&sql).runs("SortMergeJoin", WORKERS).stacks("Sort[", "LocalExchange[HASH");
    }
}

/// A join with an empty build side never reads its probe side, whose lane would fill and stop the
/// producers for everyone.
#[test]
fn a_lane_that_nobody_reads_is_closed() {
    let cluster = tight();
    cluster.joins("partitioned");
    for build in ["k + 0 = 4099", "k + y < 0"] {
        let sql = format!("SELECT id FROM pairs p JOIN events e ON p.k = e.k WHERE p.{build}");
        cluster.check(&sql).runs("HashJoin[*PARTITIONED", WORKERS);
    }
    // Here the task lives on, for its other branch and for the merge above.
    let sql = "SELECT p.k, id FROM (SELECT k % 1 + 7 AS k FROM pairs WHERE y = 0) p
        JOIN events e ON e.k = p.k UNION ALL SELECT k, id FROM events ORDER BY 1";
    cluster.check_sorted(sql, 1).stacks("Union", "HashJoin[*PARTITIONED").runs("Union", WORKERS);
    cluster.becomes_idle();
}

#[test]
fn a_broadcast_larger_than_its_buffer_and_a_table_joined_to_itself() {
    let cluster = tight();
    let sql = "SELECT count(*), sum(a.x - b.id) FROM events a JOIN events b ON a.id = b.k";
    cluster.joins("broadcast").check(sql).runs("HashJoin[*BROADCAST", WORKERS);
    // One thread's worth of drivers must still run every stage.
    let alone = Cluster::start(samples(), 1, NodeOptions::default());
    alone.tight().set("flightx.drivers", 1).joins("partitioned").check(sql).runs("HashJoin", 1);
}

/// While the joins build, the probe streams of each lie unread on the connections that also carry
/// the build sides.
#[test]
fn unread_streams_do_not_stall_their_neighbours() {
    let lake = Lake::new();
    lake.table("fat", 100, numbered("v AS k, repeat('x', 20000) || v AS text", 1200, 3));
    let cluster = Cluster::over(Arc::new(lake));
    cluster.buffers(4 << 20, 256 << 10).joins("partitioned").set("flightx.runtime_filters", false);
    cluster.set("datafusion.execution.batch_size", 32).set("flightx.compression", "none");
    let joins: String = (1..4).map(|n| format!(" JOIN fat t{n} ON t0.k = t{n}.k + {n}")).collect();
    let sizes = "octet_length(greatest(t0.text, t1.text, t2.text, t3.text))";
    let report = cluster.check(&format!("SELECT sum({sizes}) FROM fat t0{joins}"));
    report.runs("HashJoin[*PARTITIONED", WORKERS);
    assert!(report.0["network_bytes"].as_u64().unwrap() > 16 << 20, "{report}");
}

#[test]
fn one_hot_key_does_not_hold_up_the_others_for_ever() {
    let cluster = tight();
    let sql = "SELECT hot, count(DISTINCT e.k), sum(y) FROM events e LEFT JOIN pairs p ON hot = p.k GROUP BY hot";
    cluster.joins("partitioned").check(sql).runs("HashJoin[*PARTITIONED", WORKERS);
}

/// More streams on one connection than HTTP/2 peers assume by default, all reset at once.
#[test]
fn hundreds_of_streams_and_a_limit() {
    let cluster = Cluster::start(samples(), 2, NodeOptions::default());
    cluster.tight().set("flightx.drivers", 1);
    let branches: Vec<_> =
        (0..110).map(|n| format!("SELECT DISTINCT g + {n} AS n FROM holed")).collect();
    let all = branches.join(" UNION ALL ");
    let report = cluster.check(&format!("SELECT count(*) FROM ({all} LIMIT 1)"));
    assert!(report.runs("TableScan", 2).fragments().len() > 110);
    cluster.becomes_idle();
    cluster.check("SELECT g, count(*) FROM kinds GROUP BY g");
}

#[test]
fn a_query_that_fills_every_core_can_be_killed() {
    let cluster = Cluster::over_samples();
    let endless = "SELECT sum(a.x * b.x % (c.id + 1)) FROM events a, events b, events c";
    let rows = cluster.open(endless).unwrap();
    let id = id_of(&rows);
    eventually("the joins run", || {
        let report = cluster.report(&id);
        let joins = report.find("CrossJoin");
        (joins.first()?.1["stats"]["rows"].as_u64()? > 0).then_some(())
    });
    cluster.report(&id).runs("CrossJoin", WORKERS);
    cluster.answer(&format!("KILL QUERY '{id}'")).unwrap();
    assert_eq!(cluster.final_report(&id).0["state"], "cancelled");
    cluster.becomes_idle();
    assert_eq!(cluster.statuses().len(), 1 + WORKERS);
}
