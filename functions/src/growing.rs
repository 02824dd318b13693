//! Keeps the functions that make much out of little, such as `repeat`, within the memory limit.
//!
//! Their results are outside the pool. So each is wrapped, and reckons from its arguments what it would
//! yield before it yields anything.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::compute::kernels::length::length;
use arrow::datatypes::{
    DataType, FieldRef, Float64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, TimeUnit,
};
use datafusion::common::{Result, human_readable_size, resources_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::logical_expr::{
    ColumnarValue, Documentation, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature,
};

use crate::scope::Scope;

const NAMES: [&str; 8] = [
    "repeat",
    "replace",
    "lpad",
    "rpad",
    "array_repeat",
    "array_resize",
    "range",
    "generate_series",
];

pub(crate) fn install(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    for function in builder.scalar_functions().get_or_insert_default() {
        if NAMES.contains(&function.name()) {
            *function = Arc::new(ScalarUDF::new_from_impl(Bounded(Arc::clone(function))));
        }
    }
    builder
}

/// A NULL counts as 0.
fn numbers(column: &ArrayRef) -> Vec<f64> {
    match cast(column, &DataType::Float64) {
        Ok(numbers) => {
            numbers.as_primitive::<Float64Type>().iter().map(Option::unwrap_or_default).collect()
        }
        Err(_) => vec![0.0; column.len()],
    }
}

fn bytes_of_each(column: &ArrayRef) -> Vec<f64> {
    match length(column) {
        Ok(lengths) if column.data_type().is_string() => numbers(&lengths),
        _ => vec![column.data_type().primitive_width().unwrap_or(16) as f64; column.len()],
    }
}

/// Roughly, over all rows.
fn result_bytes(function: &str, args: &[ArrayRef], limit: f64) -> f64 {
    let total = |bytes: Vec<f64>, counts: Vec<f64>| {
        bytes.iter().zip(counts).map(|(bytes, count)| bytes * count.max(0.0)).sum()
    };
    let rows = args.first().map_or(0, |first| first.len());
    match (function, args) {
        ("repeat" | "array_repeat", [value, count]) => total(bytes_of_each(value), numbers(count)),
        ("lpad" | "rpad", [_, count, ..]) => total(vec![1.0; rows], numbers(count)),
        ("replace", [text, from, to]) => {
            let growth = bytes_of_each(to)
                .into_iter()
                .zip(bytes_of_each(from))
                .map(|(to, from)| to / from.max(1.0));
            let most = total(bytes_of_each(text), growth.collect());
            if most > limit { replaced_bytes(text, from, to).unwrap_or(most) } else { most }
        }
        ("array_resize", [_, count, ..]) => total(vec![8.0; rows], numbers(count)),
        (_, [stop]) if stop.data_type().is_integer() => total(vec![8.0; rows], numbers(stop)),
        (_, [start, stop, step @ ..]) if stop.data_type().is_integer() => {
            let steps = step.first().map_or_else(|| vec![1.0; rows], numbers);
            let spans =
                numbers(start).into_iter().zip(numbers(stop)).map(|(start, stop)| stop - start);
            let counts =
                spans.zip(steps).map(|(span, step)| if step == 0.0 { 0.0 } else { span / step });
            total(vec![8.0; rows], counts.collect())
        }
        (_, [start, stop, step])
            if let Some(steps) = step.as_primitive_opt::<IntervalMonthDayNanoType>() =>
        {
            let seconds = |times: &ArrayRef| {
                cast(times, &DataType::Timestamp(TimeUnit::Second, None))
                    .map_or_else(|_| vec![0.0; rows], |it| numbers(&it))
            };
            let spans =
                seconds(start).into_iter().zip(seconds(stop)).map(|(start, stop)| stop - start);
            let step_seconds = |step: IntervalMonthDayNano| {
                (f64::from(step.months) * 30.0 + f64::from(step.days)) * 86_400.0
                    + step.nanoseconds as f64 / 1e9
            };
            let counts = spans.zip(steps).map(|(span, step)| {
                step.map(step_seconds).filter(|step| *step != 0.0).map_or(0.0, |step| span / step)
            });
            total(vec![8.0; rows], counts.collect())
        }
        _ => 0.0,
    }
}

/// What `replace` puts in, by counting its matches.
fn replaced_bytes(text: &ArrayRef, from: &ArrayRef, to: &ArrayRef) -> Option<f64> {
    let [text, from] = [text, from].map(|column| cast(column, &DataType::Utf8View).ok());
    let (text, from) = text.zip(from)?;
    let pairs = text.as_string_view().iter().zip(from.as_string_view());
    let matches = pairs
        .map(|(text, from)| text.zip(from).map_or(0, |(text, from)| text.matches(from).count()));
    Some(matches.zip(bytes_of_each(to)).map(|(matches, bytes)| matches as f64 * bytes).sum())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Bounded(Arc<ScalarUDF>);

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.0.documentation()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        self.0.return_field_from_args(args)
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let limit = Scope::largest_value_bytes();
        let bytes =
            result_bytes(self.name(), &ColumnarValue::values_to_arrays(&args.args)?, limit as f64)
                as usize;
        if bytes > limit {
            let advice =
                if args.number_rows > 1 { "; lower datafusion.execution.batch_size" } else { "" };
            return resources_err!(
                "{} would make {} at once, and a node's memory limit is {} MiB (--memory-limit){advice}",
                self.name(),
                human_readable_size(bytes),
                limit >> 20
            );
        }
        self.0.invoke_with_args(args)
    }
}
