//! The clauses of an item in FROM.
//!
//! TABLESAMPLE becomes a subquery that draws the rows. An UNNEST of another table's column, or one with
//! ORDINALITY, becomes a lateral subquery.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, CastKind, DataType, Expr, Ident, LimitClause, OrderBy, OrderByExpr,
    OrderByKind, Spanned, TableAlias, TableFactor, TableSample, TableSampleKind,
    TableSampleModifier, TableSampleUnit,
};
use flightx_tables::name_of;

use crate::syntax::{
    aliased_item, binary, call, derived, names_a_column, number, quoted, select_all, select_from,
    table_alias, table_factor, take_factor, unsupported,
};

pub(super) fn factor(factor: &mut TableFactor) -> Result<()> {
    let mut drawn = None;
    let (refused, own_alias) = match factor {
        TableFactor::Table {
            name: _,
            alias,
            args,
            with_hints,
            version,
            with_ordinality,
            partitions,
            json_path,
            sample,
            index_hints,
        } => {
            drawn = sample.take();
            let clauses = [
                (args.as_ref().is_some_and(|args| args.settings.is_some()), "SETTINGS"),
                (!with_hints.is_empty() || !index_hints.is_empty(), "a table hint"),
                (version.is_some(), "a table's version"),
                (*with_ordinality, "WITH ORDINALITY, except after UNNEST,"),
                (!partitions.is_empty(), "PARTITION (...) after a table"),
                (json_path.is_some(), "a JSON path after a table"),
            ];
            (clauses.into_iter().find(|(is_there, _)| *is_there).map(|(_, what)| what), alias)
        }
        TableFactor::Derived { lateral: _, subquery: _, alias, sample } => {
            drawn = sample.take();
            (None, alias)
        }
        TableFactor::Function { lateral: _, name: _, args: _, with_ordinality, alias } => {
            (with_ordinality.then_some("WITH ORDINALITY, except after UNNEST,"), alias)
        }
        TableFactor::UNNEST {
            alias,
            array_exprs,
            with_offset,
            with_offset_alias: _,
            with_ordinality,
        } => {
            if !*with_offset && (*with_ordinality || names_a_column(array_exprs)) {
                *factor =
                    lateral_unnest(std::mem::take(array_exprs), *with_ordinality, alias.take())?;
                return self::factor(factor);
            }
            (with_offset.then_some("WITH OFFSET, unlike WITH ORDINALITY,"), alias)
        }
        TableFactor::NestedJoin { alias, .. }
        | TableFactor::Pivot { alias, .. }
        | TableFactor::Unpivot { alias, .. } => (None, alias),
        other => return Err(unsupported(format!("'{other}'"), other.span())),
    };
    alias(own_alias.as_ref())?;
    if let Some(what) = refused {
        return Err(unsupported(what, factor.span()));
    }
    match drawn {
        Some(
            TableSampleKind::BeforeTableAlias(sample) | TableSampleKind::AfterTableAlias(sample),
        ) => sampled(factor, *sample),
        None => Ok(()),
    }
}

pub(super) fn alias(alias: Option<&TableAlias>) -> Result<()> {
    let Some(TableAlias { explicit: _, name, columns, at }) = alias else { return Ok(()) };
    if at.is_some() {
        return Err(unsupported("AT after an alias", name.span));
    }
    match columns.iter().find(|column| column.data_type.is_some()) {
        Some(column) => Err(unsupported("a type in an alias", column.name.span)),
        None => Ok(()),
    }
}

/// Every method draws row by row, which is a fair sample of blocks too.
fn sampled(factor: &mut TableFactor, sample: TableSample) -> Result<()> {
    let span = factor.span();
    let TableSample { modifier, name: _, quantity, seed, bucket, offset } = sample;
    if let Some(seed) = seed {
        return Err(unsupported(format!("a sample with {seed}"), span));
    }
    let Some(quantity) = quantity.filter(|_| bucket.is_none() && offset.is_none()) else {
        return Err(unsupported("a sample with BUCKET or OFFSET", span));
    };
    if modifier == TableSampleModifier::Sample && quantity.unit.is_none() && !quantity.parenthesized
    {
        return Err(unsupported("SAMPLE without PERCENT or ROWS", span));
    }
    let name = match &*factor {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. } => Some(alias.name.clone()),
        TableFactor::Table { name, .. } => {
            name.0.last().and_then(|part| part.as_ident()).map(name_as_table)
        }
        _ => None,
    };
    let draw = || call("random", Vec::new());
    let query = if quantity.unit == Some(TableSampleUnit::Rows) {
        let mut query = select_all(take_factor(factor))?;
        let key = OrderByExpr { expr: draw(), options: Default::default(), with_fill: None };
        query.order_by =
            Some(OrderBy { kind: OrderByKind::Expressions(vec![key]), interpolate: None });
        let limit = Some(quantity.value);
        query.limit_clause =
            Some(LimitClause::LimitOffset { limit, offset: None, limit_by: Vec::new() });
        query
    } else {
        let percent = binary(draw(), BinaryOperator::Multiply, number(100));
        let is_drawn = binary(percent, BinaryOperator::Lt, quantity.value);
        select_from(take_factor(factor), |select| select.selection = Some(is_drawn))?
    };
    *factor = derived(query, name.map(table_alias));
    Ok(())
}

fn name_as_table(written: &Ident) -> Ident {
    if written.quote_style == Some('\'') {
        quoted(&name_of(&written.value))
    } else {
        written.clone()
    }
}

/// As in Postgres, an alias without a list of columns also names the only column.
fn lateral_unnest(
    lists: Vec<Expr>,
    is_numbered: bool,
    alias: Option<TableAlias>,
) -> Result<TableFactor> {
    let mut items = Vec::new();
    let lengths: Vec<_> = lists
        .iter()
        .filter(|_| is_numbered)
        .map(|list| call("array_length", vec![list.clone()]))
        .collect();
    let has_one = lists.len() == 1;
    for (index, list) in lists.into_iter().enumerate() {
        let name = match &alias {
            Some(alias) if has_one => alias.name.clone(),
            None if has_one => Ident::new("unnest"),
            _ => Ident::new(format!("unnest_{}", index + 1)),
        };
        items.push(aliased_item(call("unnest", vec![list]), name));
    }
    if is_numbered {
        let last = Expr::Cast {
            kind: CastKind::Cast,
            expr: Box::new(call("greatest", lengths)),
            data_type: DataType::BigInt(None),
            format: None,
        };
        let numbers = call("generate_series", vec![number(1), last]);
        items.push(aliased_item(call("unnest", vec![numbers]), Ident::new("ordinality")));
    }
    let subquery = select_from(table_factor(Ident::new("").into()), |select| {
        select.from.clear();
        select.projection = items;
    })?;
    Ok(TableFactor::Derived { lateral: true, subquery, alias, sample: None })
}
