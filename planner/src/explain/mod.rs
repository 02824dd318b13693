//! EXPLAIN: a plan as a [`Report`], with the tasks' statistics once it has run.
//!
//! `operators` makes the report from the plan, `merge` adds the statistics, `verdict` names the
//! bottleneck, and `findings` what else stands out. The JSON form is the report itself, and `text` and `graphviz` draw it.

mod effort;
mod findings;
mod graphviz;
mod merge;
mod operators;
mod text;
mod verdict;

use serde::Serialize;

pub use self::effort::Effort;
pub use self::verdict::{Bottleneck, Period, Verdict};
use crate::compat;
use crate::optimizer::Estimator;
use crate::plan::{Activity, DistributedPlan, FragmentType, HotKey, Routing, TaskStats};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub fragments: Vec<FragmentReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// What ran again, and why. The coordinator knows that, and has a JSON form of its own.
    #[serde(skip)]
    pub retries: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct FragmentReport {
    pub id: usize,
    #[serde(rename = "type")]
    pub kind: FragmentType,
    pub tasks: usize,
    pub drivers: usize,
    pub sources: Vec<usize>,
    /// Whether it is the root of a scalar subquery.
    pub subquery: bool,
    pub output_partitioning: Routing,
    pub output_keys: Vec<String>,
    pub output_layout: Vec<String>,
    /// If its output is a named exchange, whose partitions are then its consumers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serves: Option<Served>,
    pub plan: Operator,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stats: Option<FragmentStats>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Served {
    pub exchange: String,
    /// In the words of CREATE EXCHANGE.
    pub distribution: &'static str,
    pub partitions: usize,
    #[serde(skip)]
    pub routing: Routing,
    #[serde(skip)]
    pub keys: Vec<String>,
    #[serde(skip)]
    pub columns: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Operator {
    pub name: String,
    pub detail: String,
    pub children: Vec<Operator>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stats: Option<OperatorTotals>,
    /// Of all tasks together, without runtime filters and the copies of a broadcast.
    pub estimated_rows: u64,
    /// For a scan, the rows in its files.
    #[serde(skip)]
    table_rows: Option<usize>,
    /// For the receiving end of an exchange, the fragment that sends.
    #[serde(skip)]
    source: Option<usize>,
    #[serde(skip)]
    spread_keys: Option<String>,
    /// Whether it may stop the operators below it early.
    #[serde(skip)]
    has_limit: bool,
    #[serde(skip)]
    has_own_estimate: bool,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct OperatorTotals {
    pub rows: u64,
    pub cpu_ms: f64,
    pub spilled_bytes: u64,
    /// For a local exchange.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exchange: Option<ExchangeStats>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub filters: Vec<crate::plan::FilterStats>,
    /// The same facts in words.
    pub notes: Vec<String>,
}

/// What went through the buffers of all tasks.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ExchangeStats {
    pub output_rows: u64,
    pub output_pages: u64,
    pub output_bytes: u64,
    pub network_bytes: u64,
    pub buffer_limit_bytes: usize,
    /// The highest of any task.
    pub buffer_peak_bytes: usize,
    /// Now, in the fullest task.
    pub buffer_bytes: usize,
    pub buffer_fill: f64,
    pub buffer_fill_median: f64,
    pub buffer_fill_p95: f64,
}

/// Times are the mean over the tasks, so the three shares add up to `wall_ms`.
#[derive(Clone, Debug, Serialize)]
pub struct FragmentStats {
    pub state: Activity,
    pub wall_ms: f64,
    pub busy_ms: f64,
    /// A part of `busy_ms`.
    pub waiting_for_core_ms: f64,
    pub blocked_on_input_ms: f64,
    /// Two parts of `blocked_on_input_ms`.
    pub waiting_for_storage_ms: f64,
    pub waiting_for_filters_ms: f64,
    pub blocked_on_output_ms: f64,
    /// Of all tasks.
    pub spilled_bytes: u64,
    /// The highest of any task.
    pub peak_memory_bytes: usize,
    #[serde(flatten)]
    pub exchange: ExchangeStats,
    /// Milliseconds since the query began, and the fill then.
    pub fill_history: Vec<(u64, f64)>,
    pub task_stats: Vec<TaskReport>,
}

#[derive(Clone, Debug, Serialize)]
pub struct TaskReport {
    pub task: usize,
    pub node: String,
    pub busy_ms: f64,
    /// A part of `busy_ms`.
    pub waiting_for_core_ms: f64,
    pub blocked_on_input_ms: f64,
    /// Two parts of `blocked_on_input_ms`.
    pub waiting_for_storage_ms: f64,
    pub waiting_for_filters_ms: f64,
    pub blocked_on_output_ms: f64,
    pub spilled_bytes: u64,
    pub peak_memory_bytes: usize,
    /// From scans and remote sources.
    pub input_rows: u64,
    pub output_rows: u64,
    pub output_bytes: u64,
    pub network_bytes: u64,
    pub buffer_fill: f64,
    pub rows_by_consumer: Vec<u64>,
    pub bytes_by_consumer: Vec<u64>,
    #[serde(skip)]
    unread_rows: Vec<u64>,
    #[serde(skip)]
    hot_keys: Vec<HotKey>,
    #[serde(skip)]
    total: Effort,
    /// In the time that the verdict looks at.
    #[serde(skip)]
    recent: Effort,
    #[serde(skip)]
    silent_ms: Option<f64>,
}

/// One task's latest statistics, and where it runs.
#[derive(Clone, Debug)]
pub struct Observed {
    pub task: usize,
    pub node: String,
    pub stats: TaskStats,
    /// What it had done before the time that the verdict looks at.
    pub earlier: Effort,
    /// For how long its reports have been overdue, if they are.
    pub silent_ms: Option<f64>,
}

impl Report {
    pub fn of(plan: &DistributedPlan) -> Self {
        let mut estimator = Estimator::of_fragments(plan);
        let fragments =
            plan.fragments.iter().map(|fragment| operators::fragment(fragment, &mut estimator));
        Self { fragments: fragments.collect(), ..Self::default() }
    }

    /// Shows the exchange as the output of the fragment that fills it.
    pub fn serving(&mut self, served: Served) {
        let on_workers = self.fragments.iter().position(|it| it.plan.name == compat::SERVE);
        let Some(fragment) = self.fragments.get_mut(on_workers.unwrap_or(0)) else { return };
        fragment.output_partitioning = served.routing;
        fragment.output_keys.clone_from(&served.keys);
        fragment.output_layout.clone_from(&served.columns);
        fragment.serves = Some(served);
    }

    /// Adds the statistics of the tasks, given per fragment.
    pub fn analyzed(mut self, tasks: &[Vec<Observed>], period: Period) -> Self {
        for (fragment, tasks) in self.fragments.iter_mut().zip(tasks).filter(|(_, t)| !t.is_empty())
        {
            merge::into(fragment, tasks);
        }
        self.verdict = verdict::of(&self.fragments, period);
        self
    }

    pub fn network_bytes(&self) -> u64 {
        self.fragments.iter().flat_map(|f| &f.stats).map(|stats| stats.exchange.network_bytes).sum()
    }

    /// The share of the scans' rows that has been read or is no longer needed.
    pub fn progress(&self) -> Option<f64> {
        let mut done = 0.0;
        let mut all = 0.0;
        for fragment in &self.fragments {
            let finished = fragment.stats.as_ref().is_some_and(|s| s.state == Activity::Finished);
            for scan in fragment.plan.walk() {
                let rows = scan.table_rows.unwrap_or(0) as f64;
                let read = scan.stats.as_ref().map_or(0.0, |stats| stats.rows as f64);
                done += if finished { rows } else { read.min(rows) };
                all += rows;
            }
        }
        (all > 0.0).then(|| done / all)
    }

    pub fn to_text(&self, verbose: bool) -> String {
        text::render(self, verbose)
    }

    pub fn to_graphviz(&self) -> String {
        graphviz::render(self)
    }
}

impl Operator {
    /// This operator and all below it, in the order they are printed.
    pub fn walk(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            pending.pop().inspect(|next| pending.extend(next.children.iter().rev()))
        })
    }

    fn spilled_bytes(&self) -> u64 {
        self.stats.as_ref().map_or(0, |stats| stats.spilled_bytes)
    }

    fn label(&self) -> String {
        match self.detail.as_str() {
            "" => self.name.clone(),
            detail => format!("{}[{detail}]", self.name),
        }
    }
}

/// `1234567` as `1,234,567`.
fn count(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

fn duration(ms: f64) -> String {
    match ms {
        ..10.0 => format!("{ms:.1} ms"),
        ..1000.0 => format!("{ms:.0} ms"),
        _ => format!("{:.2} s", ms / 1000.0),
    }
}

fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// Names and literals come from users. A line break or an escape code in one must not reach a
/// terminal, or pass for a line of the plan.
fn printable(text: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(shown).collect()
}
