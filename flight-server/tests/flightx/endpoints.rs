//! The client reads a result that has an endpoint on each worker.

use std::sync::Arc;

use crate::cluster::{Cluster, WORKERS};
use crate::lake::{Lake, numbered};

#[test]
fn the_client_reads_every_endpoint_and_hears_of_a_failure_on_any() {
    let lake = Lake::new();
    lake.table("t", 5000, numbered("v AS id, v % 997 AS k", 100_000, 6));
    let cluster = Cluster::over(Arc::new(lake));
    cluster.buffers(16 << 10, 8 << 10).joins("partitioned");
    cluster.set("flightx.result_endpoints", "workers");

    let join = "SELECT a.id, b.k FROM t a JOIN t b ON a.id = b.id";
    for sql in [join, "SELECT * FROM t", "SELECT k, count(*) FROM t GROUP BY k", "SELECT 1"] {
        cluster.check(sql);
    }
    cluster.check_sorted("SELECT id, k FROM t ORDER BY id DESC", 1);
    let plan = format!("{:?}", cluster.answer(&format!("EXPLAIN {join}")).unwrap());
    assert!(plan.contains(&format!("worker-{WORKERS} = [{}]", WORKERS - 1)), "{plan}");

    let error = cluster.answer("SELECT 1 / (id - 77777) FROM t").unwrap_err();
    assert!(error.to_string().contains("by zero"), "{error}");
    cluster.becomes_idle();
}
