//! Chooses the type of a result of arithmetic, while DataFusion's SQL planner builds the expression.
//!
//! This cannot wait for a later rule, since INSERT, VALUES and views rely on the types as planned.
//! Mostly it casts an operand, and leaves the operator to DataFusion.

use std::mem::take;

use arrow::datatypes::DataType::{self, Date32, Date64, Float64, Timestamp};
use arrow::datatypes::TimeUnit;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::planner::{
    ExprPlanner, PlannerResult, RawAggregateExpr, RawBinaryExpr, RawWindowExpr,
};
use datafusion::logical_expr::{Expr, ExprSchemable, Operator, cast};
use datafusion::sql::sqlparser::ast::BinaryOperator;

use super::decimals;
use super::intervals::{self, is_span};

#[derive(Debug)]
pub(super) struct Operators;

impl ExprPlanner for Operators {
    fn plan_binary_op(
        &self,
        mut raw: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        crate::Scope::check()?;
        let op = match raw.op {
            BinaryOperator::Plus => Operator::Plus,
            BinaryOperator::Minus => Operator::Minus,
            BinaryOperator::Multiply => Operator::Multiply,
            BinaryOperator::Divide => Operator::Divide,
            BinaryOperator::Modulo => Operator::Modulo,
            _ => return Ok(PlannerResult::Original(raw)),
        };
        Ok(match arithmetic(&mut raw.left, op, &mut raw.right, schema) {
            Some(replacement) => PlannerResult::Planned(replacement),
            None => PlannerResult::Original(raw),
        })
    }

    fn plan_aggregate(&self, mut raw: RawAggregateExpr) -> Result<PlannerResult<RawAggregateExpr>> {
        average(raw.func.name(), &mut raw.args);
        Ok(PlannerResult::Original(raw))
    }

    fn plan_window(&self, mut raw: RawWindowExpr) -> Result<PlannerResult<RawWindowExpr>> {
        average(raw.func_def.name(), &mut raw.args);
        Ok(PlannerResult::Original(raw))
    }
}

/// An average is a quotient too.
fn average(function: &str, args: &mut [Expr]) {
    if function == "avg" {
        args.iter_mut().for_each(decimals::make_inexact);
    }
}

/// Casts the operands in place, or else takes them and returns the whole expression.
fn arithmetic(left: &mut Expr, op: Operator, right: &mut Expr, schema: &DFSchema) -> Option<Expr> {
    use Operator::{Divide, Minus, Multiply, Plus};
    if op == Divide {
        decimals::make_inexact(left);
        decimals::make_inexact(right);
    }
    // In a long sum, the type on the left takes a walk through all the terms so far.
    let right_type = right.get_type(schema).ok()?;
    if matches!(op, Plus | Minus) && right_type.is_integer() {
        return None;
    }
    let left_type = left.get_type(schema).ok()?;
    match (&left_type, op, &right_type) {
        (span, Multiply | Divide, number) if is_span(span) && number.is_numeric() => {
            return Some(intervals::scale(take(left), op, take(right), number));
        }
        (number, Multiply, span) if is_span(span) && number.is_numeric() => {
            return Some(intervals::scale(take(right), op, take(left), number));
        }
        (Date32 | Date64, Plus | Minus, span) if is_span(span) => keep_hours(left, right, span),
        (span, Plus, Date32 | Date64) if is_span(span) => keep_hours(right, left, span),
        // DataFusion refuses to subtract across zones when the units differ too.
        (Timestamp(_, Some(zone)), Minus, Timestamp(unit, Some(other))) if zone != other => {
            *right = cast(take(right), Timestamp(*unit, Some(zone.clone())));
        }
        (dividend, Divide, divisor) => {
            let quotient = decimals::roomy_quotient(dividend, divisor)?;
            let dividend = decimals::widened(take(left), dividend);
            let divisor = decimals::widened(take(right), divisor);
            return Some(cast(dividend / divisor, quotient));
        }
        (one, Multiply, other) if decimals::product_is_cramped(one, other) => {
            decimals::make_inexact(left);
            decimals::make_inexact(right);
        }
        (Float64, _, other) if other.is_decimal() => decimals::make_exact(left, op, other),
        (other, _, Float64) => decimals::make_exact(right, op, other),
        _ => {}
    }
    None
}

/// Makes `date` a timestamp, unless it is sure to move by whole days.
fn keep_hours(date: &mut Expr, span: &Expr, span_type: &DataType) {
    if matches!(span_type, DataType::Duration(_)) || !intervals::is_whole_days(span) {
        *date = cast(take(date), Timestamp(TimeUnit::Microsecond, None));
    }
}
