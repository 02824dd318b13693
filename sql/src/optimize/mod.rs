//! Runs DataFusion's logical optimizer, with guards where its rules would change a result.
//!
//! `null_safe` guards the keys of joins, `filters` the conditions that must stay above an aggregate, and
//! `crate::dependencies` what the rules believe about keys. `lists` spares the physical planner a slow step, and `repeats`
//! shares work.

mod filters;
mod lists;
mod null_safe;
mod repeats;

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::optimizer::eliminate_duplicated_expr::EliminateDuplicatedExpr;
use datafusion::optimizer::eliminate_join::EliminateJoin;
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;
use datafusion::optimizer::{Optimizer, OptimizerConfig, OptimizerRule};
use flightx_functions::{Scope, rewrite_plan};

use self::filters::PushDownSafeFilters;
use self::null_safe::{ExtractStrictKeys, add_null_safe_keys};
use crate::bind::for_user;
use crate::dependencies::TrueDependencies;

/// A larger constant is computed by the tasks, since a plan is copied many times over.
const LARGEST_FOLDED_BYTES: usize = 64 << 10;

pub(crate) fn install(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    let rules = &mut builder.optimizer().get_or_insert_with(Optimizer::new).rules;
    for rule in std::mem::take(rules) {
        if trusts_dependencies(rule.name()) {
            rules.push(Arc::new(TrueDependencies::default()));
        }
        rules.push(match rule.name() {
            name if name == ExtractEquijoinPredicate.name() => Arc::new(ExtractStrictKeys),
            name if name == PushDownFilter::new().name() => Arc::new(PushDownSafeFilters),
            _ => rule,
        });
        rules.push(Arc::new(StopIfUnwanted));
    }
    builder
}

fn trusts_dependencies(name: &str) -> bool {
    name == ReplaceDistinctWithAggregate::new().name()
        || name == EliminateJoin::new().name()
        || name == EliminateDuplicatedExpr::new().name()
        || name == OptimizeProjections::new().name()
}

/// With `shares_always`, repeated work is shared also in small tables.
pub fn optimize(
    state: &SessionState,
    plan: &LogicalPlan,
    shares_always: bool,
) -> Result<LogicalPlan> {
    let run = |plan| {
        Scope::with_values_up_to(LARGEST_FOLDED_BYTES, || state.optimize(plan)).map_err(for_user)
    };
    let mut optimized = run(plan)?;
    let shared = repeats::shared(plan, if shares_always { 0 } else { repeats::LEAST_ROWS })?;
    if let Some(shared) = shared.as_ref().and_then(|shared| run(shared).ok())
        && shared.schema().has_equivalent_names_and_types(optimized.schema()).is_ok()
        && repeats::scan_cost(&shared)? < repeats::scan_cost(&optimized)?
        && !repeats::may_fail_anew(&shared, &optimized)?
    {
        optimized = shared;
    }
    let mut finish = |node| match node {
        LogicalPlan::Join(join) => add_null_safe_keys(join),
        filter @ LogicalPlan::Filter(_) => lists::hide_long_lists(filter),
        other => Ok(Transformed::no(other)),
    };
    rewrite_plan(optimized, &mut finish).data()
}

/// Lets a cancellation in between DataFusion's rules.
#[derive(Debug)]
struct StopIfUnwanted;

impl OptimizerRule for StopIfUnwanted {
    fn name(&self) -> &str {
        "stop_if_unwanted"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        Scope::check().map(|()| Transformed::no(plan))
    }
}
