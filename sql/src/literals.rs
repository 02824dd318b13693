//! Gives a wider type to each literal that DataFusion's type for it cannot hold.
//!
//! A number with more digits than a double or a BIGINT keeps becomes a DECIMAL. A TIMESTAMP counts
//! nanoseconds, which end in 2262. If a statement writes one beyond that, all its TIMESTAMPs count
//! microseconds instead, so that they still have a common type in VALUES, UNION or CASE.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    CastKind, DataType, ExactNumberInfo, Expr, Statement, UnaryOperator, Value,
};

use flightx_functions::{DOUBLE_DIGITS, Exact, is_far};

use crate::walk::{Pass, walk};

pub(crate) fn widen_literals(statement: &mut Statement) -> Result<()> {
    let mut literals = Literals { has_far_timestamp: false };
    walk(statement, &mut literals)?;
    if literals.has_far_timestamp {
        walk(statement, &mut ToMicroseconds)?;
    }
    Ok(())
}

struct Literals {
    has_far_timestamp: bool,
}

impl Pass for Literals {
    fn enter_expr(&mut self, expr: &mut Expr) -> Result<()> {
        if let Some(decimal) = long_number(expr) {
            *expr = decimal;
        } else if unstated_precision(expr).is_some() {
            self.has_far_timestamp |= text(expr).is_some_and(is_far);
        }
        Ok(())
    }
}

struct ToMicroseconds;

impl Pass for ToMicroseconds {
    fn enter_expr(&mut self, expr: &mut Expr) -> Result<()> {
        if let Some(precision) = unstated_precision(expr) {
            *precision = Some(6);
        }
        Ok(())
    }
}

/// The place for the precision, in a cast or a literal of plain TIMESTAMP or TIMESTAMPTZ.
fn unstated_precision(expr: &mut Expr) -> Option<&mut Option<u64>> {
    let data_type = match expr {
        Expr::Cast { data_type, .. } => data_type,
        Expr::TypedString(literal) => &mut literal.data_type,
        _ => return None,
    };
    match data_type {
        DataType::Timestamp(precision @ None, _) => Some(precision),
        _ => None,
    }
}

/// The string within any casts and brackets.
fn text(mut expr: &Expr) -> Option<&str> {
    while let Expr::Cast { expr: inner, .. } | Expr::Nested(inner) = expr {
        expr = inner;
    }
    let value = match expr {
        Expr::Value(value) => value,
        Expr::TypedString(literal) => &literal.value,
        _ => return None,
    };
    match &value.value {
        Value::SingleQuotedString(text) => Some(text),
        _ => None,
    }
}

/// A cast from text to DECIMAL, for a number that would otherwise lose digits.
fn long_number(expr: &Expr) -> Option<Expr> {
    let (sign, unsigned) = match expr {
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } => ("-", &**expr),
        _ => ("", expr),
    };
    let Expr::Value(literal) = unsigned else { return None };
    let Value::Number(digits, _) = &literal.value else { return None };
    if digits.len() <= DOUBLE_DIGITS.into() {
        return None;
    }
    let text = format!("{sign}{}", digits.replace('_', ""));
    let exact = Exact::parse(&text)?;
    let is_kept = match text.contains('.') {
        true => Exact::parse(&text.parse::<f64>().ok()?.to_string()) == Some(exact),
        false => text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok(),
    };
    if is_kept {
        return None;
    }
    let size = ExactNumberInfo::PrecisionAndScale(exact.precision().into(), exact.scale.into());
    Some(Expr::Cast {
        kind: CastKind::Cast,
        expr: Box::new(Expr::Value(Value::SingleQuotedString(text).with_span(literal.span))),
        data_type: DataType::Decimal(size),
        format: None,
    })
}
