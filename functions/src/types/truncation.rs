//! Lets `date_trunc` reach the year 9999.
//!
//! DataFusion's function goes through nanoseconds, whatever the unit. The calendar repeats every 400
//! years, weekdays included. So a far value is moved near by such cycles, truncated, and moved back.

use arrow::array::{Array, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::compute::kernels::numeric::{add, sub};
use arrow::datatypes::{DataType, Int64Type, TimeUnit};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF};

const CYCLE_SECONDS: i64 = 146_097 * 24 * 60 * 60;

pub(super) fn truncate(original: &ScalarUDF, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
    let cycle = call.args.get(1).and_then(|moments| cycle_of(&moments.data_type()));
    match (original.invoke_with_args(call.clone()), cycle) {
        (Err(_), Some(cycle)) => truncate_far(original, call, cycle),
        (result, _) => result,
    }
}

/// The length of a cycle in the unit of `kind`. Nanoseconds need none, and summer time follows none.
fn cycle_of(kind: &DataType) -> Option<i64> {
    let DataType::Timestamp(unit, zone) = kind else { return None };
    let is_fixed = |zone: &str| matches!(zone, "UTC" | "Etc/UTC") || zone.starts_with(['+', '-']);
    match unit {
        _ if !zone.as_deref().is_none_or(is_fixed) => None,
        TimeUnit::Second => Some(CYCLE_SECONDS),
        TimeUnit::Millisecond => Some(CYCLE_SECONDS * 1_000),
        TimeUnit::Microsecond => Some(CYCLE_SECONDS * 1_000_000),
        TimeUnit::Nanosecond => None,
    }
}

fn truncate_far(
    original: &ScalarUDF,
    mut call: ScalarFunctionArgs,
    cycle: i64,
) -> Result<ColumnarValue> {
    let is_scalar = matches!(call.args[1], ColumnarValue::Scalar(_));
    let moments = call.args[1].to_array(1)?;
    let ticks = cast(&moments, &DataType::Int64)?;
    // This brings each within 200 years of 1970.
    let whole_cycles = |ticks: i64| (ticks / (cycle / 2) + ticks.signum()) / 2;
    let shift = |ticks: i64| whole_cycles(ticks).saturating_mul(cycle);
    let shifts: Int64Array = ticks.as_primitive::<Int64Type>().unary(shift);
    call.args[1] = cast(&sub(&ticks, &shifts)?, moments.data_type())?.into();
    let near = original.invoke_with_args(call)?.into_array(moments.len())?;
    let far = cast(&add(&cast(&near, &DataType::Int64)?, &shifts)?, moments.data_type())?;
    match is_scalar {
        true => Ok(ScalarValue::try_from_array(&far, 0)?.into()),
        false => Ok(far.into()),
    }
}
