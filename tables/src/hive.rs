//! Hive's `key=value` folders: reading them as typed columns, and naming them.
//!
//! Each key gets a value for each file, from the file's path, and the narrowest type that loses none of them.
//! COPY spells its folders here too, so that they read back.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};
use percent_encoding::{
    AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode, percent_encode_byte,
};

use crate::names::fold;

/// The value that stands for NULL.
pub(crate) const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// Older versions of DuckDB write this one.
const OTHER_NULL: &str = "NULL";

/// One key, with a value for each file.
pub(crate) struct Key {
    pub name: String,
    pub values: Vec<Option<String>>,
    /// How many files lie in a folder of this key.
    pub files: usize,
}

/// The keys in the folders of these relative paths, outermost first.
pub(crate) fn keys<'a>(paths: impl ExactSizeIterator<Item = &'a str>) -> Vec<Key> {
    let count = paths.len();
    let mut keys: Vec<Key> = Vec::new();
    let mut known: HashMap<String, (usize, Option<usize>)> = HashMap::new();
    for (file, path) in paths.enumerate() {
        let folders = path.rsplit_once('/').map_or("", |(folders, _)| folders);
        let pairs = folders.split('/').filter_map(|name| name.split_once('='));
        for (name, value) in pairs.filter(|(name, _)| !name.is_empty()) {
            let name = unescape(name);
            let (index, last_file) = known.entry(fold(&name)).or_insert_with(|| {
                keys.push(Key { name, values: vec![None; count], files: 0 });
                (keys.len() - 1, None)
            });
            let key = &mut keys[*index];
            key.files += usize::from(last_file.replace(file) != Some(file));
            key.values[file] = (value != NULL && value != OTHER_NULL).then(|| unescape(value));
        }
    }
    keys
}

impl Key {
    /// The values as `data_type`, or else the first file whose value is not of that type.
    pub fn parse(&self, data_type: &DataType) -> Result<ArrayRef, usize> {
        let text = StringArray::from_iter(self.values.iter());
        let parsed = cast(&text, data_type).map_err(|_| 0_usize)?;
        match (0..text.len()).find(|&file| text.is_valid(file) && parsed.is_null(file)) {
            Some(file) => Err(file),
            None => Ok(parsed),
        }
    }

    /// The narrowest type that loses nothing: `007` and `1.10` stay text.
    pub fn infer_type(&self) -> DataType {
        let all = |test: fn(&str) -> bool| self.values.iter().flatten().all(|value| test(value));
        let guess = if self.values.iter().all(Option::is_none) {
            DataType::Utf8View
        } else if all(|v| v.parse::<i64>().is_ok_and(|n| n.to_string() == v)) {
            DataType::Int64
        } else if all(|v| v.parse().is_ok_and(|n: f64| n.is_finite() && format!("{n:?}") == v)) {
            DataType::Float64
        } else if all(|v| v == "true" || v == "false") {
            DataType::Boolean
        } else if all(|v| has_shape(v, "0000-00-00")) {
            DataType::Date32
        } else if all(is_timestamp) {
            DataType::Timestamp(TimeUnit::Microsecond, None)
        } else {
            DataType::Utf8View
        };
        self.parse(&guess).map_or(DataType::Utf8View, |_| guess)
    }
}

fn is_timestamp(value: &str) -> bool {
    let (whole, fraction) = value.split_once('.').unwrap_or((value, ""));
    (has_shape(whole, "0000-00-00 00:00:00") || has_shape(whole, "0000-00-00T00:00:00"))
        && fraction.trim_end_matches('0').len() <= 6
        && fraction.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether `value` is `shape` with any digit for each 0.
fn has_shape(value: &str, shape: &str) -> bool {
    let fits = |(v, s): (u8, u8)| v == s || (s == b'0' && v.is_ascii_digit());
    value.len() == shape.len() && value.bytes().zip(shape.bytes()).all(fits)
}

/// The ASCII characters that a folder's name spells as `%XX`.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Appends a key or a value so that it stays one visible folder name and reads back as it was.
pub(crate) fn escape(text: &str, folder: &mut String) {
    let is_special = text == NULL || text == OTHER_NULL || text.starts_with('.');
    for (at, character) in text.char_indices() {
        match u8::try_from(character).ok().filter(u8::is_ascii) {
            Some(byte) if at == 0 && is_special => folder.push_str(percent_encode_byte(byte)),
            Some(byte) => folder.extend(percent_encode(&[byte], ESCAPED)),
            // The library would escape these too, and `city=Zürich` is to stay readable.
            None => folder.push(character),
        }
    }
}

/// Undoes `%XX`. Text that was never escaped, such as `100%`, is left as it is.
pub(crate) fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8().unwrap_or(text.into()).into_owned()
}
