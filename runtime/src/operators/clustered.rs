//! The first half of an aggregation, for rows that happen to come in the order of its first key.
//!
//! Such a group is soon complete, yet DataFusion would keep it in a table that outgrows the processor's caches.
//! So the aggregation starts afresh every few batches. A group that is cut in two is merged later, like any other.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Date32Type, Int32Type, Int64Type};
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use flightx_planner::plan::Plan;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use super::feed::{Feed, Rows};
use super::stand_in::{OwnWay, stand_in};

/// The groups of this many rows fit into a core's own cache.
const STRETCH_ROWS: usize = 32 << 10;
/// With fewer groups in a batch, the table stays small for a long time by itself.
const LEAST_GROUPS: usize = 64;

/// `operator` itself, unless it is such an aggregation.
pub(crate) fn in_stretches(operator: Plan) -> Plan {
    let is_suitable = |planned: &&AggregateExec| {
        *planned.mode() == AggregateMode::Partial
            && planned.input().output_ordering().is_none()
            && planned.group_expr().is_single()
            && planned.limit_options().is_none()
            && planned.aggr_expr().iter().all(|call| call.order_bys().is_empty())
    };
    let Some(planned) = operator.downcast_ref::<AggregateExec>().filter(is_suitable) else {
        return operator;
    };
    let first_key =
        planned.group_expr().expr().first().and_then(|(key, _)| key.downcast_ref::<Column>());
    let is_whole = |key: &usize| {
        matches!(
            planned.input().schema().field(*key).data_type(),
            DataType::Int32 | DataType::Int64 | DataType::Date32
        )
    };
    let Some(key) = first_key.map(Column::index).filter(is_whole) else { return operator };
    let metrics = ExecutionPlanMetricsSet::new();
    let way = Stretches {
        planned: planned.clone(),
        key,
        ended: BaselineMetrics::new(&metrics, 0),
        metrics,
        running: Mutex::default(),
    };
    stand_in(operator, way)
}

#[derive(Debug)]
struct Stretches {
    planned: AggregateExec,
    key: usize,
    /// Counts for the stretches that have ended, into `metrics`.
    ended: BaselineMetrics,
    metrics: ExecutionPlanMetricsSet,
    /// The aggregation of each driver's current stretch.
    running: Mutex<HashMap<usize, Plan>>,
}

/// A stretch takes a driver's input from here, and puts it back unless that has ended.
type Input = Arc<Mutex<Option<Rows>>>;

impl OwnWay for Stretches {
    fn open(self: Arc<Self>, driver: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let input = self.planned.input().execute(driver, Arc::clone(&context))?;
        let input: Input = Arc::new(Mutex::new(Some(input.boxed())));
        let next_stretch = move || {
            let rows = input.lock().take()?;
            Some(self.aggregate(driver, stretch(rows, Arc::clone(&input), self.key), &context))
        };
        Ok(stream::iter(std::iter::from_fn(next_stretch)).try_flatten().boxed())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let running = self.running.lock();
        let mut all = self.metrics.clone_inner();
        for metrics in running.values().filter_map(|aggregation| aggregation.metrics()) {
            metrics.iter().for_each(|it| all.push(Arc::clone(it)));
        }
        Some(all)
    }
}

impl Stretches {
    fn aggregate(&self, driver: usize, rows: Rows, context: &Arc<TaskContext>) -> Result<Rows> {
        let feed = Feed::of(&self.planned.input().schema(), rows);
        let aggregation =
            replace_children_if_necessary(Arc::new(self.planned.clone()), vec![feed])?;
        let mut running = self.running.lock();
        if let Some(before) =
            running.insert(driver, Arc::clone(&aggregation)).and_then(|it| it.metrics())
        {
            self.ended.record_output(before.output_rows().unwrap_or(0));
            self.ended.elapsed_compute().add_duration(std::time::Duration::from_nanos(
                before.elapsed_compute().unwrap_or(0) as u64,
            ));
        }
        Ok(aggregation.execute(0, Arc::clone(context))?.boxed())
    }
}

fn stretch(rows: Rows, input: Input, key: usize) -> Rows {
    let batches = stream::try_unfold((rows, 0, false), move |(mut rows, count, is_long_enough)| {
        let input = Arc::clone(&input);
        async move {
            if is_long_enough {
                *input.lock() = Some(rows);
                return Ok(None);
            }
            let Some(batch) = rows.try_next().await? else { return Ok(None) };
            let count = count + batch.num_rows();
            let is_long_enough = count >= STRETCH_ROWS && is_clustered(&batch, key);
            Ok(Some((batch, (rows, count, is_long_enough))))
        }
    });
    batches.boxed()
}

fn is_clustered(batch: &RecordBatch, key: usize) -> bool {
    // Keys that hardly repeat are left to DataFusion, which then stops aggregating them here at all.
    fn has_rising_runs<T: Ord>(keys: &[T]) -> bool {
        keys.is_sorted()
            && (LEAST_GROUPS..keys.len() * 3 / 4).contains(&keys.chunk_by(T::eq).count())
    }
    let keys = batch.column(key);
    match keys.data_type() {
        DataType::Int32 => has_rising_runs(keys.as_primitive::<Int32Type>().values()),
        DataType::Date32 => has_rising_runs(keys.as_primitive::<Date32Type>().values()),
        _ => {
            keys.as_primitive_opt::<Int64Type>().is_some_and(|keys| has_rising_runs(keys.values()))
        }
    }
}
