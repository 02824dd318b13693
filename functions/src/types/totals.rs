//! The accumulators behind `sum`: they add in 128 bits, and check at the end that the total fits.
//!
//! Integers, decimals and durations all become the same 128-bit numbers first, and travel between
//! tasks in that form. So a sum of BIGINTs that fits never fails on the way, in whatever order it is added.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{cast, nullif};
use arrow::datatypes::{DataType, Decimal128Type, Field, FieldRef, Int64Type, UInt64Type};
use datafusion::common::{DataFusionError, Result, ScalarValue, exec_datafusion_err};
use datafusion::logical_expr::{Accumulator, EmitTo, GroupsAccumulator};
use datafusion::physical_expr::NullState;

/// The type of a partial total. It has no scale, and may use all 128 bits.
pub(super) const WIDE: DataType = DataType::Decimal128(38, 0);
const DECIMAL_LIMIT: u128 = 10_u128.pow(38);

/// An item of the list that a partial `sum(DISTINCT ...)` passes on.
pub(super) fn list_item() -> FieldRef {
    Arc::new(Field::new_list_field(WIDE, true))
}

fn overflow(result_type: &DataType) -> DataFusionError {
    exec_datafusion_err!("overflow: a sum does not fit {result_type}; cast its values to DOUBLE")
}

fn widen(values: &ArrayRef) -> Result<Decimal128Array> {
    let wide: Decimal128Array = match *values.data_type() {
        DataType::Decimal128(..) => values.as_primitive().clone(),
        DataType::Decimal32(_, scale) | DataType::Decimal64(_, scale) => {
            cast(values, &DataType::Decimal128(38, scale))?.as_primitive().clone()
        }
        DataType::UInt64 => values.as_primitive::<UInt64Type>().unary(i128::from),
        _ => cast(values, &DataType::Int64)?.as_primitive::<Int64Type>().unary(i128::from),
    };
    Ok(wide.with_data_type(WIDE))
}

fn narrow(totals: Decimal128Array, result_type: &DataType) -> Result<ArrayRef> {
    let too_large = |_| overflow(result_type);
    match result_type {
        DataType::Decimal128(..) => {
            if totals.iter().flatten().any(|total| total.unsigned_abs() >= DECIMAL_LIMIT) {
                return Err(overflow(result_type));
            }
            Ok(Arc::new(totals.with_data_type(result_type.clone())))
        }
        DataType::UInt64 => {
            let fitted = totals.try_unary::<_, UInt64Type, _>(u64::try_from);
            Ok(Arc::new(fitted.map_err(too_large)?))
        }
        _ => {
            let fitted = totals.try_unary::<_, Int64Type, _>(i64::try_from);
            Ok(cast(&fitted.map_err(too_large)?, result_type)?)
        }
    }
}

/// The sum or the mean of one group, or of a window's frame.
#[derive(Debug)]
pub(super) struct Total {
    result_type: DataType,
    is_mean: bool,
    sum: i128,
    count: u64,
    /// With DISTINCT: how often each value is there. Only its first copy is in `sum` and `count`.
    copies: Option<HashMap<i128, u64>>,
}

impl Total {
    pub fn new(result_type: &DataType, is_mean: bool, is_distinct: bool) -> Self {
        let copies = is_distinct.then(HashMap::new);
        Self { result_type: result_type.clone(), is_mean, sum: 0, count: 0, copies }
    }

    fn add(&mut self, values: &Decimal128Array) -> Result<()> {
        for value in values.iter().flatten() {
            if let Some(copies) = &mut self.copies {
                let copies = copies.entry(value).or_default();
                *copies += 1;
                if *copies > 1 {
                    continue;
                }
            }
            self.sum = self.sum.checked_add(value).ok_or_else(|| overflow(&self.result_type))?;
            self.count += 1;
        }
        Ok(())
    }
}

impl Accumulator for Total {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.add(&widen(&values[0])?)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for value in widen(&values[0])?.iter().flatten() {
            if let Some(copies) = &mut self.copies {
                if let Some(others @ 2..) = copies.get_mut(&value) {
                    *others -= 1;
                    continue;
                }
                copies.remove(&value);
            }
            self.sum = self.sum.checked_sub(value).ok_or_else(|| overflow(&self.result_type))?;
            self.count -= 1;
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    /// The distinct values, or else the sum, and for a mean the count after it.
    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        if let Some(copies) = &self.copies {
            let values = Decimal128Array::from_iter_values(copies.keys().copied());
            let values = Arc::new(values.with_data_type(WIDE));
            let offsets = OffsetBuffer::from_lengths([values.len()]);
            let list = ListArray::try_new(list_item(), offsets, values, None)?;
            return Ok(vec![ScalarValue::List(Arc::new(list))]);
        }
        let sum = (self.count > 0).then_some(self.sum);
        let mut state = vec![ScalarValue::new_primitive::<Decimal128Type>(sum, &WIDE)?];
        state.extend(self.is_mean.then(|| self.count.into()));
        Ok(state)
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        if self.copies.is_some() {
            let mut lists = states[0].as_list::<i32>().iter().flatten();
            return lists.try_for_each(|values| self.add(values.as_primitive()));
        }
        let count_before = self.count;
        self.add(states[0].as_primitive())?;
        if self.is_mean {
            let counts = states[1].as_primitive::<UInt64Type>();
            self.count = count_before + counts.iter().flatten().sum::<u64>();
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let result = match self.count {
            0 => None,
            count if self.is_mean => Some(self.sum / i128::from(count)),
            _ => Some(self.sum),
        };
        // A window asks for every row, so the commonest type takes a short cut.
        if self.result_type == DataType::Int64 {
            let fitted = result.map(i64::try_from).transpose();
            return Ok(ScalarValue::Int64(fitted.map_err(|_| overflow(&self.result_type))?));
        }
        ScalarValue::try_from_array(&narrow(vec![result].into(), &self.result_type)?, 0)
    }

    fn size(&self) -> usize {
        let entries = self.copies.as_ref().map_or(0, HashMap::capacity);
        size_of_val(self) + entries * size_of::<(i128, u64)>()
    }
}

/// The sums of all groups of an aggregation.
pub(super) struct GroupTotals {
    result_type: DataType,
    sums: Vec<i128>,
    /// Which groups have had a value.
    seen: NullState,
}

impl GroupTotals {
    pub fn new(result_type: &DataType) -> Self {
        Self { result_type: result_type.clone(), sums: Vec::new(), seen: NullState::new() }
    }

    fn take(&mut self, groups: EmitTo) -> Decimal128Array {
        let sums = groups.take_needed(&mut self.sums);
        Decimal128Array::new(sums.into(), self.seen.build(groups)).with_data_type(WIDE)
    }
}

impl GroupsAccumulator for GroupTotals {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        group_count: usize,
    ) -> Result<()> {
        self.sums.resize(group_count, 0);
        let sums = &mut self.sums[..];
        let mut has_overflowed = false;
        self.seen.accumulate(groups, &widen(&values[0])?, filter, group_count, |group, value| {
            match sums[group].checked_add(value) {
                Some(sum) => sums[group] = sum,
                None => has_overflowed = true,
            }
        });
        if has_overflowed { Err(overflow(&self.result_type)) } else { Ok(()) }
    }

    fn merge_batch(
        &mut self,
        sums: &[ArrayRef],
        groups: &[usize],
        group_count: usize,
    ) -> Result<()> {
        self.update_batch(sums, groups, None, group_count)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        let values = widen(&values[0])?;
        let Some(filter) = filter else { return Ok(vec![Arc::new(values)]) };
        let is_left_out: BooleanArray = filter.iter().map(|keeps| keeps != Some(true)).collect();
        Ok(vec![nullif(&values, &is_left_out)?])
    }

    fn state(&mut self, groups: EmitTo) -> Result<Vec<ArrayRef>> {
        Ok(vec![Arc::new(self.take(groups))])
    }

    fn evaluate(&mut self, groups: EmitTo) -> Result<ArrayRef> {
        narrow(self.take(groups), &self.result_type)
    }

    fn size(&self) -> usize {
        self.sums.capacity() * size_of::<i128>() + self.seen.size()
    }

    fn shrink_to_fit(&mut self) {
        self.sums.shrink_to_fit();
    }
}
