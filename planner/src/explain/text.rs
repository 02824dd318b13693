//! A report as the text that EXPLAIN prints by default.
//!
//! Each fragment gets a heading, a summary if it has run, and its tree of operators. `docs/explain.md`
//! says what each line means.

use flightx_tables::units::format_size;

use super::{
    ExchangeStats, FragmentReport, FragmentStats, Operator, Report, Served, count, counted,
    duration, percent, printable,
};

/// Of a fragment's wall time.
const NOTABLE_SHARE: f64 = 0.1;

pub(super) fn render(report: &Report, verbose: bool) -> String {
    let mut lines = Vec::new();
    for fragment in &report.fragments {
        heading(fragment, &mut lines);
        if let Some(stats) = &fragment.stats {
            summary(stats, &mut lines);
        }
        operator(&fragment.plan, "    ", "    ", &mut lines);
        if let Some(stats) = fragment.stats.as_ref().filter(|_| verbose) {
            tasks(stats, &mut lines);
        }
        lines.push(String::new());
    }
    lines.extend(report.retries.iter().map(|retry| format!("Retry: {retry}")));
    if !report.retries.is_empty() {
        lines.push(String::new());
    }
    if let Some(verdict) = &report.verdict {
        lines.push(format!("Verdict: {}", verdict.text));
        let findings = verdict.findings.iter().map(|finding| &finding.text);
        lines.extend(verdict.skew.iter().chain(findings).map(|text| format!("         {text}")));
    }
    let lines: Vec<_> = lines.iter().map(|line| printable(line)).collect();
    lines.join("\n").trim_end().to_owned()
}

pub(super) fn title(fragment: &FragmentReport) -> String {
    let kind = format!("{:?}", fragment.kind).to_uppercase();
    let mut title =
        format!("Fragment {} [{kind}]  {}", fragment.id, counted(fragment.tasks as u64, "task"));
    if fragment.drivers > 1 || fragment.tasks > 1 {
        title += &format!(" x {}", counted(fragment.drivers as u64, "driver"));
    }
    title + if fragment.subquery { ", scalar subquery" } else { "" }
}

pub(super) fn partitioning(fragment: &FragmentReport) -> String {
    let keys = fragment.output_keys.join(", ");
    match &fragment.serves {
        Some(Served { exchange, distribution, partitions, .. }) => {
            let partitions = counted(*partitions as u64, "partition");
            format!("{distribution} [{keys}], into {partitions} of the exchange {exchange}")
        }
        None => format!("{} [{keys}]", fragment.output_partitioning),
    }
}

fn heading(fragment: &FragmentReport, lines: &mut Vec<String>) {
    lines.push(title(fragment));
    lines.push(format!("    Output layout: [{}]", fragment.output_layout.join(", ")));
    lines.push(format!("    Output partitioning: {}", partitioning(fragment)));
}

pub(super) fn moved(stats: &ExchangeStats) -> String {
    format!(
        "{} in {}, {} in memory, {} on the network",
        counted(stats.output_rows, "row"),
        counted(stats.output_pages, "page"),
        format_size(stats.output_bytes),
        format_size(stats.network_bytes),
    )
}

pub(super) fn fullness(stats: &ExchangeStats) -> String {
    format!(
        "fill of the {} buffer: median {}, p95 {}, peak {}",
        format_size(stats.buffer_limit_bytes as u64),
        percent(stats.buffer_fill_median, 1.0),
        percent(stats.buffer_fill_p95, 1.0),
        percent(stats.buffer_peak_bytes as f64, stats.buffer_limit_bytes as f64),
    )
}

fn shares(busy: f64, input: f64, output: f64) -> String {
    let wall = busy + input + output;
    let [busy, input, output] = [busy, input, output].map(|ms| percent(ms, wall));
    format!("{}: busy {busy}, blocked on input {input}, blocked on output {output}", duration(wall))
}

fn summary(stats: &FragmentStats, lines: &mut Vec<String>) {
    let shares = shares(stats.busy_ms, stats.blocked_on_input_ms, stats.blocked_on_output_ms);
    lines.push(format!("    Time: {shares}"));
    if stats.waiting_for_core_ms >= NOTABLE_SHARE * stats.wall_ms.max(1.0) {
        let share = percent(stats.waiting_for_core_ms, stats.busy_ms);
        lines.push(format!("          {share} of the busy time was spent waiting for a core"));
    }
    let waits = [
        (stats.waiting_for_storage_ms, "storage"),
        (stats.waiting_for_filters_ms, "runtime filters"),
    ];
    for (ms, what) in waits.into_iter().filter(|it| it.0 >= NOTABLE_SHARE * stats.wall_ms.max(1.0))
    {
        let share = percent(ms, stats.blocked_on_input_ms);
        lines.push(format!("          {share} of the wait for input was for {what}"));
    }
    let rows = || stats.task_stats.iter().map(|task| task.input_rows);
    let (least, most) = (rows().min().unwrap_or(0), rows().max().unwrap_or(0));
    let spread = match stats.task_stats.len() {
        1 => counted(most, "row"),
        _ => format!("{} to {} rows per task", count(least), count(most)),
    };
    let memory = format_size(stats.peak_memory_bytes as u64);
    lines.push(format!("    Input: {spread}; peak memory {memory}"));
    lines.push(format!("    Output: {}", moved(&stats.exchange)));
    lines.push(format!("            {}", fullness(&stats.exchange)));
}

fn operator(node: &Operator, first: &str, rest: &str, lines: &mut Vec<String>) {
    let totals = node.stats.as_ref().map(|stats| {
        let time = if stats.cpu_ms == 0.0 {
            String::new()
        } else {
            format!(", {}", duration(stats.cpu_ms))
        };
        format!("  {}{time} (estimated {})", counted(stats.rows, "row"), count(node.estimated_rows))
    });
    lines.push(format!("{first}{}{}", node.label(), totals.unwrap_or_default()));
    let bar = if node.children.is_empty() { "   " } else { "│  " };
    lines
        .extend(node.stats.iter().flat_map(|s| &s.notes).map(|note| format!("{rest}{bar} {note}")));
    for (index, child) in node.children.iter().enumerate() {
        let (branch, below) = if index + 1 == node.children.len() {
            ("└─ ", "   ")
        } else {
            ("├─ ", "│  ")
        };
        operator(child, &format!("{rest}{branch}"), &format!("{rest}{below}"), lines);
    }
}

fn tasks(stats: &FragmentStats, lines: &mut Vec<String>) {
    for task in &stats.task_stats {
        lines.push(format!(
            "    Task {} on {}: {}; {} in, {} out, {} on the network; peak memory {}",
            task.task,
            task.node,
            shares(task.busy_ms, task.blocked_on_input_ms, task.blocked_on_output_ms),
            counted(task.input_rows, "row"),
            count(task.output_rows),
            format_size(task.network_bytes),
            format_size(task.peak_memory_bytes as u64),
        ));
    }
    let consumers = stats.task_stats.first().map_or(0, |task| task.rows_by_consumer.len());
    let row = |label: String, cells: Vec<String>| {
        format!(
            "    {label:<30}{}",
            cells.iter().map(|cell| format!("{cell:>14}")).collect::<String>()
        )
    };
    let heads = (0..consumers).map(|consumer| format!("consumer {consumer}"));
    lines.push(row("Rows by producer and consumer:".to_owned(), heads.collect()));
    for task in &stats.task_stats {
        let cells = task.rows_by_consumer.iter().map(|rows| count(*rows));
        lines.push(row(format!("    producer {}", task.task), cells.collect()));
    }
}
