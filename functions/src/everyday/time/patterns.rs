//! Translates the date patterns of other engines to the `%` codes of DataFusion's `to_char`.
//!
//! Untranslated, a pattern such as `YYYY-MM` has no codes, and `to_char` would give it back for every
//! row. A code that has no translation is an error.

use datafusion::common::{Result, plan_err};

/// A code of the other engine and its translation. Of two that begin alike, the longer comes first.
type Codes = &'static [(&'static str, &'static str)];

#[rustfmt::skip]
const POSTGRES: Codes = &[
    ("YYYY", "%Y"), ("IYYY", "%G"), ("YY", "%y"), ("Q", "%q"), ("IW", "%V"), ("ID", "%u"),
    ("FMMonth", "%B"), ("Month", "%B"), ("Mon", "%b"), ("FMMM", "%-m"), ("MM", "%m"),
    ("FMDay", "%A"), ("Day", "%A"), ("Dy", "%a"), ("DDD", "%j"), ("FMDD", "%-d"), ("DD", "%d"),
    ("HH24", "%H"), ("HH12", "%I"), ("HH", "%I"), ("MI", "%M"), ("SS", "%S"),
    ("MS", "%3f"), ("US", "%6f"), ("AM", "%p"), ("PM", "%p"),
    ("yyyy", "%Y"), ("yy", "%y"), ("mm", "%m"), ("ddd", "%j"), ("dd", "%d"),
    ("hh24", "%H"), ("hh12", "%I"), ("hh", "%I"), ("mi", "%M"), ("ss", "%S"),
    ("am", "%P"), ("pm", "%P"),
];

#[rustfmt::skip]
const JAVA: Codes = &[
    ("yyyy", "%Y"), ("yy", "%y"), ("y", "%Y"), ("Q", "%q"),
    ("MMMM", "%B"), ("MMM", "%b"), ("MM", "%m"), ("M", "%-m"),
    ("dd", "%d"), ("d", "%-d"), ("DDD", "%j"), ("D", "%-j"),
    ("EEEE", "%A"), ("EEE", "%a"), ("EE", "%a"), ("E", "%a"),
    ("HH", "%H"), ("H", "%-H"), ("hh", "%I"), ("h", "%-I"), ("a", "%p"),
    ("mm", "%M"), ("m", "%-M"), ("ss", "%S"), ("s", "%-S"), ("SSSSSS", "%6f"), ("SSS", "%3f"),
];

/// The pattern of Postgres's `to_char`.
pub(crate) fn from_postgres(pattern: &str) -> Result<String> {
    translate(pattern, '"', |rest| POSTGRES.iter().find(|(code, _)| rest.starts_with(code)))
}

/// The pattern of Spark's `date_format`, in which a code is a run of one letter.
pub(crate) fn from_java(pattern: &str) -> Result<String> {
    translate(pattern, '\'', |rest| {
        let first = rest.chars().next()?;
        let run = rest.strip_suffix(rest.trim_start_matches(first))?;
        JAVA.iter().find(|(code, _)| *code == run)
    })
}

/// The pattern of Trino's and MySQL's `date_format`. Most of its codes need no translation.
pub(crate) fn from_mysql(pattern: &str) -> Result<String> {
    let mut translated = String::new();
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        translated.push(character);
        if character != '%' {
            continue;
        }
        match characters.next().unwrap_or('%') {
            'c' => translated.push_str("-m"),
            'e' => translated.push_str("-d"),
            'f' => translated.push_str("6f"),
            'h' => translated.push('I'),
            'i' => translated.push('M'),
            'k' => translated.push_str("-H"),
            'l' => translated.push_str("-I"),
            'M' => translated.push('B'),
            's' => translated.push('S'),
            'v' => translated.push('V'),
            'W' => translated.push('A'),
            'x' => translated.push('G'),
            same if "abdHIjmprSTYy%".contains(same) => translated.push(same),
            other => return plan_err!("the code '%{other}' in '{pattern}' is not supported"),
        }
    }
    Ok(translated)
}

/// Text between two of `quote` is kept as it is.
fn translate(
    pattern: &str,
    quote: char,
    code_at: fn(&str) -> Option<&'static (&'static str, &'static str)>,
) -> Result<String> {
    let mut translated = String::new();
    for (number, mut rest) in pattern.split(quote).enumerate() {
        let is_quoted = number % 2 == 1;
        while let Some(next) = rest.chars().next() {
            if is_quoted || !next.is_ascii_alphabetic() {
                translated.push(next);
                rest = &rest[next.len_utf8()..];
            } else if let Some((code, translation)) = code_at(rest) {
                translated.push_str(translation);
                rest = &rest[code.len()..];
            } else {
                return plan_err!(
                    "the date pattern '{pattern}' is not supported from '{rest}' on; use strftime"
                );
            }
        }
    }
    Ok(translated)
}
