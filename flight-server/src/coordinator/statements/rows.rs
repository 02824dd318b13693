//! INSERT, UPDATE and DELETE on the tables in the coordinator's memory.
//!
//! DataFusion makes each change to a copy, which shares the rows that stay. The copy takes the table's place
//! only if it fits into memory and breaks no key, so a change that fails leaves the table as it was.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::catalog::{MemTable, TableProvider};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{DmlStatement, LogicalPlan, WriteOp};
use datafusion::physical_plan::collect;
use flightx_exchange::kernel::retained_bytes;
use flightx_functions::Scope;
use futures::future::join_all;

use super::keys;
use super::undo::{CHANGING, Undo};
use crate::Result;
use crate::coordinator::catalog::Catalog;

/// An UPDATE takes about this much of the table at a time, so that its growth is noticed early.
const RUN_BYTES: usize = 1 << 20;

/// Makes the change, whose input must need no worker, and returns its count of rows.
pub(super) async fn change(
    state: &SessionState,
    catalog: &Catalog,
    change: DmlStatement,
    undo: Option<&Undo>,
) -> Result<u64> {
    let provider = source_as_provider(&change.target)?;
    let (Some(table), Some(memory)) =
        (provider.downcast_ref::<MemTable>(), catalog.memory_of(&provider))
    else {
        return run(state, change).await;
    };
    let _one_at_a_time = match undo {
        Some(undo) => (Some(undo.before_changing(table, &memory).await?), None),
        None => (None, Some(CHANGING.lock().await)),
    };
    let mut partitions = Vec::new();
    for partition in &table.batches {
        partitions.push(partition.read().await.clone());
    }
    let mut copy = Copy { state, change: &change, table, growth: memory.new_empty(), rows: 0 };
    let is_insert = matches!(change.op, WriteOp::Insert(_));
    if is_insert && change.op != WriteOp::Insert(InsertOp::Append) {
        partitions.iter_mut().for_each(Vec::clear);
    }
    if let Some(last) = partitions.last_mut().filter(|_| is_insert) {
        last.extend(copy.changed(Vec::new()).await?);
    } else {
        for partition in &mut partitions {
            for run in runs(std::mem::take(partition)) {
                partition.extend(copy.changed(run).await?);
            }
        }
    }
    if let Some(keys) = table.constraints().filter(|keys| !keys.is_empty()) {
        keys::check(keys, &table.schema(), &partitions.concat())?;
    }
    // Nothing waits after this, so a cancellation finds the table whole.
    let locked = join_all(table.batches.iter().map(|partition| partition.write())).await;
    let grown_bytes = copy.growth.free();
    memory.resize(if change.op == WriteOp::Insert(InsertOp::Append) {
        memory.size() + grown_bytes
    } else {
        bytes_of(partitions.iter().flatten())
    });
    for (mut old, new) in locked.into_iter().zip(partitions) {
        *old = new;
    }
    Ok(copy.rows)
}

struct Copy<'a> {
    state: &'a SessionState,
    change: &'a DmlStatement,
    table: &'a MemTable,
    growth: MemoryReservation,
    rows: u64,
}

impl Copy<'_> {
    /// What becomes of a table that has only `batches`.
    async fn changed(&mut self, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
        Scope::check()?;
        let before = bytes_of(&batches);
        // `try_new` would refuse the batches that an INSERT has left, which may call any column nullable.
        let part = Arc::new(MemTable::try_new(self.table.schema(), vec![Vec::new()])?);
        *part.batches[0].write().await = batches;
        let change =
            DmlStatement { target: provider_as_source(part.clone()), ..self.change.clone() };
        self.rows += run(self.state, change).await?;
        let batches = std::mem::take(&mut *part.batches[0].write().await);
        if self.change.op != WriteOp::Delete {
            self.growth.try_grow(bytes_of(&batches).saturating_sub(before))?;
        }
        Ok(batches)
    }
}

fn bytes_of<'a>(batches: impl IntoIterator<Item = &'a RecordBatch>) -> usize {
    batches.into_iter().map(retained_bytes).sum()
}

/// There is always one, so that a change which is wrong is refused also for an empty table.
fn runs(batches: Vec<RecordBatch>) -> Vec<Vec<RecordBatch>> {
    let mut runs = Vec::new();
    let mut run = Vec::new();
    let mut bytes = 0;
    for batch in batches {
        if bytes >= RUN_BYTES {
            runs.push(std::mem::take(&mut run));
            bytes = 0;
        }
        bytes += retained_bytes(&batch);
        run.push(batch);
    }
    runs.push(run);
    runs
}

async fn run(state: &SessionState, change: DmlStatement) -> Result<u64> {
    let plan = state.query_planner().create_physical_plan(&LogicalPlan::Dml(change), state).await?;
    let pages = collect(plan, state.task_ctx()).await?;
    let counts =
        pages.iter().filter_map(|page| page.columns().first()?.as_primitive_opt::<UInt64Type>());
    Ok(counts.flatten().flatten().sum())
}
