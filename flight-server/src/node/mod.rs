//! What a coordinator and a worker have in common: tasks, their buffers, and connections to peers.

mod context;
pub(crate) mod listener;
mod pool;
mod process;
mod run;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use flightx_exchange::{Connection, ExchangeService, tuned_endpoint};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::context::Context;
pub(crate) use self::process::{Process, Resources, stopping};
pub(crate) use self::run::{COORDINATOR, Run, RunSpec, TaskSpec, TaskUpdate};
use crate::Result;
use crate::security::{Gate, Trust};

/// The names of the buffers inside queries begin with this, and no named exchange's does.
pub(crate) const INTERNAL: char = '@';

/// Connections to more peers than this are mostly to workers that have long gone.
const MAX_CONNECTIONS: usize = 4096;

pub(crate) struct Node {
    pub resources: Arc<Resources>,
    pub gate: Gate,
    /// The output buffers of this node's tasks.
    pub buffers: ExchangeService,
    /// For a worker in a process of its own: the URL that it joined.
    joined: Option<String>,
    runs: Mutex<HashMap<String, Arc<Run>>>,
    connections: Mutex<HashMap<Address, Connection>>,
    last_context: Mutex<Option<Arc<Context>>>,
    totals: Mutex<Totals>,
}

/// Where a node serves its buffers.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Address {
    /// `None` is a coordinator that advertises nothing, and is found where it was joined.
    pub url: Option<String>,
    /// Whether it is in the coordinator's process.
    pub embedded: bool,
}

/// The rows that a node's operators have yielded, over all queries that have ended.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub rows_scanned: u64,
    pub rows_joined: u64,
    pub rows_aggregated: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NodeStatus {
    pub tasks: usize,
    pub buffered_bytes: usize,
    pub spilled_bytes: u64,
    pub memory_bytes: usize,
    pub memory_limit_bytes: usize,
    #[serde(flatten)]
    pub totals: Totals,
}

impl Node {
    pub fn new(resources: &Arc<Resources>, gate: Gate, joined: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            resources: Arc::clone(resources),
            gate,
            buffers: ExchangeService::new(),
            joined,
            runs: Mutex::default(),
            connections: Mutex::default(),
            last_context: Mutex::default(),
            totals: Mutex::default(),
        })
    }

    pub fn run(&self, key: &str) -> Option<Arc<Run>> {
        self.runs.lock().get(key).cloned()
    }

    pub fn runs(&self) -> Vec<Arc<Run>> {
        self.runs.lock().values().cloned().collect()
    }

    pub fn status(&self) -> NodeStatus {
        let (runs, environment) = (self.runs(), self.resources.state.runtime_env());
        NodeStatus {
            tasks: runs.iter().map(|run| run.tasks()).sum(),
            buffered_bytes: runs.iter().map(|run| run.buffered_bytes()).sum(),
            spilled_bytes: environment.disk_manager.used_disk_space(),
            memory_bytes: environment.memory_pool.reserved(),
            memory_limit_bytes: self.resources.memory_limit,
            totals: *self.totals.lock(),
        }
    }

    /// The connection that all queries share for pages from `peer`.
    fn connection(&self, peer: &Address) -> Result<Connection> {
        let mut connections = self.connections.lock();
        if let Some(connection) = connections.get(peer) {
            return Ok(connection.clone());
        }
        let url = peer.url.as_ref().or(self.joined.as_ref()).map_or("", String::as_str);
        let (url, trust) = match &self.joined {
            Some(joined) => (listener::specified(url, listener::host_of(joined)), Trust::Authority),
            None if peer.embedded => (listener::from_here(url), Trust::OwnCertificate),
            None => (url.to_owned(), Trust::Authority),
        };
        let _io = self.resources.io.enter();
        let endpoint = tuned_endpoint(self.resources.tls.endpoint(&url, trust)?);
        let mut connection = Connection::new(format!("the node at {url}"), endpoint)?;
        if let Some(token) = &self.gate.cluster {
            connection = connection.with_token(token.reveal())?;
        }
        if connections.len() >= MAX_CONNECTIONS {
            connections.clear();
        }
        connections.insert(peer.clone(), connection.clone());
        Ok(connection)
    }
}
