//! The live picture of a running statement on standard error: a bar, and a line for each stage.
//! It appears only on a terminal and only for a statement that takes a while, and it leaves no trace.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use flightx::Client;
use serde::Deserialize;

use crate::text;

const FIRST_FRAME: Duration = Duration::from_millis(300);
const FRAME: Duration = Duration::from_millis(150);
const SPINNER: [char; 10] = ['⠋', '⠙', '⠹', '⠸', '⠼', '⠴', '⠦', '⠧', '⠇', '⠏'];

/// The part of a query's report that is shown.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Report {
    state: String,
    progress: Option<f64>,
    network_bytes: u64,
    fragments: Vec<Fragment>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fragment {
    id: u64,
    #[serde(rename = "type")]
    kind: String,
    stats: Option<Stats>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stats {
    state: String,
    output_rows: u64,
    buffer_fill: f64,
}

pub(crate) struct Progress {
    started: Instant,
    query_id: RefCell<Option<String>>,
    /// Invariant: these lines stand directly above the cursor.
    drawn_lines: Cell<usize>,
    /// Results are using the screen.
    is_hidden: Cell<bool>,
    last_result: Cell<Option<Instant>>,
}

/// While this lives, nothing is drawn.
pub(crate) struct Hidden<'a> {
    progress: &'a Progress,
    stays_hidden: bool,
}

impl Drop for Hidden<'_> {
    fn drop(&mut self) {
        self.progress.is_hidden.set(self.stays_hidden);
        self.progress.last_result.set(Some(Instant::now()));
    }
}

impl Progress {
    pub(crate) fn new() -> Self {
        Self {
            started: Instant::now(),
            query_id: RefCell::new(None),
            drawn_lines: Cell::new(0),
            is_hidden: Cell::new(false),
            last_result: Cell::new(None),
        }
    }

    pub(crate) fn watch(&self, query_id: Option<&str>) {
        self.query_id.replace(query_id.map(str::to_owned));
    }

    /// Clears the screen for results, unless they go to a file. The far end of a pipe may print at
    /// any time, or be a pager, so after a write to one the picture does not come back.
    pub(crate) fn hide(&self, ends_line: bool) -> Option<Hidden<'_>> {
        let on_terminal = io::stdout().is_terminal();
        if !on_terminal && !stdout_is_pipe() {
            return None;
        }
        self.draw(&[]);
        self.is_hidden.set(true);
        Some(Hidden { progress: self, stays_hidden: !(on_terminal && ends_line) })
    }

    /// Keeps the picture up to date until it is dropped.
    pub(crate) async fn follow(&self, client: &Client) -> Infallible {
        if !io::stderr().is_terminal() || text::is_dumb_terminal() {
            return std::future::pending().await;
        }
        tokio::time::sleep(FIRST_FRAME).await;
        let mut rates = Rates::default();
        loop {
            let query_id = self.query_id.borrow().clone();
            let report = match query_id {
                Some(id) if !self.is_hidden.get() => client.report(&id).await.ok(),
                _ => None,
            };
            // A report that fails costs one frame. The statement tells of its own errors.
            let report = report.and_then(|json| serde_json::from_value(json).ok());
            let lines = picture(&report.unwrap_or_default(), self.started.elapsed(), &mut rates);
            let is_quiet = (self.last_result.get()).is_none_or(|at| at.elapsed() > FIRST_FRAME);
            if is_quiet && !self.is_hidden.get() {
                self.draw(&lines);
            }
            tokio::time::sleep(FRAME).await;
        }
    }

    fn draw(&self, lines: &[String]) {
        let mut frame = match self.drawn_lines.get() {
            0 if lines.is_empty() => return,
            0 => String::new(),
            drawn => format!("\r\x1b[{drawn}A\x1b[J"),
        };
        // A line that wrapped or scrolled away could not be erased again.
        let (columns, height) = text::terminal_size();
        let lines = &lines[..lines.len().min(height - 1)];
        for line in lines {
            frame += &text::shorten(&text::escape(line), columns - 1);
            frame.push('\n');
        }
        self.drawn_lines.set(lines.len());
        let _ = io::stderr().write_all(frame.as_bytes());
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.draw(&[]);
    }
}

#[cfg(unix)]
fn stdout_is_pipe() -> bool {
    use std::os::unix::fs::FileTypeExt;
    static IS_PIPE: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let kind = std::fs::metadata("/dev/stdout").map(|metadata| metadata.file_type());
        !kind.is_ok_and(|kind| kind.is_file() || kind.is_char_device())
    });
    *IS_PIPE
}

#[cfg(not(unix))]
fn stdout_is_pipe() -> bool {
    true
}

/// Each stage's rows a second, over about the last second: counters arrive in steps, so the
/// difference between two frames would flicker.
#[derive(Default)]
struct Rates(HashMap<u64, Sample>);

#[derive(Default)]
struct Sample {
    at: Duration,
    rows: u64,
    rows_per_second: f64,
}

impl Rates {
    fn update(&mut self, stage: u64, rows: u64, at: Duration) -> f64 {
        let sample = self.0.entry(stage).or_default();
        let seconds = (at - sample.at).as_secs_f64();
        if seconds >= 1.0 || sample.at.is_zero() {
            // A retry starts the counters again.
            sample.rows_per_second = rows.saturating_sub(sample.rows) as f64 / seconds;
        }
        if seconds >= 1.0 {
            (sample.at, sample.rows) = (at, rows);
        }
        sample.rows_per_second
    }
}

fn picture(report: &Report, elapsed: Duration, rates: &mut Rates) -> Vec<String> {
    let spinner = SPINNER[(elapsed.as_millis() / FRAME.as_millis()) as usize % SPINNER.len()];
    let state = match report.state.as_str() {
        "queued" => "Queued",
        _ => "Running",
    };
    let mut head = format!("{spinner} {state} {:>8}", text::elapsed(elapsed));
    if let Some(share) = report.progress {
        head += &format!("  {}", gauge(share, 24));
    }
    if report.network_bytes > 0 {
        head += &format!("  {} on the network", flightx::format_size(report.network_bytes));
    }
    let stages = report.fragments.iter().map(|Fragment { id, kind, stats }| {
        let name = format!("  Stage {id:<2} {kind:<6}");
        let Some(stats) = stats else {
            return format!("{name} not started");
        };
        format!(
            "{name} {:>6} rows {:>6}/s  buffer {}  {}",
            text::rounded(stats.output_rows as f64),
            text::rounded(rates.update(*id, stats.output_rows, elapsed)),
            gauge(stats.buffer_fill, 10),
            stats.state,
        )
    });
    std::iter::once(head).chain(stages).collect()
}

fn gauge(share: f64, columns: usize) -> String {
    let share = share.clamp(0.0, 1.0);
    let full = (share * columns as f64).round() as usize;
    let (done, left) = ("█".repeat(full), "░".repeat(columns - full));
    format!("{done}{left} {:>3.0}%", share * 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stage_shows_rows_rate_and_fill() {
        let report = serde_json::from_value(serde_json::json!({
            "state": "running", "progress": 0.5, "fragments": [
                {"id": 0, "type": "SINGLE"},
                {"id": 1, "type": "SOURCE",
                 "stats": {"state": "backpressured", "output_rows": 3_000_000, "buffer_fill": 1.03}},
            ]
        }));
        let lines = picture(&report.unwrap(), Duration::from_secs(2), &mut Rates::default());
        assert!(lines[0].ends_with("2.0 s  ████████████░░░░░░░░░░░░  50%"));
        assert_eq!(
            lines[1..],
            [
                "  Stage 0  SINGLE not started",
                "  Stage 1  SOURCE   3.0M rows   1.5M/s  buffer ██████████ 100%  backpressured"
            ]
        );
    }

    #[test]
    fn a_stalled_stage_falls_to_zero() {
        let mut rates = Rates::default();
        assert_eq!(rates.update(1, 500, Duration::from_secs(1)), 500.0);
        assert_eq!(rates.update(1, 500, Duration::from_millis(1150)), 500.0);
        assert_eq!(rates.update(1, 500, Duration::from_secs(2)), 0.0);
    }
}
