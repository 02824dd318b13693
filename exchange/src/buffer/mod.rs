//! The output buffer: a bounded store of pages, in one lane per consumer.
//!
//! ```text
//! writer -> half-built pages -+-> lane 0: | 7 | 8 | 9 |  -> reader
//! writer -> half-built pages -+-> lane 1: | 4 |          -> reader
//!           \________ one budget in bytes ________/
//! ```
//!
//! A writer is admitted while the budget has room, and suspended otherwise. `state` decides in plain
//! code under one lock; writers and readers do the waiting. A writer's half-built pages have a lock
//! of their own, always taken first, so that writers copy rows in parallel.

mod budget;
mod builder;
mod lane;
#[cfg(test)]
mod races;
mod reader;
mod routing;
mod spill;
mod state;
mod stats;
mod turns;
mod writer;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use tokio::sync::Notify;

pub use self::builder::BufferBuilder;
pub(crate) use self::lane::Mode;
pub(crate) use self::reader::Delivery;
pub use self::reader::Reader;
pub use self::routing::Routing;
use self::state::{Effects, State};
pub use self::stats::{BufferStats, FillHistogram, LaneState, LaneStats};
pub use self::writer::{Flow, Writer};
use crate::kernel::{Level, Partitioner};
use crate::sync::Mutex;
use crate::{Error, Result};

/// The most lanes that a buffer can have.
pub const MAX_LANES: usize = 4096;

/// Which lane a row goes to. Lanes are fixed before data flows.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Distribution {
    /// One lane, which keeps each writer's order.
    Single,
    /// Rows with equal keys go to the same lane.
    Hash {
        /// The key's column indices.
        keys: Vec<usize>,
        /// The number of lanes.
        lanes: usize,
    },
    /// Every lane gets every page. A page is held and charged once, until its last reader has it.
    Broadcast {
        /// The number of lanes.
        lanes: usize,
    },
    /// The next page goes to whichever reader asks. Plain Flight clients may share a lane.
    RoundRobin {
        /// The number of lanes.
        lanes: usize,
    },
    /// The writer names each row's lane. Only the flightx server writes to such a buffer.
    #[doc(hidden)]
    ByNumber { lanes: usize },
}

impl Distribution {
    /// The number of lanes.
    pub fn lanes(&self) -> usize {
        match self {
            Self::Single => 1,
            Self::Hash { lanes, .. }
            | Self::Broadcast { lanes }
            | Self::RoundRobin { lanes }
            | Self::ByNumber { lanes } => *lanes,
        }
    }

    /// The keys that split rows, if rows are split at all.
    fn splitting_keys(&self) -> Option<&[usize]> {
        match self {
            Self::Hash { keys, lanes } if *lanes > 1 => Some(keys),
            Self::ByNumber { lanes } if *lanes > 1 => Some(&[]),
            _ => None,
        }
    }

    /// How many half-built pages each writer keeps.
    fn half_built_pages(&self) -> usize {
        self.splitting_keys().map_or(1, |_| self.lanes())
    }
}

/// A bounded store of pages between some writers and one reader per lane. Clones share the buffer.
///
/// It holds at most its limit plus one page per writer, half-built and unacknowledged pages
/// included. An empty buffer admits any page, so a row larger than the limit passes.
#[derive(Clone, Debug)]
pub struct OutputBuffer(Arc<Shared>);

struct Shared {
    schema: SchemaRef,
    distribution: Distribution,
    level: Level,
    /// The most that a half-built page may take.
    page_bytes: usize,
    largest_page_bytes: usize,
    page_rows: usize,
    /// Each writer's half-built pages, from its start to its end.
    partitioners: Vec<Mutex<Option<Partitioner>>>,
    state: Mutex<State>,
    spill_wanted: Arc<Notify>,
    senders: turns::Senders,
}

impl std::fmt::Debug for Shared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.distribution.fmt(f)
    }
}

impl Shared {
    /// Decides under the lock, then frees and wakes without it.
    fn with<T>(&self, decide: impl FnOnce(&mut State, &mut Effects) -> T) -> T {
        let mut state = self.state.lock();
        let mut effects = Effects::new(std::time::Instant::now());
        let outcome = decide(&mut state, &mut effects);
        drop(state);
        if effects.spill_wanted {
            self.spill_wanted.notify_one();
        }
        effects.apply();
        outcome
    }

    /// Runs `change` on a writer's half-built pages and books the result. Pages are queued while
    /// the partitioner is still locked, which keeps each lane in the writer's order.
    fn change_half_built<T>(
        &self,
        partitioner: &mut Partitioner,
        granted_bytes: usize,
        change: impl FnOnce(&mut Partitioner, &mut Vec<(usize, arrow::array::RecordBatch)>) -> Result<T>,
    ) -> Result<T> {
        let before = partitioner.held_bytes();
        let mut finished = Vec::new();
        let outcome = change(partitioner, &mut finished);
        let after = partitioner.held_bytes();
        if granted_bytes > 0 || before != after || !finished.is_empty() {
            let pages = finished.into_iter().map(|(lane, page)| (lane, lane::Page::new(page)));
            let pages = pages.collect();
            self.with(|state, effects| state.settle(granted_bytes, before, after, pages, effects));
        }
        outcome
    }

    /// Finishes every writer's half-built page for `lane`, or for all lanes.
    fn sweep(&self, lane: Option<usize>) -> Result<()> {
        let half_built = self.distribution.half_built_pages();
        let lanes = match lane {
            Some(lane) if half_built > 1 => lane..lane + 1,
            _ => 0..half_built,
        };
        for partitioner in &self.partitioners {
            if let Some(partitioner) = partitioner.lock().as_mut() {
                self.change_half_built(partitioner, 0, |partitioner, out| {
                    take_lanes(partitioner, lanes.clone(), out)
                })?;
            }
        }
        Ok(())
    }

    /// Drops the half-built pages that nobody can read any more, after `lane` closed.
    fn discard(&self, lane: usize) {
        let half_built = self.distribution.half_built_pages();
        let lanes = match self.with(|state, _| state.is_wanted()) {
            true if half_built == 1 => return,
            true => lane..lane + 1,
            false => 0..half_built,
        };
        for partitioner in &self.partitioners {
            if let Some(partitioner) = partitioner.lock().as_mut() {
                let closed = self.change_half_built(partitioner, 0, |partitioner, _| {
                    lanes.clone().for_each(|lane| partitioner.close(lane));
                    Ok(())
                });
                debug_assert!(closed.is_ok());
            }
        }
    }

    fn fail(&self, error: Error) {
        self.with(|state, effects| state.fail(error, effects));
        self.discard(0);
    }

    fn close_lane(&self, lane: usize) -> Result<()> {
        self.with(|state, effects| state.close(lane, effects))?;
        self.discard(lane);
        Ok(())
    }
}

fn take_lanes(
    partitioner: &mut Partitioner,
    lanes: std::ops::Range<usize>,
    out: &mut Vec<(usize, arrow::array::RecordBatch)>,
) -> Result<()> {
    for lane in lanes {
        out.extend(partitioner.take(lane)?.map(|page| (lane, page)));
    }
    Ok(())
}

impl OutputBuffer {
    /// Starts a buffer for pages of `schema`.
    pub fn builder(schema: SchemaRef, distribution: Distribution) -> BufferBuilder {
        BufferBuilder::new(schema, distribution)
    }

    /// The schema of every page.
    pub fn schema(&self) -> &SchemaRef {
        &self.0.schema
    }

    /// How rows are spread over the lanes.
    pub fn distribution(&self) -> &Distribution {
        &self.0.distribution
    }

    /// The next of the writers that the buffer was built for. The data ends when all have finished.
    pub fn writer(&self) -> Result<Writer> {
        Writer::new(Arc::clone(&self.0))
    }

    /// Reads a lane in this process, by reference. Dropping the reader closes the lane.
    pub fn reader(&self, lane: usize) -> Result<Reader> {
        self.open(lane, Mode::Owned)
    }

    /// Says that nobody will read `lane` any further. Its pages are dropped from now on, and with
    /// every lane closed the writers stop.
    pub fn close_lane(&self, lane: usize) -> Result<()> {
        self.0.close_lane(lane)
    }

    /// Drops every page, and gives `error` to every reader and writer. The first error wins.
    pub fn fail(&self, error: Error) {
        self.0.fail(error);
    }

    /// Waits until further rows are of no use: the buffer has failed, or every lane is closed.
    pub async fn unwanted(&self) {
        poll_fn(|cx| match self.0.with(|state, _| state.watch_wanted(cx.waker())) {
            true => Poll::Pending,
            false => Poll::Ready(()),
        })
        .await;
    }

    /// The counters, as of now.
    pub fn stats(&self) -> BufferStats {
        self.0.with(|state, effects| state.stats(effects.now))
    }

    /// Whether a reader has waited for a page since `timeout` ago, or longer.
    #[doc(hidden)]
    pub fn is_starved(&self, timeout: Duration) -> bool {
        self.0.with(|state, effects| state.is_starved(timeout, effects.now))
    }

    /// Has the stall rule count a starved reader of another buffer, which these writers' rows also feed.
    #[doc(hidden)]
    pub fn set_starved_elsewhere(&self, is_starved: bool) {
        self.0.with(|state, effects| state.set_starved_elsewhere(is_starved, effects));
    }

    /// As [`reader`](Self::reader), with the rights of a plain Flight client: it may share a lane, and
    /// leaves one unharmed if it has taken no page.
    #[doc(hidden)]
    pub fn plain_reader(&self, lane: usize) -> Result<Reader> {
        self.open(lane, Mode::Plain { from_row: 0 })
    }

    pub(crate) fn open(&self, lane: usize, mode: Mode) -> Result<Reader> {
        Reader::new(Arc::clone(&self.0), lane, mode)
    }

    /// Frees the pages before `page`, and lets the reader be `window_bytes` ahead of that.
    pub(crate) fn acknowledge(&self, lane: usize, page: u64, window_bytes: usize) -> Result<()> {
        self.0.with(|state, effects| state.acknowledge(lane, page, window_bytes, effects))
    }

    pub(crate) fn count_network_bytes(&self, lane: usize, bytes: usize) {
        self.0.state.lock().count_network_bytes(lane, bytes);
    }
}
