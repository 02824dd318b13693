//! Rows as CSV and as JSON, with nothing lost. COPY and the shell both write through this.

mod cells;
mod csv;
mod json_values;

use std::sync::Arc;

use arrow::array::{Array, RecordBatch, StructArray};
use arrow::datatypes::Field;
use arrow::error::ArrowError;
use arrow::json::writer::{EncoderOptions, make_encoder};

pub use self::cells::{Cells, is_number};
pub use self::csv::CsvStyle;
use self::json_values::Exceptions;

/// Gives `each` the text of every row, as an object.
pub fn json_rows(batch: &RecordBatch, mut each: impl FnMut(&[u8])) -> Result<(), ArrowError> {
    let rows = StructArray::from(batch.clone());
    let field = Arc::new(Field::new("row", rows.data_type().clone(), false));
    let exceptions = Arc::new(Exceptions::default());
    let options = EncoderOptions::default()
        .with_explicit_nulls(true)
        .with_encoder_factory(Arc::clone(&exceptions) as _);
    let mut encoder = make_encoder(&field, &rows, &options)?;
    let mut text = Vec::new();
    for row in 0..batch.num_rows() {
        text.clear();
        encoder.encode(row, &mut text);
        exceptions.check()?;
        each(&text);
    }
    Ok(())
}
