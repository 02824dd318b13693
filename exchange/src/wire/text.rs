//! Checks the UTF-8 of string views a column at a time.
//!
//! Arrow checks each string alone, which takes longer than moving it across a socket. So such columns
//! are read as binary views, whose bounds Arrow still checks, and become strings here.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryViewArray, RecordBatch, StringViewArray};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};

use crate::Result;

/// `schema` with binary views for its columns of string views, if it has any.
pub(super) fn as_binary(schema: &Schema) -> Option<SchemaRef> {
    let is_text = |field: &FieldRef| field.data_type() == &DataType::Utf8View;
    let binary = |field: &FieldRef| match is_text(field) {
        true => Arc::new(field.as_ref().clone().with_data_type(DataType::BinaryView)),
        false => Arc::clone(field),
    };
    let fields = schema.fields().iter();
    (fields.clone().any(is_text)).then(|| Arc::new(Schema::new(Vec::from_iter(fields.map(binary)))))
}

/// Gives `schema` back to a batch that was read [`as_binary`].
pub(super) fn restore(batch: &RecordBatch, schema: SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields()).map(|(column, field)| {
        Ok(match field.data_type() {
            DataType::Utf8View => Arc::new(to_text(column.as_binary_view().clone())?) as ArrayRef,
            _ => Arc::clone(column),
        })
    });
    let columns = columns.collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(schema, columns)?)
}

#[allow(unsafe_code)]
fn to_text(bytes: BinaryViewArray) -> Result<StringViewArray> {
    /// A view holds a length, and then a string of up to 12 bytes or the place of a longer one.
    const INLINE_BYTES: u32 = 12;
    let inline =
        |view: &u128| std::hint::select_unpredictable(*view as u32 <= INLINE_BYTES, *view, 0);
    let inline_bits = bytes.views().iter().map(inline).fold(0, |all, view| all | view);
    if inline_bits.to_le_bytes().is_ascii() && bytes.data_buffers().iter().all(|b| b.is_ascii()) {
        // SAFETY: every value lies in its view or in a data buffer, and any run of ASCII is UTF-8.
        return Ok(unsafe { bytes.to_string_view_unchecked() });
    }
    Ok(bytes.to_string_view()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_utf8_becomes_text_wherever_it_lies() {
        let convert = |odd: &[u8]| {
            let values = [b"short", odd, b"longer than twelve bytes"];
            to_text(BinaryViewArray::from_iter_values(values)).map(|text| text.value(1).to_owned())
        };
        for text in ["", "ascii", "é", "twelve bytes", "thirteen bytés"] {
            assert_eq!(convert(text.as_bytes()).unwrap(), text);
        }
        for length in 1..40 {
            for place in 0..length {
                let mut odd = vec![b'a'; length];
                odd[place] = 0x80;
                assert!(convert(&odd).is_err(), "{odd:?}");
            }
        }
    }
}
