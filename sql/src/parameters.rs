//! A statement's parameters: their types before it runs, and their values when it does.
//!
//! The parser has already turned each `?` into `$1`, `$2` and so on. Values are bound to the plan, and
//! never pasted into the text.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::logical_expr::{Cast, Expr, LogicalPlan, Projection, TryCast, WriteOp, cast};
use flightx_exchange::internal::plain_schema;

/// The highest `$n`. Values are bound by position, so one that is skipped still takes a value.
fn count(plan: &LogicalPlan) -> Result<usize> {
    plan.get_parameter_names()?.iter().try_fold(0, |count, name| {
        let position = name.strip_prefix('$').and_then(|digits| digits.parse::<u16>().ok());
        let position = position.filter(|position| *position > 0).ok_or_else(|| {
            DataFusionError::Plan(format!(
                "a parameter is ?, or $1 to ${}, and not {name}",
                u16::MAX
            ))
        })?;
        Ok(count.max(position.into()))
    })
}

/// `analyzed` is the same plan with its casts, where a parameter that DataFusion could not type has been
/// cast to what its place needs. One whose type still cannot be told has the type Null.
pub fn parameter_schema(plan: &LogicalPlan, analyzed: &LogicalPlan) -> Result<Schema> {
    let mut types = plan.get_parameter_types()?;
    let mut needed = needed_types(analyzed)?;
    let fields = (1..=count(plan)?).map(|position| {
        let name = format!("${position}");
        let known = types.remove(&name).flatten().filter(|known| !known.is_null());
        let known = known.or_else(|| needed.remove(&name));
        Field::new(name, known.unwrap_or(DataType::Null), true)
    });
    Ok(Schema::clone(&plain_schema(&Schema::new(fields.collect::<Vec<_>>()))))
}

fn needed_types(plan: &LogicalPlan) -> Result<HashMap<String, DataType>> {
    let mut needed = HashMap::new();
    let mut note = |expr: &Expr| {
        if let Expr::Cast(Cast { expr, field }) | Expr::TryCast(TryCast { expr, field }) = expr
            && let Expr::Placeholder(parameter) = &**expr
        {
            needed.entry(parameter.id.clone()).or_insert_with(|| field.data_type().clone());
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(|node| node.apply_expressions(|expr| expr.apply(&mut note)))?;
    Ok(needed)
}

pub fn bind_parameters(plan: LogicalPlan, values: &[ScalarValue]) -> Result<LogicalPlan> {
    match (count(&plan)?, values.len()) {
        (0, 0) => Ok(plan),
        (wanted, given) if wanted == given => {
            let mut types = plan.get_parameter_types()?;
            let fitted = (1..).zip(values).map(|(position, value)| {
                in_unit_of(types.remove(&format!("${position}")).flatten(), value)
            });
            with_column_casts(plan)?.with_param_values(fitted.collect::<Vec<_>>())
        }
        (wanted, given) => {
            let plural = if wanted == 1 { "" } else { "s" };
            Err(DataFusionError::Plan(format!(
                "the statement has {wanted} parameter{plural}, but is bound to {given}"
            )))
        }
    }
}

/// DataFusion compares no two times of day in different units. A value that would lose digits stays as it is.
fn in_unit_of(place: Option<DataType>, value: &ScalarValue) -> ScalarValue {
    let is_time = |it: &DataType| matches!(it, DataType::Time32(_) | DataType::Time64(_));
    let own = value.data_type();
    let fitted = place.filter(|place| is_time(place) && is_time(&own));
    let fitted = fitted.and_then(|place| value.cast_to(&place).ok());
    let is_exact = |fitted: &ScalarValue| fitted.cast_to(&own).is_ok_and(|back| back == *value);
    fitted.filter(is_exact).unwrap_or_else(|| value.clone())
}

/// DataFusion assumes that a parameter of INSERT or UPDATE has its column's type, and so plans no
/// cast. The value that a client binds has a type of its own.
fn with_column_casts(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    if let LogicalPlan::Dml(change) = &mut plan
        && matches!(change.op, WriteOp::Insert(_) | WriteOp::Update)
        && let LogicalPlan::Projection(Projection { expr, input, schema, .. }) = &*change.input
    {
        let values = expr.iter().zip(schema.iter()).map(|(value, (table, column))| {
            let value = cast(value.clone().unalias(), column.data_type().clone());
            value.alias_qualified(table.cloned(), column.name())
        });
        let typed = Projection::try_new(values.collect(), Arc::clone(input))?;
        change.input = Arc::new(LogicalPlan::Projection(typed));
    }
    Ok(plan)
}
