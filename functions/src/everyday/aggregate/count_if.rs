//! `count_if`: how many values are true, or NULL if there are no values, as in DuckDB.
//!
//! That is the sum of the values as integers, which is what the optimiser makes of it outside windows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, AggregateFunctionSimplification};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, Signature, Volatility, cast,
};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct CountIf {
    name: &'static str,
    signature: Signature,
    sum: Arc<AggregateUDF>,
}

impl CountIf {
    pub fn new(name: &'static str, sum: Arc<AggregateUDF>) -> Self {
        let signature = Signature::exact(vec![DataType::Boolean], Volatility::Immutable);
        Self { name, signature, sum }
    }
}

impl AggregateUDFImpl for CountIf {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Int64)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Counts { trues: 0, values: 0, is_distinct: args.is_distinct }))
    }

    fn simplify(&self) -> Option<AggregateFunctionSimplification> {
        let sum = Arc::clone(&self.sum);
        Some(Box::new(move |mut call, _| {
            let conditions = call.params.args.into_iter();
            call.params.args = conditions.map(|value| cast(value, DataType::Int64)).collect();
            call.params.order_by.clear();
            call.func = Arc::clone(&sum);
            Ok(Expr::AggregateFunction(call))
        }))
    }
}

#[derive(Debug)]
struct Counts {
    trues: i64,
    /// Only tells whether there are any, so a merged state counts as one.
    values: i64,
    is_distinct: bool,
}

impl Counts {
    fn add(&mut self, conditions: &ArrayRef, sign: i64) {
        self.trues += sign * conditions.as_boolean().true_count() as i64;
        self.values += sign * (conditions.len() - conditions.null_count()) as i64;
    }
}

impl Accumulator for Counts {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.add(&arguments[0], 1);
        Ok(())
    }

    fn retract_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.add(&arguments[0], -1);
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        for trues in states[0].as_primitive::<Int64Type>().iter().flatten() {
            self.trues += trues;
            self.values += 1;
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let trues = if self.is_distinct { self.trues.min(1) } else { self.trues };
        Ok(ScalarValue::Int64((self.values > 0).then_some(trues)))
    }

    fn size(&self) -> usize {
        size_of_val(self)
    }
}
