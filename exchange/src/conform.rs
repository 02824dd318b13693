//! Gives a batch the schema that its next reader expects.
//!
//! Batches with the same values differ in names, nullability and encoding: between the branches of
//! a UNION, between uploads, and between a plan and what its operators really yield.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;

/// A batch of `schema`, with a cast of each column that has another type. Columns beyond those of
/// `schema` are left out. `rows` counts the rows even where there are no columns.
pub fn conform(
    columns: &[ArrayRef],
    rows: usize,
    schema: &SchemaRef,
) -> Result<RecordBatch, ArrowError> {
    let mut typed = Vec::with_capacity(schema.fields().len());
    for (column, field) in columns.iter().zip(schema.fields()) {
        typed.push(match column.data_type() == field.data_type() {
            true => Arc::clone(column),
            false => cast(column, field.data_type())?,
        });
    }
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(Arc::clone(schema), typed, &options)
}
