//! Tells whether an expression can fail on some value of its input's types.
//!
//! `runtime_filters` asks, since a filter can leave behind values that the query never really has,
//! such as the sum of part of a group. A wrong "yes" costs only a filter.

use datafusion::arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr, Literal};
use datafusion::physical_expr::{HigherOrderFunctionExpr, PhysicalExpr, ScalarFunctionExpr};

use crate::plan::Expr;

pub(super) fn can_fail(expr: &Expr, input: &Schema) -> bool {
    expr.exists(|part| fails_itself(part, input)).unwrap_or(true)
}

/// As [`can_fail`], but overflow does not count, or no key such as `week + 52` could ever be computed early.
pub fn may_refuse_a_value(expr: &Expr, input: &Schema) -> bool {
    let is_picky = |part: &Expr| {
        let only_overflows =
            match (part.downcast_ref::<ScalarFunctionExpr>(), part.downcast_ref::<BinaryExpr>()) {
                (Some(call), _) => flightx_functions::only_overflows(call.name()),
                (_, Some(binary)) => !matches!(binary.op(), Operator::Divide | Operator::Modulo),
                _ => false,
            };
        Ok(!only_overflows && fails_itself(part, input)?)
    };
    expr.exists(is_picky).unwrap_or(true)
}

fn fails_itself(expr: &Expr, input: &Schema) -> Result<bool> {
    if let Some(cast) = expr.downcast_ref::<CastExpr>() {
        return Ok(!always_fits(&cast.expr().data_type(input)?, cast.cast_type()));
    }
    if let Some(binary) = expr.downcast_ref::<BinaryExpr>() {
        return operator_can_fail(binary, input);
    }
    // Integer arithmetic that can overflow is among the functions.
    Ok(expr.is::<ScalarFunctionExpr>() || expr.is::<HigherOrderFunctionExpr>())
}

fn operator_can_fail(binary: &BinaryExpr, input: &Schema) -> Result<bool> {
    if !binary.op().is_numerical_operators() {
        return Ok(false);
    }
    let divides = matches!(binary.op(), Operator::Divide | Operator::Modulo);
    if divides && !binary.right().is::<Literal>() {
        return Ok(true);
    }
    let last_operand = binary.right().data_type(input)?;
    if last_operand.is_integer() || last_operand.is_floating() {
        return Ok(false);
    }
    // A decimal result has all the digits that it can need, unless that would be too many.
    Ok(!matches!(binary.data_type(input)?, DataType::Decimal128(..DECIMAL128_MAX_PRECISION, _)))
}

fn always_fits(from: &DataType, to: &DataType) -> bool {
    if from == to || from.is_null() {
        return true;
    }
    if to.is_string() {
        return from.is_string() || from.is_numeric();
    }
    if to.is_floating() {
        return from.is_numeric();
    }
    if from.is_integer() && to.is_integer() {
        let keeps_sign = to.is_signed_integer() || from.is_unsigned_integer();
        return keeps_sign && from.primitive_width() < to.primitive_width();
    }
    match (digits(from), digits(to)) {
        (Some(from), Some(room)) if to.is_decimal() => {
            from.whole <= room.whole && from.scale <= room.scale
        }
        _ => false,
    }
}

/// The most digits that a type has on either side of the point.
struct Digits {
    whole: i16,
    scale: i16,
}

fn digits(data_type: &DataType) -> Option<Digits> {
    use DataType::*;
    let (precision, scale) = match *data_type {
        Int8 | UInt8 => (3, 0),
        Int16 | UInt16 => (5, 0),
        Int32 | UInt32 => (10, 0),
        Int64 => (19, 0),
        UInt64 => (20, 0),
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => (precision.into(), scale.into()),
        _ => return None,
    };
    Some(Digits { whole: precision - scale, scale })
}
