//! The bytes of one buffer: what is held, what is promised, and whether a writer may add more.
//!
//! A writer is granted bytes before it copies a row, and settles for what it really used. So writers that
//! copy outside the lock cannot overrun the limit together.

use std::time::Instant;

use super::FillHistogram;
use crate::memory::Reservation;

/// A writer asks for at most this much at a time, so that one grant does not shut out the others.
const MAX_GRANT_BYTES: usize = 2 << 20;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Grant {
    Room(usize),
    /// With `sweep`, half-built pages are what fills the buffer, and only finishing them can help.
    Full {
        sweep: bool,
    },
}

#[derive(Debug)]
pub(super) struct Budget {
    pub limit_bytes: usize,
    pub peak_bytes: usize,
    page_bytes: usize,
    pub queued_bytes: usize,
    half_built_bytes: usize,
    /// Promised to writers that are copying rows right now.
    granted_bytes: usize,
    /// Stays reserved while there are writers, so that an empty buffer can always admit a page.
    floor_bytes: usize,
    reservation: Reservation,
    fill: FillHistogram,
    changed_at: Instant,
}

impl Budget {
    pub fn new(limit_bytes: usize, page_bytes: usize, floor: Reservation, now: Instant) -> Self {
        Self {
            limit_bytes,
            peak_bytes: 0,
            page_bytes,
            queued_bytes: 0,
            half_built_bytes: 0,
            granted_bytes: 0,
            floor_bytes: floor.bytes(),
            reservation: floor,
            fill: FillHistogram::default(),
            changed_at: now,
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.queued_bytes + self.half_built_bytes
    }

    pub fn has_half_built(&self) -> bool {
        self.half_built_bytes > 0
    }

    pub fn has_room(&self) -> bool {
        self.used_bytes() < self.limit_bytes
    }

    fn used_bytes(&self) -> usize {
        self.held_bytes() + self.granted_bytes
    }

    /// Promises a writer room for up to `pages` pages, and at least one.
    pub fn grant(&mut self, pages: usize) -> Grant {
        let used = self.used_bytes();
        if !self.has_room() {
            return Grant::Full { sweep: self.half_built_bytes > self.limit_bytes / 4 * 3 };
        }
        let wanted = self.page_bytes.saturating_mul(pages).min(MAX_GRANT_BYTES);
        let wanted = wanted.min(self.limit_bytes - used).max(self.page_bytes);
        for room in [wanted, self.page_bytes] {
            if self.reservation.grow_to(used + room) {
                self.granted_bytes += room;
                return Grant::Room(room);
            }
        }
        Grant::Full { sweep: self.half_built_bytes > self.queued_bytes }
    }

    /// Replaces a grant by what the writer really made of it.
    pub fn settle(
        &mut self,
        granted: usize,
        half_built: (usize, usize),
        queued: usize,
        now: Instant,
    ) {
        self.record(now);
        let (before, after) = half_built;
        self.granted_bytes -= granted;
        self.half_built_bytes = self.half_built_bytes + after - before;
        self.queued_bytes += queued;
        self.peak_bytes = self.peak_bytes.max(self.held_bytes());
        // A row larger than a page overruns its grant. It is in memory whatever the pool says.
        self.reservation.grow_to(self.used_bytes());
        self.return_surplus();
    }

    pub fn release(&mut self, queued_bytes: usize, now: Instant) {
        self.record(now);
        self.queued_bytes -= queued_bytes;
        self.return_surplus();
    }

    /// No more pages will be admitted.
    pub fn end_writing(&mut self) {
        self.floor_bytes = 0;
        self.return_surplus();
    }

    fn return_surplus(&mut self) {
        // The slack saves a trip to the pool for every page.
        let slack = if self.floor_bytes == 0 { 0 } else { MAX_GRANT_BYTES };
        let used = self.used_bytes();
        if self.reservation.bytes() > used + 2 * slack {
            self.reservation.shrink_to((used + slack).max(self.floor_bytes));
        }
    }

    /// How full the buffer has been, from its start until it had no writers and no pages.
    pub fn fill(&mut self, now: Instant) -> FillHistogram {
        self.record(now);
        self.fill.clone()
    }

    fn record(&mut self, now: Instant) {
        if self.floor_bytes > 0 || self.held_bytes() > 0 {
            let fill = self.held_bytes() as f64 / self.limit_bytes as f64;
            self.fill.add(fill, now.saturating_duration_since(self.changed_at));
        }
        self.changed_at = now;
    }
}
