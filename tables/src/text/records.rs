//! Splits CSV into records, and knows the line in which each begins.
//!
//! The parser is the one inside Arrow's reader. That reader itself counts records and not lines, refuses a
//! line of spaces, and takes the rest of a file for one value if a quote is never closed.

use csv_core::{ReadRecordResult, Reader, ReaderBuilder};
use serde::{Deserialize, Serialize};

use super::fault::{Fault, MAX_ROW_BYTES, Outcome, at, too_long};
use super::quotes::Quotes;

const MAX_FIELDS: usize = 1 << 14;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Syntax {
    pub delimiter: u8,
    pub quote: Option<u8>,
    pub escape: Option<u8>,
    /// What is counted as a line. A record may end in CR, LF or both, whatever this is.
    pub line_end: u8,
}

pub(super) struct Record<'a> {
    pub line: u64,
    text: &'a str,
    ends: &'a [usize],
}

impl<'a> Record<'a> {
    pub fn width(&self) -> usize {
        self.ends.len()
    }

    pub fn bytes(&self) -> usize {
        self.text.len()
    }

    /// A field that it does not have is empty.
    pub fn field(&self, place: usize) -> &'a str {
        let Some(&end) = self.ends.get(place) else { return "" };
        let start = place.checked_sub(1).map_or(0, |before| self.ends[before]);
        self.text.get(start..end).unwrap_or_default()
    }

    pub fn fields(&self) -> impl Iterator<Item = &'a str> {
        (0..self.width()).map(|place| self.field(place))
    }

    pub fn is_blank(&self) -> bool {
        self.text.chars().all(char::is_whitespace)
    }
}

pub(super) struct Records {
    parser: Reader,
    /// The parser takes the quotes out of `"a" b` without a word.
    quotes: Option<Quotes>,
    line_end: u8,
    skipped_lines: u64,
    line: u64,
    /// Of the record that is being read.
    first_line: Option<u64>,
    text: Vec<u8>,
    text_bytes: usize,
    ends: Vec<usize>,
    width: usize,
}

impl Records {
    pub fn new(syntax: Syntax, skipped_lines: u64) -> Self {
        let mut parser = ReaderBuilder::new();
        parser
            .delimiter(syntax.delimiter)
            .escape(syntax.escape.filter(|it| Some(*it) != syntax.quote));
        parser.quoting(syntax.quote.is_some()).quote(syntax.quote.unwrap_or(b'"'));
        Self {
            parser: parser.build(),
            quotes: syntax
                .quote
                .filter(|quote| syntax.escape.is_none_or(|it| it == *quote))
                .map(|quote| Quotes::new(syntax.delimiter, quote)),
            line_end: syntax.line_end,
            skipped_lines,
            line: 1,
            first_line: None,
            text: vec![0; 1024],
            text_bytes: 0,
            ends: vec![0; 64],
            width: 0,
        }
    }

    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn feed(&mut self, mut input: &[u8], each: &mut impl FnMut(Record) -> Outcome) -> Outcome {
        while let [first, rest @ ..] = input {
            let is_between = self.first_line.is_none() && b"\r\n".contains(first);
            if is_between || self.line <= self.skipped_lines {
                self.line += u64::from(*first == self.line_end);
                input = rest;
                continue;
            }
            let line = *self.first_line.get_or_insert(self.line);
            let (text, ends) = (&mut self.text[self.text_bytes..], &mut self.ends[self.width..]);
            let (outcome, read, written, fields) = self.parser.read_record(input, text, ends);
            self.line += input[..read].iter().filter(|byte| **byte == self.line_end).count() as u64;
            if self.quotes.as_mut().is_some_and(|quotes| !quotes.are_sound(&input[..read])) {
                return at(
                    line,
                    "a value goes on after its closing quote; say escape => '\\' if quotes are written as \\\", or quote => '' if they are only characters",
                );
            }
            self.text_bytes += written;
            self.width += fields;
            input = &input[read..];
            match outcome {
                ReadRecordResult::InputEmpty | ReadRecordResult::End => {}
                ReadRecordResult::OutputFull if self.text.len() >= MAX_ROW_BYTES => {
                    return too_long(line);
                }
                ReadRecordResult::OutputFull => self.text.resize(2 * self.text.len(), 0),
                ReadRecordResult::OutputEndsFull if self.ends.len() >= MAX_FIELDS => {
                    return at(
                        line,
                        format!("the row has more fields than the limit of {MAX_FIELDS}"),
                    );
                }
                ReadRecordResult::OutputEndsFull => self.ends.resize(2 * self.ends.len(), 0),
                ReadRecordResult::Record => {
                    let text = str::from_utf8(&self.text[..self.text_bytes]);
                    let text = text.map_err(|_| Fault::NotEncodedAs("UTF-8"))?;
                    each(Record { line, text, ends: &self.ends[..self.width] })?;
                    (self.first_line, self.text_bytes, self.width) = (None, 0, 0);
                }
            }
        }
        Ok(())
    }

    /// The last line needs no end.
    pub fn finish(&mut self, each: &mut impl FnMut(Record) -> Outcome) -> Outcome {
        if self.first_line.is_some() {
            self.feed(b"\n", each)?;
        }
        self.first_line
            .map_or(Ok(()), |line| Err(Fault::Unclosed { line, what: "a quote in the row" }))
    }
}
