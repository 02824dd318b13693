//! Has GROUP BY and DISTINCT put equal values together, where their bits differ.
//!
//! Floats get one NaN. Intervals are grouped by their length, and each group shows one of its own
//! intervals, so a month never turns into 30 days. The node's columns keep their names and types.

use std::mem::take;
use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, ExprSchemable, GroupingSet, LogicalPlan, Projection,
};

use super::intervals::{INTERVAL, LENGTH};
use super::{extremes, floats};

/// `node` must have its final types.
pub(super) fn unite_equals(mut node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let mut is_changed = false;
    match &mut node {
        LogicalPlan::Aggregate(aggregate) => {
            for key in &mut aggregate.group_expr {
                is_changed |= give_one_nan(key, aggregate.input.schema());
            }
            if let Some(plan) = group_by_lengths(aggregate)? {
                return Ok(Transformed::yes(plan));
            }
        }
        LogicalPlan::Distinct(Distinct::All(input)) => {
            if input.schema().fields().iter().any(|field| *field.data_type() == INTERVAL) {
                let keys = columns(input.schema());
                let aggregate = Aggregate::try_new(Arc::clone(input), keys, Vec::new())?;
                let plan = unite_equals(LogicalPlan::Aggregate(aggregate))?;
                return Ok(Transformed::yes(plan.data));
            }
            is_changed = project_one_nan(input)?;
        }
        LogicalPlan::Distinct(Distinct::On(on)) => is_changed = project_one_nan(&mut on.input)?,
        _ => {}
    }
    Ok(Transformed::new_transformed(node, is_changed))
}

fn columns(schema: &DFSchema) -> Vec<Expr> {
    schema.iter().map(Expr::from).collect()
}

/// Keeps the name of `key`, and says whether it has changed.
fn give_one_nan(key: &mut Expr, schema: &DFSchema) -> bool {
    let members: Vec<_> = match key {
        Expr::GroupingSet(GroupingSet::Rollup(keys) | GroupingSet::Cube(keys)) => {
            keys.iter_mut().collect()
        }
        Expr::GroupingSet(GroupingSet::GroupingSets(sets)) => sets.iter_mut().flatten().collect(),
        _ => vec![key],
    };
    let mut is_changed = false;
    for member in members {
        let Ok(data_type) = member.get_type(schema) else { continue };
        if !data_type.is_floating() {
            continue;
        }
        let (table, name) = member.qualified_name();
        let mut value = member.clone().unalias();
        if floats::wrap(&floats::ONE_NAN, &mut value, &data_type) {
            *member = value.alias_qualified(table, name);
            is_changed = true;
        }
    }
    is_changed
}

/// Gives one NaN to each float column of `input`, and says whether there was any.
fn project_one_nan(input: &mut Arc<LogicalPlan>) -> Result<bool> {
    let mut columns = columns(input.schema());
    let mut is_changed = false;
    for column in &mut columns {
        is_changed |= give_one_nan(column, input.schema());
    }
    if is_changed {
        let projection = Projection::try_new(columns, Arc::clone(input))?;
        *input = Arc::new(LogicalPlan::Projection(projection));
    }
    Ok(is_changed)
}

/// A plan with the columns of `aggregate`, if an interval is among its plain keys.
fn group_by_lengths(aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
    let input = &aggregate.input;
    let is_interval = |key: &Expr| matches!(key.get_type(input.schema()), Ok(INTERVAL));
    let has_sets = aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_)));
    if has_sets || !aggregate.group_expr.iter().any(is_interval) {
        return Ok(None);
    }
    let mut keys = aggregate.group_expr.clone();
    let mut calls = aggregate.aggr_expr.clone();
    for (index, key) in keys.iter_mut().enumerate().filter(|(_, key)| is_interval(key)) {
        let (table, name) = key.qualified_name();
        let interval = take(key).unalias();
        *key = LENGTH.call(vec![interval.clone()]).alias(format!("__length_{index}"));
        let shown = extremes::interval_min().call(vec![interval]);
        calls.push(shown.alias_qualified(table, name));
    }
    let by_length = LogicalPlan::Aggregate(Aggregate::try_new(Arc::clone(input), keys, calls)?);
    let projection = Projection::try_new(columns(&aggregate.schema), Arc::new(by_length))?;
    Ok(Some(LogicalPlan::Projection(projection)))
}
