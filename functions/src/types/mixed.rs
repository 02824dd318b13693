//! Makes doubles of a VALUES column that has both long literals and floats that no decimal holds.
//!
//! A long literal is a decimal here, so DataFusion would make decimals of NaN or 1e300 beside it.

use std::mem::take;
use std::sync::Arc;

use arrow::datatypes::DataType::Float64;
use datafusion::common::{DFSchema, DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, Values, cast};

use super::exact::Exact;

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
