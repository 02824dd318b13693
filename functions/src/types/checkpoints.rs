//! Cuts deeply nested calls into parts, between which planning can be cancelled.
//!
//! DataFusion works out the type of a call from the bottom each time, and spells out the name of every
//! argument on the way. A checkpoint passes its value on, has a short name, and asks the [`Scope`].

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};

use crate::scope::Scope;

const NAME: &str = "checkpoint";
const CALLS_BETWEEN: usize = 40;

pub(super) fn function() -> Arc<ScalarUDF> {
    Arc::new(ScalarUDF::new_from_impl(Checkpoint(Signature::any(1, Volatility::Immutable))))
}

/// Also returns how many calls lie above the highest checkpoint.
pub(super) fn insert(expr: Expr) -> Result<(Transformed<Expr>, usize)> {
    let mut calls = 0;
    let expr = expr.map_children(|child| {
        let (child, below) = insert(child)?;
        calls = calls.max(below);
        Ok(child)
    })?;
    Ok(match &expr.data {
        Expr::ScalarFunction(call) if call.name() == NAME => (expr, 0),
        Expr::ScalarFunction(_) if calls == CALLS_BETWEEN => {
            (Transformed::yes(function().call(vec![expr.data])), 0)
        }
        Expr::ScalarFunction(_) => (expr, calls + 1),
        _ => (expr, calls),
    })
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Checkpoint(Signature);

impl ScalarUDFImpl for Checkpoint {
    fn name(&self) -> &str {
        NAME
    }

    fn schema_name(&self, _: &[Expr]) -> Result<String> {
        Ok(NAME.to_owned())
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        Scope::check().map(|()| Arc::clone(&args.arg_fields[0]))
    }

    fn invoke_with_args(&self, mut args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        Ok(args.args.swap_remove(0))
    }
}
