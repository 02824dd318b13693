//! Where a node's scans find the filters that have arrived.
//!
//! A scan may look before its filter comes, or after. Either way it gets it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::key_filter::KeyFilter;

/// The finished filters of one phase, on one node.
#[derive(Debug, Default)]
pub struct FilterBoard(Mutex<HashMap<usize, watch::Sender<Option<Arc<KeyFilter>>>>>);

impl FilterBoard {
    pub fn post(&self, id: usize, filter: KeyFilter) {
        self.0.lock().entry(id).or_default().send_replace(Some(Arc::new(filter)));
    }

    pub(super) fn watch(&self, id: usize) -> watch::Receiver<Option<Arc<KeyFilter>>> {
        self.0.lock().entry(id).or_default().subscribe()
    }
}
