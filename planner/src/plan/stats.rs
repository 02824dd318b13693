//! What a task reports about itself.
//!
//! The runtime fills these in, each heartbeat carries them to the coordinator, and `explain` adds them
//! up. Every figure is a total since the task began, so a report replaces the one before it.

use std::collections::BTreeMap;
use std::time::Duration;

use flightx_exchange::{BufferStats, FillHistogram};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TaskStats {
    pub times: Times,
    pub peak_memory_bytes: usize,
    /// Of its home's buffer, if it fills one.
    pub output: BufferSummary,
    /// The most frequent keys of a hashed output.
    pub hot_keys: Vec<HotKey>,
    /// In the order that EXPLAIN prints them.
    pub operators: Vec<OperatorStats>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HotKey {
    pub key: String,
    /// Estimated from a sample.
    pub rows: u64,
}

/// What a task is doing now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    Busy,
    #[default]
    Starved,
    Backpressured,
    Finished,
}

/// Where a task's wall time has gone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Times {
    pub activity: Activity,
    pub busy_ms: f64,
    /// The part of `busy_ms` in which the ready drivers all waited for a core.
    pub waiting_for_core_ms: f64,
    pub blocked_on_input_ms: f64,
    pub blocked_on_output_ms: f64,
    /// The part of `blocked_on_input_ms` during which each source fragment was waited for.
    pub starved_ms: BTreeMap<usize, f64>,
    /// The same for a table's files or the spool.
    pub waiting_for_storage_ms: f64,
    /// The same for runtime filters.
    pub waiting_for_filters_ms: f64,
    /// The part in which it was none of these, but a spill file, a file being written, or the coordinator.
    pub unexplained_ms: f64,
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
