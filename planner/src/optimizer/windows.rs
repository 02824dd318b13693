//! Rewrites the window functions of an optimised logical plan.

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, lit};

/// `rewrite` gets each function with the schema of its input, and says whether it changed it. The
/// function's column keeps its name.
pub(crate) fn rewrite_windows(
    query: LogicalPlan,
    rewrite: impl Fn(&mut WindowFunction, &DFSchema) -> Result<bool>,
) -> Result<LogicalPlan> {
    let keeping_name = |expr: Expr, input: &DFSchema| {
        let name = expr.schema_name().to_string();
        let rewritten = expr.transform_down(|mut expr| {
            let Expr::WindowFunction(window) = &mut expr else { return Ok(Transformed::no(expr)) };
            let changed = rewrite(window, input)?;
            Ok(Transformed::new_transformed(expr, changed))
        })?;
        match rewritten.transformed {
            true => Ok(rewritten.update_data(|expr| expr.unalias().alias(name))),
            false => Ok(rewritten),
        }
    };
    let rewritten = query.transform_up_with_subqueries(|node| {
        let LogicalPlan::Window(window) = &node else { return Ok(Transformed::no(node)) };
        let input = window.input.schema().clone();
        node.map_expressions(|expr| keeping_name(expr, &input))
    });
    rewritten.data()
}

/// To DataFusion, 0.0 and -0.0 are one key of a join or a group, but two partitions of a window.
/// Adding zero makes both 0.0.
pub(crate) fn merge_zeros(window: &mut WindowFunction, input: &DFSchema) -> Result<bool> {
    let mut changed = false;
    for key in &mut window.params.partition_by {
        let data_type = key.get_type(input)?;
        if data_type.is_floating() {
            *key = key.clone() + lit(ScalarValue::new_zero(&data_type)?);
            changed = true;
        }
    }
    Ok(changed)
}
