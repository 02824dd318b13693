//! What a coordinator and its workers say about homes: the buffers that outside readers connect to.
//!
//! The coordinator opens a home, fills in its schema when that is known, and closes it. A worker sends a
//! small [`HomePulse`] with every heartbeat, and a whole [`HomeReport`] only when it is asked.

use std::time::Duration;

use flightx_planner::plan::Routing;
use serde::{Deserialize, Serialize};

use super::fault::Fault;

/// The tickets of results begin with this. One that the workers serve goes on with `/` and its endpoint.
pub(crate) const RESULT_PREFIX: &str = "@result:";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HomeSpec {
    /// The same on all homes of one exchange or result.
    pub id: u64,
    pub name: String,
    pub partitions: usize,
    /// Of `homes`. It has the partitions that leave this remainder.
    pub index: usize,
    pub homes: usize,
    pub routing: Routing,
    /// The columns to hash, if the buffer does that itself.
    pub keys: Vec<String>,
    pub buffer_bytes: usize,
    pub writers: usize,
    pub retain: bool,
    pub stall_timeout: Duration,
}

impl HomeSpec {
    pub fn is_result(&self) -> bool {
        self.name.starts_with(RESULT_PREFIX)
    }

    pub fn own_partitions(&self) -> impl Iterator<Item = usize> + use<> {
        (self.index..self.partitions).step_by(self.homes.max(1))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum HomeOrder {
    Open(HomeSpec),
    /// Makes the buffer. The body is its schema.
    Fill(u64),
    /// The home stays, so that a late reader still hears the cause.
    Fail(u64, Fault),
    Close(u64, Fault),
    /// Asks for the reports of all homes.
    Report,
}

/// What has become of one endpoint of a result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum EndpointNews {
    Opened,
    Read,
    /// Its reader has left, or has been given this error.
    Unfinished(Fault),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HomePulse {
    pub id: u64,
    /// Whether a reader has waited for longer than the stall timeout.
    pub is_starved: bool,
    /// Whether some partition has had no reader.
    pub has_unread: bool,
    pub readers: usize,
    /// Since it was last written or read.
    pub idle: Duration,
    pub rows_in: u64,
    pub rows_out: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HomeReport {
    pub id: u64,
    pub buffered_bytes: usize,
    pub error: Option<String>,
    /// One for each of its own partitions.
    pub partitions: Vec<PartitionReport>,
}

/// This is also a row of SHOW EXCHANGES, so its keys are public.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct PartitionReport {
    pub state: PartitionState,
    pub readers: usize,
    pub rows_in: u64,
    pub rows_out: u64,
    pub buffered_bytes: usize,
    pub spilled_bytes: u64,
    pub error: Option<String>,
    /// Since a reader last came, went or took a page.
    pub idle_ms: u64,
    /// The address of its latest reader.
    pub reader: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum PartitionState {
    #[default]
    Waiting,
    Flowing,
    Backpressured,
    Spilling,
    Finished,
    Failed,
}
