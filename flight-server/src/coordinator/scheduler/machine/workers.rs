//! The workers as the scheduler counts them.
//!
//! An attempt leases every active worker when it is planned, and is planned for just those. Under task retry each
//! task leases its own instead. A worker
//! that drains is leased no more, and is dismissed when its last lease has been returned.

use std::collections::BTreeMap;

use flightx_planner::fragment::ClusterSize;

use super::events::WorkerChange;
use crate::Error;
use crate::protocol::NodeId;

pub(super) struct Workers {
    /// Until each is lost or dismissed.
    known: BTreeMap<NodeId, Worker>,
    /// What a query without workers is planned for.
    own_cores: usize,
    join_url: String,
}

struct Worker {
    cores: usize,
    is_connected: bool,
    is_draining: bool,
    /// Why it is set aside, if it is.
    unreachable: Option<Error>,
    leases: usize,
}

impl Workers {
    pub fn new(own_cores: usize, join_url: String) -> Self {
        Self { known: BTreeMap::new(), own_cores, join_url }
    }

    pub fn change(&mut self, id: NodeId, change: &WorkerChange) {
        match (change, self.known.get_mut(&id)) {
            (&WorkerChange::Joined { cores }, None) => {
                let worker = Worker {
                    cores,
                    is_connected: true,
                    is_draining: false,
                    unreachable: None,
                    leases: 0,
                };
                self.known.insert(id, worker);
            }
            (WorkerChange::Disconnected, Some(worker)) => worker.is_connected = false,
            (WorkerChange::Reconnected, Some(worker)) => worker.is_connected = true,
            (WorkerChange::Draining, Some(worker)) => worker.is_draining = true,
            (WorkerChange::SetAside { reason, .. }, Some(worker)) => {
                worker.unreachable = Some(reason.clone())
            }
            (WorkerChange::Reachable, Some(worker)) => worker.unreachable = None,
            (WorkerChange::Lost(_), Some(_)) => drop(self.known.remove(&id)),
            // News of a worker that has gone, or that is known already.
            (_, None) | (WorkerChange::Joined { .. }, Some(_)) => {}
        }
    }

    /// Those that take new queries.
    pub fn active(&self) -> Vec<NodeId> {
        let active = self
            .known
            .iter()
            .filter(|(_, it)| it.is_connected && !it.is_draining && it.unreachable.is_none());
        active.map(|(id, _)| *id).collect()
    }

    pub fn is_alive(&self, id: NodeId) -> bool {
        id == NodeId::COORDINATOR || self.known.contains_key(&id)
    }

    pub fn size_of(&self, ids: &[NodeId]) -> ClusterSize {
        let cores = ids.iter().filter_map(|id| self.known.get(id)).map(|it| it.cores).min();
        ClusterSize { workers: ids.len(), cores: cores.unwrap_or(self.own_cores) }
    }

    pub fn lease_active(&mut self) -> Vec<NodeId> {
        let active = self.active();
        active.iter().for_each(|id| self.lease(*id));
        active
    }

    pub fn lease(&mut self, id: NodeId) {
        self.known.entry(id).and_modify(|worker| worker.leases += 1);
    }

    pub fn return_leases(&mut self, ids: &[NodeId]) {
        for id in ids {
            self.known.entry(*id).and_modify(|worker| worker.leases -= 1);
        }
    }

    /// Forgets the draining workers that no query uses any more, and returns them.
    pub fn take_drained(&mut self) -> Vec<NodeId> {
        let drained = self.known.extract_if(.., |_, it| it.is_draining && it.leases == 0);
        drained.map(|(id, _)| id).collect()
    }

    pub fn none_available(&self) -> Error {
        if let Some(reason) = self.known.values().find_map(|worker| worker.unreachable.as_ref()) {
            return Error::unavailable(format!("there are no workers to use: {reason}"));
        }
        Error::unavailable(format!(
            "there are no workers; start one with: flightx worker --join {}",
            self.join_url
        ))
    }

    #[cfg(test)]
    pub fn leases(&self) -> usize {
        self.known.values().map(|worker| worker.leases).sum()
    }
}
