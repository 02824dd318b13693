//! The commonest window functions, which look only at the rows so far: ranks, running counts and running sums.
//!
//! DataFusion keeps a state for each partition, and computes a scalar for each row. Here a sorted batch gets
//! a mark where a partition or a group of peers begins, and each function is one pass over those marks.

mod functions;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::{concat, concat_batches, partition};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::{ExecutionPlan, InputOrderMode};
use flightx_exchange::internal::conform;
use flightx_planner::plan::{Expr, Plan, nullable};
use futures::{StreamExt, TryStreamExt, stream};

use self::functions::Function;
use super::feed::Rows;
use super::stand_in::{OwnWay, stand_in};

/// `operator` itself, unless it is a window with only such functions, all over the same keys.
pub(crate) fn in_one_pass(operator: Plan) -> Plan {
    match operator.downcast_ref().and_then(Running::of) {
        Some(running) => stand_in(operator, running),
        None => operator,
    }
}

#[derive(Debug)]
struct Running {
    input: Plan,
    partition_keys: Vec<Expr>,
    order_keys: Vec<Expr>,
    functions: Vec<Function>,
    schema: SchemaRef,
    metrics: ExecutionPlanMetricsSet,
}

impl Running {
    fn of(planned: &BoundedWindowAggExec) -> Option<Self> {
        let written = planned.window_expr();
        let (first, input) = (written.first()?, planned.input().schema());
        let partition_keys = first.partition_by().to_vec();
        let order_keys: Vec<_> = first.order_by().iter().map(|key| Arc::clone(&key.expr)).collect();
        let is_flat = |key: &Expr| {
            key.data_type(&input).is_ok_and(|kind| kind.is_primitive() || kind.is_string())
        };
        let is_suitable = planned.input_order_mode == InputOrderMode::Sorted
            && partition_keys.iter().chain(&order_keys).all(is_flat)
            && written.iter().all(|other| {
                other.partition_by() == first.partition_by() && other.order_by() == first.order_by()
            });
        let functions = written.iter().map(|function| Function::of(&**function, &input));
        Some(Self {
            functions: functions.collect::<Option<_>>().filter(|_| is_suitable)?,
            input: Arc::clone(planned.input()),
            partition_keys,
            order_keys,
            schema: nullable(&planned.schema()),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }
}

impl OwnWay for Running {
    fn open(self: Arc<Self>, driver: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let batch_rows = context.session_config().batch_size();
        let input: Rows = self.input.execute(driver, context)?;
        let mut driver = Driver {
            functions: self.functions.clone(),
            metrics: BaselineMetrics::new(&self.metrics, driver),
            window: self,
            last_keys: None,
            waiting: Vec::new(),
            marks: Vec::new(),
        };
        let then_end = input.map_ok(Some).chain(stream::iter([Ok(None)]));
        let cut = move |rows: RecordBatch| {
            let all = rows.num_rows();
            let starts = (0..all).step_by(batch_rows);
            stream::iter(
                starts.map(move |start| Ok(rows.slice(start, batch_rows.min(all - start)))),
            )
        };
        Ok(then_end.map(move |rows| driver.push(rows?).map(cut)).try_flatten().boxed())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }
}

/// What begins at a row.
#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Nothing,
    Peers,
    Partition,
}

struct Driver {
    window: Arc<Running>,
    functions: Vec<Function>,
    metrics: BaselineMetrics,
    /// Of the last row so far.
    last_keys: Option<Vec<ArrayRef>>,
    /// Rows whose peers may go on in the next batch, and a mark for each.
    waiting: Vec<RecordBatch>,
    marks: Vec<Mark>,
}

impl Driver {
    /// Takes the next rows, or the end, and returns those whose values are now known.
    fn push(&mut self, rows: Option<RecordBatch>) -> Result<RecordBatch> {
        let time = self.metrics.elapsed_compute().clone();
        let _timer = time.timer();
        let mut ready = self.marks.len();
        if let Some(rows) = rows {
            let marks = self.marks_of(&rows)?;
            ready = match self.functions.iter().any(Function::sees_peers) {
                true => {
                    marks.iter().rposition(|it| *it != Mark::Nothing).map_or(0, |at| ready + at)
                }
                false => marks.len(),
            };
            self.waiting.push(rows);
            self.marks.extend(marks);
        }
        if ready == 0 {
            return Ok(RecordBatch::new_empty(Arc::clone(&self.window.schema)));
        }
        let mut batches = std::mem::take(&mut self.waiting);
        let held = self.marks.len() - ready;
        if let Some(last) = batches.last_mut().filter(|_| held > 0) {
            self.waiting.push(last.slice(last.num_rows() - held, held));
            *last = last.slice(0, last.num_rows() - held);
        }

        let rows = concat_batches(&nullable(&self.window.input.schema()), &batches)?;
        let mut columns = rows.columns().to_vec();
        for function in &mut self.functions {
            columns.push(function.values(&rows, &self.marks[..ready])?);
        }
        self.marks.drain(..ready);
        self.metrics.record_output(ready);
        Ok(conform(&columns, ready, &self.window.schema)?)
    }

    fn marks_of(&mut self, rows: &RecordBatch) -> Result<Vec<Mark>> {
        let count = rows.num_rows();
        let mut marks = vec![Mark::Nothing; count];
        if count == 0 {
            return Ok(marks);
        }
        // The row before these goes first, so that a change between batches shows like any other.
        let mut keys = Vec::new();
        for key in self.window.partition_keys.iter().chain(&self.window.order_keys) {
            let values = key.evaluate(rows)?.into_array(count)?;
            let before = self.last_keys.as_ref().map(|last| Arc::clone(&last[keys.len()]));
            keys.push(concat(&[&*before.unwrap_or_else(|| values.slice(0, 1)), &*values])?);
        }
        let (partition_keys, order_keys) = keys.split_at(self.window.partition_keys.len());
        for (keys, mark) in [(order_keys, Mark::Peers), (partition_keys, Mark::Partition)] {
            if !keys.is_empty() {
                partition(keys)?.ranges()[1..].iter().for_each(|run| marks[run.start - 1] = mark);
            }
        }
        if self.last_keys.is_none() {
            marks[0] = Mark::Partition;
        }
        // A copy, since a slice of string views would keep the buffers of all batches so far.
        let last = |values: &ArrayRef| ScalarValue::try_from_array(values, count)?.to_array();
        self.last_keys = Some(keys.iter().map(last).collect::<Result<_>>()?);
        Ok(marks)
    }
}
