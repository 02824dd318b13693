//! Runtime filters under task retry. They are made of committed attempts only, before their scans start.
//!
//! A filter whose builder would itself wait for one of those scans is dropped, and lets every row through.

use std::collections::{BTreeMap, BTreeSet};

use flightx_runtime::KeyFilter;

use super::stage::Stage;
use crate::coordinator::scheduler::machine::events::Order;
use crate::protocol::{NodeId, PhaseId};

type Stages = BTreeMap<usize, Stage>;

#[derive(Default)]
pub(super) struct Filters {
    /// By id, those that have not been dropped.
    built: BTreeMap<usize, Built>,
    sent: BTreeSet<(usize, NodeId)>,
}

struct Built {
    builder: usize,
    merged: Option<KeyFilter>,
}

impl Filters {
    /// Makes each stage wait for the builders of its filters.
    pub fn new(stages: &mut Stages) -> Self {
        let built_by = |stage: &Stage| {
            Vec::from_iter(stage.shape.builds_filters.iter().map(|id| (*id, stage.shape.id)))
        };
        let mut filters = Self::default();
        for (id, builder) in stages.values().flat_map(built_by).collect::<Vec<_>>() {
            let uses_it = |stage: &Stage| stage.shape.uses_filters.contains(&id);
            if !needed_by(builder, stages).iter().any(|needed| uses_it(&stages[needed])) {
                stages
                    .values_mut()
                    .filter(|stage| uses_it(stage))
                    .for_each(|user| user.waits_for.push(builder));
                filters.built.insert(id, Built { builder, merged: None });
            }
        }
        filters
    }

    /// Takes the parts of a committed attempt. One that is missing lets every row through.
    pub fn add(&mut self, fragment: usize, mut parts: BTreeMap<usize, KeyFilter>) {
        for (id, built) in self.built.iter_mut().filter(|(_, built)| built.builder == fragment) {
            let mut part = parts.remove(id).unwrap_or_default();
            built.merged.take().into_iter().for_each(|merged| part.merge(merged));
            built.merged = Some(part);
        }
    }

    /// Those of `ids` that are whole, and that the node does not have yet.
    pub fn send(
        &mut self,
        ids: &[usize],
        stages: &Stages,
        phase: PhaseId,
        node: NodeId,
        orders: &mut Vec<Order>,
    ) {
        for &id in ids {
            let built = self.built.get(&id);
            if built.is_none_or(|built| stages[&built.builder].is_complete())
                && self.sent.insert((id, node))
            {
                let filter = built.and_then(|built| built.merged.clone()).unwrap_or_default();
                orders.push(Order::Filter { phase, nodes: vec![node], id, filter });
            }
        }
    }
}

/// The stage itself, and all that it waits for.
fn needed_by(stage: usize, stages: &Stages) -> BTreeSet<usize> {
    let mut needed = BTreeSet::new();
    let mut pending = vec![stage];
    while let Some(next) = pending.pop() {
        if needed.insert(next) {
            pending.extend(&stages[&next].waits_for);
        }
    }
    needed
}
