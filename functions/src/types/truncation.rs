//! Lets `date_trunc` reach the year 9999.
//!
//! DataFusion's function goes through nanoseconds, whatever the unit. The calendar repeats every 400
//! years, weekdays included. So a far value is moved near by such cycles, truncated, and moved back.

use std::sync::Arc;

use arrow::array::{Array, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::compute::kernels::numeric::{add, sub};
use arrow::datatypes::{DataType, FieldRef, Int64Type, TimeUnit};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::preimage::PreimageResult;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::sort_properties::{ExprProperties, SortProperties};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature,
};

const CYCLE_SECONDS: i64 = 146_097 * 24 * 60 * 60;

pub(super) fn date_trunc() -> Arc<ScalarUDF> {
    let original = datafusion::functions::datetime::date_trunc();
    Arc::new(ScalarUDF::new_from_impl(DateTrunc { original }))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct DateTrunc {
    original: Arc<ScalarUDF>,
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

impl DateTrunc {
    fn truncate_far(&self, mut call: ScalarFunctionArgs, cycle: i64) -> Result<ColumnarValue> {
        let is_scalar = matches!(call.args[1], ColumnarValue::Scalar(_));
        let moments = call.args[1].to_array(1)?;
        let ticks = cast(&moments, &DataType::Int64)?;
        // This brings each within 200 years of 1970.
        let whole_cycles = |ticks: i64| (ticks / (cycle / 2) + ticks.signum()) / 2;
        let shift = |ticks: i64| whole_cycles(ticks).saturating_mul(cycle);
        let shifts: Int64Array = ticks.as_primitive::<Int64Type>().unary(shift);
        call.args[1] = cast(&sub(&ticks, &shifts)?, moments.data_type())?.into();
        let near = self.original.invoke_with_args(call)?.into_array(moments.len())?;
        let far = cast(&add(&cast(&near, &DataType::Int64)?, &shifts)?, moments.data_type())?;
        match is_scalar {
            true => Ok(ScalarValue::try_from_array(&far, 0)?.into()),
            false => Ok(far.into()),
        }
    }
}

impl ScalarUDFImpl for DateTrunc {
    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let cycle = call.args.get(1).and_then(|moments| cycle_of(&moments.data_type()));
        match (self.original.invoke_with_args(call.clone()), cycle) {
            (Err(_), Some(cycle)) => self.truncate_far(call, cycle),
            (result, _) => result,
        }
    }

    fn name(&self) -> &str {
        self.original.name()
    }

    fn aliases(&self) -> &[String] {
        self.original.aliases()
    }

    fn signature(&self) -> &Signature {
        self.original.signature()
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.original.documentation()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.original.return_type(types)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        self.original.return_field_from_args(args)
    }

    fn preimage(
        &self,
        args: &[Expr],
        literal: &Expr,
        context: &SimplifyContext,
    ) -> Result<PreimageResult> {
        self.original.preimage(args, literal, context)
    }

    fn output_ordering(&self, inputs: &[ExprProperties]) -> Result<SortProperties> {
        self.original.output_ordering(inputs)
    }
}
