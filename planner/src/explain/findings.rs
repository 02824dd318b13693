//! What else an operator would want to know of a query, whether or not it set the pace.
//!
//! These are skewed partitions and their hot keys, what spilled, and where an estimate went far wrong.

use std::collections::BTreeMap;

use flightx_tables::units::format_size;
use serde::Serialize;

use super::{FragmentReport, Operator, count, percent};
use crate::compat;
use crate::plan::{Activity, Routing};

const FEWEST_SKEWED_ROWS: u64 = 10_000;
const MOST_KEY_CHARS: usize = 60;
/// An estimate is far off by this factor, if either figure has this many rows.
const FAR_OFF: f64 = 10.0;
const FEWEST_MISJUDGED_ROWS: u64 = 10_000;
/// Of each kind, the largest.
const MOST_FINDINGS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    HotKey,
    Spill,
    Estimate,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub fragment: usize,
    /// Its place among the fragment's operators as they are printed, from 0.
    pub operator: Option<usize>,
    pub text: String,
}

/// A partition of a fragment's output with far more than its share of the rows.
pub(super) struct Skew {
    pub lane: usize,
    lanes: usize,
    rows: u64,
    all_rows: u64,
    /// The one key that explains it, if there is one, with its estimated rows.
    pub hot_key: Option<(String, u64)>,
}

impl Skew {
    pub fn of(fragment: &FragmentReport) -> Option<Self> {
        let tasks = &fragment.stats.as_ref()?.task_stats;
        let lanes = tasks.first()?.rows_by_consumer.len();
        let rows_of = |lane| tasks.iter().flat_map(|task| task.rows_by_consumer.get(lane)).sum();
        let (lane, rows): (_, u64) =
            (0..lanes).map(|it| (it, rows_of(it))).max_by_key(|it| it.1)?;
        let all_rows: u64 = (0..lanes).map(rows_of).sum();
        let others_mean = (all_rows - rows) as f64 / (lanes - 1).max(1) as f64;
        let is_hashed = matches!(fragment.output_partitioning, Routing::Hash | Routing::ByNumber);
        if !is_hashed || lanes < 2 || rows < FEWEST_SKEWED_ROWS || rows as f64 <= 2.0 * others_mean
        {
            return None;
        }
        let mut rows_by_key = BTreeMap::new();
        for hot in tasks.iter().flat_map(|task| &task.hot_keys) {
            *rows_by_key.entry(hot.key.as_str()).or_insert(0) += hot.rows;
        }
        let hottest = rows_by_key.into_iter().max_by_key(|(_, rows)| *rows);
        // One sampled row stands for many, so a key that was seen by chance can look large.
        let explains = |(_, of_key): &(&str, u64)| 3 * of_key >= rows && 20 * of_key >= all_rows;
        let hot_key =
            hottest.filter(explains).map(|(key, of_key)| (shortened(key), of_key.min(rows)));
        Some(Self { lane, lanes, rows, all_rows, hot_key })
    }
}

fn shortened(key: &str) -> String {
    match key.char_indices().nth(MOST_KEY_CHARS) {
        Some((end, _)) => format!("[{}...]", &key[..end]),
        None => format!("[{key}]"),
    }
}

pub(super) fn skew(fragment: &FragmentReport) -> Option<String> {
    let Skew { lane, lanes, rows, all_rows, .. } = Skew::of(fragment)?;
    Some(format!(
        "Partition {lane} of fragment {}'s output is skewed: of {lanes} partitions by [{}], it got {} \
         of the {} rows.",
        fragment.id,
        fragment.output_keys.join(", "),
        percent(rows as f64, all_rows as f64),
        count(all_rows),
    ))
}

pub(super) fn of(fragments: &[FragmentReport]) -> Vec<Finding> {
    let mut findings: Vec<_> = fragments.iter().filter_map(hot_key).collect();
    let was_cut_short = fragments.iter().flat_map(|it| it.plan.walk()).any(|it| it.has_limit);
    let estimate = |fragment: &FragmentReport, operator: &Operator| {
        misjudged(fragment, operator, fragments, was_cut_short)
    };
    findings.extend(largest(fragments, Kind::HotKey, |_, operator| spread(operator)));
    findings.extend(largest(fragments, Kind::Spill, |_, operator| spill(operator)));
    findings.extend(largest(fragments, Kind::Estimate, estimate));
    findings
}

/// `judge` gives the size of what an operator has done, and the words that follow its name.
fn largest(
    fragments: &[FragmentReport],
    kind: Kind,
    judge: impl Fn(&FragmentReport, &Operator) -> Option<(f64, String)>,
) -> impl Iterator<Item = Finding> {
    let mut found = Vec::new();
    for fragment in fragments {
        for (place, operator) in fragment.plan.walk().enumerate() {
            let Some((size, rest)) = judge(fragment, operator) else { continue };
            let text = format!("{} in fragment {} {rest}.", operator.name, fragment.id);
            found
                .push((size, Finding { kind, fragment: fragment.id, operator: Some(place), text }));
        }
    }
    found.sort_by(|a, b| b.0.total_cmp(&a.0));
    found.into_iter().take(MOST_FINDINGS).map(|(_, finding)| finding)
}

fn hot_key(fragment: &FragmentReport) -> Option<Finding> {
    let skew = Skew::of(fragment)?;
    let (key, rows) = skew.hot_key?;
    let text = format!(
        "The key [{}] = {key} is hot: it has about {} of the rows that fragment {} sends.",
        fragment.output_keys.join(", "),
        percent(rows as f64, skew.all_rows as f64),
        fragment.id,
    );
    Some(Finding { kind: Kind::HotKey, fragment: fragment.id, operator: None, text })
}

fn spread(operator: &Operator) -> Option<(f64, String)> {
    let keys = operator.spread_keys.as_ref()?;
    Some((0.0, format!("has the hot keys {keys}, whose rows were spread over all its tasks")))
}

fn spill(operator: &Operator) -> Option<(f64, String)> {
    let bytes = operator.spilled_bytes();
    (bytes > 0).then(|| (bytes as f64, format!("spilled {}", format_size(bytes))))
}

/// Only where the error begins: every operator above a wrong estimate has a wrong one too.
fn misjudged(
    fragment: &FragmentReport,
    operator: &Operator,
    all: &[FragmentReport],
    was_cut_short: bool,
) -> Option<(f64, String)> {
    let rows = operator.stats.as_ref()?.rows;
    let estimate = operator.estimated_rows;
    if !operator.has_own_estimate || rows.max(estimate) < FEWEST_MISJUDGED_ROWS {
        return None;
    }
    let ratio = error(operator, all)?;
    let inherited = operator.children.iter().filter_map(|child| error(child, all));
    let is_finished = fragment.stats.as_ref()?.state == Activity::Finished;
    // Runtime filters and limits leave out rows that the estimate is meant to count.
    let may_be_too_high = is_finished && !was_cut_short && !is_filtered(operator, all);
    let (factor, word) = if ratio >= 1.0 {
        (ratio / inherited.fold(1.0, f64::max), "too low")
    } else if may_be_too_high {
        (inherited.fold(1.0, f64::min) / ratio, "too high")
    } else {
        return None;
    };
    (factor >= FAR_OFF).then(|| {
        let times = count(ratio.max(1.0 / ratio).round() as u64);
        let rows = super::counted(rows, "row");
        (
            factor,
            format!(
                "gave {rows}, and its estimate of {} was {times} times {word}",
                count(estimate)
            ),
        )
    })
}

/// Its rows over its estimate, or that of the first operator below it that counts its rows.
fn error(operator: &Operator, all: &[FragmentReport]) -> Option<f64> {
    if let Some(source) = operator.source.and_then(|id| all.get(id)) {
        // Its own count has every copy of a broadcast.
        return error(&source.plan, all);
    }
    match &operator.stats {
        Some(stats) => Some(stats.rows.max(1) as f64 / operator.estimated_rows.max(1) as f64),
        None => error(operator.children.first()?, all),
    }
}

fn is_filtered(operator: &Operator, all: &[FragmentReport]) -> bool {
    operator.walk().any(|below| {
        let source = below.source.and_then(|id| all.get(id));
        below.name == compat::RUNTIME_FILTER
            || source.is_some_and(|source| is_filtered(&source.plan, all))
    })
}
