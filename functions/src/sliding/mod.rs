//! Aggregates over window frames that rows leave as well as enter.
//!
//! DataFusion subtracts the rows that leave. Some aggregates cannot do that, and with floats it does not
//! undo a NaN, an infinity or a rounding. Each of these has a twin here, registered as `sliding_<name>`,
//! which `replace` puts into such windows. A twin uses `suffixes` if it can, and `replay` otherwise.
//! One that is only slow, in a frame that slides or grows, gets a twin that is `interruptible`.

mod interruptible;
mod replay;
mod suffixes;

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, ExprSchemable, Signature,
    WindowFunctionDefinition,
};

use self::interruptible::Interruptible;
pub(crate) use self::replay::Replay;
use self::suffixes::Suffixes;

/// Why an aggregate needs a twin.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    InexactWithFloats,
    CannotSubtract,
    /// It cannot subtract, and its state grows with its rows.
    LargeState,
    /// It can slide, but its result would be backwards if its window were turned round.
    KeepsOrder,
    /// Each row costs as much as its whole frame, so one batch can take hours.
    Slow,
}

fn fault(name: &str) -> Option<Fault> {
    match name {
        "sum" | "avg" | "var" | "var_pop" | "stddev" | "stddev_pop" => {
            Some(Fault::InexactWithFloats)
        }
        "corr" | "covar_samp" | "covar_pop" => Some(Fault::InexactWithFloats),
        _ if name.starts_with("regr_") => Some(Fault::InexactWithFloats),
        "bool_and" | "bool_or" | "bit_and" | "bit_or" | "bit_xor" => Some(Fault::CannotSubtract),
        "approx_median" | "approx_percentile_cont_with_weight" => Some(Fault::LargeState),
        "array_agg" => Some(Fault::KeepsOrder),
        "median" | "percentile_cont" | "percentile_disc" | "quantile_disc" | "mode" => {
            Some(Fault::Slow)
        }
        "string_agg" | "listagg" | "approx_distinct" | "approx_percentile_cont" => {
            Some(Fault::Slow)
        }
        _ => None,
    }
}

/// The twins of those among `functions` that need one.
pub(crate) fn twins(functions: &[Arc<AggregateUDF>]) -> Vec<Arc<AggregateUDF>> {
    functions.iter().filter(|function| fault(function.name()).is_some()).map(twin).collect()
}

fn twin(function: &Arc<AggregateUDF>) -> Arc<AggregateUDF> {
    let name = format!("sliding_{}", function.name());
    Arc::new(AggregateUDF::new_from_impl(Twin { name, inner: Arc::clone(function) }))
}

/// Gives a sliding window the twin of its aggregate, if it needs that. Says whether it has.
pub(crate) fn replace(expr: &mut Expr, schema: &DFSchema) -> bool {
    let Expr::WindowFunction(call) = expr else { return false };
    let WindowFunctionDefinition::AggregateUDF(function) = &mut call.fun else { return false };
    let Some(fault) = fault(function.name()) else { return false };
    let is_float = |arg: &Expr| arg.get_type(schema).is_ok_and(|kind| kind.is_floating());
    let is_exact = fault == Fault::InexactWithFloats && !call.params.args.iter().any(is_float);
    // A frame that only grows would slide if DataFusion turned it round to save a sort. It turns no twin.
    let frame = &call.params.window_frame;
    let is_whole = frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
    if is_exact || (is_whole && fault != Fault::KeepsOrder) {
        return false;
    }
    *function = twin(function);
    true
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Twin {
    name: String,
    inner: Arc<AggregateUDF>,
}

impl AggregateUDFImpl for Twin {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        self.inner.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.inner.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.inner.return_type(types)
    }

    fn return_field(&self, fields: &[FieldRef]) -> Result<FieldRef> {
        self.inner.return_field(fields)
    }

    fn default_value(&self, data_type: &DataType) -> Result<ScalarValue> {
        self.inner.default_value(data_type)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Interruptible(self.inner.accumulator(args)?)))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let function = Arc::clone(&self.inner);
        if matches!(fault(function.name()), Some(Fault::Slow | Fault::KeepsOrder)) {
            return Ok(Box::new(Interruptible(function.create_sliding_accumulator(args)?)));
        } else if args.is_distinct || fault(function.name()) == Some(Fault::LargeState) {
            return Replay::boxed(function, &args);
        }
        Ok(Box::new(Suffixes::new(replay::bind(function, &args)?)?))
    }
}
