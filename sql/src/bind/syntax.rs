//! Small pieces of syntax that the binder puts into a statement, or looks for in one.
//!
//! sqlparser's nodes have many fields and no constructors, so they are spelled out once here.

use datafusion::common::{Result, internal_err, plan_err};
use datafusion::sql::sqlparser::ast::{
    Expr, Ident, ObjectName, Query, Select, SelectItem, SetExpr, Statement, TableAlias,
    TableFactor, TableWithJoins,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;

use crate::walk::{Pass, walk};

pub(super) fn table_alias(name: Ident) -> TableAlias {
    TableAlias { explicit: true, name, columns: Vec::new(), at: None }
}

pub(crate) fn table_factor(name: ObjectName) -> TableFactor {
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
pub(crate) fn select_all(relation: TableFactor) -> Result<Box<Query>> {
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
pub(crate) fn is_shallow_with_capital_alias(statement: &mut Statement) -> bool {
    let mut search = AliasSearch::default();
    walk(statement, &mut search).is_ok() && search.has_alias
}

#[derive(Default)]
struct AliasSearch {
    depth: usize,
    has_alias: bool,
}

impl AliasSearch {
    fn descend(&mut self) -> Result<()> {
        const MAX_DEPTH: usize = 256;
        self.depth += 1;
        if self.depth > MAX_DEPTH { plan_err!("too deep to clone") } else { Ok(()) }
    }
}

impl Pass for AliasSearch {
    fn enter_expr(&mut self, _: &mut Expr) -> Result<()> {
        self.descend()
    }

    fn leave_expr(&mut self, _: &mut Expr) {
        self.depth -= 1;
    }

    /// Never ascends again: each SELECT of a UNION is one level deeper than the next.
    fn enter_select(&mut self, select: &mut Select) -> Result<()> {
        self.has_alias |= select.projection.iter().any(|item| {
            matches!(item, SelectItem::ExprWithAlias { alias, .. }
                if alias.value.bytes().any(|byte| byte.is_ascii_uppercase()))
        });
        self.descend()
    }
}
