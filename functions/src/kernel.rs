//! A scalar function made of two plain functions: one for its type, and one for its values.
//!
//! The rules of `types` and the statements of `partitions` put such functions into plans. One type serves them all.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{Result, ScalarValue, plan_datafusion_err};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};

#[derive(Debug)]
pub(crate) struct Kernel {
    pub name: &'static str,
    /// `None` for arguments that it does not take. So `run` gets only those that it does.
    pub result_type: fn(&[DataType]) -> Option<DataType>,
    pub run: fn(&[ColumnarValue]) -> Result<ColumnarValue>,
    /// Whether any NULL argument makes the result NULL.
    pub is_strict: bool,
}

impl Kernel {
    pub fn function(&'static self) -> Arc<ScalarUDF> {
        let signature = Signature::variadic_any(Volatility::Immutable);
        Arc::new(ScalarUDF::new_from_impl(Function { kernel: self, signature }))
    }

    pub fn call(&'static self, args: Vec<Expr>) -> Expr {
        Expr::ScalarFunction(ScalarFunction::new_udf(self.function(), args))
    }
}

/// Runs `map` on an array, or on a scalar as an array of one.
pub(crate) fn map_array(
    value: &ColumnarValue,
    map: fn(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ColumnarValue> {
    match value {
        ColumnarValue::Array(array) => map(array).map(ColumnarValue::Array),
        ColumnarValue::Scalar(scalar) => {
            let mapped = map(&scalar.to_array()?)?;
            ScalarValue::try_from_array(&mapped, 0).map(ColumnarValue::Scalar)
        }
    }
}

#[derive(Debug)]
struct Function {
    kernel: &'static Kernel,
    signature: Signature,
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.kernel.name == other.kernel.name
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.kernel.name.hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.kernel.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn is_strict(&self) -> bool {
        self.kernel.is_strict
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        (self.kernel.result_type)(types).ok_or_else(|| {
            let types: Vec<_> = types.iter().map(DataType::to_string).collect();
            plan_datafusion_err!("{} does not take ({})", self.name(), types.join(", "))
        })
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let types: Vec<_> = args.arg_fields.iter().map(|field| field.data_type().clone()).collect();
        let is_nullable = args.arg_fields.iter().any(|field| field.is_nullable());
        Ok(Arc::new(Field::new(self.name(), self.return_type(&types)?, is_nullable)))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        (self.kernel.run)(&args.args)
    }
}
