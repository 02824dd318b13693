//! `RemoteSource` and `RemoteMerge` at run time.

use std::sync::{Arc, OnceLock};

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::sorts::streaming_merge::StreamingMergeBuilder;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_exchange::{ClientBuilder, ExchangeClient};

use super::slots::Slots;
use super::{OperatorStats, Runner, Wait, Workshop, from_exchange_error, page_schema};
use crate::step::{Op, Step, ordering};

#[derive(Debug)]
pub(super) struct Remote {
    workshop: Arc<Workshop>,
    step: Step,
    /// A source's drivers share one client. A merge has one client per producer.
    clients: OnceLock<Arc<Slots<ExchangeClient>>>,
    metrics: ExecutionPlanMetricsSet,
}

impl Remote {
    pub fn new(workshop: &Arc<Workshop>, step: &Step) -> Self {
        let (workshop, step) = (Arc::clone(workshop), step.clone());
        Self { workshop, step, clients: OnceLock::new(), metrics: ExecutionPlanMetricsSet::new() }
    }

    fn fragment(&self) -> usize {
        self.step.source().expect("only remote steps get this runner")
    }

    fn stream(
        &self,
        clients: &Arc<Slots<ExchangeClient>>,
        index: usize,
    ) -> Result<SendableRecordBatchStream> {
        let (slot, clock) = (clients.open(index)?, Arc::clone(&self.workshop.clock));
        let (wait, mut waiting) = (Wait::Source(self.fragment()), None);
        let pages =
            futures::stream::poll_fn(move |cx| clock.note(wait, &mut waiting, slot.poll_next(cx)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.step.schema(), pages)))
    }
}

impl Runner for Remote {
    fn start(&self) -> Result<()> {
        let Workshop { host, settings, memory, .. } = &*self.workshop;
        let merges = matches!(self.step.op, Op::RemoteMerge { .. });
        let keys = if merges { &[][..] } else { &self.step.exprs };
        let builder = ExchangeClient::builder(page_schema(&self.step.schema(), keys)?)
            .limit_bytes(settings.exchange_buffer_size)
            .compression(settings.compression)
            .memory_pool(Arc::clone(memory) as _);
        let sources = host.sources(self.fragment())?;
        let clients = if merges {
            let builder = builder.limit_bytes(settings.exchange_buffer_size / sources.len().max(1));
            sources.into_iter().map(|source| builder.clone().source(source).start()).collect()
        } else {
            let client = sources.into_iter().fold(builder, ClientBuilder::source).start();
            client.map(|client| vec![client; self.step.partitions()])
        };
        let clients = clients.map_err(from_exchange_error)?;
        self.clients.get_or_init(|| Slots::new(self.step.schema(), clients.into_iter()));
        Ok(())
    }

    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let clients = self.clients.get().ok_or_else(|| internal_datafusion_err!("not started"))?;
        let Op::RemoteMerge { order, fetch, .. } = &self.step.op else {
            return self.stream(clients, partition);
        };
        let order = ordering(&self.step.exprs, order);
        let order = order.ok_or_else(|| internal_datafusion_err!("a merge has no keys"))?;
        let streams = (0..clients.len()).map(|index| self.stream(clients, index));
        StreamingMergeBuilder::new()
            .with_streams(streams.collect::<Result<_>>()?)
            .with_schema(self.step.schema())
            .with_expressions(&order)
            .with_fetch(*fetch)
            .with_batch_size(context.session_config().batch_size())
            .with_metrics(BaselineMetrics::new(&self.metrics, partition))
            .with_reservation(MemoryConsumer::new("RemoteMerge").register(context.memory_pool()))
            .build()
    }

    fn close(&self) {
        self.clients.get().inspect(|clients| clients.close());
    }

    fn stats(&self) -> OperatorStats {
        let merged = OperatorStats::of_metrics(&self.metrics.clone_inner());
        match self.step.op {
            Op::RemoteMerge { .. } => merged,
            _ => OperatorStats { rows: self.clients.get().map_or(0, |c| c.rows()), ..merged },
        }
    }
}
