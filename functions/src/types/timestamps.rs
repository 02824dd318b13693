//! Lets dates and timestamps of different units meet, also in the year 9999.
//!
//! DataFusion would convert them all to nanoseconds, which span only the years 1677 to 2262. Here they
//! meet as microseconds, which leaves a column of those as it is and so keeps its pruning. Only if one
//! may really have nanoseconds do the others become nanoseconds, and then they stop at the range's ends.

use std::mem::take;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType::{self, Date32, Date64, Timestamp};
use arrow::datatypes::TimeUnit::{Microsecond, Nanosecond};
use arrow::datatypes::{TimestampMicrosecondType, TimestampNanosecondType};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, cast};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use super::zones::DEFAULT_ZONE;
use crate::kernel::{Kernel, map_array};

pub(super) static CLAMP: Kernel = Kernel {
    name: "clamp_to_nanoseconds",
    result_type: |types| match types {
        [Timestamp(Microsecond, zone)] => Some(Timestamp(Nanosecond, zone.clone())),
        _ => None,
    },
    run: |args| map_array(&args[0], clamp),
    is_strict: true,
};

fn clamp(array: &ArrayRef) -> Result<ArrayRef> {
    let micros = array.as_primitive::<TimestampMicrosecondType>();
    let nanos = micros.unary::<_, TimestampNanosecondType>(|micros| micros.saturating_mul(1000));
    Ok(Arc::new(nanos.with_timezone_opt(micros.timezone())))
}

/// Whether `text` starts with a date that nanoseconds do not reach.
pub fn is_far(text: &str) -> bool {
    let text = text.trim_start();
    let has_year = matches!(text.as_bytes(), [b'0'..=b'9', _, _, _, b'-', ..]);
    has_year && !("1677-09-22".."2262-04-12").contains(&text)
}

/// Whether `expr` is such a date's literal, within any casts.
pub fn is_far_literal(mut expr: &Expr) -> bool {
    while let Expr::Cast(cast) = expr {
        expr = &cast.expr;
    }
    text(expr).is_some_and(is_far)
}

fn text(expr: &Expr) -> Option<&str> {
    expr.as_literal()?.try_as_str()?
}

/// Subtracts two dates as counts of days. Where DataFusion estimates a filter, it takes their difference
/// for a duration, and fails. Says whether `expr` has changed.
pub(super) fn subtract_days(expr: &mut Expr, schema: &DFSchema) -> bool {
    let Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) = expr else {
        return false;
    };
    let is_date = |value: &Expr| matches!(value.get_type(schema), Ok(Date32 | Date64));
    if !is_date(right) || !is_date(left) {
        return false;
    }
    for date in [left, right] {
        **date = cast(cast(cast(take(date), Date32), DataType::Int32), DataType::Int64);
    }
    true
}

/// Keeps nanoseconds out of `CAST(date_trunc('month', day) AS DATE)` and its like, whose type does not
/// show them. Says whether `expr` has changed.
pub(super) fn avoid_nanoseconds(expr: &mut Expr, schema: &DFSchema) -> bool {
    let mut source = match expr {
        Expr::Cast(outer)
            if matches!(
                outer.field.data_type(),
                Date32 | Date64 | Timestamp(Microsecond, None)
            ) =>
        {
            &mut *outer.expr
        }
        Expr::ScalarFunction(call) if call.name() == "date_part" && call.args.len() == 2 => {
            &mut call.args[1]
        }
        _ => return false,
    };
    while matches!(source, Expr::ScalarFunction(call) if call.name() == "date_trunc" && call.args.len() == 2)
    {
        let Expr::ScalarFunction(call) = source else { return false };
        if matches!(call.args[1].get_type(schema), Ok(Date32 | Date64)) {
            call.args[1] = cast(take(&mut call.args[1]), Timestamp(Microsecond, None));
            return true;
        }
        source = &mut call.args[1];
    }
    let is_plain = matches!(source.get_type(schema), Ok(Timestamp(_, None)));
    let Some(operand) = widened_operand(source, schema).filter(|_| is_plain).cloned() else {
        return false;
    };
    *source = cast(operand, Timestamp(Microsecond, None));
    true
}

/// Values that are compared with each other, or of which one is chosen.
pub(super) struct Meeting<'a, 'b> {
    pub values: &'a mut [&'b mut Expr],
    pub types: &'a [DataType],
    pub schema: &'a DFSchema,
    pub session_zone: Option<&'a str>,
}

impl Meeting<'_, '_> {
    /// Gives compared values one unit. Says whether any has changed.
    pub fn align(&mut self) -> bool {
        if !self.mixes_units() {
            return false;
        }
        let values = self.values.iter().zip(self.types);
        let is_fine: Vec<_> =
            values.map(|(value, kind)| may_have_nanoseconds(value, kind, self.schema)).collect();
        let any_is_fine = is_fine.contains(&true);
        for index in (0..is_fine.len()).filter(|index| !is_fine[*index]) {
            // Nanoseconds that stay within their range need no help.
            let is_near = matches!(self.types[index], Timestamp(Nanosecond, _) | DataType::Null)
                && !matches!(self.values[index], Expr::Cast(_));
            if any_is_fine && is_near {
                continue;
            }
            let micros = self.take_as_microseconds(index);
            *self.values[index] = if any_is_fine { CLAMP.call(vec![micros]) } else { micros };
        }
        true
    }

    /// Gives all values microseconds, for a choice among them. Says whether any has changed.
    pub fn coarsen(&mut self) -> bool {
        if !self.mixes_units() {
            return false;
        }
        for index in 0..self.values.len() {
            *self.values[index] = self.take_as_microseconds(index);
        }
        true
    }

    /// Whether all are moments, and coercion may have to change the unit of one.
    fn mixes_units(&self) -> bool {
        let unit = |kind: &DataType| match kind {
            Timestamp(unit, _) => Some(*unit),
            _ => None,
        };
        let Some(first_unit) = self.types.iter().find_map(unit) else { return false };
        let is_moment = |(value, kind): (&&mut Expr, &DataType)| {
            matches!(kind, Timestamp(..) | Date32 | Date64 | DataType::Null)
                || text(value).is_some()
        };
        let differs = |kind: &DataType| !kind.is_null() && unit(kind) != Some(first_unit);
        let is_widened = |value: &&mut Expr| widened_operand(value, self.schema).is_some();
        self.values.iter().zip(self.types).all(is_moment)
            && (self.types.iter().any(differs) || self.values.iter().any(is_widened))
    }

    /// One value as microseconds, in the zone that the others have.
    fn take_as_microseconds(&mut self, index: usize) -> Expr {
        let shared_zone = self.types.iter().find_map(|kind| match kind {
            Timestamp(_, zone) => zone.clone(),
            _ => None,
        });
        // The zone in which the value is read, if it has none.
        let reading_zone = match (&self.types[index], &shared_zone) {
            (_, None) => None,
            (Timestamp(_, Some(own)), _) => Some(Arc::clone(own)),
            (Timestamp(_, None), _) => self.session_zone.map(Arc::from).or(shared_zone.clone()),
            (Date32 | Date64, _) => Some(self.session_zone.unwrap_or(DEFAULT_ZONE).into()),
            _ => shared_zone.clone(),
        };
        let mut value = take(self.values[index]);
        let mut current = self.types[index].clone();
        if let (Some(operand), Timestamp(_, zone)) =
            (widened_operand(&value, self.schema), &current)
        {
            current = Timestamp(Microsecond, zone.clone());
            value = cast(operand.clone(), current.clone());
        }
        for target in [Timestamp(Microsecond, reading_zone), Timestamp(Microsecond, shared_zone)] {
            if current != target {
                current = target.clone();
                value = cast(value, target);
            }
        }
        value
    }
}

/// The date or coarser timestamp that `expr` casts to nanoseconds.
fn widened_operand<'a>(expr: &'a Expr, schema: &DFSchema) -> Option<&'a Expr> {
    let Expr::Cast(cast) = expr else { return None };
    if !matches!(cast.field.data_type(), Timestamp(Nanosecond, _)) {
        return None;
    }
    match cast.expr.get_type(schema).ok()? {
        Timestamp(Nanosecond, _) => None,
        Timestamp(..) | Date32 | Date64 => Some(&cast.expr),
        _ => None,
    }
}

fn may_have_nanoseconds(expr: &Expr, data_type: &DataType, schema: &DFSchema) -> bool {
    let constant = match data_type {
        Timestamp(Nanosecond, _) if widened_operand(expr, schema).is_some() => return false,
        Timestamp(Nanosecond, _) => evaluate(expr),
        _ if text(expr).is_some_and(|text| !is_far(text)) => {
            expr.as_literal().and_then(|text| text.cast_to(&Timestamp(Nanosecond, None)).ok())
        }
        _ => return false,
    };
    match constant {
        Some(ScalarValue::TimestampNanosecond(nanos, _)) => nanos.unwrap_or(0) % 1000 != 0,
        _ => true,
    }
}

/// The value of an expression that depends on nothing.
fn evaluate(expr: &Expr) -> Option<ScalarValue> {
    if expr.any_column_refs() {
        return None;
    }
    if let Expr::Cast(cast) = expr
        && let Some(literal) = cast.expr.as_literal()
    {
        return literal.cast_to(cast.field.data_type()).ok();
    }
    let simplifier = ExprSimplifier::new(SimplifyContext::builder().build());
    let coerced = simplifier.coerce(expr.clone(), &DFSchema::empty()).ok()?;
    simplifier.simplify(coerced).ok()?.as_literal().cloned()
}
