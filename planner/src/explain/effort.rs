//! The few figures of a task that the verdict goes by.
//!
//! They are totals since the task began, so the difference of two readings is what it has done in between.
//! That is how a running query is judged by its last seconds.

use crate::compat;
use crate::plan::{TaskStats, Times};

#[derive(Clone, Debug, Default)]
pub struct Effort {
    pub(super) times: Times,
    pub(super) draining_ms: f64,
    /// From scans and remote sources.
    pub(super) input_rows: u64,
    /// Those, and the rows that its joins have made.
    pub(super) handled_rows: u64,
}

impl Effort {
    pub fn of(stats: &TaskStats) -> Self {
        let rows = |counts: fn(&str) -> bool| -> u64 {
            stats.operators.iter().filter(|it| counts(&it.name)).map(|it| it.rows).sum()
        };
        Self {
            times: stats.times.clone(),
            draining_ms: stats.output.draining_ms,
            input_rows: rows(compat::is_input),
            handled_rows: rows(compat::is_input) + rows(compat::is_join),
        }
    }

    pub(super) fn since(&self, earlier: &Self) -> Self {
        let less = |time: fn(&Times) -> f64| (time(&self.times) - time(&earlier.times)).max(0.0);
        let starved = self.times.starved_ms.iter().map(|(fragment, ms)| {
            (*fragment, ms - earlier.times.starved_ms.get(fragment).unwrap_or(&0.0))
        });
        let times = Times {
            activity: self.times.activity,
            busy_ms: less(|times| times.busy_ms),
            waiting_for_core_ms: less(|times| times.waiting_for_core_ms),
            blocked_on_input_ms: less(|times| times.blocked_on_input_ms),
            blocked_on_output_ms: less(|times| times.blocked_on_output_ms),
            starved_ms: starved.collect(),
            waiting_for_storage_ms: less(|times| times.waiting_for_storage_ms),
            waiting_for_filters_ms: less(|times| times.waiting_for_filters_ms),
            unexplained_ms: less(|times| times.unexplained_ms),
        };
        Self {
            times,
            draining_ms: (self.draining_ms - earlier.draining_ms).max(0.0),
            input_rows: self.input_rows.saturating_sub(earlier.input_rows),
            handled_rows: self.handled_rows.saturating_sub(earlier.handled_rows),
        }
    }

    /// The time for which a driver really ran.
    pub(super) fn worked_ms(&self) -> f64 {
        self.times.busy_ms - self.times.waiting_for_core_ms
    }
}
