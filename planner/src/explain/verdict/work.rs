//! The charge for a fragment's own work, and why that took long.
//!
//! The reasons are tried in turn: one task had far more rows, one worker took far longer for each row,
//! an operator spilled, or there simply was that much to compute.

use flightx_tables::units::format_size;

use super::{Cause, Charge, by_node, highest};
use crate::explain::effort::Effort;
use crate::explain::{FragmentReport, FragmentStats, Operator, TaskReport, duration, findings};

/// A worker is slow if it takes this many times as long for a row as the others.
const SLOW_FACTOR: f64 = 2.5;
/// An operator's phases differ in pace, so a few seconds count only if its whole run agrees this far.
const SLOW_FACTOR_OVERALL: f64 = 1.5;
/// Below these, start-up decides the pace.
const SHORTEST_SLOW_MS: f64 = 300.0;
const FEWEST_ROWS: f64 = 1000.0;

pub(super) fn charge(
    fragment: &FragmentReport,
    stats: &FragmentStats,
    all: &[FragmentReport],
) -> Option<Charge> {
    let id = fragment.id;
    let waited_for_disk = |task: &TaskReport| match task.spilled_bytes {
        0 => 0.0,
        _ => task.recent.times.unexplained_ms,
    };
    let work = by_node(stats, |task| task.recent.worked_ms() + waited_for_disk(task));
    let (slowest, ms) = highest(&work)?;
    let took = duration(ms);
    let costliest = fragment.plan.walk().max_by(|a, b| cpu_ms(a).total_cmp(&cpu_ms(b)))?;
    let (cause, node, text) = if let Some(keys) = skewed_input(fragment, stats, slowest, all) {
        let text = format!(
            "A skewed key is the bottleneck. Fragment {id} worked for {took} on {slowest}, which got \
             far more than its share of the rows by {keys}."
        );
        (Cause::Skew, Some(slowest), text)
    } else if let Some((node, factor)) = slow_worker(stats, ms) {
        let text = format!(
            "The slow worker {node} is the bottleneck. In fragment {id} it took {factor:.1} times as \
             long for a row as the others."
        );
        (Cause::Worker, Some(node), text)
    } else if let Some(spilling) = costly_spill(fragment, stats, costliest) {
        let text = format!(
            "Spilling is the bottleneck. Fragment {id} worked for {took}, and its {} wrote {} to disk \
             for want of memory.",
            spilling.name,
            format_size(spilling.spilled_bytes()),
        );
        (Cause::Spill, None, text)
    } else {
        let work = match stats.task_stats.iter().filter(|task| task.node == slowest).count() {
            1 => format!("its slowest task worked for {took}"),
            tasks => format!("its {tasks} tasks on {slowest} worked for {took} in all"),
        };
        let text = format!(
            "Fragment {id} is the bottleneck. It is bound by CPU: {work}, and \
             its costliest operator is {}.",
            costliest.name,
        );
        (Cause::Cpu, None, text)
    };
    Some(Charge { ms, cause, fragment: Some(id), node: node.map(str::to_owned), text })
}

fn cpu_ms(operator: &Operator) -> f64 {
    operator.stats.as_ref().map_or(0.0, |stats| stats.cpu_ms)
}

/// The keys of a source whose skewed partition went to `node`.
fn skewed_input(
    fragment: &FragmentReport,
    stats: &FragmentStats,
    node: &str,
    all: &[FragmentReport],
) -> Option<String> {
    let fullest = stats.task_stats.iter().max_by_key(|task| task.total.input_rows)?;
    let others = stats.task_stats.iter().filter(|task| task.task != fullest.task);
    let others_rows: u64 = others.map(|task| task.total.input_rows).sum();
    let others_mean = others_rows as f64 / (fragment.tasks - 1).max(1) as f64;
    if fullest.node != node || fullest.total.input_rows as f64 <= 2.0 * others_mean {
        return None;
    }
    fragment.sources.iter().find_map(|id| {
        let skew = findings::Skew::of(&all[*id]).filter(|skew| skew.lane == fullest.task)?;
        let hot =
            skew.hot_key.map_or(String::new(), |(key, _)| format!(", most with the key {key}"));
        Some(format!("[{}]{hot}", all[*id].output_keys.join(", ")))
    })
}

/// With how many times as long as the others it takes. `longest_ms` is the most work of any node.
fn slow_worker(stats: &FragmentStats, longest_ms: f64) -> Option<(&str, f64)> {
    let busy = by_node(stats, |task| task.recent.times.busy_ms);
    let suspects = busy.into_iter().filter(|(_, ms)| *ms >= SHORTEST_SLOW_MS.max(longest_ms / 2.0));
    let slow = suspects.filter_map(|(node, _)| {
        let overall = slowness(stats, node, |task| &task.total)?;
        // The others may have finished long ago.
        let lately = slowness(stats, node, |task| &task.recent).unwrap_or(overall);
        (lately >= SLOW_FACTOR && overall >= SLOW_FACTOR_OVERALL).then_some((node, lately))
    });
    slow.max_by(|a, b| a.1.total_cmp(&b.1))
}

/// The time that `node` is busy with a row, against the median of the other nodes.
fn slowness(stats: &FragmentStats, node: &str, effort: fn(&TaskReport) -> &Effort) -> Option<f64> {
    let busy = by_node(stats, |task| effort(task).times.busy_ms);
    let rows = by_node(stats, |task| effort(task).handled_rows as f64);
    let pace = |node: &str| (rows[node] >= FEWEST_ROWS).then(|| busy[node] / rows[node]);
    let mut others: Vec<_> =
        busy.keys().filter(|it| **it != node).filter_map(|it| pace(it)).collect();
    others.sort_by(f64::total_cmp);
    Some(pace(node)? / others.get(others.len() / 2).filter(|median| **median > 0.0)?)
}

/// The operator that spilled most, unless one that did not spill has taken most of the time.
fn costly_spill<'a>(
    fragment: &'a FragmentReport,
    stats: &FragmentStats,
    costliest: &Operator,
) -> Option<&'a Operator> {
    let all_ms: f64 = fragment.plan.walk().map(cpu_ms).sum();
    let worked_ms: f64 = stats.task_stats.iter().map(|task| task.total.worked_ms()).sum();
    let is_outweighed =
        costliest.spilled_bytes() == 0 && cpu_ms(costliest) > 0.75 * all_ms.max(worked_ms);
    let most = fragment.plan.walk().max_by_key(|operator| operator.spilled_bytes())?;
    (most.spilled_bytes() > 0 && !is_outweighed).then_some(most)
}
