//! From a logical plan to a physical one that can be cut into fragments.
//!
//! DataFusion does most of it. `windows` first rewrites the logical plan. `joins` replaces DataFusion's
//! choice of join sides, with the help of `order`, and of `skew` and its `sample`. `late` and
//! `runtime_filters` then spare the scans work. All of these go by `estimate`. `totals` guards one of
//! DataFusion's rules. The result still has DataFusion's repartitions, and no exchanges.

mod estimate;
mod failures;
mod joins;
mod late;
mod order;
mod runtime_filters;
mod sample;
mod skew;
mod totals;
mod windows;

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;

pub(crate) use self::estimate::Estimator;
pub use self::failures::may_refuse_a_value;
pub use self::order::substituted;
pub(crate) use self::skew::hot_keys_of;
use crate::compat;
use crate::plan::{Plan, Scan, Settings};

/// DataFusion's rules, with flightx's choice of joins in the place of its own. Later than that, a
/// join's sides can no longer be swapped.
pub fn rules() -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
    let totals = Arc::new(totals::TotalsFromStatistics::default());
    let replace = |rule: Arc<dyn PhysicalOptimizerRule + Send + Sync>| match rule.name() {
        compat::JOIN_SELECTION_RULE => Arc::new(joins::ChooseJoins) as _,
        name if name == totals.name() => Arc::clone(&totals) as _,
        _ => rule,
    };
    let spread: Arc<dyn PhysicalOptimizerRule + Send + Sync> = Arc::new(SpreadScans);
    let rules = [spread].into_iter().chain(PhysicalOptimizer::new().rules.into_iter().map(replace));
    rules.flat_map(|rule| [Arc::new(StopIfUnwanted) as _, rule]).collect()
}

/// Plans `query`, which `state` must have optimised.
pub(crate) async fn physical_plan(
    state: &SessionState,
    query: &LogicalPlan,
    settings: &Settings,
) -> Result<Plan> {
    let query = windows::rewrite(query.clone())?;
    let plan = plan_with_datafusion(state, &query).await?;
    let plan = late::decode_late(plan, settings)?;
    match settings.runtime_filters.0 {
        true => runtime_filters::insert(plan, settings),
        false => Ok(plan),
    }
}

async fn plan_with_datafusion(state: &SessionState, query: &LogicalPlan) -> Result<Plan> {
    let planned = state.query_planner().create_physical_plan(query, state).await;
    if !matches!(planned, Err(DataFusionError::Context(..))) {
        return planned;
    }
    flightx_functions::Scope::check()?;
    // An optimizer rule failed. With several partitions, DataFusion can drop the sorts below a merge
    // and then reject its own plan. One sort of all rows is slower, but needs no merge.
    let mut state = state.clone();
    state.config_mut().options_mut().optimizer.repartition_sorts = false;
    state.query_planner().create_physical_plan(query, &state).await.or(planned)
}

/// Where flightx's defaults differ from DataFusion's, on a node with this memory limit.
pub fn set_defaults(options: &mut ConfigOptions, memory_bytes: usize) {
    // Every driver of a sort sets this aside before it reads a row.
    let reserved = &mut options.execution.sort_spill_reservation_bytes;
    *reserved = (memory_bytes / 128).min(*reserved);
}

/// Sets the options that distributed plans depend on, whatever the session says.
pub fn configure(options: &mut ConfigOptions, drivers: usize) {
    // With one partition, DataFusion would leave no repartition to cut at.
    options.execution.target_partitions = drivers.max(2);
    options.optimizer.repartition_file_scans = false;
    options.optimizer.preserve_file_partitions = 0;
    // These filters assume DataFusion's own hash routing, and make a join's partitions wait for each
    // other. Runtime filters do their work instead.
    options.optimizer.enable_join_dynamic_filter_pushdown = false;
    options.execution.enable_nlj_coordinated_fallback = false;
}

/// Lets a cancellation in between DataFusion's rules.
#[derive(Debug)]
struct StopIfUnwanted;

impl PhysicalOptimizerRule for StopIfUnwanted {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        flightx_functions::Scope::check().map(|()| plan)
    }

    fn name(&self) -> &str {
        "stop_if_unwanted"
    }

    fn schema_check(&self) -> bool {
        false
    }
}

/// Gives every scan the full number of partitions, however few files it has. A subtree with one
/// partition is never widened later, since DataFusion may have built a limit on that.
#[derive(Debug)]
struct SpreadScans;

impl PhysicalOptimizerRule for SpreadScans {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        plan.transform_up(|node| {
            Ok(match Scan::of(&*node) {
                Some(scan) => {
                    Transformed::yes(scan.with_partitions(options.execution.target_partitions))
                }
                None => Transformed::no(node),
            })
        })
        .data()
    }

    fn name(&self) -> &str {
        "spread_scans"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
