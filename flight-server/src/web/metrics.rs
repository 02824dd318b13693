//! The cluster's counters in Prometheus's text format.
//!
//! Nothing is counted here. Each scrape reads the coordinator and the workers' last heartbeats afresh.

use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::coordinator::{Admission, Coordinator, State};
use crate::protocol::NodeStatus;

type Labelled<M> = Family<[(&'static str, String); 1], M>;
type Reading = (&'static str, &'static str, fn(&NodeStatus) -> u64);

const NODE_GAUGES: [Reading; 5] = [
    ("tasks", "Tasks on the node", |node| node.tasks as u64),
    ("buffered_bytes", "Memory in the node's buffers", |node| node.buffered_bytes as u64),
    ("spilled_bytes", "The node's spill files", |node| node.spilled_bytes),
    ("memory_bytes", "Memory of operators and exchanges", |node| node.memory_bytes as u64),
    ("memory_limit_bytes", "The node's memory limit", |node| node.memory_limit_bytes as u64),
];
const NODE_COUNTERS: [Reading; 3] = [
    ("rows_scanned", "Rows from scans", |node| node.totals.rows_scanned),
    ("rows_joined", "Rows from joins", |node| node.totals.rows_joined),
    ("rows_aggregated", "Rows from aggregations", |node| node.totals.rows_aggregated),
];

pub(super) fn render(coordinator: &Coordinator) -> Result<String, std::fmt::Error> {
    let mut registry = Registry::with_prefix("flightx");
    let workers = coordinator.cluster.all();
    let running = coordinator.history.running();
    let queued = coordinator.scheduler.admission(Admission::queued);
    for (name, help, value) in [
        ("workers", "Live workers", workers.len()),
        ("running_queries", "Queries that run", running),
        ("queued_queries", "Queries that wait for their turn", queued),
        ("exchanges", "Named exchanges", coordinator.exchanges.all().len()),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    let totals = coordinator.history.totals();
    let queries = Labelled::<Counter>::default();
    for (state, name) in
        [(State::Finished, "finished"), (State::Failed, "failed"), (State::Cancelled, "cancelled")]
    {
        queries
            .get_or_create(&[("state", name.to_owned())])
            .inc_by(totals.queries.get(&state).copied().unwrap_or(0));
    }
    registry.register("queries", "Queries that have ended", queries);
    registry.register(
        "query_retries",
        "Attempts after the loss of a worker",
        ConstCounter::new(totals.retries),
    );
    registry.register(
        "network_bytes",
        "Bytes that ended queries put on sockets",
        ConstCounter::new(totals.network_bytes),
    );

    let workers = workers.iter().map(|worker| (worker.id.to_string(), worker.status()));
    let nodes: Vec<_> =
        [("coordinator".to_owned(), coordinator.status())].into_iter().chain(workers).collect();
    for (name, help, read) in NODE_GAUGES {
        let family = Labelled::<Gauge<u64, AtomicU64>>::default();
        for (node, status) in &nodes {
            family.get_or_create(&[("node", node.clone())]).set(read(status));
        }
        registry.register(name, help, family);
    }
    for (name, help, read) in NODE_COUNTERS {
        let family = Labelled::<Counter>::default();
        for (node, status) in &nodes {
            family.get_or_create(&[("node", node.clone())]).inc_by(read(status));
        }
        registry.register(name, help, family);
    }
    let homes = Family::<[(&str, String); 2], Gauge>::default();
    for named in coordinator.exchanges.all() {
        for (node, partitions) in named.partitions_by_node() {
            homes
                .get_or_create(&[("exchange", named.spec.name.clone()), ("node", node)])
                .set(partitions as i64);
        }
    }
    registry.register(
        "exchange_partitions",
        "The partitions of a named exchange that the node serves",
        homes,
    );
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)?;
    Ok(text)
}
