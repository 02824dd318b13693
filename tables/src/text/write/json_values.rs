//! The values for which Arrow's JSON encoder would lose something, or refuse.
//!
//! It turns NaN into null, writes an error's text in the place of a date beyond the calendar, repeats
//! keys, overlooks a dictionary's NULL values, and refuses unions and most map keys. It asks
//! [`Exceptions`] first about every array, at any depth, and writes the rest itself.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, FieldRef, Fields};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use parking_lot::Mutex;

use super::cells::{self, Cells};

type Result<T> = std::result::Result<T, ArrowError>;
/// Appends the value of one row, which is not NULL.
type Writer<'a> = Box<dyn FnMut(usize, &mut Vec<u8>) -> Result<()> + 'a>;

/// An encoder cannot fail, so the first error waits here until it is checked for.
#[derive(Clone, Debug, Default)]
pub(super) struct Exceptions(Arc<Mutex<Option<ArrowError>>>);

impl Exceptions {
    pub(super) fn check(&self) -> Result<()> {
        self.0.lock().take().map_or(Ok(()), Err)
    }
}

struct Exception<'a> {
    write: Writer<'a>,
    errors: Exceptions,
}

impl Encoder for Exception<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        if let Err(error) = (self.write)(row, out) {
            self.errors.0.lock().get_or_insert(error);
        }
    }
}

impl EncoderFactory for Exceptions {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>> {
        let inner = |array: &'a dyn Array| make_encoder(field, array, options);
        let write = match array.data_type() {
            DataType::Struct(fields) if has_repeated_names(fields) => object(fields, array, inner)?,
            DataType::Map(..) => map(array, inner)?,
            DataType::Dictionary(..) => dictionary(array, inner)?,
            DataType::Union(..) => union(array, inner)?,
            DataType::Null | DataType::Boolean | DataType::RunEndEncoded(..) => return Ok(None),
            plain if plain.is_integer() || plain.is_string() || plain.is_nested() => {
                return Ok(None);
            }
            _ => scalar(array)?,
        };
        let encoder = Exception { write, errors: self.clone() };
        Ok(Some(NullableEncoder::new(Box::new(encoder), array.logical_nulls())))
    }
}

fn string(value: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("a string always serialises into memory");
}

fn value_or_null(encoder: &mut NullableEncoder, row: usize, out: &mut Vec<u8>) {
    match encoder.is_null(row) {
        true => out.extend_from_slice(b"null"),
        false => encoder.encode(row, out),
    }
}

fn member(is_first: bool, key: &str, out: &mut Vec<u8>) {
    out.extend((!is_first).then_some(b','));
    string(key, out);
    out.push(b':');
}

fn has_repeated_names(fields: &Fields) -> bool {
    let mut seen = HashSet::new();
    !fields.iter().all(|field| seen.insert(field.name()))
}

/// The second `a` becomes `a_1`, or the next such name that no other column has.
fn distinct_names(fields: &Fields) -> Vec<String> {
    let mut taken: HashSet<String> = fields.iter().map(|field| field.name().clone()).collect();
    let mut seen = HashSet::new();
    let names = fields.iter().map(|field| field.name()).map(|name| {
        if seen.insert(name) {
            return name.clone();
        }
        let mut candidates = (1_u64..).map(|number| format!("{name}_{number}"));
        (candidates.find(|candidate| taken.insert(candidate.clone()))).unwrap_or_default()
    });
    names.collect()
}

fn object<'a>(
    fields: &Fields,
    array: &'a dyn Array,
    inner: impl Fn(&'a dyn Array) -> Result<NullableEncoder<'a>>,
) -> Result<Writer<'a>> {
    let names = distinct_names(fields);
    let columns = array.as_struct().columns().iter().map(|column| inner(column));
    let mut columns = columns.collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |row, out| {
        out.push(b'{');
        for (place, (name, column)) in names.iter().zip(&mut columns).enumerate() {
            member(place == 0, name, out);
            value_or_null(column, row, out);
        }
        out.push(b'}');
        Ok(())
    }))
}

fn map<'a>(
    array: &'a dyn Array,
    inner: impl Fn(&'a dyn Array) -> Result<NullableEncoder<'a>>,
) -> Result<Writer<'a>> {
    let map = array.as_map();
    let keys = Cells::new(map.keys())?;
    let mut values = inner(map.values())?;
    let mut scratch = String::new();
    Ok(Box::new(move |row, out| {
        let first = map.value_offsets()[row] as usize;
        out.push(b'{');
        for entry in first..first + map.value_length(row) as usize {
            member(entry == first, keys.get(entry, &mut scratch)?.unwrap_or("NULL"), out);
            value_or_null(&mut values, entry, out);
        }
        out.push(b'}');
        Ok(())
    }))
}

fn dictionary<'a>(
    array: &'a dyn Array,
    inner: impl Fn(&'a dyn Array) -> Result<NullableEncoder<'a>>,
) -> Result<Writer<'a>> {
    let dictionary = array.as_any_dictionary();
    // With no values every row is NULL, and asking for the keys would panic.
    let keys =
        if dictionary.values().is_empty() { Vec::new() } else { dictionary.normalized_keys() };
    let mut values = inner(dictionary.values())?;
    Ok(Box::new(move |row, out| {
        value_or_null(&mut values, keys[row], out);
        Ok(())
    }))
}

fn union<'a>(
    array: &'a dyn Array,
    inner: impl Fn(&'a dyn Array) -> Result<NullableEncoder<'a>>,
) -> Result<Writer<'a>> {
    let union = array.as_union();
    let members = union.fields().iter().map(|(id, _)| Ok((id, inner(union.child(id))?)));
    let mut members = members.collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |row, out| {
        for (_, chosen) in members.iter_mut().filter(|(id, _)| *id == union.type_id(row)) {
            value_or_null(chosen, union.value_offset(row), out);
        }
        Ok(())
    }))
}

/// Numbers keep every digit. JSON has no NaN or infinity, so those are strings, like dates and bytes.
fn scalar(array: &dyn Array) -> Result<Writer<'_>> {
    let cells = Cells::new(array)?;
    let is_number = array.data_type().is_numeric();
    let mut scratch = String::new();
    Ok(Box::new(move |row, out| {
        match cells.get(row, &mut scratch)? {
            None => out.extend_from_slice(b"null"),
            Some("inf") if is_number => string("Infinity", out),
            Some("-inf") if is_number => string("-Infinity", out),
            // A zero with a negative scale comes as `000`, which JSON forbids.
            Some(text) if is_number && text.bytes().all(|byte| byte == b'0') => out.push(b'0'),
            Some(text) if is_number && cells::is_finite(text) => {
                out.extend_from_slice(text.as_bytes());
            }
            Some(text) => string(text, out),
        }
        Ok(())
    }))
}
