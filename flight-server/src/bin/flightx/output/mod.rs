//! The formats of results. Each turns batches into bytes as they come, holding a bounded number of
//! rows at most. Only [`Encoder::finish`] writes what marks a result as whole, so one that fails
//! midway never has that mark.

mod csv;
mod ipc;
mod json;
mod layout;
mod lists;
mod sink;
mod table;
#[cfg(test)]
mod tests;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use clap::ValueEnum;
use flightx_tables::write::Cells;

pub(crate) use self::sink::{Output, write};
use crate::failure::Outcome;
use crate::text;

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub(crate) enum Format {
    #[default]
    Table,
    Vertical,
    Csv,
    ExcelCsv,
    Json,
    Ndjson,
    Markdown,
    Arrow,
}

#[derive(Clone, Copy)]
pub(crate) struct Destination {
    /// `None` for a file or a pipe.
    pub(crate) terminal_columns: Option<usize>,
    /// At the prompt a table may leave out what does not fit.
    pub(crate) may_cut: bool,
    /// No result has come before this one.
    pub(crate) is_first: bool,
}

impl Destination {
    fn is_terminal(self) -> bool {
        self.terminal_columns.is_some()
    }
}

/// Prints one result. Nothing is written before the first row, not even a header, so a statement
/// that fails early prints nothing.
pub(crate) trait Encoder {
    fn batch(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Outcome;

    /// Writes the rows that were held back, because the next ones are slow to come.
    fn release(&mut self, _out: &mut Vec<u8>) {}

    fn finish(&mut self, out: &mut Vec<u8>) -> Outcome;

    /// What was left out to fit the terminal.
    fn remark(&self) -> Option<String> {
        None
    }
}

impl Format {
    pub(crate) fn name(self) -> String {
        (self.to_possible_value()).map_or_else(String::new, |value| value.get_name().into())
    }

    pub(crate) fn names() -> Vec<String> {
        let formats = Self::value_variants().iter();
        formats.map(|format| format.name()).collect()
    }

    pub(crate) fn encoder(
        self,
        schema: &Schema,
        is_plan: bool,
        to: Destination,
    ) -> Outcome<Box<dyn Encoder>> {
        Ok(match self {
            Self::Table | Self::Vertical if is_plan => Box::new(lists::Bare::new(to)),
            Self::Table => Box::new(table::Table::new(schema, to)),
            Self::Vertical => Box::new(lists::Vertical::new(schema)),
            Self::Markdown => Box::new(lists::Markdown::new(schema, to)),
            Self::Csv => Box::new(csv::Csv::exact(schema, to)),
            Self::ExcelCsv => Box::new(csv::Csv::for_excel(schema, to)),
            Self::Json => Box::new(json::Json::array(to)),
            Self::Ndjson => Box::new(json::Json::lines(to)),
            Self::Arrow => Box::new(ipc::Ipc::new(schema)?),
        })
    }
}

/// One harmless line for a person to read. A value with no text does not hide the other rows.
fn readable(cells: &Cells, row: usize) -> Option<String> {
    match cells.get(row, &mut String::new()) {
        Ok(value) => value.map(|value| text::escape(value).into_owned()),
        Err(_) => Some("<out of range>".into()),
    }
}
