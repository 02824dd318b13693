//! From an optimised logical plan to fragments. [`distribute`] is the planner's front door.
//!
//! DataFusion makes a physical plan with the rules of `optimizer`. `place` puts in the exchanges and
//! decides where each piece may run, and `cut` cuts the plan at the remote exchanges.

mod cut;
mod earlier;
mod piece;
mod place;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use flightx_tables::copy::WriteSpec;
use futures::FutureExt;
use futures::future::BoxFuture;

use self::cut::Cutter;
use self::earlier::{EarlierPhase, SharedSubplans};
use self::place::Placer;
use crate::optimizer;
use crate::plan::{DistributedPlan, Phase, Scan, Settings};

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

/// Plans `query` for a cluster. With `write`, its rows go to files instead of being returned.
///
/// `state` must have been built with [`optimizer::rules`], and have optimised `query`.
pub fn distribute(
    mut state: SessionState,
    query: &LogicalPlan,
    cluster: ClusterSize,
    write: Option<WriteSpec>,
    check: SendCheck,
) -> BoxFuture<'_, Result<DistributedPlan>> {
    let planning = async move {
        let options = state.config_mut().options_mut();
        let mut settings = Settings::of(options);
        let drivers = settings.drivers.0.fixed().unwrap_or(cluster.cores.max(1));
        settings.workers.0 = cluster.workers.max(1);
        optimizer::configure(options, drivers);
        options.extensions.insert(settings.clone());
        let physical = optimizer::physical_plan(&state, query, &settings).await?;

        let reads_files = physical.exists(|node| Ok(Scan::of(&**node).is_some()))?;
        let mut placer =
            Placer::new(&settings, drivers, reads_files, SharedSubplans::of(&physical)?);
        let root = placer.root(&physical, write)?;
        let earlier = placer.earlier_phases;
        let keeps_rows = earlier.iter().any(|phase| phase.value.is_none());

        let is_send_checked = check == SendCheck::Always || !earlier.is_empty();
        let mut cutter = Cutter::new(is_send_checked.then(|| TaskContext::from(&state)));
        // The query is cut first, so that its root is fragment 0, and runs last.
        let main = Phase { fragments: cutter.cut_tree(root)?, value: None };
        let mut phases = Vec::new();
        for EarlierPhase { root, value } in earlier {
            phases.push(Phase { fragments: cutter.cut_tree(root)?, value });
        }
        phases.push(main);
        let fragments = cutter.finish()?;
        Ok(DistributedPlan { fragments, phases, settings, drivers, keeps_rows, is_send_checked })
    };
    planning.boxed()
}
