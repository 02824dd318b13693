//! JSON, which is held in ordinary text.
//!
//! Each function follows a `path` into a `document`, and says something about the value there. Where
//! the path leads nowhere, the result is NULL. `write` goes the other way, from SQL values to JSON.

mod document;
mod path;
mod write;

use std::borrow::Cow;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType::{Boolean, Int64, Utf8View};
use datafusion::common::Result;

use self::document::Json;
use self::path::Path;
use super::scalar::Kind::{Any, Integer, Text};
use super::scalar::{Call, Function, Memo, Row, text_list};

/// What a function makes of the value that it finds.
type Render = for<'a> fn(Json<'a>) -> Option<Cow<'a, str>>;

/// Reads a document. `None` stands for one that is malformed, where that is no error.
type Parse = for<'a> fn(&'a str) -> Result<Option<Json<'a>>>;

const STRICT: Parse = |text| Json::parse(text).map(Some);
const LENIENT: Parse = |text| Ok(Json::parse(text).ok());

pub(super) fn functions() -> Vec<Function> {
    vec![
        extractor(&["json_extract", "json_extract_path"], STRICT, |json| {
            Some(json.compact().into())
        }),
        extractor(&["json_extract_string", "json_extract_path_text"], STRICT, |json| json.text()),
        extractor(&["get_json_object"], LENIENT, |json| json.text()),
        extractor(&["json_extract_scalar"], LENIENT, |json| {
            json.text().filter(|_| json.is_scalar())
        }),
        Function::new(&["json_type"]).form(&[Text, Text], Utf8View, type_name).optional(1),
        Function::new(&["json_keys"]).form(&[Text, Text], text_list(), keys).optional(1),
        Function::new(&["json_array_length"]).form(&[Text, Text], Int64, length).optional(1),
        Function::new(&["json_exists"]).form(&[Text, Text], Boolean, exists),
        Function::new(&["json_valid"]).form(&[Text], Boolean, is_valid),
        Function::new(&["to_json"]).form(&[Any], Utf8View, write::to_json),
    ]
}

fn extractor(names: &'static [&'static str], parse: Parse, render: Render) -> Function {
    Function::new(names)
        .form(&[Text, Text], Utf8View, move |call| {
            let mut paths = Memo::new();
            call.texts(&mut |row| Ok(find(row, parse, &mut paths)?.and_then(render)))
        })
        .form(&[Text, Integer], Utf8View, move |call| {
            call.texts(&mut |row| {
                let element = parse(row.text(0))?.and_then(|json| json.element(row.integer(1)));
                Ok(element.and_then(render))
            })
        })
}

/// The value at the row's path, or the whole document if the call has no path.
fn find<'a>(
    row: Row<'a>,
    parse: Parse,
    paths: &mut Memo<&'a str, Path>,
) -> Result<Option<Json<'a>>> {
    let path = paths.get(if row.has(1) { row.text(1) } else { "$" }, Path::parse)?;
    Ok(parse(row.text(0))?.and_then(|document| path.follow(document)))
}

fn type_name(call: &Call) -> Result<ArrayRef> {
    let mut paths = Memo::new();
    call.texts(&mut |row| Ok(find(row, STRICT, &mut paths)?.map(|json| json.type_name().into())))
}

fn keys(call: &Call) -> Result<ArrayRef> {
    let mut paths = Memo::new();
    call.text_lists(&mut |row| {
        let members = find(row, STRICT, &mut paths)?.map(Json::members);
        Ok(members.map(|members| members.into_iter().map(|(key, _)| key.text()).collect()))
    })
}

fn length(call: &Call) -> Result<ArrayRef> {
    let mut paths = Memo::new();
    call.integers(&mut |row| {
        Ok(find(row, STRICT, &mut paths)?.map(|json| json.elements().len() as i64))
    })
}

fn exists(call: &Call) -> Result<ArrayRef> {
    let mut paths = Memo::new();
    call.booleans(&mut |row| Ok(Some(find(row, STRICT, &mut paths)?.is_some())))
}

fn is_valid(call: &Call) -> Result<ArrayRef> {
    call.booleans(&mut |row| Ok(Some(Json::parse(row.text(0)).is_ok())))
}
