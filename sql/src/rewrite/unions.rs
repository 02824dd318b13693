//! Gives a `SELECT DISTINCT` under a union the names of the union's columns.
//!
//! DataFusion renames only the inputs that are projections. When it then flattens unions or pushes a
//! filter into them, it looks for the union's names in an input that has others.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};

pub(super) fn share_names(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Union(mut union) = node else { return Ok(Transformed::no(node)) };
    let names: Vec<_> = union.schema.fields().iter().map(|field| field.name().clone()).collect();
    let mut is_changed = false;
    for input in &mut union.inputs {
        let has_names = input.schema().fields().iter().map(|field| field.name()).eq(&names);
        if has_names || matches!(**input, LogicalPlan::Projection(_)) {
            continue;
        }
        let columns = input.schema().columns().into_iter().map(Expr::Column);
        let renamed = columns.zip(&names).map(|(column, name)| column.alias(name));
        *input = Arc::new(LogicalPlanBuilder::from(Arc::clone(input)).project(renamed)?.build()?);
        is_changed = true;
    }
    Ok(Transformed::new_transformed(LogicalPlan::Union(union), is_changed))
}
