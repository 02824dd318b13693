//! CSV after RFC 4180: a header, CRLF, and quotes where they are needed. As in PostgreSQL, NULL is
//! an empty field and the empty string is `""`, which Arrow's own writer cannot tell apart.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;

use super::cells::{self, Cells};
use super::{Destination, Encoder};
use crate::failure::Outcome;
use crate::text;

pub(super) struct Csv {
    /// Empty once written.
    header: Vec<u8>,
    for_excel: bool,
    on_terminal: bool,
}

impl Csv {
    pub(super) fn exact(schema: &Schema, to: Destination) -> Self {
        Self::new(schema, to, false)
    }

    pub(super) fn for_excel(schema: &Schema, to: Destination) -> Self {
        Self::new(schema, to, true)
    }

    fn new(schema: &Schema, to: Destination, for_excel: bool) -> Self {
        let csv = Self { header: Vec::new(), for_excel, on_terminal: to.is_terminal() };
        let mut header = Vec::new();
        if for_excel && to.is_first {
            header.extend_from_slice("\u{feff}".as_bytes());
        }
        for (index, field) in schema.fields().iter().enumerate() {
            header.extend((index > 0).then_some(b','));
            csv.field(field.name(), false, &mut header);
        }
        header.extend_from_slice(b"\r\n");
        Self { header, ..csv }
    }

    fn field(&self, value: &str, is_number: bool, out: &mut Vec<u8>) {
        // A spreadsheet would run these as formulas. A negative number must stay a number.
        let is_formula = self.for_excel
            && (value.starts_with(['\t', '\r'])
                || value.trim_start().starts_with(['=', '+', '-', '@']))
            && !(is_number && cells::is_finite(value));
        // Where Excel splits at semicolons or tabs, one could start a formula in a cell of its own.
        let needs_quotes = value.is_empty()
            || value.bytes().any(|byte| match byte {
                b',' | b'"' | b'\r' | b'\n' => true,
                b';' | b'\t' => self.for_excel,
                _ => false,
            });
        let value = if self.on_terminal { text::escape(value) } else { value.into() };
        out.extend(needs_quotes.then_some(b'"'));
        out.extend(is_formula.then_some(b'\''));
        if needs_quotes {
            out.extend_from_slice(value.replace('"', "\"\"").as_bytes());
            out.push(b'"');
        } else {
            out.extend_from_slice(value.as_bytes());
        }
    }
}

impl Encoder for Csv {
    fn batch(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Outcome {
        out.append(&mut self.header);
        let numbers = (batch.columns().iter()).map(|array| cells::is_number(array.data_type()));
        let columns: Vec<_> = Cells::of(batch)?.into_iter().zip(numbers).collect();
        let mut scratch = String::new();
        for row in 0..batch.num_rows() {
            for (index, (cells, is_number)) in columns.iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                if let Some(value) = cells.get(row, &mut scratch)? {
                    self.field(value, *is_number, out);
                }
            }
            out.extend_from_slice(b"\r\n");
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Outcome {
        out.append(&mut self.header);
        Ok(())
    }
}
