//! Has Arrow's JSON reader make lists and structs of the rows, with every value in them as text.
//!
//! Left to itself it would cut 1.5 to 1 in a column of integers, and refuse an object in one of text.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringViewBuilder};
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::json::ReaderBuilder;
use arrow::json::reader::{ArrayDecoder, DecoderContext, DecoderFactory, Tape, TapeElement};

use super::fault::{Outcome, shown};
use super::objects::Objects;
use super::shape::plain_text;
use crate::nested::map_leaves;

/// How Arrow's reader words a key that the schema lacks.
const UNKNOWN_KEY: &str = "missing from schema";

pub(super) struct JsonRows {
    pub objects: Objects,
    /// All columns, so that a key which is none of them is noticed.
    schema: SchemaRef,
    wanted: Vec<usize>,
    ignores_new_keys: bool,
}

impl JsonRows {
    pub fn new(columns: &Schema, wanted: Vec<usize>, ignores_new_keys: bool) -> Self {
        let as_text = |(place, field): (usize, &FieldRef)| match wanted.contains(&place) {
            true => map_leaves(field, &|_| DataType::Utf8View),
            false => Arc::new(field.as_ref().clone().with_data_type(DataType::Null)),
        };
        let schema = Arc::new(Schema::new(
            columns.fields().iter().enumerate().map(as_text).collect::<Fields>(),
        ));
        Self { objects: Objects::default(), schema, wanted, ignores_new_keys }
    }

    /// The rows so far, and the line of each.
    pub fn take(&mut self) -> Outcome<(Vec<ArrayRef>, Vec<u64>)> {
        let reader = || {
            ReaderBuilder::new(Arc::clone(&self.schema)).with_strict_mode(!self.ignores_new_keys)
        };
        let (batch, lines) = self.objects.take(reader, Arc::new(AsText), explain)?;
        Ok((self.wanted.iter().map(|place| Arc::clone(batch.column(*place))).collect(), lines))
    }
}

fn explain(cause: &str) -> String {
    let all_rows = "have all rows looked at with read_json(..., sample_size => -1)";
    match cause.strip_suffix(UNKNOWN_KEY).and_then(|rest| rest.rsplit_once("column '")) {
        Some((_, key)) => format!(
            "the rows before have no key {}; {all_rows}, declare it in types => {{...}}, or say ignore_new_keys => true",
            shown(key.trim_end().trim_end_matches('\''))
        ),
        None if cause.starts_with("whilst decoding") => format!(
            "the row does not fit those before, {}; {all_rows}, or declare the column as VARCHAR in types => {{...}}",
            cause.chars().take(200).collect::<String>()
        ),
        None => format!("the row is not valid JSON: {cause}"),
    }
}

#[derive(Debug)]
struct AsText;

/// For a column that the query does not use.
struct Unread;

impl DecoderFactory for AsText {
    fn make_default_decoder(
        &self,
        _: &DecoderContext,
        field: &FieldRef,
        _: bool,
    ) -> Result<Option<Box<dyn ArrayDecoder>>, ArrowError> {
        Ok(match field.data_type() {
            DataType::Utf8View => Some(Box::new(Self)),
            DataType::Null => Some(Box::new(Unread)),
            _ => None,
        })
    }
}

impl ArrayDecoder for Unread {
    fn decode(&mut self, _: &Tape<'_>, places: &[u32]) -> Result<ArrayRef, ArrowError> {
        Ok(arrow::array::new_null_array(&DataType::Null, places.len()))
    }
}

impl ArrayDecoder for AsText {
    fn decode(&mut self, tape: &Tape<'_>, places: &[u32]) -> Result<ArrayRef, ArrowError> {
        let mut texts = StringViewBuilder::with_capacity(places.len());
        for &place in places {
            match tape.get(place) {
                TapeElement::StartObject(end) | TapeElement::StartList(end) => {
                    texts.append_value(json(tape, place, end))
                }
                _ => texts.append_option(plain_text(tape, place)),
            }
        }
        Ok(Arc::new(texts.finish()))
    }
}

/// The text of an object or a list.
fn json(tape: &Tape, start: u32, end: u32) -> String {
    let mut text = String::new();
    // For each one that is open: whether it is an object, and how many keys and values it has had.
    let mut open: Vec<(bool, usize)> = Vec::new();
    for place in start..=end {
        let element = tape.get(place);
        if let TapeElement::EndObject(_) | TapeElement::EndList(_) = element {
            text.extend(open.pop().map(|(is_object, _)| if is_object { '}' } else { ']' }));
            continue;
        }
        if let Some((is_object, parts)) = open.last_mut() {
            text.extend((*parts > 0).then_some(if *is_object && *parts % 2 == 1 {
                ':'
            } else {
                ','
            }));
            *parts += 1;
        }
        match element {
            TapeElement::StartObject(_) | TapeElement::StartList(_) => {
                let is_object = matches!(element, TapeElement::StartObject(_));
                open.push((is_object, 0));
                text.push(if is_object { '{' } else { '[' });
            }
            TapeElement::String(string) => {
                text.push_str(&serde_json::Value::from(tape.get_string(string)).to_string())
            }
            _ => text.push_str(plain_text(tape, place).unwrap_or("null")),
        }
    }
    text
}
