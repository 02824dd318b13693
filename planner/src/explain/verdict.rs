//! Names what set a query's pace, and any partition that got far more than its share.
//!
//! Each suspect is charged the time for which it held the others up, and the largest charge wins.

use flightx_tables::units::format_size;
use serde::Serialize;

use super::{FragmentReport, FragmentStats, TaskReport, count, duration, percent};
use crate::compat;
use crate::plan::Routing;

/// Below this, start-up is all there is to see.
const SHORTEST_MS: f64 = 5.0;
const FEWEST_SKEWED_ROWS: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Bottleneck {
    Client,
    Network,
    Fragment,
    None,
}

#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    pub bottleneck: Bottleneck,
    pub fragment: Option<usize>,
    pub text: String,
    pub skew: Vec<String>,
}

struct Charge {
    ms: f64,
    bottleneck: Bottleneck,
    fragment: Option<usize>,
    text: String,
}

pub(super) fn of(fragments: &[FragmentReport]) -> Option<Verdict> {
    let started =
        || fragments.iter().filter_map(|fragment| Some((fragment, fragment.stats.as_ref()?)));
    started().next()?;
    let serves = |fragment: &FragmentReport| fragment.plan.name == compat::SERVE;
    let last = fragments.iter().find(|fragment| serves(fragment)).unwrap_or(&fragments[0]);
    let client = last.stats.as_ref().map(client);
    let working = started().map(|(fragment, stats)| work(fragment, stats));
    let network = started().flat_map(|(consumer, stats)| {
        consumer
            .sources
            .iter()
            .filter(move |source| !serves(&fragments[**source]))
            .filter_map(move |source| network(&fragments[*source], consumer, stats))
    });
    let worst =
        client.into_iter().chain(working).chain(network).max_by(|a, b| a.ms.total_cmp(&b.ms))?;
    let skew = started().filter_map(|(fragment, stats)| skew(fragment, stats)).collect();
    Some(match worst {
        Charge { ms: ..SHORTEST_MS, .. } => {
            let text = "There is no bottleneck. Nothing held this query up for long.".to_owned();
            Verdict { bottleneck: Bottleneck::None, fragment: None, text, skew }
        }
        Charge { bottleneck, fragment, text, .. } => Verdict { bottleneck, fragment, text, skew },
    })
}

fn client(root: &FragmentStats) -> Charge {
    // A result that fits the buffer blocks nothing, yet waits for its reader. EXPLAIN ANALYZE sends
    // no rows, and so has no reader to wait for.
    let sent = root.task_stats.first().filter(|task| task.network_bytes > 0);
    let full_ms = root.blocked_on_output_ms;
    let draining_ms = sent.map_or(0.0, |task| task.draining_ms);
    let cause = if full_ms >= draining_ms {
        format!(
            "The result's buffer was full for {} ({} of the time), which suspended the fragments \
             below it.",
            duration(full_ms),
            percent(full_ms, root.wall_ms + draining_ms),
        )
    } else {
        format!("The last rows lay ready for {} and waited to be read.", duration(draining_ms))
    };
    let text = format!("The client is the bottleneck. {cause}");
    Charge { ms: full_ms + draining_ms, bottleneck: Bottleneck::Client, fragment: None, text }
}

fn work(fragment: &FragmentReport, stats: &FragmentStats) -> Charge {
    let working = stats.task_stats.iter().map(|task| task.busy_ms - task.waiting_for_core_ms);
    let ms = working.fold(0.0, f64::max);
    let cpu_ms =
        |operator: &super::Operator| operator.stats.as_ref().map_or(0.0, |stats| stats.cpu_ms);
    let costliest = fragment.plan.walk().max_by(|a, b| cpu_ms(a).total_cmp(&cpu_ms(b)));
    let text = format!(
        "Fragment {} is the bottleneck. Its slowest task worked for {}, and its costliest operator is {}.",
        fragment.id,
        duration(ms),
        costliest.map_or("unknown", |operator| &operator.name),
    );
    Charge { ms, bottleneck: Bottleneck::Fragment, fragment: Some(fragment.id), text }
}

/// The time for which every consumer waited, beyond what the slowest producer needed to make the
/// pages. They were on their way then.
fn network(
    producer: &FragmentReport,
    consumer: &FragmentReport,
    waiting: &FragmentStats,
) -> Option<Charge> {
    let producing = producer.stats.as_ref().filter(|stats| stats.exchange.network_bytes > 0)?;
    let starved = |task: &TaskReport| task.starved_ms.get(&producer.id).copied().unwrap_or(0.0);
    let starved_ms = waiting.task_stats.iter().map(starved).reduce(f64::min)?;
    let needed = producing.task_stats.iter().map(|task| task.busy_ms + task.blocked_on_input_ms);
    let ms = starved_ms - needed.fold(0.0, f64::max);
    let text = format!(
        "The network is the bottleneck. Fragment {} waited {} for pages that fragment {} had ready, \
         and {} crossed between them.",
        consumer.id,
        duration(ms),
        producer.id,
        format_size(producing.exchange.network_bytes),
    );
    Some(Charge { ms, bottleneck: Bottleneck::Network, fragment: Some(producer.id), text })
}

fn skew(fragment: &FragmentReport, stats: &FragmentStats) -> Option<String> {
    let lanes = stats.task_stats.first()?.rows_by_consumer.len();
    let rows = |lane| {
        stats.task_stats.iter().flat_map(|task| task.rows_by_consumer.get(lane)).sum::<u64>()
    };
    let (lane, most) = (0..lanes).map(|lane| (lane, rows(lane))).max_by_key(|(_, rows)| *rows)?;
    let all: u64 = (0..lanes).map(rows).sum();
    let others_mean = (all - most) as f64 / (lanes - 1).max(1) as f64;
    let hashed =
        matches!(fragment.output_partitioning, Routing::Hash | Routing::ByNumber) && lanes > 1;
    (hashed && most >= FEWEST_SKEWED_ROWS && most as f64 > 2.0 * others_mean).then(|| {
        format!(
            "Partition {lane} of fragment {}'s output is skewed: of {lanes} partitions by [{}], it got {} \
             of the {} rows.",
            fragment.id,
            fragment.output_keys.join(", "),
            percent(most as f64, all as f64),
            count(all),
        )
    })
}
