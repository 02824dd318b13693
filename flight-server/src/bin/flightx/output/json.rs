//! JSON objects, in an array or one to a line.
//!
//! Each row is written as COPY writes it. This file adds what goes between the rows, and keeps control
//! characters from a terminal.

use arrow::array::RecordBatch;
use flightx_tables::write::json_rows;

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
        json_rows(batch, |row| {
            if self.in_array {
                out.extend_from_slice(if self.has_rows { b",\n" } else { b"[\n" });
            }
            self.has_rows = true;
            out.extend_from_slice(row);
            out.extend((!self.in_array).then_some(b'\n'));
        })?;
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
