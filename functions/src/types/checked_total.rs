//! The accumulator behind `sum` of Decimal256 and `sum(DISTINCT interval)`, which fails on overflow.
//!
//! Both are rare, so it works value by value. Its states have the types of DataFusion's own: the sum
//! so far, or under DISTINCT a list of the values.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, Decimal256Type, i256};
use datafusion::common::{Result, ScalarValue, exec_err, internal_err};
use datafusion::logical_expr::Accumulator;

use super::intervals::length;

#[derive(Debug)]
pub(super) struct CheckedTotal {
    /// NULL without any values. Not used under DISTINCT.
    sum: ScalarValue,
    count: usize,
    /// Under DISTINCT: each value by its magnitude, and how often it has come.
    distinct: Option<BTreeMap<i256, (ScalarValue, usize)>>,
}

impl CheckedTotal {
    pub fn new(result_type: &DataType, is_distinct: bool) -> Result<Self> {
        let sum = ScalarValue::try_from(result_type)?;
        Ok(Self { sum, count: 0, distinct: is_distinct.then(BTreeMap::new) })
    }

    /// Those that are not NULL, in the type of the result.
    fn scalars(&self, values: &ArrayRef) -> Result<Vec<ScalarValue>> {
        if let ScalarValue::Decimal256(_, precision, scale) = self.sum
            && let Some(decimals) = values.as_primitive_opt::<Decimal256Type>()
        {
            let scalar = |digits| ScalarValue::Decimal256(Some(digits), precision, scale);
            return Ok(decimals.iter().flatten().map(scalar).collect());
        }
        let rows = (0..values.len()).filter(|row| values.is_valid(*row));
        rows.map(|row| ScalarValue::try_from_array(values, row)).collect()
    }
}

fn magnitude(value: &ScalarValue) -> Result<i256> {
    match value {
        ScalarValue::Decimal256(Some(digits), ..) => Ok(*digits),
        ScalarValue::IntervalMonthDayNano(Some(interval)) => Ok(i256::from_i128(length(*interval))),
        _ => internal_err!("a checked total cannot add {}", value.data_type()),
    }
}

fn add(sum: &ScalarValue, value: &ScalarValue) -> Result<ScalarValue> {
    if sum.is_null() { Ok(value.clone()) } else { Ok(typed_as(sum.add_checked(value)?, value)) }
}

/// Arrow gives a sum of decimals one digit more than its terms have.
fn typed_as(result: ScalarValue, term: &ScalarValue) -> ScalarValue {
    match (result, term) {
        (ScalarValue::Decimal256(digits, ..), ScalarValue::Decimal256(_, precision, scale)) => {
            ScalarValue::Decimal256(digits, *precision, *scale)
        }
        (other, _) => other,
    }
}

impl Accumulator for CheckedTotal {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in self.scalars(&values[0])? {
            self.count += 1;
            match &mut self.distinct {
                Some(seen) => seen.entry(magnitude(&value)?).or_insert((value, 0)).1 += 1,
                None => self.sum = add(&self.sum, &value)?,
            }
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in self.scalars(&values[0])? {
            self.count = self.count.saturating_sub(1);
            match &mut self.distinct {
                Some(seen) => match seen.get_mut(&magnitude(&value)?) {
                    Some((_, count @ 2..)) => *count -= 1,
                    _ => drop(seen.remove(&magnitude(&value)?)),
                },
                None if self.count == 0 => self.sum = ScalarValue::try_from(value.data_type())?,
                None => self.sum = typed_as(self.sum.sub_checked(&value)?, &value),
            }
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let Some(lists) = states[0].as_list_opt::<i32>() else { return self.update_batch(states) };
        lists.iter().flatten().try_for_each(|values| self.update_batch(&[values]))
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let Some(seen) = &self.distinct else { return Ok(vec![self.sum.clone()]) };
        let values: Vec<_> = seen.values().map(|(value, _)| value.clone()).collect();
        Ok(vec![ScalarValue::List(ScalarValue::new_list_nullable(&values, &self.sum.data_type()))])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let mut sum = self.sum.clone();
        for (value, _) in self.distinct.iter().flat_map(BTreeMap::values) {
            sum = add(&sum, value)?;
        }
        if let ScalarValue::Decimal256(Some(digits), precision, _) = sum {
            let limit = i256::from_i128(10).wrapping_pow(precision.into());
            if digits >= limit || digits <= limit.wrapping_neg() {
                return exec_err!("overflow: the sum has more than {precision} digits");
            }
        }
        Ok(sum)
    }

    fn size(&self) -> usize {
        let entries = self.distinct.as_ref().map_or(0, BTreeMap::len);
        size_of_val(self) + entries * size_of::<(i256, ScalarValue, usize)>()
    }
}
