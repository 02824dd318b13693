//! The one way to walk a syntax tree.
//!
//! sqlparser's visitor is generic, and each type that implements it gets its own copy of the code for
//! the whole grammar, which is over a megabyte and a quarter of a minute to compile. So there is one
//! such type here, and every pass is a [`Pass`] behind it.

use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::parser::{CopyToSource, CopyToStatement, Statement};
use datafusion::sql::sqlparser::ast::{
    Expr, ObjectName, Query, Select, TableFactor, VisitMut, VisitorMut,
};

/// What to do at each kind of node. An error ends the walk.
pub(crate) trait Pass {
    fn enter_expr(&mut self, _: &mut Expr) -> Result<()> {
        Ok(())
    }

    fn leave_expr(&mut self, _: &mut Expr) {}

    fn enter_query(&mut self, _: &mut Query) -> Result<()> {
        Ok(())
    }

    fn leave_query(&mut self, _: &mut Query) {}

    fn enter_select(&mut self, _: &mut Select) -> Result<()> {
        Ok(())
    }

    /// An item of a FROM clause.
    fn enter_table_factor(&mut self, _: &mut TableFactor) -> Result<()> {
        Ok(())
    }

    /// The name of a table, wherever it stands.
    fn table_name(&mut self, _: &mut ObjectName) {}
}

pub(crate) fn walk(syntax: &mut impl VisitMut, pass: &mut dyn Pass) -> Result<()> {
    let mut visitor = Visitor { pass, error: None };
    let _ = syntax.visit(&mut visitor);
    visitor.error.map_or(Ok(()), Err)
}

/// As [`walk`], for one of DataFusion's statements.
pub(crate) fn walk_statement(statement: &mut Statement, pass: &mut dyn Pass) -> Result<()> {
    match statement {
        Statement::Statement(statement) => walk(statement, pass),
        Statement::CopyTo(CopyToStatement { source: CopyToSource::Query(query), .. }) => {
            walk(query, pass)
        }
        _ => Ok(()),
    }
}

struct Visitor<'a> {
    pass: &'a mut dyn Pass,
    /// Kept here, since handing it up through every node of the grammar would double the code.
    error: Option<DataFusionError>,
}

impl Visitor<'_> {
    #[inline(never)]
    fn go_on(&mut self, outcome: Result<()>) -> ControlFlow<()> {
        let Err(error) = outcome else { return ControlFlow::Continue(()) };
        self.error = Some(error);
        ControlFlow::Break(())
    }
}

impl VisitorMut for Visitor<'_> {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        let outcome = self.pass.enter_expr(expr);
        self.go_on(outcome)
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        self.pass.leave_expr(expr);
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        let outcome = self.pass.enter_query(query);
        self.go_on(outcome)
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<()> {
        self.pass.leave_query(query);
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<()> {
        let outcome = self.pass.enter_select(select);
        self.go_on(outcome)
    }

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<()> {
        let outcome = self.pass.enter_table_factor(factor);
        self.go_on(outcome)
    }

    fn pre_visit_relation(&mut self, name: &mut ObjectName) -> ControlFlow<()> {
        self.pass.table_name(name);
        ControlFlow::Continue(())
    }
}
