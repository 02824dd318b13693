//! Named exchanges: output buffers on the coordinator that any Flight client may read or feed.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use arrow::datatypes::{Schema, SchemaRef};
use flightx_exchange::internal::plain_schema;
use flightx_exchange::{Distribution, ExchangeService, LaneState, LaneStats, OutputBuffer, Writer};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::job::nullable;
use super::queries::Query;
use crate::node::Resources;
use crate::statement::{ExchangeSpec, Spread};
use crate::{Error, Result, tables};

const MAX_EXCHANGES: usize = 1000;

pub(crate) struct Exchanges {
    resources: Arc<Resources>,
    /// By the name in lower case.
    named: Mutex<BTreeMap<String, Arc<Named>>>,
}

pub(crate) struct Named {
    pub spec: ExchangeSpec,
    /// Serves the buffer, once there is one, and no other.
    pub service: ExchangeService,
    resources: Arc<Resources>,
    /// `None` until the first upload brings the schema. An error once the exchange is gone.
    buffer: watch::Sender<Option<Result<OutputBuffer>>>,
    query: OnceLock<Arc<Query>>,
    /// The uploads that have been accepted.
    uploads: Mutex<usize>,
    created: Instant,
}

impl Exchanges {
    pub fn new(resources: Arc<Resources>) -> Self {
        Self { resources, named: Mutex::default() }
    }

    pub fn create(&self, spec: ExchangeSpec, schema: Option<SchemaRef>) -> Result<Arc<Named>> {
        let (key, mut all) = (spec.name.to_lowercase(), self.named.lock());
        if all.contains_key(&key) {
            return Err(Error::conflict(format!("the exchange '{}' already exists", spec.name)));
        } else if all.len() >= MAX_EXCHANGES {
            let message =
                format!("the limit of {MAX_EXCHANGES} named exchanges is reached; drop one");
            return Err(Error::exhausted(message));
        }
        let named = Arc::new(Named {
            spec,
            service: ExchangeService::new(),
            resources: Arc::clone(&self.resources),
            buffer: watch::Sender::new(None),
            query: OnceLock::new(),
            uploads: Mutex::new(0),
            created: Instant::now(),
        });
        schema.map(|schema| named.build(schema)).transpose()?;
        all.insert(key, Arc::clone(&named));
        Ok(named)
    }

    pub fn get(&self, name: &str) -> Result<Arc<Named>> {
        self.named.lock().get(&name.to_lowercase()).cloned().ok_or_else(|| unknown(name))
    }

    pub fn all(&self) -> Vec<Arc<Named>> {
        self.named.lock().values().cloned().collect()
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let named = self.named.lock().remove(&name.to_lowercase()).ok_or_else(|| unknown(name))?;
        named.close(Error::cancelled(format!("the exchange '{name}' was dropped")));
        Ok(())
    }

    pub fn drop_all(&self, reason: &Error) {
        let all = std::mem::take(&mut *self.named.lock());
        all.values().for_each(|named| named.close(reason.clone()));
    }

    pub fn expire(&self) {
        let expired: Vec<_> =
            self.named.lock().extract_if(.., |_, named| named.is_expired()).collect();
        for (_, named) in expired {
            let ExchangeSpec { name, idle_timeout, .. } = &named.spec;
            let message =
                format!("the exchange '{name}' expired after {idle_timeout:?} (idle_timeout)");
            tracing::info!("{}", message.escape_debug());
            named.close(Error::cancelled(message));
        }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.all().iter().filter_map(|named| named.buffer()).map(|b| b.stats().buffered_bytes).sum()
    }

    pub fn is_in_use(&self) -> bool {
        let buffers = self.all().into_iter().filter_map(|named| named.buffer());
        buffers.flat_map(|buffer| buffer.stats().lanes).any(|lane| lane.readers > 0)
    }
}

fn unknown(name: &str) -> Error {
    Error::not_found(format!("there is no exchange '{name}'"))
}

impl Named {
    pub fn buffer(&self) -> Option<OutputBuffer> {
        self.buffer.borrow().clone()?.ok()
    }

    /// Waits for the first upload, if there has been none.
    pub async fn ready(&self) -> Result<OutputBuffer> {
        let mut buffer = self.buffer.subscribe();
        let ready = buffer.wait_for(Option::is_some).await.ok().and_then(|ready| ready.clone());
        ready.ok_or_else(|| unknown(&self.spec.name))?
    }

    fn build(&self, schema: SchemaRef) -> Result<OutputBuffer> {
        let ExchangeSpec { name, spread, partitions: lanes, .. } = self.spec.clone();
        let distribution = match spread {
            Spread::Single => Distribution::Single,
            Spread::Broadcast => Distribution::Broadcast { lanes },
            Spread::Shared => Distribution::RoundRobin { lanes },
            Spread::Hash(keys) => {
                let columns: Vec<_> = schema.fields().iter().map(|f| f.name().as_str()).collect();
                let index = |key: &String| {
                    Ok(schema.index_of(tables::resolve_name("key column", key, &columns)?)?)
                };
                Distribution::Hash { keys: keys.iter().map(index).collect::<Result<_>>()?, lanes }
            }
        };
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
    pub(super) fn feed_from(&self, query: &Arc<Query>) -> Result<OutputBuffer> {
        self.query.get_or_init(|| Arc::clone(query));
        self.buffer()
            .ok_or_else(|| unknown(&self.spec.name))
            .inspect_err(|error| query.abort(error.clone()))
    }

    /// Accepts an upload of rows of `schema`. A refusal leaves the exchange as it was.
    pub fn upload(&self, schema: &Schema) -> Result<(OutputBuffer, Writer)> {
        let (ExchangeSpec { name, producers, .. }, mut uploads) = (&self.spec, self.uploads.lock());
        if self.query.get().is_some() {
            return Err(Error::conflict(format!(
                "the exchange '{name}' is fed by its query, and takes no uploads"
            )));
        }
        let known = self.buffer.borrow().clone();
        let buffer = known.unwrap_or_else(|| self.build(nullable(schema)))?;
        let (expected, offered) = (plain_schema(buffer.schema()), plain_schema(schema));
        let is_alike = expected.fields().len() == offered.fields().len()
            && (expected.fields().iter().zip(offered.fields()))
                .all(|(a, b)| a.name() == b.name() && a.data_type() == b.data_type());
        if !is_alike {
            let (expected, offered) = (columns(&expected), columns(&offered));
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

    fn close(&self, reason: Error) {
        let _no_upload_builds_a_buffer = self.uploads.lock();
        if let Some(Ok(buffer)) = self.buffer.send_replace(Some(Err(reason.clone()))) {
            buffer.fail(reason.clone().into());
        }
        self.service.withdraw(&self.spec.name);
        self.query.get().inspect(|query| query.abort(reason));
    }

    fn is_expired(&self) -> bool {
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
                "readers": lane.readers,
                "rows_in": lane.rows_in,
                "rows_out": lane.rows_out,
                "buffered_bytes": lane.buffered_bytes,
                "spilled_bytes": lane.spilled_bytes,
                "error": error,
            })
        };
        let (distribution, keys) = match &self.spec.spread {
            Spread::Single => ("SINGLE", &[][..]),
            Spread::Hash(keys) => ("HASH", &keys[..]),
            Spread::Broadcast => ("BROADCAST", &[][..]),
            Spread::Shared => ("SHARED", &[][..]),
        };
        let lanes = stats.as_ref().map_or(&waiting, |stats| &stats.lanes);
        json!({
            "name": self.spec.name,
            "distribution": distribution,
            "keys": keys,
            "retain": self.spec.retain,
            "query_id": self.query.get().map(|query| &query.id),
            "buffer_limit_bytes": self.spec.buffer_size,
            "buffered_bytes": stats.as_ref().map_or(0, |stats| stats.buffered_bytes),
            "error": error,
            "partitions": lanes.iter().enumerate().map(partition).collect::<Vec<_>>(),
        })
    }
}

fn columns(schema: &Schema) -> String {
    let columns =
        schema.fields().iter().map(|field| format!("{} {}", field.name(), field.data_type()));
    columns.collect::<Vec<_>>().join(", ")
}
