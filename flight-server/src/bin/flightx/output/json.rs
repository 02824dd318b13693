//! JSON objects, in an array or one to a line.
//!
//! Arrow's encoder writes each row, with the exceptions of `json_values`. This file adds what goes
//! between the rows, and keeps control characters from a terminal.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch, StructArray};
use arrow::datatypes::Field;
use arrow::json::writer::{EncoderOptions, make_encoder};

use super::json_values::Exceptions;
use super::{Destination, Encoder};
use crate::failure::Outcome;
use crate::text;

pub(super) struct Json {
    in_array: bool,
    on_terminal: bool,
    has_rows: bool,
}

impl Json {
    pub(super) fn lines(to: Destination) -> Self {
        Self { in_array: false, on_terminal: to.is_terminal(), has_rows: false }
    }

    pub(super) fn array(to: Destination) -> Self {
        Self { in_array: true, ..Self::lines(to) }
    }
}

impl Encoder for Json {
    fn batch(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Outcome {
        let start = out.len();
        let rows = StructArray::from(batch.clone());
        let field = Arc::new(Field::new("row", rows.data_type().clone(), false));
        let exceptions = Arc::new(Exceptions::default());
        let options = EncoderOptions::default()
            .with_explicit_nulls(true)
            .with_encoder_factory(Arc::clone(&exceptions) as _);
        let mut encoder = make_encoder(&field, &rows, &options)?;
        for row in 0..batch.num_rows() {
            if self.in_array {
                out.extend_from_slice(if self.has_rows { b",\n" } else { b"[\n" });
            }
            self.has_rows = true;
            encoder.encode(row, out);
            exceptions.check()?;
            out.extend((!self.in_array).then_some(b'\n'));
        }
        if self.on_terminal {
            // JSON itself escapes only the first 32 control characters.
            for c in String::from_utf8_lossy(&out.split_off(start)).chars() {
                if text::is_control(c) && c != '\n' {
                    out.extend_from_slice(format!("\\u{:04x}", u32::from(c)).as_bytes());
                } else {
                    out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
                }
            }
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Outcome {
        if self.in_array {
            out.extend_from_slice(if self.has_rows { b"\n]\n" } else { b"[]\n" });
        }
        Ok(())
    }
}
