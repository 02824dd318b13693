//! The choices that are fixed before a buffer's data flows.
//!
//! `build` checks them, derives the page size from the limit, and reserves the least memory that the
//! writers need.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;

use super::budget::Budget;
use super::state::State;
use super::{Distribution, MAX_LANES, OutputBuffer, Shared, spill};
use crate::kernel::Level;
use crate::memory::Reservation;
use crate::sync::Mutex;
use crate::{Error, MemoryPool, Result, SpillStore};

/// Below this, a page is mostly overhead.
const MIN_PAGE_BYTES: usize = 1024;

/// Builds an [`OutputBuffer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct BufferBuilder {
    schema: SchemaRef,
    distribution: Distribution,
    level: Level,
    limit_bytes: usize,
    page_bytes: usize,
    page_rows: usize,
    writers: usize,
    /// The lanes that are in use, if not all are.
    own_lanes: Option<Vec<usize>>,
    pool: Option<Arc<dyn MemoryPool>>,
    disk: Option<(SpillStore, spill::Policy)>,
}

impl BufferBuilder {
    pub(super) fn new(schema: SchemaRef, distribution: Distribution) -> Self {
        Self {
            schema,
            distribution,
            level: Level::Remote,
            limit_bytes: 32 << 20,
            page_bytes: 1 << 20,
            page_rows: usize::MAX,
            writers: 1,
            own_lanes: None,
            pool: None,
            disk: None,
        }
    }

    /// The bytes at which writers are suspended. The default is 32 MiB.
    pub fn limit_bytes(mut self, bytes: usize) -> Self {
        self.limit_bytes = bytes;
        self
    }

    /// The largest page to build, 1 MiB by default. Pages shrink as lanes and writers multiply, so
    /// that half-built pages take at most half of the limit.
    pub fn page_bytes(mut self, bytes: usize) -> Self {
        self.page_bytes = bytes;
        self
    }

    /// The most rows in a page. By default only bytes count.
    pub fn page_rows(mut self, rows: usize) -> Self {
        self.page_rows = rows;
        self
    }

    /// How many writers will feed the buffer. The default is one.
    pub fn writers(mut self, writers: usize) -> Self {
        self.writers = writers;
        self
    }

    /// Makes this a local exchange, for rows that a remote exchange has already split by the same
    /// key. It uses other bits of the hash, so its lanes fill evenly all the same. Its writers
    /// hold fewer rows back, and let other tasks run after each batch that finishes a page.
    pub fn local(mut self) -> Self {
        self.level = Level::Local;
        self
    }

    /// Leaves all other lanes closed from the start, because other buffers serve them.
    #[doc(hidden)]
    pub fn only_lanes(mut self, lanes: Vec<usize>) -> Self {
        self.own_lanes = Some(lanes);
        self
    }

    /// Charges the buffer's pages to `pool`.
    pub fn memory_pool(mut self, pool: Arc<dyn MemoryPool>) -> Self {
        self.pool = Some(pool);
        self
    }

    /// Lets readers read in any order. A lane that blocks the writers, and gives up no page for
    /// `stall_timeout` while another reader waits, goes to `store` until it has been drained.
    pub fn spill(mut self, store: SpillStore, stall_timeout: Duration) -> Self {
        self.disk = Some((store, spill::Policy::Stalled(stall_timeout)));
        self
    }

    /// Writes every page to `store` and keeps it there. Writers then run ahead of readers, and a
    /// lane can be read any number of times. This replaces [`spill`](Self::spill).
    pub fn retain(mut self, store: SpillStore) -> Self {
        self.disk = Some((store, spill::Policy::Everything));
        self
    }

    /// Checks the choices and reserves one page per writer. A buffer that spills or retains must be
    /// built inside a tokio runtime.
    pub fn build(self) -> Result<OutputBuffer> {
        let retain = matches!(self.disk, Some((_, spill::Policy::Everything)));
        self.check(retain)?;
        let lanes = self.own_lanes.as_ref().map_or(usize::MAX, |lanes| lanes.len().max(1));
        let half_built = self.distribution.half_built_pages().min(lanes);
        let share = self.limit_bytes / 2 / half_built.saturating_mul(self.writers);
        let page_bytes = share.max(MIN_PAGE_BYTES).min(self.page_bytes);
        let floor_bytes = page_bytes.saturating_mul(self.writers);
        let reservation = Reservation::new(self.pool, floor_bytes, "an output buffer")?;
        let budget = Budget::new(self.limit_bytes, page_bytes, reservation, Instant::now());
        let mut state =
            State::new(&self.distribution, self.writers, budget, retain, Instant::now());
        if let Some(lanes) = &self.own_lanes {
            state.keep_only(lanes);
        }
        let shared = Arc::new(Shared {
            schema: self.schema,
            distribution: self.distribution,
            level: self.level,
            page_bytes,
            largest_page_bytes: self.page_bytes,
            page_rows: self.page_rows,
            partitioners: (0..self.writers).map(|_| Mutex::new(None)).collect(),
            state: Mutex::new(state),
            spill_wanted: Arc::default(),
            senders: Default::default(),
        });
        if let Some((store, policy)) = self.disk {
            spill::start(&shared, &store, policy)?;
        }
        Ok(OutputBuffer(shared))
    }

    fn check(&self, retain: bool) -> Result<()> {
        let lanes = self.distribution.lanes();
        if !(1..=MAX_LANES).contains(&lanes) {
            let message = format!("a buffer has 1 to {MAX_LANES} partitions, not {lanes}");
            return Err(Error::invalid(message));
        }
        if [self.writers, self.limit_bytes, self.page_bytes, self.page_rows].contains(&0) {
            return Err(Error::invalid("a buffer's writers, limit and page size must be above 0"));
        }
        let columns = self.schema.fields().len();
        match &self.distribution {
            Distribution::Hash { keys, .. } if keys.is_empty() => {
                Err(Error::invalid("a hash distribution needs a key"))
            }
            Distribution::Hash { keys, .. } if keys.iter().any(|key| *key >= columns) => {
                Err(Error::invalid(format!("the key {keys:?} is not among the {columns} columns")))
            }
            Distribution::RoundRobin { .. } if retain => Err(Error::invalid(
                "shared pages go to whichever reader asks, so they cannot be retained",
            )),
            _ => Ok(()),
        }
    }
}
