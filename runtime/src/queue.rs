//! The work that a task has been handed for one input, and has not begun: splits, or pages of the spool.
//!
//! Its drivers take from it in turn. When it runs low it asks the scheduler for more, once, so the
//! answer can come while the drivers still have work. An empty queue means "wait", and only a batch
//! that is marked as the last makes it mean "done".

use std::collections::VecDeque;
use std::fmt;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub(crate) struct Queue<T> {
    ask: Box<dyn Fn() + Send + Sync>,
    /// With this many items left, or fewer, it asks for more.
    low_water: usize,
    state: Mutex<State<T>>,
    arrived: Notify,
}

struct State<T> {
    items: VecDeque<T>,
    supply: Supply,
}

impl<T> fmt::Debug for Queue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Supply {
    /// A batch is on its way.
    Asked,
    MayAsk,
    Ended,
}

impl<T> Queue<T> {
    pub fn new(low_water: usize, ask: impl Fn() + Send + Sync + 'static) -> Self {
        // The first batch comes unasked.
        let state = Mutex::new(State { items: VecDeque::new(), supply: Supply::Asked });
        Self { ask: Box::new(ask), low_water, state, arrived: Notify::new() }
    }

    pub fn add(&self, items: Vec<T>, is_last: bool) {
        let mut state = self.state.lock();
        state.items.extend(items);
        state.supply = if is_last { Supply::Ended } else { Supply::MayAsk };
        drop(state);
        self.arrived.notify_waiters();
    }

    /// `None` once there are no more. If cancelled, it has taken nothing.
    pub async fn next(&self) -> Option<T> {
        loop {
            // Made before the look, so that a batch which comes in between still wakes it.
            let arrived = self.arrived.notified();
            let (item, supply) = self.take();
            if item.is_some() || supply == Supply::Ended {
                return item;
            }
            arrived.await;
        }
    }

    fn take(&self) -> (Option<T>, Supply) {
        let mut state = self.state.lock();
        let item = state.items.pop_front();
        let supply = state.supply;
        if supply == Supply::MayAsk && state.items.len() <= self.low_water {
            state.supply = Supply::Asked;
            drop(state);
            (self.ask)();
        }
        (item, supply)
    }
}
