//! Lets a batch of updates fail as a whole.
//!
//! Each update of the batch changes its table at once, so that the next one sees it. The table's rows from
//! before the first are kept here, and no other change is let in until the batch has ended.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::catalog::MemTable;
use datafusion::datasource::memory::PartitionData;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::future::join_all;
use tokio::sync::{Mutex, MutexGuard};

use crate::{Error, Result};

/// Held by a change of a table's rows, or by a batch of them.
pub(super) static CHANGING: Mutex<()> = Mutex::const_new(());

#[derive(Default)]
pub(super) struct Undo(Mutex<Batch>);

#[derive(Default)]
pub(super) struct Batch {
    has_ended: bool,
    alone: Option<MutexGuard<'static, ()>>,
    before: Vec<Before>,
}

struct Before {
    partitions: Vec<PartitionData>,
    rows: Vec<Vec<RecordBatch>>,
    memory: Arc<MemoryReservation>,
    bytes: usize,
}

impl Undo {
    /// To be held while `table` is changed.
    pub async fn before_changing(
        &self,
        table: &MemTable,
        memory: &Arc<MemoryReservation>,
    ) -> Result<MutexGuard<'_, Batch>> {
        let mut batch = self.0.lock().await;
        if batch.has_ended {
            return Err(Error::cancelled("the client left before the end"));
        } else if batch.alone.is_none() {
            batch.alone = Some(CHANGING.lock().await);
        }
        if !batch.before.iter().any(|before| Arc::ptr_eq(&before.memory, memory)) {
            let rows = join_all(
                table.batches.iter().map(async |partition| partition.read().await.clone()),
            )
            .await;
            batch.before.push(Before {
                partitions: table.batches.clone(),
                rows,
                memory: Arc::clone(memory),
                bytes: memory.size(),
            });
        }
        Ok(batch)
    }

    pub async fn end(&self, keeps_changes: bool) {
        let mut batch = self.0.lock().await;
        batch.has_ended = true;
        for before in batch.before.iter().filter(|_| !keeps_changes) {
            let locked =
                join_all(before.partitions.iter().map(|partition| partition.write())).await;
            locked.into_iter().zip(&before.rows).for_each(|(mut now, rows)| now.clone_from(rows));
            before.memory.resize(before.bytes);
        }
        batch.before.clear();
        batch.alone = None;
    }
}

/// Undoes a batch whose client has left.
#[derive(Default)]
pub(super) struct UndoOnDrop(Arc<Undo>);

impl UndoOnDrop {
    pub fn shared(&self) -> Arc<Undo> {
        Arc::clone(&self.0)
    }
}

impl Drop for UndoOnDrop {
    fn drop(&mut self) {
        let undo = self.shared();
        tokio::spawn(async move { undo.end(false).await });
    }
}
