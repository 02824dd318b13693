//! Draws a sort key such as `random()` once for each row.
//!
//! A sort in several drivers evaluates its keys again in every merge. So a volatile key becomes a column
//! below the sort, or below the window that sorts by it.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};

pub(super) fn draw_once(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let input = match &node {
        LogicalPlan::Sort(sort) if sort.expr.iter().any(|key| key.expr.is_volatile()) => {
            &sort.input
        }
        LogicalPlan::Window(window) if window.window_expr.iter().any(Expr::is_volatile) => {
            &window.input
        }
        _ => return Ok(Transformed::no(node)),
    };
    let mut columns: Vec<_> = input.schema().columns().into_iter().map(Expr::Column).collect();
    let mut as_column = |key: &mut Expr| {
        if key.is_volatile() {
            let name = format!("$drawn{}", columns.len());
            columns.push(std::mem::replace(key, ident(&name)).alias(name));
        }
    };
    let mut exprs = Vec::new();
    for mut expr in node.expressions() {
        if matches!(node, LogicalPlan::Sort(_)) {
            as_column(&mut expr);
            exprs.push(expr);
            continue;
        }
        let name = NamePreserver::new_for_projection().save(&expr);
        let changed = expr.transform_down(|mut part| {
            if let Expr::WindowFunction(function) = &mut part {
                function.params.partition_by.iter_mut().for_each(&mut as_column);
                function.params.order_by.iter_mut().for_each(|key| as_column(&mut key.expr));
            }
            Ok(Transformed::yes(part))
        })?;
        exprs.push(name.restore(changed.data));
    }
    let drawn = LogicalPlanBuilder::from(Arc::clone(input)).project(columns)?.build()?;
    let own_columns = node.schema().columns().into_iter().map(Expr::Column);
    let sorted = LogicalPlanBuilder::from(node.with_new_exprs(exprs, vec![drawn])?);
    sorted.project(own_columns)?.build().map(Transformed::yes)
}
