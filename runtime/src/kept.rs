//! The rows of a query's shared subplans that one node holds from phase to phase.
//!
//! Each driver that makes them leaves one [`Part`]: as much as its share of memory allows, and the rest
//! in a spill file. Its last reader frees the memory as it goes, and all else is freed when the node drops
//! the store, at the query's end.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::execution::SpillFile;
use datafusion::execution::memory_pool::MemoryReservation;
use flightx_exchange::kernel::retained_bytes;
use parking_lot::Mutex;

use crate::filters::FilterBoard;

#[derive(Debug, Default)]
pub struct KeptStore {
    /// By subplan and task.
    parts: Mutex<HashMap<(usize, usize), Parts>>,
    /// Under task retry a node is sent each runtime filter once, for all the tasks that it will run.
    pub filters: Arc<FilterBoard>,
}

/// One from each driver of a task.
type Parts = Vec<Arc<Part>>;

pub(crate) struct Part {
    pub batches: Mutex<Vec<RecordBatch>>,
    pub file: Option<Arc<dyn SpillFile>>,
    pub memory: MemoryReservation,
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} batches", self.batches.lock().len())
    }
}

impl Part {
    /// Those of its batches that are in memory.
    pub fn read(self: Arc<Self>, is_last_read: bool) -> impl Iterator<Item = RecordBatch> {
        let batches = match is_last_read {
            true => std::mem::take(&mut *self.batches.lock()),
            false => self.batches.lock().clone(),
        };
        batches.into_iter().inspect(move |batch| {
            if is_last_read {
                self.memory.shrink(retained_bytes(batch));
            }
        })
    }
}

impl KeptStore {
    pub(crate) fn add(&self, subplan: usize, task: usize, part: Part) {
        self.parts.lock().entry((subplan, task)).or_default().push(Arc::new(part));
    }

    /// `None` if that task did not run here.
    pub(crate) fn parts(&self, subplan: usize, task: usize) -> Option<Parts> {
        self.parts.lock().get(&(subplan, task)).cloned()
    }
}
