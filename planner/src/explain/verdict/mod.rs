//! Names what set a query's pace.
//!
//! Each suspect is charged the time for which it held the others up, and the largest charge wins. If that is
//! a fragment's work, `work` says why it took so long. A running query is judged by its last seconds, and an
//! ended one as a whole.

mod work;

use std::collections::BTreeMap;

use flightx_tables::units::format_size;
use serde::Serialize;

use super::findings::{self, Finding};
use super::{FragmentReport, FragmentStats, TaskReport, count, duration, percent};
use crate::compat;

/// Below this, start-up is all there is to see.
const SHORTEST_MS: f64 = 5.0;
/// Any small query is mostly planning and round trips. That is worth saying only from here on.
const SHORTEST_DELAY_MS: f64 = 500.0;
/// Fewer bytes than this cross in a round trip.
const FEWEST_NETWORK_BYTES: u64 = 64 << 10;

/// Where it is. Programs know these four, so finer reasons go into [`Cause`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Bottleneck {
    Client,
    Network,
    Fragment,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Client,
    Network,
    Worker,
    Skew,
    Spill,
    Store,
    Cpu,
    Planning,
    Queue,
    None,
}

/// The time that a verdict is about.
#[derive(Clone, Copy, Debug)]
pub enum Period {
    /// Since the tasks' [`Observed::earlier`](super::Observed::earlier).
    Lately { window_ms: u64 },
    /// With what the query spent before its tasks began.
    Whole { planning_ms: f64, queued_ms: f64 },
}

#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    pub bottleneck: Bottleneck,
    pub cause: Cause,
    pub fragment: Option<usize>,
    /// Where one stands out.
    pub node: Option<String>,
    /// Its first sentence is a headline.
    pub text: String,
    /// How far back it looks, unless that is to the start.
    pub window_ms: Option<u64>,
    pub skew: Vec<String>,
    pub findings: Vec<Finding>,
}

struct Charge {
    ms: f64,
    cause: Cause,
    fragment: Option<usize>,
    node: Option<String>,
    text: String,
}

pub(super) fn of(fragments: &[FragmentReport], period: Period) -> Option<Verdict> {
    let started =
        || fragments.iter().filter_map(|fragment| Some((fragment, fragment.stats.as_ref()?)));
    started().next()?;
    let serves = |fragment: &FragmentReport| fragment.plan.name == compat::SERVE;
    let last = fragments.iter().find(|fragment| serves(fragment)).unwrap_or(&fragments[0]);
    let mut charges = Vec::from_iter(last.stats.as_ref().map(|stats| client(last, stats)));
    for (fragment, stats) in started() {
        charges.extend(work::charge(fragment, stats, fragments));
        charges.extend(store(fragment, stats));
        charges.extend(stats.task_stats.iter().filter_map(|task| silence(fragment, task)));
        let sources = fragment.sources.iter().map(|id| &fragments[*id]).filter(|it| !serves(it));
        charges.extend(sources.filter_map(|source| network(source, fragment, stats)));
    }
    let window_ms = match period {
        Period::Lately { window_ms } => Some(window_ms),
        Period::Whole { planning_ms, queued_ms } => {
            charges.extend(before_start(planning_ms, queued_ms));
            None
        }
    };
    let worst = charges.into_iter().max_by(|a, b| a.ms.total_cmp(&b.ms));
    let Charge { cause, fragment, node, text, .. } =
        worst.filter(|charge| charge.ms >= SHORTEST_MS).unwrap_or_else(|| nobody(window_ms));
    let bottleneck = match cause {
        Cause::Client => Bottleneck::Client,
        Cause::Network => Bottleneck::Network,
        Cause::Worker | Cause::Skew | Cause::Spill | Cause::Store | Cause::Cpu => {
            Bottleneck::Fragment
        }
        Cause::Planning | Cause::Queue | Cause::None => Bottleneck::None,
    };
    let skew = fragments.iter().filter_map(findings::skew).collect();
    let findings = findings::of(fragments);
    Some(Verdict { bottleneck, cause, fragment, node, text, window_ms, skew, findings })
}

fn nobody(window_ms: Option<u64>) -> Charge {
    let text = match window_ms {
        Some(_) => "There is no bottleneck. Nothing has held this query up lately.",
        None => "There is no bottleneck. Nothing held this query up for long.",
    };
    Charge { ms: 0.0, cause: Cause::None, fragment: None, node: None, text: text.to_owned() }
}

fn before_start(planning_ms: f64, queued_ms: f64) -> Option<Charge> {
    let ms = planning_ms.max(queued_ms);
    let took = duration(ms);
    let (cause, text) = if queued_ms > planning_ms {
        (
            Cause::Queue,
            format!("The queue is the bottleneck. The query waited {took} for its turn."),
        )
    } else {
        let what = "which includes listing files and reading their footers";
        (Cause::Planning, format!("Planning is the bottleneck. It took {took}, {what}."))
    };
    (ms >= SHORTEST_DELAY_MS).then_some(Charge { ms, cause, fragment: None, node: None, text })
}

/// The sum of `time` over each node's tasks, of which there are several under task retry.
fn by_node(stats: &FragmentStats, time: impl Fn(&TaskReport) -> f64) -> BTreeMap<&str, f64> {
    let mut sums = BTreeMap::new();
    for task in &stats.task_stats {
        *sums.entry(task.node.as_str()).or_default() += time(task);
    }
    sums
}

fn highest<'a>(sums: &BTreeMap<&'a str, f64>) -> Option<(&'a str, f64)> {
    sums.iter().map(|(node, ms)| (*node, *ms)).max_by(|a, b| a.1.total_cmp(&b.1))
}

/// The node whose figure is over twice that of any other.
fn outlier(sums: &BTreeMap<&str, f64>) -> Option<String> {
    let (node, most) = highest(sums).filter(|_| sums.len() > 1)?;
    sums.iter().all(|(other, ms)| *other == node || most > 2.0 * ms).then(|| node.to_owned())
}

fn client(last: &FragmentReport, stats: &FragmentStats) -> Charge {
    // A result that fits the buffer blocks nothing, yet waits for its reader. EXPLAIN ANALYZE sends
    // no rows, and the readers of an exchange may come when they like.
    let has_reader = |task: &TaskReport| task.network_bytes > 0 && last.serves.is_none();
    let waits = |task: &TaskReport| {
        let times = &task.recent.times;
        let draining_ms = if has_reader(task) { task.recent.draining_ms } else { 0.0 };
        let wall_ms = times.busy_ms + times.blocked_on_input_ms + times.blocked_on_output_ms;
        (times.blocked_on_output_ms, draining_ms, wall_ms + draining_ms)
    };
    let longest =
        stats.task_stats.iter().map(waits).max_by(|a, b| (a.0 + a.1).total_cmp(&(b.0 + b.1)));
    let (full_ms, draining_ms, wall_ms) = longest.unwrap_or_default();
    let cause = if full_ms >= draining_ms {
        format!(
            "The result's buffer was full for {} ({} of the time), which suspended the fragments \
             below it.",
            duration(full_ms),
            percent(full_ms, wall_ms),
        )
    } else {
        format!("The last rows lay ready for {} and waited to be read.", duration(draining_ms))
    };
    let behind = last.serves.as_ref().and_then(|_| furthest_behind(stats)).unwrap_or_default();
    let text = format!("The client is the bottleneck. {cause}{behind}");
    Charge { ms: full_ms + draining_ms, cause: Cause::Client, fragment: None, node: None, text }
}

fn furthest_behind(home: &FragmentStats) -> Option<String> {
    let lanes = home.task_stats.iter().flat_map(|task| task.unread_rows.iter().enumerate());
    let (partition, rows) = lanes.max_by_key(|(_, rows)| **rows).filter(|(_, rows)| **rows > 0)?;
    Some(format!(" Partition {partition} is furthest behind, with {} unread rows.", count(*rows)))
}

fn store(fragment: &FragmentReport, stats: &FragmentStats) -> Option<Charge> {
    let writes = fragment.plan.walk().any(|operator| operator.name == compat::TABLE_WRITER);
    let waits = by_node(stats, |task| {
        let times = &task.recent.times;
        times.waiting_for_storage_ms + if writes { times.unexplained_ms } else { 0.0 }
    });
    let (node, ms) = highest(&waits)?;
    let worked_ms = by_node(stats, |task| task.recent.worked_ms())[node];
    let scans = fragment.plan.walk().filter(|operator| operator.name == compat::TABLE_SCAN);
    let mut files: Vec<_> = scans.filter_map(|scan| scan.detail.split(", ").next()).collect();
    files.extend(writes.then_some("the files that it writes"));
    let files = if files.is_empty() { "the spool".to_owned() } else { files.join(" and ") };
    let text = format!(
        "The store is the bottleneck. On {node}, fragment {} waited {} for {files}, and worked for {}.",
        fragment.id,
        duration(ms),
        duration(worked_ms),
    );
    Some(Charge {
        ms,
        cause: Cause::Store,
        fragment: Some(fragment.id),
        node: outlier(&waits),
        text,
    })
}

fn silence(fragment: &FragmentReport, task: &TaskReport) -> Option<Charge> {
    let ms = task.silent_ms?;
    let node = &task.node;
    let text = format!(
        "The slow worker {node} is the bottleneck. It has sent no report for {}, so it is frozen or cut off.",
        duration(ms),
    );
    let node = Some(node.clone());
    Some(Charge { ms, cause: Cause::Worker, fragment: Some(fragment.id), node, text })
}

/// The time for which every consumer waited, beyond what the slowest producer needed to make the
/// pages. They were on their way then.
fn network(
    producer: &FragmentReport,
    consumer: &FragmentReport,
    waiting: &FragmentStats,
) -> Option<Charge> {
    let producing = producer.stats.as_ref().filter(|stats| stats.exchange.network_bytes > 0)?;
    let starved =
        |task: &TaskReport| task.recent.times.starved_ms.get(&producer.id).copied().unwrap_or(0.0);
    let starved_ms = waiting.task_stats.iter().map(starved).reduce(f64::min)?;
    let needed = producing.task_stats.iter().map(|task| {
        let times = &task.recent.times;
        times.busy_ms + times.blocked_on_input_ms + task.silent_ms.unwrap_or(0.0)
    });
    let held = |task: &TaskReport| task.recent.times.blocked_on_output_ms + task.recent.draining_ms;
    // A producer that merely began late had no pages lying ready.
    let longest_held_ms = producing.task_stats.iter().map(held).fold(0.0, f64::max);
    let ms = (starved_ms - needed.fold(0.0, f64::max)).min(longest_held_ms);
    let node = outlier(&by_node(producing, held));
    if producing.exchange.network_bytes < FEWEST_NETWORK_BYTES && ms < SHORTEST_DELAY_MS {
        return None;
    }
    let text = format!(
        "The network is the bottleneck. Fragment {} waited {} for pages that fragment {} had ready{}, \
         and {} crossed between them.",
        consumer.id,
        duration(ms),
        producer.id,
        node.as_ref().map_or(String::new(), |node| format!(" on {node}")),
        format_size(producing.exchange.network_bytes),
    );
    Some(Charge { ms, cause: Cause::Network, fragment: Some(producer.id), node, text })
}
