//! One batch of arguments on its way through a kernel.
//!
//! A kernel picks the method of [`Call`] for its type of result, and gives it a closure that computes
//! one [`Row`]. A row with a NULL argument gives NULL, and the closure never sees it.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, Date32Array, Float64Array, Int64Array, ListBuilder,
    StringViewBuilder,
};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{
    DataType, Date32Type, Float64Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType,
    TimeUnit,
};
use datafusion::common::{DataFusionError, Result};
use datafusion::logical_expr::ColumnarValue;

use super::kind::Kind;
use super::moment::Moment;

/// Computes one row. `None` is NULL.
type Compute<'f, 'a, T> = &'f mut dyn FnMut(Row<'a>) -> Result<Option<T>>;

struct Argument {
    /// A constant has one value, which stands for all rows.
    values: ArrayRef,
    is_constant: bool,
    nulls: Option<NullBuffer>,
    /// Set for timestamps, whose `values` are plain counts of the unit.
    unit: Option<TimeUnit>,
    zone: Option<Tz>,
}

pub(crate) struct Call {
    function: &'static str,
    arguments: Vec<Argument>,
    rows: usize,
    result_type: DataType,
}

impl Call {
    pub(super) fn new(function: &'static str, rows: usize, result_type: DataType) -> Self {
        Self { function, arguments: Vec::new(), rows, result_type }
    }

    pub(super) fn push(&mut self, argument: ColumnarValue, kind: Kind) -> Result<()> {
        let is_constant = matches!(argument, ColumnarValue::Scalar(_));
        let values =
            kind.convert(argument.into_array(if is_constant { 1 } else { self.rows })?)?;
        let nulls = values.logical_nulls();
        let (values, unit, zone) = match (kind, values.data_type()) {
            (Kind::Timestamp, DataType::Timestamp(unit, zone)) => {
                let zone = zone.as_deref().map(str::parse).transpose()?;
                (cast(&values, &DataType::Int64)?, Some(*unit), zone)
            }
            _ => (values, None, None),
        };
        self.arguments.push(Argument { values, is_constant, nulls, unit, zone });
        Ok(())
    }

    pub fn result_type(&self) -> &DataType {
        &self.result_type
    }

    /// Every row, also those with NULLs.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        (0..self.rows).map(|index| Row { arguments: &self.arguments, index })
    }

    fn compute<'a, T>(&self, row: Row<'a>, compute: Compute<'_, 'a, T>) -> Result<Option<T>> {
        if (0..row.len()).any(|position| row.is_null(position)) {
            return Ok(None);
        }
        compute(row).map_err(|error| match error {
            DataFusionError::Execution(cause) => {
                DataFusionError::Execution(format!("{}: {cause}", self.function))
            }
            other => other,
        })
    }

    fn collect<'a, T>(&'a self, compute: Compute<'_, 'a, T>) -> Result<Vec<Option<T>>> {
        self.rows().map(|row| self.compute(row, compute)).collect()
    }

    pub fn booleans<'a>(&'a self, compute: Compute<'_, 'a, bool>) -> Result<ArrayRef> {
        Ok(Arc::new(BooleanArray::from(self.collect(compute)?)))
    }

    pub fn integers<'a>(&'a self, compute: Compute<'_, 'a, i64>) -> Result<ArrayRef> {
        Ok(Arc::new(Int64Array::from(self.collect(compute)?)))
    }

    pub fn doubles<'a>(&'a self, compute: Compute<'_, 'a, f64>) -> Result<ArrayRef> {
        Ok(Arc::new(Float64Array::from(self.collect(compute)?)))
    }

    pub fn texts<'a>(&'a self, compute: Compute<'_, 'a, Cow<'a, str>>) -> Result<ArrayRef> {
        let mut texts = StringViewBuilder::with_capacity(self.rows);
        for row in self.rows() {
            texts.append_option(self.compute(row, compute)?);
        }
        Ok(Arc::new(texts.finish()))
    }

    pub fn text_lists<'a>(
        &'a self,
        compute: Compute<'_, 'a, Vec<Option<Cow<'a, str>>>>,
    ) -> Result<ArrayRef> {
        let mut lists = ListBuilder::new(StringViewBuilder::new());
        for row in self.rows() {
            lists.append_option(self.compute(row, compute)?);
        }
        Ok(Arc::new(lists.finish()))
    }

    /// Gives dates or timestamps, whichever the form returns.
    pub fn moments<'a>(&'a self, compute: Compute<'_, 'a, Moment>) -> Result<ArrayRef> {
        let DataType::Timestamp(unit, _) = self.result_type else {
            let day = |moment: Moment| Date32Type::from_naive_date(moment.local().date());
            let days = self.collect(&mut |row| Ok(compute(row)?.map(day)))?;
            return Ok(Arc::new(Date32Array::from(days)));
        };
        let ticks = self.integers(&mut |row| compute(row)?.map(|m| m.ticks(unit)).transpose())?;
        Ok(cast(&ticks, &self.result_type)?)
    }
}

/// The arguments of one row, by position. Each must be read as the kind that the form declares.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    arguments: &'a [Argument],
    index: usize,
}

impl<'a> Row<'a> {
    pub fn len(self) -> usize {
        self.arguments.len()
    }

    /// Whether an optional argument was given.
    pub fn has(self, position: usize) -> bool {
        position < self.len()
    }

    /// The array that holds the argument, and its place there.
    pub fn value(self, position: usize) -> (&'a dyn Array, usize) {
        let argument = &self.arguments[position];
        (argument.values.as_ref(), if argument.is_constant { 0 } else { self.index })
    }

    fn is_null(self, position: usize) -> bool {
        let nulls = self.arguments[position].nulls.as_ref();
        nulls.is_some_and(|nulls| nulls.is_null(self.value(position).1))
    }

    pub fn text(self, position: usize) -> &'a str {
        let (values, index) = self.value(position);
        values.as_string_view().value(index)
    }

    pub fn integer(self, position: usize) -> i64 {
        let (values, index) = self.value(position);
        values.as_primitive::<Int64Type>().value(index)
    }

    pub fn number(self, position: usize) -> f64 {
        let (values, index) = self.value(position);
        values.as_primitive::<Float64Type>().value(index)
    }

    pub fn interval(self, position: usize) -> IntervalMonthDayNano {
        let (values, index) = self.value(position);
        values.as_primitive::<IntervalMonthDayNanoType>().value(index)
    }

    pub fn moment(self, position: usize) -> Result<Moment> {
        let argument = &self.arguments[position];
        if let Some(unit) = argument.unit {
            return Moment::from_ticks(self.integer(position), unit, argument.zone);
        }
        let (values, index) = self.value(position);
        let days = values.as_primitive::<Date32Type>().value(index);
        Moment::from_ticks(i64::from(days) * 86_400, TimeUnit::Second, None)
    }
}
