//! The homes of one exchange or result, as the coordinator drives them: one here, or some on workers.
//!
//! A [`Placement`] is chosen first, since the plan depends on it. It then becomes a [`HomeSet`], which
//! gives the same order to every home. A worker's home that is lost fails only its own partitions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::{IpcMessage, SchemaAsIpc};
use bytes::Bytes;
use flightx_exchange::OutputBuffer;
use flightx_planner::plan::Homes;
use futures::future::{BoxFuture, try_join_all};

use super::cluster::Member;
use crate::node::{Home, Node};
use crate::protocol::{
    HomeOrder, HomePulse, HomeReport, HomeSpec, NO_BODY, NodeId, PartitionState,
};
use crate::{Error, Result};

static LAST_ID: AtomicU64 = AtomicU64::new(0);

#[derive(Clone)]
pub(crate) struct Placement {
    pub(super) id: u64,
    /// Without any, the one home is on the coordinator.
    pub(super) workers: Vec<Arc<Member>>,
}

impl Placement {
    pub(super) fn on_coordinator() -> Self {
        Self::on(Vec::new(), 1)
    }

    /// Where there are more workers than partitions, the exchanges take turns at them.
    pub(super) fn on(mut workers: Vec<Arc<Member>>, partitions: usize) -> Self {
        let id = LAST_ID.fetch_add(1, Relaxed);
        if workers.len() > partitions {
            let first = id as usize * partitions % workers.len();
            workers.rotate_left(first);
            workers.truncate(partitions);
        }
        Self { id, workers }
    }

    pub(super) fn count(&self) -> usize {
        self.workers.len().max(1)
    }

    /// As a plan names them.
    pub(super) fn planned(&self, name: &str, partitions: usize) -> Homes {
        let workers = self.workers.iter().map(|worker| (worker.id.0, worker.id.to_string()));
        Homes {
            id: Some(self.id),
            name: name.to_owned(),
            partitions,
            key_columns: Vec::new(),
            workers: workers.collect(),
        }
    }
}

/// Where one partition is served.
pub(crate) enum Location {
    Here(Arc<Home>),
    Worker(Arc<Member>),
}

/// Dropping it closes the homes.
pub(crate) struct HomeSet {
    pub(super) placement: Placement,
    node: Arc<Node>,
    /// Only if there is none on a worker.
    own: Option<Arc<Home>>,
    partitions: usize,
}

impl HomeSet {
    /// `spec` is that of the first home. Readers may come once the future has ended.
    pub(super) fn open(
        node: &Arc<Node>,
        placement: Placement,
        spec: HomeSpec,
    ) -> (Self, BoxFuture<'static, Result<()>>) {
        let open = |(index, worker): (usize, &Arc<Member>)| {
            worker.order(HomeOrder::Open(HomeSpec { index, ..spec.clone() }), NO_BODY)
        };
        let opened =
            try_join_all(placement.workers.iter().enumerate().map(open).collect::<Vec<_>>());
        let partitions = spec.partitions;
        let own = placement.workers.is_empty().then(|| node.homes.open(spec, None));
        let set = Self { placement, node: Arc::clone(node), own, partitions };
        (set, Box::pin(async { opened.await.map(drop) }))
    }

    /// Sends `order` to every worker at once.
    fn order_all(&self, order: &HomeOrder, body: &Bytes) -> Vec<BoxFuture<'static, Result<usize>>> {
        self.placement
            .workers
            .iter()
            .map(|worker| worker.order(order.clone(), body.clone()))
            .collect()
    }

    /// Has every home make its buffer, and returns the coordinator's, if that is the home.
    pub(super) async fn fill(&self, schema: &SchemaRef) -> Result<Option<OutputBuffer>> {
        if let Some(own) = &self.own {
            return own.fill(Arc::clone(schema), &self.node.resources).map(Some);
        }
        let schema = IpcMessage::try_from(SchemaAsIpc::new(schema, &IpcWriteOptions::default()))?;
        let filled =
            try_join_all(self.order_all(&HomeOrder::Fill(self.placement.id), &schema.0)).await;
        // Some homes may have a buffer now, so there cannot be a second try.
        filled.map(|_| None).inspect_err(|error| self.fail(error))
    }

    pub(super) fn fail(&self, reason: &Error) {
        self.own.iter().for_each(|own| own.fail(reason.clone()));
        self.order_all(&HomeOrder::Fail(self.placement.id, reason.clone().into()), &NO_BODY);
    }

    pub(super) fn close(&self, reason: &Error) {
        self.node.homes.close(self.placement.id, reason.clone());
        self.order_all(&HomeOrder::Close(self.placement.id, reason.clone().into()), &NO_BODY);
    }

    pub fn locate(&self, partition: usize) -> Location {
        match &self.own {
            Some(own) => Location::Here(Arc::clone(own)),
            None => Location::Worker(Arc::clone(
                &self.placement.workers[partition % self.placement.count()],
            )),
        }
    }

    /// The place of a worker that is still there, and at best has a partition that nobody has read.
    pub(super) fn freshest_worker(&self) -> Option<usize> {
        let alive = self.placement.workers.iter().enumerate().filter(|(_, it)| it.loss().is_none());
        let is_used =
            |worker: &Member| worker.pulse(self.placement.id).is_some_and(|it| !it.has_unread);
        alive.min_by_key(|(_, worker)| is_used(worker)).map(|(place, _)| place)
    }

    /// Why the first worker that is gone went.
    pub(super) fn loss(&self) -> Option<Error> {
        self.placement.workers.iter().find_map(|worker| worker.loss())
    }

    /// Of the homes that are left. One that has not been heard from yet is new.
    fn pulses(&self) -> impl Iterator<Item = HomePulse> {
        let id = self.placement.id;
        let new = HomePulse { id, has_unread: true, ..HomePulse::default() };
        let alive = self.placement.workers.iter().filter(|worker| worker.loss().is_none());
        let on_workers = alive.map(move |worker| worker.pulse(id).unwrap_or(new));
        on_workers.chain(self.own.iter().map(|own| own.pulse()))
    }

    /// The rows that have been written to the homes, and those that have been read.
    pub(super) fn rows(&self) -> (u64, u64) {
        self.pulses()
            .fold((0, 0), |(written, read), pulse| (written + pulse.rows_in, read + pulse.rows_out))
    }

    pub(super) fn has_readers(&self) -> bool {
        self.pulses().any(|pulse| pulse.readers > 0)
    }

    pub(super) fn is_idle_for(&self, time: Duration) -> bool {
        self.pulses().all(|pulse| pulse.readers == 0 && pulse.idle > time)
    }

    /// One for each home. Those of workers are as old as their last [`HomeOrder::Report`].
    pub(super) fn reports(&self, is_spooled: bool) -> Vec<(NodeId, HomeReport)> {
        let of_worker = |(index, worker): (usize, &Arc<Member>)| {
            let mut report = worker.home_report(self.placement.id).unwrap_or_default();
            let own_partitions = (index..self.partitions).step_by(self.placement.count()).count();
            report.partitions.resize_with(own_partitions, Default::default);
            let Some(loss) = worker.loss() else { return (worker.id, report) };
            mark_lost(&mut report, Some(&loss).filter(|_| !is_spooled));
            (if is_spooled { NodeId::COORDINATOR } else { worker.id }, report)
        };
        let own = self.own.iter().map(|own| (NodeId::COORDINATOR, own.report()));
        self.placement.workers.iter().enumerate().map(of_worker).chain(own).collect()
    }
}

impl Drop for HomeSet {
    fn drop(&mut self) {
        self.close(&Error::cancelled("the rows are no longer served"));
    }
}

/// Without `loss`, its partitions can still be read from the spool.
fn mark_lost(report: &mut HomeReport, loss: Option<&Error>) {
    report.buffered_bytes = 0;
    for partition in &mut report.partitions {
        partition.readers = 0;
        partition.buffered_bytes = 0;
        partition.spilled_bytes = 0;
        if partition.state != PartitionState::Finished {
            partition.state = PartitionState::Waiting;
            let Some(loss) = loss else { continue };
            partition.state = PartitionState::Failed;
            partition.error.get_or_insert_with(|| loss.to_string());
            report.error.get_or_insert_with(|| loss.to_string());
        }
    }
}
