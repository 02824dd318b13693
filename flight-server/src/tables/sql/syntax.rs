//! Small pieces of syntax that the binder puts into a statement, or looks for in one.

use std::ops::ControlFlow;

use datafusion::common::{Result, internal_err};
use datafusion::sql::sqlparser::ast::{
    Expr, Ident, ObjectName, Query, Select, SelectItem, SetExpr, Statement, TableAlias,
    TableFactor, TableWithJoins, Visit, Visitor,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;

pub(super) fn table_alias(name: Ident) -> TableAlias {
    TableAlias { explicit: true, name, columns: Vec::new(), at: None }
}

pub(super) fn table_factor(name: ObjectName) -> TableFactor {
    TableFactor::Table {
        name,
        alias: None,
        args: None,
        with_hints: Vec::new(),
        version: None,
        with_ordinality: false,
        partitions: Vec::new(),
        json_path: None,
        sample: None,
        index_hints: Vec::new(),
    }
}

pub(super) fn bare_query(body: SetExpr) -> Query {
    Query {
        with: None,
        body: Box::new(body),
        order_by: None,
        limit_clause: None,
        fetch: None,
        locks: Vec::new(),
        for_clause: None,
        settings: None,
        format_clause: None,
        pipe_operators: Vec::new(),
    }
}

/// `SELECT * FROM relation`.
pub(super) fn select_all(relation: TableFactor) -> Result<Box<Query>> {
    let parser = Parser::new(&GenericDialect).try_with_sql("SELECT *");
    let mut query = parser.and_then(|mut parser| parser.parse_query());
    let Ok(SetExpr::Select(select)) = query.as_mut().map(|query| query.body.as_mut()) else {
        return internal_err!("SELECT * did not parse");
    };
    let joins = Vec::new();
    select.from = vec![TableWithJoins { relation, joins }];
    Ok(query?)
}

/// Whether a select list has an alias with a capital letter, in a statement that is safe to clone.
/// Cloning recurses with large frames, and a chain of ORs is as deep as it is long.
pub(super) fn is_shallow_with_capital_alias(statement: &Statement) -> bool {
    const MAX_DEPTH: usize = 256;

    #[derive(Default)]
    struct Survey {
        depth: usize,
        has_alias: bool,
    }

    impl Survey {
        fn descend(&mut self) -> ControlFlow<()> {
            self.depth += 1;
            match self.depth > MAX_DEPTH {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        }
    }

    impl Visitor for Survey {
        type Break = ();

        fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.descend()
        }

        fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.depth -= 1;
            ControlFlow::Continue(())
        }

        /// Never ascends again: each SELECT of a UNION is one level deeper than the next.
        fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<()> {
            self.has_alias |= select.projection.iter().any(|item| {
                matches!(item, SelectItem::ExprWithAlias { alias, .. }
                    if alias.value.bytes().any(|byte| byte.is_ascii_uppercase()))
            });
            self.descend()
        }
    }

    let mut survey = Survey::default();
    statement.visit(&mut survey).is_continue() && survey.has_alias
}
