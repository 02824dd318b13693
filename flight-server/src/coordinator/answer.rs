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
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::attempt::Forecast;
use super::job::{Job, Sink};
use super::queries::Query;
use super::{Coordinator, Named};
use crate::statement::{Explain, Format};
use crate::{Error, Result};

pub(crate) enum Answer {
    Nothing,
    Exchange(Arc<Named>),
    /// The rows that COPY, INSERT, UPDATE or DELETE changed.
    Count(u64),
    Rows(RecordBatch),
    Plan(String),
    Query(Deferred),
}

/// A query that runs when its rows are asked for.
pub(crate) struct Deferred {
    pub(super) query: Attended,
    pub(super) job: Arc<Job>,
    pub(super) forecast: Forecast,
    pub(super) analyze: Option<Explain>,
    pub(super) queues: bool,
}

/// Aborts a query when whoever wanted its answer is gone.
pub(super) struct Attended(pub Arc<Query>);

impl Drop for Attended {
    fn drop(&mut self) {
        self.0.abort(Error::cancelled("the client left before the end"));
    }
}

/// Ends a query whose driver has panicked, since others may be waiting for that.
struct Driven(Arc<Query>);

impl Drop for Driven {
    fn drop(&mut self) {
        self.0.end(Err(&vanished()));
    }
}

fn vanished() -> Error {
    Error::failed("the query stopped without an answer")
}

pub(super) enum Delivery {
    /// The result of one attempt, and where to say how reading it ended.
    Pages(OutputBuffer, oneshot::Sender<Result<()>>),
    Plan(String),
    End(Result<()>),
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
            Self::Plan(_) | Self::Query(Deferred { analyze: Some(_), .. }) => plan_schema(),
            Self::Query(deferred) => plain_schema(&deferred.job.schema()),
        }
    }

    pub fn is_plan(&self) -> bool {
        matches!(self, Self::Plan(_) | Self::Query(Deferred { analyze: Some(_), .. }))
    }

    pub fn query_id(&self) -> Option<&str> {
        match self {
            Self::Query(deferred) if deferred.queues => Some(&deferred.query.0.id),
            _ => None,
        }
    }

    /// The schema, at once, and then the rows. Dropping the stream cancels the query.
    pub fn into_messages(self, coordinator: &Arc<Coordinator>) -> Messages {
        let schema = self.schema();
        let first = FlightData::from(SchemaAsIpc::new(&schema, &IpcWriteOptions::default()));
        let rows = match self {
            Self::Nothing | Self::Exchange(_) => stream::empty().boxed(),
            Self::Count(rows) => one_value(schema, Arc::new(UInt64Array::from(vec![rows]))),
            Self::Rows(batch) => encoded(Ok(batch)),
            Self::Plan(text) => plan(text),
            Self::Query(deferred) => deferred.start(coordinator),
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

/// One attempt's rows. How they ended goes to the driver, which has the last word.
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

impl Deferred {
    fn start(self, coordinator: &Arc<Coordinator>) -> Messages {
        let Self { query: attended, job, forecast, analyze, queues } = self;
        let (deliver, deliveries) = mpsc::unbounded_channel();
        let (coordinator, query) = (Arc::clone(coordinator), Arc::clone(&attended.0));
        tokio::spawn(async move {
            let _driven = Driven(Arc::clone(&query));
            let sink =
                if analyze.is_some() { Sink::Nowhere } else { Sink::Client(deliver.clone()) };
            let outcome = coordinator.run(&query, &job, Some(forecast), &sink, queues).await;
            // A table that is dropped once the query has ended must not live on in its plan.
            drop(job);
            query.end(outcome.as_ref().copied());
            if let Some(options) = analyze.filter(|_| outcome.is_ok()) {
                let _ = deliver.send(Delivery::Plan(render(
                    &query.report(),
                    || query.details(),
                    options,
                )));
            }
            let _ = deliver.send(Delivery::End(outcome));
        });
        // A driver that panicked sends no end, and that must not look like one.
        let vanished = Delivery::End(Err(vanished()));
        let deliveries = UnboundedReceiverStream::new(deliveries).chain(stream::iter([vanished]));
        let parts = deliveries.scan(attended, |_, delivery| {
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
