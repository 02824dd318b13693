//! What is known of one query: its state, its `statistics` and its `timeline`, and all of that as JSON.
//!
//! It is also how a query is stopped. Whoever calls [`Query::abort`] ends the record at once, and the
//! query's execution, which waits on [`Query::aborted`], then has the scheduler free every node.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant, SystemTime};

use flightx_planner::explain::{Report, Verdict};
use flightx_planner::plan::Activity;
use flightx_sql::Redacted;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::SetOnce;

use super::statistics::{Delays, Live, Statistics};
use super::timeline::{SpanState, Timeline};
use super::{Ended, epoch_ms};
use crate::protocol::{NodeId, PhaseId, QueryId, TaskId, TaskUpdate};
use crate::{Error, Result};

const SUMMARY_SQL_BYTES: usize = 500;
/// Of the SQL before a word that was searched for.
const MATCH_LEAD_BYTES: usize = 40;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    #[default]
    Queued,
    Running,
    Finished,
    Failed,
    Cancelled,
}

pub(crate) struct Query {
    pub id: QueryId,
    sql: Redacted,
    started_at: SystemTime,
    started: Instant,
    aborted: SetOnce<Error>,
    ended: SetOnce<()>,
    record: Mutex<Record>,
    ask: OnceLock<Box<dyn Fn() -> Circumstances + Send + Sync>>,
    /// If it is listed: itself, and where to say that it has ended.
    listing: Option<(Weak<Self>, Arc<Ended>)>,
}

/// What only the scheduler knows of a query that has not ended.
#[derive(Default)]
pub(crate) struct Circumstances {
    /// Why it does not run, if it does not.
    pub waiting: Option<String>,
    /// The workers whose heartbeats are overdue, and since when.
    pub silences: BTreeMap<NodeId, Duration>,
}

#[derive(Default)]
struct Record {
    state: State,
    is_offered: bool,
    /// Its client has every row, and only the workers' last statistics are missing.
    is_answered: bool,
    error: Option<String>,
    elapsed: Option<Duration>,
    retries: usize,
    /// Under task retry: the second and later attempts at its tasks.
    task_retries: usize,
    rows_sent_by_workers: Option<u64>,
    delays: Delays,
    statistics: Statistics,
    timeline: Timeline,
}

impl Query {
    pub(super) fn new(
        id: QueryId,
        sql: Redacted,
        started: Instant,
        ended: Option<Arc<Ended>>,
    ) -> Arc<Self> {
        Arc::new_cyclic(|query| Self {
            id,
            sql,
            started_at: SystemTime::now() - started.elapsed(),
            started,
            aborted: SetOnce::new(),
            ended: SetOnce::new(),
            record: Mutex::default(),
            ask: OnceLock::new(),
            listing: ended.map(|ended| (Weak::clone(query), ended)),
        })
    }

    /// Since its statement arrived.
    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn state(&self) -> State {
        self.record.lock().state
    }

    pub fn has_ended(&self) -> bool {
        !matches!(self.state(), State::Queued | State::Running)
    }

    /// Says that the client has been given every row. From here on the query can only finish, so it
    /// is `false` if it has been aborted.
    pub fn mark_answered(&self) -> bool {
        let mut record = self.record.lock();
        record.is_answered = record.elapsed.is_none();
        record.is_answered
    }

    fn is_answered(&self) -> bool {
        self.record.lock().is_answered
    }

    /// Whether it has been answered, and has not ended yet.
    pub(super) fn is_settling(&self) -> bool {
        !self.ended.initialized() && self.is_answered()
    }

    /// If it has been answered, waits until it has ended.
    pub async fn settled(&self) {
        if self.is_answered() {
            self.ended.wait().await;
        }
    }

    /// Stops the query on every node, with this as its error. One that has been answered, or has
    /// ended, stays as it is.
    pub fn abort(&self, reason: Error) {
        let mut record = self.record.lock();
        if !record.is_answered {
            self.end_in(&mut record, Err(&reason));
            drop(record);
            let _ = self.aborted.set(reason);
        }
    }

    pub fn kill(&self) {
        self.abort(Error::cancelled(format!("query {} was cancelled", self.id)));
    }

    /// Returns the reason, if the query is ever aborted.
    pub async fn aborted(&self) -> Error {
        self.aborted.wait().await.clone()
    }

    pub async fn ended(&self) {
        self.ended.wait().await;
    }

    /// `work`, unless the query is aborted first.
    pub async fn unless_aborted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            reason = self.aborted() => Err(reason),
            outcome = work => outcome,
        }
    }

    /// The first outcome counts.
    pub fn end(&self, outcome: Result<(), &Error>) {
        self.end_in(&mut self.record.lock(), outcome);
    }

    fn end_in(&self, record: &mut Record, outcome: Result<(), &Error>) {
        if self.ended.set(()).is_err() {
            return;
        }
        let outcome = if record.is_answered { Ok(()) } else { outcome };
        record.elapsed = Some(self.started.elapsed());
        record.error = outcome.err().map(|error| self.sql.hide_in(&error.to_string()));
        record.state = match outcome {
            Ok(()) => State::Finished,
            Err(error) if error.is_cancelled() => State::Cancelled,
            Err(_) => State::Failed,
        };
        let state = if outcome.is_ok() { SpanState::Finished } else { SpanState::Stopped };
        record.timeline.end(|_, _| true, state, record.error.as_deref(), self.now_ms());
        record.statistics.forget_readings();
        let Some((query, ended)) = &self.listing else { return };
        let mut totals = ended.totals.lock();
        *totals.queries.entry(record.state).or_default() += 1;
        totals.retries += record.retries as u64;
        totals.network_bytes += record.statistics.network_bytes();
        ended.log.iter().zip(query.upgrade()).for_each(|(log, query)| log.add(query));
    }

    /// Starts the record of an attempt, in the place of any before it.
    pub fn begin_attempt(&self, attempt: usize, retries: usize, plan: Report) {
        let mut record = self.record.lock();
        record.state = record.state.max(State::Running);
        record.retries = retries;
        record.statistics = Statistics::new(attempt, plan);
    }

    fn now_ms(&self) -> u64 {
        self.age().as_millis() as u64
    }

    /// From now on, this attempt stands for its task.
    pub fn note_start(&self, task: TaskId, node: NodeId) {
        let mut record = self.record.lock();
        if task.attempt > 0 {
            record.task_retries += 1;
            record.statistics.show_attempt(task);
        }
        if record.elapsed.is_none() {
            record.timeline.start(task, node, self.now_ms());
        }
    }

    /// This attempt is the one that counts.
    pub fn note_commit(&self, task: TaskId) {
        let mut record = self.record.lock();
        record.statistics.show_attempt(task);
        record.timeline.end(|other, _| *other == task, SpanState::Finished, None, self.now_ms());
    }

    pub fn note_release(&self, phase: PhaseId, node: NodeId, outcome: &Result<()>) {
        let failure = outcome.as_ref().err().map(|error| self.sql.hide_in(&error.to_string()));
        self.record.lock().timeline.release(phase, node, failure.as_deref(), self.now_ms());
    }

    pub fn note_loss(&self, worker: NodeId, reason: &Error) {
        self.record.lock().timeline.lose(worker, &reason.to_string(), self.now_ms());
    }

    /// Without a task, the whole query runs again.
    pub fn note_retry(&self, task: Option<TaskId>, reason: &str) {
        self.record.lock().timeline.add_retry(task, self.sql.hide_in(reason), self.now_ms());
    }

    /// For a result on the workers, until all of it has been sent.
    pub fn note_rows_sent(&self, rows: Option<u64>) {
        self.record.lock().rows_sent_by_workers = rows;
    }

    /// It is planned, and starts when its client asks for the rows.
    pub fn note_offered(&self) {
        let mut record = self.record.lock();
        record.is_offered = true;
        record.delays.planning = self.age();
    }

    pub fn note_delay(&self, queued: Duration, planning: Duration) {
        let delays = &mut self.record.lock().delays;
        delays.queued += queued;
        delays.planning += planning;
    }

    /// From when the scheduler has it. `ask` is never called under a lock of the query's.
    pub fn ask_with(&self, ask: impl Fn() -> Circumstances + Send + Sync + 'static) {
        let _ = self.ask.set(Box::new(ask));
        let mut record = self.record.lock();
        if !record.is_offered {
            record.delays.planning = self.age();
        }
    }

    pub fn observe(&self, update: TaskUpdate, node: NodeId) {
        let now_ms = self.now_ms();
        let mut record = self.record.lock();
        let times = &update.stats.times;
        if times.activity == Activity::Finished {
            let wall_ms = times.busy_ms + times.blocked_on_input_ms + times.blocked_on_output_ms;
            record.timeline.finish(update.task, wall_ms.ceil() as u64, now_ms);
        }
        record.statistics.observe(update, node, now_ms);
    }

    fn circumstances(&self) -> Circumstances {
        let waiting = match self.ask.get() {
            _ if self.has_ended() => None,
            Some(ask) => return ask(),
            None if self.record.lock().is_offered => {
                Some("its client has not yet asked for its rows")
            }
            None => Some("it is being planned"),
        };
        Circumstances { waiting: waiting.map(str::to_owned), ..Circumstances::default() }
    }

    /// The plan with the latest statistics.
    pub fn report(&self) -> Report {
        let silences = self.circumstances().silences;
        let record = self.record.lock();
        let silent_ms = |task, node| {
            let silence = silences.get(&node).filter(|_| record.timeline.is_running(task))?;
            Some(silence.as_secs_f64() * 1e3)
        };
        let live = Live { now_ms: self.now_ms(), silent_ms: &silent_ms };
        let mut report =
            record.statistics.report(record.elapsed.is_none().then_some(live), record.delays);
        report.retries = record.timeline.retries.iter().map(|retry| retry.text.clone()).collect();
        report
    }

    /// When it ended, or else when it began.
    pub(super) fn last_news(&self) -> Instant {
        self.started + self.record.lock().elapsed.unwrap_or_default()
    }

    /// If `wanted`, which is in lower case, is in its id, state, error or SQL: the SQL around it.
    pub fn find(&self, wanted: &str) -> Option<String> {
        let sql = &self.sql.text;
        // Lower case can change a letter's length, so the place is only about right.
        if let Some(at) = sql.to_lowercase().find(wanted) {
            let start = sql.floor_char_boundary(at.saturating_sub(MATCH_LEAD_BYTES));
            return Some(sql[start..sql.floor_char_boundary(start + SUMMARY_SQL_BYTES)].to_owned());
        }
        let record = self.record.lock();
        let others = [json!(record.state).as_str()?, record.error.as_deref().unwrap_or_default()]
            .map(str::to_lowercase);
        let is_found = self.id.to_string().contains(wanted)
            || others.iter().chain([&self.sql.later_words]).any(|text| text.contains(wanted));
        is_found.then(|| sql[..sql.floor_char_boundary(SUMMARY_SQL_BYTES)].to_owned())
    }

    pub fn summary(&self) -> Value {
        let progress = match self.state() {
            State::Running => {
                self.record.lock().statistics.report(None, Delays::default()).progress()
            }
            State::Finished => Some(1.0),
            State::Queued | State::Failed | State::Cancelled => None,
        };
        let waiting = self.circumstances().waiting;
        let record = self.record.lock();
        let started_at_ms = epoch_ms(self.started_at);
        let sql = &self.sql.text;
        json!({
            "id": self.id.to_string(),
            "sql": &sql[..sql.floor_char_boundary(SUMMARY_SQL_BYTES)],
            "state": record.state,
            "waiting": waiting,
            "error": record.error,
            "started_at_ms": started_at_ms,
            "ended_at_ms": record.elapsed.map(|elapsed| started_at_ms + elapsed.as_millis() as u64),
            "elapsed_ms": record.elapsed.unwrap_or_else(|| self.started.elapsed()).as_millis() as u64,
            "attempt": record.retries + 1,
            "task_retries": record.task_retries,
            "rows": record.rows_sent_by_workers.unwrap_or_else(|| record.statistics.rows()),
            "exchange": record.statistics.exchange(),
            "network_bytes": record.statistics.network_bytes(),
            "progress": progress,
        })
    }

    /// All but its plan and its timeline.
    fn outline(&self, verdict: Option<Verdict>) -> Value {
        let mut outline = self.summary();
        outline["sql"] = json!(self.sql.text);
        outline["verdict"] = json!(verdict);
        outline["retries"] = json!(self.record.lock().timeline.retries);
        outline
    }

    pub(super) fn log_line(&self) -> Value {
        self.outline(self.report().verdict)
    }

    pub fn details(&self) -> Value {
        let Report { fragments, verdict, .. } = self.report();
        let mut details = self.outline(verdict);
        details["fragments"] = json!(fragments);
        let timeline = &self.record.lock().timeline;
        details["timeline"] = json!(timeline.spans());
        details["timeline_omitted"] = json!(timeline.omitted_spans);
        details
    }
}
