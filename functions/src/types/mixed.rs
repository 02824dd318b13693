//! Makes doubles of decimals that share a result with floats: in CASE, `coalesce`, UNION or VALUES.
//!
//! DataFusion would make decimals of the floats, and no decimal holds NaN or 1e300. A literal such as
//! `1.5` does not count as a float here, so `coalesce(price, 1.5)` stays exact.

use std::mem::take;
use std::sync::Arc;

use arrow::datatypes::DataType::{self, Float64};
use datafusion::common::{DFSchema, DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, Union, Values, cast};

use super::exact::Exact;

/// For values of which one is the result. Says whether any has changed.
pub(super) fn choice(values: &mut [&mut Expr], types: &[DataType]) -> bool {
    let mut typed = values.iter().zip(types);
    if !typed.any(|(value, kind)| kind.is_floating() && Exact::of(value).is_none()) {
        return false;
    }
    let mut is_changed = false;
    for (value, _) in values.iter_mut().zip(types).filter(|(_, kind)| kind.is_decimal()) {
        **value = cast(take(*value), Float64);
        is_changed = true;
    }
    is_changed
}

/// Says whether `union` has changed.
pub(super) fn union(union: &mut Union) -> Result<bool> {
    let mut is_changed = false;
    for index in 0..union.schema.fields().len() {
        let has_float = union.inputs.iter().any(|input| gives_floats(input, index));
        let is_decimal = |input: &LogicalPlan| has_type(input, index, DataType::is_decimal);
        if !has_float || !union.inputs.iter().any(|input| is_decimal(input)) {
            continue;
        }
        for input in union.inputs.iter_mut().filter(|input| is_decimal(input)) {
            let mut columns: Vec<_> = input.schema().iter().map(Expr::from).collect();
            let (table, name) = columns[index].qualified_name();
            columns[index] = cast(take(&mut columns[index]), Float64).alias_qualified(table, name);
            let projection = Projection::try_new(columns, Arc::clone(input))?;
            *input = Arc::new(LogicalPlan::Projection(projection));
        }
        union.schema = with_double(&union.schema, index)?;
        is_changed = true;
    }
    Ok(is_changed)
}

fn has_type(plan: &LogicalPlan, index: usize, test: fn(&DataType) -> bool) -> bool {
    plan.schema().fields().get(index).is_some_and(|field| test(field.data_type()))
}

/// Whether a column of `plan` has floats other than literals that a decimal can hold.
fn gives_floats(plan: &LogicalPlan, index: usize) -> bool {
    if !has_type(plan, index, DataType::is_floating) {
        return false;
    }
    match plan {
        LogicalPlan::Projection(projection) => {
            Exact::of(&projection.expr[index].clone().unalias()).is_none()
        }
        LogicalPlan::Union(union) => union.inputs.iter().any(|input| gives_floats(input, index)),
        _ => true,
    }
}

/// The planner has cast each cell to its column's type. Where a long literal made that a decimal which
/// a double in the column does not fit, the column becomes a double. Says whether any has.
pub(super) fn values(values: &mut Values) -> Result<bool> {
    let mut is_changed = false;
    for index in 0..values.schema.fields().len() {
        if !values.schema.field(index).data_type().is_decimal() {
            continue;
        }
        let cells = || values.values.iter().filter_map(|row| row.get(index));
        if !cells().any(is_unfit_double) || !cells().any(is_long_literal) {
            continue;
        }
        for cell in values.values.iter_mut().filter_map(|row| row.get_mut(index)) {
            let written = match take(cell) {
                Expr::Cast(outer) => *outer.expr,
                other => other,
            };
            *cell = cast(written, Float64);
        }
        values.schema = with_double(&values.schema, index)?;
        is_changed = true;
    }
    Ok(is_changed)
}

fn is_unfit_double(cell: &Expr) -> bool {
    let Expr::Cast(outer) = cell else { return false };
    match &*outer.expr {
        Expr::Literal(value, _) if value.data_type() == Float64 => {
            value.cast_to(outer.field.data_type()).is_err()
        }
        Expr::Cast(inner) => inner.field.data_type().is_floating(),
        _ => false,
    }
}

fn is_long_literal(cell: &Expr) -> bool {
    let Expr::Cast(outer) = cell else { return false };
    Exact::of(cell).is_some() || is_long_literal(&outer.expr)
}

fn with_double(schema: &DFSchema, index: usize) -> Result<DFSchemaRef> {
    let mut fields: Vec<_> =
        schema.iter().map(|(table, field)| (table.cloned(), Arc::clone(field))).collect();
    fields[index].1 = Arc::new(schema.field(index).as_ref().clone().with_data_type(Float64));
    Ok(Arc::new(DFSchema::new_with_metadata(fields, schema.metadata().clone())?))
}
