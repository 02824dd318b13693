//! Finds how a CSV file is laid out from its first rows: the separator, the header and the columns.
//!
//! Where those rows can be read in two ways, it refuses, and names the option that decides.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::fault::{Outcome, at, shown};
use super::guess::{Guess, Habits};
use super::options::TextOptions;
use super::records::{Record, Records, Syntax};
use crate::names::fold;

/// Of two that fit alike the later wins: a comma is the likeliest to stand inside values.
const DELIMITERS: [u8; 4] = [b',', b'|', b';', b'\t'];
const FIRST_ROWS: usize = 200;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Dialect {
    pub syntax: Syntax,
    pub skipped_lines: u64,
    pub has_header: bool,
    /// For each field. One that has neither a name nor values is no column.
    pub names: Vec<Option<String>>,
    /// Whether a space follows each separator.
    has_spaces: bool,
    null_text: Option<String>,
    pads_short_rows: bool,
    keeps_empty_rows: bool,
}

struct Row {
    line: u64,
    fields: Vec<String>,
}

impl Row {
    fn is_filled(&self, place: usize) -> bool {
        self.fields.get(place).is_some_and(|field| !field.trim().is_empty())
    }

    /// Without the empty fields at its end.
    fn used_width(&self) -> usize {
        (0..self.fields.len()).rfind(|place| self.is_filled(*place)).map_or(0, |last| last + 1)
    }
}

impl Dialect {
    /// `None` for a file without rows. `is_whole` says that `start` is all of the file.
    pub fn of(start: &[u8], is_whole: bool, options: &TextOptions) -> Outcome<Option<Self>> {
        let line_end =
            if start.contains(&b'\r') && !start.contains(&b'\n') { b'\r' } else { b'\n' };
        let (told, skipped_lines) = match *start {
            // Excel's way to name the separator.
            [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => (Some(delimiter), 1),
            _ => (None, 0),
        };
        let skipped_lines = options.skipped_lines.unwrap_or(skipped_lines);
        let attempt = |delimiter| {
            let syntax =
                Syntax { delimiter, quote: options.quote, escape: options.escape, line_end };
            (syntax, first_rows(start, is_whole, syntax, skipped_lines))
        };
        let attempts = options
            .delimiter
            .or(told)
            .map_or(DELIMITERS.into(), |it| vec![it])
            .into_iter()
            .map(attempt);
        let fitting =
            attempts.filter_map(|(syntax, (rows, _))| Some((fit(&rows)?, syntax.delimiter)));
        let best = fitting.max_by_key(|(fit, _)| *fit).map(|(_, delimiter)| delimiter);
        let (syntax, (rows, outcome)) =
            attempt(best.or(options.delimiter).or(told).unwrap_or(b','));
        let Some(first) = rows.first() else { return outcome.map(|()| None) };
        if first.fields.iter().any(|field| field.contains('\0')) {
            return at(
                first.line,
                "it holds zero bytes; if the file is text, name its encoding, as in encoding => 'utf-16le'",
            );
        }
        if options.skipped_lines.is_none() && options.has_header != Some(false) {
            refuse_title(&rows, options)?;
        }
        if options.has_header.is_none() {
            refuse_values_as_names(&rows)?;
        }
        let has_header = options.has_header.unwrap_or(true);
        let later = &first.fields[1..];
        Ok(Some(Self {
            syntax,
            skipped_lines,
            has_header,
            names: names(&rows, has_header, options),
            has_spaces: !later.is_empty() && later.iter().all(|field| field.starts_with(' ')),
            null_text: options.null_text.clone(),
            pads_short_rows: options.pads_short_rows,
            keeps_empty_rows: options.keeps_empty_rows,
        }))
    }

    /// Whether a record below the header is a row. One that does not fit the header is an error.
    pub fn is_row(&self, record: &Record) -> Outcome<bool> {
        // A lone `""` is how a table of one column writes NULL.
        if record.is_blank()
            && !(self.names.len() == 1 && record.width() == 1 && record.bytes() == 0)
        {
            return Ok(self.keeps_empty_rows && record.width() >= self.names.len());
        }
        let (found, wanted) = (record.width(), self.names.len());
        let widths = || {
            format!(
                "the row has {found} fields, and the {} has {wanted}",
                if self.has_header { "header" } else { "first" }
            )
        };
        if found < wanted && !self.pads_short_rows {
            return at(
                record.line,
                format!("{}; null_padding => true fills such rows with NULL", widths()),
            );
        }
        let has_no_column = |place: &usize| self.names.get(*place).is_none_or(Option::is_none);
        match (0..found)
            .filter(has_no_column)
            .map(|place| record.field(place))
            .find(|it| !it.trim().is_empty())
        {
            Some(value) => at(
                record.line,
                format!(
                    "{}, so {} has no column; put a value that holds the separator in quotes, with no space before them, or give delimiter => '...'",
                    widths(),
                    shown(value)
                ),
            ),
            None => Ok(true),
        }
    }

    pub fn value<'a>(&self, record: &Record<'a>, place: usize) -> Option<&'a str> {
        let mut text = record.field(place);
        if self.has_spaces && place > 0 {
            text = after_space(text);
        }
        Some(text).filter(|text| !text.is_empty() && Some(*text) != self.null_text.as_deref())
    }
}

/// The parser has not seen the quotes of a value that begins with a space.
fn after_space(field: &str) -> &str {
    let Some(value) = field.strip_prefix(' ') else { return field };
    let inside = value.strip_prefix('"').and_then(|value| value.strip_suffix('"'));
    inside.filter(|inside| !inside.contains('"')).unwrap_or(value)
}

/// With the fault that ended them early, if any.
fn first_rows(
    start: &[u8],
    is_whole: bool,
    syntax: Syntax,
    skipped_lines: u64,
) -> (Vec<Row>, Outcome) {
    let mut rows = Vec::new();
    let mut records = Records::new(syntax, skipped_lines);
    let mut outcome = Ok(());
    for piece in start.chunks(4096).map(Some).chain(is_whole.then_some(None)) {
        if outcome.is_err() || rows.len() >= FIRST_ROWS {
            break;
        }
        let mut keep = |record: Record| {
            let fields = record.fields().map(Into::into).collect();
            rows.extend((!record.is_blank()).then_some(Row { line: record.line, fields }));
            Ok(())
        };
        outcome = match piece {
            Some(piece) => records.feed(piece, &mut keep),
            None => records.finish(&mut keep),
        };
    }
    (rows, outcome)
}

/// How many rows have the commonest width, and that width.
fn usual_width(rows: &[Row]) -> (usize, usize) {
    let mut counts = HashMap::<usize, usize>::new();
    rows.iter().for_each(|row| *counts.entry(row.fields.len()).or_default() += 1);
    counts.into_iter().map(|(width, count)| (count, width)).max().unwrap_or((0, 0))
}

/// How well a separator fits, if it separates anything: whether the first row agrees, the share of the
/// rows that do, the share of the columns that are not text, and the count of columns.
fn fit(rows: &[Row]) -> Option<(bool, usize, usize, usize)> {
    let (count, width) = usual_width(rows);
    let first = rows.first()?.fields.len();
    let is_typed = |place: &usize| {
        is_typed(&guess_of(rows[1..].iter().take(10).filter_map(|row| row.fields.get(*place))))
    };
    let typed = (0..width).filter(is_typed).count();
    (width > 1 || first > 1)
        .then(|| (first == width, 100 * count / rows.len(), 100 * typed / width, width))
}

fn is_typed(guess: &Guess) -> bool {
    guess.data_type(Habits { has_decimal_comma: Some(true), ..Habits::default() })
        != DataType::Utf8View
}

fn guess_of<'a>(values: impl Iterator<Item = &'a String>) -> Guess {
    let mut guess = Guess::default();
    let file = Arc::from("");
    values
        .filter(|it| !it.trim().is_empty())
        .for_each(|value| guess.add(value, false, None, &file, 0));
    guess
}

fn refuse_title(rows: &[Row], options: &TextOptions) -> Outcome {
    let [first, later @ ..] = rows else { return Ok(()) };
    let width = later.iter().map(Row::used_width).max().unwrap_or(0).min(usual_width(rows).1);
    let is_full = |row: &Row| (1..width).all(|place| row.is_filled(place));
    if is_full(first) {
        return Ok(());
    }
    let is_header = |row: &&Row| is_full(row) && !guess_of(row.fields.iter()).has_typed_values();
    let header = later
        .iter()
        .find(|row| is_full(row))
        .filter(is_header)
        .filter(|_| options.has_header.is_none());
    // With as many fields as the rows below, it may be a header that leaves some columns unnamed.
    let Some(header) =
        header.or(later.iter().find(|row| first.fields.len() < width && row.fields.len() >= width))
    else {
        return Ok(());
    };
    let other_way = match first.fields.len() < width {
        true => "; if the separator is wrong, give delimiter => '...'",
        false => "; if it is the header, say header => true",
    };
    at(
        first.line,
        format!(
            "{} looks like a title above the header; skip => {} begins with line {}{other_way}",
            shown(first.fields.iter().find(|field| !field.trim().is_empty()).map_or("", |it| it)),
            header.line - 1,
            header.line
        ),
    )
}

/// A first row that is taken for a header is lost as a row.
fn refuse_values_as_names(rows: &[Row]) -> Outcome {
    let [first, later @ ..] = rows else { return Ok(()) };
    let mut alike = None;
    for (place, name) in
        first.fields.iter().enumerate().filter(|(place, _)| first.is_filled(*place))
    {
        let own = guess_of([name].into_iter());
        let below = guess_of(later.iter().filter_map(|row| row.fields.get(place)));
        match (!is_typed(&own), !is_typed(&below)) {
            (true, false) => return Ok(()),
            (false, is_text) if !is_text || below.is_empty() => alike = alike.or(Some(name)),
            _ => {}
        }
    }
    alike.map_or(Ok(()), |value| {
        let advice = "say header => false if the file has no header, or else header => true";
        at(
            first.line,
            format!("{} looks like a value, and not like a column's name; {advice}", shown(value)),
        )
    })
}

fn names(rows: &[Row], has_header: bool, options: &TextOptions) -> Vec<Option<String>> {
    let first = &rows[0];
    let mut taken = HashSet::new();
    let name = |(place, field): (usize, &String)| {
        let name = match options.picked.as_ref().and_then(|picked| picked.get(place)) {
            _ if has_header && first.is_filled(place) => after_space(field).trim().to_owned(),
            Some(picked) if !has_header => picked.clone(),
            _ if !has_header || rows.iter().any(|row| row.is_filled(place)) => {
                format!("column{place}")
            }
            _ => return None,
        };
        let others = (1..).map(|number| format!("{name}_{number}"));
        [name.clone()].into_iter().chain(others).find(|name| taken.insert(fold(name)))
    };
    let mut names: Vec<_> = first.fields.iter().enumerate().map(name).collect();
    names.truncate(names.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
    names
}
