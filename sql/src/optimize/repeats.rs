//! Computes an aggregation once if the query has it several times, and that reads less.
//!
//! CTEs, views and subqueries all look alike here. Left apart, each copy can take its own filters down to the
//! scans, so both plans are optimised and their scans compared.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{
    Distinct, Expr, ExprSchemable, LogicalPlan, MaterializedCte, MaterializedCteId,
    MaterializedCtePlan, MaterializedCteScan, Operator, TableScan,
};
use flightx_functions::{only_overflows, rewrite_plan};
use flightx_tables::FileTable;

/// A shared subplan is a phase of its own, which costs more than scanning fewer rows again.
pub(super) const LEAST_ROWS: usize = 100_000;
/// What each of a scan's filters is taken to leave of the work.
const FILTERED_SHARE: f64 = 0.6;
const MOST_CANDIDATES: usize = 100;

fn table_rows(scan: &TableScan) -> usize {
    source_as_provider(&scan.source)
        .ok()
        .and_then(|table| table.downcast_ref().map(FileTable::rows))
        .unwrap_or(0)
}

fn scans(plan: &LogicalPlan) -> Result<Vec<TableScan>> {
    let mut scans = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            scans.push(scan.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(scans)
}

/// Of an optimised plan.
pub(super) fn scan_cost(plan: &LogicalPlan) -> Result<f64> {
    let cost = |scan: &TableScan| {
        let values = table_rows(scan) * (1 + scan.projected_schema.fields().len());
        values as f64 * FILTERED_SHARE.powi(scan.filters.len().min(3) as i32)
    };
    Ok(scans(plan)?.iter().map(cost).sum())
}

/// Whether what is shared may meet a value that it refuses, and that the filters of `apart` kept from it.
pub(super) fn may_fail_anew(shared: &LogicalPlan, apart: &LogicalPlan) -> Result<bool> {
    let filters = |plan| {
        Ok::<Vec<_>, DataFusionError>(
            scans(plan)?.into_iter().flat_map(|scan| scan.filters).collect(),
        )
    };
    let kept = filters(shared)?;
    if filters(apart)?.iter().all(|filter| kept.contains(filter)) {
        return Ok(false);
    }
    shared.exists(|node| match node {
        LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(_)) => {
            node.inputs()[0].exists(may_refuse_a_value)
        }
        _ => Ok(false),
    })
}

fn may_refuse_a_value(node: &LogicalPlan) -> Result<bool> {
    let is_text = |value: &Expr| {
        node.inputs()
            .iter()
            .any(|input| value.get_type(input.schema()).is_ok_and(|it| it.is_string()))
    };
    let is_picky = |part: &Expr| {
        Ok(match part {
            Expr::Cast(cast) => is_text(&cast.expr) && !cast.field.data_type().is_string(),
            Expr::BinaryExpr(binary) => {
                matches!(binary.op, Operator::Divide | Operator::Modulo)
                    && binary.right.as_literal().is_none()
            }
            Expr::ScalarFunction(call) => !only_overflows(call.name()),
            _ => false,
        })
    };
    Ok(node.expressions().iter().any(|expr| expr.exists(is_picky).unwrap_or(true)))
}

/// Plans are equal whatever their scans read, as long as the names are.
fn is_same(a: &LogicalPlan, b: &LogicalPlan) -> Result<bool> {
    let is_same_table = |(a, b): (&TableScan, &TableScan)| match (
        source_as_provider(&a.source),
        source_as_provider(&b.source),
    ) {
        (Ok(a), Ok(b)) => Arc::ptr_eq(&a, &b),
        _ => false,
    };
    Ok(a == b && scans(a)?.iter().zip(&scans(b)?).all(is_same_table))
}

/// Whether it means the same anywhere in the query, and each time.
fn stands_alone(plan: &LogicalPlan) -> Result<bool> {
    let found = plan.apply_with_subqueries(|node| {
        let is_bound =
            matches!(node, LogicalPlan::MaterializedCte(_)) || node.contains_outer_reference();
        let is_volatile = node.expressions().iter().any(|expr| expr.is_volatile());
        Ok(if is_bound || is_volatile {
            TreeNodeRecursion::Stop
        } else {
            TreeNodeRecursion::Continue
        })
    })?;
    Ok(found != TreeNodeRecursion::Stop)
}

/// `plan` with its repeated aggregations shared, if it has any that read `least_rows`.
pub(super) fn shared(plan: &LogicalPlan, least_rows: usize) -> Result<Option<LogicalPlan>> {
    let mut candidates = Vec::new();
    let walked = plan.apply_with_subqueries(|node| {
        if matches!(node, LogicalPlan::Aggregate(_) | LogicalPlan::Distinct(Distinct::All(_))) {
            candidates.push(node.clone());
        }
        let is_unsuitable = matches!(node, LogicalPlan::RecursiveQuery(_) | LogicalPlan::Dml(_));
        Ok(if is_unsuitable || candidates.len() > MOST_CANDIDATES {
            TreeNodeRecursion::Stop
        } else {
            TreeNodeRecursion::Continue
        })
    })?;
    if walked == TreeNodeRecursion::Stop || candidates.len() < 2 {
        return Ok(None);
    }
    let mut rest = plan.clone();
    let mut definitions = Vec::new();
    // An outer one comes first, and takes the copies within it along.
    for (place, rows) in candidates.iter().enumerate() {
        if !candidates[place + 1..].contains(rows)
            || !stands_alone(rows)?
            || scans(rows)?.iter().map(table_rows).sum::<usize>() < least_rows.max(1)
        {
            continue;
        }
        let id = MaterializedCteId::next();
        let mut uses = 0;
        let replaced = rewrite_plan(rest.clone(), &mut |node| {
            if !is_same(&node, rows)? {
                return Ok(Transformed::no(node));
            }
            uses += 1;
            let scan = MaterializedCteScan::new(id, "repeated", Arc::clone(rows.schema()));
            Ok(Transformed::yes(LogicalPlan::MaterializedCte(MaterializedCtePlan::Scan(scan))))
        });
        let replaced = replaced.data()?;
        if uses > 1 {
            rest = replaced;
            definitions.push((id, rows.clone()));
        }
    }
    let define = |rest, (id, rows)| {
        let cte = MaterializedCte::try_new(id, "repeated", Arc::new(rows), Arc::new(rest))?;
        Ok(LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(cte)))
    };
    (!definitions.is_empty()).then(|| definitions.into_iter().try_fold(rest, define)).transpose()
}
