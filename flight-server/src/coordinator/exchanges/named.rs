//! One named exchange: its homes, what feeds them, and what it tells about itself.
//!
//! It is fed by a query or by uploads. Unless it has a query or declares its columns, the first upload
//! brings the schema, and until then its homes have no buffers.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use arrow::datatypes::SchemaRef;
use flightx_exchange::OutputBuffer;
use flightx_planner::plan::Routing;
use flightx_sql::{ExchangeSpec, Partitioning};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::intake::Uploads;
use crate::coordinator::history::Query;
use crate::coordinator::homes::{HomeSet, Placement};
use crate::coordinator::spool::SpooledRows;
use crate::node::Node;
use crate::protocol::{HomeSpec, PartitionReport, PartitionState};
use crate::{Error, Result};

pub(crate) struct Named {
    pub spec: ExchangeSpec,
    pub homes: HomeSet,
    /// Of all homes together.
    buffer_bytes: usize,
    /// Without them, a query feeds it.
    pub(super) uploads: Option<Uploads<Self>>,
    /// `None` until the homes have their buffers. An error if they never will.
    pub(super) schema: watch::Sender<Option<Result<SchemaRef>>>,
    /// What the first home was opened with.
    pub(super) home: HomeSpec,
    /// Under task retry, its rows until it fails or is closed.
    pub(super) spooled: Mutex<Option<Arc<SpooledRows>>>,
    query: OnceLock<Arc<Query>>,
    /// Why it failed as a whole, or was closed.
    ending: OnceLock<Error>,
    /// When it was made, or last heard from an upload.
    touched: Mutex<Instant>,
}

/// Whether the coordinator's buffer can take the rows as they are, with no plan to route them.
pub(in crate::coordinator) fn is_routed_by_buffer(
    spec: &ExchangeSpec,
    placement: &Placement,
) -> bool {
    placement.workers.is_empty() && home_routing(spec, placement) != Routing::ByNumber
}

pub(in crate::coordinator) fn home_routing(spec: &ExchangeSpec, placement: &Placement) -> Routing {
    match spec.partitioning {
        Partitioning::Single => Routing::Single,
        Partitioning::Broadcast => Routing::Broadcast,
        Partitioning::Shared => Routing::RoundRobin,
        Partitioning::Hash(_) if placement.workers.is_empty() => Routing::Hash,
        _ => Routing::ByNumber,
    }
}

impl Named {
    /// Readers may come once the future has ended.
    pub(super) fn open(
        spec: ExchangeSpec,
        placement: Placement,
        uploads: Option<Uploads<Self>>,
        node: &Arc<Node>,
    ) -> (Arc<Self>, BoxFuture<'static, Result<()>>) {
        let routing = home_routing(&spec, &placement);
        let buffer_bytes = spec.buffer_bytes(node.resources.memory_limit);
        let home = HomeSpec {
            id: placement.id,
            name: spec.name.clone(),
            partitions: spec.partitions,
            index: 0,
            homes: placement.count(),
            routing,
            keys: if routing == Routing::Hash {
                spec.partitioning.keys().to_vec()
            } else {
                Vec::new()
            },
            buffer_bytes: buffer_bytes.div_ceil(placement.count()),
            writers: if is_routed_by_buffer(&spec, &placement) { spec.producers } else { 1 },
            retain: spec.retain,
            stall_timeout: spec.stall_timeout,
        };
        let (homes, opened) = HomeSet::open(node, placement, home.clone());
        let named = Self {
            spec,
            homes,
            buffer_bytes,
            uploads,
            schema: watch::Sender::new(None),
            home,
            spooled: Mutex::default(),
            query: OnceLock::new(),
            ending: OnceLock::new(),
            touched: Mutex::new(Instant::now()),
        };
        (Arc::new(named), opened)
    }

    pub fn schema(&self) -> Option<SchemaRef> {
        self.schema.borrow().clone()?.ok()
    }

    /// Waits for the first upload, if the schema comes from that.
    pub async fn ready(&self) -> Result<SchemaRef> {
        let mut schema = self.schema.subscribe();
        let ready = schema.wait_for(Option::is_some).await.ok().and_then(|ready| ready.clone());
        ready.ok_or_else(|| unknown(&self.spec.name))?
    }

    /// Gives the homes their buffers, and returns the coordinator's, if that is the home.
    pub(in crate::coordinator) async fn fill(
        &self,
        schema: SchemaRef,
    ) -> Result<Option<OutputBuffer>> {
        let own = self.homes.fill(&schema).await?;
        self.schema.send_modify(|known| _ = known.get_or_insert(Ok(schema)));
        Ok(own)
    }

    /// From now on, dropping the exchange aborts `query`.
    pub(in crate::coordinator) fn feed_from(
        &self,
        query: &Arc<Query>,
        spooled: Option<Arc<SpooledRows>>,
    ) {
        self.query.get_or_init(|| Arc::clone(query));
        // The pages of a SHARED exchange have no partition until they are read.
        *self.spooled.lock() = spooled.filter(|_| self.home.routing != Routing::RoundRobin);
        self.ending.get().inspect(|reason| self.fail(reason));
    }

    /// Whether it still takes and gives rows.
    pub(super) fn check(&self) -> Result<()> {
        self.ending.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn touch(&self) {
        *self.touched.lock() = Instant::now();
    }

    /// Gives `reason` to every reader and upload. The first reason counts.
    pub(in crate::coordinator) fn fail(&self, reason: &Error) {
        let reason = self.ending.get_or_init(|| reason.clone());
        self.schema.send_modify(|known| _ = known.get_or_insert(Err(reason.clone())));
        self.homes.fail(reason);
        self.spooled.lock().take().inspect(|rows| rows.fail(reason));
        self.uploads.iter().for_each(|uploads| uploads.fail(reason));
        self.query.get().inspect(|query| query.abort(reason.clone()));
    }

    pub(super) fn close(&self, reason: &Error) {
        self.fail(reason);
        self.schema.send_replace(Some(Err(reason.clone())));
        self.homes.close(reason);
    }

    /// Once it has a schema, the query that feeds it notices.
    pub(super) fn notice_loss(&self) {
        let is_unfilled = self.schema.borrow().is_none();
        if let Some(loss) = self.homes.loss().filter(|_| is_unfilled) {
            self.fail(&loss);
        }
    }

    pub(super) fn is_expired(&self) -> bool {
        let timeout = self.spec.idle_timeout;
        self.touched.lock().elapsed() > timeout
            && self.schema.receiver_count() == 0
            && self.homes.is_idle_for(timeout)
    }

    pub fn summary(&self) -> Value {
        let reports = self.homes.reports(self.spooled.lock().is_some());
        let partition = |index: usize| {
            let (node, report) = &reports[index % reports.len()];
            let mut row = json!({ "partition": index });
            let Value::Object(counts) = json!(report.partitions.get(index / reports.len())) else {
                return row;
            };
            row.as_object_mut().into_iter().for_each(|row| row.extend(counts.clone()));
            row["node"] = json!(node.to_string());
            row
        };
        let by_number = (0..self.spec.partitions).filter_map(|index| {
            Some((index, reports[index % reports.len()].1.partitions.get(index / reports.len())?))
        });
        let mut states = BTreeMap::new();
        by_number.clone().for_each(|(_, it)| *states.entry(it.state).or_insert(0) += 1);
        let query = self.query.get().filter(|_| self.uploads.is_none());
        json!({
            "name": self.spec.name,
            "distribution": self.spec.partitioning.name(),
            "keys": self.spec.partitioning.keys(),
            "retain": self.spec.retain,
            "query_id": query.map(|query| query.id.to_string()),
            "buffer_limit_bytes": self.buffer_bytes,
            "buffered_bytes": reports.iter().map(|(_, report)| report.buffered_bytes).sum::<usize>(),
            "error": reports.iter().find_map(|(_, report)| report.error.as_ref()),
            "states": states,
            "attention": in_need_of_attention(by_number.collect()),
            "partitions": (0..self.spec.partitions).map(partition).collect::<Vec<_>>(),
        })
    }

    /// Each node that is a home, with the number of its partitions.
    pub fn partitions_by_node(&self) -> Vec<(String, usize)> {
        let reports = self.homes.reports(false).into_iter();
        reports.map(|(node, report)| (node.to_string(), report.partitions.len())).collect()
    }
}

/// Those that have failed, and then those with rows that nobody is reading, with the most rows first. While no
/// partition has had a reader, none of them is behind.
fn in_need_of_attention(mut partitions: Vec<(usize, &PartitionReport)>) -> Vec<usize> {
    const STALLED_MS: u64 = 2000;
    let has_begun = partitions.iter().any(|(_, it)| it.readers > 0 || it.rows_out > 0);
    let unread = |it: &PartitionReport| it.rows_in.saturating_sub(it.rows_out);
    let has_failed = |it: &PartitionReport| it.state == PartitionState::Failed;
    let is_unread =
        |it: &PartitionReport| unread(it) > 0 && (it.readers == 0 || it.idle_ms >= STALLED_MS);
    partitions.retain(|(_, it)| has_failed(it) || (has_begun && is_unread(it)));
    partitions.sort_by_key(|(_, it)| Reverse((has_failed(it), unread(it))));
    partitions.into_iter().map(|(index, _)| index).collect()
}

pub(super) fn unknown(name: &str) -> Error {
    Error::not_found(format!("there is no exchange '{name}'"))
}
