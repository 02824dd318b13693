//! What a statement yields, and its rows as Flight messages.
//!
//! A query is driven by a task of its own and not by its client's stream, so that it can be killed,
//! or lose a worker, while the client is not reading.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::{FlightData, SchemaAsIpc};
use flightx_exchange::OutputBuffer;
use flightx_exchange::internal::{Message, Messages, plain_schema, serve_plain};
use flightx_planner::explain::Report;
use flightx_planner::plan::Settings;
use flightx_sql::{Explain, Format};
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::Statements;
use crate::coordinator::exchanges::Named;
use crate::coordinator::history::Query;
use crate::coordinator::homes::Placement;
use crate::coordinator::results::WorkerResult;
use crate::coordinator::scheduler::{
    Delivery, Destination, Dispatcher, EarlyPlan, Execution, Job, Policy,
};
use crate::{Error, Result};

pub(crate) enum Answer {
    Nothing,
    Exchange(Arc<Named>),
    /// The rows that COPY, INSERT, UPDATE or DELETE changed.
    Count(u64),
    Rows(RecordBatch),
    Plan(String),
    Query(PendingQuery),
}

/// A query that runs when its rows are asked for.
pub(crate) struct PendingQuery {
    pub(super) query: Arc<Query>,
    pub(super) abort: AbortOnDrop,
    pub(super) scheduler: Arc<Dispatcher>,
    pub(super) job: Arc<Job>,
    pub(super) early_plan: EarlyPlan,
    /// For EXPLAIN ANALYZE, which yields the report instead of the rows.
    pub(super) analyze: Option<Explain>,
    /// If the workers are to serve the rows.
    pub(super) placement: Option<Placement>,
    pub(super) queues: bool,
}

/// Aborts a query when whoever wanted its answer is gone.
pub(super) struct AbortOnDrop(Option<Arc<Query>>);

impl AbortOnDrop {
    pub fn new(query: &Arc<Query>) -> Self {
        Self(Some(Arc::clone(query)))
    }

    pub fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        if let Some(query) = &self.0 {
            query.abort(Error::cancelled("the client left before the end"));
        }
    }
}

/// Ends a query whose task has panicked, since others may be waiting for that.
struct EndOnDrop(Arc<Query>);

impl Drop for EndOnDrop {
    fn drop(&mut self) {
        self.0.end(Err(&vanished()));
    }
}

fn vanished() -> Error {
    Error::failed("the query stopped without an answer")
}

pub(super) fn plan_schema() -> SchemaRef {
    one_column("plan", DataType::Utf8)
}

fn one_column(name: &str, data_type: DataType) -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new(name, data_type, true)]))
}

pub(super) fn render(
    report: &Report,
    json: impl FnOnce() -> serde_json::Value,
    options: Explain,
) -> String {
    match options.format {
        Format::Text => report.to_text(options.verbose),
        Format::Json => format!("{:#}", json()),
        Format::Graphviz => report.to_graphviz(),
    }
}

impl Answer {
    /// As clients get it. It has no columns if the statement has no result.
    pub fn schema(&self) -> SchemaRef {
        match self {
            Self::Nothing | Self::Exchange(_) => Arc::new(Schema::empty()),
            Self::Count(_) => one_column("count", DataType::UInt64),
            Self::Rows(batch) => batch.schema(),
            Self::Plan(_) | Self::Query(PendingQuery { analyze: Some(_), .. }) => plan_schema(),
            Self::Query(pending) => plain_schema(&pending.job.schema()),
        }
    }

    pub fn is_plan(&self) -> bool {
        matches!(self, Self::Plan(_) | Self::Query(PendingQuery { analyze: Some(_), .. }))
    }

    pub fn query_id(&self) -> Option<String> {
        match self {
            Self::Query(pending) if pending.queues => Some(pending.query.id.to_string()),
            _ => None,
        }
    }

    /// `schema`, which is its own but for metadata, at once, and then the rows. Dropping the stream
    /// cancels the query.
    pub fn into_messages(self, schema: SchemaRef) -> Messages {
        let first = FlightData::from(SchemaAsIpc::new(&schema, &IpcWriteOptions::default()));
        let rows = match self {
            Self::Nothing | Self::Exchange(_) => stream::empty().boxed(),
            Self::Count(rows) => one_value(schema, Arc::new(UInt64Array::from(vec![rows]))),
            Self::Rows(batch) => encoded(Ok(batch)),
            Self::Plan(text) => plan(text),
            Self::Query(pending) => pending.start(),
        };
        stream::iter([Ok(first.into())]).chain(rows).boxed()
    }
}

fn encoded(batch: Result<RecordBatch, arrow::error::ArrowError>) -> Messages {
    let messages = FlightDataEncoderBuilder::new().build(stream::iter([batch.map_err(Into::into)]));
    let is_rows = |(index, message): (usize, Result<Message, _>)| async move {
        (index > 0 || message.is_err()).then_some(message)
    };
    messages.map_ok(Message::from).map_err(Status::from).enumerate().filter_map(is_rows).boxed()
}

fn one_value(schema: SchemaRef, column: ArrayRef) -> Messages {
    encoded(RecordBatch::try_new(schema, vec![column]))
}

fn plan(text: String) -> Messages {
    one_value(plan_schema(), Arc::new(StringArray::from(vec![text])))
}

/// One attempt's rows. How they ended goes to the scheduler, which has the last word.
fn pages(buffer: OutputBuffer, done: oneshot::Sender<Result<()>>) -> Messages {
    let messages =
        serve_plain(&buffer, 0).unwrap_or_else(|error| stream::iter([Err(error.into())]).boxed());
    let rows =
        stream::unfold((messages, done, true), |(mut messages, done, mut is_schema)| async move {
            let outcome = loop {
                match messages.next().await {
                    Some(Ok(_)) if is_schema => is_schema = false,
                    Some(Ok(message)) => return Some((Ok(message), (messages, done, false))),
                    Some(Err(status)) => break Err(Error::from_peer("the query", &status)),
                    None => break Ok(()),
                }
            };
            let _ = done.send(outcome);
            None
        });
    rows.boxed()
}

impl PendingQuery {
    pub fn is_on_workers(&self) -> bool {
        self.placement.is_some()
    }

    /// Opens the homes of its result. The query starts with their first reader, and never runs again,
    /// since its endpoints are fixed.
    pub async fn offer_on_workers(self, statements: &Statements) -> Result<Arc<WorkerResult>> {
        let Self { query, abort, scheduler, job, early_plan, placement, queues, .. } = self;
        let placement = placement.ok_or_else(|| Error::failed("the result has no workers"))?;
        let buffer_bytes = Settings::of(job.state.config_options()).output_buffer_size.0;
        let opened =
            statements.results.open(&statements.node, placement, &query, buffer_bytes).await;
        let result = opened.inspect_err(|error| query.end(Err(error)))?;
        abort.disarm();
        let served = Arc::clone(&result);
        tokio::spawn(async move {
            let _end = EndOnDrop(Arc::clone(&query));
            let filled = async {
                served.first_reader.wait().await;
                served.homes.fill(&job.schema()).await
            };
            let run = async {
                query.unless_aborted(filled).await?;
                let policy = Policy { queues, may_retry: false };
                let execution = Execution::submit(
                    &scheduler,
                    &query,
                    Arc::clone(&job),
                    Some(early_plan),
                    policy,
                );
                let homes = Arc::clone(&served);
                execution
                    .await?
                    .run(Destination::Workers(Arc::new(move || homes.homes.rows())))
                    .await
            };
            let outcome = run.await;
            query.end(outcome.as_ref().copied());
            outcome.unwrap_or_else(|error| served.homes.fail(&error));
        });
        Ok(result)
    }

    fn start(self) -> Messages {
        let Self { query, abort, scheduler, job, early_plan, analyze, queues, .. } = self;
        let (deliver, deliveries) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let _end = EndOnDrop(Arc::clone(&query));
            let destination = if analyze.is_some() {
                Destination::Nowhere
            } else {
                Destination::Client(deliver.clone())
            };
            let policy = Policy { queues, may_retry: true };
            let submitted = Execution::submit(&scheduler, &query, job, Some(early_plan), policy);
            let outcome = submitted.and_then(|execution| execution.run(destination)).await;
            query.end(outcome.as_ref().copied());
            if let Some(options) = analyze.filter(|_| outcome.is_ok()) {
                let text = render(&query.report(), || query.details(), options);
                let _ = deliver.send(Delivery::Plan(text));
            }
            let _ = deliver.send(Delivery::End(outcome));
        });
        // A task that panicked sends no end, and that must not look like one.
        let vanished = Delivery::End(Err(vanished()));
        let deliveries = UnboundedReceiverStream::new(deliveries).chain(stream::iter([vanished]));
        // The stream holds `abort`, so a client that leaves takes the query with it.
        let parts = deliveries.scan(abort, |_, delivery| {
            std::future::ready(match delivery {
                Delivery::Pages(buffer, done) => Some(pages(buffer, done)),
                Delivery::Plan(text) => Some(plan(text)),
                Delivery::End(Err(error)) => Some(stream::iter([Err(error.into())]).boxed()),
                Delivery::End(Ok(())) => None,
            })
        });
        parts.flatten().boxed()
    }
}
