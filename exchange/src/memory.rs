//! How buffers and clients draw on memory that they share with an engine's operators.
//!
//! The engine implements [`MemoryPool`], and each user holds a `Reservation` that gives its bytes back on drop.

use std::fmt::Debug;
use std::sync::Arc;

use crate::{Error, ErrorKind, Result};

/// A budget shared with the rest of the process.
///
/// A buffer reserves one page per writer when it is built, and a client one page per remote source.
/// After that a refusal only means "full", so nothing ever waits on the pool.
pub trait MemoryPool: Debug + Send + Sync {
    /// Takes `bytes` from the pool, or returns false and takes nothing.
    fn try_grow(&self, bytes: usize) -> bool;

    /// Gives back bytes that `try_grow` took.
    fn shrink(&self, bytes: usize);
}

/// Bytes taken from a pool, which return to it on drop. Without a pool, growth always succeeds.
#[derive(Debug)]
pub(crate) struct Reservation {
    pool: Option<Arc<dyn MemoryPool>>,
    bytes: usize,
}

impl Reservation {
    /// Reserves the least that `owner` needs to make progress.
    pub fn new(pool: Option<Arc<dyn MemoryPool>>, bytes: usize, owner: &str) -> Result<Self> {
        let mut reservation = Self { pool, bytes: 0 };
        if !reservation.grow_to(bytes) {
            let message = format!("the memory limit leaves no room for {owner} ({bytes} bytes)");
            return Err(Error::new(ErrorKind::Exhausted, message));
        }
        Ok(reservation)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn grow_to(&mut self, bytes: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        let granted = more == 0 || self.pool.as_ref().is_none_or(|pool| pool.try_grow(more));
        if granted {
            self.bytes += more;
        }
        granted
    }

    pub fn shrink_to(&mut self, bytes: usize) {
        let less = self.bytes.saturating_sub(bytes);
        if let Some(pool) = self.pool.as_ref().filter(|_| less > 0) {
            pool.shrink(less);
        }
        self.bytes -= less;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
