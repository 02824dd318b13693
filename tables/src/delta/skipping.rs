//! A query's filters as a predicate for the kernel, which skips files by the log's statistics.
//!
//! The predicate may let more rows pass than the filters, and never fewer. What it cannot say is left out.

use datafusion::common::ScalarValue;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use delta_kernel::Snapshot;
use delta_kernel::expressions::{Expression, Predicate, Scalar};
use delta_kernel::schema::DataType;

/// Some writers put decimals into the log as doubles.
const MAX_DECIMAL_DIGITS: u8 = 15;
const MAX_LIST_ITEMS: usize = 100;
/// The kernel walks a predicate by recursion.
const MAX_DEPTH: usize = 32;

pub(super) fn predicate(filters: &[Expr], log: &Snapshot) -> Option<Predicate> {
    all(filters.iter().filter_map(|filter| of(filter, log, 0)))
}

fn all(parts: impl Iterator<Item = Predicate>) -> Option<Predicate> {
    let parts: Vec<_> = parts.collect();
    (!parts.is_empty()).then(|| Predicate::and_from(parts))
}

fn of(filter: &Expr, log: &Snapshot, depth: usize) -> Option<Predicate> {
    let part = |part: &Expr| (depth < MAX_DEPTH).then(|| of(part, log, depth + 1))?;
    let any = |parts: &mut dyn Iterator<Item = Option<Predicate>>| {
        Some(Predicate::or_from(parts.collect::<Option<Vec<_>>>()?))
    };
    match filter {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And, right }) => {
            all(part(left).into_iter().chain(part(right)))
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            any(&mut [part(left), part(right)].into_iter())
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            comparison(left, *op, right, log).or_else(|| comparison(right, op.swap()?, left, log))
        }
        Expr::InList(list) if !list.negated && list.list.len() <= MAX_LIST_ITEMS => {
            any(&mut list.list.iter().map(|value| comparison(&list.expr, Operator::Eq, value, log)))
        }
        Expr::IsNull(value) => Some(column(value, log)?.0.is_null()),
        Expr::IsNotNull(value) => Some(column(value, log)?.0.is_not_null()),
        _ => None,
    }
}

/// One that is stored in the files and has no parts. `table` has seen to those that partition.
fn column(expr: &Expr, log: &Snapshot) -> Option<(Expression, DataType)> {
    let Expr::Column(column) = expr else { return None };
    let is_key = log.table_configuration().logical_partition_columns().contains(&column.name);
    let data_type = log.schema().field(&column.name)?.data_type().clone();
    (!is_key && matches!(data_type, DataType::Primitive(_)))
        .then(|| (Expression::column([column.name.as_str()]), data_type))
}

fn comparison(left: &Expr, operator: Operator, right: &Expr, log: &Snapshot) -> Option<Predicate> {
    let (column, data_type) = column(left, log)?;
    let value = right.as_literal()?;
    // Bounds leave out NaN, which is above every number, and may tell -0.0 from 0.0.
    if value.data_type().is_floating() {
        let ScalarValue::Float64(Some(number)) = value else { return None };
        if !number.is_normal() || ![Operator::Eq, Operator::Lt, Operator::LtEq].contains(&operator)
        {
            return None;
        }
    }
    let value = Expression::literal(scalar(value).filter(|value| value.data_type() == data_type)?);
    Some(match operator {
        Operator::Eq => column.eq(value),
        Operator::Lt => column.lt(value),
        Operator::LtEq => column.le(value),
        Operator::Gt => column.gt(value),
        Operator::GtEq => column.ge(value),
        _ => return None,
    })
}

fn scalar(value: &ScalarValue) -> Option<Scalar> {
    use ScalarValue::*;
    Some(match *value {
        Int8(value) => Scalar::Byte(value?),
        Int16(value) => Scalar::Short(value?),
        Int32(value) => Scalar::Integer(value?),
        Int64(value) => Scalar::Long(value?),
        Float64(value) => Scalar::Double(value?),
        Date32(value) => Scalar::Date(value?),
        TimestampMicrosecond(value, Some(_)) => Scalar::Timestamp(value?),
        TimestampMicrosecond(value, None) => Scalar::TimestampNtz(value?),
        Decimal128(value, digits @ ..=MAX_DECIMAL_DIGITS, scale) => {
            Scalar::decimal(value?, digits, scale.try_into().ok()?).ok()?
        }
        _ => Scalar::String(value.try_as_str()??.to_owned()),
    })
}
