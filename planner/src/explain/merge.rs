//! Adds up the statistics of a fragment's tasks, and puts them into its report.
//!
//! A task lists its operators in the order that EXPLAIN prints them, so they are matched by position
//! and checked by name.

use std::iter::Peekable;
use std::slice::Iter;

use flightx_exchange::FillHistogram;
use flightx_tables::units::format_size;

use super::{
    Effort, ExchangeStats, FragmentReport, FragmentStats, Observed, Operator, OperatorTotals,
    TaskReport, count, percent, text,
};
use crate::compat;
use crate::plan::{Activity, BufferSummary, FilterStats, OperatorStats};

pub(super) fn into(fragment: &mut FragmentReport, tasks: &[Observed]) {
    let mut operators: Vec<_> =
        tasks.iter().map(|task| task.stats.operators.iter().peekable()).collect();
    operator(&mut fragment.plan, &mut operators);
    let mean = |time: fn(&crate::plan::Times) -> f64| {
        tasks.iter().map(|task| time(&task.stats.times)).sum::<f64>() / tasks.len() as f64
    };
    let any = |activity| tasks.iter().any(|task| task.stats.times.activity == activity);
    let states = [Activity::Busy, Activity::Backpressured, Activity::Starved];
    fragment.stats = Some(FragmentStats {
        state: states.into_iter().find(|state| any(*state)).unwrap_or(Activity::Finished),
        wall_ms: mean(|t| t.busy_ms + t.blocked_on_input_ms + t.blocked_on_output_ms),
        busy_ms: mean(|times| times.busy_ms),
        waiting_for_core_ms: mean(|times| times.waiting_for_core_ms),
        blocked_on_input_ms: mean(|times| times.blocked_on_input_ms),
        waiting_for_storage_ms: mean(|times| times.waiting_for_storage_ms),
        waiting_for_filters_ms: mean(|times| times.waiting_for_filters_ms),
        spilled_bytes: fragment.plan.walk().map(Operator::spilled_bytes).sum(),
        blocked_on_output_ms: mean(|times| times.blocked_on_output_ms),
        peak_memory_bytes: tasks.iter().map(|task| task.stats.peak_memory_bytes).max().unwrap_or(0),
        exchange: exchange(tasks.iter().map(|task| &task.stats.output)),
        fill_history: Vec::new(),
        task_stats: tasks.iter().map(task).collect(),
    });
}

fn task(Observed { task, node, stats, earlier, silent_ms }: &Observed) -> TaskReport {
    let output = exchange([&stats.output].into_iter());
    let total = Effort::of(stats);
    TaskReport {
        task: *task,
        node: node.clone(),
        busy_ms: stats.times.busy_ms,
        waiting_for_core_ms: stats.times.waiting_for_core_ms,
        blocked_on_input_ms: stats.times.blocked_on_input_ms,
        waiting_for_storage_ms: stats.times.waiting_for_storage_ms,
        waiting_for_filters_ms: stats.times.waiting_for_filters_ms,
        spilled_bytes: stats.operators.iter().map(|operator| operator.spilled_bytes).sum(),
        blocked_on_output_ms: stats.times.blocked_on_output_ms,
        peak_memory_bytes: stats.peak_memory_bytes,
        input_rows: total.input_rows,
        output_rows: output.output_rows,
        output_bytes: output.output_bytes,
        network_bytes: output.network_bytes,
        buffer_fill: output.buffer_fill,
        rows_by_consumer: stats.output.lanes.iter().map(|lane| lane.rows_in).collect(),
        bytes_by_consumer: stats.output.lanes.iter().map(|lane| lane.bytes_in).collect(),
        unread_rows: stats
            .output
            .lanes
            .iter()
            .map(|it| it.rows_in.saturating_sub(it.rows_out))
            .collect(),
        hot_keys: stats.hot_keys.clone(),
        recent: total.since(earlier),
        total,
        silent_ms: *silent_ms,
    }
}

fn exchange<'a>(buffers: impl Iterator<Item = &'a BufferSummary>) -> ExchangeStats {
    let mut all = ExchangeStats::default();
    let mut fill = FillHistogram::default();
    for buffer in buffers {
        all.output_rows += buffer.rows_in;
        all.output_pages += buffer.pages_in;
        all.output_bytes += buffer.bytes_in;
        all.network_bytes += buffer.lanes.iter().map(|lane| lane.network_bytes).sum::<u64>();
        all.buffer_limit_bytes = all.buffer_limit_bytes.max(buffer.limit_bytes);
        all.buffer_peak_bytes = all.buffer_peak_bytes.max(buffer.peak_bytes);
        all.buffer_bytes = all.buffer_bytes.max(buffer.bytes);
        all.buffer_fill =
            all.buffer_fill.max(buffer.bytes as f64 / buffer.limit_bytes.max(1) as f64);
        fill.merge(&buffer.fill);
    }
    ExchangeStats {
        buffer_fill_median: fill.quantile(0.5),
        buffer_fill_p95: fill.quantile(0.95),
        ..all
    }
}

fn operator(node: &mut Operator, tasks: &mut [Peekable<Iter<'_, OperatorStats>>]) {
    // Decoding a plan can add a projection, which the coordinator's copy does not have.
    let next = |task: &mut Peekable<Iter<'_, OperatorStats>>| {
        while task
            .next_if(|stats| stats.name == compat::PROJECT && node.name != compat::PROJECT)
            .is_some()
        {}
        task.next_if(|stats| stats.name == node.name).cloned()
    };
    let found: Vec<_> = tasks.iter_mut().filter_map(next).collect();
    let mut totals = OperatorTotals::default();
    for stats in &found {
        totals.rows += stats.rows;
        totals.cpu_ms += stats.cpu_ms;
        totals.spilled_bytes += stats.spilled_bytes;
        totals.filters.resize(stats.filters.len(), FilterStats::default());
        for (total, filter) in totals.filters.iter_mut().zip(&stats.filters) {
            total.id = filter.id;
            total.offered_rows += filter.offered_rows;
            total.probed_rows += filter.probed_rows;
            total.removed_rows += filter.removed_rows;
        }
    }
    if found.iter().any(|stats| stats.exchange.is_some()) {
        totals.exchange = Some(exchange(found.iter().flat_map(|stats| &stats.exchange)));
    }
    totals.notes.extend(totals.exchange.iter().flat_map(|e| [text::moved(e), text::fullness(e)]));
    totals.notes.extend(totals.filters.iter().map(filter_note));
    if totals.spilled_bytes > 0 {
        totals.notes.push(format!("spilled {}", format_size(totals.spilled_bytes)));
    }
    node.stats = found.iter().any(|stats| !stats.unmetered).then_some(totals);
    node.children.iter_mut().for_each(|child| operator(child, tasks));
}

fn filter_note(filter: &FilterStats) -> String {
    let FilterStats { id, offered_rows, probed_rows, removed_rows } = *filter;
    let share = percent(removed_rows as f64, offered_rows as f64);
    let note =
        format!("#{id} removed {} of {} rows ({share})", count(removed_rows), count(offered_rows));
    match offered_rows.saturating_sub(probed_rows) {
        0 => note,
        rest => format!("{note}, and was off for {}", count(rest)),
    }
}
