//! What a coordinator and a worker say to each other, over one DoExchange stream on a connection
//! that carries no pages.

mod link;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(crate) use self::link::{Ending, HEARTBEAT, Link, Wire, decode, encode};
use crate::node::{NodeStatus, RunSpec, TaskSpec, TaskUpdate};

/// Raised with every change to these messages, to the encoding of plans, or to the hash.
const PROTOCOL: u32 = 1;

/// Nodes of different builds may plan or hash differently, and must not work together.
pub(crate) fn build() -> String {
    let (flightx, datafusion) = (crate::VERSION, datafusion::DATAFUSION_VERSION);
    format!("{flightx} (protocol {PROTOCOL}, DataFusion {datafusion})")
}

/// A worker's first message on each connection. Every build reads `version` the same way.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Hello {
    pub version: String,
    /// Random, and new whenever the worker has dropped its tasks.
    pub id: String,
    pub url: String,
    pub cores: usize,
    /// Set when it takes up a broken link: the messages that it has had.
    pub received: Option<u64>,
    /// For a worker inside the server: the owner's token.
    pub owner: Option<String>,
    pub status: NodeStatus,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub name: String,
    pub received: u64,
}

/// From the coordinator.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Heartbeat,
    /// The body holds the tasks' plans end to end, with these lengths.
    Prepare {
        spec: Box<RunSpec>,
        tasks: Vec<(TaskSpec, usize)>,
    },
    Start {
        key: String,
    },
    /// The body is the whole filter.
    Filter {
        key: String,
        id: usize,
    },
    Release {
        key: String,
    },
    /// The answer to [`Notice::Draining`]: the last query that used the worker has ended.
    Dismissed,
}

/// From a worker.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    Heartbeat {
        status: NodeStatus,
        runs: Vec<(String, Vec<TaskUpdate>)>,
    },
    Prepared {
        key: String,
        refusal: Option<Refusal>,
    },
    /// The body is one task's part of the filter.
    Filter {
        key: String,
        id: usize,
    },
    Released {
        key: String,
        tasks: Vec<TaskUpdate>,
        status: NodeStatus,
    },
    Draining,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Refusal {
    pub message: String,
    pub is_out_of_memory: bool,
}

pub(crate) const NO_BODY: Bytes = Bytes::new();
