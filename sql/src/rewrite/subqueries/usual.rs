//! The subqueries that are left to DataFusion.
//!
//! An uncorrelated scalar one runs as a phase of its own. And where the correlation is only in the
//! subquery's WHERE, the join with the domain can be left out: that condition becomes the condition of a
//! semi or mark join, or, if it is made of equalities, the keys of an aggregate. DataFusion does just that.

use std::collections::HashSet;

use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Filter, LogicalPlan, Operator};

use super::outer::{references, references_to, subquery_of};

/// For a condition of a WHERE or a HAVING over `outer`, which is not an AND itself.
pub(super) fn needs_lookups_as_condition(condition: &Expr, outer: &LogicalPlan) -> Result<bool> {
    match condition {
        Expr::Exists(exists) => Ok(!is_semi_join(&exists.subquery.subquery, outer)),
        Expr::InSubquery(test) => {
            let rows = &test.subquery.subquery;
            let is_usual = if test.negated {
                references(rows).is_empty()
            } else {
                is_semi_join(rows, outer) && !correlates_by_result(rows)
            };
            Ok(!is_usual || test.expr.exists(|part| Ok(subquery_of(part).is_some()))?)
        }
        other => other.exists(|part| {
            Ok(match part {
                Expr::Exists(exists) => !is_mark_join(&exists.subquery.subquery, outer),
                part => needs_lookup(part, Some(outer)),
            })
        }),
    }
}

/// `outer` is given where DataFusion can join a subquery to it: under a select list or a WHERE.
pub(super) fn needs_lookups(expr: &Expr, outer: Option<&LogicalPlan>) -> Result<bool> {
    expr.exists(|part| Ok(needs_lookup(part, outer)))
}

fn needs_lookup(part: &Expr, outer: Option<&LogicalPlan>) -> bool {
    match part {
        Expr::ScalarSubquery(scalar) => {
            let rows = &scalar.subquery;
            !references(rows).is_empty() && !outer.is_some_and(|outer| is_grouped_join(rows, outer))
        }
        other => subquery_of(other).is_some(),
    }
}

/// The correlated conditions of `rows`, if they are all that refers outward, and only to `outer`.
fn correlation<'a>(
    whole: &LogicalPlan,
    rows: &'a LogicalPlan,
    outer: &LogicalPlan,
) -> Option<(&'a Filter, Vec<&'a Expr>)> {
    let LogicalPlan::Filter(filter) = rows else { return None };
    let mut conditions = split_conjunction(&filter.predicate);
    conditions.retain(|condition| condition.contains_outer());
    let is_plain = |it: &&Expr| {
        !it.is_volatile() && it.exists(|part| Ok(subquery_of(part).is_some())).is_ok_and(|has| !has)
    };
    // The inner columns are passed up under their bare names.
    let columns: HashSet<_> = conditions.iter().flat_map(|it| it.column_refs()).collect();
    let is_alone = |name: &str| filter.input.schema().fields_with_unqualified_name(name).len() == 1;
    let is_usual = references(&filter.input).is_empty()
        && references(whole) == references_to(outer, whole)
        && conditions.iter().all(is_plain)
        && columns.iter().all(|column| is_alone(&column.name));
    is_usual.then_some((filter, conditions))
}

fn is_semi_join(rows: &LogicalPlan, outer: &LogicalPlan) -> bool {
    let LogicalPlan::Projection(projection) = rows else { return references(rows).is_empty() };
    let is_own = |item: &Expr| !item.contains_outer() && !matches!(item, Expr::Alias(_));
    references(rows).is_empty()
        || (projection.expr.iter().all(is_own)
            && correlation(rows, &projection.input, outer).is_some())
}

/// DataFusion loses such a column if it has to cast the result, since both then have one name.
fn correlates_by_result(rows: &LogicalPlan) -> bool {
    let LogicalPlan::Projection(projection) = rows else { return false };
    let LogicalPlan::Filter(filter) = &*projection.input else { return false };
    let results: HashSet<_> = projection.expr.iter().flat_map(Expr::column_refs).collect();
    let mut conditions = split_conjunction(&filter.predicate).into_iter();
    conditions.any(|it| it.contains_outer() && !it.column_refs().is_disjoint(&results))
}

/// For an EXISTS under OR or CASE. Unlike IN it is never NULL, so a mark is all that it needs.
fn is_mark_join(rows: &LogicalPlan, outer: &LogicalPlan) -> bool {
    !references(rows).is_empty() && is_semi_join(rows, outer)
}

fn is_grouped_join(rows: &LogicalPlan, outer: &LogicalPlan) -> bool {
    let LogicalPlan::Projection(projection) = rows else { return false };
    let LogicalPlan::Aggregate(aggregate) = &*projection.input else { return false };
    let Some((filter, conditions)) = correlation(rows, &aggregate.input, outer) else {
        return false;
    };
    let is_key = |condition: &&Expr| {
        let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) = condition else {
            return false;
        };
        let ((inner @ Expr::Column(_), Expr::OuterReferenceColumn(field, _))
        | (Expr::OuterReferenceColumn(field, _), inner @ Expr::Column(_))) = (&**left, &**right)
        else {
            return false;
        };
        let kind = field.data_type();
        // These pass through a function before they are compared, and DataFusion needs bare columns.
        let is_wrapped = kind.is_floating()
            || kind.is_nested()
            || matches!(kind, DataType::Interval(_) | DataType::Dictionary(..));
        !is_wrapped && inner.get_type(filter.input.schema()).is_ok_and(|it| it == *kind)
    };
    // Without rows these are NULL, as a key without a match is in a left join.
    let is_null_if_empty = |call: &Expr| {
        matches!(call, Expr::AggregateFunction(it) if matches!(it.func.name(), "min" | "max" | "sum" | "avg"))
            && !call.contains_outer()
    };
    aggregate.group_expr.is_empty()
        && aggregate.aggr_expr.iter().all(is_null_if_empty)
        && projection.expr.iter().all(keeps_null)
        && conditions.iter().all(is_key)
}

fn keeps_null(expr: &Expr) -> bool {
    match expr {
        Expr::Column(_) => true,
        Expr::Alias(alias) => keeps_null(&alias.expr),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if op.is_numerical_operators() => {
            !expr.contains_outer() && (keeps_null(left) || keeps_null(right))
        }
        _ => false,
    }
}
