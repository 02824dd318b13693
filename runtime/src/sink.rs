//! The end of a driver: its batches go into a buffer, and its failure goes there too.
//!
//! The buffer is the task's output, that of a local exchange, or a home's. This is where a full buffer suspends
//! a driver, and where a buffer that nobody reads any more stops it.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::datatypes::UInt16Type;
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use flightx_exchange::internal::conform;
use flightx_exchange::{BufferBuilder, Distribution, Flow, OutputBuffer, Writer};
use flightx_planner::plan::{Expr, Op, Routing, Step, page_schema, partitions};
use futures::{FutureExt, TryStreamExt};

use crate::clock::{Clock, Wait};
use crate::errors::{caught, from_exchange_error, on_node};
use crate::key_sample::KeySample;
use crate::resources::TaskResources;

#[derive(Debug)]
pub(crate) struct Sink {
    pub buffer: OutputBuffer,
    /// The keys of a hash that are not columns already. They travel behind the others.
    computed_keys: Vec<Expr>,
    pub keys: Arc<KeySample>,
    node: String,
}

impl Sink {
    pub fn for_buffer(resources: &TaskResources, buffer: OutputBuffer) -> Self {
        let keys = match buffer.distribution() {
            Distribution::Hash { keys, .. } => KeySample::of(keys.to_vec()),
            _ => KeySample::default(),
        };
        Self {
            buffer,
            computed_keys: Vec::new(),
            keys: Arc::new(keys),
            node: resources.setup.node.clone(),
        }
    }

    /// A task's output buffer, with a lane for each consumer.
    pub fn remote(resources: &TaskResources, step: &Step, routing: Routing) -> Result<Self> {
        let builder = Self::builder(resources, step, routing, resources.setup.consumers.max(1))?;
        Self::new(resources, builder.limit_bytes(resources.setup.sizes.output_bytes), step)
    }

    /// The output buffer of a task whose pages go to the spool.
    pub fn spooled(resources: &TaskResources, step: &Step, routing: Routing) -> Result<Self> {
        let mut step = step.clone();
        if let Some(kept @ Step { op: Op::KeepRows { .. }, .. }) = step.input()?.downcast_ref() {
            step = Step::over(step.op.clone(), Vec::new(), Arc::clone(kept.input()?));
        }
        if matches!(routing, Routing::Hash | Routing::ByNumber) {
            return Self::remote(resources, &step, routing);
        }
        let builder = Self::builder(resources, &step, Routing::Single, 1)?;
        Self::new(resources, builder.limit_bytes(resources.setup.sizes.output_bytes), &step)
    }

    /// A local exchange's buffer, with a lane for each driver above it.
    pub fn local(resources: &TaskResources, step: &Step, routing: Routing) -> Result<Self> {
        let builder = Self::builder(resources, step, routing, step.partitions())?;
        let builder = builder.local().limit_bytes(resources.setup.sizes.input_bytes);
        Ok(Self { keys: Arc::default(), ..Self::new(resources, builder, step)? })
    }

    fn builder(
        resources: &TaskResources,
        step: &Step,
        routing: Routing,
        lanes: usize,
    ) -> Result<BufferBuilder> {
        let mut extra = step.schema().fields().len()..;
        let index = |key: &Expr| key.downcast_ref().map(Column::index).or_else(|| extra.next());
        let keys = step.exprs.iter().filter_map(index).collect();
        let schema = page_schema(&step.schema(), &step.exprs)?;
        Ok(OutputBuffer::builder(schema, routing.distribution(keys, lanes))
            .writers(partitions(step.input()?))
            .page_bytes(resources.setup.sizes.page_bytes)
            // Larger pages cost less to send, but the operators that get them do best in the cache.
            .page_rows(2 * resources.batch_rows)
            .memory_pool(Arc::clone(&resources.memory) as _))
    }

    fn new(resources: &TaskResources, builder: BufferBuilder, step: &Step) -> Result<Self> {
        let computed_keys = step.exprs.iter().filter(|key| !key.is::<Column>()).cloned().collect();
        Ok(Self {
            computed_keys,
            ..Self::for_buffer(resources, builder.build().map_err(from_exchange_error)?)
        })
    }

    /// Runs one driver. With `clock`, its waits for room count as blocked on output.
    pub async fn drain(
        self: Arc<Self>,
        rows: SendableRecordBatchStream,
        clock: Option<Arc<Clock>>,
    ) -> flightx_exchange::Result<()> {
        let mut writer = self.buffer.writer()?;
        let outcome = self.copy_while_wanted(rows, &mut writer, clock).await;
        // Before the writer is dropped, which would fail the buffer with a vaguer cause.
        outcome.inspect_err(|error| self.buffer.fail(error.clone()))?;
        self.finish(writer)
    }

    /// As [`Self::drain`], but a failure is only returned. The buffer's owner must pass it on.
    pub async fn drain_for_owner(
        &self,
        rows: SendableRecordBatchStream,
        clock: Arc<Clock>,
    ) -> flightx_exchange::Result<()> {
        let mut writer = self.buffer.writer()?;
        writer.leave_failure_to_owner();
        self.copy_while_wanted(rows, &mut writer, Some(clock)).await?;
        self.finish(writer)
    }

    async fn copy_while_wanted(
        &self,
        rows: SendableRecordBatchStream,
        writer: &mut Writer,
        clock: Option<Arc<Clock>>,
    ) -> flightx_exchange::Result<()> {
        tokio::select! {
            biased;
            // Without this, a filter that passes nothing would scan on long after a LIMIT was met.
            () = self.buffer.unwanted() => Ok(()),
            outcome = caught(self.copy(rows, writer, clock)) => outcome,
        }
    }

    fn finish(&self, writer: Writer) -> flightx_exchange::Result<()> {
        match self.buffer.unwanted().now_or_never() {
            Some(()) => self.buffer.stats().error.map_or(Ok(()), Err),
            None => writer.finish(),
        }
    }

    async fn copy(
        &self,
        mut rows: SendableRecordBatchStream,
        writer: &mut Writer,
        clock: Option<Arc<Clock>>,
    ) -> Result<()> {
        while let Some(batch) = rows.try_next().await.map_err(|error| on_node(&self.node, error))? {
            let numbers = self.lane_numbers(&batch);
            let page = self.page(batch)?;
            self.keys.add(&page);
            let write = writer.write_numbered(page, numbers);
            let flow = match &clock {
                Some(clock) => clock.during(Wait::Output, write).await,
                None => write.await,
            };
            if flow.map_err(from_exchange_error)? == Flow::Unwanted {
                break;
            }
        }
        Ok(())
    }

    /// Where the buffer goes by number, that is the last column. Its pages need not have it.
    fn lane_numbers(&self, batch: &RecordBatch) -> Option<ScalarBuffer<u16>> {
        let Distribution::ByNumber { .. } = self.buffer.distribution() else { return None };
        Some(batch.columns().last()?.as_primitive_opt::<UInt16Type>()?.values().clone())
    }

    fn page(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let mut columns = batch.columns().to_vec();
        for key in &self.computed_keys {
            columns.push(key.evaluate(&batch)?.into_array(batch.num_rows())?);
        }
        // The branches of a UNION may differ in the names and nullability of nested fields.
        Ok(conform(&columns, batch.num_rows(), self.buffer.schema())?)
    }
}
