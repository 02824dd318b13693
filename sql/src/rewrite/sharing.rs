//! Computes rows once where computing them twice could give two answers.
//!
//! That is so with `random()`, with a sum of floats, whose last digits depend on the order of its
//! terms, wherever a tie or a LIMIT picks rows, and with a temporary table, which reading uses up.
//! Such rows become a MATERIALIZED CTE. All others are
//! computed for each use, since each can then bring its own filters down to the scans.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{
    Distinct, Expr, ExprSchemable, LogicalPlan, MaterializedCte, MaterializedCteId,
    MaterializedCtePlan, MaterializedCteScan, TableType, WindowFrameUnits,
};
use flightx_functions::rewrite_plan;

use crate::size::has_more_operators;

/// A chain of CTEs that each read the one before twice would double the plan with every link.
const MAX_INLINED_OPERATORS: usize = 500;

/// Whatever the order of their rows, these give one value.
const STEADY_FUNCTIONS: [&str; 14] = [
    "count",
    "min",
    "max",
    "bool_and",
    "bool_or",
    "bit_and",
    "bit_or",
    "bit_xor",
    "median",
    "grouping",
    "rank",
    "dense_rank",
    "percent_rank",
    "cume_dist",
];

/// Puts the body of each of these CTEs in the place of its uses, unless it may vary or the plan would grow large.
pub(super) fn inline_steady_ctes(plan: LogicalPlan, names: &[String]) -> Result<LogicalPlan> {
    if names.is_empty() {
        return Ok(plan);
    }
    let mut inline = |node| match node {
        LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(cte))
            if names.contains(&cte.name) && !may_vary(&cte.cte)? =>
        {
            let mut put_in = |node| match node {
                LogicalPlan::MaterializedCte(MaterializedCtePlan::Scan(scan))
                    if scan.id == cte.id =>
                {
                    Ok(Transformed::yes(LogicalPlan::clone(&cte.cte)))
                }
                other => Ok(Transformed::no(other)),
            };
            let inlined = rewrite_plan(LogicalPlan::clone(&cte.continuation), &mut put_in)?.data;
            Ok(match has_more_operators(&inlined, MAX_INLINED_OPERATORS)? {
                true => {
                    Transformed::no(LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(cte)))
                }
                false => Transformed::yes(inlined),
            })
        }
        other => Ok(Transformed::no(other)),
    };
    rewrite_plan(plan, &mut inline).data()
}

/// The rows that a rewrite is going to read twice.
#[derive(Default)]
pub(super) struct SharedRows(Vec<(MaterializedCteId, LogicalPlan)>);

impl SharedRows {
    /// A plan that gives the same rows each time. Rows that depend on an outer query cannot be kept.
    pub fn steady(&mut self, rows: LogicalPlan) -> Result<LogicalPlan> {
        if !may_vary(&rows)? || !rows.all_out_ref_exprs().is_empty() {
            return Ok(rows);
        }
        let id = MaterializedCteId::next();
        let scan = MaterializedCteScan::new(id, "rows", Arc::clone(rows.schema()));
        self.0.push((id, rows));
        Ok(LogicalPlan::MaterializedCte(MaterializedCtePlan::Scan(scan)))
    }

    /// Defines the rows around the plan that reads them.
    pub fn define_for(self, plan: LogicalPlan) -> Result<LogicalPlan> {
        self.0.into_iter().try_rfold(plan, |plan, (id, rows)| {
            let cte = MaterializedCte::try_new(id, "rows", Arc::new(rows), Arc::new(plan))?;
            Ok(LogicalPlan::MaterializedCte(MaterializedCtePlan::Cte(cte)))
        })
    }
}

fn may_vary(plan: &LogicalPlan) -> Result<bool> {
    let mut varies = false;
    plan.apply_with_subqueries(|node| {
        varies |= matches!(
            node,
            LogicalPlan::Limit(_)
                | LogicalPlan::Distinct(Distinct::On(_))
                | LogicalPlan::AsOfJoin(_)
        );
        varies |= matches!(node, LogicalPlan::TableScan(scan) if scan.source.table_type() == TableType::Temporary);
        node.apply_expressions(|expr| {
            varies |=
                expr.exists(|part| Ok(part.is_volatile_node() || depends_on_order(part, node)))?;
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(if varies { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })?;
    Ok(varies)
}

fn depends_on_order(expr: &Expr, node: &LogicalPlan) -> bool {
    let (name, args) = match expr {
        Expr::AggregateFunction(call) => (call.func.name(), &call.params.args),
        Expr::WindowFunction(call) => {
            let frame = &call.params.window_frame;
            let counts_rows = frame.units == WindowFrameUnits::Rows;
            if counts_rows && !(frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded())
            {
                return true;
            }
            (call.fun.name(), &call.params.args)
        }
        _ => return false,
    };
    let is_exact = |arg: &Expr| {
        node.inputs()
            .iter()
            .any(|input| arg.get_type(input.schema()).is_ok_and(|it| !it.is_floating()))
    };
    !(STEADY_FUNCTIONS.contains(&name)
        || (matches!(name, "sum" | "avg") && args.iter().all(is_exact)))
}
