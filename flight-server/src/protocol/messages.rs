//! The messages of a control stream.
//!
//! Each is JSON, with a binary body where it has one. A worker opens the stream with [`Hello`] and
//! gets [`Welcome`]. After that [`ToWorker`] are the scheduler's orders, and [`FromWorker`] become its
//! events.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use flightx_planner::plan::TaskStats;
use flightx_runtime::{InputBatch, SpoolIndex};
use serde::{Deserialize, Serialize};

use super::fault::Fault;
use super::homes::{EndpointNews, HomeOrder, HomePulse, HomeReport};
use super::ids::{NodeId, PhaseId, QueryId, TaskId};

/// Raised with every change to these messages, to the encoding of plans, or to the hash.
const PROTOCOL: u32 = 4;

/// Nodes of different builds may plan or hash differently, and must not work together.
pub(crate) fn build() -> String {
    let datafusion = datafusion::DATAFUSION_VERSION;
    format!("{} (protocol {PROTOCOL}, DataFusion {datafusion})", crate::VERSION)
}

/// A worker's first message on each connection. Every build reads `version` the same way.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Hello {
    pub version: String,
    /// Random, and new whenever the worker has dropped its tasks.
    pub id: String,
    pub url: String,
    /// Where clients reach it, if not at `url`.
    pub client_url: Option<String>,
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
    /// By this the worker knows the clients' token, if there is one.
    pub token_digest: Option<[u8; 32]>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToWorker {
    Heartbeat {
        /// The exchanges and results that have a starved reader on another worker.
        starved: Vec<u64>,
        /// The nodes that it could not reach, and should try again.
        recheck: Vec<Address>,
    },
    Home {
        call: u64,
        order: HomeOrder,
    },
    Answer {
        call: u64,
        number: usize,
    },
    /// The body is a [`PrepareBody`].
    Prepare {
        phase: Box<PhaseSpec>,
        tasks: Vec<TaskSpec>,
    },
    Start {
        phase: PhaseId,
    },
    /// The answer to [`FromWorker::SplitsWanted`]. The body is a batch of splits.
    Splits {
        task: TaskId,
    },
    /// The answer to [`FromWorker::InputWanted`].
    Input {
        task: TaskId,
        batch: InputBatch,
    },
    /// The body is the whole filter.
    Filter {
        phase: PhaseId,
        id: usize,
    },
    Release {
        phase: PhaseId,
    },
    /// The query is over, and what was kept for it can go.
    Forget {
        query: QueryId,
    },
    /// The answer to [`FromWorker::Draining`]: the last query that used the worker has ended.
    Dismissed,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum FromWorker {
    Heartbeat {
        status: NodeStatus,
        tasks: Vec<TaskUpdate>,
        homes: Vec<HomePulse>,
        unreached: Vec<Unreached>,
    },
    Answer {
        call: u64,
        fault: Option<Fault>,
    },
    HomeReports(Vec<HomeReport>),
    /// A result's home has heard from its reader.
    Endpoint {
        call: u64,
        result: String,
        news: EndpointNews,
    },
    /// The answer is the first of the turns.
    TurnsWanted {
        call: u64,
        task: TaskId,
        rows: usize,
    },
    Prepared {
        phase: PhaseId,
        refusal: Option<Fault>,
    },
    SplitsWanted {
        task: TaskId,
        scan: usize,
    },
    InputWanted {
        task: TaskId,
        fragment: usize,
    },
    /// Only of a task that writes to the spool.
    TaskEnded {
        task: TaskId,
        outcome: Result<SpoolIndex, Fault>,
    },
    /// The body is the task's part of the filter.
    FilterPart {
        task: TaskId,
        id: usize,
    },
    Released {
        phase: PhaseId,
        tasks: Vec<TaskUpdate>,
        status: NodeStatus,
    },
    Draining,
}

/// What all of a node's tasks in one phase share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PhaseSpec {
    pub id: PhaseId,
    /// The settings that the query's SQL session has changed.
    pub changed_settings: Vec<(String, String)>,
    pub drivers: usize,
    /// Whether the node keeps something for the query's later tasks. If so, a `Forget` will come.
    pub keeps_rows: bool,
    /// The shared subplans whose rows are not needed again once they have been read.
    pub last_reads: Vec<usize>,
    /// Under task retry, the query's folder in the spool.
    pub spool: Option<String>,
    /// How long ago the query began. The nodes' clocks need not agree.
    pub query_age: Duration,
    /// Of every node that has a task in the phase.
    pub addresses: BTreeMap<NodeId, Address>,
    pub receiver: NodeId,
}

/// Where a node serves its buffers.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Address {
    /// `None` is a coordinator that advertises nothing, and is found where it was joined.
    pub url: Option<String>,
    /// Whether it is in the coordinator's process.
    pub embedded: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TaskSpec {
    pub id: TaskId,
    /// How many tasks its fragment has.
    pub tasks: usize,
    /// How many tasks read its output. A root has none.
    pub consumers: usize,
    /// Whether it yields the result, or is read by the task that does.
    pub is_toward_client: bool,
    /// The tasks that it reads. Its lane in each is its own index.
    pub inputs: Vec<TaskInput>,
    /// Under task retry it has these instead: the first pages of each fragment that it reads.
    pub batches: Vec<InputBatch>,
    /// The fragment whose spooled output is the shared subplan that it reads.
    pub keeper: Option<usize>,
}

/// A node that another has been trying in vain to reach.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Unreached {
    pub address: Address,
    pub cause: String,
    pub was_ever_reached: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct TaskInput {
    pub task: TaskId,
    pub node: NodeId,
}

#[derive(prost::Message)]
pub(crate) struct PrepareBody {
    /// One for each [`TaskSpec`], in the same order.
    #[prost(message, repeated, tag = "1")]
    pub tasks: Vec<EncodedTask>,
}

/// Both parts are in the encoding of the planner's `codec`.
#[derive(prost::Message)]
pub(crate) struct EncodedTask {
    #[prost(bytes = "bytes", tag = "1")]
    pub plan: Bytes,
    /// The first splits of each of its scans.
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub split_batches: Vec<Bytes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TaskUpdate {
    pub task: TaskId,
    pub stats: TaskStats,
}

/// This is also the JSON of the `status` action, so its keys are public.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NodeStatus {
    pub tasks: usize,
    pub buffered_bytes: usize,
    pub spilled_bytes: u64,
    pub memory_bytes: usize,
    pub memory_limit_bytes: usize,
    #[serde(flatten)]
    pub totals: RowTotals,
}

/// The rows that a node's operators have yielded, over all queries that have ended.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RowTotals {
    pub rows_scanned: u64,
    pub rows_joined: u64,
    pub rows_aggregated: u64,
}
