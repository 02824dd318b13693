//! What becomes of the pages that a task has received, whether from buffers or from the spool.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::sorts::streaming_merge::StreamingMergeBuilder;
use flightx_exchange::internal::conform;
use flightx_planner::plan::{Op, Step, ordering};

/// Strips a page of its computed keys, and gives it back the plan's schema.
pub(crate) fn without_keys(page: RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    // DataFusion sometimes has NULLs where its plan says there are none, and carries on.
    let columns = 0..schema.fields().len();
    conform(page.columns(), page.num_rows(), schema)
        .or_else(|_| Ok(page.project(&columns.collect::<Vec<_>>())?))
}

/// The rows of a `RemoteMerge`, given those of each producer.
pub(crate) fn merged(
    step: &Step,
    producers: Vec<SendableRecordBatchStream>,
    metrics: &ExecutionPlanMetricsSet,
    context: &TaskContext,
) -> Result<SendableRecordBatchStream> {
    let Op::RemoteMerge { order, fetch, .. } = &step.op else {
        return internal_err!("it is no merge");
    };
    let order = ordering(&step.exprs, order);
    let order = order.ok_or_else(|| internal_datafusion_err!("a merge has no keys"))?;
    StreamingMergeBuilder::new()
        .with_streams(producers)
        .with_schema(step.schema())
        .with_expressions(&order)
        .with_fetch(*fetch)
        .with_batch_size(context.session_config().batch_size())
        .with_metrics(BaselineMetrics::new(metrics, 0))
        .with_reservation(MemoryConsumer::new("RemoteMerge").register(context.memory_pool()))
        .build()
}
