//! Questions about a plan in JSON. Operators are picked by a pattern over `Name[detail]`, in which
//! `*` stands for any text and the end is open.

use std::fmt;

use serde_json::Value;

pub struct Report(pub Value);

pub fn number(value: &Value) -> usize {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count")) as usize
}

fn label(operator: &Value) -> String {
    format!("{}[{}]", operator["name"].as_str().unwrap(), operator["detail"].as_str().unwrap())
}

fn fits(operator: &Value, pattern: &str) -> bool {
    let (label, mut parts) = (label(operator), pattern.split('*'));
    let rest = label.strip_prefix(parts.next().unwrap());
    parts.fold(rest, |rest, part| Some(rest?.split_once(part)?.1)).is_some()
}

/// An operator and all below it in its fragment, each with its depth.
fn walk(operator: &Value, depth: usize) -> Vec<(&Value, usize)> {
    let below = operator["children"].as_array().unwrap().iter();
    [(operator, depth)].into_iter().chain(below.flat_map(|child| walk(child, depth + 1))).collect()
}

impl Report {
    pub fn new(json: Value) -> Self {
        Self(json)
    }

    pub fn has_ended(&self) -> bool {
        self.0["state"] != "queued" && self.0["state"] != "running"
    }

    pub fn fragments(&self) -> &[Value] {
        self.0["fragments"].as_array().map_or(&[], Vec::as_slice)
    }

    /// The operators that fit, each after its fragment.
    pub fn find(&self, pattern: &str) -> Vec<(&Value, &Value)> {
        let all = self.fragments().iter().flat_map(|fragment| {
            walk(&fragment["plan"], 0).into_iter().map(move |(operator, _)| (fragment, operator))
        });
        all.filter(|(_, operator)| fits(operator, pattern)).collect()
    }

    /// The rows that came out of all operators that fit.
    pub fn rows(&self, pattern: &str) -> usize {
        self.find(pattern).iter().map(|(_, operator)| number(&operator["stats"]["rows"])).sum()
    }

    /// Requires such an operator, and that every one is in a fragment of `tasks` tasks.
    #[track_caller]
    pub fn runs(&self, pattern: &str, tasks: usize) -> &Self {
        let found = self.find(pattern);
        let holds = !found.is_empty() && found.iter().all(|(f, _)| f["tasks"] == tasks);
        assert!(holds, "{pattern} should run in {tasks} tasks\n{self}");
        self
    }

    /// Requires an `upper` operator with a `lower` one below it in the same fragment.
    #[track_caller]
    pub fn stacks(&self, upper: &str, lower: &str) -> &Self {
        let holds = self.find(upper).iter().any(|(_, operator)| {
            walk(operator, 0).iter().skip(1).any(|(below, _)| fits(below, lower))
        });
        assert!(holds, "{upper} should be above {lower}\n{self}");
        self
    }

    #[track_caller]
    pub fn lacks(&self, pattern: &str) -> &Self {
        assert!(self.find(pattern).is_empty(), "there should be no {pattern}\n{self}");
        self
    }

    /// Requires a fragment with this output partitioning.
    #[track_caller]
    pub fn sends(&self, partitioning: &str) -> &Self {
        let holds = self.fragments().iter().any(|f| f["output_partitioning"] == partitioning);
        assert!(holds, "a fragment should end in {partitioning}\n{self}");
        self
    }

    /// The fragments and their operators, without statistics.
    pub fn outline(&self) -> String {
        let mut lines = Vec::new();
        for fragment in self.fragments() {
            let [id, kind, tasks, output] =
                ["id", "type", "tasks", "output_partitioning"].map(|key| &fragment[key]);
            lines.push(format!("{id}: {kind} x {tasks} -> {output}").replace('"', ""));
            let operators = walk(&fragment["plan"], 1).into_iter();
            lines.extend(operators.map(|(operator, depth)| "  ".repeat(depth) + &label(operator)));
        }
        lines.join("\n")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.0["sql"].as_str().unwrap_or_default(), self.outline())
    }
}
