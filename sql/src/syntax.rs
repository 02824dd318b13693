//! Small pieces of syntax that `clauses` and `bind` put into a statement, or look for in one.
//!
//! sqlparser's nodes have many fields and no constructors, so they are spelled out once here.

use std::fmt::Display;

use datafusion::common::{DataFusionError, Result, internal_err, plan_datafusion_err, plan_err};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentList,
    FunctionArguments, Ident, ObjectName, Query, Select, SelectItem, SetExpr, TableAlias,
    TableFactor, TableWithJoins, Value, Values, VisitMut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Span;

use crate::walk::{Pass, walk};

pub(crate) fn table_alias(name: Ident) -> TableAlias {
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

pub(crate) fn bare_query(body: SetExpr) -> Query {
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

pub(crate) fn no_rows() -> SetExpr {
    SetExpr::Values(Values { explicit_row: false, value_keyword: false, rows: Vec::new() })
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

/// `SELECT * FROM relation`, as `change` leaves it.
pub(crate) fn select_from(
    relation: TableFactor,
    change: impl FnOnce(&mut Select),
) -> Result<Box<Query>> {
    let mut query = select_all(relation)?;
    if let SetExpr::Select(select) = query.body.as_mut() {
        change(select);
    }
    Ok(query)
}

pub(crate) fn derived(subquery: Box<Query>, alias: Option<TableAlias>) -> TableFactor {
    TableFactor::Derived { lateral: false, subquery, alias, sample: None }
}

/// Takes `factor`, and leaves a table without a name.
pub(crate) fn take_factor(factor: &mut TableFactor) -> TableFactor {
    std::mem::replace(factor, table_factor(ObjectName(Vec::new())))
}

/// Takes `expr`, and leaves NULL.
pub(crate) fn take_expr(expr: &mut Expr) -> Expr {
    std::mem::replace(expr, Expr::value(Value::Null))
}

pub(crate) fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

pub(crate) fn number(value: impl ToString) -> Expr {
    Expr::value(Value::Number(value.to_string(), false))
}

pub(crate) fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: Box::new(left), op, right: Box::new(right) }
}

pub(crate) fn all_of(conditions: impl IntoIterator<Item = Expr>) -> Option<Expr> {
    conditions.into_iter().reduce(|left, right| binary(left, BinaryOperator::And, right))
}

pub(crate) fn call(name: &str, args: Vec<Expr>) -> Expr {
    let args = args.into_iter().map(|arg| FunctionArg::Unnamed(FunctionArgExpr::Expr(arg)));
    Expr::Function(Function {
        name: Ident::new(name).into(),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment: None,
            args: args.collect(),
            clauses: Vec::new(),
        }),
        within_group: Vec::new(),
        filter: None,
        null_treatment: None,
        over: None,
    })
}

pub(crate) fn aliased_item(expr: Expr, alias: Ident) -> SelectItem {
    SelectItem::ExprWithAlias { expr, alias }
}

/// The last part of a function's name, in lower case.
pub(crate) fn function_name(function: &Function) -> String {
    let last = function.name.0.last().and_then(|part| part.as_ident());
    last.map(|name| name.value.to_lowercase()).unwrap_or_default()
}

/// The error for a piece of SQL that flightx does not carry out.
pub(crate) fn unsupported(what: impl Display, span: Span) -> DataFusionError {
    const LONGEST: usize = 80;
    let mut what = what.to_string();
    if let Some((end, _)) = what.char_indices().nth(LONGEST) {
        what.replace_range(end.., "...");
    }
    plan_datafusion_err!("{what} is not supported{}", span.start)
}

/// Whether `is_wanted` holds for any expression in `syntax`.
pub(crate) fn any_expr(
    syntax: &mut impl VisitMut,
    is_wanted: &mut dyn FnMut(&Expr) -> bool,
) -> bool {
    struct Search<'a>(&'a mut dyn FnMut(&Expr) -> bool);
    impl Pass for Search<'_> {
        fn enter_expr(&mut self, expr: &mut Expr) -> Result<()> {
            if self.0(expr) { plan_err!("found") } else { Ok(()) }
        }
    }
    walk(syntax, &mut Search(is_wanted)).is_err()
}

/// Whether an expression has a value that differs from row to row, as far as its syntax tells.
pub(crate) fn names_a_column(syntax: &mut impl VisitMut) -> bool {
    any_expr(syntax, &mut |expr| matches!(expr, Expr::Identifier(_) | Expr::CompoundIdentifier(_)))
}

/// Cloning recurses with large frames, and a chain of ORs is as deep as it is long.
pub(crate) fn is_safe_to_clone(syntax: &mut impl VisitMut) -> bool {
    walk(syntax, &mut Depth(0)).is_ok()
}

struct Depth(usize);

impl Depth {
    fn descend(&mut self) -> Result<()> {
        const MAX_DEPTH: usize = 256;
        self.0 += 1;
        if self.0 > MAX_DEPTH { plan_err!("too deep to clone") } else { Ok(()) }
    }
}

impl Pass for Depth {
    fn enter_expr(&mut self, _: &mut Expr) -> Result<()> {
        self.descend()
    }

    fn leave_expr(&mut self, _: &mut Expr) {
        self.0 -= 1;
    }

    /// Never ascends again: each SELECT of a UNION is one level deeper than the next.
    fn enter_select(&mut self, _: &mut Select) -> Result<()> {
        self.descend()
    }
}
