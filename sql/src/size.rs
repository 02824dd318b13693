//! Refuses a plan that would be too large once all that it shares is written out.
//!
//! Views and CTEs that each read the one before twice double it, and DataFusion's rules would walk all of that.
//! Subqueries that each use a column twice do the same to a condition above them.

use std::collections::BTreeMap;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan};

const MAX_OPERATORS: usize = 50_000;
const MAX_TERMS: usize = 250_000;

/// It stops counting past `most`.
pub(crate) fn has_more_operators(plan: &LogicalPlan, most: usize) -> Result<bool> {
    let mut count = 0;
    plan.apply_with_subqueries(|_| {
        count += 1;
        Ok(if count > most { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })?;
    Ok(count > most)
}

pub(crate) fn check(plan: &LogicalPlan) -> Result<()> {
    if has_more_operators(plan, MAX_OPERATORS)? {
        return plan_err!(
            "with its views and CTEs written out, the query has too many operators: the limit is {MAX_OPERATORS}"
        );
    }
    plan.apply_with_subqueries(|node| match node {
        LogicalPlan::Filter(filter) if would_explode(filter) => plan_err!(
            "a condition would grow beyond {MAX_TERMS} terms in the subqueries below it; make one of them a MATERIALIZED CTE"
        ),
        _ => Ok(TreeNodeRecursion::Continue),
    })?;
    Ok(())
}

/// On its way down, a condition gets a copy of a computed column for each use of that.
fn would_explode(filter: &Filter) -> bool {
    let mut rows = &*filter.input;
    let mut uses = BTreeMap::new();
    add_uses(&filter.predicate, 1, rows, &mut uses);
    while uses.values().sum::<usize>() <= MAX_TERMS {
        rows = match rows {
            LogicalPlan::Projection(projection) => {
                for (place, times) in std::mem::take(&mut uses) {
                    add_uses(&projection.expr[place], times, &projection.input, &mut uses);
                }
                &projection.input
            }
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) | LogicalPlan::Sort(_) => {
                rows.inputs()[0]
            }
            _ => return false,
        };
    }
    true
}

/// `uses` counts the columns of `rows` by their place.
fn add_uses(expr: &Expr, times: usize, rows: &LogicalPlan, uses: &mut BTreeMap<usize, usize>) {
    for (column, count) in expr.column_refs_counts() {
        if let Some(place) = rows.schema().maybe_index_of_column(column) {
            *uses.entry(place).or_default() += count * times;
        }
    }
}
