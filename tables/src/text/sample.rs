//! Reads the start of a text file, and learns its dialect and the shapes of its columns.
//!
//! It is to a text file what the footer is to Parquet: the coordinator reads it once for each version.

use std::sync::Arc;

use datafusion::common::{Result, plan_err};
use encoding_rs::Encoding;
use object_store::ObjectMeta;

use super::cuts::WINDOW_BYTES;
use super::decode::{Ends, Text};
use super::dialect::Dialect;
use super::fault::{Fault, MAX_ROW_BYTES, Outcome};
use super::guess::Guess;
use super::objects::Objects;
use super::options::TextOptions;
use super::records::{Record, Records};
use super::shape::{Learner, Members, Shape};
use crate::file::{Copies, OpenFile, Store};
use crate::kinds::TextFormat;

const SAMPLE_BYTES: usize = 1 << 20;
/// Only the estimate of a compressed file's rows depends on it.
const USUAL_COMPRESSION: u64 = 5;

#[derive(Debug)]
pub(crate) struct Sample {
    pub(super) columns: Members,
    /// JSON has none, and nor has a file without rows.
    pub(super) dialect: Option<Dialect>,
    pub(super) encoding: &'static Encoding,
    pub(super) checksum: u64,
    pub(super) may_cut: bool,
    /// An estimate.
    pub(super) rows: usize,
    pub(super) warning: Option<String>,
}

impl Sample {
    pub fn has_rows(&self) -> bool {
        self.rows > 0
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.all.iter().map(|(name, _)| name.as_str())
    }
}

pub(crate) async fn sample(
    store: &Store,
    listed: &ObjectMeta,
    options: &TextOptions,
) -> Result<Sample> {
    let encoding = options.encoding;
    let mut sample = Sample {
        columns: Members::default(),
        dialect: None,
        encoding,
        checksum: 0,
        may_cut: false,
        warning: None,
        rows: 0,
    };
    if listed.size == 0 {
        return Ok(sample);
    }
    let file = Arc::new(OpenFile::open(store, listed, Copies::Refused).await?);
    let ends = Ends::of(&file).await?;
    let other = match ends.start[..] {
        [b'P', b'A', b'R', b'1', ..] => Some("Parquet"),
        [b'P', b'K', 3, 4, ..] => Some("a ZIP archive or a workbook"),
        [b'B', b'Z', b'h', _, b'1', b'A', ..] | [0xfd, b'7', b'z', ..] => {
            Some("compressed with neither gzip nor zstd")
        }
        _ => None,
    };
    if let Some(other) = other {
        return plan_err!("'{}' is {other}, and cannot be read as {}", file.name(), options.format);
    }
    let text = Text::new(&file, 0..file.size(), ends.compression(), encoding)?;
    let mut reading =
        Reading { file: file.name().into(), options, text, bytes: 0, line: 1, is_whole: false };
    let outcome = match options.format {
        TextFormat::Csv => reading.csv(&mut sample).await,
        TextFormat::Json => reading.json(&mut sample).await,
    };
    outcome.map_err(|fault| fault.in_file(file.name(), 0, reading.line))?;

    let is_compressed = ends.compression().is_compressed();
    if !reading.is_whole {
        let all_bytes = file.size() * if is_compressed { USUAL_COMPRESSION } else { 1 };
        sample.rows = (sample.rows as f64 * all_bytes as f64 / reading.bytes as f64) as usize;
    }
    sample.encoding = reading.text.encoding();
    sample.checksum = ends.checksum;
    let is_line_end_one_byte =
        sample.encoding == encoding_rs::UTF_8 || sample.encoding.is_single_byte();
    sample.may_cut &= options.may_cut && !is_compressed && is_line_end_one_byte;
    Ok(sample)
}

struct Reading<'a> {
    file: Arc<str>,
    options: &'a TextOptions,
    text: Text,
    bytes: usize,
    line: u64,
    is_whole: bool,
}

impl Reading<'_> {
    async fn next(&mut self) -> Outcome<Option<Vec<u8>>> {
        tokio::task::coop::consume_budget().await;
        let piece = self.text.next().await?.map(<[u8]>::to_vec);
        self.is_whole = piece.is_none();
        self.bytes += piece.as_ref().map_or(0, Vec::len);
        self.line += piece.iter().flatten().filter(|byte| **byte == b'\n').count() as u64;
        Ok(piece)
    }

    fn has_enough(&self, rows: usize) -> bool {
        self.options
            .sample_rows
            .map_or(rows > 0 && self.bytes >= SAMPLE_BYTES, |wanted| rows >= wanted)
    }

    async fn csv(&mut self, sample: &mut Sample) -> Outcome {
        let mut start = Vec::new();
        let lines = self.options.skipped_lines.unwrap_or(0).saturating_add(3);
        while (self.bytes < SAMPLE_BYTES || (self.line < lines && self.bytes < 2 * MAX_ROW_BYTES))
            && let Some(piece) = self.next().await?
        {
            start.extend(piece);
        }
        let Some(dialect) = Dialect::of(&start, self.is_whole, self.options)? else {
            return if self.is_whole {
                Ok(())
            } else {
                super::fault::at(self.line, "no row has ended so far")
            };
        };
        let mut learner = CsvLearner {
            dialect: &dialect,
            file: Arc::clone(&self.file),
            options: self.options,
            is_header_next: dialect.has_header,
            guesses: vec![Guess::default(); dialect.names.len()],
            rows: 0,
            longest_row: 0,
            empty_row: None,
        };
        let mut records = Records::new(dialect.syntax, dialect.skipped_lines);
        records.feed(&start, &mut |record| learner.learn(&record))?;
        while !self.has_enough(learner.rows)
            && let Some(piece) = self.next().await?
        {
            records.feed(&piece, &mut |record| learner.learn(&record))?;
        }
        if self.is_whole {
            records.finish(&mut |record| learner.learn(&record))?;
        }
        for (name, guess) in dialect.names.iter().zip(learner.guesses) {
            name.iter().for_each(|name| {
                *sample.columns.entry(name) = Shape::Plain(Box::new(guess.clone()))
            });
        }
        sample.rows = learner.rows;
        sample.warning = learner.empty_row.map(|line| {
            format!("'{}', line {line}: rows without any value are left out; keep_empty_rows => true reads them as NULLs", self.file)
        });
        sample.may_cut = dialect.syntax.line_end == b'\n'
            && dialect.syntax.escape.is_none()
            && learner.longest_row < WINDOW_BYTES as usize / 4
            && start.len() < 2 * SAMPLE_BYTES;
        sample.dialect = Some(dialect);
        Ok(())
    }

    async fn json(&mut self, sample: &mut Sample) -> Outcome {
        let learner = Learner::new(Arc::clone(&self.file), self.options.date_format.clone());
        let mut objects = Objects::default();
        while !self.has_enough(sample.rows)
            && let Some(piece) = self.next().await?
        {
            if sample.rows == 0 && piece.contains(&0) {
                return Err(Fault::NotEncodedAs(self.text.encoding().name()));
            }
            objects.feed(&piece)?;
            sample.rows += objects.count();
            learner.learn(&mut objects)?;
        }
        if self.is_whole {
            objects.finish()?;
        }
        sample.columns = learner.into_columns();
        sample.may_cut = !objects.is_irregular && self.line > 1;
        Ok(())
    }
}

struct CsvLearner<'a> {
    dialect: &'a Dialect,
    file: Arc<str>,
    options: &'a TextOptions,
    is_header_next: bool,
    guesses: Vec<Guess>,
    rows: usize,
    longest_row: usize,
    /// The line of the first that has every field, and no value.
    empty_row: Option<u64>,
}

impl CsvLearner<'_> {
    fn learn(&mut self, record: &Record) -> Outcome {
        if self.is_header_next {
            self.is_header_next = record.is_blank();
        } else if self.dialect.is_row(record)? {
            self.rows += 1;
            self.longest_row = self.longest_row.max(record.bytes());
            for (place, guess) in self.guesses.iter_mut().enumerate() {
                if let Some(text) =
                    self.dialect.value(record, place).filter(|it| !it.trim().is_empty())
                {
                    guess.add(
                        text,
                        false,
                        self.options.date_format.as_deref(),
                        &self.file,
                        record.line,
                    );
                }
            }
        } else if record.width() >= self.guesses.len() {
            self.empty_row.get_or_insert(record.line);
        }
        Ok(())
    }
}
