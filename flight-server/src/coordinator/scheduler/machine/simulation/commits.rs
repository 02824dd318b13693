//! The promises of task retry, for one attempt at a query.
//!
//! A made-up file has one page in each lane, whose offset is that lane. So the pages that a task was given
//! show whose output it has read.

use std::collections::{BTreeMap, BTreeSet};

use flightx_runtime::{InputBatch, SpoolIndex, SpooledPage};

use crate::coordinator::scheduler::machine::{PlanShape, SplitGrant, TaskOrder};
use crate::protocol::TaskId;

pub fn made_up_file(task: TaskId, lanes: usize) -> SpoolIndex {
    (0..lanes as u64)
        .map(|offset| vec![SpooledPage { file: task.phase.launch, offset, bytes: 1 }])
        .collect()
}

pub struct Commits {
    /// By fragment.
    tasks: BTreeMap<usize, usize>,
    served: Option<usize>,
    launched: BTreeMap<TaskId, Vec<SplitGrant>>,
    /// By fragment and task. A home that was given up has no file.
    files: BTreeMap<(usize, usize), Option<usize>>,
}

impl Commits {
    pub fn new(plan: &PlanShape) -> Self {
        let tasks =
            plan.phases.iter().flatten().map(|fragment| (fragment.id, fragment.tasks)).collect();
        Self { tasks, served: plan.served, launched: BTreeMap::new(), files: BTreeMap::new() }
    }

    pub fn launch(&mut self, order: &TaskOrder) {
        let id = order.spec.id;
        assert!(
            !self.files.contains_key(&(id.fragment, id.index)),
            "a committed task is run again"
        );
        assert!(
            self.launched.insert(id, order.grants.clone()).is_none(),
            "two attempts have one name"
        );
    }

    /// Returns the splits that now count as read.
    pub fn commit(&mut self, task: TaskId, index: &SpoolIndex) -> Vec<SplitGrant> {
        let file = index.first().map(|lane| lane[0].file);
        assert!(file.is_none_or(|file| file == task.phase.launch));
        assert!(
            self.files.insert((task.fragment, task.index), file).is_none(),
            "a task was committed twice"
        );
        self.launched.get(&task).cloned().unwrap_or_default()
    }

    /// `batches` are all that a task has had, up to the last of each fragment.
    pub fn check_input(&self, task: TaskId, batches: &[InputBatch]) {
        for fragment in batches.iter().map(|batch| batch.fragment).collect::<BTreeSet<_>>() {
            let of_fragment = batches.iter().filter(|batch| batch.fragment == fragment);
            let mut read: Vec<_> = of_fragment
                .flat_map(|batch| &batch.pages)
                .map(|page| (page.file, page.offset))
                .collect();
            let committed =
                (0..self.tasks[&fragment]).filter_map(|producer| self.files[&(fragment, producer)]);
            let mut expected: Vec<_> = committed.map(|file| (file, task.index as u64)).collect();
            read.sort_unstable();
            expected.sort_unstable();
            assert_eq!(read, expected, "a task read other than its lane of each committed file");
        }
    }

    pub fn check_success(&self) {
        let is_whole = |fragment: usize| {
            (0..self.tasks[&fragment]).all(|task| self.files.contains_key(&(fragment, task)))
        };
        assert!(self.served.is_none_or(is_whole), "a reader could not resume to the end");
    }
}
