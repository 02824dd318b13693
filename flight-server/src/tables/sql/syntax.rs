//! Small pieces of syntax that the binder puts into a statement.

use datafusion::common::{Result, internal_err};
use datafusion::sql::sqlparser::ast::{
    Ident, ObjectName, Query, SetExpr, TableAlias, TableFactor, TableWithJoins,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;

pub(super) fn table_alias(name: Ident) -> TableAlias {
    TableAlias {
        explicit: true,
        name,
        columns: Vec::new(),
        at: None,
    }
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
