//! Compares intervals by their length, and multiplies them.
//!
//! Arrow compares an interval's months, then its days, then the rest, so 30 hours would be less than a
//! day. Here a day counts 24 hours and a month 30 days, as in Postgres and DuckDB. The difference of two
//! timestamps is what Arrow calls a duration. A *span* is either of the two.

use std::mem::take;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, IntervalMonthDayNanoArray};
use arrow::compute::{self, kernels::numeric};
use arrow::datatypes::{
    DataType, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, TimeUnit,
};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, ColumnarValue, Expr, Operator, cast};
use datafusion::physical_expr_common::datum::apply;

use crate::kernel::{Kernel, map_array};

pub(super) const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
const LENGTH_TYPE: DataType = DataType::Decimal128(38, 0);
const NANOS_PER_DAY: i64 = 86_400_000_000_000;
const DAYS_PER_MONTH: i128 = 30;

pub(super) static KERNELS: [&Kernel; 5] = [&LENGTH, &MULTIPLY, &DIVIDE, &SHORTEST, &LONGEST];

/// In nanoseconds.
pub(super) static LENGTH: Kernel = Kernel {
    name: "interval_length",
    result_type: |types| matches!(types, [only] if is_span(only)).then_some(LENGTH_TYPE),
    run: |args| map_array(&args[0], lengths),
    is_strict: true,
};

static MULTIPLY: Kernel = Kernel {
    name: "interval_multiply",
    result_type: |types| {
        matches!(types, [INTERVAL, DataType::Int64 | DataType::Float64]).then_some(INTERVAL)
    },
    run: |args| apply(&args[0], &args[1], numeric::mul),
    is_strict: true,
};

static DIVIDE: Kernel = Kernel {
    name: "interval_divide",
    result_type: |types| matches!(types, [INTERVAL, DataType::Float64]).then_some(INTERVAL),
    run: |args| apply(&args[0], &args[1], numeric::div),
    is_strict: true,
};

pub(super) static SHORTEST: Kernel = Kernel {
    name: "interval_least",
    result_type: all_intervals,
    run: |args| choose(args, |row| row.min_by_key(|interval| length(*interval))),
    is_strict: false,
};

pub(super) static LONGEST: Kernel = Kernel {
    name: "interval_greatest",
    result_type: all_intervals,
    run: |args| choose(args, |row| row.max_by_key(|interval| length(*interval))),
    is_strict: false,
};

fn all_intervals(types: &[DataType]) -> Option<DataType> {
    types.iter().all(|kind| *kind == INTERVAL).then_some(INTERVAL)
}

pub(super) fn is_span(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Interval(_) | DataType::Duration(_))
}

/// In nanoseconds.
pub(super) fn length(interval: IntervalMonthDayNano) -> i128 {
    let days = i128::from(interval.months) * DAYS_PER_MONTH + i128::from(interval.days);
    days * i128::from(NANOS_PER_DAY) + i128::from(interval.nanoseconds)
}

fn lengths(spans: &ArrayRef) -> Result<ArrayRef> {
    let lengths: Decimal128Array = if let DataType::Duration(unit) = spans.data_type() {
        let nanos_per_unit = match unit {
            TimeUnit::Second => 1_000_000_000,
            TimeUnit::Millisecond => 1_000_000,
            TimeUnit::Microsecond => 1_000,
            TimeUnit::Nanosecond => 1,
        };
        let counts = compute::cast(spans, &DataType::Int64)?;
        counts.as_primitive::<Int64Type>().unary(|count| i128::from(count) * nanos_per_unit)
    } else {
        compute::cast(spans, &INTERVAL)?.as_primitive::<IntervalMonthDayNanoType>().unary(length)
    };
    Ok(Arc::new(lengths.with_data_type(LENGTH_TYPE)))
}

type Row<'a> = &'a mut dyn Iterator<Item = IntervalMonthDayNano>;

/// Has `pick` choose among the intervals of each row that are not NULL.
fn choose(
    args: &[ColumnarValue],
    pick: fn(Row<'_>) -> Option<IntervalMonthDayNano>,
) -> Result<ColumnarValue> {
    let arrays = ColumnarValue::values_to_arrays(args)?;
    let rows = arrays.first().map_or(0, |array| array.len());
    let mut columns: Vec<_> = arrays
        .iter()
        .map(|array| array.as_primitive::<IntervalMonthDayNanoType>().iter())
        .collect();
    let next_row = |_| pick(&mut columns.iter_mut().filter_map(|column| column.next().flatten()));
    let chosen: IntervalMonthDayNanoArray = (0..rows).map(next_row).collect();
    if args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_))) {
        return ScalarValue::try_from_array(&chosen, 0).map(ColumnarValue::Scalar);
    }
    Ok(ColumnarValue::Array(Arc::new(chosen)))
}

/// Whether these are spans that Arrow would compare wrongly. Text among them is read as an interval.
pub(super) fn need_lengths(types: &[DataType]) -> bool {
    let Some(first) = types.iter().find(|kind| is_span(kind)) else { return false };
    let is_like_first = |kind: &DataType| kind == first || kind.is_null();
    let are_one_duration =
        matches!(first, DataType::Duration(_)) && types.iter().all(is_like_first);
    !are_one_duration
        && types.iter().all(|kind| is_span(kind) || kind.is_null() || kind.is_string())
}

/// Replaces compared spans by their lengths. Says whether it has.
pub(super) fn align(values: &mut [&mut Expr], types: &[DataType]) -> bool {
    if !need_lengths(types) {
        return false;
    }
    for (value, kind) in values.iter_mut().zip(types) {
        let span = if is_span(kind) { take(*value) } else { cast(take(*value), INTERVAL) };
        **value = LENGTH.call(vec![span]);
    }
    true
}

/// A span times a number, or divided by it.
pub(super) fn scale(span: Expr, op: Operator, number: Expr, number_type: &DataType) -> Expr {
    let (kernel, number_type) = match op {
        Operator::Divide => (&DIVIDE, DataType::Float64),
        _ if number_type.is_integer() => (&MULTIPLY, DataType::Int64),
        _ => (&MULTIPLY, DataType::Float64),
    };
    kernel.call(vec![cast(span, INTERVAL), cast(number, number_type)])
}

/// Whether the form of a span shows that it has no part of a day.
pub(super) fn is_whole_days(span: &Expr) -> bool {
    match span {
        Expr::Literal(value, _) => match value.cast_to(&INTERVAL) {
            Ok(ScalarValue::IntervalMonthDayNano(interval)) => {
                interval.is_none_or(|interval| interval.nanoseconds % NANOS_PER_DAY == 0)
            }
            _ => false,
        },
        Expr::Cast(cast) => is_whole_days(&cast.expr),
        Expr::Negative(operand) => is_whole_days(operand),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus | Operator::Minus, right }) => {
            is_whole_days(right) && is_whole_days(left)
        }
        Expr::Case(case) => {
            let results = case.when_then_expr.iter().map(|(_, result)| result);
            results.chain(&case.else_expr).all(|result| is_whole_days(result))
        }
        Expr::ScalarFunction(call) if call.name() == MULTIPLY.name => match &call.args[..] {
            [span, Expr::Cast(factor)] => {
                factor.field.data_type().is_integer() && is_whole_days(span)
            }
            _ => false,
        },
        _ => false,
    }
}
