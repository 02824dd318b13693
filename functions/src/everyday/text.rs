//! Functions of text: its length, splitting it, and regular expressions.
//!
//! Patterns are those of the `regex` crate, which are close to DuckDB's and take linear time.

use std::borrow::Cow;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::compute::kernels::length::length;
use arrow::datatypes::DataType::{Boolean, Int64, Utf8View};
use arrow::datatypes::Int64Type;
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use regex::{Regex, RegexBuilder};

use super::scalar::Kind::{Integer, List, Text};
use super::scalar::{Call, Function, Memo, Row, text_list};

pub(super) fn functions() -> Vec<Function> {
    vec![
        Function::new(&["len"]).form(&[Text], Int64, characters).form(&[List], Int64, elements),
        Function::new(&["strlen"]).form(&[Text], Int64, bytes),
        Function::new(&["string_split", "str_split", "split"]).form(
            &[Text, Text],
            text_list(),
            split,
        ),
        Function::new(&[
            "string_split_regex",
            "str_split_regex",
            "regexp_split_to_array",
            "regexp_split",
        ])
        .form(&[Text, Text, Text], text_list(), split_at_matches)
        .optional(1),
        Function::new(&["regexp_matches"])
            .form(&[Text, Text, Text], Boolean, |call| is_match(call, compile))
            .optional(1),
        Function::new(&["regexp_full_match"])
            .form(&[Text, Text, Text], Boolean, |call| is_match(call, compile_anchored))
            .optional(1),
        Function::new(&["regexp_extract"])
            .form(&[Text, Text, Integer, Text], Utf8View, |call| extract(call, group_and_options))
            .optional(2)
            .form(&[Text, Text, Text], Utf8View, |call| extract(call, |row| Ok((0, row.text(2))))),
        Function::new(&["regexp_extract_all"])
            .form(&[Text, Text, Integer, Text], text_list(), extract_all)
            .optional(2),
    ]
}

fn characters(call: &Call) -> Result<ArrayRef> {
    call.integers(&mut |row| Ok(Some(row.text(0).chars().count() as i64)))
}

fn bytes(call: &Call) -> Result<ArrayRef> {
    call.integers(&mut |row| Ok(Some(row.text(0).len() as i64)))
}

fn elements(call: &Call) -> Result<ArrayRef> {
    let mut all_lengths = None;
    call.integers(&mut |row| {
        let (lists, index) = row.value(0);
        let lengths = match &mut all_lengths {
            Some(lengths) => lengths,
            empty => empty.insert(cast(&length(lists)?, &Int64)?),
        };
        Ok(Some(lengths.as_primitive::<Int64Type>().value(index)))
    })
}

fn element(text: &str) -> Option<Cow<'_, str>> {
    Some(text.into())
}

/// An empty separator gives the characters.
fn split(call: &Call) -> Result<ArrayRef> {
    call.text_lists(&mut |row| {
        Ok(Some(match row.text(1) {
            "" => row.text(0).split_inclusive(|_| true).map(element).collect(),
            separator => row.text(0).split(separator).map(element).collect(),
        }))
    })
}

fn split_at_matches(call: &Call) -> Result<ArrayRef> {
    let mut patterns = Memo::new();
    call.text_lists(&mut |row| {
        let text = row.text(0);
        let regex = patterns.get((row.text(1), options_at(row, 2)), compile)?;
        let mut pieces = Vec::new();
        let mut start = 0;
        for found in regex.find_iter(text) {
            // An empty match splits only between two characters.
            if !found.is_empty() || (start < found.start() && found.start() < text.len()) {
                pieces.push(element(&text[start..found.start()]));
                start = found.end();
            }
        }
        pieces.push(element(&text[start..]));
        Ok(Some(pieces))
    })
}

fn is_match(call: &Call, compile: fn((&str, &str)) -> Result<Regex>) -> Result<ArrayRef> {
    let mut patterns = Memo::new();
    call.booleans(&mut |row| {
        let regex = patterns.get((row.text(1), options_at(row, 2)), compile)?;
        Ok(Some(regex.is_match(row.text(0))))
    })
}

/// Gives empty text where nothing matches.
fn extract(call: &Call, settings: fn(Row<'_>) -> Result<(usize, &str)>) -> Result<ArrayRef> {
    let mut patterns = Memo::new();
    call.texts(&mut |row| {
        let (group, options) = settings(row)?;
        let regex = patterns.get((row.text(1), options), compile)?;
        let found = match group {
            0 => regex.find(row.text(0)),
            _ => regex.captures(row.text(0)).and_then(|groups| groups.get(group)),
        };
        Ok(element(found.map_or("", |found| found.as_str())))
    })
}

fn extract_all(call: &Call) -> Result<ArrayRef> {
    let mut patterns = Memo::new();
    call.text_lists(&mut |row| {
        let (group, options) = group_and_options(row)?;
        let regex = patterns.get((row.text(1), options), compile)?;
        if group >= regex.captures_len() {
            return exec_err!("the pattern '{}' has no group {group}", row.text(1));
        }
        let matches = regex.captures_iter(row.text(0));
        Ok(Some(matches.map(|groups| element(groups.get(group)?.as_str())).collect()))
    })
}

fn group_and_options(row: Row<'_>) -> Result<(usize, &str)> {
    let group = if row.has(2) { row.integer(2) } else { 0 };
    match usize::try_from(group) {
        Ok(group) => Ok((group, options_at(row, 3))),
        Err(_) => exec_err!("the number of a group cannot be {group}"),
    }
}

fn options_at(row: Row<'_>, position: usize) -> &str {
    if row.has(position) { row.text(position) } else { "" }
}

fn compile((pattern, options): (&str, &str)) -> Result<Regex> {
    build(&escape_if_literal(pattern, options), options)
}

fn compile_anchored((pattern, options): (&str, &str)) -> Result<Regex> {
    // Alone first, since the brackets added here would make a pattern such as `a)(b` valid.
    let plain = compile((pattern, options))?;
    build(&format!(r"\A(?:{plain})\z"), options)
}

fn escape_if_literal(pattern: &str, options: &str) -> String {
    if options.contains('l') { regex::escape(pattern) } else { pattern.to_owned() }
}

fn build(pattern: &str, options: &str) -> Result<Regex> {
    let mut builder = RegexBuilder::new(pattern);
    for option in options.chars() {
        match option {
            'c' | 'i' => builder.case_insensitive(option == 'i'),
            's' | 'm' | 'n' | 'p' => builder.dot_matches_new_line(option == 's'),
            'l' => continue,
            _ => return exec_err!("'{option}' is none of the options c, i, l, m, n, p and s"),
        };
    }
    builder.build().map_err(|error| exec_datafusion_err!("{error}"))
}
