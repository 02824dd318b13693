//! What must run before the query itself: scalar subqueries, and subplans that several others read.
//!
//! One producer that streamed to several consumers could deadlock their bounded buffers. So a shared
//! subplan is a phase of its own, whose tasks keep their rows where they are. A subquery may read such
//! rows, and such a subplan may use a subquery's value, so `place` asks here what can go first.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::physical_planning_context::{ScalarSubqueryResults, SubqueryIndex};
use datafusion::physical_plan::materialized_cte::{MaterializedCteExec, MaterializedCteScanExec};

use crate::plan::{Plan, Step, is_understood};

pub(super) struct EarlierPhase {
    pub root: Step,
    /// For a scalar subquery, where its value must go.
    pub value: Option<(ScalarSubqueryResults, SubqueryIndex)>,
}

/// All are named by the id that DataFusion gave them.
#[derive(Default)]
pub(super) struct SharedSubplans {
    bodies: HashMap<u64, Plan>,
    /// Those that an operator on the coordinator reads by itself, such as a recursive query. DataFusion
    /// computes and keeps them there.
    on_coordinator: HashSet<u64>,
}

pub(super) fn read_by(node: &Plan) -> Option<u64> {
    node.downcast_ref::<MaterializedCteScanExec>().map(MaterializedCteScanExec::id)
}

impl SharedSubplans {
    pub fn of(plan: &Plan) -> Result<Self> {
        let mut all = Self::default();
        let mut opaque = Vec::new();
        plan.apply(|node| {
            if let Some(shared) = node.downcast_ref::<MaterializedCteExec>() {
                all.bodies.insert(shared.buffer().id(), Arc::clone(shared.body()));
            } else if !is_understood(node) && !node.children().is_empty() {
                opaque.push(Arc::clone(node));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        for node in opaque {
            all.on_coordinator.extend(all.needed_by(&node)?);
        }
        Ok(all)
    }

    /// The plan of a subplan that is to be distributed.
    pub fn body(&self, id: u64) -> Option<Plan> {
        self.bodies.get(&id).filter(|_| !self.on_coordinator.contains(&id)).cloned()
    }

    /// The subplans that `plan` reads, also through others.
    pub fn needed_by(&self, plan: &Plan) -> Result<HashSet<u64>> {
        let mut needed = HashSet::new();
        let mut pending = vec![plan];
        while let Some(plan) = pending.pop() {
            plan.apply(|node| {
                let new = read_by(node).filter(|id| needed.insert(*id));
                pending.extend(new.and_then(|id| self.bodies.get(&id)));
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        Ok(needed)
    }
}
