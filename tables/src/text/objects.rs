//! Splits JSON into its outermost objects, and knows the line in which each begins.
//!
//! They may stand one to a line, spread over lines, or in an array. Arrow's reader then parses them,
//! many at a time. It cannot say where it failed, so after a failure it is given them one by one.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::error::ArrowError;
use arrow::json::ReaderBuilder;
use arrow::json::reader::DecoderFactory;

use super::fault::{Fault, MAX_ROW_BYTES, Outcome, at, too_long};

#[derive(Default)]
pub(super) struct Objects {
    lines_before: u64,
    /// The objects that have not been taken, and then the one that is being read.
    text: Vec<u8>,
    ends: Vec<usize>,
    lines: Vec<u64>,
    first_line: u64,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    /// The line in which an array of the objects began, until it ends.
    open_array: Option<u64>,
    /// Whether some line was not just one object.
    pub is_irregular: bool,
}

impl Objects {
    pub fn line(&self) -> u64 {
        self.lines_before + 1
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn feed(&mut self, mut input: &[u8]) -> Outcome {
        while let [first, rest @ ..] = input {
            if self.depth > 0 || *first == b'{' {
                input = &input[self.read_object(input)?..];
                continue;
            }
            match (first, self.open_array) {
                (b'\n', _) => self.lines_before += 1,
                (b' ' | b'\t' | b'\r' | b',', _) => {}
                (b'[', None) => (self.open_array, self.is_irregular) = (Some(self.line()), true),
                (b']', Some(_)) => self.open_array = None,
                _ => return at(self.line(), "each row of a JSON file must be an object, in { }"),
            }
            input = rest;
        }
        Ok(())
    }

    /// Returns how many bytes belong to the object.
    fn read_object(&mut self, input: &[u8]) -> Outcome<usize> {
        if self.depth == 0 {
            self.first_line = self.line();
        }
        let mut read = 0;
        for byte in input {
            read += 1;
            match (byte, self.is_in_string) {
                (b'\n', true) => return at(self.line(), "a string is not closed in its line"),
                (_, true) if self.is_escaped => self.is_escaped = false,
                (b'\\', true) => self.is_escaped = true,
                (b'"', _) => self.is_in_string = !self.is_in_string,
                (b'\n', false) => (self.lines_before, self.is_irregular) = (self.line(), true),
                (b'{' | b'[', false) => self.depth += 1,
                (b'}' | b']', false) => self.depth -= 1,
                _ => {}
            }
            if self.depth == 0 {
                break;
            }
        }
        self.text.extend_from_slice(&input[..read]);
        if self.text.len() - self.ends.last().unwrap_or(&0) > MAX_ROW_BYTES {
            return too_long(self.first_line);
        }
        if self.depth == 0 {
            self.ends.push(self.text.len());
            self.lines.push(self.first_line);
        }
        Ok(read)
    }

    pub fn finish(&self) -> Outcome {
        match self.open_array {
            _ if self.depth > 0 => {
                Err(Fault::Unclosed { line: self.first_line, what: "the object" })
            }
            Some(line) => Err(Fault::Unclosed { line, what: "the array" }),
            None => Ok(()),
        }
    }

    pub fn lines(&self) -> &[u64] {
        &self.lines
    }

    /// Parses the objects that have ended, and returns them with their lines. There must be some.
    pub fn take(
        &mut self,
        reader: impl Fn() -> ReaderBuilder,
        decoders: Arc<dyn DecoderFactory>,
        explain: impl Fn(&str) -> String,
    ) -> Outcome<(RecordBatch, Vec<u64>)> {
        let parse = |text: &[u8], rows: usize| {
            let reader = reader().with_batch_size(rows).with_allow_non_finite_floats(true);
            let mut decoder = reader.with_decoder_factory(Arc::clone(&decoders)).build_decoder()?;
            let is_all_read = decoder.decode(text)? == text.len();
            let batch = decoder.flush()?.filter(|batch| is_all_read && batch.num_rows() == rows);
            batch.ok_or_else(|| ArrowError::JsonError("its brackets do not match".to_owned()))
        };
        let ends = std::mem::take(&mut self.ends);
        let lines = std::mem::take(&mut self.lines);
        let end = ends.last().copied().unwrap_or(0);
        let parsed = parse(&self.text[..end], ends.len());
        if parsed.is_err() {
            for ((start, end), line) in [0].iter().chain(&ends).zip(&ends).zip(&lines) {
                if let Err(ArrowError::JsonError(cause)) = parse(&self.text[*start..*end], 1) {
                    return at(*line, explain(&cause));
                }
            }
        }
        self.text.drain(..end);
        Ok((parsed?, lines))
    }
}
