//! Makes up the shapes of plans.
//!
//! A phase is a random tree of fragments under a root on the coordinator. Some fragments scan, and
//! some build a runtime filter that another uses.

use flightx_planner::plan::LARGEST_SPLIT_BYTES;
use rand::RngExt;
use rand::rngs::StdRng;

use crate::coordinator::scheduler::machine::shape::{
    FragmentShape, PlanShape, ScanShape, SplitShape,
};
use crate::protocol::NodeId;

pub fn random_plan(random: &mut StdRng, workers: usize, must_check: bool) -> PlanShape {
    let mut phases = Vec::new();
    let mut root = 0;
    for _ in 0..random.random_range(1..=2) {
        let phase = random_phase(random, root, workers.max(1));
        root += phase.len();
        phases.push(phase);
    }
    // Fragment 0 yields the result, so its phase runs last.
    phases.reverse();
    let is_send_checked = must_check || phases.len() > 1;
    PlanShape { phases, drivers: random.random_range(1..=2), is_send_checked, ..Default::default() }
}

/// It has several tasks for each worker, and some fill homes on the first two.
pub fn random_spooled_plan(random: &mut StdRng, workers: usize) -> PlanShape {
    let mut plan = PlanShape { is_spooled: true, ..random_plan(random, 4 * workers.max(1), true) };
    let id = plan.phases.iter().flatten().count();
    if let [_] = plan.phases[..]
        && let [root, last, ..] = &mut plan.phases[0][..]
        && root.sources.len() == 1
    {
        plan.served = Some(last.id);
        root.sources = vec![id];
        last.consumer = Some(id);
        let homes = vec![NodeId(1), NodeId(2)];
        let serving = FragmentShape {
            id,
            tasks: 2,
            homes,
            consumer: Some(0),
            sources: vec![last.id],
            ..Default::default()
        };
        plan.phases[0].push(serving);
    }
    plan
}

fn random_phase(random: &mut StdRng, root: usize, workers: usize) -> Vec<FragmentShape> {
    let mut fragments =
        vec![FragmentShape { id: root, tasks: 1, is_on_coordinator: true, ..Default::default() }];
    for place in 1..=random.random_range(0..=3) {
        let id = root + place;
        let consumer = random.random_range(0..place);
        let tasks = random.random_range(1..=workers);
        let mut fragment =
            FragmentShape { id, tasks, consumer: Some(root + consumer), ..Default::default() };
        if random.random_bool(0.7) {
            fragment.scans.push(random_scan(random, id));
        }
        if random.random_bool(0.3) {
            fragment.builds_filters.push(id);
            fragments[consumer].uses_filters.push(id);
        }
        fragments[consumer].sources.push(id);
        fragments.push(fragment);
    }
    fragments
}

fn random_scan(random: &mut StdRng, id: usize) -> ScanShape {
    let mut splits = Vec::new();
    for file in 0..random.random_range(0..=8) {
        let bytes = random.random_range(0..2 * LARGEST_SPLIT_BYTES);
        splits.extend(vec![SplitShape { file, bytes }; random.random_range(1..=4)]);
    }
    ScanShape { id, splits }
}
