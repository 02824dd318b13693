//! One named exchange: its buffer, what feeds it, and what it tells about itself.
//!
//! It is fed by a query or by uploads. With a query it has its buffer from the start. With uploads the
//! first one brings the schema, so readers may have to wait for there to be a buffer at all.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use arrow::datatypes::{DataType, Fields, Schema, SchemaRef};
use flightx_exchange::internal::{Routing, plain_schema};
use flightx_exchange::{ErrorKind, ExchangeService, LaneState, LaneStats, OutputBuffer, Writer};
use flightx_sql::ExchangeSpec;
use flightx_tables::names::resolve_name;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::coordinator::history::Query;
use crate::node::Resources;
use crate::{Error, Result};

pub(crate) struct Named {
    pub spec: ExchangeSpec,
    /// Serves the buffer, once there is one, and no other.
    pub service: ExchangeService,
    resources: Arc<Resources>,
    /// `None` until the first upload brings the schema. An error once the exchange is gone.
    buffer: watch::Sender<Option<Result<OutputBuffer>>>,
    has_query: bool,
    query: OnceLock<Arc<Query>>,
    /// By partition, the readers that wait for the first upload.
    early_readers: Vec<AtomicUsize>,
    /// The uploads that have been accepted.
    uploads: Mutex<usize>,
    created: Instant,
}

impl Named {
    /// `schema` is that of the exchange's query. Without one, it takes uploads.
    pub(super) fn new(
        spec: ExchangeSpec,
        schema: Option<SchemaRef>,
        resources: &Arc<Resources>,
    ) -> Result<Self> {
        let named = Self {
            has_query: schema.is_some(),
            early_readers: (0..spec.partitions).map(|_| AtomicUsize::new(0)).collect(),
            spec,
            service: ExchangeService::new(),
            resources: Arc::clone(resources),
            buffer: watch::Sender::new(None),
            query: OnceLock::new(),
            uploads: Mutex::new(0),
            created: Instant::now(),
        };
        schema.map(|schema| named.build(schema)).transpose()?;
        Ok(named)
    }

    pub fn buffer(&self) -> Option<OutputBuffer> {
        self.buffer.borrow().clone()?.ok()
    }

    /// Waits for the first upload, if there has been none.
    pub async fn ready(&self) -> Result<OutputBuffer> {
        let mut buffer = self.buffer.subscribe();
        let ready = buffer.wait_for(Option::is_some).await.ok().and_then(|ready| ready.clone());
        ready.ok_or_else(|| unknown(&self.spec.name))?
    }

    /// Waits until `partition` can be read, and counts as its reader meanwhile.
    pub async fn ready_for(&self, partition: usize) -> Result<()> {
        struct Counted<'a>(&'a AtomicUsize);
        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        // The buffer would say so too, but it may not exist for a long time.
        let readers = self.early_readers.get(partition).ok_or_else(|| {
            let name = &self.spec.name;
            let last = self.spec.partitions - 1;
            let message = format!(
                "exchange '{name}': partition {partition} is out of range: the last one is {last}"
            );
            Error::new(ErrorKind::OutOfRange, message)
        })?;
        readers.fetch_add(1, Relaxed);
        let _counted = Counted(readers);
        self.ready().await.map(drop)
    }

    fn build(&self, schema: SchemaRef) -> Result<OutputBuffer> {
        let ExchangeSpec { name, routing, keys, partitions, .. } = &self.spec;
        let columns: Vec<_> = schema.fields().iter().map(|field| field.name().as_str()).collect();
        let index =
            |key: &String| Ok(schema.index_of(resolve_name("key column", key, &columns)?)?);
        let keys = keys.iter().map(index).collect::<Result<_>>()?;
        let distribution = routing.distribution(keys, *partitions);
        let Resources { spill, exchange_memory, memory_limit, io, .. } = &*self.resources;
        let builder = OutputBuffer::builder(schema, distribution)
            .limit_bytes(self.spec.buffer_size)
            .page_bytes((memory_limit / 512).min(1 << 20))
            .writers(self.spec.producers)
            .memory_pool(Arc::clone(exchange_memory) as _);
        let _io = io.enter();
        let buffer = match self.spec.retain {
            true => builder.retain(spill.clone()).build()?,
            false => builder.spill(spill.clone(), self.spec.stall_timeout).build()?,
        };
        self.service.publish(name, buffer.clone())?;
        self.buffer.send_replace(Some(Ok(buffer.clone())));
        Ok(buffer)
    }

    /// The buffer for `query` to write to. Dropping the exchange aborts the query.
    pub(in crate::coordinator) fn feed_from(&self, query: &Arc<Query>) -> Result<OutputBuffer> {
        self.query.get_or_init(|| Arc::clone(query));
        self.buffer()
            .ok_or_else(|| unknown(&self.spec.name))
            .inspect_err(|error| query.abort(error.clone()))
    }

    /// Accepts an upload of rows of `schema`. A refusal leaves the exchange as it was.
    pub fn upload(&self, schema: &Schema) -> Result<(OutputBuffer, Writer)> {
        let ExchangeSpec { name, producers, .. } = &self.spec;
        let mut uploads = self.uploads.lock();
        if self.has_query {
            return Err(Error::conflict(format!(
                "the exchange '{name}' is fed by its query, and takes no uploads"
            )));
        }
        let known = self.buffer.borrow().clone();
        let buffer = known.unwrap_or_else(|| self.build(for_all_uploads(schema)))?;
        let expected = plain_schema(buffer.schema());
        let offered = plain_schema(schema);
        if !are_alike(expected.fields(), offered.fields()) {
            let expected = columns(&expected);
            let offered = columns(&offered);
            let message = format!(
                "the upload has the schema ({offered}), but the exchange '{name}' has ({expected})"
            );
            return Err(Error::invalid(message));
        }
        buffer.stats().error.map_or(Ok(()), Err)?;
        if *uploads == *producers {
            let message = format!(
                "the exchange '{name}' has had all of its uploads (producers = {producers})"
            );
            return Err(Error::conflict(message));
        }
        let writer = buffer.writer()?;
        *uploads += 1;
        Ok((buffer, writer))
    }

    pub(super) fn close(&self, reason: Error) {
        let _no_upload_builds_a_buffer = self.uploads.lock();
        if let Some(Ok(buffer)) = self.buffer.send_replace(Some(Err(reason.clone()))) {
            buffer.fail(reason.clone().into());
        }
        self.service.withdraw(&self.spec.name);
        self.query.get().inspect(|query| query.abort(reason));
    }

    pub(super) fn is_expired(&self) -> bool {
        let timeout = self.spec.idle_timeout;
        let is_idle = |buffer: OutputBuffer| {
            let stats = buffer.stats();
            stats.since_write > timeout
                && stats.lanes.iter().all(|lane| lane.readers == 0 && lane.idle > timeout)
        };
        self.created.elapsed() > timeout
            && self.buffer.receiver_count() == 0
            && self.buffer().is_none_or(is_idle)
    }

    pub fn summary(&self) -> Value {
        let stats = self.buffer().map(|buffer| buffer.stats());
        let error = stats.as_ref().and_then(|stats| stats.error.as_ref()).map(ToString::to_string);
        let waiting =
            vec![LaneStats::default(); if stats.is_some() { 0 } else { self.spec.partitions }];
        let partition = |(index, lane): (usize, &LaneStats)| {
            let (state, error) = match lane.state {
                LaneState::Waiting => ("waiting", None),
                LaneState::Flowing => ("flowing", None),
                LaneState::Backpressured => ("backpressured", None),
                LaneState::Spilling => ("spilling", None),
                LaneState::Finished => ("finished", None),
                LaneState::Left => ("failed", Some("its reader left before the end")),
                _ => ("failed", error.as_deref()),
            };
            json!({
                "partition": index,
                "state": state,
                "readers": lane.readers + self.early_readers[index].load(Relaxed),
                "rows_in": lane.rows_in,
                "rows_out": lane.rows_out,
                "buffered_bytes": lane.buffered_bytes,
                "spilled_bytes": lane.spilled_bytes,
                "error": error,
            })
        };
        let distribution = match self.spec.routing {
            Routing::RoundRobin => "SHARED".to_owned(),
            other => other.to_string(),
        };
        let lanes = stats.as_ref().map_or(&waiting, |stats| &stats.lanes);
        json!({
            "name": self.spec.name,
            "distribution": distribution,
            "keys": self.spec.keys,
            "retain": self.spec.retain,
            "query_id": self.query.get().map(|query| query.id.to_string()),
            "buffer_limit_bytes": self.spec.buffer_size,
            "buffered_bytes": stats.as_ref().map_or(0, |stats| stats.buffered_bytes),
            "error": error,
            "partitions": lanes.iter().enumerate().map(partition).collect::<Vec<_>>(),
        })
    }
}

pub(super) fn unknown(name: &str) -> Error {
    Error::not_found(format!("there is no exchange '{name}'"))
}

/// The first upload's schema, with room for later ones: they may have NULLs, or dictionaries that
/// need wider keys, as pandas picks the narrowest for each frame.
fn for_all_uploads(first: &Schema) -> SchemaRef {
    let fields = first.fields().iter().map(|field| match field.data_type() {
        DataType::Dictionary(_, values) => {
            let wide = DataType::Dictionary(Box::new(DataType::Int32), values.clone());
            field.as_ref().clone().with_data_type(wide)
        }
        _ => field.as_ref().clone(),
    });
    let fields: Vec<_> = fields.map(|field| field.with_nullable(true)).collect();
    Arc::new(Schema::new_with_metadata(fields, first.metadata().clone()))
}

/// Whether plain columns have the same names and hold the same values. Libraries differ in the
/// width of their offsets, and in what they call a list's item.
fn are_alike(a: &Fields, b: &Fields) -> bool {
    fn is_alike(a: &DataType, b: &DataType) -> bool {
        use DataType::*;
        match (a, b) {
            (Utf8 | LargeUtf8, Utf8 | LargeUtf8) | (Binary | LargeBinary, Binary | LargeBinary) => {
                true
            }
            (List(a) | LargeList(a), List(b) | LargeList(b)) => {
                is_alike(a.data_type(), b.data_type())
            }
            (Struct(a), Struct(b)) => are_alike(a, b),
            _ => a == b,
        }
    }
    a.len() == b.len()
        && a.iter()
            .zip(b)
            .all(|(a, b)| a.name() == b.name() && is_alike(a.data_type(), b.data_type()))
}

fn columns(schema: &Schema) -> String {
    let columns =
        schema.fields().iter().map(|field| format!("{} {}", field.name(), field.data_type()));
    columns.collect::<Vec<_>>().join(", ")
}
