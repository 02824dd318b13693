//! The receiving end of a remote exchange: the `RemoteSource` and `RemoteMerge` steps.
//!
//! When the task starts, the host says where this task's lane is in each producer, and an exchange
//! client begins to fetch them. A source passes pages on as they come. A merge keeps its producers'
//! order.

use std::sync::{Arc, OnceLock};

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_exchange::{ClientBuilder, ExchangeClient};
use flightx_planner::plan::{Op, OperatorStats, Runner, Step, page_schema};

use super::slots::Slots;
use crate::clock::Wait;
use crate::errors::from_exchange_error;
use crate::pages::merged;
use crate::resources::TaskResources;
use crate::stats;

#[derive(Debug)]
pub(crate) struct RemoteSource {
    resources: Arc<TaskResources>,
    step: Step,
    /// A source's drivers share one client. A merge has one client per producer.
    clients: OnceLock<Arc<Slots<ExchangeClient>>>,
    metrics: ExecutionPlanMetricsSet,
}

impl RemoteSource {
    pub fn new(resources: &Arc<TaskResources>, step: &Step) -> Self {
        Self {
            resources: Arc::clone(resources),
            step: step.clone(),
            clients: OnceLock::new(),
            metrics: ExecutionPlanMetricsSet::new(),
        }
    }

    fn fragment(&self) -> usize {
        self.step.source().expect("only remote steps get this runner")
    }

    fn stream(
        &self,
        clients: &Arc<Slots<ExchangeClient>>,
        index: usize,
    ) -> Result<SendableRecordBatchStream> {
        let slot = clients.open(index)?;
        let clock = Arc::clone(&self.resources.clock);
        let wait = Wait::Source(self.fragment());
        let mut waiting = None;
        let pages =
            futures::stream::poll_fn(move |cx| clock.note(wait, &mut waiting, slot.poll_next(cx)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.step.schema(), pages)))
    }
}

impl Runner for RemoteSource {
    fn start(&self) -> Result<()> {
        let TaskResources { setup, memory, .. } = &*self.resources;
        let merges = matches!(self.step.op, Op::RemoteMerge { .. });
        let keys = if merges { &[][..] } else { &self.step.exprs };
        let builder = ExchangeClient::builder(page_schema(&self.step.schema(), keys)?)
            .limit_bytes(setup.sizes.input_bytes)
            .page_bytes(setup.sizes.page_bytes)
            .compression(setup.compression)
            .memory_pool(Arc::clone(memory) as _);
        let sources = setup.host.sources(self.fragment())?;
        let clients = if merges {
            let builder = builder.limit_bytes(setup.sizes.input_bytes / sources.len().max(1));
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
        let Op::RemoteMerge { .. } = &self.step.op else { return self.stream(clients, partition) };
        let streams = (0..clients.len()).map(|index| self.stream(clients, index));
        merged(&self.step, streams.collect::<Result<_>>()?, &self.metrics, &context)
    }

    fn close(&self) {
        self.clients.get().inspect(|clients| clients.close());
    }

    fn stats(&self) -> OperatorStats {
        let merged = stats::of_metrics(&self.metrics.clone_inner());
        match self.step.op {
            Op::RemoteMerge { .. } => merged,
            _ => OperatorStats { rows: self.clients.get().map_or(0, |c| c.rows()), ..merged },
        }
    }
}
