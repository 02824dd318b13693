//! Lets a limited number of queries run, whole, and the next ones wait their turn.
//!
//! A query enters the queue, and [`Admission::decide`] later gives it a slot or refuses it. It keeps
//! the slot through all of its phases and attempts, until it leaves.
//!
//! What a query needs is not known before it runs. So one that finds no memory beside others goes back to the
//! head of the queue, and next runs among half as many. One that waits for its client holds nobody up, unless
//! all slots are taken and memory is short.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::protocol::QueryId;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub max_queries: usize,
    pub max_queued: usize,
    pub queue_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_queries: 16, max_queued: 1000, queue_timeout: Duration::from_secs(300) }
    }
}

pub(crate) struct Admission {
    limits: Limits,
    running: BTreeMap<QueryId, Slot>,
    /// The next to run first.
    queue: VecDeque<Waiting>,
    is_closed: bool,
    pub(super) is_memory_short: bool,
}

struct Slot {
    /// The most queries that may be at work while it is, itself included.
    room_for: usize,
    /// The most that have been.
    most_at_work: usize,
    is_stalled: bool,
}

#[derive(Clone, Copy)]
struct Waiting {
    query: QueryId,
    came: Instant,
    room_for: usize,
}

impl Admission {
    pub(super) fn new(mut limits: Limits) -> Self {
        limits.max_queries = limits.max_queries.max(1);
        Self {
            limits,
            running: BTreeMap::new(),
            queue: VecDeque::new(),
            is_closed: false,
            is_memory_short: false,
        }
    }

    pub(super) fn enqueue(&mut self, query: QueryId, now: Instant) {
        self.queue.push_back(Waiting { query, came: now, room_for: usize::MAX });
    }

    /// For a query that has run out of memory. `false` if less company could not help it.
    pub(super) fn requeue(&mut self, query: QueryId, now: Instant) -> bool {
        let room_for =
            self.running.get(&query).map_or(0, |slot| slot.most_at_work.min(slot.room_for) / 2);
        if room_for > 0 {
            self.running.remove(&query);
            self.queue.push_front(Waiting { query, came: now, room_for });
        }
        room_for > 0
    }

    pub(super) fn set_stalled(&mut self, query: QueryId, is_stalled: bool) {
        self.running.entry(query).and_modify(|slot| slot.is_stalled = is_stalled);
    }

    /// Gives up the query's slot, or its place in the queue.
    pub(super) fn leave(&mut self, query: QueryId) {
        if self.running.remove(&query).is_none() {
            self.queue.retain(|other| other.query != query);
        }
    }

    pub(super) fn close(&mut self) {
        self.is_closed = true;
    }

    fn at_work(&self) -> impl Iterator<Item = &Slot> {
        self.running.values().filter(|slot| !slot.is_stalled)
    }

    fn has_free_slot(&self) -> bool {
        let taken = if self.is_memory_short { self.running.len() } else { self.at_work().count() };
        taken < self.limits.max_queries
    }

    fn has_room(&self, room_for: usize) -> bool {
        self.at_work().count() < self.at_work().map(|slot| slot.room_for).fold(room_for, usize::min)
    }

    fn admit(&mut self, query: QueryId, room_for: usize) {
        self.running.insert(query, Slot { room_for, most_at_work: 0, is_stalled: false });
        let at_work = self.at_work().count();
        self.running
            .values_mut()
            .for_each(|slot| slot.most_at_work = slot.most_at_work.max(at_work));
    }

    /// The queries that leave the queue now: with a slot, or else with the reason why not.
    pub(super) fn decide(&mut self, now: Instant) -> Vec<(QueryId, Result<()>)> {
        let Limits { max_queries, max_queued, queue_timeout } = self.limits;
        let mut decided = Vec::new();
        while let Some(&Waiting { query, came, room_for }) = self.queue.front() {
            let verdict = if self.is_closed && room_for == usize::MAX {
                Err(Error::stopping())
            } else if self.has_free_slot() && self.has_room(room_for) {
                self.admit(query, room_for);
                Ok(())
            } else if now.saturating_duration_since(came) >= queue_timeout {
                let behind = self.obstacle();
                Err(Error::exhausted(format!(
                    "the query timed out after {queue_timeout:?} in the queue (--queue-timeout), behind {behind}"
                )))
            } else {
                break;
            };
            self.queue.pop_front();
            decided.push((query, verdict));
        }
        // Those that were sent back have been accepted once, and stay.
        let sent_back = self.queue.iter().take_while(|it| it.room_for < usize::MAX).count();
        for Waiting { query, .. } in
            self.queue.drain(max_queued.clamp(sent_back, self.queue.len())..)
        {
            let full = format!(
                "the queue is full: {max_queries} queries run (--max-queries) and {max_queued} wait \
                 (--max-queued)"
            );
            decided.push((query, Err(Error::exhausted(full))));
        }
        decided
    }

    /// What the head of the queue waits behind.
    fn obstacle(&self) -> String {
        match self.has_free_slot() {
            true => "queries that need the memory (--memory-limit)".to_owned(),
            false => format!("{} that run (--max-queries)", self.limits.max_queries),
        }
    }

    pub(super) fn why_waiting(&self, query: QueryId) -> Option<String> {
        const NAMED: usize = 4;
        let place = 1 + self.queue.iter().position(|waiting| waiting.query == query)?;
        let counts = |slot: &Slot| !slot.is_stalled || self.is_memory_short;
        let holders = self.running.iter().filter(|(_, slot)| counts(slot));
        let mut holders: Vec<_> = holders.take(NAMED + 1).map(|(id, _)| id.to_string()).collect();
        holders.iter_mut().skip(NAMED).for_each(|more| *more = "...".to_owned());
        Some(format!(
            "it is number {place} of {} in the queue, behind {}: {}",
            self.queue.len(),
            self.obstacle(),
            holders.join(", "),
        ))
    }

    /// Whether a query that came now would be refused for want of room.
    pub fn is_full(&self) -> bool {
        !self.has_free_slot() && self.queued() >= self.limits.max_queued
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    pub fn check_open(&self) -> Result<()> {
        if self.is_closed { Err(Error::stopping()) } else { Ok(()) }
    }
}
