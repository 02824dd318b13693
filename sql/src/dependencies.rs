//! Corrects what DataFusion believes about which columns of an aggregate determine the others.
//!
//! It takes a key that was unique on one side of a join for the key of any aggregate above that groups by
//! it, whatever the other keys are. It then drops those from a later GROUP BY or ORDER BY. So the belief is
//! corrected for each table of a FROM as it is planned, and before each rule that relies on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::common::tree_node::Transformed;
use datafusion::common::{
    Dependency, FunctionalDependence, FunctionalDependencies, NullEquality, Result,
    get_required_group_by_exprs_indices,
};
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::utils::passthrough_field_index;
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};
use datafusion::sql::sqlparser::ast::TableFactor;
use flightx_functions::rewrite_plan;

#[derive(Debug, Default)]
pub(crate) struct TrueDependencies {
    /// Set while a table is handed back to DataFusion, which offers it to this planner again.
    is_passing_on: AtomicBool,
}

impl RelationPlanner for TrueDependencies {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if self.is_passing_on.fetch_not(Relaxed) {
            return Ok(RelationPlanning::Original(Box::new(relation)));
        }
        let mut plan = context.plan(relation)?;
        if !plan.schema().functional_dependencies().is_empty() {
            plan = correct_all(plan)?.data;
        }
        Ok(RelationPlanning::Planned(Box::new(PlannedRelation::new(plan, None))))
    }
}

impl OptimizerRule for TrueDependencies {
    fn name(&self) -> &str {
        "correct_dependencies"
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        correct_all(plan)
    }
}

fn correct_all(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    // After the first change, a schema further up may be out of date.
    let mut has_changed = false;
    rewrite_plan(plan, &mut |mut node| {
        if has_changed {
            node = node.recompute_schema()?;
        }
        if let LogicalPlan::Aggregate(aggregate) = &mut node {
            has_changed |= correct(aggregate)?;
        }
        Ok(Transformed::new_transformed(node, has_changed))
    })
}

/// Says whether anything was changed.
fn correct(aggregate: &mut Aggregate) -> Result<bool> {
    let input = aggregate.input.schema();
    let believed = aggregate.schema.functional_dependencies();
    let repeats = |known: &FunctionalDependence| known.mode == Dependency::Multi;
    if believed.is_empty() || !input.functional_dependencies().iter().any(repeats) {
        return Ok(false);
    }
    let columns = aggregate.group_expr.iter().map(|key| passthrough_field_index(key, input));
    let columns: Vec<_> = columns.collect();
    let mut keys = get_required_group_by_exprs_indices(input, &columns)
        .unwrap_or_else(|| (0..columns.len()).collect());
    keys.sort_unstable();
    if believed.iter().all(|dependency| dependency.source_indices == keys) {
        return Ok(false);
    }
    let fields = aggregate.schema.fields();
    let is_nullable = keys.iter().any(|key| fields[*key].is_nullable());
    let dependency = FunctionalDependence::new(keys, (0..fields.len()).collect(), is_nullable)
        .with_mode(Dependency::Single)
        .with_null_equality(NullEquality::NullEqualsNull);
    let known = FunctionalDependencies::new(vec![dependency]);
    let schema = aggregate.schema.as_ref().clone().with_functional_dependencies(known)?;
    aggregate.schema = Arc::new(schema);
    Ok(true)
}
