//! The end of a driver: its batches go into a buffer, and its failure goes there too.

use std::future::Future;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use flightx_exchange::internal::panic_text;
use flightx_exchange::{BufferBuilder, Distribution, Error, ErrorKind, Flow, OutputBuffer, Writer};
use futures::{FutureExt, TryStreamExt};

use super::{Clock, Wait, Workshop, from_exchange_error, to_exchange_error};
use crate::Expr;
use crate::step::{Routing, Step, partitions};

/// The keys that are not columns already. They travel as extra columns behind the others.
fn computed(keys: &[Expr]) -> impl Iterator<Item = &Expr> {
    keys.iter().filter(|key| !key.is::<Column>())
}

/// The schema of the pages for rows of `schema`. Every column may be NULL, since DataFusion's
/// batches do not always keep to what its plan says.
pub(crate) fn page_schema(schema: &Schema, keys: &[Expr]) -> Result<SchemaRef> {
    let columns =
        schema.fields().iter().map(|field| Ok(field.as_ref().clone().with_nullable(true)));
    let keys = computed(keys).map(|key| Ok(Field::new("$key", key.data_type(schema)?, true)));
    Ok(Arc::new(Schema::new(columns.chain(keys).collect::<Result<Vec<_>>>()?)))
}

/// Turns both an error and a panic into what an exchange passes on.
pub(super) async fn caught<T>(
    work: impl Future<Output = Result<T>>,
) -> flightx_exchange::Result<T> {
    match AssertUnwindSafe(work).catch_unwind().await {
        Ok(outcome) => outcome.map_err(|error| to_exchange_error(&error)),
        Err(panic) => Err(Error::new(
            ErrorKind::Failed,
            format!("an operator panicked: {}", panic_text(&*panic)),
        )),
    }
}

#[derive(Debug)]
pub(super) struct Sink {
    pub buffer: OutputBuffer,
    computed_keys: Vec<Expr>,
}

impl Sink {
    pub fn into(buffer: OutputBuffer) -> Self {
        Self { buffer, computed_keys: Vec::new() }
    }

    pub fn remote(workshop: &Workshop, step: &Step, routing: Routing) -> Result<Self> {
        // Larger pages cost less to send, but the operators that get them do best in the cache.
        let sized = |builder: BufferBuilder| {
            builder
                .limit_bytes(workshop.settings.output_buffer_size)
                .page_rows(2 * workshop.batch_rows)
        };
        Self::new(workshop, step, routing, workshop.host.consumers(), sized)
    }

    pub fn local(workshop: &Workshop, step: &Step, routing: Routing) -> Result<Self> {
        let sized = |builder: BufferBuilder| {
            let builder = builder.local().limit_bytes(workshop.settings.exchange_buffer_size);
            builder.page_rows(2 * workshop.batch_rows)
        };
        Self::new(workshop, step, routing, step.partitions(), sized)
    }

    fn new(
        workshop: &Workshop,
        step: &Step,
        routing: Routing,
        lanes: usize,
        sized: impl FnOnce(BufferBuilder) -> BufferBuilder,
    ) -> Result<Self> {
        let mut extra = step.schema().fields().len()..;
        let index = |key: &Expr| key.downcast_ref().map(Column::index).or_else(|| extra.next());
        let distribution = match routing {
            Routing::Single => Distribution::Single,
            Routing::Hash => {
                Distribution::Hash { keys: step.exprs.iter().filter_map(index).collect(), lanes }
            }
            Routing::Broadcast => Distribution::Broadcast { lanes },
            Routing::RoundRobin => Distribution::RoundRobin { lanes },
        };
        let builder =
            OutputBuffer::builder(page_schema(&step.schema(), &step.exprs)?, distribution)
                .writers(partitions(step.input()?))
                .page_bytes(workshop.settings.page_size)
                .memory_pool(Arc::clone(&workshop.memory) as _);
        let buffer = sized(builder).build().map_err(from_exchange_error)?;
        Ok(Self { buffer, computed_keys: computed(&step.exprs).cloned().collect() })
    }

    /// Runs one driver. With `clock`, its waits for room count as blocked on output.
    pub async fn drain(
        self: Arc<Self>,
        rows: SendableRecordBatchStream,
        clock: Option<Arc<Clock>>,
    ) -> flightx_exchange::Result<()> {
        let mut writer = self.buffer.writer()?;
        let outcome = tokio::select! {
            biased;
            // Without this, a filter that passes nothing would scan on long after a LIMIT was met.
            () = self.buffer.unwanted() => Ok(()),
            outcome = caught(self.copy(rows, &mut writer, clock)) => outcome,
        };
        // Before the writer is dropped, which would fail the buffer with a vaguer cause.
        outcome.inspect_err(|error| self.buffer.fail(error.clone()))?;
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
        while let Some(batch) = rows.try_next().await? {
            let write = writer.write(self.page(batch)?);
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

    fn page(&self, batch: RecordBatch) -> Result<RecordBatch> {
        let (schema, rows) = (self.buffer.schema(), batch.num_rows());
        let keys = self.computed_keys.iter().map(|key| key.evaluate(&batch)?.into_array(rows));
        let columns = batch.columns().iter().cloned().map(Ok).chain(keys).zip(schema.fields());
        // The branches of a UNION may differ in the names and nullability of nested fields.
        let columns = columns.map(|(column, field)| match column? {
            column if column.data_type() == field.data_type() => Ok(column),
            column => Ok(cast(&column, field.data_type())?),
        });
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(schema),
            columns.collect::<Result<_>>()?,
            &options,
        )?)
    }
}
