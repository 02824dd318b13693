//! Which workers to set aside, given which nodes cannot reach which.
//!
//! One end of each broken pair must go. The worker that is in the most pairs goes first, so one that is cut
//! off does not take the others with it.

use std::collections::BTreeMap;

use crate::protocol::NodeId;

#[derive(Clone, Debug)]
pub(super) struct Broken {
    pub from: NodeId,
    pub to: NodeId,
    pub cause: String,
    pub has_ever_worked: bool,
}

/// Each worker with the pairs for which it goes. Of two that are equal, the one that is not reached goes.
pub(super) fn to_set_aside(mut pairs: Vec<Broken>) -> BTreeMap<NodeId, Vec<Broken>> {
    let mut chosen = BTreeMap::new();
    loop {
        let blame = |node: &NodeId| {
            let unreached = pairs.iter().filter(|pair| pair.to == *node).count();
            (unreached + pairs.iter().filter(|pair| pair.from == *node).count(), unreached)
        };
        let ends = pairs.iter().flat_map(|pair| [pair.from, pair.to]);
        let Some(worker) = ends.filter(|node| *node != NodeId::COORDINATOR).max_by_key(blame)
        else {
            return chosen;
        };
        chosen.insert(
            worker,
            pairs.extract_if(.., |pair| [pair.from, pair.to].contains(&worker)).collect(),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(pairs: &[(usize, usize)]) -> Vec<usize> {
        let pair = |&(from, to)| Broken {
            from: NodeId(from),
            to: NodeId(to),
            cause: String::new(),
            has_ever_worked: true,
        };
        to_set_aside(pairs.iter().map(pair).collect()).keys().map(|node| node.0).collect()
    }

    #[test]
    fn the_worker_at_fault_goes_and_never_the_coordinator() {
        assert_eq!(chosen(&[(1, 2)]), [2]);
        assert_eq!(chosen(&[(0, 3), (1, 3), (2, 3)]), [3]);
        assert_eq!(chosen(&[(1, 2), (1, 3)]), [1]);
        assert_eq!(chosen(&[(1, 0), (2, 0)]), [1, 2]);
        assert_eq!(chosen(&[(1, 2), (2, 1)]).len(), 1);
    }
}
