//! Lets a cancellation reach a join whose filter passes nothing, and which so never yields a batch.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::Result;
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::joins::utils::JoinFilter;
use datafusion::physical_plan::joins::{NestedLoopJoinExec, NestedLoopJoinExecBuilder};
use flightx_functions::Scope;
use flightx_planner::plan::{Expr, Plan};

pub(crate) fn filter(filter: &JoinFilter) -> JoinFilter {
    let checked = Arc::new(Checked(Arc::clone(filter.expression())));
    JoinFilter::new(checked, filter.column_indices().to_vec(), Arc::clone(filter.schema()))
}

/// `operator` itself, unless it is a nested-loop join.
pub(crate) fn nested_loops(operator: Plan) -> Result<Plan> {
    let Some(join) = operator.downcast_ref::<NestedLoopJoinExec>() else { return Ok(operator) };
    let checked = join.filter().map(filter);
    Ok(Arc::new(NestedLoopJoinExecBuilder::from(join).with_filter(checked).build()?))
}

#[derive(Debug, Eq)]
struct Checked(Expr);

impl PartialEq for Checked {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq(&other.0)
    }
}

impl std::hash::Hash for Checked {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl PhysicalExpr for Checked {
    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        Scope::check()?;
        self.0.evaluate(batch)
    }

    fn return_field(&self, input: &Schema) -> Result<FieldRef> {
        self.0.return_field(input)
    }

    fn children(&self) -> Vec<&Expr> {
        vec![&self.0]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Expr>) -> Result<Expr> {
        Ok(Arc::new(Self(children.swap_remove(0))))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt_sql(f)
    }
}
