//! Values of any Arrow type as text, with NULL kept apart from every string.
//!
//! The text is that of Arrow's formatter. The formats for people and the delimited ones share it.

use arrow::array::{Array, RecordBatch};
use arrow::buffer::NullBuffer;
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, FormatOptions};

/// The word appears only inside lists, maps and structs.
const EXACT: FormatOptions = FormatOptions::new().with_null("NULL").with_display_error(false);

pub struct Cells<'a> {
    formatter: ArrayFormatter<'a>,
    nulls: Option<NullBuffer>,
}

impl<'a> Cells<'a> {
    pub(super) fn new(array: &'a dyn Array) -> Result<Self, ArrowError> {
        Ok(Self {
            formatter: ArrayFormatter::try_new(array, &EXACT)?,
            nulls: array.logical_nulls(),
        })
    }

    pub fn of(batch: &'a RecordBatch) -> Result<Vec<Self>, ArrowError> {
        let columns = batch.columns().iter();
        columns.map(|array| Self::new(array.as_ref())).collect()
    }

    /// The value's text, in `scratch`, or `None` for NULL. Fails on a value that has no text, such
    /// as a date beyond the calendar.
    pub fn get<'s>(
        &self,
        row: usize,
        scratch: &'s mut String,
    ) -> Result<Option<&'s str>, ArrowError> {
        if self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return Ok(None);
        }
        scratch.clear();
        self.formatter.value(row).write(scratch)?;
        Ok(Some(scratch))
    }
}

pub fn is_number(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_number(values),
        DataType::RunEndEncoded(_, values) => is_number(values.data_type()),
        _ => data_type.is_numeric(),
    }
}

/// Tells a number's text from `NaN`, `inf` and `-inf`.
pub(super) fn is_finite(number: &str) -> bool {
    number.ends_with(|c: char| c.is_ascii_digit())
}
