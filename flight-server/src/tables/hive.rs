//! Hive's `key=value` folders: reading them as typed columns, and naming them.

use std::collections::HashMap;
use std::fmt::Write;

use arrow::array::{Array, ArrayRef, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, TimeUnit};

use super::names::fold;

/// The value that stands for NULL.
pub(super) const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// Older versions of DuckDB write this one.
const OTHER_NULL: &str = "NULL";

/// One key, with a value for each file.
pub(super) struct Key {
    pub name: String,
    pub values: Vec<Option<String>>,
    /// How many files lie in a folder of this key.
    pub files: usize,
}

/// The keys in the folders of these relative paths, outermost first.
pub(super) fn keys<'a>(paths: impl ExactSizeIterator<Item = &'a str>) -> Vec<Key> {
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

/// Appends a key or a value so that it stays one visible folder name and reads back as it was.
pub(super) fn escape(text: &str, folder: &mut String) {
    let is_special = text == NULL || text == OTHER_NULL || text.starts_with('.');
    for (at, c) in text.char_indices() {
        let is_plain = !c.is_ascii() || c.is_ascii_alphanumeric() || "-_.".contains(c);
        if is_plain && !(at == 0 && is_special) {
            folder.push(c);
        } else {
            let _ = write!(folder, "%{:02X}", u32::from(c));
        }
    }
}

/// Undoes `%XX`. Text that was never escaped, such as `100%`, is left as it is.
pub(super) fn unescape(text: &str) -> String {
    let hex = |byte: &u8| char::from(*byte).to_digit(16).map(|digit| digit as u8);
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::with_capacity(text.len()));
    while let [first, tail @ ..] = rest {
        rest = tail;
        if let (b'%', [high, low, tail @ ..]) = (first, tail)
            && let Some((high, low)) = hex(high).zip(hex(low))
        {
            bytes.push(high << 4 | low);
            rest = tail;
        } else {
            bytes.push(*first);
        }
    }
    String::from_utf8(bytes).unwrap_or_else(|_| text.to_owned())
}
