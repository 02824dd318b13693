//! The tasks of one fragment under task retry: what each reads, and the output that counts.
//!
//! A task's splits are fixed, so every attempt at it does the same work. The order of the commits is
//! kept, since those who read the stage while it runs must all see one list that only grows.

use std::collections::BTreeMap;
use std::time::Duration;

use flightx_runtime::{InputBatch, SpoolIndex, SpooledPage};

use crate::coordinator::scheduler::machine::events::{Order, SplitGrant};
use crate::coordinator::scheduler::machine::shape::{FragmentShape, ScanShape};
use crate::protocol::{NodeId, TaskId};

/// A task is a straggler after this long, if that is also several times what its fellows took.
const STRAGGLER_TIME: Duration = Duration::from_secs(2);
const STRAGGLER_FACTOR: u32 = 3;

pub(super) struct Stage {
    pub shape: FragmentShape,
    pub tasks: Vec<Task>,
    /// The fragments that must be complete before it starts.
    pub waits_for: Vec<usize>,
    /// Whether its consumer runs at the same time, and sets its pace.
    pub is_paced: bool,
    /// The tasks in the order of their commits.
    committed: Vec<usize>,
    longest: Duration,
    /// By lane, the consumers that have asked for pages.
    readers: BTreeMap<usize, Reader>,
}

#[derive(Default)]
pub(super) struct Task {
    pub grants: Vec<SplitGrant>,
    pub attempts: usize,
    pub losses: usize,
    pub running: usize,
    pub output: Option<SpoolIndex>,
}

#[derive(Default)]
struct Reader {
    /// How many of the committed files it has had.
    given: usize,
    waiting: Option<(TaskId, NodeId)>,
}

impl Stage {
    pub fn new(mut shape: FragmentShape, is_paced: bool) -> Self {
        let mut tasks: Vec<_> = (0..shape.tasks).map(|_| Task::default()).collect();
        for scan in std::mem::take(&mut shape.scans) {
            let shares = tasks.iter_mut().zip(shares(&scan, shape.tasks));
            shares.for_each(|(task, splits)| {
                task.grants.push(SplitGrant { scan: scan.id, splits, is_last: true })
            });
        }
        let waits_for = if shape.homes.is_empty() { shape.sources.clone() } else { Vec::new() };
        Self {
            shape,
            tasks,
            waits_for,
            is_paced,
            committed: Vec::new(),
            longest: Duration::ZERO,
            readers: BTreeMap::new(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.committed.len() == self.tasks.len()
    }

    /// The first task that needs an attempt, and is at most `ahead` beyond the fastest reader.
    pub fn next_due(&self, ahead: usize) -> Option<usize> {
        let read = self.readers.values().map(|reader| reader.given).max().unwrap_or(0);
        let due = self.tasks.iter().position(|task| task.running == 0 && task.output.is_none());
        due.filter(|task| !self.is_paced || *task < read + ahead)
    }

    pub fn is_straggler(&self, task: usize, has_run: Duration) -> bool {
        let limit = STRAGGLER_TIME.max(self.longest * STRAGGLER_FACTOR);
        self.tasks[task].running == 1 && !self.committed.is_empty() && has_run > limit
    }

    pub fn commit(&mut self, task: usize, index: SpoolIndex, took: Duration) {
        self.tasks[task].output = Some(index);
        self.committed.push(task);
        self.longest = self.longest.max(took);
    }

    fn pages(&self, task: usize, lane: usize) -> &[SpooledPage] {
        self.tasks[task]
            .output
            .as_ref()
            .and_then(|index| index.get(lane))
            .map_or(&[], Vec::as_slice)
    }

    /// All of one lane, of a stage that is complete.
    pub fn lane(&self, lane: usize) -> InputBatch {
        let pages =
            self.committed.iter().flat_map(|task| self.pages(*task, lane)).copied().collect();
        InputBatch { fragment: self.shape.id, pages, is_last: true }
    }

    /// The rows that one task has kept of a shared subplan.
    pub fn kept_by(&self, task: usize) -> InputBatch {
        InputBatch { fragment: self.shape.id, pages: self.pages(task, 0).to_vec(), is_last: true }
    }

    pub fn wanted_by(&mut self, reader: TaskId, node: NodeId) {
        self.readers.entry(reader.index).or_default().waiting = Some((reader, node));
    }

    pub fn forget_reader(&mut self, lane: usize) {
        self.readers.entry(lane).and_modify(|reader| reader.waiting = None);
    }

    /// Gives each reader that waits its lane of the next file. Kept rows are not for the consumer.
    pub fn answer_readers(&mut self, orders: &mut Vec<Order>) {
        let mut readers = std::mem::take(&mut self.readers);
        for (lane, reader) in &mut readers {
            let Some(producer) = self.committed.get(reader.given) else { continue };
            let Some((task, node)) = reader.waiting.take() else { continue };
            reader.given += 1;
            let pages =
                if self.shape.is_kept { Vec::new() } else { self.pages(*producer, *lane).to_vec() };
            let batch = InputBatch {
                fragment: self.shape.id,
                pages,
                is_last: reader.given == self.tasks.len(),
            };
            orders.push(Order::Input { task, node, batch });
        }
        self.readers = readers;
    }
}

/// Runs of neighbouring splits, which mostly are of one file, with about the same bytes in each.
fn shares(scan: &ScanShape, tasks: usize) -> Vec<Vec<usize>> {
    let sizes = || scan.splits.iter().map(|split| u128::from(split.bytes.max(1)));
    let total: u128 = sizes().sum();
    let mut shares = vec![Vec::new(); tasks];
    let mut before = 0;
    for (place, bytes) in sizes().enumerate() {
        shares[((before + bytes / 2) * tasks as u128 / total) as usize].push(place);
        before += bytes;
    }
    shares
}
