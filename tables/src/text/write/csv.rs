//! CSV after RFC 4180: a header, CRLF, and quotes where they are needed. As in PostgreSQL, NULL is
//! an empty field and the empty string is `""`, which Arrow's own writer cannot tell apart.

use std::borrow::Cow;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::error::ArrowError;

use super::cells::{self, Cells};

#[derive(Clone, Copy)]
pub struct CsvStyle {
    pub delimiter: u8,
    pub for_excel: bool,
    /// Whether a row of one NULL is `""`. It is an empty line otherwise, which most readers pass over.
    pub avoids_empty_lines: bool,
    /// Changes each value before it is written.
    pub escape: Option<fn(&str) -> Cow<'_, str>>,
}

impl Default for CsvStyle {
    fn default() -> Self {
        Self { delimiter: b',', for_excel: false, avoids_empty_lines: false, escape: None }
    }
}

impl CsvStyle {
    /// Excel needs a byte order mark to take a file for UTF-8.
    pub fn start(&self) -> &'static [u8] {
        if self.for_excel { "\u{feff}".as_bytes() } else { b"" }
    }

    pub fn header(&self, schema: &Schema, out: &mut Vec<u8>) {
        for (index, field) in schema.fields().iter().enumerate() {
            out.extend((index > 0).then_some(self.delimiter));
            self.field(field.name(), false, out);
        }
        out.extend_from_slice(b"\r\n");
    }

    pub fn rows(&self, batch: &RecordBatch, out: &mut Vec<u8>) -> Result<(), ArrowError> {
        let numbers = (batch.columns().iter()).map(|array| cells::is_number(array.data_type()));
        let columns: Vec<_> = Cells::of(batch)?.into_iter().zip(numbers).collect();
        let null = (self.avoids_empty_lines && columns.len() == 1).then_some("");
        let mut scratch = String::new();
        for row in 0..batch.num_rows() {
            for (index, (cells, is_number)) in columns.iter().enumerate() {
                out.extend((index > 0).then_some(self.delimiter));
                if let Some(value) = cells.get(row, &mut scratch)?.or(null) {
                    self.field(value, *is_number, out);
                }
            }
            out.extend_from_slice(b"\r\n");
        }
        Ok(())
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
                b'"' | b'\r' | b'\n' => true,
                _ if byte == self.delimiter => true,
                b',' | b';' | b'\t' => self.for_excel,
                _ => false,
            });
        let value = self.escape.map_or(value.into(), |escape| escape(value));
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
