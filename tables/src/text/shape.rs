//! What the values of a column look like: plain values, or JSON's lists and objects of them.
//!
//! A value that is an object in one row and something else in another is read as JSON text.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use arrow::json::ReaderBuilder;
use arrow::json::reader::{ArrayDecoder, DecoderContext, DecoderFactory, Tape, TapeElement};
use parking_lot::Mutex;

use super::fault::{Outcome, at};
use super::guess::Guess;
use super::objects::Objects;

/// What lies deeper is read as JSON text, and so is an inner object with more keys.
const MAX_DEPTH: usize = 16;
const MAX_KEYS: usize = 1000;

#[derive(Clone, Debug)]
pub(super) enum Shape {
    Plain(Box<Guess>),
    List(Box<Shape>),
    Object(Members),
    Mixed,
}

/// Named shapes, in the order in which they were met.
#[derive(Clone, Debug, Default)]
pub(super) struct Members {
    pub all: Vec<(String, Shape)>,
    places: HashMap<String, usize>,
}

impl Default for Shape {
    fn default() -> Self {
        Self::Plain(Box::default())
    }
}

impl Members {
    pub fn entry(&mut self, name: &str) -> &mut Shape {
        let place = self.places.get(name).copied().unwrap_or(self.all.len());
        if place == self.all.len() {
            self.places.insert(name.to_owned(), place);
            self.all.push((name.to_owned(), Shape::default()));
        }
        &mut self.all[place].1
    }
}

impl Shape {
    fn is_unknown(&self) -> bool {
        matches!(self, Self::Plain(guess) if guess.is_empty())
    }

    pub fn unite(&mut self, other: &Self) {
        match (&mut *self, other) {
            (_, other) if other.is_unknown() => {}
            (own, _) if own.is_unknown() => *self = other.clone(),
            (Self::Plain(own), Self::Plain(other)) => own.unite(other),
            (Self::List(own), Self::List(other)) => own.unite(other),
            (Self::Object(own), Self::Object(other)) if own.all.len() <= MAX_KEYS => {
                other.all.iter().for_each(|(name, shape)| own.entry(name).unite(shape));
            }
            _ => *self = Self::Mixed,
        }
    }

    pub fn guesses(&self) -> Vec<&Guess> {
        match self {
            Self::Plain(guess) => vec![guess],
            Self::List(item) => item.guesses(),
            Self::Object(members) => {
                members.all.iter().flat_map(|(_, shape)| shape.guesses()).collect()
            }
            Self::Mixed => Vec::new(),
        }
    }
}

/// Learns the shapes of a JSON file's columns, from what Arrow's parser has made of its rows.
#[derive(Clone, Debug)]
pub(super) struct Learner {
    file: Arc<str>,
    date_format: Option<String>,
    columns: Arc<Mutex<Members>>,
    lines: Vec<u64>,
}

impl Learner {
    pub fn new(file: Arc<str>, date_format: Option<String>) -> Self {
        Self { file, date_format, columns: Arc::default(), lines: Vec::new() }
    }

    pub fn learn(&self, objects: &mut Objects) -> Outcome {
        let Some(&line) = objects.lines().last() else { return Ok(()) };
        let decoders = Arc::new(Self { lines: objects.lines().to_vec(), ..self.clone() });
        let reader = || ReaderBuilder::new_with_field(Field::new("row", DataType::Boolean, true));
        objects.take(reader, decoders, |cause| format!("the row is not valid JSON: {cause}"))?;
        match self.columns.lock().all.len() > 10 * MAX_KEYS {
            true => {
                at(line, format!("the rows have more keys than the limit of {}", 10 * MAX_KEYS))
            }
            false => Ok(()),
        }
    }

    pub fn into_columns(self) -> Members {
        std::mem::take(&mut self.columns.lock())
    }

    fn object(
        &self,
        members: &mut Members,
        tape: &Tape,
        start: u32,
        line: u64,
        depth: usize,
    ) -> Result<(), ArrowError> {
        let mut key = start + 1;
        while let TapeElement::String(name) = tape.get(key) {
            self.value(members.entry(tape.get_string(name)), tape, key + 1, line, depth + 1)?;
            key = tape.next(key + 1, "a value")?;
        }
        Ok(())
    }

    fn value(
        &self,
        shape: &mut Shape,
        tape: &Tape,
        place: u32,
        line: u64,
        depth: usize,
    ) -> Result<(), ArrowError> {
        let element = tape.get(place);
        match element {
            TapeElement::Null => return Ok(()),
            _ if !shape.is_unknown() || depth > MAX_DEPTH => {}
            TapeElement::StartObject(_) => *shape = Shape::Object(Members::default()),
            TapeElement::StartList(_) => *shape = Shape::List(Box::default()),
            _ => {}
        }
        match (&mut *shape, element, plain_text(tape, place)) {
            (Shape::Object(members), TapeElement::StartObject(_), _)
                if members.all.len() <= MAX_KEYS =>
            {
                self.object(members, tape, place, line, depth)?;
            }
            (Shape::List(item), TapeElement::StartList(end), _) => {
                let mut next = place + 1;
                while next < end {
                    self.value(item, tape, next, line, depth + 1)?;
                    next = tape.next(next, "a value")?;
                }
            }
            (Shape::Plain(guess), _, Some(text)) => {
                let is_string = matches!(element, TapeElement::String(_));
                guess.add(text, is_string, self.date_format.as_deref(), &self.file, line);
            }
            _ => *shape = Shape::Mixed,
        }
        Ok(())
    }
}

/// Of a string, a number or a truth value. A number keeps its digits.
pub(super) fn plain_text<'a>(tape: &Tape<'a>, place: u32) -> Option<&'a str> {
    match tape.get(place) {
        TapeElement::String(text) | TapeElement::Number(text) => Some(tape.get_string(text)),
        TapeElement::True => Some("true"),
        TapeElement::False => Some("false"),
        _ => None,
    }
}

impl DecoderFactory for Learner {
    fn make_default_decoder(
        &self,
        _: &DecoderContext,
        _: &FieldRef,
        _: bool,
    ) -> Result<Option<Box<dyn ArrayDecoder>>, ArrowError> {
        Ok(Some(Box::new(self.clone())))
    }
}

impl ArrayDecoder for Learner {
    fn decode(&mut self, tape: &Tape<'_>, rows: &[u32]) -> Result<ArrayRef, ArrowError> {
        let mut columns = self.columns.lock();
        for (row, line) in rows.iter().zip(&self.lines) {
            self.object(&mut columns, tape, *row, *line, 0)?;
        }
        Ok(Arc::new(BooleanArray::new_null(rows.len())))
    }
}
