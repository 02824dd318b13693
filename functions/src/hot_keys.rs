//! The two functions by which the planner spreads a join's hot keys. Both take whether a row's key is hot,
//! and `n`, a literal.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int32Array, ListArray};
use arrow::datatypes::{DataType, Int32Type};
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

static TURNS: AtomicUsize = AtomicUsize::new(0);

/// For a hot row the numbers below `n` in turn, and else 0. It is volatile, so that it is computed only once.
pub fn spread_hot_keys() -> Arc<ScalarUDF> {
    HotKeys::udf(Side::Probe, Volatility::Volatile)
}

/// For a hot row the list of all numbers below `n`, and else `[0]`.
pub fn copy_hot_keys() -> Arc<ScalarUDF> {
    HotKeys::udf(Side::Build, Volatility::Immutable)
}

fn in_turn(are_hot: &BooleanArray, n: i32) -> ArrayRef {
    let mut turn = (TURNS.fetch_add(are_hot.true_count(), Relaxed) % n as usize) as i32;
    let number = |is_hot| {
        turn = (turn + i32::from(is_hot)) % n;
        if is_hot { turn } else { 0 }
    };
    Arc::new(Int32Array::from_iter_values(are_hot.values().iter().map(number)))
}

fn all_numbers(are_hot: &BooleanArray, n: i32) -> ArrayRef {
    let list = |is_hot| Some((0..if is_hot { n } else { 1 }).map(Some));
    Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(are_hot.values().iter().map(list)))
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Side {
    Build,
    Probe,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct HotKeys(Side, Signature);

impl HotKeys {
    fn udf(side: Side, volatility: Volatility) -> Arc<ScalarUDF> {
        let signature = Signature::exact(vec![DataType::Boolean, DataType::Int32], volatility);
        Arc::new(Self(side, signature).into())
    }
}

impl ScalarUDFImpl for HotKeys {
    fn name(&self) -> &str {
        match self.0 {
            Side::Build => "copy_hot_keys",
            Side::Probe => "spread_hot_keys",
        }
    }

    fn signature(&self) -> &Signature {
        &self.1
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(match self.0 {
            Side::Build => DataType::new_list(DataType::Int32, true),
            Side::Probe => DataType::Int32,
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let [are_hot, ColumnarValue::Scalar(ScalarValue::Int32(Some(n @ 1..=4096)))] =
            &call.args[..]
        else {
            return exec_err!("{} is only for the planner", self.name());
        };
        let are_hot = are_hot.to_array(call.number_rows)?;
        Ok(ColumnarValue::Array(match self.0 {
            Side::Build => all_numbers(are_hot.as_boolean(), *n),
            Side::Probe => in_turn(are_hot.as_boolean(), *n),
        }))
    }
}
