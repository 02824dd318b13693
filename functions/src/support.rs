//! The functions that flightx's own rewrites put into a plan. Users have no need of them.

use std::sync::Arc;

use arrow::array::{AsArray, StringArray};
use arrow::compute::{cast, max};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{Result, exec_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
    create_udf,
};

use crate::{fingerprints, hot_keys, packing, partitions};

/// `like_pattern(pattern, escape)` is the same pattern with a backslash as its escape.
pub const LIKE_PATTERN: &str = "like_pattern";

pub(crate) fn install(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    let texts = vec![DataType::Utf8; 2];
    let like = create_udf(
        LIKE_PATTERN,
        texts,
        DataType::Utf8,
        Volatility::Immutable,
        Arc::new(like_patterns),
    );
    builder
        .scalar_functions()
        .get_or_insert_default()
        .extend([like, SingleRow::udf()].map(Arc::new));
    let kernels =
        partitions::KERNELS.iter().chain(&fingerprints::KERNELS).map(|kernel| kernel.function());
    let kernels = kernels.chain([packing::PACK.function()]);
    let kernels = kernels.chain([hot_keys::spread_hot_keys(), hot_keys::copy_hot_keys()]);
    builder.scalar_functions().get_or_insert_default().extend(kernels);
    builder
}

fn like_patterns(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let args = ColumnarValue::values_to_arrays(args)?;
    let pairs = args[0].as_string::<i32>().iter().zip(args[1].as_string::<i32>());
    let patterns = pairs.map(|(pattern, escape)| pattern.zip(escape).map(like_pattern).transpose());
    Ok(ColumnarValue::Array(Arc::new(patterns.collect::<Result<StringArray>>()?)))
}

fn like_pattern((pattern, escape): (&str, &str)) -> Result<String> {
    if escape.chars().count() > 1 {
        return exec_err!("ESCAPE takes one character, not '{escape}'");
    }
    let mut converted = String::new();
    let mut characters = pattern.chars();
    while let Some(mut character) = characters.next() {
        let is_escaped = escape.starts_with(character);
        if is_escaped {
            let Some(next) = characters.next() else {
                return exec_err!("the LIKE pattern '{pattern}' ends in its escape character");
            };
            character = next;
        }
        if character == '\\' || (is_escaped && matches!(character, '%' | '_')) {
            converted.push('\\');
        }
        converted.push(character);
    }
    Ok(converted)
}

/// `value`, or an error where the subquery that it came from had more than one row.
pub fn single_row(value: Expr, rows: Expr) -> Expr {
    SingleRow::udf().call(vec![value, rows])
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct SingleRow(Signature);

impl SingleRow {
    fn udf() -> ScalarUDF {
        Self(Signature::any(2, Volatility::Immutable)).into()
    }
}

impl ScalarUDFImpl for SingleRow {
    fn name(&self) -> &str {
        "single_row"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let rows = cast(&call.args[1].to_array(call.number_rows)?, &DataType::Int64)?;
        if max(rows.as_primitive::<Int64Type>()) > Some(1) {
            return exec_err!("a scalar subquery returned more than one row");
        }
        Ok(call.args[0].clone())
    }
}
