//! A reader that stops suspends every stage down to the scan, and nothing outlives its query.

use std::sync::{Arc, Weak};

use flightx::Rows;
use futures::TryStreamExt;
use parking_lot::Mutex;
use serde_json::Value;

use crate::cluster::{Cluster, WORKERS, eventually, id_of};
use crate::lake::{Lake, RUNTIME, numbered, text, within_deadline};
use crate::report::{Report, number};

const ROWS: usize = 150_000;
const LIMIT_BYTES: usize = 16 << 10;
const PAGE_BYTES: usize = 8 << 10;
const WIDE_BYTES: usize = 100_000;
const DRIVERS: usize = 2;

/// The rows of `long` stream through a scan and two partitioned joins.
const JOINS: &str = "FROM long JOIN short p ON a = p.n JOIN short q ON b = q.n";

fn cluster() -> Cluster {
    static TABLES: Mutex<Weak<Lake>> = Mutex::new(Weak::new());
    let lake: Arc<Lake> = Lake::shared(&TABLES, |lake| {
        lake.table("long", 5000, numbered("v AS id, v % 997 AS a, v % 991 AS b", ROWS, 3));
        lake.table("short", 500, numbered("v AS n", 1000, 3));
    });
    let cluster = Cluster::over(lake);
    cluster.buffers(LIMIT_BYTES, PAGE_BYTES).joins("partitioned").set("flightx.drivers", DRIVERS);
    cluster.set("datafusion.execution.batch_size", 256);
    cluster
}

/// Some rows grow wide at the top, so that the client's HTTP/2 window holds few of them.
fn wide_query() -> String {
    format!(
        "SELECT id, repeat('x', CASE WHEN id % 400 = 0 THEN {WIDE_BYTES} + p.n * q.n * 0 END) {JOINS}"
    )
}

fn next_rows(rows: &mut Rows) -> Option<usize> {
    let batch = within_deadline(async { rows.try_next().await.map_err(text) });
    batch.unwrap().map(|batch| batch.num_rows())
}

/// Waits until the root and the scan are blocked on their output, and no row has been scanned for a
/// while, and returns the rows scanned by then.
fn scanned_when_suspended(cluster: &Cluster, id: &str) -> usize {
    let mut since = None;
    eventually("the query stands still", || {
        let report = cluster.report(id);
        assert!(!report.has_ended(), "{report}");
        let (fragment, scan) = *report.find("TableScan[long").first()?;
        let scanned = scan["stats"]["rows"].as_u64()? as usize;
        assert!(scanned < ROWS, "nothing stopped the scan\n{report}");
        let blocked_ms = fragment["stats"]["blocked_on_output_ms"].as_f64()?;
        let waits = |fragment: &Value| fragment["stats"]["state"] == "backpressured";
        since.take_if(|(before, _)| *before != scanned);
        let (_, first_ms) = *since.get_or_insert((scanned, blocked_ms));
        (waits(&report.fragments()[0]) && waits(fragment) && blocked_ms > first_ms + 1000.0)
            .then_some(scanned)
    })
}

fn assert_within_bounds(report: &Report) {
    let fragments = report.fragments().iter().map(|fragment| &fragment["stats"]);
    let local = report.find("LocalExchange").into_iter().map(|(_, op)| &op["stats"]["exchange"]);
    for (index, buffer) in fragments.chain(local).enumerate() {
        // In the first two fragments, a wide row makes a page of its own size.
        let page_bytes = PAGE_BYTES + if index < 2 { WIDE_BYTES } else { 0 };
        assert_eq!(buffer["buffer_limit_bytes"], LIMIT_BYTES);
        assert!(
            number(&buffer["buffer_peak_bytes"]) <= LIMIT_BYTES + DRIVERS * page_bytes,
            "{buffer}"
        );
    }
}

#[test]
fn a_reader_that_stops_suspends_the_scan_and_then_gets_every_row() {
    let cluster = cluster();
    let mut rows = cluster.open(&wide_query()).unwrap();
    let (id, mut read) = (id_of(&rows), next_rows(&mut rows).unwrap());
    let first = scanned_when_suspended(&cluster, &id);
    assert!(first < ROWS / 2, "{first} rows were scanned");
    let report = cluster.report(&id);
    let stages = report.runs("HashJoin[*PARTITIONED", WORKERS).find("HashJoin");
    assert_ne!(stages[0].0["id"], stages[1].0["id"], "{report}");
    for status in cluster.statuses() {
        assert!(number(&status["tasks"]) > 0 && number(&status["buffered_bytes"]) > 0, "{status}");
    }

    while read <= first {
        read += next_rows(&mut rows).unwrap();
    }
    assert!(scanned_when_suspended(&cluster, &id) > first);

    read += std::iter::from_fn(|| next_rows(&mut rows)).sum::<usize>();
    assert_eq!(read, ROWS);
    let report = cluster.final_report(&id);
    assert_eq!(report.0["state"], "finished");
    assert_within_bounds(&report);
    cluster.becomes_idle();
}

#[test]
fn an_error_on_one_worker_reaches_the_client_and_frees_everything() {
    let cluster = cluster();
    let failing = "CAST(CASE WHEN id = 20000 THEN 'no number' ELSE '1' END AS INT)";
    let error =
        cluster.answer(&format!("SELECT b, sum({failing}) {JOINS} GROUP BY b")).unwrap_err();
    assert!(error.contains("no number"), "{error}");
    cluster.becomes_idle();
}

#[test]
fn a_limit_stops_the_scan_and_frees_everything() {
    let cluster = cluster();
    let (answer, report) = cluster.run(&format!("SELECT id {JOINS} LIMIT 10"));
    assert_eq!(answer.rows.len(), 10);
    assert!(report.rows("TableScan[long") < ROWS / 2, "{report}");
    cluster.becomes_idle();
}

#[test]
fn a_client_that_leaves_frees_everything() {
    let cluster = cluster();
    let mut rows = cluster.open(&wide_query()).unwrap();
    let id = id_of(&rows);
    next_rows(&mut rows).unwrap();
    scanned_when_suspended(&cluster, &id);
    RUNTIME.block_on(async { drop(rows) });
    assert_eq!(cluster.final_report(&id).0["state"], "cancelled");
    cluster.becomes_idle();

    // This one leaves with its connection, while the query has no row to send.
    let client = cluster.connect();
    let endless = "SELECT sum(x.id * y.id) FROM long x, long y";
    let rows = within_deadline(async { client.execute(endless).await.map_err(text) }).unwrap();
    let id = id_of(&rows);
    eventually("tasks run", || {
        cluster.statuses()[1..].iter().any(|s| s["tasks"] != 0).then_some(())
    });
    RUNTIME.block_on(async { drop((rows, client)) });
    assert_eq!(cluster.final_report(&id).0["state"], "cancelled");
    cluster.becomes_idle();
}
