//! Sees to it that every clause which the parser accepts is either honoured or refused.
//!
//! sqlparser reads the SQL of many engines, and DataFusion's planner passes over much of that without a
//! word. This pass runs before both it and the binder, and needs no names. It rewrites a clause into
//! plainer SQL, or refuses it with its position. Nodes are taken apart field by field, with no `..`, so
//! a field that a later parser adds fails to compile until it has been looked at.

mod expressions;
mod queries;
mod tables;

use datafusion::common::Result;
use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{Expr, Query, Select, Statement, TableFactor};

use crate::walk::{Pass, walk};

pub(crate) fn honour_or_refuse(statement: &mut Statement, state: &SessionState) -> Result<()> {
    walk(statement, &mut Clauses(state))
}

struct Clauses<'a>(&'a SessionState);

impl Pass for Clauses<'_> {
    fn enter_expr(&mut self, expr: &mut Expr) -> Result<()> {
        expressions::expression(expr, self.0)
    }

    fn enter_query(&mut self, query: &mut Query) -> Result<()> {
        queries::query(query)
    }

    fn enter_select(&mut self, select: &mut Select) -> Result<()> {
        queries::select(select)
    }

    fn enter_table_factor(&mut self, factor: &mut TableFactor) -> Result<()> {
        tables::factor(factor)
    }
}
