//! Where decimals, floats and number literals meet.
//!
//! A literal such as `1.1` is a double alone, but takes the kind of what it meets: it is exact beside
//! a decimal, and a float when compared with a float. A decimal that is compared with a real float or
//! double becomes one, since no decimal can hold NaN or 1e300.

use std::mem::take;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, Operator, TryCast, cast, lit};

use super::exact::{DOUBLE_DIGITS, Exact};

const MAX_DIGITS: i16 = 38;
/// The digits before the point that a product must have room for, if it cannot have all it may need.
const PRODUCT_WHOLE_DIGITS: i16 = 18;
/// The digits after the point that Arrow's quotient has beyond those of the dividend.
const QUOTIENT_EXTRA_SCALE: i16 = 4;
/// A quotient gives up its extra digits for room before the point, but only down to this scale.
const QUOTIENT_SCALE: i16 = 18;
/// Names the target of a cast that made a literal exact, to tell it from a cast that the user wrote.
const EXACT_LITERAL: &str = "exact literal";

/// The digits of a decimal type on either side of the point.
#[derive(Clone, Copy)]
struct Digits {
    whole: i16,
    scale: i16,
}

impl Digits {
    fn of(data_type: &DataType) -> Option<Self> {
        use DataType::{Decimal32, Decimal64, Decimal128, Decimal256};
        let (Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale)) = *data_type
        else {
            return None;
        };
        let scale = i16::from(scale);
        Some(Self { whole: i16::from(precision) - scale, scale })
    }
}

/// Gives compared numbers types that lose nothing when coerced. Says whether any has changed.
pub(super) fn align(values: &mut [&mut Expr], types: &[DataType]) -> bool {
    let is_affected = |kind: &DataType| kind.is_decimal() || *kind == DataType::Float32;
    let has_float = types.iter().any(DataType::is_floating);
    if !has_float || !types.iter().any(is_affected) {
        return false;
    }
    let literal = |(value, kind): (&&mut Expr, &DataType)| {
        if kind.is_integer() { None } else { Exact::of(value) }
    };
    let literals: Vec<_> = values.iter().zip(types).map(literal).collect();
    let computed = types.iter().zip(&literals).filter(|(_, literal)| literal.is_none());
    let floats = computed.map(|(kind, _)| kind).filter(|kind| kind.is_floating());
    let widest_float = floats.max_by_key(|kind| kind.primitive_width());
    let decimal = types.iter().find_map(Digits::of);

    let mut is_changed = false;
    for ((value, kind), literal) in values.iter_mut().zip(types).zip(literals) {
        let aligned = match (widest_float, literal) {
            (Some(DataType::Float32), Some(literal)) => literal.to_f32().map(lit),
            (Some(DataType::Float32), None) if kind.is_decimal() => {
                Some(cast(take(*value), DataType::Float32))
            }
            (Some(_), _) if kind.is_decimal() => Some(cast(take(*value), DataType::Float64)),
            (None, Some(literal)) => decimal.map(|other| compared_literal(literal, other)),
            _ => None,
        };
        if let Some(aligned) = aligned {
            **value = aligned;
            is_changed = true;
        }
    }
    is_changed
}

/// The literal as a decimal: one of 76 digits, if 38 may not hold both it and the other value.
fn compared_literal(literal: Exact, other: Digits) -> Expr {
    let whole = other.whole.max(literal.whole_digits().into());
    let scale = other.scale.max(literal.scale.into());
    let decimal = lit(literal.to_decimal());
    match whole + scale > MAX_DIGITS {
        true => cast(decimal, DataType::Decimal256(literal.precision(), literal.scale as i8)),
        false => decimal,
    }
}

/// Makes `operand` a decimal, if it is a double's literal and `op` joins it with a decimal.
pub(super) fn make_exact(operand: &mut Expr, op: Operator, other: &DataType) {
    let Some(other) = Digits::of(other) else { return };
    let Some(literal) = Exact::of(operand).and_then(|literal| literal.with_scale(1)) else {
        return;
    };
    let own_whole = i16::from(literal.whole_digits());
    let own_scale = i16::from(literal.scale);
    let (whole, scale) = match op {
        Operator::Multiply => (other.whole + own_whole, other.scale + own_scale),
        _ => (other.whole.max(own_whole), other.scale.max(own_scale)),
    };
    // Where a decimal would soon overflow, a double serves better.
    if whole.min(PRODUCT_WHOLE_DIGITS).max(own_whole) + scale > MAX_DIGITS {
        return;
    }
    let target = Field::new(EXACT_LITERAL, literal.to_decimal().data_type(), true);
    *operand = Expr::Cast(Cast::new_from_field(Box::new(take(operand)), Arc::new(target)));
}

/// Makes a double of a number that is a decimal because of a literal, before it is divided.
///
/// A quotient of decimals has few digits, and `1.0 * a / b` is how people ask for all of them.
pub(super) fn make_inexact(operand: &mut Expr) {
    if has_exact_literal(operand) {
        *operand = cast(take(operand), DataType::Float64);
    }
}

fn has_exact_literal(expr: &Expr) -> bool {
    let passes_on = |name: &str, args: &[Expr]| {
        let keeps_type = ["sum", "min", "max", "abs", "round", "coalesce", "nullif"];
        keeps_type.contains(&name) && args.iter().any(has_exact_literal)
    };
    match expr {
        Expr::Cast(cast) => cast.field.name() == EXACT_LITERAL || is_long_fraction(expr, cast),
        Expr::Negative(operand) => has_exact_literal(operand),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            op.is_numerical_operators() && (has_exact_literal(right) || has_exact_literal(left))
        }
        Expr::Case(case) => {
            let results = case.when_then_expr.iter().map(|(_, result)| result);
            results.chain(&case.else_expr).any(|result| has_exact_literal(result))
        }
        Expr::ScalarFunction(call) => passes_on(call.name(), &call.args),
        Expr::AggregateFunction(call) => passes_on(call.func.name(), &call.params.args),
        Expr::WindowFunction(call) => passes_on(call.fun.name(), &call.params.args),
        _ => false,
    }
}

/// Whether `literals` has made this cast, of a number with a point and too many digits for a double.
fn is_long_fraction(expr: &Expr, cast: &Cast) -> bool {
    Exact::of(expr).is_some_and(|number| {
        let DataType::Decimal128(precision, scale) = *cast.field.data_type() else { return false };
        scale > 0 && precision > DOUBLE_DIGITS && precision == number.precision()
    })
}

/// Whether a product of these decimals has so many digits after the point that it would soon overflow.
pub(super) fn product_is_cramped(left: &DataType, right: &DataType) -> bool {
    let Some((left, right)) = Digits::of(left).zip(Digits::of(right)) else { return false };
    (left.whole + right.whole).min(PRODUCT_WHOLE_DIGITS) + left.scale + right.scale > MAX_DIGITS
}

/// The type for a quotient, if Arrow's would have less room before the point than the dividend has.
pub(super) fn roomy_quotient(dividend: &DataType, divisor: &DataType) -> Option<DataType> {
    let is_exact = divisor.is_integer() || divisor.is_decimal();
    if !is_exact || !matches!(dividend, DataType::Decimal128(..)) {
        return None;
    }
    let Digits { whole, scale } = Digits::of(dividend)?;
    let roomy_scale = (MAX_DIGITS - whole).max(QUOTIENT_SCALE);
    let is_needed = roomy_scale < scale + QUOTIENT_EXTRA_SCALE;
    is_needed.then_some(DataType::Decimal128(MAX_DIGITS as u8, roomy_scale as i8))
}

/// An integer or a decimal as a decimal of 76 digits.
pub(super) fn widened(operand: Expr, data_type: &DataType) -> Expr {
    let scale = Digits::of(data_type).map_or(0, |digits| digits.scale);
    cast(operand, DataType::Decimal256(76, scale as i8))
}

/// Has a cast of a literal start from the number as written. Says whether `expr` has changed.
pub(super) fn cast_exactly(expr: &mut Expr) -> bool {
    let (Expr::Cast(Cast { expr: operand, field })
    | Expr::TryCast(TryCast { expr: operand, field })) = expr
    else {
        return false;
    };
    let exact = match (field.data_type(), &**operand) {
        (_, Expr::Literal(value, _)) if !value.data_type().is_floating() => None,
        (target, _) if target.is_decimal() => Exact::of(operand).map(Exact::to_decimal),
        // Arrow's cast of a long decimal can miss the nearest double.
        (DataType::Float64, Expr::Cast(_)) => {
            Exact::of(operand).and_then(Exact::to_f64).map(Into::into)
        }
        _ => None,
    };
    let Some(exact) = exact else { return false };
    **operand = lit(exact);
    true
}
