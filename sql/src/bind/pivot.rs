//! PIVOT and UNPIVOT, as subqueries in plainer SQL.
//!
//! Both keep the columns of their table that they do not mention, so they need the binder to have found
//! those. PIVOT groups by them and filters an aggregate for each value. UNPIVOT unnests a list of the
//! named columns beside a list of their names.

use datafusion::common::{Result, internal_err};
use datafusion::sql::sqlparser::ast::{
    Array, BinaryOperator, Expr, ExprWithAlias, GroupByExpr, Ident, NullInclusion,
    PivotValueSource, Query, SelectItem, Spanned, TableFactor, Value,
};
use datafusion::sql::sqlparser::tokenizer::Span;
use flightx_tables::names::same;

use super::idents::{Names, UNNAMED, choose};
use crate::syntax::{
    aliased_item, all_of, any_expr, binary, call, derived, quoted, select_from, unsupported,
};

/// `columns` are those of the table that `factor` turns.
pub(super) fn as_subquery(factor: TableFactor, columns: &Names) -> Result<TableFactor> {
    let span = factor.span();
    if columns.iter().any(|name| name == UNNAMED) {
        return Err(unsupported("PIVOT or UNPIVOT of an expression without an alias", span));
    }
    match factor {
        TableFactor::Pivot {
            table,
            aggregate_functions,
            value_column,
            value_source,
            default_on_null,
            alias,
        } => {
            let PivotValueSource::List(values) = value_source else {
                return Err(unsupported("PIVOT without a list of values", span));
            };
            let pivot = Pivot {
                aggregates: aggregate_functions,
                keys: value_column,
                values,
                default: default_on_null,
            };
            Ok(derived(pivot.over(*table, columns)?, alias))
        }
        TableFactor::Unpivot { table, value, name, columns: turned, null_inclusion, alias } => {
            let Expr::Identifier(value) = value else {
                return Err(unsupported("UNPIVOT into several columns", span));
            };
            let is_kept = Expr::IsNotNull(Box::new(Expr::Identifier(value.clone())));
            let mut query = unpivot(*table, columns, turned, [name, value], span)?;
            if null_inclusion != Some(NullInclusion::IncludeNulls) {
                query =
                    select_from(derived(query, None), |select| select.selection = Some(is_kept))?;
            }
            Ok(derived(query, alias))
        }
        _ => internal_err!("a table is neither a PIVOT nor an UNPIVOT"),
    }
}

/// The `columns` that none of `exprs` names.
fn unmentioned<'a>(columns: &Names, exprs: impl Iterator<Item = &'a mut Expr>) -> Vec<Expr> {
    let mut left: Vec<_> = columns.iter().collect();
    for expr in exprs {
        any_expr(expr, &mut |part| {
            let names = match part {
                Expr::Identifier(name) => std::slice::from_ref(name),
                Expr::CompoundIdentifier(parts) => parts,
                _ => &[],
            };
            left.retain(|column| !names.last().is_some_and(|name| same(&name.value, column)));
            false
        });
    }
    left.into_iter().map(|name| Expr::Identifier(quoted(name))).collect()
}

struct Pivot {
    aggregates: Vec<ExprWithAlias>,
    keys: Vec<Expr>,
    values: Vec<ExprWithAlias>,
    default: Option<Expr>,
}

impl Pivot {
    fn over(mut self, table: TableFactor, columns: &Names) -> Result<Box<Query>> {
        let mentions = self.aggregates.iter_mut().map(|it| &mut it.expr).chain(&mut self.keys);
        let groups = unmentioned(columns, mentions);
        let mut items: Vec<_> = groups.iter().cloned().map(SelectItem::UnnamedExpr).collect();
        for value in &self.values {
            for aggregate in &self.aggregates {
                items.push(self.cell(value, aggregate)?);
            }
        }
        select_from(table, |select| {
            select.projection = items;
            select.group_by = GroupByExpr::Expressions(groups, Vec::new());
        })
    }

    fn cell(&self, value: &ExprWithAlias, aggregate: &ExprWithAlias) -> Result<SelectItem> {
        let parts = match &value.expr {
            Expr::Tuple(parts) => &parts[..],
            one => std::slice::from_ref(one),
        };
        let Expr::Function(mut function) = aggregate.expr.clone() else {
            return Err(unsupported(
                "PIVOT of anything but an aggregate's call",
                aggregate.expr.span(),
            ));
        };
        if parts.len() != self.keys.len() {
            return Err(unsupported(
                "a PIVOT value with more or fewer parts than its FOR",
                value.expr.span(),
            ));
        }
        let matches = self.keys.iter().zip(parts).map(|(key, part)| match part {
            Expr::Value(it) if it.value == Value::Null => Expr::IsNull(Box::new(key.clone())),
            _ => binary(key.clone(), BinaryOperator::Eq, part.clone()),
        });
        function.filter =
            all_of(matches.chain(function.filter.take().map(|own| *own))).map(Box::new);
        let cell = match &self.default {
            Some(default) => call("coalesce", vec![Expr::Function(function), default.clone()]),
            None => Expr::Function(function),
        };
        let mut name = match &value.alias {
            Some(alias) => vec![alias.value.clone()],
            None => parts.iter().map(text_of).collect(),
        };
        match &aggregate.alias {
            Some(alias) => name.push(alias.value.clone()),
            None if self.aggregates.len() > 1 => name.push(aggregate.expr.to_string()),
            None => {}
        }
        Ok(aliased_item(cell, quoted(&name.join("_"))))
    }
}

fn text_of(value: &Expr) -> String {
    let text = match value {
        Expr::Value(value) => value.value.clone().into_string(),
        _ => None,
    };
    text.unwrap_or_else(|| value.to_string())
}

fn unpivot(
    table: TableFactor,
    columns: &Names,
    mut turned: Vec<ExprWithAlias>,
    [name, value]: [Ident; 2],
    span: Span,
) -> Result<Box<Query>> {
    let kept = unmentioned(columns, turned.iter_mut().map(|it| &mut it.expr));
    let mut labels = Vec::new();
    let mut values = Vec::new();
    for ExprWithAlias { expr, alias } in turned {
        let Expr::Identifier(mut column) = expr else {
            return Err(unsupported("UNPIVOT of anything but columns", span));
        };
        choose(&mut column, columns.iter().map(String::as_str))?;
        labels.push(Expr::value(Value::SingleQuotedString(alias.unwrap_or(column.clone()).value)));
        values.push(Expr::Identifier(column));
    }
    let each_of = |elem| call("unnest", vec![Expr::Array(Array { elem, named: false })]);
    select_from(table, |select| {
        select.projection = kept.into_iter().map(SelectItem::UnnamedExpr).collect();
        select
            .projection
            .extend([aliased_item(each_of(labels), name), aliased_item(each_of(values), value)]);
    })
}
