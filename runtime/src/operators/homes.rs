//! The steps that run on the homes of an exchange: `Serve` fills the node's buffer, and `ExchangeScan`
//! reads it. Each has one driver.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_exchange::internal::conform;
use flightx_exchange::{Error, ErrorKind, Reader};
use flightx_planner::plan::{Homes, OperatorStats, Plan, Runner, Step};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::errors::{from_exchange_error, to_exchange_error};
use crate::key_sample::KeySample;
use crate::resources::TaskResources;
use crate::sink::Sink;

#[derive(Debug)]
pub(crate) struct Serve {
    resources: Arc<TaskResources>,
    input: Plan,
    schema: SchemaRef,
    /// Without one, the rows are dropped.
    sink: Option<Sink>,
    rows: AtomicU64,
}

impl Serve {
    pub fn new(resources: &Arc<TaskResources>, step: &Step, homes: &Homes) -> Result<Self> {
        let buffer = homes.id.map(|id| resources.setup.host.home_buffer(id)).transpose()?;
        let sink = buffer.map(|buffer| {
            let mut sink = Sink::for_buffer(resources, buffer);
            sink.keys = Arc::new(KeySample::of(homes.key_columns.clone()));
            resources.home.get_or_init(|| (sink.buffer.clone(), Arc::clone(&sink.keys)));
            sink
        });
        Ok(Self {
            resources: Arc::clone(resources),
            input: Arc::clone(step.input()?),
            schema: step.schema(),
            sink,
            rows: AtomicU64::new(0),
        })
    }

    /// A failure goes to the query's root. The coordinator then tells every home the one true cause.
    async fn serve(self: Arc<Self>, input: SendableRecordBatchStream) -> Result<()> {
        let schema = input.schema();
        let counter = Arc::clone(&self);
        let rows = input.inspect_ok(move |batch| {
            counter.rows.fetch_add(batch.num_rows() as u64, Relaxed);
        });
        let Some(sink) = &self.sink else { return rows.try_for_each(async |_| Ok(())).await };
        let rows = Box::pin(RecordBatchStreamAdapter::new(schema, rows));
        let clock = Arc::clone(&self.resources.clock);
        let with_node = |error: Error| match sink.buffer.stats().error {
            Some(own) if own.kind() == ErrorKind::Exhausted => {
                Error::new(own.kind(), format!("on {}, {own}", self.resources.setup.node))
            }
            _ => error,
        };
        sink.drain_for_owner(rows, clock)
            .await
            .map_err(|error| from_exchange_error(with_node(error)))
    }
}

impl Runner for Serve {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let input = self.input.execute(partition, context)?;
        let schema = Arc::clone(&self.schema);
        let served = stream::once(self.serve(input));
        let only_errors = served.try_filter_map(|()| std::future::ready(Ok(None)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, only_errors)))
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats { rows: self.rows.load(Relaxed), ..OperatorStats::default() }
    }
}

#[derive(Debug)]
pub(crate) struct ExchangeScan {
    /// Until the driver takes them.
    readers: Mutex<Vec<Reader>>,
    columns: Vec<usize>,
    schema: SchemaRef,
    rows: AtomicU64,
}

impl ExchangeScan {
    /// The partitions are claimed now. No task starts until all are prepared, so a query that one home
    /// refuses takes no row from another.
    pub fn new(
        resources: &TaskResources,
        step: &Step,
        homes: &Homes,
        columns: &[usize],
    ) -> Result<Self> {
        let id = homes.id.ok_or_else(|| internal_datafusion_err!("a scan has no exchange"))?;
        let readers = resources.setup.host.home_readers(id).map_err(|error| {
            let error = to_exchange_error(&error);
            from_exchange_error(Error::new(
                error.kind(),
                format!("exchange '{}': {error}", homes.name),
            ))
        })?;
        Ok(Self {
            readers: Mutex::new(readers),
            columns: columns.to_vec(),
            schema: step.schema(),
            rows: AtomicU64::new(0),
        })
    }
}

impl Runner for ExchangeScan {
    /// All partitions are read at once, so that none of them stalls.
    fn open(self: Arc<Self>, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let readers = std::mem::take(&mut *self.readers.lock());
        let schema = Arc::clone(&self.schema);
        let rows = stream::select_all(readers).map(move |page| {
            let page = page.map_err(from_exchange_error)?.project(&self.columns)?;
            self.rows.fetch_add(page.num_rows() as u64, Relaxed);
            Ok(conform(page.columns(), page.num_rows(), &self.schema)?)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, rows)))
    }

    fn close(&self) {
        self.readers.lock().clear();
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats { rows: self.rows.load(Relaxed), ..OperatorStats::default() }
    }
}
