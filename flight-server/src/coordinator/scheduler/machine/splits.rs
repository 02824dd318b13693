//! The splits of one scan that no task has been given yet, and who gets which.
//!
//! Each task is dealt its first splits, and asks for more as it runs low. So a slow worker takes
//! less, and a small scan is dealt out whole and never asks. A task first gets the splits of files
//! that its node has read before, since that node may still have their footers. Then it gets those
//! that nobody has read, and then those of the task that has the most left.

use std::collections::{HashMap, VecDeque};

use flightx_planner::plan::LARGEST_SPLIT_BYTES;

use super::events::SplitGrant;
use super::shape::{ScanShape, SplitShape};
use crate::protocol::NodeId;

/// Opening a split costs about as much as reading this much, so tiny files go out many at a time.
const LEAST_COST_BYTES: u64 = 1 << 20;
/// More files than this would not stay in the workers' caches either.
const MAX_REMEMBERED_FILES: usize = 100_000;

/// By file, the node that was last given a split of it, in any query.
#[derive(Default)]
pub(super) struct LastReaders(HashMap<u64, NodeId>);

impl LastReaders {
    fn note(&mut self, file: u64, node: NodeId) {
        if self.0.len() >= MAX_REMEMBERED_FILES && !self.0.contains_key(&file) {
            self.0.clear();
        }
        self.0.insert(file, node);
    }
}

pub(super) struct SplitPool {
    scan: usize,
    splits: Vec<SplitShape>,
    /// By task, where it runs.
    nodes: Vec<NodeId>,
    /// By task, the splits that it has the first claim to.
    preferred: Vec<VecDeque<usize>>,
    unclaimed: VecDeque<usize>,
    left: usize,
    /// What a task is given when it asks: a full split for each of its drivers.
    grant_bytes: u64,
}

impl SplitPool {
    pub fn new(scan: ScanShape, nodes: &[NodeId], drivers: usize, readers: &LastReaders) -> Self {
        let task_on: HashMap<NodeId, usize> = nodes.iter().copied().zip(0..).collect();
        let mut preferred = vec![VecDeque::new(); nodes.len()];
        let mut unclaimed = VecDeque::new();
        for (place, split) in scan.splits.iter().enumerate() {
            match readers.0.get(&split.file).and_then(|node| task_on.get(node)) {
                Some(&task) => preferred[task].push_back(place),
                None => unclaimed.push_back(place),
            }
        }
        Self {
            scan: scan.id,
            left: scan.splits.len(),
            splits: scan.splits,
            nodes: nodes.to_vec(),
            preferred,
            unclaimed,
            grant_bytes: drivers as u64 * LARGEST_SPLIT_BYTES,
        }
    }

    /// The first splits of every task: twice a later grant, and as even as they can be.
    pub fn deal(&mut self, readers: &mut LastReaders) -> Vec<SplitGrant> {
        let tasks = self.nodes.len();
        let mut dealt = vec![Vec::new(); tasks];
        let mut costs = vec![0; tasks];
        while let Some(task) = (0..tasks).min_by_key(|task| costs[*task])
            && costs[task] < 2 * self.grant_bytes
            && let Some(split) = self.take(task, readers)
        {
            costs[task] += self.cost(split);
            dealt[task].push(split);
        }
        dealt.into_iter().map(|splits| self.grant_of(splits)).collect()
    }

    /// The answer to a task that asks for more.
    pub fn grant(&mut self, task: usize, readers: &mut LastReaders) -> SplitGrant {
        let mut splits = Vec::new();
        let mut cost = 0;
        while cost < self.grant_bytes
            && let Some(split) = self.take(task, readers)
        {
            cost += self.cost(split);
            splits.push(split);
        }
        self.grant_of(splits)
    }

    fn grant_of(&self, splits: Vec<usize>) -> SplitGrant {
        SplitGrant { scan: self.scan, splits, is_last: self.left == 0 }
    }

    /// One huge row group still keeps only one driver busy, so it counts as one full split.
    fn cost(&self, split: usize) -> u64 {
        self.splits[split].bytes.clamp(LEAST_COST_BYTES, LARGEST_SPLIT_BYTES)
    }

    fn take(&mut self, task: usize, readers: &mut LastReaders) -> Option<usize> {
        if self.preferred[task].is_empty() {
            self.claim_next_file(task);
        }
        let split = match self.preferred[task].pop_front() {
            Some(split) => split,
            None => self.preferred.iter_mut().max_by_key(|splits| splits.len())?.pop_back()?,
        };
        self.left -= 1;
        readers.note(self.splits[split].file, self.nodes[task]);
        Some(split)
    }

    /// A file's splits lie side by side, and go to one task unless another runs out.
    fn claim_next_file(&mut self, task: usize) {
        let Some(&first) = self.unclaimed.front() else { return };
        let is_of_file = |split: &mut usize| self.splits[*split].file == self.splits[first].file;
        while let Some(split) = self.unclaimed.pop_front_if(is_of_file) {
            self.preferred[task].push_back(split);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];

    fn scan(files: u64, splits_per_file: usize, bytes: u64) -> ScanShape {
        let splits = (0..files).flat_map(|file| vec![SplitShape { file, bytes }; splits_per_file]);
        ScanShape { id: 0, splits: splits.collect() }
    }

    fn dealt(scan: ScanShape, nodes: &[NodeId], readers: &mut LastReaders) -> Vec<Vec<usize>> {
        let grants = SplitPool::new(scan, nodes, 2, readers).deal(readers);
        assert!(grants.iter().all(|grant| grant.is_last), "a small scan needs no round trip");
        grants.into_iter().map(|grant| grant.splits).collect()
    }

    #[test]
    fn a_file_goes_back_to_the_worker_that_had_it() {
        let mut readers = LastReaders::default();
        assert_eq!(dealt(scan(3, 2, 100), &NODES, &mut readers), [[0, 1], [2, 3], [4, 5]]);
        let turned = [NODES[1], NODES[2], NODES[0]];
        assert_eq!(dealt(scan(3, 2, 100), &turned, &mut readers), [[2, 3], [4, 5], [0, 1]]);
    }

    #[test]
    fn an_idle_worker_takes_the_files_that_another_had() {
        let mut readers = LastReaders::default();
        dealt(scan(6, 1, 100), &NODES[..1], &mut readers);
        assert_eq!(dealt(scan(6, 1, 100), &NODES, &mut readers), [[0, 1], [5, 3], [4, 2]]);
    }

    #[test]
    fn a_task_that_does_not_ask_keeps_only_its_first_splits() {
        let mut readers = LastReaders::default();
        let mut pool = SplitPool::new(scan(20, 5, LARGEST_SPLIT_BYTES), &NODES, 2, &readers);
        let mut grants = pool.deal(&mut readers);
        assert!(grants.iter().all(|grant| grant.splits.len() == 4 && !grant.is_last));
        while !grants[grants.len() - 1].is_last {
            grants.push(pool.grant(1 + grants.len() % 2, &mut readers));
        }
        let mut all: Vec<_> = grants.into_iter().flat_map(|grant| grant.splits).collect();
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..100));
        let no_more = SplitGrant { scan: 0, splits: Vec::new(), is_last: true };
        assert_eq!(pool.grant(0, &mut readers), no_more);
    }
}
