//! The homes that a node has. Tasks find one by its id, and readers by its name.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::home::Home;
use crate::protocol::{HomeSpec, Link};
use crate::{Error, Result};

#[derive(Default)]
pub(crate) struct NodeHomes {
    known: Mutex<Known>,
    was_used: AtomicBool,
}

#[derive(Default)]
struct Known {
    by_id: HashMap<u64, Arc<Home>>,
    /// In lower case.
    by_name: HashMap<String, Arc<Home>>,
}

impl NodeHomes {
    /// A worker gives its link to the coordinator.
    pub fn open(&self, spec: HomeSpec, coordinator: Option<Arc<Link>>) -> Arc<Home> {
        let home = Arc::new(Home::new(spec, coordinator));
        let mut known = self.known.lock();
        known.by_id.insert(home.spec.id, Arc::clone(&home));
        known.by_name.insert(home.spec.name.to_lowercase(), Arc::clone(&home));
        self.was_used.store(true, Relaxed);
        home
    }

    pub fn get(&self, id: u64) -> Result<Arc<Home>> {
        let gone = || {
            Error::conflict(
                "it has been dropped or has expired since the statement, or its view, was planned",
            )
        };
        self.known.lock().by_id.get(&id).cloned().ok_or_else(gone)
    }

    pub fn named(&self, name: &str) -> Option<Arc<Home>> {
        self.known.lock().by_name.get(&name.to_lowercase()).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Home>> {
        self.known.lock().by_id.values().cloned().collect()
    }

    /// Whether outside readers may ever have connected.
    pub fn was_used(&self) -> bool {
        self.was_used.load(Relaxed)
    }

    pub fn is_needed(&self) -> bool {
        self.all().iter().any(|home| home.is_needed())
    }

    pub fn close(&self, id: u64, reason: Error) {
        let mut known = self.known.lock();
        let Some(home) = known.by_id.remove(&id) else { return };
        // A newer home may have taken the name.
        known.by_name.retain(|_, named| named.spec.id != id);
        drop(known);
        home.close(reason);
    }

    pub fn close_all(&self, reason: &Error) {
        self.all().iter().for_each(|home| self.close(home.spec.id, reason.clone()));
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        let buffers = self.all().into_iter().filter_map(|home| home.buffer().ok());
        buffers.map(|buffer| buffer.stats().buffered_bytes).sum()
    }
}
