//! The two ends of a shared subplan: `KeepRows` fills the node's [`KeptStore`](crate::KeptStore), and
//! `KeptRows` reads it in a later phase, as often as it is asked to. Under task retry the rows are instead
//! the task's output, and so go to the spool.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlan, SpillManager};
use flightx_exchange::internal::conform;
use flightx_exchange::kernel::{compact, retained_bytes};
use flightx_planner::plan::{OperatorStats, Plan, Runner, Step, nullable};
use futures::{StreamExt, TryStreamExt, stream};

use super::fingerprint_ranges::{by_ranges, fingerprints_of};
use crate::kept::Part;
use crate::resources::TaskResources;

#[derive(Debug)]
pub(crate) struct KeepRows {
    resources: Arc<TaskResources>,
    subplan: usize,
    input: Plan,
    schema: SchemaRef,
    rows: AtomicU64,
    spills: SpillMetrics,
}

fn spill_metrics() -> SpillMetrics {
    SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0)
}

impl KeepRows {
    pub fn new(resources: &Arc<TaskResources>, step: &Step, subplan: usize) -> Result<Self> {
        Ok(Self {
            resources: Arc::clone(resources),
            subplan,
            input: Arc::clone(step.input()?),
            schema: step.schema(),
            rows: AtomicU64::new(0),
            spills: spill_metrics(),
        })
    }

    /// Later phases need room to work. So a driver keeps as much in memory as one output buffer may hold while
    /// half of the node's memory is free, and more only while it is mostly free.
    async fn keep(&self, input: SendableRecordBatchStream, context: &TaskContext) -> Result<()> {
        let schema = nullable(&self.input.schema());
        let sizes = &self.resources.setup.sizes;
        let typed = Arc::clone(&schema);
        let conformed =
            move |batch: RecordBatch| conform(batch.columns(), batch.num_rows(), &typed);
        let mut input = input.map(move |batch| Ok(conformed(batch?)?)).boxed();
        if let Some(column) = fingerprints_of(&self.input) {
            input = by_ranges(input, &schema, column, sizes, context)?;
        }
        let disk =
            SpillManager::new(context.runtime_env(), self.spills.clone(), Arc::clone(&schema));
        let memory = MemoryConsumer::new("a shared subplan")
            .with_can_spill(true)
            .register(context.memory_pool());
        let mut batches = Vec::new();
        let mut file = None;
        while let Some(batch) = input.try_next().await? {
            self.rows.fetch_add(batch.num_rows() as u64, Relaxed);
            let batch = compact(&batch)?;
            let bytes = retained_bytes(&batch);
            let is_little = memory.size() + bytes <= sizes.output_bytes;
            let most_reserved = sizes.memory_bytes / if is_little { 2 } else { 4 };
            let has_room = context.memory_pool().reserved() + bytes <= most_reserved;
            if has_room && memory.try_grow(bytes).is_ok() {
                batches.push(batch);
                continue;
            }
            let file = match &mut file {
                Some(file) => file,
                None => file.insert(disk.create_in_progress_file("a shared subplan")?),
            };
            file.append_batch(&batch)?;
        }
        let file = file.map(|mut file| file.finish()).transpose()?.flatten();
        let setup = &self.resources.setup;
        setup.kept.add(self.subplan, setup.index, Part { batches: batches.into(), file, memory });
        Ok(())
    }
}

impl Runner for KeepRows {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let input = self.input.execute(partition, Arc::clone(&context))?;
        if self.resources.setup.is_spooled() {
            let schema = input.schema();
            let counted = input
                .inspect_ok(move |batch| _ = self.rows.fetch_add(batch.num_rows() as u64, Relaxed));
            return Ok(Box::pin(RecordBatchStreamAdapter::new(schema, counted)));
        }
        let schema = Arc::clone(&self.schema);
        let kept = stream::once(async move { self.keep(input, &context).await });
        let only_errors = kept.try_filter_map(|()| std::future::ready(Ok(None)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, only_errors)))
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats {
            rows: self.rows.load(Relaxed),
            spilled_bytes: self.spills.spilled_bytes.value() as u64,
            ..OperatorStats::default()
        }
    }
}

#[derive(Debug)]
pub(crate) struct KeptRows {
    resources: Arc<TaskResources>,
    subplan: usize,
    schema: SchemaRef,
    drivers: usize,
    rows: AtomicU64,
}

impl KeptRows {
    pub fn new(resources: &Arc<TaskResources>, step: &Step, subplan: usize) -> Self {
        let schema = nullable(&step.schema());
        Self {
            resources: Arc::clone(resources),
            subplan,
            schema,
            drivers: step.partitions(),
            rows: AtomicU64::new(0),
        }
    }
}

impl Runner for KeptRows {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let setup = &self.resources.setup;
        let Some(parts) = setup.kept.parts(self.subplan, setup.index) else {
            return internal_err!("the rows of a shared subplan are not on this node");
        };
        let schema = Arc::clone(&self.schema);
        let disk = SpillManager::new(context.runtime_env(), spill_metrics(), Arc::clone(&schema));
        let is_last_read = setup.last_reads.contains(&self.subplan);
        let mut streams = Vec::new();
        for part in parts.iter().skip(partition).step_by(self.drivers) {
            streams.push(stream::iter(Arc::clone(part).read(is_last_read)).map(Ok).boxed());
            if let Some(file) = &part.file {
                streams.push(disk.read_spill_as_stream_unbuffered(Arc::clone(file), None)?.boxed());
            }
        }
        let rows = stream::iter(streams).flatten().inspect_ok(move |batch| {
            self.rows.fetch_add(batch.num_rows() as u64, Relaxed);
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, rows)))
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats { rows: self.rows.load(Relaxed), ..OperatorStats::default() }
    }
}
