//! `LocalExchange` at run time: a bounded buffer between the drivers of one task.

use std::sync::{Arc, Once};
use std::task::Poll;

use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_exchange::Reader;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::sink::{Sink, caught};
use super::slots::Slots;
use super::{Clock, OperatorStats, Runner, Workshop, from_exchange_error};
use crate::Plan;
use crate::step::{Routing, Step, partitions};

#[derive(Debug)]
pub(super) struct Exchange {
    input: Plan,
    sink: Arc<Sink>,
    readers: Arc<Slots<Reader>>,
    clock: Arc<Clock>,
    started: Once,
    /// Dropping them stops them. `None` once closed.
    feeders: Mutex<Option<JoinSet<flightx_exchange::Result<()>>>>,
}

impl Exchange {
    pub fn new(workshop: &Workshop, step: &Step, routing: Routing) -> Result<Self> {
        let sink = Arc::new(Sink::local(workshop, step, routing)?);
        let readers = (0..step.partitions()).map(|lane| sink.buffer.reader(lane));
        let readers =
            readers.collect::<flightx_exchange::Result<Vec<_>>>().map_err(from_exchange_error)?;
        Ok(Self {
            input: Arc::clone(step.input()?),
            readers: Slots::new(step.schema(), readers.into_iter()),
            sink,
            clock: Arc::clone(&workshop.clock),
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
            let (input, sink, context) =
                (Arc::clone(&self.input), Arc::clone(&self.sink), Arc::clone(context));
            feeders.spawn(self.clock.driver(async move {
                let rows = caught(async move { input.execute(driver, context) }).await;
                let rows = rows.inspect_err(|error| sink.buffer.fail(error.clone()))?;
                sink.drain(rows, None).await
            }));
        }
    }
}

impl Runner for Exchange {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (slot, schema) = (self.readers.open(partition)?, self.input.schema());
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
