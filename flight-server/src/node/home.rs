//! A home: one node's buffer for the partitions of an exchange or a result that outside readers get there.
//!
//! It is opened before its schema is known, so a reader may have to wait for there to be a buffer at all.
//! The buffer has a lane for every partition of the exchange, with those of other homes closed.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use arrow::datatypes::SchemaRef;
use flightx_exchange::{ErrorKind, ExchangeService, LaneState, LaneStats, OutputBuffer, Reader};
use flightx_planner::plan::Routing;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::process::Resources;
use crate::protocol::{
    EndpointNews, FromWorker, HomePulse, HomeReport, HomeSpec, Link, NO_BODY, PartitionReport,
    PartitionState,
};
use crate::{Error, Result};

pub(crate) struct Home {
    pub spec: HomeSpec,
    /// Serves the buffer, once there is one, and no other.
    pub service: ExchangeService,
    /// `None` until the schema is known. An error if the home has failed before that, or is closed.
    buffer: watch::Sender<Option<Result<OutputBuffer>>>,
    /// By partition, the readers that wait for the buffer.
    early_readers: Vec<AtomicUsize>,
    /// By partition, the address of its latest reader.
    last_readers: Mutex<HashMap<usize, String>>,
    opened: Instant,
    /// On a worker.
    coordinator: Option<Arc<Link>>,
    /// For a result: whether its one reader has come.
    is_claimed: AtomicBool,
}

impl Home {
    pub fn new(spec: HomeSpec, coordinator: Option<Arc<Link>>) -> Self {
        Self {
            early_readers: (0..spec.partitions).map(|_| AtomicUsize::new(0)).collect(),
            spec,
            service: ExchangeService::new(),
            buffer: watch::Sender::new(None),
            last_readers: Mutex::default(),
            opened: Instant::now(),
            coordinator,
            is_claimed: AtomicBool::new(false),
        }
    }

    /// Makes the buffer. A refusal leaves the home as it was.
    pub fn fill(&self, schema: SchemaRef, resources: &Resources) -> Result<OutputBuffer> {
        let buffer = self.build(schema, resources)?;
        self.service.publish(&self.spec.name, buffer.clone())?;
        self.buffer.send_modify(|known| _ = known.get_or_insert(Ok(buffer)));
        self.buffer()
    }

    fn build(&self, schema: SchemaRef, resources: &Resources) -> Result<OutputBuffer> {
        let spec = &self.spec;
        let keys = flightx_sql::key_places(&spec.keys, &schema)?;
        let Resources { spill, exchange_memory, memory_limit, io, .. } = resources;
        let builder =
            OutputBuffer::builder(schema, spec.routing.distribution(keys, spec.partitions))
                .only_lanes(self.own_lanes())
                .limit_bytes(spec.buffer_bytes)
                .page_bytes((memory_limit / 512).min(1 << 20))
                .writers(spec.writers)
                .memory_pool(exchange_memory.for_buffer());
        let _io = io.enter();
        Ok(match spec.retain {
            true => builder.retain(spill.clone()).build()?,
            false => builder.spill(spill.clone(), spec.stall_timeout).build()?,
        })
    }

    /// A result has just one lane on each home.
    fn own_lanes(&self) -> Vec<usize> {
        if self.spec.is_result() { vec![0] } else { self.spec.own_partitions().collect() }
    }

    pub fn buffer(&self) -> Result<OutputBuffer> {
        let unfilled =
            || Error::conflict(format!("the exchange '{}' has no schema yet", self.spec.name));
        self.buffer.borrow().clone().ok_or_else(unfilled)?
    }

    pub fn check_partition(&self, partition: usize) -> Result<()> {
        let HomeSpec { name, partitions, index, homes, .. } = &self.spec;
        if partition >= *partitions {
            let last = partitions - 1;
            let message = format!(
                "exchange '{name}': partition {partition} is out of range: the last one is {last}"
            );
            return Err(Error::new(ErrorKind::OutOfRange, message));
        } else if partition % homes != *index {
            return Err(Error::not_found(format!(
                "exchange '{name}': partition {partition} is on another worker; read it where its \
                 endpoint says, or from the coordinator"
            )));
        }
        Ok(())
    }

    pub fn note_reader(&self, partition: usize, address: String) {
        if self.check_partition(partition).is_ok() {
            self.last_readers.lock().insert(partition, address);
        }
    }

    /// Waits until `partition` can be read, and counts as its reader meanwhile.
    pub async fn ready_for(&self, partition: usize) -> Result<OutputBuffer> {
        struct Counted<'a>(&'a AtomicUsize);
        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        self.check_partition(partition)?;
        self.early_readers[partition].fetch_add(1, Relaxed);
        let _counted = Counted(&self.early_readers[partition]);
        let _ = self.buffer.subscribe().wait_for(Option::is_some).await;
        self.buffer()
    }

    /// For a query that reads every row once. Any one partition of a broadcast has them all.
    pub(super) fn readers(&self) -> Result<Vec<Reader>> {
        let buffer = self.buffer()?;
        let mut readers = self.spec.own_partitions().map(|lane| buffer.plain_reader(lane));
        Ok(match self.spec.routing {
            Routing::Broadcast => vec![
                readers
                    .find(Result::is_ok)
                    .unwrap_or_else(|| buffer.plain_reader(self.spec.index))?,
            ],
            _ => readers.collect::<Result<_, _>>()?,
        })
    }

    /// Whether the caller is the first, and so the only, reader of this endpoint of a result.
    pub fn claim(&self) -> bool {
        !self.is_claimed.swap(true, Relaxed)
    }

    /// Tells the coordinator about the reader of a result. The future ends when that has taken note.
    pub fn tell(&self, news: EndpointNews) -> Option<BoxFuture<'static, Result<usize>>> {
        let result = self.spec.name.clone();
        let link = self.coordinator.as_ref()?;
        Some(link.call(|call| FromWorker::Endpoint { call, result, news }, NO_BODY))
    }

    pub fn fail(&self, reason: Error) {
        self.buffer.send_modify(|known| {
            if let Ok(buffer) = known.get_or_insert(Err(reason.clone())) {
                buffer.fail(reason.into());
            }
        });
    }

    pub(super) fn close(&self, reason: Error) {
        self.fail(reason.clone());
        self.buffer.send_replace(Some(Err(reason)));
        self.service.withdraw(&self.spec.name);
    }

    /// Whether a reader could still get something here.
    pub(super) fn is_needed(&self) -> bool {
        let is_over = |partition: &PartitionReport| match partition.state {
            PartitionState::Finished => !self.spec.retain,
            state => state == PartitionState::Failed,
        };
        let report = self.report();
        report.error.is_none() && !report.partitions.iter().all(is_over)
    }

    pub fn pulse(&self) -> HomePulse {
        let readers = self.early_readers.iter().map(|readers| readers.load(Relaxed)).sum();
        let mut pulse = HomePulse {
            id: self.spec.id,
            is_starved: false,
            has_unread: true,
            readers,
            idle: self.opened.elapsed(),
            ..HomePulse::default()
        };
        if let Ok(buffer) = self.buffer() {
            let stats = buffer.stats();
            pulse.is_starved = buffer.is_starved(self.spec.stall_timeout);
            pulse.has_unread = stats.lanes.iter().any(|lane| {
                lane.state != LaneState::Left
                    && lane.state != LaneState::Finished
                    && lane.readers == 0
                    && lane.rows_out == 0
            });
            pulse.rows_in = stats.rows_in;
            pulse.rows_out = stats.lanes.iter().map(|lane| lane.rows_out).sum();
            pulse.readers += stats.lanes.iter().map(|lane| lane.readers).sum::<usize>();
            pulse.idle = stats.lanes.iter().map(|lane| lane.idle).fold(stats.since_write, Ord::min);
        }
        pulse
    }

    pub fn report(&self) -> HomeReport {
        let stats = self.buffer.borrow().clone().map(|buffer| buffer.map(|buffer| buffer.stats()));
        let (lanes, buffered_bytes, error) = match stats {
            Some(Ok(stats)) => (stats.lanes, stats.buffered_bytes, stats.error.map(Error::from)),
            other => (Vec::new(), 0, other.and_then(Result::err)),
        };
        let error = error.map(|error| error.to_string());
        let mut unbuilt = LaneStats::default();
        unbuilt.state = if error.is_some() { LaneState::Failed } else { LaneState::Waiting };
        let partition = |index: usize| {
            let mut report = partition_report(lanes.get(index).unwrap_or(&unbuilt), &error);
            report.readers += self.early_readers[index].load(Relaxed);
            report.reader = self.last_readers.lock().get(&index).cloned();
            report
        };
        let partitions = self.own_lanes().into_iter().map(partition).collect();
        HomeReport { id: self.spec.id, buffered_bytes, error, partitions }
    }
}

fn partition_report(lane: &LaneStats, failure: &Option<String>) -> PartitionReport {
    let (state, error) = match lane.state {
        LaneState::Waiting => (PartitionState::Waiting, None),
        LaneState::Flowing => (PartitionState::Flowing, None),
        LaneState::Backpressured => (PartitionState::Backpressured, None),
        LaneState::Spilling => (PartitionState::Spilling, None),
        LaneState::Finished => (PartitionState::Finished, None),
        LaneState::Left => (PartitionState::Failed, Some("its reader left before the end".into())),
        _ => (PartitionState::Failed, failure.clone()),
    };
    let LaneStats { readers, rows_in, rows_out, buffered_bytes, spilled_bytes, .. } = *lane;
    let idle_ms = lane.idle.as_millis() as u64;
    let reader = None;
    PartitionReport {
        state,
        readers,
        rows_in,
        rows_out,
        buffered_bytes,
        spilled_bytes,
        error,
        idle_ms,
        reader,
    }
}
