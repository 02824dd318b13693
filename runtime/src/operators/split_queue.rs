//! The splits that a task has been handed for one scan, and has not begun.
//!
//! Its drivers take from it in turn. When it runs low it asks the scheduler for more, once, so the
//! answer can come while the drivers still have work. An empty queue means "wait", and only a batch
//! that is marked as the last makes it mean "done".

use std::collections::VecDeque;
use std::sync::Arc;

use flightx_planner::plan::SplitBatch;
use flightx_tables::Split;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::resources::Host;

#[derive(Debug)]
pub(super) struct SplitQueue {
    host: Arc<dyn Host>,
    scan: usize,
    /// With this many splits left, or fewer, it asks for more.
    low_water: usize,
    state: Mutex<State>,
    arrived: Notify,
}

#[derive(Debug)]
struct State {
    splits: VecDeque<Split>,
    supply: Supply,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Supply {
    /// A batch is on its way.
    Asked,
    MayAsk,
    Ended,
}

impl SplitQueue {
    pub fn new(host: Arc<dyn Host>, scan: usize, drivers: usize) -> Self {
        // The first batch comes unasked.
        let state = Mutex::new(State { splits: VecDeque::new(), supply: Supply::Asked });
        Self { host, scan, low_water: drivers / 2, state, arrived: Notify::new() }
    }

    pub fn add(&self, batch: SplitBatch) {
        let mut state = self.state.lock();
        state.splits.extend(batch.splits);
        state.supply = if batch.is_last { Supply::Ended } else { Supply::MayAsk };
        drop(state);
        self.arrived.notify_waiters();
    }

    /// `None` once the scan has no more. If cancelled, it has taken nothing.
    pub async fn next(&self) -> Option<Split> {
        loop {
            // Made before the look, so that a batch which comes in between still wakes it.
            let arrived = self.arrived.notified();
            let (split, supply) = self.take();
            if split.is_some() || supply == Supply::Ended {
                return split;
            }
            arrived.await;
        }
    }

    fn take(&self) -> (Option<Split>, Supply) {
        let mut state = self.state.lock();
        let split = state.splits.pop_front();
        let supply = state.supply;
        if supply == Supply::MayAsk && state.splits.len() <= self.low_water {
            state.supply = Supply::Asked;
            drop(state);
            self.host.want_splits(self.scan);
        }
        (split, supply)
    }
}
