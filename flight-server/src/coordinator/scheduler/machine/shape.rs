//! What the scheduler knows of a plan: its fragments, how they are joined, and the sizes of their splits.
//!
//! It holds no operators and no files, so a test can make one up.

use std::hash::{DefaultHasher, Hash, Hasher};

use flightx_planner::plan::{DistributedPlan, Fragment, Place, ScanSplits};
use flightx_tables::Split;

use crate::protocol::NodeId;

#[derive(Clone, Debug, Default)]
pub(crate) struct PlanShape {
    /// In the order they must run. The first fragment of each is its root.
    pub(super) phases: Vec<Vec<FragmentShape>>,
    pub(super) drivers: usize,
    pub(super) is_send_checked: bool,
    /// Whether it uses up the rows of a named exchange.
    pub(super) consumes: bool,
    pub(super) is_spooled: bool,
    /// The fragment that readers of a named exchange may go back to, and which must so run to its end.
    pub served: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct FragmentShape {
    pub id: usize,
    pub tasks: usize,
    pub is_on_coordinator: bool,
    /// The node of each task, if they must run on the homes of an exchange.
    pub homes: Vec<NodeId>,
    pub consumer: Option<usize>,
    pub sources: Vec<usize>,
    pub scans: Vec<ScanShape>,
    pub builds_filters: Vec<usize>,
    pub uses_filters: Vec<usize>,
    pub is_kept: bool,
    pub keeper: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) struct ScanShape {
    pub id: usize,
    pub splits: Vec<SplitShape>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SplitShape {
    /// A hash of the file's path. It only steers the split to a worker, so it need not be unique.
    pub file: u64,
    pub bytes: u64,
}

impl PlanShape {
    pub fn of(plan: &DistributedPlan, served: Option<usize>) -> Self {
        let phases = plan.phases.iter().map(|phase| &plan.fragments[phase.fragments.clone()]);
        Self {
            phases: phases.map(|all| all.iter().map(FragmentShape::of).collect()).collect(),
            drivers: plan.drivers,
            is_send_checked: plan.is_send_checked,
            consumes: plan.consumes,
            is_spooled: plan.is_spooled,
            served,
        }
    }

    /// Beside any homes.
    pub(super) fn needs_workers(&self) -> bool {
        self.phases.iter().flatten().any(|it| !it.is_on_coordinator && it.homes.is_empty())
    }
}

impl FragmentShape {
    fn of(fragment: &Fragment) -> Self {
        let scan = |scan: &ScanSplits| ScanShape {
            id: scan.id,
            splits: scan.splits.iter().map(SplitShape::of).collect(),
        };
        Self {
            id: fragment.id,
            tasks: fragment.tasks(),
            is_on_coordinator: fragment.place == Place::Coordinator,
            homes: fragment.workers.iter().copied().map(NodeId).collect(),
            consumer: fragment.consumer,
            sources: fragment.sources.clone(),
            scans: fragment.scans.iter().map(scan).collect(),
            builds_filters: fragment.builds_filters.clone(),
            uses_filters: fragment.uses_filters.clone(),
            is_kept: fragment.is_kept,
            keeper: fragment.keeper,
        }
    }
}

impl SplitShape {
    fn of(split: &Split) -> Self {
        let mut hasher = DefaultHasher::new();
        split.file().path().hash(&mut hasher);
        Self { file: hasher.finish(), bytes: split.bytes() }
    }
}
