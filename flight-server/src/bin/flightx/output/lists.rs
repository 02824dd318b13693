//! The formats for people that need no column widths: `vertical`, `markdown`, and a plan's bare text.
//!
//! So each row is written as soon as it comes.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;

use flightx_tables::write::{Cells, is_number};

use super::readable;
use super::{Destination, Encoder};
use crate::failure::Outcome;
use crate::text;

pub(super) struct Bare {
    on_terminal: bool,
}

impl Bare {
    pub(super) fn new(to: Destination) -> Self {
        Self { on_terminal: to.is_terminal() }
    }
}

impl Encoder for Bare {
    fn batch(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Outcome {
        let columns = Cells::of(batch)?;
        let mut scratch = String::new();
        for row in 0..batch.num_rows() {
            for cells in &columns {
                let plan = cells.get(row, &mut scratch)?.unwrap_or_default().trim_end();
                if self.on_terminal {
                    out.extend_from_slice(text::escape_lines(plan).as_bytes());
                } else {
                    out.extend_from_slice(plan.as_bytes());
                }
                out.push(b'\n');
            }
        }
        Ok(())
    }

    fn finish(&mut self, _out: &mut Vec<u8>) -> Outcome {
        Ok(())
    }
}

pub(super) struct Vertical {
    /// The column names, padded to one width.
    labels: Vec<String>,
    rows: usize,
}

impl Vertical {
    pub(super) fn new(schema: &Schema) -> Self {
        let names = schema.fields().iter().map(|field| text::escape(field.name()));
        let width = names.clone().map(|name| text::width(&name)).max();
        let pad = |name: &str| " ".repeat(width.unwrap_or(0) - text::width(name));
        Self { labels: names.map(|name| format!("{name}{}", pad(&name))).collect(), rows: 0 }
    }

    /// Counts rows that were printed another way.
    pub(super) fn skip(&mut self, rows: usize) {
        self.rows += rows;
    }

    pub(super) fn record(
        &mut self,
        values: impl Iterator<Item = Option<String>>,
        out: &mut Vec<u8>,
    ) {
        self.rows += 1;
        out.extend_from_slice(format!("── row {} ──\n", self.rows).as_bytes());
        for (label, value) in self.labels.iter().zip(values) {
            let value = value.as_deref().unwrap_or("NULL");
            out.extend_from_slice(format!("{label} │ {value}\n").as_bytes());
        }
    }
}

impl Encoder for Vertical {
    fn batch(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Outcome {
        let columns = Cells::of(batch)?;
        for row in 0..batch.num_rows() {
            self.record(columns.iter().map(|cells| readable(cells, row)), out);
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Outcome {
        out.extend_from_slice(format!("── {} ──\n", text::count(self.rows, "row")).as_bytes());
        Ok(())
    }
}

pub(super) struct Markdown {
    /// Empty once written.
    header: Vec<u8>,
}

impl Markdown {
    pub(super) fn new(schema: &Schema, to: Destination) -> Self {
        // Without a blank line, this table would read as more rows of the one before.
        let mut header = String::from(if to.is_first { "|" } else { "\n|" });
        let mut rule = String::from("\n|");
        for field in schema.fields() {
            markdown_cell(field.name(), &mut header);
            let is_number = is_number(field.data_type());
            rule += if is_number { " ---: |" } else { " --- |" };
        }
        Self { header: (header + &rule + "\n").into_bytes() }
    }
}

/// Keeps data from becoming markup, a link or HTML.
fn markdown_cell(value: &str, line: &mut String) {
    line.push(' ');
    for (index, part) in value.split('\n').enumerate() {
        line.push_str(if index > 0 { "<br>" } else { "" });
        let mut previous = ' ';
        for c in text::escape(part.strip_suffix('\r').unwrap_or(part)).chars() {
            // An underscore after a letter cannot open emphasis, and names are full of them.
            let is_markup = "\\|`*[]<>&~$".contains(c) || (c == '_' && !previous.is_alphanumeric());
            line.extend(is_markup.then_some('\\'));
            line.push(c);
            previous = c;
        }
    }
    line.push_str(" |");
}

impl Encoder for Markdown {
    fn batch(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Outcome {
        out.append(&mut self.header);
        let columns = Cells::of(batch)?;
        let mut scratch = String::new();
        for row in 0..batch.num_rows() {
            let mut line = String::from("|");
            for cells in &columns {
                markdown_cell(cells.get(row, &mut scratch)?.unwrap_or("NULL"), &mut line);
            }
            out.extend_from_slice(line.as_bytes());
            out.push(b'\n');
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Outcome {
        out.append(&mut self.header);
        Ok(())
    }
}
