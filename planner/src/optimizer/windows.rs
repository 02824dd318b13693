//! Rewrites the window functions of an optimised logical plan, just before it becomes a physical one.
//!
//! One rewrite lets a window with `FILTER` travel to a worker. The other makes windows agree with joins
//! and groups on which floats are equal.

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, lit, when};

/// Aggregates to which a row whose first argument is NULL is as good as no row.
const SKIP_NULLS: [&str; 19] = [
    "count",
    "sum",
    "avg",
    "min",
    "max",
    "median",
    "bool_and",
    "bool_or",
    "bit_and",
    "bit_or",
    "bit_xor",
    "var",
    "var_pop",
    "stddev",
    "stddev_pop",
    "corr",
    "covar_samp",
    "covar_pop",
    "approx_distinct",
];

pub(super) fn rewrite(query: LogicalPlan) -> Result<LogicalPlan> {
    rewrite_windows(query, |window, input| Ok(fold_filter(window)? | merge_zeros(window, input)?))
}

/// A `FILTER` cannot be sent at all, so `sum(x) FILTER (WHERE c)` over a window becomes
/// `sum(CASE WHEN c THEN x END)`.
fn fold_filter(window: &mut WindowFunction) -> Result<bool> {
    let skips_nulls = SKIP_NULLS.contains(&window.fun.name());
    let params = &mut window.params;
    let Some(first) = params.args.first_mut().filter(|_| skips_nulls) else { return Ok(false) };
    let Some(filter) = params.filter.take() else { return Ok(false) };
    *first = when(*filter, first.clone()).end()?;
    Ok(true)
}

/// `rewrite` gets each function with the schema of its input, and says whether it changed it. The
/// function's column keeps its name.
fn rewrite_windows(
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
    let rewritten = flightx_functions::rewrite_plan(query, &mut |node| {
        let LogicalPlan::Window(window) = &node else { return Ok(Transformed::no(node)) };
        let input = window.input.schema().clone();
        node.map_expressions(|expr| keeping_name(expr, &input))
    });
    rewritten.data()
}

/// To DataFusion, 0.0 and -0.0 are one key of a join or a group, but two partitions of a window.
/// Adding zero makes both 0.0.
fn merge_zeros(window: &mut WindowFunction, input: &DFSchema) -> Result<bool> {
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
