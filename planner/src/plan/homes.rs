//! Where the partitions of a named exchange, or of a result, are served.
//!
//! Of `h` homes, number `i` has the partitions `i`, `i + h`, `i + 2h` and so on. A fragment that writes or
//! reads them has one task on each home.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::place::Place;

/// A list of partitions longer than this is shown by its start and its end.
const SHOWN_PARTITIONS: usize = 4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Homes {
    /// By this the nodes know their buffers. EXPLAIN ANALYZE has none, and drops the rows.
    pub id: Option<u64>,
    pub name: String,
    pub partitions: usize,
    /// For an exchange that is hashed: the places of its keys.
    pub key_columns: Vec<usize>,
    /// The workers, each with its number and its name. Without any, the one home is the coordinator.
    pub workers: Vec<(usize, String)>,
}

impl Homes {
    pub fn count(&self) -> usize {
        self.workers.len().max(1)
    }

    pub(crate) fn place(&self) -> Place {
        if self.workers.is_empty() { Place::Coordinator } else { Place::Spread(self.count()) }
    }
}

impl fmt::Display for Homes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        let coordinator = self.workers.is_empty().then_some("coordinator");
        let nodes = self.workers.iter().map(|(_, name)| name.as_str()).chain(coordinator);
        for (home, node) in nodes.enumerate() {
            let own = (home..self.partitions).step_by(self.count());
            let mut own: Vec<_> = own.map(|partition| partition.to_string()).collect();
            if own.len() > SHOWN_PARTITIONS {
                own.splice(2..own.len() - 1, ["...".to_owned()]);
            }
            write!(f, ", {node} = [{}]", own.join(", "))?;
        }
        Ok(())
    }
}
