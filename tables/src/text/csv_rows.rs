//! Gathers the wanted fields of CSV records into columns of text.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewBuilder};
use arrow::datatypes::Schema;

use super::dialect::Dialect;
use super::fault::Outcome;
use super::records::{Record, Records};

pub(super) struct CsvRows {
    records: Records,
    columns: Columns,
}

struct Columns {
    dialect: Dialect,
    is_header_next: bool,
    /// Each with its field, if this file has it.
    builders: Vec<(Option<usize>, StringViewBuilder)>,
    lines: Vec<u64>,
}

impl CsvRows {
    /// With `is_start`, the text will be that of the file's beginning.
    pub fn new(dialect: Dialect, wanted: &Schema, is_start: bool) -> Self {
        let place = |name: &String| dialect.names.iter().position(|own| own.as_ref() == Some(name));
        let builders = wanted
            .fields()
            .iter()
            .map(|field| (place(field.name()), StringViewBuilder::new()))
            .collect();
        Self {
            records: Records::new(dialect.syntax, if is_start { dialect.skipped_lines } else { 0 }),
            columns: Columns {
                is_header_next: is_start && dialect.has_header,
                dialect,
                builders,
                lines: Vec::new(),
            },
        }
    }

    pub fn line(&self) -> u64 {
        self.records.line()
    }

    pub fn count(&self) -> usize {
        self.columns.lines.len()
    }

    pub fn feed(&mut self, text: &[u8]) -> Outcome {
        self.records.feed(text, &mut |record| self.columns.add(&record))
    }

    pub fn finish(&mut self) -> Outcome {
        self.records.finish(&mut |record| self.columns.add(&record))
    }

    /// The rows so far, and the line of each.
    pub fn take(&mut self) -> (Vec<ArrayRef>, Vec<u64>) {
        let columns = self
            .columns
            .builders
            .iter_mut()
            .map(|(_, builder)| Arc::new(builder.finish()) as ArrayRef);
        (columns.collect(), std::mem::take(&mut self.columns.lines))
    }
}

impl Columns {
    fn add(&mut self, record: &Record) -> Outcome {
        if self.is_header_next {
            self.is_header_next = record.is_blank();
        } else if self.dialect.is_row(record)? {
            self.lines.push(record.line);
            for (place, builder) in &mut self.builders {
                builder.append_option(place.and_then(|place| self.dialect.value(record, place)));
            }
        }
        Ok(())
    }
}
