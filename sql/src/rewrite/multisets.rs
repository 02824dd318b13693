//! Makes `EXCEPT ALL` and `INTERSECT ALL` count equal rows.
//!
//! DataFusion plans them as an anti join and a semi join, so one row on the right decides for all of
//! its copies on the left. With the copies numbered on both sides, each matches at most one.

use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::type_coercion::binary::comparison_coercion;
use datafusion::logical_expr::{
    Distinct, Expr, ExprFunctionExt, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder, ident,
};

const LEFT_COPY: &str = "$left_copy";
const RIGHT_COPY: &str = "$right_copy";

/// The plan must not have been optimised. Until then, only set operations join NULL to NULL.
pub(super) fn count_copies(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    match node {
        LogicalPlan::Join(join) if overlooks_copies(&join) => by_copy(join).map(Transformed::yes),
        other => Ok(Transformed::no(other)),
    }
}

fn overlooks_copies(join: &Join) -> bool {
    matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
        && join.null_equality == NullEquality::NullEqualsNull
        && !matches!(*join.left, LogicalPlan::Distinct(Distinct::All(_)))
        // The plan of a view has been here before.
        && join.on.last().is_some_and(|keys| *keys != (ident(LEFT_COPY), ident(RIGHT_COPY)))
}

fn by_copy(mut join: Join) -> Result<LogicalPlan> {
    let left = join.left.schema();
    let right = join.right.schema();
    // Values that differ may be equal in the type that they are compared in.
    let as_compared = |(a, b): &(Expr, Expr)| {
        Ok(match comparison_coercion(&a.get_type(left)?, &b.get_type(right)?) {
            Some(common) => (a.clone().cast_to(&common, left)?, b.clone().cast_to(&common, right)?),
            None => (a.clone(), b.clone()),
        })
    };
    let (left_keys, right_keys) = join.on.iter().map(as_compared).collect::<Result<_>>()?;
    let columns = join.schema.columns().into_iter().map(Expr::Column);
    join.left = numbered(join.left, left_keys, LEFT_COPY)?;
    join.right = numbered(join.right, right_keys, RIGHT_COPY)?;
    join.on.push((ident(LEFT_COPY), ident(RIGHT_COPY)));
    join.schema = Arc::clone(join.left.schema());
    LogicalPlanBuilder::from(LogicalPlan::Join(join)).project(columns)?.build()
}

fn numbered(rows: Arc<LogicalPlan>, keys: Vec<Expr>, name: &str) -> Result<Arc<LogicalPlan>> {
    let copy = row_number().partition_by(keys).build()?.alias(name);
    LogicalPlanBuilder::from(rows).window([copy])?.build().map(Arc::new)
}
