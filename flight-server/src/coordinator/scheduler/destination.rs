//! Where the rows of a phase's root go.
//!
//! The root always runs on the coordinator and writes to a buffer there. A [`Destination`] reads that buffer
//! or has it read, and its outcome becomes the scheduler's `Delivered` event.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use flightx_exchange::internal::plain_schema;
use flightx_exchange::kernel::retained_bytes;
use flightx_exchange::{Distribution, OutputBuffer};
use flightx_planner::plan::{DistributedPlan, Phase};
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::job::Job;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) enum Destination {
    /// The stream of a DoGet.
    Client(mpsc::UnboundedSender<Delivery>),
    /// A named exchange. The root writes straight into its buffer.
    Exchange(OutputBuffer),
    Memory(Arc<Collected>),
    /// The workers serve the result, so the root has no rows. This counts those written and those read.
    Workers(Arc<dyn Fn() -> (u64, u64) + Send + Sync>),
    /// EXPLAIN ANALYZE drops the rows. The root of an exchange on the workers has none.
    Nowhere,
}

/// The parts of a client's stream, in order.
pub(crate) enum Delivery {
    /// The result of one attempt, and where to say how reading it ended.
    Pages(OutputBuffer, oneshot::Sender<Result<()>>),
    Plan(String),
    End(Result<()>),
}

/// Rows in the coordinator's memory, which count against its limit until this is dropped.
pub(crate) struct Collected {
    pages: Mutex<Vec<RecordBatch>>,
    reservation: MemoryReservation,
}

impl Collected {
    /// `name` says in an error what has grown too large.
    pub fn new(state: &SessionState, name: &str) -> Arc<Self> {
        let reservation = MemoryConsumer::new(name).register(&state.runtime_env().memory_pool);
        Arc::new(Self { pages: Mutex::default(), reservation })
    }

    pub fn take_pages(&self) -> Vec<RecordBatch> {
        std::mem::take(&mut self.pages.lock())
    }

    pub fn take_memory(&self) -> MemoryReservation {
        self.reservation.split(self.reservation.size())
    }

    /// Replaces whatever an earlier attempt left.
    async fn fill_from(&self, buffer: &OutputBuffer) -> Result<()> {
        self.pages.lock().clear();
        self.reservation.free();
        let mut pages = buffer.reader(0)?;
        while let Some(page) = pages.try_next().await? {
            self.reservation.try_grow(retained_bytes(&page))?;
            self.pages.lock().push(page);
        }
        Ok(())
    }
}

impl Destination {
    /// The buffer that the root must write to, if not one of its own.
    pub(super) fn buffer(&self, job: &Job, plan: &DistributedPlan) -> Result<Option<OutputBuffer>> {
        Ok(match self {
            Self::Exchange(buffer) => Some(buffer.clone()),
            // The client has been told the logical plan's types, and the root casts to its buffer's.
            Self::Client(_) if !has_announced_types(job, plan)? => {
                let builder = OutputBuffer::builder(job.schema(), Distribution::Single);
                Some(builder.limit_bytes(plan.settings.output_buffer_size.0).build()?)
            }
            Self::Client(_) | Self::Memory(_) | Self::Workers(_) | Self::Nowhere => None,
        })
    }

    /// The rows that a client has read of the result, if more of them wait for it.
    pub(super) fn read_with_more_waiting(&self, root: &OutputBuffer) -> Option<u64> {
        let (written, read) = match self {
            Self::Client(_) => {
                root.stats().lanes.first().map(|lane| (lane.rows_in, lane.rows_out))?
            }
            Self::Workers(rows) => rows(),
            Self::Exchange(_) | Self::Memory(_) | Self::Nowhere => return None,
        };
        (written > read).then_some(read)
    }

    /// Returns when every row of `buffer` has been read. An exchange's readers are not waited for.
    pub(super) async fn consume(&self, buffer: &OutputBuffer) -> Result<()> {
        match self {
            Self::Exchange(_) => Ok(()),
            Self::Client(deliveries) => {
                let (done, read) = oneshot::channel();
                let _ = deliveries.send(Delivery::Pages(buffer.clone(), done));
                read.await.map_err(|_| Error::cancelled("the client left"))?
            }
            Self::Memory(collected) => collected.fill_from(buffer).await,
            Self::Workers(_) | Self::Nowhere => {
                Ok(buffer.reader(0)?.try_for_each(async |_| Ok(())).await?)
            }
        }
    }
}

fn has_announced_types(job: &Job, plan: &DistributedPlan) -> Result<bool> {
    let pages = plain_schema(&*plan.schema()?);
    let announced = plain_schema(&job.schema());
    let mut pairs = pages.fields().iter().zip(announced.fields());
    Ok(pairs.all(|(a, b)| a.data_type().equals_datatype(b.data_type())))
}

/// The destination of a scalar subquery: gives its value to the phases after it.
pub(super) async fn resolve_subquery(phase: &Phase, buffer: &OutputBuffer) -> Result<()> {
    let mut pages = buffer.reader(0)?;
    let mut value = None;
    while let Some(page) = pages.try_next().await? {
        for row in 0..page.num_rows() {
            if value.replace(ScalarValue::try_from_array(page.column(0), row)?).is_some() {
                return Err(Error::failed("a scalar subquery returned more than one row"));
            }
        }
    }
    let null = || ScalarValue::try_from(buffer.schema().field(0).data_type());
    Ok(phase.resolve(value.map_or_else(null, Ok)?)?)
}
