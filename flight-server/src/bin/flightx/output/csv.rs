//! A result as CSV, just as COPY writes it. On a terminal, control characters are spelled out.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use flightx_tables::write::CsvStyle;

use super::{Destination, Encoder};
use crate::failure::Outcome;
use crate::text;

pub(super) struct Csv {
    /// Empty once written.
    header: Vec<u8>,
    style: CsvStyle,
}

impl Csv {
    pub(super) fn exact(schema: &Schema, to: Destination) -> Self {
        Self::new(schema, to, false)
    }

    pub(super) fn for_excel(schema: &Schema, to: Destination) -> Self {
        Self::new(schema, to, true)
    }

    fn new(schema: &Schema, to: Destination, for_excel: bool) -> Self {
        let escape = to.is_terminal().then_some(text::escape as _);
        let style = CsvStyle { for_excel, escape, ..CsvStyle::default() };
        let mut header = if to.is_first { style.start().to_vec() } else { Vec::new() };
        style.header(schema, &mut header);
        Self { header, style }
    }
}

impl Encoder for Csv {
    fn batch(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Outcome {
        out.append(&mut self.header);
        Ok(self.style.rows(batch, out)?)
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Outcome {
        out.append(&mut self.header);
        Ok(())
    }
}
