//! The ways in which a buffer spreads rows over its lanes.
//!
//! A [`Distribution`] also says by which columns and over how many lanes. A plan or a statement knows
//! the way long before it knows those, so it holds a [`Routing`], and makes the distribution later.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Distribution;

/// The kind of a [`Distribution`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Routing {
    /// One lane gets every row.
    Single,
    /// Rows with equal keys go to the same lane.
    Hash,
    /// Every lane gets every row.
    Broadcast,
    /// A page goes to whichever reader asks.
    RoundRobin,
    /// Each row comes with a number, which names its lane.
    ByNumber,
}

impl Routing {
    pub(super) fn of(distribution: &Distribution) -> Self {
        match distribution {
            Distribution::Single => Self::Single,
            Distribution::Hash { .. } => Self::Hash,
            Distribution::Broadcast { .. } => Self::Broadcast,
            Distribution::RoundRobin { .. } => Self::RoundRobin,
            Distribution::ByNumber { .. } => Self::ByNumber,
        }
    }

    /// The distribution over `lanes` lanes. Only a hash uses `keys`.
    pub fn distribution(self, keys: Vec<usize>, lanes: usize) -> Distribution {
        match self {
            Self::Single => Distribution::Single,
            Self::Hash => Distribution::Hash { keys, lanes },
            Self::Broadcast => Distribution::Broadcast { lanes },
            Self::RoundRobin => Distribution::RoundRobin { lanes },
            Self::ByNumber => Distribution::ByNumber { lanes },
        }
    }
}

impl fmt::Display for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Single => "SINGLE",
            Self::Hash => "HASH",
            Self::Broadcast => "BROADCAST",
            Self::RoundRobin => "ROUND_ROBIN",
            Self::ByNumber => "BY_NUMBER",
        })
    }
}
