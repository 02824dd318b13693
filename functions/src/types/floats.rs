//! Makes all NaNs one value above infinity, and lets the two zeros tie in a sort.
//!
//! Arrow orders floats by their bits, so a NaN with its sign bit set is below every number, and -0.0 is
//! below 0.0. Floats therefore pass through a function before they are compared or sorted. A column
//! that is compared with fixed numbers stays bare, so that scans can still skip by its bounds.

use std::mem::take;
use std::sync::Arc;

use arrow::array::{ArrayRef, ArrowNativeTypeOp, AsArray};
use arrow::compute;
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, ColumnarValue, Expr, ExprSchemable, Operator, lit};

use super::exact::Exact;
use crate::kernel::{Kernel, map_array};

pub(super) static KERNELS: [&Kernel; 3] = [&ONE_NAN, &SORT_KEY, &NULL_IF];

/// Changes nothing but the bits of NaNs.
pub(super) static ONE_NAN: Kernel = Kernel {
    name: "float_one_nan",
    result_type: same_float,
    run: |args| map_array(&args[0], |floats| normalize(floats, false)),
    is_strict: true,
};

/// Also turns -0.0 into 0.0.
pub(super) static SORT_KEY: Kernel = Kernel {
    name: "float_sort_key",
    result_type: same_float,
    run: |args| map_array(&args[0], |floats| normalize(floats, true)),
    is_strict: true,
};

/// DataFusion's `nullif` tells the two zeros apart, so `x / nullif(v, 0)` could divide by -0.0.
static NULL_IF: Kernel = Kernel {
    name: "float_nullif",
    result_type: |types| matches!(types, [one, other] if one == other).then(|| types[0].clone()),
    run: null_if,
    is_strict: false,
};

fn null_if(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let arrays = ColumnarValue::values_to_arrays(args)?;
    let is_equal =
        compute::kernels::cmp::eq(&normalize(&arrays[0], true)?, &normalize(&arrays[1], true)?)?;
    let kept = compute::nullif(&arrays[0], &is_equal)?;
    match args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_))) {
        true => ScalarValue::try_from_array(&kept, 0).map(ColumnarValue::Scalar),
        false => Ok(ColumnarValue::Array(kept)),
    }
}

/// Replaces `nullif` of floats, whose types must have been coerced. Says whether it has.
pub(super) fn replace_nullif(expr: &mut Expr, schema: &DFSchema) -> bool {
    let Expr::ScalarFunction(call) = expr else { return false };
    let is_float = |arg: &Expr| arg.get_type(schema).is_ok_and(|kind| kind.is_floating());
    if call.name() != "nullif" || !call.args.iter().all(is_float) {
        return false;
    }
    call.func = NULL_IF.function();
    true
}

/// A view may be planned for floats that coercion then makes another kind of number.
fn same_float(types: &[DataType]) -> Option<DataType> {
    match types {
        [only] => Some(only.clone()),
        _ => None,
    }
}

fn normalize(floats: &ArrayRef, joins_zeros: bool) -> Result<ArrayRef> {
    Ok(match floats.data_type() {
        DataType::Float64 => {
            let normal = |value: f64| match value {
                _ if value.is_nan() => f64::NAN,
                _ if joins_zeros && value.is_zero() => 0.0,
                _ => value,
            };
            Arc::new(floats.as_primitive::<Float64Type>().unary::<_, Float64Type>(normal))
        }
        DataType::Float32 => {
            let normal = |value: f32| match value {
                _ if value.is_nan() => f32::NAN,
                _ if joins_zeros && value.is_zero() => 0.0,
                _ => value,
            };
            Arc::new(floats.as_primitive::<Float32Type>().unary::<_, Float32Type>(normal))
        }
        DataType::Float16 => {
            let wider = compute::cast(floats, &DataType::Float32)?;
            compute::cast(&normalize(&wider, joins_zeros)?, &DataType::Float16)?
        }
        _ => Arc::clone(floats),
    })
}

/// Whether `expr` is a literal, or made of literals, and not NaN.
pub(super) fn is_fixed(expr: &Expr) -> bool {
    match expr {
        Expr::Literal(value, _) => {
            let double = value.cast_to(&DataType::Float64);
            !matches!(double, Ok(ScalarValue::Float64(Some(number))) if number.is_nan())
        }
        Expr::Cast(cast) => is_fixed(&cast.expr),
        Expr::Negative(operand) => is_fixed(operand),
        _ => Exact::of(expr).is_some(),
    }
}

/// Passes `value` through `kernel`, if it is a float that may need it. Says whether it has.
pub(super) fn wrap(kernel: &'static Kernel, value: &mut Expr, data_type: &DataType) -> bool {
    let is_wrapped = matches!(value, Expr::ScalarFunction(call) if call.name() == kernel.name);
    if !data_type.is_floating() || is_wrapped || is_fixed(value) {
        return false;
    }
    *value = kernel.call(vec![take(value)]);
    true
}

/// For values that are compared with each other. Says whether any has changed.
pub(super) fn align(values: &mut [&mut Expr], types: &[DataType]) -> bool {
    let mut is_changed = false;
    for (value, data_type) in values.iter_mut().zip(types) {
        is_changed |= wrap(&ONE_NAN, value, data_type);
    }
    is_changed
}

/// Has a test such as `v > 5` count every NaN as greater. Says whether `test` has changed.
pub(super) fn order_against_fixed(test: &mut Expr, schema: &DFSchema) -> Result<bool> {
    let Expr::BinaryExpr(BinaryExpr { left, op, right }) = test else { return Ok(false) };
    let is_left_greater = match op {
        Operator::Gt | Operator::GtEq => true,
        Operator::Lt | Operator::LtEq => false,
        _ => return Ok(false),
    };
    let (value, nan_passes) = match (is_fixed(left), is_fixed(right)) {
        (false, true) => (&mut **left, is_left_greater),
        (true, false) => (&mut **right, !is_left_greater),
        _ => return Ok(false),
    };
    let Ok(data_type) = value.get_type(schema) else { return Ok(false) };
    let is_bare = data_type.is_floating() && matches!(value, Expr::Column(_));
    let column = match is_bare {
        true => value.clone(),
        false => return Ok(wrap(&ONE_NAN, value, &data_type)),
    };
    // Against NULL, the test is NULL for a NaN too.
    if is_null(left) || is_null(right) {
        return Ok(false);
    }
    // Only a NaN with its sign bit set is below this.
    let lowest = lit(ScalarValue::from(f64::NEG_INFINITY).cast_to(&data_type)?);
    *test = match nan_passes {
        true => take(test).or(column.lt(lowest)),
        false => take(test).and(column.gt_eq(lowest)),
    };
    Ok(true)
}

fn is_null(fixed: &Expr) -> bool {
    match fixed {
        Expr::Literal(value, _) => value.is_null(),
        Expr::Cast(cast) => is_null(&cast.expr),
        Expr::Negative(operand) => is_null(operand),
        _ => false,
    }
}
