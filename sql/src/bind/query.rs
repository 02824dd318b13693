//! Binds a query clause by clause, in the order in which its names come into scope.
//!
//! That is WITH, FROM, WHERE, the select list, and then the clauses that also see its aliases. Each
//! method returns the names of the result's columns, for the query around it.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Expr, Ident, NamedWindowExpr, OrderBy, PipeOperator, Query, Select,
    SelectItem, SelectItemQualifiedWildcardKind, SetExpr, SetQuantifier, TableFactor,
    WildcardAdditionalOptions, With,
};

use super::binder::{AliasCase, Binder, Relation, Scope, column_names};
use super::idents::{Names, aliased, choose, idents, keep_spelling, lower, respellings};
use super::planners::rename;
use super::syntax::{bare_query, select_all};

impl Binder<'_> {
    pub fn query(&mut self, query: &mut Query) -> Result<Names> {
        let outer_ctes = self.ctes.len();
        if let Some(with) = &mut query.with {
            self.with(with)?;
        }
        self.scopes.push(Scope::default());
        let mut names = match query.body.as_mut() {
            SetExpr::Select(select) => self.select(select, &mut query.order_by)?,
            body => {
                let names = self.set_expr(body)?;
                self.scope().outputs.clone_from(&names);
                self.expressions(&mut query.order_by)?;
                names
            }
        };
        for operator in &mut query.pipe_operators {
            self.pipe(operator, &mut names)?;
        }
        self.scopes.pop();
        self.expressions(&mut query.limit_clause)?;
        self.ctes.truncate(outer_ctes);
        Ok(names)
    }

    fn with(&mut self, with: &mut With) -> Result<()> {
        for cte in &mut with.cte_tables {
            let Query { body, .. } = cte.query.as_mut();
            if let (true, SetExpr::SetOperation { left, right, .. }) = (with.recursive, &mut **body)
            {
                let names = self.set_expr(left)?;
                self.ctes.push(aliased(&mut cte.alias, names));
                self.set_expr(right)?;
            } else {
                let names = self.query(&mut cte.query)?;
                self.ctes.push(aliased(&mut cte.alias, names));
            }
        }
        Ok(())
    }

    fn set_expr(&mut self, body: &mut SetExpr) -> Result<Names> {
        match body {
            SetExpr::Select(select) => {
                self.scopes.push(Scope::default());
                let names = self.select(select, &mut None);
                self.scopes.pop();
                names
            }
            SetExpr::Query(query) => self.query(query),
            SetExpr::SetOperation { left, right, set_quantifier, .. } => {
                use SetQuantifier::{AllByName, ByName, DistinctByName};
                let mut names = self.set_expr(left)?;
                let others = self.set_expr(right)?;
                if let ByName | AllByName | DistinctByName = set_quantifier {
                    let renames = respellings(&names, &others);
                    if !renames.is_empty() {
                        let mut side = TableFactor::Derived {
                            lateral: false,
                            subquery: Box::new(bare_query(right.as_ref().clone())),
                            alias: None,
                            sample: None,
                        };
                        rename(&mut side, &renames);
                        *right = select_all(side)?.body;
                    }
                    let is_kept = |name: &String| renames.iter().all(|(old, _)| old != name);
                    names.extend(others.into_iter().filter(is_kept));
                }
                Ok(names)
            }
            SetExpr::Values(values) => {
                self.expressions(values)?;
                let width = values.rows.first().map_or(0, |row| row.len());
                Ok((1..=width).map(|n| format!("column{n}")).collect())
            }
            other => self.expressions(other).map(|()| Names::new()),
        }
    }

    /// Fills the current scope, which must be a new one.
    fn select(&mut self, select: &mut Select, order_by: &mut Option<OrderBy>) -> Result<Names> {
        for from in &mut select.from {
            self.joined(from)?;
        }
        self.expressions(&mut select.selection)?;
        for window in &mut select.named_window {
            lower(&mut window.0);
            match &mut window.1 {
                NamedWindowExpr::NamedWindow(name) => lower(name),
                NamedWindowExpr::WindowSpec(spec) => spec.window_name.iter_mut().for_each(lower),
            }
        }
        self.expressions(&mut select.named_window)?;
        let names = self.items(&mut select.projection)?;

        self.scope().outputs.clone_from(&names);
        self.expressions(&mut select.group_by)?;
        self.expressions(&mut select.distribute_by)?;
        self.scope().outputs_first = true;
        self.expressions(&mut select.having)?;
        self.expressions(&mut select.qualify)?;
        self.expressions(&mut select.distinct)?;
        self.expressions(order_by)?;
        Ok(names)
    }

    fn items(&mut self, items: &mut [SelectItem]) -> Result<Names> {
        let mut names = Names::new();
        for item in items {
            match item {
                SelectItem::UnnamedExpr(expr) => {
                    let mut inner = &mut *expr;
                    while let Expr::Nested(nested) = inner {
                        inner = nested;
                    }
                    let parts = match inner {
                        Expr::Identifier(ident) => std::slice::from_mut(ident),
                        Expr::CompoundIdentifier(parts) => parts,
                        other => {
                            self.expressions(other)?;
                            continue;
                        }
                    };
                    let bound = self.column(parts, false)?;
                    let Some(bound) = bound.filter(|bound| bound.part + 1 == parts.len()) else {
                        continue;
                    };
                    if bound.spelling != parts[bound.part].value {
                        let alias = Ident::with_quote('"', &bound.spelling);
                        *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
                    }
                    names.push(bound.spelling);
                }
                SelectItem::ExprWithAlias { expr, alias } => {
                    self.expressions(expr)?;
                    if self.alias_case == AliasCase::Lower && alias.quote_style.is_none() {
                        alias.value.make_ascii_lowercase();
                    }
                    keep_spelling(alias);
                    names.push(alias.value.clone());
                }
                SelectItem::Wildcard(options) => {
                    let all = column_names(&self.scope().relations).map(Into::into).collect();
                    names.extend(self.wildcard(all, options)?);
                }
                SelectItem::QualifiedWildcard(
                    SelectItemQualifiedWildcardKind::ObjectName(name),
                    options,
                ) => {
                    let all = self.wildcard_qualifier(name)?;
                    names.extend(self.wildcard(all, options)?);
                }
                other => self.expressions(other)?,
            }
        }
        Ok(names)
    }

    fn wildcard(
        &mut self,
        mut all: Names,
        options: &mut WildcardAdditionalOptions,
    ) -> Result<Names> {
        for replacement in options.opt_replace.iter_mut().flat_map(|r| &mut r.items) {
            self.expressions(&mut replacement.expr)?;
            choose(&mut replacement.column_name, all.iter().map(String::as_str))?;
        }
        let excluded = match &mut options.opt_exclude {
            Some(ExcludeSelectItem::Single(name)) => std::slice::from_mut(name),
            Some(ExcludeSelectItem::Multiple(names)) => names,
            None => &mut [][..],
        };
        let excluded = excluded.iter_mut().filter_map(|n| idents(n).next_back());
        let excepted = options.opt_except.iter_mut().flat_map(|except| {
            std::iter::once(&mut except.first_element).chain(&mut except.additional_elements)
        });
        for ident in excluded.chain(excepted) {
            if choose(ident, all.iter().map(String::as_str))?.is_none() {
                self.doubts.push(ident.clone());
            }
            all.retain(|name| *name != ident.value);
        }
        Ok(all)
    }

    /// Each step of `... |> WHERE ... |> SELECT ...` sees the names that the one before left.
    fn pipe(&mut self, operator: &mut PipeOperator, names: &mut Names) -> Result<()> {
        let scope = self.scope();
        for relation in &mut scope.relations {
            relation.columns.retain(|column| names.contains(column));
        }
        scope.relations.push(Relation::new(Vec::new(), names.clone()));
        scope.outputs.clear();
        match operator {
            PipeOperator::Select { exprs } => *names = self.items(exprs)?,
            PipeOperator::Extend { exprs } => names.extend(self.items(exprs)?),
            PipeOperator::As { alias } => {
                keep_spelling(alias);
                scope.relations = vec![Relation::new(vec![alias.value.clone()], names.clone())];
            }
            PipeOperator::Join(join) => {
                self.join(0, join)?;
                *names = column_names(&self.scope().relations).map(Into::into).collect();
            }
            other => self.expressions(other)?,
        }
        Ok(())
    }
}
