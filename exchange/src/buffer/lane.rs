//! A lane: a log of numbered pages, with its readers' state and its counters.
//!
//! Pages are appended at one end and freed at the other, when the kind of reader allows. A page is in
//! memory or on disk, and keeps its number either way. It changes only under the buffer's lock.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Instant;

use arrow::array::RecordBatch;

use super::LaneStats;
use crate::disk::Extent;
use crate::kernel::retained_bytes;

/// A page in memory. Broadcast lanes share one.
#[derive(Debug)]
pub(super) struct Page {
    pub batch: RecordBatch,
    pub bytes: usize,
    /// The queues that hold the page. It changes only under the buffer's lock.
    holders: AtomicUsize,
    /// Set by the first lane that spills the page, so that it is written once.
    pub extent: OnceLock<Extent>,
}

impl Page {
    pub fn new(batch: RecordBatch) -> Arc<Self> {
        let bytes = retained_bytes(&batch);
        Arc::new(Self { batch, bytes, holders: AtomicUsize::new(0), extent: OnceLock::new() })
    }

    pub fn hold(self: &Arc<Self>) -> Entry {
        self.holders.fetch_add(1, Relaxed);
        let rows = self.batch.num_rows() as u64;
        Entry { stored: Stored::Memory(Arc::clone(self)), rows, bytes: self.bytes }
    }

    pub fn is_held(&self) -> bool {
        self.holders.load(Relaxed) > 0
    }
}

#[derive(Clone, Debug)]
pub(super) enum Stored {
    Memory(Arc<Page>),
    Disk(Extent),
}

impl Stored {
    /// Gives up one queue's hold, and returns the bytes of memory that this frees.
    pub fn let_go(&self) -> usize {
        match self {
            Self::Memory(page) if page.holders.fetch_sub(1, Relaxed) == 1 => page.bytes,
            Self::Memory(_) | Self::Disk(_) => 0,
        }
    }
}

#[derive(Debug)]
pub(super) struct Entry {
    pub stored: Stored,
    pub rows: u64,
    pub bytes: usize,
}

/// What a reader promises, and so when its pages are freed and what its leaving means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// A reader in this process. A page is freed once taken, and leaving closes the lane.
    Owned,
    /// A Flight client with a bare ticket. A page is freed once sent, so leaving midway loses rows.
    /// It may skip the first rows of a retained lane.
    Plain { from_row: u64 },
    /// An exchange client. Pages stay until acknowledged, and a newer reader replaces an older one.
    Acknowledging { start: u64, window_bytes: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Open,
    /// A reader has been given every page and the end.
    Consumed,
    /// The reader left before the end. Pages are dropped as they come.
    Left,
}

#[derive(Debug)]
pub(super) struct Lane {
    /// Invariant: `entries[i]` is page number `first + i`.
    entries: VecDeque<Entry>,
    /// Never decreases, so a repeated acknowledgement frees nothing.
    pub first: u64,
    /// Pages before this one have been handed to a reader at least once.
    pub sent: u64,
    /// Pages before this one have been offered to the disk.
    pub spilled: u64,
    pub status: Status,
    /// Counts the acknowledging readers so far. Only the latest is served.
    pub epoch: u64,
    pub window_bytes: usize,
    /// The bytes of pages `first..sent`.
    pub unacknowledged_bytes: usize,
    pub spilling: bool,
    pub wakers: Vec<Waker>,
    /// Whether the lane is in the list of those to wake when a writer next adds rows.
    pub listening: bool,
    /// Since when a reader has been waiting for a page that is not there.
    pub starved_since: Option<Instant>,
    /// When a page was last taken or acknowledged, or a reader came or went.
    pub active_at: Instant,
    pub counts: LaneStats,
}

impl Lane {
    pub fn new(spilling: bool, now: Instant) -> Self {
        Self {
            entries: VecDeque::new(),
            first: 0,
            sent: 0,
            spilled: 0,
            status: Status::Open,
            epoch: 0,
            window_bytes: 0,
            unacknowledged_bytes: 0,
            spilling,
            wakers: Vec::new(),
            listening: false,
            starved_since: None,
            active_at: now,
            counts: LaneStats::default(),
        }
    }

    /// The number that the next page will get.
    pub fn end(&self) -> u64 {
        self.first + self.entries.len() as u64
    }

    pub fn get(&self, page: u64) -> Option<&Entry> {
        self.entries.get(usize::try_from(page.checked_sub(self.first)?).ok()?)
    }

    pub fn push(&mut self, entry: Entry) {
        self.counts.pages_in += 1;
        self.counts.rows_in += entry.rows;
        self.counts.bytes_in += entry.bytes as u64;
        self.counts.buffered_bytes += entry.bytes;
        self.entries.push_back(entry);
        self.starved_since = None;
    }

    pub fn pop(&mut self) -> Option<Stored> {
        let entry = self.entries.pop_front()?;
        self.first += 1;
        match &entry.stored {
            Stored::Memory(_) => self.counts.buffered_bytes -= entry.bytes,
            Stored::Disk(extent) => {
                self.counts.spilled_bytes -= extent.bytes as u64;
                // The file is drained, so the reader is back to getting backpressure.
                self.spilling &= self.counts.spilled_bytes > 0;
            }
        }
        Some(entry.stored)
    }

    /// Points `page` at its copy on disk, unless it was read meanwhile, and returns what it held.
    pub fn move_to_disk(&mut self, page: u64, extent: Extent) -> Option<Stored> {
        let entry = self.entries.get_mut(usize::try_from(page.checked_sub(self.first)?).ok()?)?;
        self.counts.buffered_bytes -= entry.bytes;
        self.counts.spilled_bytes += extent.bytes as u64;
        Some(std::mem::replace(&mut entry.stored, Stored::Disk(extent)))
    }
}

pub(super) fn register(wakers: &mut Vec<Waker>, waker: &Waker) {
    if !wakers.iter().any(|known| known.will_wake(waker)) {
        wakers.push(waker.clone());
    }
}
