//! Runs a planned query to its end: admission, then attempts, each of which runs its phases in turn.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::LogicalPlan;
use flightx_exchange::internal::plain_schema;
use flightx_exchange::{Distribution, ErrorKind, OutputBuffer};
use flightx_planner::fragment::{DistributedPlan, Phase, WriteTo};
use futures::future::select_all;
use futures::{TryFutureExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::Coordinator;
use super::answer::Delivery;
use super::attempt::{Attempt, Forecast};
use super::queries::Query;
use super::stage::Stage;
use super::workers::Member;
use crate::{Error, Result, format_size};

const MAX_ATTEMPTS: usize = 5;
/// A consumer can hear of a worker's end a moment before the coordinator does.
const LOSS_DELAY: Duration = Duration::from_millis(1500);

/// An optimised query, with the session as it was then.
pub(super) struct Job {
    pub state: SessionState,
    pub logical: LogicalPlan,
    pub overrides: Vec<(String, String)>,
    pub write: Option<WriteTo>,
}

/// Where the rows of a root go.
pub(super) enum Sink {
    Client(mpsc::UnboundedSender<Delivery>),
    /// The root writes straight into it.
    Exchange(OutputBuffer),
    Memory(Mutex<Vec<RecordBatch>>, MemoryReservation),
    Nowhere,
}

impl Job {
    /// The schema of the result. Any column may hold NULLs, as in every page of a query.
    pub fn schema(&self) -> SchemaRef {
        nullable(self.logical.schema().inner())
    }
}

pub(super) fn nullable(schema: &Schema) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

impl Sink {
    pub fn memory(state: &SessionState, name: &str) -> Self {
        Self::Memory(
            Mutex::default(),
            MemoryConsumer::new(name).register(&state.runtime_env().memory_pool),
        )
    }

    pub fn into_batches(self) -> Option<(Vec<RecordBatch>, MemoryReservation)> {
        let Self::Memory(batches, reservation) = self else { return None };
        Some((batches.into_inner(), reservation))
    }

    /// The buffer that the root must write to, if not one of its own.
    fn buffer(&self, job: &Job, plan: &DistributedPlan) -> Result<Option<OutputBuffer>> {
        let is_as_announced = || {
            let (pages, announced) = (plain_schema(&*plan.schema()?), plain_schema(&job.schema()));
            let mut pairs = pages.fields().iter().zip(announced.fields());
            Result::<_>::Ok(pairs.all(|(a, b)| a.data_type().equals_datatype(b.data_type())))
        };
        Ok(match self {
            Self::Exchange(buffer) => Some(buffer.clone()),
            // The client has been told the logical plan's types, and the root casts to its buffer's.
            Self::Client(_) if !is_as_announced()? => {
                let builder = OutputBuffer::builder(job.schema(), Distribution::Single);
                Some(builder.limit_bytes(plan.settings.output_buffer_size).build()?)
            }
            Self::Client(_) | Self::Memory(..) | Self::Nowhere => None,
        })
    }

    /// Ends the client's stream, which has had every row.
    fn answer(&self, query: &Query) {
        if let Self::Client(deliveries) = self
            && query.answer()
        {
            let _ = deliveries.send(Delivery::End(Ok(())));
        }
    }

    async fn consume(&self, buffer: &OutputBuffer) -> Result<()> {
        match self {
            Self::Exchange(_) => {}
            Self::Client(deliveries) => {
                let (done, read) = oneshot::channel();
                let _ = deliveries.send(Delivery::Pages(buffer.clone(), done));
                read.await.map_err(|_| Error::cancelled("the client left"))??;
            }
            Self::Memory(batches, reservation) => {
                batches.lock().clear();
                reservation.free();
                let mut pages = buffer.reader(0)?;
                while let Some(page) = pages.try_next().await? {
                    reservation.try_grow(flightx_exchange::kernel::retained_bytes(&page)).map_err(
                        |_| {
                            let (name, held) = (
                                reservation.consumer().name(),
                                format_size(reservation.size() as u64),
                            );
                            Error::exhausted(format!(
                                "{name} holds {held}, and the memory limit leaves it no more"
                            ))
                        },
                    )?;
                    batches.lock().push(page);
                }
            }
            Self::Nowhere => buffer.reader(0)?.try_for_each(async |_| Ok(())).await?,
        }
        Ok(())
    }
}

/// Gives a scalar subquery's value to the phases after it.
async fn resolve(phase: &Phase, buffer: &OutputBuffer) -> Result<()> {
    let (mut pages, mut value) = (buffer.reader(0)?, None);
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

/// The loss of a worker, if that is what lies behind `error`.
async fn loss_behind(workers: &[Arc<Member>], error: &Error) -> Option<Error> {
    if workers.is_empty() || !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::NotFound) {
        return None;
    }
    let losses = select_all(workers.iter().map(|worker| Box::pin(worker.lost.wait())));
    Some(timeout(LOSS_DELAY, losses).await.ok()?.0.clone())
}

impl Coordinator {
    /// Runs `job`, and again after the loss of a worker, unless that could repeat a row or a file.
    pub(super) async fn run(
        &self,
        query: &Query,
        job: &Arc<Job>,
        mut forecast: Option<Forecast>,
        sink: &Sink,
        queues: bool,
    ) -> Result<()> {
        // The last query of this client may still hold a slot and memory.
        let admitted = async {
            match self.admission.is_full() {
                true => self.queries.all_settled().await,
                false => self.queries.settled().await,
            }
            self.admission.admit().await
        };
        let _slot = match queues {
            true => Some(query.unless_aborted(admitted).await?),
            false => None,
        };
        let mut losses: Vec<Error> = Vec::new();
        loop {
            let planning = query.unless_aborted(self.plan_attempt(job, forecast.take()));
            let attempt = planning.await.map_err(|error| match losses.last() {
                Some(loss) if !error.is_cancelled() => {
                    Error::new(error.kind(), format!("{loss}, and {error}"))
                }
                _ => error,
            })?;
            let (workers, is_tried) = (attempt.workers.clone(), attempt.plan.is_tried());
            let mut output = None;
            let Err(error) = self.run_attempt(query, job, attempt, sink, &mut output).await else {
                return Ok(());
            };
            // No task has started. Some fragment may be unable to travel, which a trial will find.
            let is_refused = matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Failed);
            if is_refused && !is_tried && output.is_none() {
                query.forget_attempt();
                continue;
            }
            let loss = query.unless_aborted(async { Ok(loss_behind(&workers, &error).await) });
            let Some(loss) = loss.await? else { return Err(error) };
            // The buffer has failed by now, so its count is final.
            let sent_rows = matches!(sink, Sink::Client(_))
                && output.is_some_and(|buffer| buffer.stats().lanes[0].rows_out > 0);
            if sent_rows || job.write.is_some() || losses.len() + 1 == MAX_ATTEMPTS {
                return Err(loss);
            }
            tracing::info!("running query {} again, because {loss}", query.id);
            losses.push(loss);
        }
    }

    /// `output` gets the buffer of the result, once there is one.
    pub(super) async fn run_attempt(
        &self,
        query: &Query,
        job: &Job,
        attempt: Attempt,
        sink: &Sink,
        output: &mut Option<OutputBuffer>,
    ) -> Result<()> {
        let Attempt { plan, report, workers, mut leases } = attempt;
        let number = query.attempt(report);
        for (index, phase) in plan.phases.iter().enumerate() {
            let (key, fragments) =
                (format!("{}.{number}.{index}", query.id), phase.fragments.clone());
            let mut stage =
                Stage::new(self, query, key, &plan, fragments, &workers, &job.overrides);
            let work = async {
                if phase.is_subquery() {
                    let buffer = stage.prepare(None).await?;
                    return tokio::try_join!(resolve(phase, &buffer), stage.run()).map(drop);
                }
                let buffer = output.insert(stage.prepare(sink.buffer(job, &plan)?).await?);
                let consumed = sink.consume(buffer).inspect_ok(|()| {
                    // The client need not wait for the workers to let go of their tasks.
                    if !workers.is_empty() {
                        sink.answer(query);
                    }
                });
                let mut consumed = std::pin::pin!(futures::future::maybe_done(consumed));
                let mut running = Box::pin(stage.run());
                tokio::select! {
                    outcome = &mut running => outcome?,
                    () = &mut consumed => {
                        consumed.as_mut().output_mut().into_iter().try_for_each(|outcome| outcome.clone())?;
                        (&mut running).await?;
                    }
                }
                drop(running);
                leases.clear();
                tokio::select! {
                    () = &mut consumed => consumed.take_output().unwrap_or(Ok(())),
                    never = stage.watch() => match never {},
                }
            };
            // A worker that is lost after the last row has lost nothing.
            let outcome = query.unless_aborted(work).await;
            let outcome = if query.is_answered() { Ok(()) } else { outcome };
            if let (Err(error), Some(buffer)) = (&outcome, &output) {
                buffer.fail(error.clone().into());
            }
            stage
                .release(
                    outcome
                        .clone()
                        .err()
                        .unwrap_or_else(|| Error::cancelled("the query has ended")),
                )
                .await;
            outcome?;
        }
        Ok(())
    }
}
