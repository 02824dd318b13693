//! From an optimised logical plan to fragments. [`distribute`] is the planner's front door.
//!
//! DataFusion makes a physical plan with the rules of `optimizer`. `place` puts in the exchanges and
//! decides where each piece may run, `target` adds the way out, and `cut` cuts the plan at the remote exchanges.

mod cut;
mod earlier;
mod piece;
mod place;
mod target;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use futures::FutureExt;
use futures::future::BoxFuture;

use self::cut::Cutter;
use self::earlier::{EarlierPhase, SharedSubplans};
use self::place::Placer;
pub use self::target::{Serving, Spread, Target};
use crate::optimizer;
use crate::plan::{DistributedPlan, Op, Phase, Plan, Retry, Scan, Settings, Step, partitions};

/// The nodes that a query may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClusterSize {
    pub workers: usize,
    /// Of the smallest worker.
    pub cores: usize,
}

/// When each fragment is encoded and decoded, so that one which cannot be sent stays on the
/// coordinator. That is a twentieth of a small query's time, and seldom finds anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendCheck {
    Always,
    /// A plan of one phase fails to be sent before any of it has run, and can then be made again.
    IfSeveralPhases,
}

/// Plans `query` for a cluster. Its rows go to `target`.
///
/// `state` must have been built with [`optimizer::rules`], and have optimised `query`.
pub fn distribute(
    mut state: SessionState,
    query: &LogicalPlan,
    cluster: ClusterSize,
    target: Target,
    check: SendCheck,
) -> BoxFuture<'_, Result<DistributedPlan>> {
    let planning = async move {
        let mut settings = Settings::of(state.config_options());
        settings.runtime.0 = Some(std::sync::Arc::clone(state.runtime_env()));
        let options = state.config_mut().options_mut();
        let drivers = settings.drivers.0.fixed().unwrap_or(cluster.cores.max(1));
        settings.workers.0 = cluster.workers.max(1);
        optimizer::configure(options, drivers);
        options.extensions.insert(settings.clone());
        let physical = optimizer::physical_plan(&state, query, &settings).await?;

        let cut = |is_cautious| {
            let cutting =
                Cutting { state: &state, settings: &settings, drivers, check, is_cautious };
            cutting.cut(&physical, &target)
        };
        match cut(false)? {
            Some(plan) => Ok(plan),
            None => cut(true)?.ok_or_else(|| {
                plan_datafusion_err!("the query's rows cannot be sent to the workers")
            }),
        }
    };
    planning.boxed()
}

struct Cutting<'a> {
    state: &'a SessionState,
    settings: &'a Settings,
    drivers: usize,
    check: SendCheck,
    is_cautious: bool,
}

impl Cutting<'_> {
    /// `None` if a fragment that must run on certain workers cannot be sent to them.
    fn cut(self, physical: &Plan, target: &Target) -> Result<Option<DistributedPlan>> {
        let Self { state, settings, drivers, check, is_cautious } = self;
        let reads_files = physical.exists(|node| Ok(is_work_for_workers(node)))?;
        // Rows that were read from an exchange cannot be read again.
        let is_spooled = settings.retry.0 == Retry::Task
            && reads_files
            && !physical.exists(|node| Ok(reads_exchange(node)))?;
        let shared = SharedSubplans::of(physical)?;
        let mut placer = Placer::new(settings, drivers, reads_files, is_cautious, shared);
        placer.is_spooled = is_spooled;
        let root = placer.root(physical, target)?;
        let earlier = placer.earlier_phases;
        let keeps_rows = earlier.iter().any(|phase| phase.value.is_none());

        let is_send_checked = check == SendCheck::Always || !earlier.is_empty() || is_spooled;
        let mut cutter = Cutter::new(is_send_checked.then(|| TaskContext::from(state)));
        // The query is cut first, so that its root is fragment 0, and runs last.
        let main = Phase { fragments: cutter.cut_tree(root)?, value: None };
        let mut phases = Vec::new();
        for EarlierPhase { root, value } in earlier {
            phases.push(Phase { fragments: cutter.cut_tree(root)?, value });
        }
        phases.push(main);
        if cutter.is_stuck {
            return Ok(None);
        }
        let consumes = !cutter.consumed.is_empty();
        let fragments = cutter.finish()?;
        let settings = settings.clone();
        Ok(Some(DistributedPlan {
            fragments,
            phases,
            settings,
            drivers,
            keeps_rows,
            consumes,
            is_spooled,
            is_send_checked,
        }))
    }
}

fn reads_exchange(node: &Plan) -> bool {
    matches!(node.downcast_ref(), Some(Step { op: Op::ExchangeScan { .. }, .. }))
}

fn is_work_for_workers(node: &Plan) -> bool {
    match node.downcast_ref::<Step>().map(|step| &step.op) {
        Some(Op::ExchangeScan { homes, .. }) => !homes.workers.is_empty() || partitions(node) > 1,
        _ => Scan::of(&**node).is_some(),
    }
}
