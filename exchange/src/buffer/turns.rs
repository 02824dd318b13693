//! When a writer passes up its turn on a core, so that its pages are taken while they are in the cache.
//!
//! A writer that finds much queued for the network yields, for as long as that makes pages move.

use std::future::poll_fn;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;

use tokio::runtime::{self, Handle};

/// With more than this waiting for the network, a writer lets the tasks that send it go first.
const BACKLOG_BYTES: usize = 1 << 20;
/// After so many turns in a row in which no page moved, the readers lack something other than a core.
/// A busy tokio runtime looks at its sockets once in 61.
const IDLE_TURNS: usize = 64;
/// For each lane beyond the first, the most turns that a writer passes up at a time.
const TURNS_PER_LANE: usize = 4;

/// What a buffer's writers know of the tasks that send its pages.
#[derive(Debug, Default)]
pub(super) struct Senders {
    runtime: OnceLock<runtime::Id>,
    pages_taken: AtomicUsize,
}

impl Senders {
    /// A task of the current runtime has taken a page.
    pub fn took_page(&self) {
        if let Ok(handle) = Handle::try_current() {
            self.runtime.get_or_init(|| handle.id());
        }
        self.pages_taken.fetch_add(1, Relaxed);
    }

    /// A writer is one task against one sender for each lane. Where they compete for the threads of
    /// one runtime, equal turns would keep the buffer full, and send every page cold. Senders that have
    /// not come yet may be waiting for the same threads.
    pub async fn let_in(&self, lanes: usize, queued_bytes: impl Fn() -> usize) {
        let is_here = |id| Handle::try_current().is_ok_and(|handle| handle.id() == id);
        if !self.runtime.get().copied().is_none_or(is_here) {
            return;
        }
        let mut before = None;
        let mut idle_turns = 0;
        for _ in 0..TURNS_PER_LANE * (lanes - 1) {
            let now = (queued_bytes(), self.pages_taken.load(Relaxed));
            idle_turns = if before.replace(now) == Some(now) { idle_turns + 1 } else { 0 };
            if now.0 <= BACKLOG_BYTES || idle_turns == IDLE_TURNS {
                break;
            }
            give_way().await;
        }
    }
}

/// Lets the other tasks on this thread run. Unlike tokio's `yield_now` it wakes the task at once, so
/// the writer is never seen as waiting for room.
pub(super) async fn give_way() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    fn turns(senders: &Senders, queued_bytes: usize, between: impl Fn()) -> usize {
        let mut wait = pin!(senders.let_in(64, || queued_bytes));
        let mut is_pending =
            || wait.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending();
        std::iter::from_fn(|| is_pending().then(&between)).count()
    }

    #[test]
    fn a_writer_gives_way_only_to_senders_that_can_use_its_turn() {
        let [own, other] =
            [(); 2].map(|()| runtime::Builder::new_current_thread().build().unwrap());
        let senders = Senders::default();
        let _entered = own.enter();
        let much = BACKLOG_BYTES + 1;
        assert_eq!(turns(&senders, much, || ()), IDLE_TURNS, "nobody reads yet");
        senders.took_page();
        assert_eq!(turns(&senders, much, || senders.took_page()), 63 * TURNS_PER_LANE);
        assert_eq!(turns(&senders, much, || ()), IDLE_TURNS, "the readers are stalled");
        assert_eq!(turns(&senders, BACKLOG_BYTES, || senders.took_page()), 0);
        let _entered = other.enter();
        assert_eq!(turns(&senders, much, || senders.took_page()), 0, "they have other threads");
    }
}
