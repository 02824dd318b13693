//! One of DataFusion's scalar functions, with another way to compute it and all else as it was.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::new_empty_array;
use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result;
use datafusion::logical_expr::interval_arithmetic::Interval;
use datafusion::logical_expr::preimage::PreimageResult;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::sort_properties::{ExprProperties, SortProperties};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature,
};

/// It is given the original function.
type Compute = fn(&ScalarUDF, ScalarFunctionArgs) -> Result<ColumnarValue>;

pub(super) fn mended(original: Arc<ScalarUDF>, compute: Compute) -> Arc<ScalarUDF> {
    Arc::new(ScalarUDF::new_from_impl(Mended { original, compute }))
}

/// `floor` and `ceil` of a constant decimal look for the first row of their batch.
pub(super) fn unless_empty(
    original: &ScalarUDF,
    call: ScalarFunctionArgs,
) -> Result<ColumnarValue> {
    match call.number_rows {
        0 => Ok(new_empty_array(call.return_type()).into()),
        _ => original.invoke_with_args(call),
    }
}

#[derive(Debug)]
struct Mended {
    original: Arc<ScalarUDF>,
    compute: Compute,
}

impl PartialEq for Mended {
    fn eq(&self, other: &Self) -> bool {
        self.original == other.original
    }
}

impl Eq for Mended {}

impl Hash for Mended {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.original.hash(state);
    }
}

impl ScalarUDFImpl for Mended {
    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        (self.compute)(&self.original, call)
    }

    fn name(&self) -> &str {
        self.original.name()
    }

    fn aliases(&self) -> &[String] {
        self.original.aliases()
    }

    fn signature(&self) -> &Signature {
        self.original.signature()
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.original.documentation()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.original.return_type(types)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        self.original.return_field_from_args(args)
    }

    fn preimage(
        &self,
        args: &[Expr],
        literal: &Expr,
        context: &SimplifyContext,
    ) -> Result<PreimageResult> {
        self.original.preimage(args, literal, context)
    }

    fn output_ordering(&self, inputs: &[ExprProperties]) -> Result<SortProperties> {
        self.original.output_ordering(inputs)
    }

    fn evaluate_bounds(&self, inputs: &[&Interval]) -> Result<Interval> {
        self.original.evaluate_bounds(inputs)
    }

    fn is_strict(&self) -> bool {
        self.original.is_strict()
    }
}
