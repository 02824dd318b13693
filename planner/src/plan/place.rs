//! Where a piece of the plan may run, which decides the number of its tasks and their nodes.

use serde::{Deserialize, Serialize};

/// When pieces share a fragment, the greatest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Place {
    /// It is correct in any number of tasks, and this many would suit it.
    Spread(usize),
    /// It is correct only in one task.
    One,
    /// It is in the coordinator's memory, or cannot be sent.
    Coordinator,
}
