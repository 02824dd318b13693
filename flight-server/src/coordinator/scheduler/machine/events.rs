//! All that the scheduler hears, and all that it orders.
//!
//! A query that meets no fault goes like this, with the middle part once for each phase:
//!
//! ```text
//! Submitted -> Plan -> Planned
//!     -> Prepare -> Prepared, from each node -> Start
//!     SplitsWanted -> Splits, and FilterPart -> Filter, any number of times
//!     TaskEnded, of the root -> Release -> Released, from each worker
//!     Delivered -> Release -> Released, from the coordinator
//! -> Finish
//! ```
//!
//! Under task retry that holds for the root alone, which also has `InputWanted -> Input`. Each attempt at
//! another task goes `Prepare -> Prepared -> Filter -> Start -> Spooled -> Commit -> Release -> Released`.

use std::collections::BTreeMap;

use flightx_planner::fragment::{ClusterSize, SendCheck};
use flightx_runtime::{InputBatch, KeyFilter, SpoolIndex};

use super::shape::PlanShape;
use crate::protocol::{NodeId, PhaseId, QueryId, TaskId, TaskSpec};
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) enum Event {
    Submitted {
        query: QueryId,
        policy: Policy,
    },
    OfQuery(QueryId, QueryEvent),
    OfWorker(NodeId, WorkerChange),
    /// The server drains. Queries that wait for their turn are refused, and so are new ones.
    Closing,
    /// Some node's memory has begun or ceased to be nearly used up.
    Memory {
        is_short: bool,
    },
    /// Time has passed. Deadlines are noticed only as often as this comes.
    Tick,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    /// Whether it needs one of the slots of `--max-queries`.
    pub queues: bool,
    /// Whether it may run again as long as no row has been sent: after the loss of a worker, or when it
    /// found no memory beside other queries.
    pub may_retry: bool,
}

#[derive(Debug)]
pub(crate) enum QueryEvent {
    Planned(Result<PlanShape>),
    /// The node has made its tasks and published their buffers, or has refused to.
    Prepared {
        phase: PhaseId,
        node: NodeId,
        outcome: Result<()>,
    },
    SplitsWanted {
        task: TaskId,
        scan: usize,
    },
    FilterPart {
        task: TaskId,
        id: usize,
        part: KeyFilter,
    },
    /// Only a root's end counts. Any other task's failure matters only if it reaches the root through
    /// the buffers, so an input that a join never reads cannot fail the query.
    TaskEnded {
        task: TaskId,
        outcome: Result<()>,
    },
    /// An attempt at a task has written its whole file, or has failed.
    Spooled {
        task: TaskId,
        outcome: Result<SpoolIndex>,
    },
    InputWanted {
        task: TaskId,
        fragment: usize,
    },
    /// A reader has gone past the homes to the spool, so their pace must no longer hold tasks back.
    RunAhead,
    /// Its client has stopped reading, or has gone on.
    Stalled(bool),
    /// The root's rows have all been read, or reading them has failed.
    Delivered {
        phase: PhaseId,
        outcome: Result<()>,
    },
    /// The client has had some rows. If so, this comes before the coordinator's `Released`.
    RowsSent,
    Released {
        phase: PhaseId,
        node: NodeId,
    },
    Cancelled(Error),
}

#[derive(Debug)]
pub(crate) enum WorkerChange {
    Joined {
        cores: usize,
    },
    /// Its control stream is cut. It keeps its tasks, but gets no new queries until it is back.
    Disconnected,
    Reconnected,
    Draining,
    /// It gets no new queries. `strangers` are the nodes between which and it no page has ever passed.
    SetAside {
        reason: Error,
        strangers: Vec<NodeId>,
    },
    Reachable,
    Lost(Error),
}

/// The orders for one query must be carried out in turn.
#[derive(Debug)]
pub(crate) enum Order {
    /// Answered by `Planned`.
    Plan {
        query: QueryId,
        cluster: ClusterSize,
        check: SendCheck,
    },
    /// Answered by `Prepared` from each node. In launch 0, the coordinator's first task is the root.
    Prepare {
        phase: PhaseId,
        /// How many attempts have been given up for a lost worker.
        retries: usize,
        tasks: BTreeMap<NodeId, Vec<TaskOrder>>,
    },
    Start {
        phase: PhaseId,
        node: NodeId,
    },
    Splits {
        task: TaskId,
        node: NodeId,
        grant: SplitGrant,
    },
    Input {
        task: TaskId,
        node: NodeId,
        batch: InputBatch,
    },
    /// This attempt at its task is the one that counts.
    Commit {
        task: TaskId,
        index: SpoolIndex,
    },
    /// A runtime filter is whole, and these nodes have scans that use it.
    Filter {
        phase: PhaseId,
        nodes: Vec<NodeId>,
        id: usize,
        filter: KeyFilter,
    },
    /// Ends the node's tasks. Answered by `Released`, which the coordinator must never omit.
    Release {
        phase: PhaseId,
        node: NodeId,
        outcome: Result<()>,
    },
    /// For the record: this attempt at a task gets another, or without one, the whole query does.
    NoteRetry {
        query: QueryId,
        task: Option<TaskId>,
        reason: String,
    },
    /// The last order for a query. It comes exactly once.
    Finish {
        query: QueryId,
        outcome: Result<()>,
    },
    /// A draining worker is used by no query any more.
    Dismiss(NodeId),
}

#[derive(Debug)]
pub(crate) struct TaskOrder {
    pub spec: TaskSpec,
    /// The first splits of each of its scans.
    pub grants: Vec<SplitGrant>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SplitGrant {
    pub scan: usize,
    /// Places in the scan's list of splits.
    pub splits: Vec<usize>,
    pub is_last: bool,
}

impl Order {
    /// The query that it is for. Only `Dismiss` has none.
    pub fn query(&self) -> Option<QueryId> {
        match self {
            Self::Plan { query, .. }
            | Self::NoteRetry { query, .. }
            | Self::Finish { query, .. } => Some(*query),
            Self::Prepare { phase, .. }
            | Self::Start { phase, .. }
            | Self::Filter { phase, .. }
            | Self::Release { phase, .. } => Some(phase.query),
            Self::Splits { task, .. } | Self::Input { task, .. } | Self::Commit { task, .. } => {
                Some(task.phase.query)
            }
            Self::Dismiss(_) => None,
        }
    }
}

impl QueryEvent {
    /// The phase that it is about, if it is about one.
    pub(super) fn phase(&self) -> Option<PhaseId> {
        match self {
            Self::Prepared { phase, .. }
            | Self::Delivered { phase, .. }
            | Self::Released { phase, .. } => Some(*phase),
            Self::SplitsWanted { task, .. }
            | Self::FilterPart { task, .. }
            | Self::Spooled { task, .. }
            | Self::InputWanted { task, .. }
            | Self::TaskEnded { task, .. } => Some(task.phase),
            Self::Planned(_)
            | Self::RowsSent
            | Self::RunAhead
            | Self::Stalled(_)
            | Self::Cancelled(_) => None,
        }
    }
}
