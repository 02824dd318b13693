//! `arg_max(value, key)` and `arg_min`: the value in the row with the greatest or the least key.
//!
//! Rows where either is NULL do not count, as in DuckDB. Outside windows, the optimiser makes it
//! `first_value(value ORDER BY key)` over the other rows.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, make_comparator};
use arrow::buffer::NullBuffer;
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::{
    AccumulatorArgs, AggregateFunctionSimplification, StateFieldsArgs,
};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, Signature, Volatility,
};

use super::without_dictionary;
use crate::sliding::Replay;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct ArgExtreme {
    name: &'static str,
    signature: Signature,
    /// The order of keys in which the winner comes first.
    descending: bool,
    first_value: Arc<AggregateUDF>,
}

impl ArgExtreme {
    pub fn least(name: &'static str, first_value: Arc<AggregateUDF>) -> Self {
        let signature = Signature::user_defined(Volatility::Immutable);
        Self { name, signature, descending: false, first_value }
    }

    pub fn greatest(name: &'static str, first_value: Arc<AggregateUDF>) -> Self {
        Self { descending: true, ..Self::least(name, first_value) }
    }
}

impl AggregateUDFImpl for ArgExtreme {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let [value, key] = take_function_args(self.name, types)?;
        Ok(vec![without_dictionary(value), without_dictionary(key)])
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        let [value, _] = take_function_args(self.name, types)?;
        Ok(value.clone())
    }

    /// The state is the best row so far.
    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let field = |(part, input): (&str, &FieldRef)| {
            Arc::new(Field::new(
                format_state_name(args.name, part),
                input.data_type().clone(),
                true,
            ))
        };
        Ok(["value", "key"].into_iter().zip(args.input_fields).map(field).collect())
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(BestRow {
            value: ScalarValue::try_new_null(args.expr_fields[0].data_type())?,
            key: ScalarValue::try_new_null(args.expr_fields[1].data_type())?,
            order: SortOptions { descending: self.descending, nulls_first: self.descending },
        }))
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Replay::boxed(Arc::new(self.clone().into()), &args)
    }

    fn simplify(&self) -> Option<AggregateFunctionSimplification> {
        let this = self.clone();
        Some(Box::new(move |mut call, _| {
            let params = &mut call.params;
            let [value, key] = take_function_args(this.name, params.args.clone())?;
            // The rewrite computes each twice, which must give the same result.
            if value.is_volatile() || key.is_volatile() {
                return Ok(Expr::AggregateFunction(call));
            }
            let counts = value.clone().is_not_null().and(key.clone().is_not_null());
            params.filter = Some(Box::new(match params.filter.take() {
                Some(filter) => counts.and(filter.is_true()),
                None => counts,
            }));
            // The call's own ORDER BY decides between equal keys.
            params.order_by.insert(0, key.sort(!this.descending, this.descending));
            params.args = vec![value];
            params.distinct = false;
            call.func = Arc::clone(&this.first_value);
            Ok(Expr::AggregateFunction(call))
        }))
    }
}

/// Both are NULL until there is a row.
#[derive(Debug)]
struct BestRow {
    value: ScalarValue,
    key: ScalarValue,
    order: SortOptions,
}

impl Accumulator for BestRow {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        let values = &arguments[0];
        let keys = &arguments[1];
        let nulls =
            NullBuffer::union(values.logical_nulls().as_ref(), keys.logical_nulls().as_ref());
        let rows = (0..keys.len()).filter(|row| nulls.as_ref().is_none_or(|n| n.is_valid(*row)));
        let compare = make_comparator(keys, keys, self.order)?;
        let Some(best) = rows.min_by(|a, b| compare(*a, *b)) else { return Ok(()) };
        let compare_to_known = make_comparator(keys, &self.key.to_array()?, self.order)?;
        if self.key.is_null() || compare_to_known(best, 0).is_lt() {
            self.value = ScalarValue::try_from_array(values, best)?.compacted();
            self.key = ScalarValue::try_from_array(keys, best)?.compacted();
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.value.clone(), self.key.clone()])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.value.clone())
    }

    fn size(&self) -> usize {
        self.value.size() + self.key.size() + size_of_val(&self.order)
    }
}
