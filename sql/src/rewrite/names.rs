//! Gives the columns of a result the names that `hidden_names` kept from clashing.
//!
//! DataFusion tells two columns of one name apart if their tables differ, so each gets a table of its own.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, TableReference, plan_err};
use datafusion::logical_expr::{DdlStatement, Expr, LogicalPlan, LogicalPlanBuilder, Statement};

use crate::hidden_names::revealed;

pub(crate) fn reveal_names(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    let (rows, is_table) = match &mut plan {
        LogicalPlan::Ddl(DdlStatement::CreateView(view)) => (&mut view.input, true),
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table)) => (&mut table.input, true),
        LogicalPlan::Statement(Statement::Prepare(prepared)) => (&mut prepared.input, false),
        LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Statement(_) => return Ok(plan),
        _ => return with_own_names(&plan, false),
    };
    *rows = Arc::new(with_own_names(rows, is_table)?);
    Ok(plan)
}

fn with_own_names(rows: &LogicalPlan, is_table: bool) -> Result<LogicalPlan> {
    let mut seen = HashSet::new();
    let mut columns = Vec::new();
    for (place, column) in rows.schema().columns().into_iter().enumerate() {
        let name = own_name(rows, &column.name)?;
        if !seen.insert(name.clone()) && is_table {
            return plan_err!(
                "a table or a view cannot have two columns named '{name}'; give one an alias"
            );
        }
        let table = TableReference::bare(format!("$column{place}"));
        columns.push(Expr::Column(column).alias_qualified(Some(table), name));
    }
    LogicalPlanBuilder::from(rows.clone()).project(columns)?.build()
}

fn own_name(rows: &LogicalPlan, name: &str) -> Result<String> {
    let mut own = revealed(name).unwrap_or(name).to_owned();
    if own.is_empty() {
        rows.apply_with_subqueries(|node| {
            node.apply_expressions(|expr| match expr {
                Expr::Alias(alias) if alias.name == name && !is_named(&alias.expr, name) => {
                    own = alias.expr.qualified_name().1;
                    Ok(TreeNodeRecursion::Stop)
                }
                _ => Ok(TreeNodeRecursion::Continue),
            })
        })?;
    }
    Ok(own)
}

fn is_named(expr: &Expr, name: &str) -> bool {
    matches!(expr, Expr::Column(column) if column.name == name)
}
