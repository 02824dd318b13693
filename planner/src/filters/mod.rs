//! Runtime filters: what a join's build side holds, sent to the scans below its probe side.
//!
//! A filter is only ever a saving. It may let any row through, it applies once every task that
//! builds it has reported, and the join above still decides.

mod apply;
mod collect;
mod key_filter;
mod probe;
mod trace;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub(crate) use self::apply::FilteredScan;
pub(crate) use self::collect::Collector;
pub use self::key_filter::KeyFilter;
pub(crate) use self::trace::insert;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct FilterSpec {
    pub id: usize,
    /// For integer keys that lie close together: a bitmap of this many bits tells them all apart.
    pub exact_bits: Option<u64>,
    /// The estimated distinct values of the key, before any filter.
    pub key_values: u64,
}

/// The finished filters of one attempt at a query, on one node.
#[derive(Debug, Default)]
pub struct FilterBoard(Mutex<HashMap<usize, watch::Sender<Option<Arc<KeyFilter>>>>>);

impl FilterBoard {
    pub fn post(&self, id: usize, filter: KeyFilter) {
        self.0.lock().entry(id).or_default().send_replace(Some(Arc::new(filter)));
    }

    fn watch(&self, id: usize) -> watch::Receiver<Option<Arc<KeyFilter>>> {
        self.0.lock().entry(id).or_default().subscribe()
    }
}
