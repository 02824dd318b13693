//! Keeps DataFusion from copying an expression beyond all measure.
//!
//! It turns `coalesce(a, b)` into a CASE that has `a` twice, and so doubles the expression with each level
//! of nesting. Where nothing is lost by computing every argument, a deep call stays a call. What would
//! still grow too large is refused.

use arrow::array::{Array, ArrayRef};
use arrow::compute::is_not_null;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::logical_expr::{ColumnarValue, Expr, ExprSchemable};

use crate::kernel::Kernel;

/// An argument that DataFusion would make no larger than this is left to it.
const HARMLESS_NODES: usize = 64;
const MAX_COPIED_NODES: usize = 20_000;
/// An IN list that DataFusion turns into comparisons.
const SHORT_LIST: usize = 3;

pub(super) static FIRST_PRESENT: Kernel = Kernel {
    name: "first_present",
    result_type: |types| types.first().cloned(),
    run: first_present,
    is_strict: false,
};

fn first_present(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let arrays = ColumnarValue::values_to_arrays(args)?;
    let choose = |found: ArrayRef, next: &ArrayRef| match found.logical_null_count() {
        0 => Ok(found),
        _ => zip(&is_not_null(&found)?, &found, next),
    };
    let found = arrays[1..].iter().try_fold(arrays[0].clone(), choose)?;
    match args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_))) {
        true => ScalarValue::try_from_array(&found, 0).map(ColumnarValue::Scalar),
        false => Ok(ColumnarValue::Array(found)),
    }
}

/// The parts of `expr` that DataFusion will have twice.
fn copied(expr: &Expr) -> &[Expr] {
    match expr {
        Expr::ScalarFunction(call) if matches!(call.name(), "coalesce" | "nvl") => {
            call.args.split_last().map_or(&[], |(_, earlier)| earlier)
        }
        Expr::InList(list) if list.list.len() <= SHORT_LIST => std::slice::from_ref(&list.expr),
        Expr::Between(between) => std::slice::from_ref(&between.expr),
        _ => &[],
    }
}

/// How many nodes `expr` will have, and how many it has now.
fn nodes(expr: &Expr) -> Result<(usize, usize)> {
    let (mut later, mut now) = (1_usize, 1);
    expr.apply_children(|child| {
        let (child_later, child_now) = nodes(child)?;
        let copies = if copied(expr).iter().any(|it| std::ptr::eq(it, child)) { 2 } else { 1 };
        later = later.saturating_add(child_later.saturating_mul(copies));
        now += child_now;
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok((later, now))
}

fn is_widening(from: &DataType, to: &DataType) -> bool {
    (from.is_signed_integer() && *to == DataType::Int64)
        || (from.is_numeric() && *to == DataType::Float64)
        || (from.is_string() && to.is_string())
}

fn can_fail(expr: &Expr, schema: &DFSchema) -> bool {
    let is_safe = |part: &Expr| match part {
        Expr::Column(_) | Expr::Literal(..) => true,
        Expr::Cast(cast) => {
            cast.expr.get_type(schema).is_ok_and(|from| is_widening(&from, cast.field.data_type()))
        }
        Expr::ScalarFunction(call) => matches!(
            call.name(),
            "nullif"
                | "float_nullif"
                | "float_one_nan"
                | "coalesce"
                | "nvl"
                | "first_present"
                | "checkpoint"
        ),
        _ => false,
    };
    expr.exists(|part| Ok(!is_safe(part))).unwrap_or(true)
}

/// For an expression whose types have been coerced, and whose parts have been here. Says whether it changed.
pub(super) fn bound(expr: &mut Expr, schema: &DFSchema) -> Result<bool> {
    let mut largest = (0, 0);
    for part in copied(expr) {
        largest = largest.max(nodes(part)?);
    }
    let (later, now) = largest;
    if later <= HARMLESS_NODES {
        return Ok(false);
    }
    if let Expr::ScalarFunction(call) = expr {
        if !call.args[1..].iter().any(|arg| can_fail(arg, schema)) {
            call.func = FIRST_PRESENT.function();
            return Ok(true);
        }
        // In `coalesce(coalesce(a, b), c)` the brackets mean nothing.
        let flat = |arg: Expr| match arg {
            Expr::ScalarFunction(inner) if inner.name() == "coalesce" => inner.args,
            other => vec![other],
        };
        let before = call.args.len();
        if call.name() == "coalesce" {
            call.args = std::mem::take(&mut call.args).into_iter().flat_map(flat).collect();
        }
        if call.args.len() > before {
            return Ok(true);
        }
    }
    if later - now > MAX_COPIED_NODES {
        return plan_err!(
            "coalesce, BETWEEN or IN is nested too deeply in its own first argument; compute the inner \
             part in a subquery"
        );
    }
    Ok(false)
}
