//! A buffer's protocol as plain code: events go in with the time, and [`Effects`] come out.
//!
//! This file has the writers' side; `reading` has the readers', and `stalls` the disk's.

mod reading;
mod stalls;

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

pub(super) use self::reading::{Fetch, ReadPosition};
pub(super) use self::stalls::SpillJob;
use super::budget::{Budget, Grant};
use super::lane::{Entry, Lane, Page, Status, Stored, register};
use super::{BufferStats, Distribution, LaneState, LaneStats, Routing};
use crate::{Error, Result};

/// What to do once the lock is gone.
pub(super) struct Effects {
    pub now: Instant,
    pub spill_wanted: bool,
    freed: Vec<Stored>,
    wakers: Vec<Waker>,
}

impl Effects {
    pub fn new(now: Instant) -> Self {
        Self { now, spill_wanted: false, freed: Vec::new(), wakers: Vec::new() }
    }

    pub fn apply(self) {
        drop(self.freed); // Otherwise the writers could wake to memory that is still in use.
        self.wakers.into_iter().for_each(Waker::wake);
    }
}

#[derive(Debug)]
enum Phase {
    Filling,
    Sealed,
    Failed(Error),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Admission {
    Room(usize),
    Full { sweep: bool },
    Unwanted,
}

#[derive(Debug)]
pub(super) struct State {
    phase: Phase,
    routing: Routing,
    retain: bool,
    budget: Budget,
    lanes: Vec<Lane>,
    /// Lanes whose reader has not left.
    wanted_lanes: usize,
    /// Round-robin pages that no reader has asked for yet.
    unclaimed: VecDeque<Entry>,
    readers: usize,
    writers: usize,
    started_writers: usize,
    finished_writers: usize,
    suspended_writers: Vec<Waker>,
    watchers: Vec<Waker>,
    /// Counts the times that writers added rows, so a reader knows if there is anything to sweep.
    writes: u64,
    listening_lanes: Vec<usize>,
    /// Whether a reader of another buffer is starved because these writers are suspended.
    is_starved_elsewhere: bool,
    written_at: Instant,
    rows_in: u64,
    pages_in: u64,
    bytes_in: u64,
}

impl State {
    pub fn new(
        distribution: &Distribution,
        writers: usize,
        budget: Budget,
        retain: bool,
        now: Instant,
    ) -> Self {
        Self {
            phase: Phase::Filling,
            routing: Routing::of(distribution),
            retain,
            budget,
            lanes: (0..distribution.lanes()).map(|_| Lane::new(retain, now)).collect(),
            wanted_lanes: distribution.lanes(),
            unclaimed: VecDeque::new(),
            readers: 0,
            writers,
            started_writers: 0,
            finished_writers: 0,
            suspended_writers: Vec::new(),
            watchers: Vec::new(),
            writes: 0,
            listening_lanes: Vec::new(),
            is_starved_elsewhere: false,
            written_at: now,
            rows_in: 0,
            pages_in: 0,
            bytes_in: 0,
        }
    }

    /// Closes all other lanes, before anything has been written.
    pub fn keep_only(&mut self, lanes: &[usize]) {
        self.lanes.iter_mut().for_each(|lane| lane.status = Status::Left);
        lanes.iter().for_each(|lane| self.lanes[*lane].status = Status::Open);
        self.wanted_lanes = lanes.len();
    }

    pub fn check(&self) -> Result<()> {
        match &self.phase {
            Phase::Filling | Phase::Sealed => Ok(()),
            Phase::Failed(error) => Err(error.clone()),
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted_lanes > 0 && !matches!(self.phase, Phase::Failed(_))
    }

    pub fn watch_wanted(&mut self, waker: &Waker) -> bool {
        register(&mut self.watchers, waker);
        self.is_wanted()
    }

    /// Returns the new writer's index.
    pub fn start_writer(&mut self) -> Result<usize> {
        self.check()?;
        if self.started_writers == self.writers {
            let message = format!("all {} of the buffer's producers have started", self.writers);
            return Err(Error::conflict(message));
        }
        self.started_writers += 1;
        Ok(self.started_writers - 1)
    }

    pub fn queued_bytes(&self) -> usize {
        self.budget.queued_bytes
    }

    pub fn left_lanes(&self) -> Vec<usize> {
        (0..self.lanes.len()).filter(|lane| self.lanes[*lane].status == Status::Left).collect()
    }

    /// Lets a writer build up to `pages` pages, or suspends it.
    pub fn admit(&mut self, pages: usize, waker: &Waker) -> Result<Admission> {
        self.check()?;
        if self.wanted_lanes == 0 {
            return Ok(Admission::Unwanted);
        }
        Ok(match self.budget.grant(pages) {
            Grant::Room(bytes) => Admission::Room(bytes),
            Grant::Full { sweep } => {
                register(&mut self.suspended_writers, waker);
                Admission::Full { sweep }
            }
        })
    }

    /// Books what a writer did with its grant: its half-built pages went from `before` to `after`
    /// bytes, and it finished `pages`.
    pub fn settle(
        &mut self,
        granted: usize,
        before: usize,
        after: usize,
        pages: Vec<(usize, Arc<Page>)>,
        effects: &mut Effects,
    ) {
        let mut queued = 0;
        for (lane, page) in pages {
            if self.is_wanted() {
                self.route(lane, &page, effects);
            }
            match page.is_held() {
                true => queued += page.bytes,
                false => effects.freed.push(Stored::Memory(page)),
            }
        }
        self.budget.settle(granted, (before, after), queued, effects.now);
        if granted > 0 {
            self.written_at = effects.now;
            self.writes += 1;
            if self.budget.has_half_built() {
                for lane in self.listening_lanes.drain(..) {
                    self.lanes[lane].listening = false;
                    effects.wakers.append(&mut self.lanes[lane].wakers);
                }
            }
        }
        self.resume_writers(effects);
    }

    fn route(&mut self, lane: usize, page: &Arc<Page>, effects: &mut Effects) {
        self.pages_in += 1;
        self.rows_in += page.batch.num_rows() as u64;
        self.bytes_in += page.bytes as u64;
        let lanes = match self.routing {
            Routing::Single | Routing::Hash | Routing::ByNumber => &mut self.lanes[lane..=lane],
            Routing::Broadcast | Routing::RoundRobin => &mut self.lanes[..],
        };
        for lane in lanes.iter_mut().filter(|lane| lane.status == Status::Open) {
            if self.routing != Routing::RoundRobin {
                lane.push(page.hold());
                effects.spill_wanted |= lane.spilling;
            }
            effects.wakers.append(&mut lane.wakers);
        }
        if self.routing == Routing::RoundRobin {
            self.unclaimed.push_back(page.hold());
        }
    }

    pub fn finish_writer(&mut self, effects: &mut Effects) -> Result<()> {
        self.check()?;
        self.finished_writers += 1;
        self.written_at = effects.now;
        if self.finished_writers == self.writers {
            self.phase = Phase::Sealed;
            self.budget.end_writing();
            self.lanes.iter_mut().for_each(|lane| effects.wakers.append(&mut lane.wakers));
        }
        Ok(())
    }

    pub fn fail(&mut self, error: Error, effects: &mut Effects) {
        if self.check().is_ok() {
            self.phase = Phase::Failed(error);
            (0..self.lanes.len()).for_each(|lane| self.empty_lane(lane, effects));
            self.stop_writers(effects);
        }
    }

    fn stop_writers(&mut self, effects: &mut Effects) {
        while let Some(entry) = self.unclaimed.pop_front() {
            self.free(entry.stored, effects);
        }
        self.budget.end_writing();
        effects.wakers.append(&mut self.suspended_writers);
        effects.wakers.append(&mut self.watchers);
        effects.spill_wanted = true;
    }

    fn empty_lane(&mut self, lane: usize, effects: &mut Effects) {
        while let Some(stored) = self.lanes[lane].pop() {
            self.free(stored, effects);
        }
        let lane = &mut self.lanes[lane];
        lane.unacknowledged_bytes = 0;
        lane.starved_since = None;
        effects.wakers.append(&mut lane.wakers);
    }

    fn free(&mut self, stored: Stored, effects: &mut Effects) {
        self.budget.release(stored.let_go(), effects.now);
        effects.freed.push(stored);
        self.resume_writers(effects);
    }

    fn resume_writers(&mut self, effects: &mut Effects) {
        if self.budget.has_room() {
            effects.wakers.append(&mut self.suspended_writers);
        }
    }

    pub fn stats(&mut self, now: Instant) -> BufferStats {
        let error = self.check().err();
        let backpressured = !self.suspended_writers.is_empty();
        let unclaimed_rows: u64 = self.unclaimed.iter().map(|entry| entry.rows).sum();
        let unclaimed_bytes: usize = self.unclaimed.iter().map(|entry| entry.bytes).sum();
        let lane_stats = |(index, lane): (usize, &Lane)| {
            let mut counts = lane.counts.clone();
            if index == 0 {
                counts.rows_in += unclaimed_rows;
                counts.buffered_bytes += unclaimed_bytes;
            }
            let state = match lane.status {
                Status::Consumed => LaneState::Finished,
                Status::Left => LaneState::Left,
                Status::Open if error.is_some() => LaneState::Failed,
                Status::Open if counts.spilled_bytes > 0 && !self.retain => LaneState::Spilling,
                Status::Open if backpressured && counts.buffered_bytes > 0 => {
                    LaneState::Backpressured
                }
                Status::Open if counts.readers > 0 => LaneState::Flowing,
                Status::Open => LaneState::Waiting,
            };
            LaneStats { state, idle: now.saturating_duration_since(lane.active_at), ..counts }
        };
        BufferStats {
            lanes: self.lanes.iter().enumerate().map(lane_stats).collect(),
            limit_bytes: self.budget.limit_bytes,
            buffered_bytes: self.budget.held_bytes(),
            peak_bytes: self.budget.peak_bytes,
            fill: self.budget.fill(now),
            rows_in: self.rows_in,
            pages_in: self.pages_in,
            bytes_in: self.bytes_in,
            backpressured,
            sealed: self.finished_writers == self.writers,
            since_write: now.saturating_duration_since(self.written_at),
            error,
        }
    }
}
