//! What a buffer tells about itself.
//!
//! These are plain copies, taken under the buffer's lock. EXPLAIN, the listings and the web UI all show them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Error;

/// A buffer's counters at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BufferStats {
    /// One entry per lane.
    pub lanes: Vec<LaneStats>,
    /// The bytes at which writers are suspended.
    pub limit_bytes: usize,
    /// Memory held now, half-built and unacknowledged pages included.
    pub buffered_bytes: usize,
    /// The highest `buffered_bytes` so far.
    pub peak_bytes: usize,
    /// How full the buffer has been over time.
    pub fill: FillHistogram,
    /// Rows in finished pages. A broadcast row counts once.
    pub rows_in: u64,
    /// Finished pages.
    pub pages_in: u64,
    /// The memory of those pages.
    pub bytes_in: u64,
    /// Whether a writer is suspended.
    pub backpressured: bool,
    /// Whether every writer has finished.
    pub sealed: bool,
    /// The time since a writer last added rows or finished.
    pub since_write: Duration,
    /// Why the buffer failed, if it did.
    pub error: Option<Error>,
}

/// A lane's counters at one moment.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LaneStats {
    /// What the lane is doing.
    pub state: LaneState,
    /// Readers that have the lane open.
    pub readers: usize,
    /// Rows put into the lane.
    pub rows_in: u64,
    /// Rows handed to a reader. A row that is read again counts once.
    pub rows_out: u64,
    /// Pages put into the lane.
    pub pages_in: u64,
    /// The memory of those pages.
    pub bytes_in: u64,
    /// Bytes of the gRPC messages that carried the lane.
    pub network_bytes: u64,
    /// Memory of the pages in the lane now.
    pub buffered_bytes: usize,
    /// Bytes of the lane's pages on disk now.
    pub spilled_bytes: u64,
    /// The time since a reader last came, went, took a page or acknowledged one.
    pub idle: Duration,
}

/// What a lane is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LaneState {
    /// It has no reader.
    #[default]
    Waiting,
    /// It has a reader, and holds nobody up.
    Flowing,
    /// It holds pages while a writer is suspended.
    Backpressured,
    /// It stalled, and has pages on disk.
    Spilling,
    /// A reader has had every page.
    Finished,
    /// Its reader left before the end.
    Left,
    /// The buffer failed before the lane was finished.
    Failed,
}

const STEPS: usize = 100;

/// How long a buffer spent at each percent of its limit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FillHistogram(Vec<u64>);

impl FillHistogram {
    pub(super) fn add(&mut self, fill: f64, time: Duration) {
        let step = ((fill * STEPS as f64).round() as usize).min(STEPS);
        if self.0.len() <= step {
            self.0.resize(step + 1, 0);
        }
        self.0[step] += time.as_nanos() as u64;
    }

    /// Adds the time of another buffer.
    pub fn merge(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(sum, nanos)| *sum += nanos);
    }

    /// The fill, from 0 to 1, that was not exceeded for the share `quantile` of the time.
    pub fn quantile(&self, quantile: f64) -> f64 {
        let mut left = self.0.iter().sum::<u64>() as f64 * quantile;
        let step = self.0.iter().position(|nanos| {
            left -= *nanos as f64;
            left <= 0.0
        });
        step.unwrap_or(0) as f64 / STEPS as f64
    }
}
