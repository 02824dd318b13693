//! JSON objects, in an array or one to a line, valid for every Arrow type. Arrow's own writer is
//! not used because it turns NaN into null, repeats keys, and refuses unions and most map keys.

use std::collections::HashSet;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, downcast_run_array};
use arrow::datatypes::{DataType, Fields, Schema};

use super::cells::{self, Cells};
use super::{Destination, Encoder};
use crate::failure::Outcome;
use crate::text;

/// Appends the value of one row.
type Writer<'a> = Box<dyn FnMut(usize, &mut Vec<u8>) -> Outcome + 'a>;

pub(super) struct Json {
    fields: Fields,
    in_array: bool,
    on_terminal: bool,
    has_rows: bool,
}

impl Json {
    pub(super) fn lines(schema: &Schema, to: Destination) -> Self {
        Self {
            fields: schema.fields().clone(),
            in_array: false,
            on_terminal: to.is_terminal(),
            has_rows: false,
        }
    }

    pub(super) fn array(schema: &Schema, to: Destination) -> Self {
        Self { in_array: true, ..Self::lines(schema, to) }
    }
}

impl Encoder for Json {
    fn batch(&mut self, batch: &RecordBatch, out: &mut Vec<u8>) -> Outcome {
        let start = out.len();
        let mut write_row = object(&self.fields, batch.columns())?;
        for row in 0..batch.num_rows() {
            if self.in_array {
                out.extend_from_slice(if self.has_rows { b",\n" } else { b"[\n" });
            }
            self.has_rows = true;
            write_row(row, out)?;
            out.extend((!self.in_array).then_some(b'\n'));
        }
        if self.on_terminal {
            // JSON itself escapes only the first 32 control characters.
            for c in String::from_utf8_lossy(&out.split_off(start)).chars() {
                if text::is_control(c) && c != '\n' {
                    out.extend_from_slice(format!("\\u{:04x}", u32::from(c)).as_bytes());
                } else {
                    out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes());
                }
            }
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Outcome {
        if self.in_array {
            out.extend_from_slice(if self.has_rows { b"\n]\n" } else { b"[]\n" });
        }
        Ok(())
    }
}

fn string(value: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("a string always serialises into memory");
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

fn object<'a>(fields: &Fields, columns: &'a [ArrayRef]) -> Outcome<Writer<'a>> {
    let mut members = Vec::new();
    for (name, column) in distinct_names(fields).iter().zip(columns) {
        let mut key = Vec::from_iter((!members.is_empty()).then_some(b','));
        string(name, &mut key);
        key.push(b':');
        members.push((key, value(column.as_ref())?));
    }
    Ok(Box::new(move |row, out| {
        out.push(b'{');
        for (key, write) in &mut members {
            out.extend_from_slice(key);
            write(row, out)?;
        }
        out.push(b'}');
        Ok(())
    }))
}

/// Writes the items that `span` gives for a row, as their first index and their number.
fn sequence<'a>(
    [open, close]: [u8; 2],
    mut item: Writer<'a>,
    span: impl Fn(usize) -> (i64, i64) + 'a,
) -> Writer<'a> {
    Box::new(move |row, out| {
        let (first, length) = span(row);
        out.push(open);
        for index in first..first + length {
            out.extend((index > first).then_some(b','));
            item(index as usize, out)?;
        }
        out.push(close);
        Ok(())
    })
}

fn value<'a>(array: &'a dyn Array) -> Outcome<Writer<'a>> {
    macro_rules! list {
        ($list:expr, $length:ident) => {{
            let list = $list;
            sequence(*b"[]", value(list.values().as_ref())?, move |row| {
                (list.value_offsets()[row].into(), list.$length(row).into())
            })
        }};
    }
    let mut write: Writer<'a> = match array.data_type() {
        DataType::Struct(fields) => object(fields, array.as_struct().columns())?,
        DataType::List(_) => list!(array.as_list::<i32>(), value_length),
        DataType::LargeList(_) => list!(array.as_list::<i64>(), value_length),
        DataType::ListView(_) => list!(array.as_list_view::<i32>(), value_size),
        DataType::LargeListView(_) => list!(array.as_list_view::<i64>(), value_size),
        DataType::FixedSizeList(_, length) => {
            let items = value(array.as_fixed_size_list().values().as_ref())?;
            let length = i64::from(*length);
            sequence(*b"[]", items, move |row| (row as i64 * length, length))
        }
        DataType::Map(..) => {
            let map = array.as_map();
            let keys = Cells::new(map.keys().as_ref())?;
            let (mut values, mut scratch) = (value(map.values().as_ref())?, String::new());
            let entry: Writer<'a> = Box::new(move |index, out| {
                string(keys.get(index, &mut scratch)?.unwrap_or("NULL"), out);
                out.push(b':');
                values(index, out)
            });
            sequence(*b"{}", entry, move |row| {
                (map.value_offsets()[row].into(), map.value_length(row).into())
            })
        }
        // With no values every row is NULL, and asking for the keys would panic.
        DataType::Dictionary(..) if !array.as_any_dictionary().values().is_empty() => {
            let dictionary = array.as_any_dictionary();
            let keys = dictionary.normalized_keys();
            let mut values = value(dictionary.values().as_ref())?;
            Box::new(move |row, out| values(keys[row], out))
        }
        DataType::RunEndEncoded(..) => downcast_run_array! {
            array => {
                let mut values = value(array.values().as_ref())?;
                Box::new(move |row, out| values(array.get_physical_index(row), out))
            },
            _ => scalar(array)?
        },
        DataType::Union(fields, _) => {
            let union = array.as_union();
            let members = (fields.iter()).map(|(id, _)| Ok((id, value(union.child(id).as_ref())?)));
            let mut members = members.collect::<Outcome<Vec<_>>>()?;
            Box::new(move |row, out| {
                let mut chosen = members.iter_mut().filter(|(id, _)| *id == union.type_id(row));
                chosen.try_for_each(|(_, write)| write(union.value_offset(row), out))
            })
        }
        _ => scalar(array)?,
    };
    let Some(nulls) = array.logical_nulls() else {
        return Ok(write);
    };
    Ok(Box::new(move |row, out| {
        if nulls.is_null(row) {
            out.extend_from_slice(b"null");
            return Ok(());
        }
        write(row, out)
    }))
}

/// Numbers keep every digit. JSON has no NaN or infinity, so those are strings, like dates and bytes.
fn scalar(array: &dyn Array) -> Outcome<Writer<'_>> {
    let cells = Cells::new(array)?;
    let is_boolean = array.data_type() == &DataType::Boolean;
    let is_number = array.data_type().is_numeric();
    let mut scratch = String::new();
    Ok(Box::new(move |row, out| {
        match cells.get(row, &mut scratch)? {
            None => out.extend_from_slice(b"null"),
            Some(text) if is_boolean => out.extend_from_slice(text.as_bytes()),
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
