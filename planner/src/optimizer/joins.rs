//! Which side of a join builds, and whether it is broadcast or both sides are partitioned.
//!
//! This rule stands in the place of DataFusion's own, and decides by the bytes that `estimate` expects.
//! It leaves its choice in the join's partition mode. DataFusion then adds the repartitions that the
//! mode needs, and `fragment` turns those into exchanges.

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode,
};

use super::estimate::{Estimate, Estimator};
use super::{order, skew};
use crate::plan::{Expr, JoinDistribution, Plan, Settings, follows_probe};

/// The keys of a whole table make a runtime filter that removes nothing, and the far side of a semi join
/// is often much smaller than its estimate. So it builds rather than such a table, up to this many times its cost.
const WHOLE_TABLE_COST: f64 = 4.0;
/// What a hash table adds to each row of its build side.
const ENTRY_BYTES: f64 = 16.0;
/// Entering a row misses the cache, which costs about as much as moving this many bytes. And the
/// side with fewer rows makes the stronger runtime filter for the other.
const ENTRY_COST_BYTES: f64 = 128.0;
/// Below this a broadcast costs less than setting up a second exchange.
const TRIVIAL_BYTES: f64 = 256.0 * 1024.0;

#[derive(Debug)]
pub(super) struct ChooseJoins;

impl PhysicalOptimizerRule for ChooseJoins {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        let mut chooser = Chooser {
            settings: Settings::of(options),
            may_swap: options.optimizer.join_reordering,
            estimator: Estimator::with_ctes_of(&plan),
        };
        let plan = match chooser.may_swap && plan.exists(|node| Ok(node.children().len() == 2))? {
            true => order::reorder(&plan, &chooser.settings, &mut chooser.estimator)?,
            false => plan,
        };
        plan.transform_up(|node| {
            Ok(chooser.choose(&node)?.map_or(Transformed::no(node), Transformed::yes))
        })
        .data()
    }

    fn name(&self) -> &str {
        "choose_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

struct Chooser {
    settings: Settings,
    may_swap: bool,
    estimator: Estimator,
}

fn build_bytes(side: &Estimate) -> f64 {
    side.bytes() + side.rows * ENTRY_BYTES
}

fn build_cost(side: &Estimate) -> f64 {
    side.bytes() + side.rows * ENTRY_COST_BYTES
}

impl Chooser {
    fn choose(&mut self, node: &Plan) -> Result<Option<Plan>> {
        let [left, right] = node.children()[..] else { return Ok(None) };
        if let Some(join) = node.downcast_ref::<HashJoinExec>() {
            let (left, right) = (self.estimator.of(left), self.estimator.of(right));
            let chosen = self.hash_join(join, &left, &right)?;
            skew::spread(chosen, &self.settings, &mut self.estimator).map(Some)
        } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
            let (left, right) = (self.estimator.of(left), self.estimator.of(right));
            self.swap_collected(*join.join_type(), &left, &right)
                .then(|| join.swap_inputs())
                .transpose()
        } else if let Some(join) = node.downcast_ref::<CrossJoinExec>() {
            let (left, right) = (self.estimator.of(left), self.estimator.of(right));
            self.swap_collected(JoinType::Inner, &left, &right)
                .then(|| join.swap_inputs())
                .transpose()
        } else {
            Ok(None)
        }
    }

    fn hash_join(&self, join: &HashJoinExec, left: &Estimate, right: &Estimate) -> Result<Plan> {
        let kind = *join.join_type();
        let keep = |mode| join.builder().with_partition_mode(mode).build_exec();
        if join.null_aware {
            // NOT IN must see every NULL of its subquery, so it cannot be partitioned.
            let swap = kind == JoinType::LeftAnti && self.swap_collected(kind, left, right);
            let swapped = swap.then(|| join.swap_inputs(PartitionMode::CollectLeft).ok()).flatten();
            return swapped.map_or_else(|| keep(PartitionMode::CollectLeft), Ok);
        }
        let may_swap = self.may_swap && kind.supports_swap();
        let (left_keys, right_keys): (Vec<_>, Vec<_>) = join.on().iter().cloned().unzip();
        let is_semi = matches!(kind, JoinType::LeftSemi | JoinType::RightSemi);
        let cost = |side: &Estimate, keys: &[Expr]| match is_semi && side.is_whole(keys) {
            true => build_cost(side) * WHOLE_TABLE_COST,
            false => build_cost(side),
        };
        let mut swap = may_swap && cost(right, &right_keys) < cost(left, &left_keys);
        let broadcastable = |swap| follows_probe(if swap { kind.swap() } else { kind });
        let broadcast = match self.settings.join_distribution.0 {
            JoinDistribution::Partitioned => false,
            JoinDistribution::Broadcast => {
                swap ^= may_swap && !broadcastable(swap) && broadcastable(!swap);
                broadcastable(swap)
            }
            JoinDistribution::Automatic => {
                let (build, probe) = if swap { (right, left) } else { (left, right) };
                broadcastable(swap) && self.broadcast_is_cheaper(build, probe)
            }
        };
        let mode = if broadcast { PartitionMode::CollectLeft } else { PartitionMode::Partitioned };
        if swap { join.swap_inputs(mode) } else { keep(mode) }
    }

    /// A broadcast moves the build side to every task, and each builds the whole table on one
    /// thread, which costs about as much again. Partitioning moves both sides once.
    fn broadcast_is_cheaper(&self, build: &Estimate, probe: &Estimate) -> bool {
        let copies = 2.0 * self.settings.workers.0.max(2) as f64;
        build.bytes() <= self.settings.broadcast_limit.0 as f64
            && (build_bytes(build) <= TRIVIAL_BYTES || build_bytes(build) * copies <= probe.bytes())
    }

    /// For joins that must collect one side. The smaller one is collected, unless the join would
    /// then be confined to one task and the other side is small enough to broadcast.
    fn swap_collected(&self, kind: JoinType, left: &Estimate, right: &Estimate) -> bool {
        let fits = |side: &Estimate| {
            side.bytes() <= self.settings.broadcast_limit.0 as f64
                || self.settings.join_distribution.0 == JoinDistribution::Broadcast
        };
        let smaller = right.bytes() < left.bytes();
        self.may_swap
            && kind.supports_swap()
            && match (follows_probe(kind), follows_probe(kind.swap())) {
                (false, true) => smaller || fits(right),
                (true, false) => smaller && !fits(left),
                (true, true) | (false, false) => smaller,
            }
    }
}
