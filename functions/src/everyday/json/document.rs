//! A JSON value, as a slice of the text that it came in.
//!
//! serde_json checks the whole document once. After that only the levels that a path passes through
//! are taken apart, so no tree is built, depth costs no stack, and long integers keep their digits.

use std::borrow::Cow;
use std::fmt;

use datafusion::common::{Result, exec_datafusion_err};
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Number, Value};

/// Invariant: the text is valid JSON, without space around it.
#[derive(Clone, Copy)]
pub(super) struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let raw: &RawValue = serde_json::from_str(text).map_err(|error| {
            let start: String = text.chars().take(60).collect();
            exec_datafusion_err!("malformed JSON: {error}, in '{start}'")
        })?;
        Ok(Self(raw.get()))
    }

    pub fn is_scalar(self) -> bool {
        !self.0.starts_with(['{', '['])
    }

    /// The name that DuckDB has for its type.
    pub fn type_name(self) -> &'static str {
        match self.0.bytes().next() {
            Some(b'{') => "OBJECT",
            Some(b'[') => "ARRAY",
            Some(b'"') => "VARCHAR",
            Some(b't' | b'f') => "BOOLEAN",
            Some(b'n') => "NULL",
            _ if self.0.parse::<u64>().is_ok() => "UBIGINT",
            _ if self.0.parse::<i64>().is_ok() => "BIGINT",
            _ => "DOUBLE",
        }
    }

    /// Empty unless this is an array.
    pub fn elements(self) -> Vec<Self> {
        let elements: Vec<&RawValue> = serde_json::from_str(self.0).unwrap_or_default();
        elements.into_iter().map(|element| Self(element.get())).collect()
    }

    /// A negative index counts from the end.
    pub fn element(self, index: i64) -> Option<Self> {
        let elements = self.elements();
        let index = if index < 0 { index + elements.len() as i64 } else { index };
        elements.get(usize::try_from(index).ok()?).copied()
    }

    /// The keys and their values, in order. Empty unless this is an object.
    pub fn members(self) -> Vec<(Self, Self)> {
        serde_json::Deserializer::from_str(self.0).deserialize_map(Members).unwrap_or_default()
    }

    /// Of two members with one key, the first counts.
    pub fn member(self, key: &str) -> Option<Self> {
        let mut members = self.members().into_iter();
        members.find(|(known, _)| known.text().as_deref() == Some(key)).map(|(_, value)| value)
    }

    /// A string without its quotes and escapes, nothing for `null`, and any other value as JSON.
    pub fn text(self) -> Option<Cow<'a, str>> {
        match self.0.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(plain) if !plain.contains('\\') => Some(plain.into()),
            // Half of a surrogate pair is no character, so it keeps its escape.
            Some(escaped) => Some(serde_json::from_str(self.0).map_or(escaped.into(), Cow::Owned)),
            None if self.0 == "null" => None,
            None => Some(self.compact().into()),
        }
    }

    /// As JSON without spaces, with strings and fractions in their shortest spelling.
    pub fn compact(self) -> String {
        let mut compact = String::with_capacity(self.0.len());
        let mut rest = self.0;
        while !rest.is_empty() {
            let (token, after) = rest.split_at(token_length(rest));
            compact.push_str(respell(token).as_deref().unwrap_or(token));
            rest = after.trim_start();
        }
        compact
    }
}

/// The length of the string, number, word or punctuation that valid JSON begins with.
fn token_length(json: &str) -> usize {
    let bytes = json.as_bytes();
    if bytes[0] != b'"' {
        let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
        return bytes.iter().take_while(is_in_word).count().max(1);
    }
    let mut end = 1;
    while bytes[end] != b'"' {
        end += if bytes[end] == b'\\' { 2 } else { 1 };
    }
    end + 1
}

/// `None` for a token that is fine as it is.
fn respell(token: &str) -> Option<String> {
    if token.contains('\\') {
        return Some(serde_json::from_str::<Value>(token).ok()?.to_string());
    }
    if token.starts_with('"') || !token.contains(['.', 'e', 'E']) {
        return None;
    }
    Some(Number::from_f64(token.parse().ok()?)?.to_string())
}

/// Collects the members of an object without looking into them.
struct Members;

impl<'a> Visitor<'a> for Members {
    type Value = Vec<(Json<'a>, Json<'a>)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut object: M) -> Result<Self::Value, M::Error> {
        let mut members = Vec::new();
        while let Some((key, value)) = object.next_entry::<&RawValue, &RawValue>()? {
            members.push((Json(key.get()), Json(value.get())));
        }
        Ok(members)
    }
}
