//! Corrections to the logical plan that DataFusion's SQL planner makes, before it is optimised.
//!
//! Each file mends one construct for which that plan would give wrong rows, or could not be run.

mod multisets;
mod names;
mod sharing;
mod subqueries;
mod unions;
mod volatile_keys;

use datafusion::common::Result;
use datafusion::common::tree_node::TransformedResult;
use datafusion::logical_expr::{LogicalPlan, WriteOp};
use flightx_functions::rewrite_plan;

pub(crate) use self::names::reveal_names;
use self::subqueries::Unnester;

/// `repeated_ctes` are the names of those that are MATERIALIZED only because they are read twice.
pub(crate) fn correct(plan: LogicalPlan, repeated_ctes: &[String]) -> Result<LogicalPlan> {
    // DataFusion reads the condition of these back out of their plans.
    if matches!(&plan, LogicalPlan::Dml(change) if !matches!(change.op, WriteOp::Insert(_))) {
        return Ok(plan);
    }
    let plan = sharing::inline_steady_ctes(plan, repeated_ctes)?;
    let unnester = Unnester::default();
    let mut mend = |node| {
        multisets::count_copies(node)?
            .transform_data(|node| unnester.unnest(node))?
            .transform_data(unions::share_names)?
            .transform_data(volatile_keys::draw_once)
    };
    rewrite_plan(plan, &mut mend).data()
}
