//! Binds the names in expressions, in one pass over whatever syntax holds them.
//!
//! `query` and `statement` call this for each clause, once the scope that the clause sees is set up.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    AccessExpr, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, ObjectName,
    OneOrManyWithParens, Query, TableFactor, Value, VisitMut, WindowType,
};

use super::binder::Binder;
use super::idents::{idents, lower};
use super::scope::{Relation, Scope};
use crate::syntax::{bare_query, function_name, no_rows};
use crate::walk::{Pass, walk};

/// As in `dateadd(day, 1, d)`, where `day` is the unit even if a column has that name.
const TAKE_A_UNIT: [&str; 6] =
    ["date_add", "dateadd", "date_diff", "datediff", "timestampadd", "timestampdiff"];
const UNITS: [&str; 10] = [
    "year",
    "quarter",
    "month",
    "week",
    "day",
    "hour",
    "minute",
    "second",
    "millisecond",
    "microsecond",
];

impl Binder<'_> {
    /// Binds every expression and subquery in `syntax` within the current scope.
    pub fn expressions(&mut self, syntax: &mut impl VisitMut) -> Result<()> {
        walk(
            syntax,
            &mut BindNames { binder: self, aggregates: 0, subquery: None, replacement: None },
        )
    }

    /// Respells the `t` of `t.*`, and returns its columns.
    pub fn wildcard_qualifier(&self, name: &mut ObjectName) -> Result<Vec<String>> {
        let mut parts: Vec<_> = idents(name).map(|ident| ident.clone()).collect();
        let columns = self.qualifier(&mut parts)?;
        idents(name).zip(parts).for_each(|(old, new)| *old = new);
        Ok(columns.unwrap_or_default())
    }
}

struct BindNames<'a, 'b> {
    binder: &'a mut Binder<'b>,
    /// How many calls of aggregates enclose the current expression.
    aggregates: usize,
    /// A visitor cannot skip a subtree. So a subquery, bound in scopes of its own, waits here while
    /// the visitor walks an empty one.
    subquery: Option<Query>,
    /// For the current name. It is bound already, so it goes in only as the visitor leaves.
    replacement: Option<Expr>,
}

impl BindNames<'_, '_> {
    fn enter(&mut self, expr: &mut Expr) -> Result<()> {
        let in_aggregate = self.aggregates > 0;
        match expr {
            Expr::Identifier(ident) => {
                let bound = self.binder.column(std::slice::from_mut(ident), in_aggregate)?;
                self.replacement = bound.and_then(|bound| bound.replacement);
            }
            Expr::CompoundIdentifier(parts) => drop(self.binder.column(parts, in_aggregate)?),
            Expr::CompoundFieldAccess { root, access_chain } => {
                self.straighten(root, access_chain);
            }
            Expr::Function(function) => self.function(function)?,
            Expr::QualifiedWildcard(name, _) => drop(self.binder.wildcard_qualifier(name)?),
            Expr::Lambda(lambda) => {
                let parameters = match &mut lambda.params {
                    OneOrManyWithParens::One(one) => std::slice::from_mut(one),
                    OneOrManyWithParens::Many(many) => many,
                };
                parameters.iter_mut().for_each(|p| lower(&mut p.name));
                let names = parameters.iter().map(|p| p.name.value.clone()).collect();
                self.binder.scopes.push(Scope {
                    relations: vec![Relation::new(Vec::new(), names)],
                    ..Scope::default()
                });
            }
            _ => {}
        }
        Ok(())
    }

    /// In `t.items[1].price` the parser makes each name an expression. This leaves `t.items` as
    /// one name and `price` as a string, so that neither `t` nor `price` is taken for a column.
    fn straighten(&mut self, root: &mut Expr, chain: &mut Vec<AccessExpr>) {
        let name = |access: &AccessExpr| match access {
            AccessExpr::Dot(Expr::Identifier(ident)) => Some(ident.clone()),
            _ => None,
        };
        if let Expr::Identifier(first) = root {
            let mut parts = vec![first.clone()];
            parts.extend(chain.iter().map_while(name));
            chain.drain(..parts.len() - 1);
            if parts.len() > 1 {
                *root = Expr::CompoundIdentifier(parts);
            }
        }
        for access in chain {
            if let Some(field) = name(access) {
                let text = Value::SingleQuotedString(field.value.clone()).with_span(field.span);
                *access = AccessExpr::Dot(Expr::Value(text));
                self.binder.doubts.push(field);
            }
        }
    }

    fn function(&mut self, function: &mut Function) -> Result<()> {
        idents(&mut function.name).for_each(lower);
        self.binder.doubts.extend(idents(&mut function.name).next_back().map(|name| name.clone()));
        self.aggregates += usize::from(self.is_aggregate(function));
        match &mut function.over {
            Some(WindowType::NamedWindow(name)) => lower(name),
            Some(WindowType::WindowSpec(spec)) => spec.window_name.iter_mut().for_each(lower),
            None => {}
        }
        let takes_unit = TAKE_A_UNIT.contains(&&*function_name(function));
        if let FunctionArguments::List(list) = &mut function.args {
            if let [FunctionArg::Unnamed(FunctionArgExpr::Expr(first)), _, _] = &mut list.args[..]
                && let Expr::Identifier(word) = first
                && takes_unit
                && UNITS.contains(&word.value.to_lowercase().trim_end_matches('s'))
                && word.quote_style.is_none()
            {
                *first = Expr::value(Value::SingleQuotedString(word.value.to_lowercase()));
            }
            for arg in &mut list.args {
                if let FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(name)) = arg {
                    self.binder.wildcard_qualifier(name)?;
                }
            }
        }
        Ok(())
    }

    fn is_aggregate(&self, function: &Function) -> bool {
        let aggregates = self.binder.catalog.state.aggregate_functions();
        let name = function.name.0.last().and_then(|part| part.as_ident());
        function.over.is_none() && name.is_some_and(|name| aggregates.contains_key(&name.value))
    }
}

impl Pass for BindNames<'_, '_> {
    fn enter_expr(&mut self, expr: &mut Expr) -> Result<()> {
        self.enter(expr)
    }

    fn leave_expr(&mut self, expr: &mut Expr) {
        if let Some(replacement) = self.replacement.take() {
            *expr = replacement;
            return;
        }
        match expr {
            Expr::Function(function) => self.aggregates -= usize::from(self.is_aggregate(function)),
            Expr::Lambda(_) => drop(self.binder.scopes.pop()),
            _ => {}
        }
    }

    fn enter_query(&mut self, query: &mut Query) -> Result<()> {
        self.binder.query(query)?;
        let empty = bare_query(no_rows());
        self.subquery = Some(std::mem::replace(query, empty));
        Ok(())
    }

    fn leave_query(&mut self, query: &mut Query) {
        if let Some(subquery) = self.subquery.take() {
            *query = subquery;
        }
    }

    /// Outside any query, these are the tables of an UPDATE, a DELETE or a MERGE.
    fn enter_table_factor(&mut self, factor: &mut TableFactor) -> Result<()> {
        match factor {
            TableFactor::Table { args: None, .. } => self.binder.factor(factor),
            _ => Ok(()),
        }
    }
}
