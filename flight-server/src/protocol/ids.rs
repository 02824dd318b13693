//! The names of nodes, queries, phases and tasks.
//!
//! Each name holds the one before it. So whatever comes late from an attempt that has been given up
//! can be told from the same thing of the next attempt.

use std::fmt;

use flightx_sql::INTERNAL_PREFIX;
use serde::{Deserialize, Serialize};

/// Workers are numbered from 1 as they join, and no number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct NodeId(pub usize);

impl NodeId {
    pub const COORDINATOR: Self = Self(0);
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::COORDINATOR => f.write_str("coordinator"),
            Self(number) => write!(f, "worker-{number}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct QueryId {
    /// Counts up from 1.
    pub number: usize,
    /// Random for each coordinator, so that no buffer from before a restart is taken for a new one.
    pub tag: u32,
}

impl fmt::Display for QueryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "q{}_{:06x}", self.number, self.tag)
    }
}

/// One phase of one attempt at a query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct PhaseId {
    pub query: QueryId,
    pub attempt: usize,
    pub index: usize,
    /// 0 for the tasks that start together. Under task retry that is only the root. Every attempt at
    /// another task is prepared, started and released alone, and its number here also names its file.
    pub launch: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct TaskId {
    pub phase: PhaseId,
    pub fragment: usize,
    pub index: usize,
    /// The task's own attempt. Tasks that stream their pages have only attempt 0, since a page that
    /// has been read cannot be taken back.
    pub attempt: usize,
}

impl PhaseId {
    /// The first attempt at one of this phase's tasks.
    pub fn task(self, fragment: usize, index: usize) -> TaskId {
        TaskId { phase: self, fragment, index, attempt: 0 }
    }
}

impl TaskId {
    /// The name under which the task's node offers its output buffer.
    pub fn buffer_name(self) -> String {
        let PhaseId { query, attempt, index: phase, .. } = self.phase;
        let name =
            format!("{INTERNAL_PREFIX}{query}.{attempt}.{phase}.{}.{}", self.fragment, self.index);
        match self.attempt {
            0 => name,
            later => format!("{name}.{later}"),
        }
    }

    /// Tells this run of the task from its others.
    pub fn attempts(self) -> String {
        format!("{}.{}", self.phase.attempt, self.attempt)
    }
}
