//! A sort by one 128-bit number, such as a shuffle's fingerprint, that needs no merge while it fits in memory.
//!
//! It sorts an entry for each row (`entries`), and then picks the rows (`picking`). A wide batch is put in order
//! as it comes, so the picking reads it from front to back. What does not fit goes to disk (`runs`). From the
//! first key that is NULL on, DataFusion's sort gets the rows after all.

mod entries;
mod picking;
mod runs;

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, RecordBatch, UInt32Array,
};
use datafusion::arrow::compute::take_record_batch;
use datafusion::arrow::datatypes::{DataType, Decimal128Type};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, SpillMetrics,
};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, SpillManager};
use flightx_exchange::kernel::{compact, retained_bytes};
use flightx_planner::plan::{Plan, nullable};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use self::entries::{Entry, Keys, Sorted, Span};
use self::picking::Unpicked;
use self::runs::Runs;
use super::feed::{Feed, Rows};
use super::stand_in::{OwnWay, stand_in};
use crate::resources::TaskResources;

const KEY_TYPE: DataType = DataType::Decimal128(38, 0);
/// The more rows are picked at once, the longer is the stretch that is read from each batch that is in order.
const PICKED_IN_ORDER_BYTES: usize = 16 << 20;
/// A run is a file, and has at least so many small batches unless memory is refused.
const SHORTEST_RUN_BATCHES: usize = 8;
/// Picking from so few columns at random costs less than putting their batches in order.
const MOST_UNORDERED_COLUMNS: usize = 3;

/// `operator` itself, unless it is such a sort.
pub(crate) fn by_places(resources: &TaskResources, operator: Plan) -> Plan {
    let Some(planned) = operator.downcast_ref::<SortExec>() else { return operator };
    let [key] = &planned.expr()[..] else { return operator };
    let is_suitable = |column: &usize| {
        *planned.schema().field(*column).data_type() == KEY_TYPE
            && !key.options.descending
            && planned.fetch().is_none()
    };
    let Some(key) = key.expr.downcast_ref().map(Column::index).filter(is_suitable) else {
        return operator;
    };
    let way = KeySort {
        planned: planned.clone(),
        key,
        batch_rows: resources.batch_rows,
        small_batch_bytes: resources.setup.sizes.page_bytes / 2,
        crowded_bytes: resources.setup.sizes.memory_bytes / 4 * 3,
        metrics: ExecutionPlanMetricsSet::new(),
        usual_sorts: Mutex::default(),
    };
    stand_in(operator, way)
}

#[derive(Debug)]
struct KeySort {
    planned: SortExec,
    key: usize,
    batch_rows: usize,
    /// So much stays in a core's cache until the next operator has read it, and a merge can hold many.
    small_batch_bytes: usize,
    /// When the node holds more, the rest is left to the operators above: sorted rows cannot be given back.
    crowded_bytes: usize,
    metrics: ExecutionPlanMetricsSet,
    /// One for each driver whose rows went to DataFusion.
    usual_sorts: Mutex<Vec<Plan>>,
}

impl OwnWay for KeySort {
    fn open(self: Arc<Self>, partition: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let input = self.planned.input().execute(partition, Arc::clone(&context))?.boxed();
        Ok(stream::once(self.sort(input, partition, context)).try_flatten().boxed())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let mut all = self.metrics.clone_inner();
        for usual in self.usual_sorts.lock().iter().filter_map(|sort| sort.metrics()) {
            usual.iter().for_each(|metric| all.push(Arc::clone(metric)));
        }
        Some(all)
    }
}

impl KeySort {
    async fn sort(
        self: Arc<Self>,
        mut input: Rows,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<Rows> {
        let mut memory =
            MemoryConsumer::new("a sort").with_can_spill(true).register(context.memory_pool());
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let spills = SpillMetrics::new(&self.metrics, partition);
        let schema = nullable(&self.planned.schema());
        let mut runs = Runs::new(SpillManager::new(context.runtime_env(), spills, schema));
        let mut batches = Vec::new();
        let last = loop {
            let Some(batch) = input.try_next().await? else {
                break self.sorted(batches, memory, &metrics, !runs.is_empty()).await;
            };
            if batch.column(self.key).null_count() > 0 {
                let rest = stream::iter([Ok(batch)]).chain(input).boxed();
                break self.as_usual(batches, memory, rest, Arc::clone(&context))?;
            }
            let timer = metrics.elapsed_compute().timer();
            let batch = in_order(batch, self.key)?;
            timer.done();
            let bytes = charge(&batch);
            batches.push(batch);
            let is_crowded = context.memory_pool().reserved() + bytes > self.crowded_bytes
                && memory.size() >= SHORTEST_RUN_BATCHES * self.small_batch_bytes;
            if is_crowded || memory.try_grow(bytes).is_err() {
                // The last batch is in memory already, and is about to leave it.
                memory.grow(bytes);
                let run = self.sorted(std::mem::take(&mut batches), memory.take(), &metrics, true);
                runs.add(run.await).await?;
            }
        };
        if runs.is_empty() {
            return Ok(last);
        }
        runs.add(last).await?;
        runs.merged(self.planned.expr(), metrics, &context)
    }

    /// `memory` has the [`charge`] of each batch.
    async fn sorted(
        &self,
        batches: Vec<RecordBatch>,
        memory: MemoryReservation,
        metrics: &BaselineMetrics,
        is_run: bool,
    ) -> Rows {
        let metrics = if is_run { metrics.intermediate() } else { metrics.clone() };
        let schema = nullable(&self.planned.schema());
        let rows: usize = batches.iter().map(RecordBatch::num_rows).sum();
        let rows_in = |bytes: usize| bytes * rows / memory.size().max(1);
        let batch_rows = match schema.fields().len() > MOST_UNORDERED_COLUMNS && !is_run {
            true => rows_in(PICKED_IN_ORDER_BYTES.min(memory.size() / 16)).max(self.batch_rows),
            false => rows_in(self.small_batch_bytes).clamp(1, self.batch_rows),
        };
        let keys = Keys::of(&batches, self.key);
        if schema.fields().len() > 1 {
            let entries = keys.sorted_places(&metrics).await;
            let mut unpicked = Unpicked::new(batches, memory);
            return in_batches(entries, batch_rows, metrics, move |entries| unpicked.pick(entries));
        }
        let span = keys.span;
        let entries = keys.sorted_whole(&metrics).await;
        memory.shrink(batches.iter().map(retained_bytes).sum());
        in_batches(entries, batch_rows, metrics, move |entries| {
            let _held = &memory;
            let keys = Decimal128Array::from_iter_values(entries.iter().map(|it| span.key(it)));
            let keys: ArrayRef = Arc::new(keys.with_data_type(KEY_TYPE));
            Ok(RecordBatch::try_new(Arc::clone(&schema), vec![keys])?)
        })
    }

    /// DataFusion's sort asks for the memory anew, and spills what it does not get.
    fn as_usual(
        &self,
        batches: Vec<RecordBatch>,
        memory: MemoryReservation,
        rest: Rows,
        context: Arc<TaskContext>,
    ) -> Result<Rows> {
        let released = batches.into_iter().map(move |batch| {
            memory.shrink(charge(&batch));
            Ok(batch)
        });
        let rows = Feed::of(&self.planned.schema(), stream::iter(released).chain(rest).boxed());
        let usual: Plan = Arc::new(SortExec::new(self.planned.expr().clone(), rows));
        self.usual_sorts.lock().push(Arc::clone(&usual));
        Ok(usual.execute(0, context)?.boxed())
    }
}

fn charge(batch: &RecordBatch) -> usize {
    retained_bytes(batch) + batch.num_rows() * size_of::<Entry>()
}

fn in_batches(
    mut entries: Sorted,
    batch_rows: usize,
    metrics: BaselineMetrics,
    mut batch_of: impl FnMut(&[Entry]) -> Result<RecordBatch> + Send + 'static,
) -> Rows {
    let mut some = Vec::new();
    let batches = std::iter::from_fn(move || {
        let _timer = metrics.elapsed_compute().timer();
        some.clear();
        some.extend(entries.by_ref().take(batch_rows));
        metrics.record_output(some.len());
        (!some.is_empty()).then(|| batch_of(&some))
    });
    stream::iter(batches).boxed()
}

/// Only roughly in order, which is all that the caches need.
fn in_order(batch: RecordBatch, key: usize) -> Result<RecordBatch> {
    if batch.num_columns() <= MOST_UNORDERED_COLUMNS {
        return Ok(batch);
    }
    let keys = batch.column(key).as_primitive::<Decimal128Type>().values();
    let span = Span::of(keys.iter());
    let entry = |(row, key): (u32, &i128)| {
        span.entry(*key).start >> u32::BITS << u32::BITS | u64::from(row)
    };
    let mut entries: Vec<_> = (0..).zip(keys).map(entry).collect();
    entries.sort_unstable();
    let rows = UInt32Array::from_iter_values(entries.into_iter().map(|entry| entry as u32));
    Ok(compact(&take_record_batch(&batch, &rows)?)?)
}
