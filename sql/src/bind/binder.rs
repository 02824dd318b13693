//! The scopes at each point of a statement, and what a column's name becomes there.
//!
//! The innermost scope that has a name in any case decides. Mostly the name is only respelled. A key of
//! USING, and an alias that DataFusion would not find, are replaced by the expression that they stand for.

use datafusion::common::Result;
use datafusion::logical_expr::Volatility;
use datafusion::sql::sqlparser::ast::{Expr, Ident, SelectItem};

use super::catalog::Catalog;
use super::idents::{Names, choose, error_at, keep_spelling, respell};
use super::scope::{Meaning, Precedence, Scope, respell_qualifier};
use crate::hidden_names::revealed;
use crate::syntax::{any_expr, function_name, is_safe_to_clone, quoted};

/// Aliases that use each other could otherwise double a statement with every one.
const MAX_COPIED_EXPRESSIONS: usize = 100_000;

/// Its methods are in the file of the syntax that each binds.
pub(crate) struct Binder<'a> {
    pub catalog: &'a Catalog<'a>,
    /// Innermost last.
    pub(super) scopes: Vec<Scope>,
    /// The visible ones, innermost last.
    pub(super) ctes: Vec<Cte>,
    /// The CTEs that were marked MATERIALIZED only because they are read twice.
    pub repeated_ctes: Names,
    /// Names that DataFusion may fail on, as they were written. They give its errors a position.
    pub doubts: Vec<Ident>,
    pub naming: Naming,
    /// How many queries enclose the current point.
    pub(super) queries: usize,
    made_names: usize,
    copied_expressions: usize,
}

pub(super) struct Cte {
    pub name: String,
    pub columns: Names,
    pub uses: usize,
}

/// What becomes of the names in select lists. The later two are for a plan in which names clashed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Naming {
    AsWritten,
    /// Unquoted aliases go into lower case.
    LowerCase,
    /// See `hidden_names`.
    Hidden,
}

/// A column that a name was found to mean.
pub(super) struct Bound {
    /// The name that it should have in a result. A struct's field has none.
    pub spelling: Option<String>,
    /// What must take the name's place.
    pub replacement: Option<Expr>,
    pub is_outer: bool,
}

impl<'a> Binder<'a> {
    pub fn new(catalog: &'a Catalog<'a>) -> Self {
        Self {
            catalog,
            scopes: vec![Scope::default()],
            ctes: Vec::new(),
            repeated_ctes: Names::new(),
            doubts: Vec::new(),
            naming: Naming::AsWritten,
            queries: 0,
            made_names: 0,
            copied_expressions: 0,
        }
    }

    pub(super) fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("a statement has a scope")
    }

    /// A number that no other made-up name in the statement has.
    pub(super) fn next_number(&mut self) -> usize {
        self.made_names += 1;
        self.made_names
    }

    pub(super) fn column(
        &mut self,
        parts: &mut [Ident],
        in_aggregate: bool,
    ) -> Result<Option<Bound>> {
        for depth in (0..self.scopes.len()).rev() {
            let Some(meaning) = self.scopes[depth].meaning(parts, in_aggregate)? else { continue };
            let is_outer = depth + 1 < self.scopes.len();
            let (part, spelling, replacement) = match meaning {
                Meaning::Input { part, spelling, is_ambiguous } => {
                    self.doubts.extend(is_ambiguous.then(|| parts[part].clone()));
                    (part, spelling, self.past_alias(parts))
                }
                Meaning::Merged { name, value } => (0, name, Some(*value)),
                Meaning::Output { name } => (0, name, self.output(depth, &mut parts[0])?),
            };
            for field in &mut parts[part + 1..] {
                keep_spelling(field);
                self.doubts.push(field.clone());
            }
            let spelling = Some(spelling).filter(|_| part + 1 == parts.len());
            return Ok(Some(Bound {
                spelling,
                replacement: replacement.filter(|_| parts.len() == 1),
                is_outer,
            }));
        }
        if let [name] = parts
            && let Some(value) = self.aliased_value(self.scopes.len() - 1, name)?
        {
            let spelling = Some(name.value.clone());
            return Ok(Some(Bound { spelling, replacement: Some(value), is_outer: false }));
        }
        if let [qualifier @ .., _] = parts {
            self.qualifier(qualifier)?;
        }
        self.doubts.extend_from_slice(parts);
        Ok(None)
    }

    /// An input column with its table before it, if an alias of the same name would otherwise hide it.
    fn past_alias(&self, parts: &[Ident]) -> Option<Expr> {
        let ([column], Some(scope)) = (parts, self.scopes.last()) else { return None };
        if matches!(scope.precedence, Precedence::Inputs) || !scope.outputs.contains(&column.value)
        {
            return None;
        }
        let mut owners =
            scope.relations.iter().filter(|it| it.visible().any(|name| name == column.value));
        let table = owners.next().filter(|_| owners.next().is_none())?.qualifier.last()?;
        Some(Expr::CompoundIdentifier(vec![quoted(table), column.clone()]))
    }

    /// Makes DataFusion find the select list's column `name`. Outside ORDER BY it would take an input first.
    fn output(&mut self, depth: usize, name: &mut Ident) -> Result<Option<Expr>> {
        let scope = &self.scopes[depth];
        let mut aliases = scope.items.iter().filter_map(alias_of);
        let hidden = aliases.find(|alias| revealed(alias).unwrap_or(alias) == name.value);
        if let Some(hidden) = hidden.filter(|alias| revealed(alias).is_some()) {
            respell(name, hidden);
            return Ok(None);
        }
        let is_input_too = scope.relations.iter().any(|it| it.columns.contains(&name.value));
        match scope.precedence {
            Precedence::Grouped(_) if is_input_too => self.aliased_value(depth, name),
            _ => Ok(None),
        }
    }

    /// A copy of the expression that the select list calls `name`.
    fn aliased_value(&mut self, depth: usize, name: &mut Ident) -> Result<Option<Expr>> {
        let items = &mut self.scopes[depth].items;
        fn own(alias: &str) -> &str {
            revealed(alias).unwrap_or(alias)
        }
        if choose(name, items.iter().filter_map(alias_of).map(own))?.is_none() {
            return Ok(None);
        }
        let item = items.iter_mut().find(|item| alias_of(item).map(own) == Some(&name.value));
        let Some(SelectItem::ExprWithAlias { expr, .. }) = item else { return Ok(None) };
        let functions = self.catalog.state.scalar_functions();
        let is_volatile = any_expr(expr, &mut |part| {
            self.copied_expressions += 1;
            let Expr::Function(call) = part else { return false };
            let function = functions.get(&function_name(call));
            function.is_some_and(|it| it.signature().volatility == Volatility::Volatile)
        });
        if is_volatile
            || self.copied_expressions > MAX_COPIED_EXPRESSIONS
            || !is_safe_to_clone(expr)
        {
            let why = if is_volatile { "has another value each time" } else { "is too large" };
            let message = format!(
                "the alias '{}' cannot be used here, as it {why}; compute it in a subquery",
                name.value
            );
            return Err(error_at(&message, name));
        }
        Ok(Some(Expr::Nested(Box::new(expr.clone()))))
    }

    /// Respells the name of a relation, and returns the columns of those that go by it.
    pub fn qualifier(&self, parts: &mut [Ident]) -> Result<Option<Vec<String>>> {
        for scope in self.scopes.iter().rev() {
            let relations = scope.named(parts)?;
            if let Some(first) = relations.first() {
                respell_qualifier(parts, first);
                let columns = relations.iter().flat_map(|relation| &relation.columns);
                return Ok(Some(columns.cloned().collect()));
            }
        }
        Ok(None)
    }
}

fn alias_of(item: &SelectItem) -> Option<&str> {
    match item {
        SelectItem::ExprWithAlias { alias, .. } => Some(&alias.value),
        _ => None,
    }
}
