//! Flight's actions on session options, which are the settings of SET. arrow-flight has no types for
//! them, so their messages are declared here, with the field numbers of Flight.proto.

use std::collections::HashMap;

use bytes::Bytes;
use datafusion::logical_expr::{ResetVariable, SetVariable, Statement};
use prost::{Message, Oneof};

use super::messages::decoded;
use crate::Result;
use crate::coordinator::Session;

const INVALID_NAME: i32 = 1;
const INVALID_VALUE: i32 = 2;
const CLOSED: i32 = 1;

/// The request of SetSessionOptions, and the result of GetSessionOptions.
#[derive(Message)]
struct Options {
    #[prost(map = "string, message", tag = "1")]
    options: HashMap<String, Setting>,
}

/// Without a value, it resets the option.
#[derive(Clone, PartialEq, Message)]
struct Setting {
    #[prost(oneof = "Value", tags = "1, 2, 3, 4, 5")]
    value: Option<Value>,
}

#[derive(Clone, PartialEq, Oneof)]
enum Value {
    #[prost(string, tag = "1")]
    Text(String),
    #[prost(bool, tag = "2")]
    Flag(bool),
    #[prost(sfixed64, tag = "3")]
    Integer(i64),
    #[prost(double, tag = "4")]
    Real(f64),
    #[prost(message, tag = "5")]
    List(List),
}

#[derive(Clone, PartialEq, Message)]
struct List {
    #[prost(string, repeated, tag = "1")]
    values: Vec<String>,
}

#[derive(Message)]
struct Refusals {
    #[prost(map = "string, message", tag = "1")]
    errors: HashMap<String, Code>,
}

#[derive(Clone, PartialEq, Message)]
struct Code {
    #[prost(int32, tag = "1")]
    value: i32,
}

/// Drivers use these two names for the current catalog and schema.
const ALIASES: [(&str, &str); 2] = [
    ("catalog", "datafusion.catalog.default_catalog"),
    ("schema", "datafusion.catalog.default_schema"),
];

pub(super) async fn set(session: &Session, body: Bytes) -> Result<Vec<u8>> {
    let known = session.settings();
    let mut errors = HashMap::new();
    for (name, setting) in decoded::<Options>(body)?.options {
        let alias = ALIASES.iter().find(|(alias, _)| *alias == name);
        let variable = alias.map_or(name.as_str(), |(_, variable)| variable).to_ascii_lowercase();
        let is_known = known.iter().any(|entry| entry.key == variable);
        let value = setting.value.map(|value| match value {
            Value::Text(text) => text,
            Value::Flag(flag) => flag.to_string(),
            Value::Integer(number) => number.to_string(),
            Value::Real(number) => number.to_string(),
            Value::List(list) => list.values.join(","),
        });
        let statement = match value {
            Some(value) => Statement::SetVariable(SetVariable { variable, value }),
            None => Statement::ResetVariable(ResetVariable { variable }),
        };
        if !is_known {
            errors.insert(name, Code { value: INVALID_NAME });
        } else if session.change(statement).await.is_err() {
            errors.insert(name, Code { value: INVALID_VALUE });
        }
    }
    Ok(Refusals { errors }.encode_to_vec())
}

pub(super) fn get(session: &Session) -> Vec<u8> {
    let set = session.settings().into_iter().filter_map(|entry| Some((entry.key, entry.value?)));
    let mut options: HashMap<_, _> =
        set.map(|(key, value)| (key, Setting { value: Some(Value::Text(value)) })).collect();
    for (alias, variable) in ALIASES {
        options.extend(options.get(variable).cloned().map(|setting| (alias.to_owned(), setting)));
    }
    Options { options }.encode_to_vec()
}

pub(super) fn closed() -> Vec<u8> {
    Code { value: CLOSED }.encode_to_vec()
}
