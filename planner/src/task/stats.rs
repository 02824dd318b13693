//! What a task reports about itself.

use std::time::Duration;

use datafusion::physical_plan::metrics::MetricsSet;
use flightx_exchange::{BufferStats, FillHistogram};
use serde::{Deserialize, Serialize};

use super::Times;
use crate::Plan;
use crate::explain::operators::{name, shown};
use crate::step::Step;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TaskStats {
    pub times: Times,
    pub peak_memory_bytes: usize,
    pub output: BufferSummary,
    /// In the order that EXPLAIN prints them.
    pub operators: Vec<OperatorStats>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OperatorStats {
    pub name: String,
    /// The operator keeps no counts, so its zeros mean nothing.
    pub unmetered: bool,
    pub rows: u64,
    pub cpu_ms: f64,
    pub spilled_bytes: u64,
    pub exchange: Option<BufferSummary>,
    pub filters: Vec<FilterStats>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct FilterStats {
    pub id: usize,
    pub offered_rows: u64,
    /// The rest came while the filter was switched off, or before it had arrived.
    pub probed_rows: u64,
    pub removed_rows: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BufferSummary {
    pub limit_bytes: usize,
    pub bytes: usize,
    pub peak_bytes: usize,
    pub fill: FillHistogram,
    pub rows_in: u64,
    pub pages_in: u64,
    pub bytes_in: u64,
    pub lanes: Vec<LaneSummary>,
    /// For how long pages lay unread after the last had been written.
    pub draining_ms: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct LaneSummary {
    pub rows_in: u64,
    pub rows_out: u64,
    pub bytes_in: u64,
    pub network_bytes: u64,
}

impl From<BufferStats> for BufferSummary {
    fn from(stats: BufferStats) -> Self {
        let lanes = stats.lanes.iter().map(|lane| LaneSummary {
            rows_in: lane.rows_in,
            rows_out: lane.rows_out,
            bytes_in: lane.bytes_in,
            network_bytes: lane.network_bytes,
        });
        let since_read = stats.lanes.iter().map(|lane| lane.idle).min().unwrap_or_default();
        let draining = match (stats.sealed, stats.buffered_bytes) {
            (false, _) => Duration::ZERO,
            (true, 0) => stats.since_write.saturating_sub(since_read),
            (true, _) => stats.since_write,
        };
        Self {
            lanes: lanes.collect(),
            draining_ms: draining.as_secs_f64() * 1e3,
            limit_bytes: stats.limit_bytes,
            bytes: stats.buffered_bytes,
            peak_bytes: stats.peak_bytes,
            fill: stats.fill,
            rows_in: stats.rows_in,
            pages_in: stats.pages_in,
            bytes_in: stats.bytes_in,
        }
    }
}

impl OperatorStats {
    pub(super) fn of_metrics(metrics: &MetricsSet) -> Self {
        // A scan's decoding is not in its compute time.
        let scanning = metrics.sum_by_name("time_elapsed_processing").map(|time| time.as_usize());
        Self {
            rows: metrics.output_rows().unwrap_or(0) as u64,
            cpu_ms: scanning.or(metrics.elapsed_compute()).unwrap_or(0) as f64 / 1e6,
            spilled_bytes: metrics.spilled_bytes().unwrap_or(0) as u64,
            ..Self::default()
        }
    }
}

pub(super) fn of_operators(plan: &Plan) -> Vec<OperatorStats> {
    let (mut all, mut pending) = (Vec::new(), vec![shown(plan)]);
    while let Some(node) = pending.pop() {
        let stats = match node.downcast_ref::<Step>().and_then(|step| step.runner.as_ref()) {
            Some(runner) => runner.stats(),
            None => match node.metrics() {
                Some(metrics) => OperatorStats::of_metrics(&metrics),
                None => OperatorStats { unmetered: true, ..OperatorStats::default() },
            },
        };
        all.push(OperatorStats { name: name(node), ..stats });
        pending.extend(node.children().into_iter().rev().map(shown));
    }
    all
}
