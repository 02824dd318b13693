//! A bounded buffer between the drivers of one task.
//!
//! The drivers below it are tasks of their own, which write to the buffer as others write to the task's
//! output. Each driver above reads one lane. Nothing is serialised.

use std::sync::{Arc, Once};
use std::task::Poll;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_exchange::Reader;
use flightx_planner::plan::{OperatorStats, Plan, Routing, Runner, Step, partitions};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::slots::Slots;
use crate::clock::Clock;
use crate::errors::{caught, from_exchange_error};
use crate::resources::TaskResources;
use crate::sink::Sink;

#[derive(Debug)]
pub(crate) struct LocalExchange {
    input: Plan,
    sink: Arc<Sink>,
    readers: Arc<Slots<Reader>>,
    clock: Arc<Clock>,
    started: Once,
    /// Dropping them stops them. `None` once closed.
    feeders: Mutex<Option<JoinSet<flightx_exchange::Result<()>>>>,
}

impl LocalExchange {
    pub fn new(resources: &TaskResources, step: &Step, routing: Routing) -> Result<Self> {
        let sink = Arc::new(Sink::local(resources, step, routing)?);
        let readers = (0..step.partitions()).map(|lane| sink.buffer.reader(lane));
        let readers =
            readers.collect::<flightx_exchange::Result<Vec<_>>>().map_err(from_exchange_error)?;
        Ok(Self {
            input: Arc::clone(step.input()?),
            readers: Slots::new(step.schema(), readers.into_iter()),
            sink,
            clock: Arc::clone(&resources.clock),
            started: Once::new(),
            feeders: Mutex::new(Some(JoinSet::new())),
        })
    }

    /// Starts the drivers below. That waits for the first read, so that the probe side of a join
    /// does not fill a buffer while the join is being built.
    fn feed(&self, context: &Arc<TaskContext>) {
        let mut feeders = self.feeders.lock();
        let Some(feeders) = feeders.as_mut() else { return };
        for driver in 0..partitions(&self.input) {
            let input = Arc::clone(&self.input);
            let sink = Arc::clone(&self.sink);
            let context = Arc::clone(context);
            feeders.spawn(self.clock.driver(async move {
                let rows = caught(async move { input.execute(driver, context) }).await;
                let rows = rows.inspect_err(|error| sink.buffer.fail(error.clone()))?;
                sink.drain(rows, None).await
            }));
        }
    }
}

impl Runner for LocalExchange {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let slot = self.readers.open(partition)?;
        let schema = self.input.schema();
        let pages = futures::stream::poll_fn(move |cx| -> Poll<_> {
            self.started.call_once(|| self.feed(&context));
            slot.poll_next(cx)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, pages)))
    }

    fn close(&self) {
        self.readers.close();
        let feeders = self.feeders.lock().take();
        drop(feeders);
    }

    fn stats(&self) -> OperatorStats {
        let exchange = Some(self.sink.buffer.stats().into());
        OperatorStats { rows: self.readers.rows(), exchange, ..OperatorStats::default() }
    }
}
