//! When and where each attempt at each of a query's tasks ran, and why any ran again.
//!
//! Times are milliseconds since the query's statement arrived, by the coordinator's clock. Keys are public.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::protocol::{NodeId, PhaseId, TaskId};

/// Beyond this, only the tasks that ran again are added.
const MAX_SPANS: usize = 4096;
const MAX_RETRIES: usize = 256;

#[derive(Default)]
pub(super) struct Timeline {
    spans: BTreeMap<TaskId, Span>,
    pub omitted_spans: usize,
    pub retries: Vec<Retry>,
}

#[derive(Serialize)]
pub(super) struct Span {
    fragment: usize,
    task: usize,
    /// From 1, over all attempts at the query.
    attempt: usize,
    node: String,
    start_ms: u64,
    end_ms: Option<u64>,
    state: SpanState,
    /// Why it did not finish.
    reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum SpanState {
    Running,
    Finished,
    /// With its worker.
    Lost,
    /// The query was cancelled, failed or began again, or another attempt at the task came first.
    Stopped,
}

#[derive(Serialize)]
pub(super) struct Retry {
    at_ms: u64,
    /// Without these two, the whole query ran again.
    fragment: Option<usize>,
    task: Option<usize>,
    reason: String,
    pub text: String,
}

impl Timeline {
    pub fn spans(&self) -> Vec<&Span> {
        let mut spans: Vec<_> = self.spans.values().collect();
        spans.sort_by_key(|span| span.start_ms);
        spans
    }

    pub fn start(&mut self, task: TaskId, node: NodeId, now_ms: u64) {
        let is_first = task.attempt == 0 && task.phase.attempt <= 1;
        if self.spans.len() >= if task.attempt == 0 { MAX_SPANS } else { 2 * MAX_SPANS } {
            self.omitted_spans += 1;
            return;
        }
        let is_same =
            |other: &&TaskId| (other.fragment, other.index) == (task.fragment, task.index);
        let span = Span {
            fragment: task.fragment,
            task: task.index,
            attempt: if is_first { 1 } else { 1 + self.spans.keys().filter(is_same).count() },
            node: node.to_string(),
            start_ms: now_ms,
            end_ms: None,
            state: SpanState::Running,
            reason: None,
        };
        self.spans.insert(task, span);
    }

    /// The task says that it has ended, after running for `wall_ms`. That is closer than when its report came.
    pub fn finish(&mut self, task: TaskId, wall_ms: u64, now_ms: u64) {
        if let Some(span) = self.spans.get_mut(&task).filter(|it| it.state != SpanState::Lost) {
            let end_ms = span.end_ms.unwrap_or(now_ms).min(span.start_ms + wall_ms);
            span.end_ms = Some(end_ms);
            if span.state == SpanState::Running {
                span.state = SpanState::Finished;
            }
        }
    }

    /// Ends the chosen tasks that still run.
    pub fn end(
        &mut self,
        is_chosen: impl Fn(&TaskId, &str) -> bool,
        state: SpanState,
        reason: Option<&str>,
        now_ms: u64,
    ) {
        let running = self.spans.iter_mut().filter(|(_, span)| span.state == SpanState::Running);
        for (_, span) in running.filter(|(task, span)| is_chosen(task, &span.node)) {
            span.end_ms = Some(now_ms);
            span.state = state;
            span.reason = reason.map(str::to_owned);
        }
    }

    /// A consumer may have failed, and its phase been released, before the loss was known.
    pub fn lose(&mut self, worker: NodeId, reason: &str, now_ms: u64) {
        let worker = worker.to_string();
        let latest = self.spans.keys().map(|task| task.phase.attempt).max();
        let of_worker = self.spans.iter_mut().filter(|(_, span)| span.node == worker);
        for (task, span) in of_worker {
            let was_cut_off = span.state == SpanState::Stopped
                && task.phase.launch == 0
                && Some(task.phase.attempt) == latest;
            if span.state == SpanState::Running || was_cut_off {
                span.end_ms.get_or_insert(now_ms);
                span.state = SpanState::Lost;
                span.reason = Some(reason.to_owned());
            }
        }
    }

    pub fn release(&mut self, phase: PhaseId, node: NodeId, failure: Option<&str>, now_ms: u64) {
        let node = node.to_string();
        let (state, reason) = match failure {
            Some(failure) => (SpanState::Stopped, Some(failure)),
            // A commit has come before the release of the attempt that counts.
            None if phase.launch > 0 => {
                (SpanState::Stopped, Some("its output was no longer needed"))
            }
            None => (SpanState::Finished, None),
        };
        self.end(|task, at| task.phase == phase && at == node, state, reason, now_ms);
    }

    pub fn is_running(&self, task: TaskId) -> bool {
        self.spans.get(&task).is_none_or(|span| span.state == SpanState::Running)
    }

    pub fn add_retry(&mut self, task: Option<TaskId>, reason: String, now_ms: u64) {
        let what = task.map_or("The query".to_owned(), |task| {
            format!("Task {} of fragment {}", task.index, task.fragment)
        });
        if let Some(span) = task.and_then(|task| self.spans.get_mut(&task)) {
            span.reason.get_or_insert_with(|| reason.clone());
        }
        if self.retries.len() < MAX_RETRIES {
            self.retries.push(Retry {
                at_ms: now_ms,
                fragment: task.map(|task| task.fragment),
                task: task.map(|task| task.index),
                text: format!("{what} ran again, because {reason}."),
                reason,
            });
        }
    }
}
