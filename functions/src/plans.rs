//! The one way in which flightx's rules rewrite a whole logical plan.
//!
//! DataFusion's walk is generic over the rule, and each copy of it is tens of kilobytes of machine code.
//! Here the rule is a trait object, so the walk is compiled once.

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::LogicalPlan;

use crate::scope::Scope;

/// Calls `rule` on every node of `plan` and of its subqueries, from the leaves up, unless the
/// statement is cancelled.
pub fn rewrite_plan(
    plan: LogicalPlan,
    rule: &mut dyn FnMut(LogicalPlan) -> Result<Transformed<LogicalPlan>>,
) -> Result<Transformed<LogicalPlan>> {
    plan.transform_up_with_subqueries(|node| Scope::check().and_then(|()| rule(node)))
}
