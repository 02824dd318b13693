//! Lets a limited number of queries run, whole, and the next ones wait their turn.
//!
//! A query enters the queue, and [`Admission::decide`] later gives it a slot or refuses it. It keeps
//! the slot through all of its phases and attempts, until it leaves.

use std::collections::{BTreeSet, VecDeque};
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
    running: BTreeSet<QueryId>,
    /// Oldest first, each with when it came.
    queue: VecDeque<(QueryId, Instant)>,
    is_closed: bool,
}

impl Admission {
    pub(super) fn new(mut limits: Limits) -> Self {
        limits.max_queries = limits.max_queries.max(1);
        Self { limits, running: BTreeSet::new(), queue: VecDeque::new(), is_closed: false }
    }

    pub(super) fn enqueue(&mut self, query: QueryId, now: Instant) {
        self.queue.push_back((query, now));
    }

    /// Gives up the query's slot, or its place in the queue.
    pub(super) fn leave(&mut self, query: QueryId) {
        if !self.running.remove(&query) {
            self.queue.retain(|(other, _)| *other != query);
        }
    }

    pub(super) fn close(&mut self) {
        self.is_closed = true;
    }

    /// The queries that leave the queue now: with a slot, or else with the reason why not.
    pub(super) fn decide(&mut self, now: Instant) -> Vec<(QueryId, Result<()>)> {
        let Limits { max_queries, max_queued, queue_timeout } = self.limits;
        let mut decided = Vec::new();
        while let Some(&(query, came)) = self.queue.front() {
            let verdict = if self.is_closed {
                Err(Error::stopping())
            } else if self.running.len() < max_queries {
                self.running.insert(query);
                Ok(())
            } else if now.saturating_duration_since(came) >= queue_timeout {
                Err(Error::exhausted(format!(
                    "the query timed out after {queue_timeout:?} in the queue (--queue-timeout), \
                     behind {max_queries} that run (--max-queries)"
                )))
            } else {
                break;
            };
            self.queue.pop_front();
            decided.push((query, verdict));
        }
        for (query, _) in self.queue.drain(max_queued.min(self.queue.len())..) {
            let full = format!(
                "the queue is full: {max_queries} queries run (--max-queries) and {max_queued} wait \
                 (--max-queued)"
            );
            decided.push((query, Err(Error::exhausted(full))));
        }
        decided
    }

    /// Whether a query that came now would be refused for want of room.
    pub fn is_full(&self) -> bool {
        self.running() >= self.limits.max_queries && self.queued() >= self.limits.max_queued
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
