//! Lets a limited number of queries run, whole, and the next ones wait their turn.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit, TryAcquireError};

use crate::node::stopping;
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
    slots: Semaphore,
    queued: AtomicUsize,
}

struct Queued<'a>(&'a AtomicUsize);

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Admission {
    pub fn new(mut limits: Limits) -> Self {
        limits.max_queries = limits.max_queries.clamp(1, Semaphore::MAX_PERMITS);
        Self { limits, slots: Semaphore::new(limits.max_queries), queued: AtomicUsize::new(0) }
    }

    /// Slots are given in the order they were asked for.
    pub async fn admit(&self) -> Result<SemaphorePermit<'_>> {
        match self.slots.try_acquire() {
            Ok(slot) => return Ok(slot),
            Err(TryAcquireError::Closed) => return Err(stopping()),
            Err(TryAcquireError::NoPermits) => {}
        }
        let Limits { max_queries, max_queued, queue_timeout } = self.limits;
        let (ahead, _queued) = (self.queued.fetch_add(1, Relaxed), Queued(&self.queued));
        if ahead >= max_queued {
            return Err(Error::exhausted(format!(
                "the queue is full: {max_queries} queries run (--max-queries) and {max_queued} wait \
                 (--max-queued)"
            )));
        }
        match tokio::time::timeout(queue_timeout, self.slots.acquire()).await {
            Ok(slot) => slot.map_err(|_| stopping()),
            Err(_) => Err(Error::exhausted(format!(
                "the query timed out after {queue_timeout:?} in the queue (--queue-timeout), behind \
                 {max_queries} that run (--max-queries)"
            ))),
        }
    }

    /// Whether a query that came now would be refused.
    pub fn is_full(&self) -> bool {
        self.slots.available_permits() == 0 && self.queued() >= self.limits.max_queued
    }

    pub fn running(&self) -> usize {
        self.limits.max_queries - self.slots.available_permits()
    }

    pub fn queued(&self) -> usize {
        self.queued.load(Relaxed)
    }

    pub fn close(&self) {
        self.slots.close();
    }

    pub fn check_open(&self) -> Result<()> {
        if self.slots.is_closed() { Err(stopping()) } else { Ok(()) }
    }
}
