//! Binds a query clause by clause, in the order in which its names come into scope.
//!
//! That is WITH, FROM, the select list, and then the clauses that also see its aliases. Each
//! method returns the names of the result's columns, for the query around it.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    CteAsMaterialized, Expr, GroupByExpr, NamedWindowExpr, OrderBy, PipeOperator, Query, Select,
    SelectItem, SetExpr, SetQuantifier, With,
};

use super::binder::{Binder, Cte, Naming};
use super::idents::{Names, aliased, keep_spelling, lower, respellings};
use super::planners::rename;
use super::scope::{Precedence, Relation, Scope};
use crate::hidden_names::revealed;
use crate::syntax::{aliased_item, bare_query, derived, no_rows, quoted, select_all, select_from};

impl Binder<'_> {
    pub fn query(&mut self, query: &mut Query) -> Result<Names> {
        let outer_ctes = self.ctes.len();
        self.queries += 1;
        if let Some(with) = &mut query.with {
            self.with(with)?;
        }
        let hides_names = self.naming == Naming::Hidden && self.queries > 1 && may_clash(query);
        self.scopes.push(Scope { hides_names, ..Scope::default() });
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
        self.share_repeated_ctes(query, outer_ctes);
        self.queries -= 1;
        if hides_names { with_own_names(query, names) } else { Ok(names) }
    }

    fn with(&mut self, with: &mut With) -> Result<()> {
        for cte in &mut with.cte_tables {
            let Query { body, .. } = cte.query.as_mut();
            if let (true, SetExpr::SetOperation { left, right, .. }) = (with.recursive, &mut **body)
            {
                let names = self.set_expr(left)?;
                let (name, columns) = aliased(&mut cte.alias, names);
                self.ctes.push(Cte { name, columns, uses: 0 });
                self.set_expr(right)?;
                self.ctes.last_mut().into_iter().for_each(|own| own.uses = 0);
            } else {
                let names = self.query(&mut cte.query)?;
                let (name, columns) = aliased(&mut cte.alias, names);
                self.ctes.push(Cte { name, columns, uses: 0 });
            }
        }
        Ok(())
    }

    /// Ends the scope of the query's own CTEs. One that was read twice is marked MATERIALIZED, and
    /// `rewrite` undoes that if it always gives the same rows.
    fn share_repeated_ctes(&mut self, query: &mut Query, outer_ctes: usize) {
        let makes_table = matches!(&*query.body, SetExpr::Select(select) if select.into.is_some());
        let written = query.with.iter_mut().flat_map(|with| &mut with.cte_tables);
        for (cte, Cte { name, uses, .. }) in written.zip(self.ctes.split_off(outer_ctes)) {
            if uses > 1 && cte.materialized.is_none() && !makes_table {
                cte.materialized = Some(CteAsMaterialized::Materialized);
                self.repeated_ctes.push(name);
            }
        }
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
                        let mut side = derived(Box::new(bare_query(right.as_ref().clone())), None);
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
        self.from(&mut select.from)?;
        for window in &mut select.named_window {
            lower(&mut window.0);
            match &mut window.1 {
                NamedWindowExpr::NamedWindow(name) => lower(name),
                NamedWindowExpr::WindowSpec(spec) => spec.window_name.iter_mut().for_each(lower),
            }
        }
        self.expressions(&mut select.named_window)?;
        let names = self.items(std::mem::take(&mut select.projection))?;
        self.expressions(&mut select.selection)?;

        let outputs = names.iter().map(|name| revealed(name).unwrap_or(name).to_owned());
        self.scope().outputs = outputs.collect();
        self.expressions(&mut select.group_by)?;
        self.expressions(&mut select.distribute_by)?;
        let keys = grouped_columns(&select.group_by, &self.scope().items);
        if select.having.is_some()
            || !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty())
        {
            self.scope().precedence = Precedence::Grouped(keys);
        }
        self.expressions(&mut select.having)?;
        self.expressions(&mut select.qualify)?;
        self.scope().precedence = Precedence::Outputs;
        self.expressions(&mut select.distinct)?;
        self.expressions(order_by)?;
        select.projection = std::mem::take(&mut self.scope().items);
        Ok(names)
    }

    fn pipe_items(&mut self, items: &mut Vec<SelectItem>) -> Result<Names> {
        let names = self.items(std::mem::take(items))?;
        *items = std::mem::take(&mut self.scope().items);
        Ok(names)
    }

    /// Each step of `... |> WHERE ... |> SELECT ...` sees the names that the one before left.
    fn pipe(&mut self, operator: &mut PipeOperator, names: &mut Names) -> Result<()> {
        let scope = self.scope();
        for relation in &mut scope.relations {
            relation.columns.retain(|column| names.contains(column));
        }
        scope.relations.push(Relation::new(Vec::new(), names.clone()));
        scope.outputs.clear();
        scope.merged_keys.clear();
        match operator {
            PipeOperator::Select { exprs } => *names = self.pipe_items(exprs)?,
            PipeOperator::Extend { exprs } => names.extend(self.pipe_items(exprs)?),
            PipeOperator::As { alias } => {
                keep_spelling(alias);
                scope.relations = vec![Relation::new(vec![alias.value.clone()], names.clone())];
            }
            PipeOperator::Join(join) => {
                self.join_by_spelling(0, join)?;
                *names = self.scope().all_columns().map(Into::into).collect();
            }
            other => self.expressions(other)?,
        }
        Ok(())
    }
}

/// The names of the columns that are keys of the groups by themselves.
fn grouped_columns(group_by: &GroupByExpr, items: &[SelectItem]) -> Names {
    fn value(item: &SelectItem) -> Option<&Expr> {
        match item {
            SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
            _ => None,
        }
    }
    let mut pending: Vec<&Expr> = match group_by {
        GroupByExpr::All(_) => items.iter().filter_map(value).collect(),
        GroupByExpr::Expressions(keys, _) => {
            let position = |key: &Expr| match key {
                Expr::Value(number) => number.to_string().parse::<usize>().ok()?.checked_sub(1),
                _ => None,
            };
            keys.iter()
                .map(|key| position(key).and_then(|at| value(items.get(at)?)).unwrap_or(key))
                .collect()
        }
    };
    let mut names = Names::new();
    while let Some(key) = pending.pop() {
        match key {
            Expr::Identifier(name) => names.push(name.value.clone()),
            Expr::CompoundIdentifier(parts) => {
                names.extend(parts.last().map(|it| it.value.clone()))
            }
            Expr::Nested(inner) => pending.push(inner),
            Expr::Tuple(parts) => pending.extend(parts),
            Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets) => {
                pending.extend(sets.iter().flatten())
            }
            _ => {}
        }
    }
    names
}

/// Whether ORDER BY may need a column beside a result column of the same name. A `*` has all columns.
/// Without a limit, a query around this one could lose its order.
fn may_clash(query: &Query) -> bool {
    let SetExpr::Select(select) = &*query.body else { return false };
    let is_single = |item: &SelectItem| {
        matches!(item, SelectItem::UnnamedExpr(_) | SelectItem::ExprWithAlias { .. })
    };
    query.order_by.is_some()
        && (query.limit_clause.is_some() || query.fetch.is_some())
        && query.pipe_operators.is_empty()
        && select.projection.iter().all(is_single)
}

/// Puts a query around `query` that reveals its `hidden` names, as far as they are unique.
fn with_own_names(query: &mut Query, hidden: Names) -> Result<Names> {
    let mut names = Names::new();
    let mut items = Vec::new();
    for name in &hidden {
        let is_free = |own: &&str| !own.is_empty() && names.iter().all(|taken| taken != own);
        let own = revealed(name).filter(is_free).unwrap_or(name);
        items.push(aliased_item(Expr::Identifier(quoted(name)), quoted(own)));
        names.push(own.to_owned());
    }
    let inner = std::mem::replace(query, bare_query(no_rows()));
    *query = *select_from(derived(Box::new(inner), None), |select| select.projection = items)?;
    Ok(names)
}
