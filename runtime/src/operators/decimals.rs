//! Adds, subtracts and multiplies decimals in one step where their values fit into 64 bits, as money does.
//!
//! Such a result cannot overflow, so it needs none of the 128-bit checks that Arrow makes for each row.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, Decimal128Array, RecordBatch};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::physical_expr_common::datum::apply;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::projection::ProjectionExec;
use flightx_planner::plan::{Expr, Plan};

use super::feed::Rows;
use super::stand_in::{OwnWay, stand_in};

/// `operator` itself, unless it is a projection or an aggregation with such arithmetic.
/// `then` is given whichever operator is to run.
pub(crate) fn in_64_bits(operator: Plan, then: fn(Plan) -> Plan) -> Result<Plan> {
    let rewritten = match (operator.downcast_ref(), operator.downcast_ref()) {
        (Some(projection), _) => of_projection(projection)?,
        (_, Some(aggregate)) => of_aggregate(aggregate)?,
        _ => None,
    };
    Ok(match rewritten {
        Some(rewritten) => stand_in(operator, Rewritten(then(rewritten))),
        None => then(operator),
    })
}

fn of_projection(planned: &ProjectionExec) -> Result<Option<Plan>> {
    let exprs = planned.expr().iter().map(|item| Arc::clone(&item.expr)).collect();
    let Some(exprs) = shortened(exprs, &planned.input().schema())? else { return Ok(None) };
    let items = exprs.into_iter().zip(planned.expr().iter().map(|item| item.alias.clone()));
    let input = Arc::clone(planned.input());
    Ok(Some(Arc::new(ProjectionExec::try_new_with_schema_metadata(
        items,
        input,
        &planned.schema(),
    )?)))
}

fn of_aggregate(planned: &AggregateExec) -> Result<Option<Plan>> {
    let is_plain = *planned.mode() == AggregateMode::Partial
        && planned.limit_options().is_none()
        && !planned.group_expr().has_grouping_set()
        && planned.aggr_expr().iter().all(|call| call.order_bys().is_empty());
    if !is_plain {
        return Ok(None);
    }
    let mut calls = planned.aggr_expr().to_vec();
    let mut is_changed = false;
    for call in &mut calls {
        let arguments = shortened(call.expressions(), &planned.input().schema())?;
        if let Some(new) = arguments.and_then(|it| call.with_new_expressions(it, Vec::new())) {
            *call = Arc::new(new);
            is_changed = true;
        }
    }
    if !is_changed {
        return Ok(None);
    }
    Ok(Some(Arc::new(AggregateExec::try_new(
        AggregateMode::Partial,
        planned.group_expr().clone(),
        calls,
        planned.filter_expr().to_vec(),
        Arc::clone(planned.input()),
        planned.input_schema(),
    )?)))
}

/// `None` if none of them has such arithmetic.
fn shortened(exprs: Vec<Expr>, schema: &Schema) -> Result<Option<Vec<Expr>>> {
    // To find a type takes a walk of the whole expression, which is only worth it near decimals.
    if !schema.fields().iter().any(|field| field.data_type().is_decimal()) {
        return Ok(None);
    }
    let mut is_changed = false;
    let mut shorten = |expr: Expr| {
        let Some(short) = Short::of(&expr, schema) else { return Ok(Transformed::no(expr)) };
        is_changed = true;
        Ok(Transformed::yes(Arc::new(short) as Expr))
    };
    let shallow = |expr: Expr| match is_within_depth(&expr, MOST_LEVELS) {
        true => expr.transform_up(&mut shorten).data(),
        false => Ok(expr),
    };
    let exprs = exprs.into_iter().map(shallow).collect::<Result<_>>()?;
    Ok(is_changed.then_some(exprs))
}

/// A deeper expression is left as it is, since the cost of those walks is the square of its depth.
const MOST_LEVELS: usize = 32;

fn is_within_depth(expr: &Expr, levels: usize) -> bool {
    levels > 0 && expr.children().into_iter().all(|child| is_within_depth(child, levels - 1))
}

#[derive(Debug)]
struct Rewritten(Plan);

impl OwnWay for Rewritten {
    fn open(self: Arc<Self>, driver: usize, context: Arc<TaskContext>) -> Result<Rows> {
        Ok(self.0.execute(driver, context)?)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.0.metrics()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Short {
    sides: [Expr; 2],
    op: Operator,
    /// For a sum or a difference, what brings each side to the result's scale.
    factors: [i64; 2],
    result_type: DataType,
}

impl Short {
    fn of(expr: &Expr, schema: &Schema) -> Option<Self> {
        let binary = expr.downcast_ref::<BinaryExpr>()?;
        let op = *binary.op();
        if !matches!(op, Operator::Plus | Operator::Minus | Operator::Multiply) {
            return None;
        }
        let scale_of = |expr: &Expr| match expr.data_type(schema) {
            Ok(DataType::Decimal128(_, scale)) => u32::try_from(scale).ok(),
            _ => None,
        };
        let (left, right) = (scale_of(binary.left())?, scale_of(binary.right())?);
        let factor = |scale| 10_i64.checked_pow(left.max(right) - scale);
        Some(Self {
            sides: [binary.left(), binary.right()].map(Arc::clone),
            op,
            factors: [factor(left)?, factor(right)?],
            result_type: expr.data_type(schema).ok()?,
        })
    }

    /// `None` if a value is too large. A side of one value stands for all rows.
    fn compute(&self, left: &[i128], right: &[i128]) -> Option<Vec<i128>> {
        let [x, y] = self.factors.map(i128::from);
        match self.op {
            Operator::Plus => pairwise(left, right, |a, b| a * x + b * y),
            Operator::Minus => pairwise(left, right, |a, b| a * x - b * y),
            _ => pairwise(left, right, |a, b| a * b),
        }
    }

    fn of_arrays(&self, left: &ColumnarValue, right: &ColumnarValue) -> Option<Decimal128Array> {
        let array = |side: &ColumnarValue| match side {
            ColumnarValue::Array(values) => values.as_primitive_opt().cloned(),
            ColumnarValue::Scalar(value) if value.is_null() => None,
            ColumnarValue::Scalar(value) => value.to_array().ok()?.as_primitive_opt().cloned(),
        };
        if let (ColumnarValue::Scalar(_), ColumnarValue::Scalar(_)) = (left, right) {
            return None;
        }
        let (left, right): (Decimal128Array, Decimal128Array) = (array(left)?, array(right)?);
        let values = self.compute(left.values(), right.values())?;
        let nulls = NullBuffer::union(left.nulls(), right.nulls());
        Some(Decimal128Array::new(values.into(), nulls).with_data_type(self.result_type.clone()))
    }
}

fn pairwise(left: &[i128], right: &[i128], op: impl Fn(i128, i128) -> i128) -> Option<Vec<i128>> {
    let mut lost_bits = 0;
    let mut one = |a: i128, b: i128| {
        let (short_a, short_b) = (i128::from(a as i64), i128::from(b as i64));
        lost_bits |= (a ^ short_a) | (b ^ short_b);
        op(short_a, short_b)
    };
    let values = match (left, right) {
        ([a], _) => right.iter().map(|b| one(*a, *b)).collect(),
        (_, [b]) => left.iter().map(|a| one(*a, *b)).collect(),
        _ => left.iter().zip(right).map(|(a, b)| one(*a, *b)).collect(),
    };
    (lost_bits == 0).then_some(values)
}

impl PhysicalExpr for Short {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(self.result_type.clone())
    }

    fn nullable(&self, schema: &Schema) -> Result<bool> {
        Ok(self.sides[0].nullable(schema)? || self.sides[1].nullable(schema)?)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let (left, right) = (self.sides[0].evaluate(batch)?, self.sides[1].evaluate(batch)?);
        match (self.of_arrays(&left, &right), self.op) {
            (Some(values), _) => Ok(ColumnarValue::Array(Arc::new(values))),
            (None, Operator::Plus) => apply(&left, &right, numeric::add),
            (None, Operator::Minus) => apply(&left, &right, numeric::sub),
            (None, _) => apply(&left, &right, numeric::mul),
        }
    }

    fn children(&self) -> Vec<&Expr> {
        self.sides.iter().collect()
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Expr>) -> Result<Expr> {
        let Ok(sides) = children.try_into() else {
            return internal_err!("arithmetic has two sides");
        };
        Ok(Arc::new(Self { sides, ..Arc::unwrap_or_clone(self) }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Short {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({} {} {})", self.sides[0], self.op, self.sides[1])
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::ArrayRef;
    use datafusion::common::ScalarValue;
    use datafusion::physical_expr::expressions::{Column, lit};

    use super::*;

    #[test]
    fn every_result_is_arrows() {
        let limit = i128::from(i64::MAX);
        let edges = [None, Some(0), Some(-7), Some(limit), Some(-limit - 1), Some(limit + 1)];
        let edges = edges.into_iter().chain([Some(10_i128.pow(37))]);
        let pairs = edges.clone().flat_map(|a| edges.clone().map(move |b| (a, b)));
        for ((a, b), scale) in pairs.flat_map(|pair| [0, 2, 20].map(|scale| (pair, scale))) {
            let column = |value, scale| {
                let values = Decimal128Array::from(vec![value, Some(3), None]);
                Arc::new(values.with_precision_and_scale(38, scale).unwrap()) as ArrayRef
            };
            let rows = RecordBatch::try_from_iter([("a", column(a, 2)), ("b", column(b, scale))]);
            let rows = rows.unwrap();
            let lefts = [Arc::new(Column::new("a", 0)), lit(ScalarValue::Decimal128(a, 38, 2))];
            let rights =
                [Arc::new(Column::new("b", 1)), lit(ScalarValue::Decimal128(b, 38, scale))];
            for (left, right) in
                lefts.iter().flat_map(|left| rights.iter().map(move |it| (left, it)))
            {
                for op in [Operator::Plus, Operator::Minus, Operator::Multiply] {
                    let written: Expr = Arc::new(BinaryExpr::new(left.clone(), op, right.clone()));
                    let short = Short::of(&written, &rows.schema()).unwrap();
                    let [found, wanted] = [short.evaluate(&rows), written.evaluate(&rows)]
                        .map(|result| result.and_then(|values| values.into_array(3)).ok());
                    assert_eq!(found, wanted, "{written} for {a:?} and {b:?}");
                }
            }
        }
    }
}
