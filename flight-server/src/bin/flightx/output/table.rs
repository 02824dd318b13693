//! The `table` format. The first rows settle the column widths and the rest stream; if a later
//! value is wider, the table widens from there on.
//!
//! In a file or a pipe every value is whole. On a terminal the table fits the width: at the prompt
//! by leaving things out and saying so, and in a script by wrapping, or by turning vertical.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use nu_ansi_term::Style;

use flightx_tables::write::{Cells, is_number};

use super::layout::{self, Column};
use super::lists::Vertical;
use super::readable;
use super::{Destination, Encoder};
use crate::failure::Outcome;
use crate::text;

const SAMPLE_ROWS: usize = 1000;
const SAMPLE_BYTES: usize = 4 << 20;
/// One huge value must not pad every other row to its size. It overflows its column instead.
const WIDEST_PADDING: usize = 200;

type Row = Vec<Option<String>>;

enum Shape {
    Undecided,
    Grid { widths: Vec<usize> },
    Records,
}

pub(super) struct Table {
    columns: Vec<Column>,
    to: Destination,
    shape: Shape,
    records: Vertical,
    held: Vec<Row>,
    held_bytes: usize,
    written_rows: usize,
    has_shortened: bool,
    header_style: Style,
    null_style: Style,
}

impl Table {
    pub(super) fn new(schema: &Schema, to: Destination) -> Self {
        let columns = schema.fields().iter().map(|field| Column {
            name: text::escape(field.name()).into_owned(),
            is_number: is_number(field.data_type()),
            value_width: 0,
        });
        Self {
            columns: columns.collect(),
            to,
            shape: Shape::Undecided,
            records: Vertical::new(schema),
            held: Vec::new(),
            held_bytes: 0,
            written_rows: 0,
            has_shortened: false,
            header_style: text::style(to.is_terminal(), Style::new().bold()),
            null_style: text::style(to.is_terminal(), Style::new().dimmed()),
        }
    }

    /// Opens the table, or changes its widths to suit the rows seen so far.
    fn reshape(&mut self, out: &mut Vec<u8>) {
        let widths = match self.to.terminal_columns {
            Some(room) => layout::fit(&self.columns, room),
            None => (self.columns.iter())
                .map(|column| column.full_width().min(WIDEST_PADDING))
                .collect(),
        };
        let loses_columns = widths.len() < self.columns.len() && !self.to.may_cut;
        match &self.shape {
            Shape::Records => return,
            Shape::Undecided | Shape::Grid { .. } if loses_columns => {
                self.records.skip(self.written_rows);
                self.shape = Shape::Records;
                return;
            }
            Shape::Grid { widths: old } if *old == widths => return,
            Shape::Grid { .. } => rule(['├', '┼', '┤'], &widths, out),
            Shape::Undecided => {
                rule(['┌', '┬', '┐'], &widths, out);
                let names: Row = self.columns.iter().map(|c| Some(c.name.clone())).collect();
                self.has_shortened |= self.line(&names, &widths, self.header_style, out);
                rule(['├', '┼', '┤'], &widths, out);
            }
        }
        self.shape = Shape::Grid { widths };
    }

    /// Returns whether a value was shortened.
    fn line(&self, row: &Row, widths: &[usize], style: Style, out: &mut Vec<u8>) -> bool {
        let mut has_shortened = false;
        let mut unwritten: Vec<&str> = (row.iter().take(widths.len()))
            .map(|value| value.as_deref().unwrap_or("NULL"))
            .collect();
        loop {
            for (index, (rest, &width)) in unwritten.iter_mut().zip(widths).enumerate() {
                let whole = std::mem::take(rest);
                let piece = if !self.to.is_terminal() || text::width(whole) <= width {
                    whole.into()
                } else if self.to.may_cut {
                    has_shortened = true;
                    text::shorten(whole, width)
                } else {
                    let (first, _) = text::split_at_width(whole, width);
                    // Taking a character in any case is what ends the loop.
                    let taken = first.len().max(whole.ceil_char_boundary(1));
                    *rest = &whole[taken..];
                    whole[..taken].into()
                };
                let padding = width.saturating_sub(text::width(&piece));
                let left = if self.columns[index].is_number { padding } else { 0 };
                let style = if row[index].is_some() { style } else { self.null_style };
                out.extend_from_slice("│ ".as_bytes());
                out.resize(out.len() + left, b' ');
                if style.is_plain() {
                    out.extend_from_slice(piece.as_bytes());
                } else {
                    out.extend_from_slice(style.paint(piece).to_string().as_bytes());
                }
                out.resize(out.len() + padding - left + 1, b' ');
            }
            out.extend_from_slice("│\n".as_bytes());
            if unwritten.iter().all(|rest| rest.is_empty()) {
                return has_shortened;
            }
        }
    }
}

fn rule([left, middle, right]: [char; 3], widths: &[usize], out: &mut Vec<u8>) {
    let spans: Vec<_> = widths.iter().map(|width| "─".repeat(width + 2)).collect();
    let spans = spans.join(middle.encode_utf8(&mut [0; 4]));
    out.extend_from_slice(format!("{left}{spans}{right}\n").as_bytes());
}

impl Encoder for Table {
    fn batch(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Outcome {
        let arrays = Cells::of(batch)?;
        for index in 0..batch.num_rows() {
            let row: Row = arrays.iter().map(|cells| readable(cells, index)).collect();
            for (column, value) in self.columns.iter_mut().zip(&row) {
                let value = value.as_deref().unwrap_or("NULL");
                column.value_width = column.value_width.max(text::width(value));
                self.held_bytes += value.len();
            }
            self.held.push(row);
        }
        if self.held.len() >= SAMPLE_ROWS || self.held_bytes >= SAMPLE_BYTES {
            self.release(out);
        }
        Ok(())
    }

    fn release(&mut self, out: &mut Vec<u8>) {
        self.reshape(out);
        self.held_bytes = 0;
        self.written_rows += self.held.len();
        for row in std::mem::take(&mut self.held) {
            match &self.shape {
                Shape::Grid { widths } => {
                    self.has_shortened |= self.line(&row, widths, Style::new(), out);
                }
                Shape::Records | Shape::Undecided => self.records.record(row.into_iter(), out),
            }
        }
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Outcome {
        self.release(out);
        match &self.shape {
            Shape::Grid { widths } => rule(['└', '┴', '┘'], widths, out),
            Shape::Records | Shape::Undecided => self.records.finish(out)?,
        }
        Ok(())
    }

    fn remark(&self) -> Option<String> {
        let Shape::Grid { widths } = &self.shape else {
            return None;
        };
        let (shown, all) = (widths.len(), self.columns.len());
        if shown < all {
            Some(format!("Only {shown} of {all} columns fit: .format vertical shows all."))
        } else {
            (self.has_shortened)
                .then(|| "Text was shortened to fit: .format vertical shows all.".into())
        }
    }
}
