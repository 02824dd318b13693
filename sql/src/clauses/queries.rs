//! The clauses of a query and of a SELECT.
//!
//! FETCH becomes LIMIT, PREWHERE joins WHERE, and `WITH ROLLUP` becomes `ROLLUP (...)`.

use std::fmt::Display;

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    Expr, Fetch, GroupByExpr, GroupByWithModifier, JoinOperator, LimitClause, OrderByKind, Query,
    Select, SelectFlavor, SelectItem, SetExpr, SetOperator, SetQuantifier, Spanned,
    WildcardAdditionalOptions,
};
use datafusion::sql::sqlparser::tokenizer::Span;

use crate::syntax::{all_of, bare_query, derived, no_rows, number, select_all, unsupported};

fn refuse_any(clauses: impl IntoIterator<Item = impl Display>, span: Span) -> Result<()> {
    clauses.into_iter().next().map_or(Ok(()), |clause| Err(unsupported(clause, span)))
}

pub(super) fn query(query: &mut Query) -> Result<()> {
    // Nothing can change a row while a query reads it, so `locks` asks for what holds anyway.
    let Query {
        with,
        body,
        order_by,
        limit_clause,
        fetch,
        locks: _,
        for_clause,
        settings,
        format_clause,
        pipe_operators: _,
    } = query;
    let span = first_select(body);
    refuse_any(for_clause, span)?;
    refuse_any(settings.as_ref().map(|_| "SETTINGS"), span)?;
    refuse_any(format_clause, span)?;
    for cte in with.iter().flat_map(|with| &with.cte_tables) {
        refuse_any(cte.from.as_ref().map(|_| "FROM after a CTE"), cte.alias.name.span)?;
        super::tables::alias(Some(&cte.alias))?;
    }
    if let Some(fetch) = fetch.take() {
        fetch_as_limit(fetch, limit_clause, span)?;
    }
    if let Some(order_by) = order_by
        && let OrderByKind::Expressions(keys) = &order_by.kind
        && let [key] = &keys[..]
        && matches!(&key.expr, Expr::Identifier(word) if word.quote_style.is_none() && word.value.eq_ignore_ascii_case("all"))
    {
        order_by.kind = OrderByKind::All(key.options.clone());
    }
    set_operations(body)
}

fn first_select(mut body: &SetExpr) -> Span {
    loop {
        body = match body {
            SetExpr::Select(select) => return select.select_token.0.span,
            SetExpr::Query(query) => &query.body,
            SetExpr::SetOperation { left, .. } => left,
            _ => return Span::empty(),
        };
    }
}

fn fetch_as_limit(fetch: Fetch, clause: &mut Option<LimitClause>, span: Span) -> Result<()> {
    let Fetch { with_ties, percent, quantity } = fetch;
    refuse_any(with_ties.then_some("FETCH ... WITH TIES"), span)?;
    refuse_any(percent.then_some("FETCH ... PERCENT"), span)?;
    match clause.get_or_insert(LimitClause::LimitOffset {
        limit: None,
        offset: None,
        limit_by: Vec::new(),
    }) {
        LimitClause::LimitOffset { limit: limit @ None, .. } => {
            *limit = Some(quantity.unwrap_or_else(|| number(1)));
            Ok(())
        }
        _ => Err(unsupported("FETCH together with LIMIT", span)),
    }
}

/// DataFusion's plan of `x EXCEPT y` is that of `SELECT DISTINCT x EXCEPT ALL y`, and `rewrite` must
/// tell them apart. So a left side that may end in DISTINCT gets a `SELECT *` over it.
fn set_operations(body: &mut SetExpr) -> Result<()> {
    let mut pending = vec![body];
    while let Some(body) = pending.pop() {
        let SetExpr::SetOperation { left, op, set_quantifier, right } = body else { continue };
        for side in [&**left, &**right] {
            if let SetExpr::Select(select) = side {
                refuse_any(
                    select.into.as_ref().map(|_| "INTO in a set operation"),
                    first_select(side),
                )?;
            }
        }
        let counts_copies = *op != SetOperator::Union && *set_quantifier == SetQuantifier::All;
        let is_plain = matches!(&**left, SetExpr::Select(select) if select.distinct.is_none());
        if *op != SetOperator::Union && set_quantifier.to_string().ends_with("BY NAME") {
            return Err(unsupported(format!("{op} BY NAME"), first_select(right)));
        }
        if counts_copies && !is_plain {
            let side = std::mem::replace(&mut **left, no_rows());
            *left = select_all(derived(Box::new(bare_query(side)), None))?.body;
        }
        pending.extend([&mut **left, &mut **right]);
    }
    Ok(())
}

pub(super) fn select(select: &mut Select) -> Result<()> {
    // DataFusion honours or refuses the fields that are passed over, but for hints, which are comments.
    let Select {
        select_token,
        optimizer_hints: _,
        distinct: _,
        select_modifiers,
        top: _,
        top_before_distinct: _,
        projection,
        exclude,
        into: _,
        from,
        lateral_views: _,
        prewhere,
        selection,
        connect_by,
        group_by,
        cluster_by: _,
        distribute_by: _,
        sort_by: _,
        having: _,
        named_window: _,
        qualify: _,
        window_before_qualify: _,
        value_table_mode,
        flavor,
    } = select;
    let span = select_token.0.span;
    refuse_any(select_modifiers, span)?;
    refuse_any(exclude, span)?;
    refuse_any(connect_by, span)?;
    refuse_any(value_table_mode, span)?;
    if *flavor == SelectFlavor::FromFirstNoSelect {
        *flavor = SelectFlavor::FromFirst;
        projection.push(SelectItem::Wildcard(WildcardAdditionalOptions::default()));
    }
    for item in projection {
        if let SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) = item {
            let ilike = options.opt_ilike.as_ref().map(|_| "* ILIKE");
            refuse_any(ilike, options.wildcard_token.0.span)?;
        }
    }
    if prewhere.is_some() {
        *selection = all_of([prewhere.take(), selection.take()].into_iter().flatten());
    }
    for join in from.iter_mut().flat_map(|from| &mut from.joins) {
        use JoinOperator::*;
        join.join_operator = match std::mem::replace(&mut join.join_operator, CrossApply) {
            Semi(constraint) => LeftSemi(constraint),
            Anti(constraint) => LeftAnti(constraint),
            StraightJoin(constraint) => Inner(constraint),
            CrossApply | OuterApply => {
                return Err(unsupported("APPLY, unlike LATERAL,", join.relation.span()));
            }
            ArrayJoin | LeftArrayJoin | InnerArrayJoin => {
                return Err(unsupported("ARRAY JOIN, unlike UNNEST,", join.relation.span()));
            }
            other => other,
        };
    }
    grouping(group_by, span)
}

fn grouping(group_by: &mut GroupByExpr, span: Span) -> Result<()> {
    let GroupByExpr::Expressions(keys, modifiers) = group_by else {
        return refuse_any(
            matches!(group_by, GroupByExpr::All(all) if !all.is_empty()).then_some(&group_by),
            span,
        );
    };
    let one_by_one = |keys: &mut Vec<Expr>| keys.drain(..).map(|key| vec![key]).collect();
    *keys = match &std::mem::take(modifiers)[..] {
        [] => return Ok(()),
        [GroupByWithModifier::Rollup] => vec![Expr::Rollup(one_by_one(keys))],
        [GroupByWithModifier::Cube] => vec![Expr::Cube(one_by_one(keys))],
        [GroupByWithModifier::GroupingSets(sets)] if keys.is_empty() => vec![sets.clone()],
        [.., last] => return Err(unsupported(format!("GROUP BY ... {last}"), span)),
    };
    Ok(())
}
