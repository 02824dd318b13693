//! Paths into a JSON document.
//!
//! The first character tells the notation: `$.a[0]` is JSONPath, `/a/0` is a JSON Pointer, and anything
//! else is one key. A path names at most one value, so JSONPath's wildcards and filters are refused.

use datafusion::common::{Result, exec_datafusion_err};

use super::document::Json;

enum Step {
    Key(String),
    /// A negative one counts from the end.
    Index(i64),
    /// A step of a pointer, whose meaning depends on the value that it meets.
    KeyOrIndex(String),
}

pub(super) struct Path(Vec<Step>);

impl Path {
    pub fn parse(path: &str) -> Result<Self> {
        if let Some(steps) = path.strip_prefix('$') {
            return json_path(steps).map(Self).ok_or_else(|| {
                exec_datafusion_err!(
                    "the JSON path '{path}' must consist of keys and indexes, such as '$.a[0].b'"
                )
            });
        }
        if let Some(steps) = path.strip_prefix('/') {
            let step = |step: &str| Step::KeyOrIndex(step.replace("~1", "/").replace("~0", "~"));
            return Ok(Self(steps.split('/').map(step).collect()));
        }
        Ok(Self(if path.is_empty() { Vec::new() } else { vec![Step::Key(path.to_owned())] }))
    }

    pub fn follow<'a>(&self, document: Json<'a>) -> Option<Json<'a>> {
        self.0.iter().try_fold(document, |json, step| match step {
            Step::Key(key) => json.member(key),
            Step::Index(index) => json.element(*index),
            Step::KeyOrIndex(step) => {
                json.member(step).or_else(|| json.element(step.parse::<u32>().ok()?.into()))
            }
        })
    }
}

fn json_path(mut rest: &str) -> Option<Vec<Step>> {
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let (step, after) = first_step(rest)?;
        steps.push(step);
        rest = after;
    }
    Some(steps)
}

/// Gives the step and what follows it.
fn first_step(path: &str) -> Option<(Step, &str)> {
    for (open, close) in [(".\"", "\""), ("[\"", "\"]"), ("['", "']")] {
        if let Some(quoted) = path.strip_prefix(open) {
            let (key, after) = quoted.split_once(close)?;
            return Some((Step::Key(key.to_owned()), after));
        }
    }
    if let Some(bracketed) = path.strip_prefix('[') {
        let (index, after) = bracketed.split_once(']')?;
        let index = index.strip_prefix('#').filter(|rest| rest.starts_with('-')).unwrap_or(index);
        return Some((Step::Index(index.parse().ok()?), after));
    }
    let dotted = path.strip_prefix('.')?;
    let (key, after) = dotted.split_at(dotted.find(['.', '[']).unwrap_or(dotted.len()));
    (!matches!(key, "" | "*" | "**")).then(|| (Step::Key(key.to_owned()), after))
}
