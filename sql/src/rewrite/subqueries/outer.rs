//! References to outer queries, and the small pieces of plan that unnesting is built from.
//!
//! DataFusion marks such a reference with the column's name alone. It means the innermost enclosing
//! query that has a column of exactly that name.

use std::cell::Cell;
use std::sync::Arc;

use datafusion::common::{Column, JoinConstraint, JoinType, NullEquality, Result};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, Join, LogicalPlan, Operator, Subquery, binary_expr, lit};

/// Makes up names that no other column of a plan has.
#[derive(Default)]
pub(super) struct Namer(Cell<usize>);

impl Namer {
    /// `expr` under a new name, and the column that this makes.
    pub fn name(&self, purpose: &str, expr: Expr) -> (Expr, Column) {
        self.0.set(self.0.get() + 1);
        let name = format!("${purpose}{}", self.0.get());
        (expr.alias(&name), Column::new_unqualified(name))
    }
}

pub(super) fn subquery_of(expr: &Expr) -> Option<&Subquery> {
    match expr {
        Expr::ScalarSubquery(subquery) => Some(subquery),
        Expr::Exists(exists) => Some(&exists.subquery),
        Expr::InSubquery(test) => Some(&test.subquery),
        Expr::SetComparison(test) => Some(&test.subquery),
        _ => None,
    }
}

/// The columns of any outer query that `plan` uses.
pub(super) fn references(plan: &LogicalPlan) -> Vec<Column> {
    let column = |expr| match expr {
        Expr::OuterReferenceColumn(_, column) => Some(column),
        _ => None,
    };
    let mut columns = Vec::new();
    for column in plan.all_out_ref_exprs().into_iter().filter_map(column) {
        if !columns.contains(&column) {
            columns.push(column);
        }
    }
    columns
}

/// The columns of `outer` that `inner` uses.
pub(super) fn references_to(outer: &LogicalPlan, inner: &LogicalPlan) -> Vec<Column> {
    let mut columns = references(inner);
    if !columns.is_empty() {
        let own = outer.schema().columns();
        columns.retain(|column| own.contains(column));
    }
    columns
}

pub(super) fn as_exprs(columns: &[Column]) -> impl Iterator<Item = Expr> {
    columns.iter().cloned().map(Expr::Column)
}

pub(super) fn columns_of(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}

pub(super) fn null_safe_equalities(
    left: &[Column],
    right: &[Column],
) -> impl Iterator<Item = Expr> {
    as_exprs(left).zip(as_exprs(right)).map(|(a, b)| binary_expr(a, Operator::IsNotDistinctFrom, b))
}

pub(super) fn join(
    left: LogicalPlan,
    right: LogicalPlan,
    kind: JoinType,
    conditions: impl IntoIterator<Item = Expr>,
) -> Result<LogicalPlan> {
    let condition = conjunction(conditions).or((kind != JoinType::Inner).then(|| lit(true)));
    let nulls = NullEquality::NullEqualsNothing;
    let join = Join::try_new(
        Arc::new(left),
        Arc::new(right),
        Vec::new(),
        condition,
        kind,
        JoinConstraint::On,
        nulls,
        false,
    );
    join.map(LogicalPlan::Join)
}
