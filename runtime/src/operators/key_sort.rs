//! A sort by one 128-bit number, such as a shuffle's fingerprint, that needs no merge.
//!
//! It sorts the places of all rows by their keys, and then picks the rows. A wide batch is put in order as it
//! comes, so the picking reads it from front to back. If the rows do not fit in memory, or a key is NULL,
//! DataFusion's sort gets them after all.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch, UInt32Array};
use datafusion::arrow::compute::{interleave_record_batch, take_record_batch};
use datafusion::arrow::datatypes::{DataType, Decimal128Type};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::sorts::sort::SortExec;
use flightx_exchange::kernel::{compact, retained_bytes};
use flightx_planner::plan::Plan;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::feed::{Feed, Rows};
use super::stand_in::{OwnWay, stand_in};
use crate::turns::give_way;

/// The places are first dealt into ranges of keys, each of which is then sorted within a core's cache.
const RANGE_BITS: u32 = 10;
/// The more rows are picked at once, the longer is the stretch that is read from each batch.
const PICKED_BYTES: usize = 16 << 20;
/// Picking from so few columns at random costs less than putting their batches in order.
const MOST_UNORDERED_COLUMNS: usize = 3;

/// `operator` itself, unless it is such a sort.
pub(crate) fn by_places(operator: Plan) -> Plan {
    let Some(planned) = operator.downcast_ref::<SortExec>() else { return operator };
    let [key] = &planned.expr()[..] else { return operator };
    let is_suitable = |column: &usize| {
        *planned.schema().field(*column).data_type() == DataType::Decimal128(38, 0)
            && !key.options.descending
            && planned.fetch().is_none()
    };
    let Some(key) = key.expr.downcast_ref().map(Column::index).filter(is_suitable) else {
        return operator;
    };
    let way = KeySort {
        planned: planned.clone(),
        key,
        metrics: ExecutionPlanMetricsSet::new(),
        usual_sorts: Mutex::default(),
    };
    stand_in(operator, way)
}

#[derive(Debug)]
struct KeySort {
    planned: SortExec,
    key: usize,
    metrics: ExecutionPlanMetricsSet,
    /// One for each driver whose rows went to DataFusion.
    usual_sorts: Mutex<Vec<Plan>>,
}

#[derive(Clone, Copy, Default)]
struct Place {
    key_start: u64,
    batch: u32,
    row: u32,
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
        let memory =
            MemoryConsumer::new("a sort").with_can_spill(true).register(context.memory_pool());
        let metrics = BaselineMetrics::new(&self.metrics, partition);
        let mut batches = Vec::new();
        while let Some(batch) = input.try_next().await? {
            let batch = {
                let _timer = metrics.elapsed_compute().timer();
                in_order(batch, self.key)?
            };
            let bytes = retained_bytes(&batch) + batch.num_rows() * size_of::<Place>();
            if batch.column(self.key).null_count() > 0 || memory.try_grow(bytes).is_err() {
                let rest = stream::iter([Ok(batch)]).chain(input).boxed();
                return self.as_usual(batches, memory, rest, context);
            }
            batches.push(batch);
        }
        let places = sorted_places(&batches, self.key, &metrics).await;
        let fitting = PICKED_BYTES.min(memory.size() / 16) * places.len() / memory.size().max(1);
        let batch_rows = fitting.max(context.session_config().batch_size());
        let picked = (0..places.len()).step_by(batch_rows).map(move |first| {
            let _held = &memory;
            let _timer = metrics.elapsed_compute().timer();
            let wanted = places[first..].iter().take(batch_rows);
            let wanted: Vec<_> = wanted.map(|it| (it.batch as usize, it.row as usize)).collect();
            metrics.record_output(wanted.len());
            Ok(compact(&interleave_record_batch(&Vec::from_iter(&batches), &wanted)?)?)
        });
        Ok(stream::iter(picked).boxed())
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
            memory.shrink(retained_bytes(&batch) + batch.num_rows() * size_of::<Place>());
            Ok(batch)
        });
        let rows = Feed::of(&self.planned.schema(), stream::iter(released).chain(rest).boxed());
        let usual: Plan = Arc::new(SortExec::new(self.planned.expr().clone(), rows));
        self.usual_sorts.lock().push(Arc::clone(&usual));
        Ok(usual.execute(0, context)?.boxed())
    }
}

/// Only roughly in order, which is all that the caches need.
fn in_order(batch: RecordBatch, key: usize) -> Result<RecordBatch> {
    if batch.num_columns() <= MOST_UNORDERED_COLUMNS {
        return Ok(batch);
    }
    let keys = batch.column(key).as_primitive::<Decimal128Type>().values();
    let span = Span::of(keys.iter());
    let entry =
        |(row, key): (u32, &i128)| span.start_of(*key) >> u32::BITS << u32::BITS | u64::from(row);
    let mut entries: Vec<_> = (0..).zip(keys).map(entry).collect();
    entries.sort_unstable();
    let rows = UInt32Array::from_iter_values(entries.into_iter().map(|entry| entry as u32));
    Ok(compact(&take_record_batch(&batch, &rows)?)?)
}

/// From the least of some keys to the greatest.
struct Span {
    least: i128,
    unused_bits: u32,
}

impl Span {
    fn of<'a>(keys: impl Iterator<Item = &'a i128>) -> Self {
        let widen = |(least, most): (i128, i128), key: &i128| (least.min(*key), most.max(*key));
        let (least, most) = keys.fold((i128::MAX, i128::MIN), widen);
        Self { least, unused_bits: most.abs_diff(least).max(1).leading_zeros() }
    }

    /// The first 64 bits in which the keys differ.
    fn start_of(&self, key: i128) -> u64 {
        (key.abs_diff(self.least) << self.unused_bits >> u64::BITS) as u64
    }
}

async fn sorted_places(
    batches: &[RecordBatch],
    key: usize,
    metrics: &BaselineMetrics,
) -> Vec<Place> {
    let keys_of =
        |batch: &RecordBatch| batch.column(key).as_primitive::<Decimal128Type>().values().clone();
    let keys: Vec<_> = batches.iter().map(keys_of).collect();
    let span = Span::of(keys.iter().flatten());
    let range_of = |key_start: u64| (key_start >> (u64::BITS - RANGE_BITS)) as usize;

    let mut sizes = vec![0; 1 << RANGE_BITS];
    keys.iter().flatten().for_each(|key| sizes[range_of(span.start_of(*key))] += 1);
    let mut total = 0;
    let mut next: Vec<usize> = sizes.iter().map(|size| (total, total += size).0).collect();
    let mut places = vec![Place::default(); total];
    for (batch, keys) in (0..).zip(&keys) {
        let timer = metrics.elapsed_compute().timer();
        for (row, key) in (0..).zip(keys) {
            let key_start = span.start_of(*key);
            let free = &mut next[range_of(key_start)];
            places[*free] = Place { key_start, batch, row };
            *free += 1;
        }
        timer.done();
        give_way().await;
    }
    let whole_key = |place: &Place| keys[place.batch as usize][place.row as usize];
    for (end, size) in next.into_iter().zip(sizes) {
        let timer = metrics.elapsed_compute().timer();
        let range = &mut places[end - size..end];
        range.sort_unstable_by_key(|place| place.key_start);
        let alike = range.chunk_by_mut(|a, b| a.key_start == b.key_start);
        alike.filter(|it| it.len() > 1).for_each(|it| it.sort_unstable_by_key(whole_key));
        timer.done();
        give_way().await;
    }
    places
}
