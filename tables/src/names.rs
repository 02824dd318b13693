//! The one rule for matching names: the exact spelling, or else the only one in another case.
//!
//! Tables, columns, fields and options all go through it. A name that matches nothing gets the nearest
//! candidate as a suggestion.

use datafusion::common::{Result, plan_datafusion_err};

/// Names longer than this get no suggestion: the distance costs the product of two lengths.
const MAX_SUGGESTED_BYTES: usize = 256;

pub fn fold(name: &str) -> String {
    name.chars().flat_map(fold_char).collect()
}

/// Through upper case, so that Greek's two small sigmas meet.
fn fold_char(c: char) -> impl Iterator<Item = char> {
    c.to_uppercase().flat_map(char::to_lowercase)
}

pub fn same(a: &str, b: &str) -> bool {
    if a.is_ascii() && b.is_ascii() {
        return a.eq_ignore_ascii_case(b);
    }
    let (a, b) = (a.chars(), b.chars());
    a.flat_map(fold_char).eq(b.flat_map(fold_char))
}

/// Finds the spelling that `name` means. The error is the message for an ambiguous name.
pub fn find<'a>(
    what: &str,
    name: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Result<Option<&'a str>, String> {
    let (mut first, mut second) = (None, None);
    for candidate in candidates {
        if candidate == name {
            return Ok(Some(candidate));
        }
        if same(candidate, name) && *first.get_or_insert(candidate) != candidate {
            second = Some(candidate);
        }
    }
    match first.zip(second) {
        Some((a, b)) => {
            Err(format!("{what} '{name}' is ambiguous: it matches both '{a}' and '{b}'"))
        }
        None => Ok(first),
    }
}

/// The candidate that `name` is most likely a slip for.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    if name.len() > MAX_SUGGESTED_BYTES {
        return None;
    }
    let name = fold(name);
    let length = name.chars().count();
    let distance = |candidate: &'a str| {
        let folded = fold(candidate);
        let edits = strsim::osa_distance(&name, &folded);
        let is_part = length >= 3 && folded.contains(&name);
        (is_part || edits <= length.div_ceil(3).min(length.saturating_sub(1)))
            .then_some((edits, candidate))
    };
    let candidates = candidates.into_iter();
    let short = candidates.filter(|candidate| candidate.len() <= MAX_SUGGESTED_BYTES);
    short.filter_map(distance).min().map(|(_, best)| best)
}

pub fn not_found(what: &str, name: &str, suggestion: Option<&str>) -> String {
    match suggestion {
        Some(near) => format!("{what} '{name}' not found. Did you mean '{near}'?"),
        None => format!("{what} '{name}' not found"),
    }
}

/// Finds `name` among `candidates` as SQL does. `what` says what they are, such as "column".
pub fn resolve_name<'a>(what: &str, name: &str, candidates: &[&'a str]) -> Result<&'a str> {
    let candidates = candidates.iter().copied();
    find(what, name, candidates.clone())
        .and_then(|found| found.ok_or_else(|| not_found(what, name, nearest(name, candidates))))
        .map_err(|message| plan_datafusion_err!("{message}"))
}
