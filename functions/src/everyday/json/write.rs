//! `to_json`: SQL values as JSON text.
//!
//! Structs and maps become objects, and lists become arrays. Numbers and booleans are written bare, and
//! every other value as a string. A column is written from its leaves up, a whole array at a time.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use serde_json::Value;

use crate::everyday::scalar::Call;

pub(super) fn to_json(call: &Call) -> Result<ArrayRef> {
    let mut column = match call.rows().next() {
        Some(row) => write(row.value(0).0)?,
        None => Vec::new(),
    };
    call.texts(&mut |row| Ok(Some(std::mem::take(&mut column[row.value(0).1]).into())))
}

/// The JSON of each row.
fn write(array: &dyn Array) -> Result<Vec<String>> {
    use DataType::*;
    let mut rows = match array.data_type() {
        Dictionary(_, values) => write(&cast(array, values)?)?,
        LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item) => {
            write(&cast(array, &List(Arc::clone(item)))?)?
        }
        List(_) => {
            let lists = array.as_list::<i32>();
            enclose(&write(lists.values())?, lists.offsets(), '[', ']')
        }
        Map(..) => write_maps(array)?,
        Struct(_) => write_structs(array)?,
        _ => write_scalars(array)?,
    };
    if let Some(nulls) = array.logical_nulls() {
        let null_rows = rows.iter_mut().zip(&nulls).filter(|(_, is_valid)| !is_valid);
        null_rows.for_each(|(row, _)| "null".clone_into(row));
    }
    Ok(rows)
}

fn enclose(items: &[String], offsets: &[i32], open: char, close: char) -> Vec<String> {
    let rows = offsets.windows(2).map(|ends| &items[ends[0] as usize..ends[1] as usize]);
    rows.map(|items| format!("{open}{}{close}", items.join(","))).collect()
}

fn write_maps(array: &dyn Array) -> Result<Vec<String>> {
    let maps = array.as_map();
    let member = |(key, value): (String, String)| {
        let key = if key.starts_with('"') { key } else { quote(key) };
        format!("{key}:{value}")
    };
    let members = write(maps.keys())?.into_iter().zip(write(maps.values())?).map(member);
    Ok(enclose(&members.collect::<Vec<_>>(), maps.offsets(), '{', '}'))
}

fn write_structs(array: &dyn Array) -> Result<Vec<String>> {
    let structs = array.as_struct();
    let mut rows = vec![Vec::new(); array.len()];
    for (field, column) in structs.fields().iter().zip(structs.columns()) {
        let key = quote(field.name().clone());
        for (members, value) in rows.iter_mut().zip(write(column)?) {
            members.push(format!("{key}:{value}"));
        }
    }
    Ok(rows.into_iter().map(|members| format!("{{{}}}", members.join(","))).collect())
}

fn write_scalars(array: &dyn Array) -> Result<Vec<String>> {
    let options = FormatOptions::new()
        .with_timestamp_format(Some("%Y-%m-%d %H:%M:%S%.f"))
        .with_timestamp_tz_format(Some("%Y-%m-%d %H:%M:%S%.f%:z"));
    let formatter = ArrayFormatter::try_new(array, &options)?;
    let data_type = array.data_type();
    let write_row = |row| {
        let text = formatter.value(row).try_to_string()?;
        Ok(match data_type {
            DataType::Boolean => text,
            _ if data_type.is_floating() => text.replace("inf", "Infinity"),
            _ if data_type.is_numeric() => without_trailing_zeros(text),
            DataType::Timestamp(_, None) => quote(without_trailing_zeros(text)),
            _ => quote(text),
        })
    };
    (0..array.len()).map(write_row).collect()
}

/// Keeps one digit after the point.
fn without_trailing_zeros(mut text: String) -> String {
    if let Some(point) = text.find('.') {
        text.truncate(text.trim_end_matches('0').len().max(point + 2));
    }
    text
}

fn quote(text: String) -> String {
    Value::String(text).to_string()
}
