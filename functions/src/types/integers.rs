//! Makes `+`, `-`, `*` and negation of integers fail where DataFusion's would wrap around.
//!
//! A logical plan cannot mark an operator as checked, so each becomes a call of a function. That
//! happens before the optimizer folds any constants. An operator whose operands are too small to
//! overflow stays as it is, such as an INT column plus 1, which is computed as a BIGINT.

use arrow::array::{ArrayRef, Datum};
use arrow::compute::kernels::numeric;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, ColumnarValue, Expr, ExprSchemable, Operator};
use datafusion::physical_expr_common::datum::apply;

use crate::kernel::{Kernel, map_array};

pub(super) static KERNELS: [&Kernel; 4] = [&ADD, &SUBTRACT, &MULTIPLY, &NEGATE];

static ADD: Kernel = chain("checked_add", |args| fold(args, numeric::add));

static SUBTRACT: Kernel = chain("checked_subtract", |args| fold(args, numeric::sub));

static MULTIPLY: Kernel = chain("checked_multiply", |args| fold(args, numeric::mul));

static NEGATE: Kernel = Kernel {
    name: "checked_negate",
    result_type: |types| match types {
        [only] if only.is_signed_integer() => Some(only.clone()),
        _ => None,
    },
    run: |args| map_array(&args[0], |array| Ok(numeric::neg(array)?)),
    is_strict: true,
};

/// An operator over two or more integers of one type, so that a long sum is one call.
const fn chain(name: &'static str, run: fn(&[ColumnarValue]) -> Result<ColumnarValue>) -> Kernel {
    let result_type = |types: &[DataType]| match types {
        [first, rest @ ..] if first.is_integer() && rest.iter().all(|kind| kind == first) => {
            Some(first.clone())
        }
        _ => None,
    };
    Kernel { name, result_type, run, is_strict: true }
}

fn fold(
    operands: &[ColumnarValue],
    operator: fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError>,
) -> Result<ColumnarValue> {
    operands[1..]
        .iter()
        .try_fold(operands[0].clone(), |so_far, next| apply(&so_far, next, operator))
}

/// Checks all the arithmetic in `expr`, whose types must have been coerced.
pub fn check_all(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let check_one = |mut expr| {
        let is_changed = check(&mut expr, schema);
        Ok(Transformed::new_transformed(expr, is_changed))
    };
    expr.transform_up(check_one).data()
}

/// Checks the topmost operator of `expr`, and says whether that changed it.
pub(super) fn check(expr: &mut Expr, schema: &DFSchema) -> bool {
    let (kernel, last_operand) = match &*expr {
        Expr::BinaryExpr(BinaryExpr { op: Operator::Plus, right, .. }) => (&ADD, right),
        Expr::BinaryExpr(BinaryExpr { op: Operator::Minus, right, .. }) => (&SUBTRACT, right),
        Expr::BinaryExpr(BinaryExpr { op: Operator::Multiply, right, .. }) => (&MULTIPLY, right),
        Expr::Negative(operand) => (&NEGATE, operand),
        _ => return false,
    };
    // Both operands have one type by now. In a long chain, the last is the cheap one to ask.
    let Ok(data_type) = last_operand.get_type(schema) else { return false };
    let is_small = || data_type == DataType::Int64 && magnitude(expr, schema).is_some();
    if !data_type.is_integer() || is_small() {
        return false;
    }
    *expr = match std::mem::take(expr) {
        Expr::BinaryExpr(BinaryExpr { left, right, .. }) => match *left {
            Expr::ScalarFunction(mut chain) if chain.name() == kernel.name => {
                chain.args.push(*right);
                Expr::ScalarFunction(chain)
            }
            left => kernel.call(vec![left, *right]),
        },
        Expr::Negative(operand) => kernel.call(vec![*operand]),
        other => other,
    };
    true
}

/// A bound on the absolute value of a BIGINT, if its form shows that one fits the type.
fn magnitude(expr: &Expr, schema: &DFSchema) -> Option<i64> {
    match expr {
        Expr::Literal(ScalarValue::Int64(Some(value)), _) => value.checked_abs(),
        Expr::Negative(operand) => magnitude(operand, schema),
        Expr::Cast(cast) => {
            let source = cast.expr.get_type(schema).ok().filter(DataType::is_integer)?;
            let bytes = source.primitive_width().filter(|bytes| *bytes < 8)?;
            Some(1 << (8 * bytes))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let right = magnitude(right, schema)?;
            match op {
                Operator::Plus | Operator::Minus => magnitude(left, schema)?.checked_add(right),
                Operator::Multiply => magnitude(left, schema)?.checked_mul(right),
                _ => None,
            }
        }
        _ => None,
    }
}

/// Whether the function of this name fails for no other cause than an integer that is out of range.
pub fn only_overflows(name: &str) -> bool {
    KERNELS.iter().any(|kernel| kernel.name == name)
}
