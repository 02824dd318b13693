//! What is known of one query: its state, its plan, and the latest statistics of its tasks.
//!
//! It is also how a query is stopped. Whoever calls [`Query::abort`] ends the record at once, and the
//! query's execution, which waits on [`Query::aborted`], then has the scheduler free every node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use flightx_planner::compat;
use flightx_planner::explain::{Observed, Report};
use flightx_planner::plan::Routing;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::SetOnce;

use crate::protocol::{NodeId, QueryId, TaskId, TaskUpdate};
use crate::{Error, Result};

const FILL_POINTS: usize = 240;
const SUMMARY_SQL_BYTES: usize = 500;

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
    sql: String,
    started_at: SystemTime,
    started: Instant,
    aborted: SetOnce<Error>,
    ended: SetOnce<()>,
    record: Mutex<Record>,
    totals: Arc<Mutex<Totals>>,
}

#[derive(Default)]
struct Record {
    state: State,
    /// Its client has every row, and only the workers' last statistics are missing.
    is_answered: bool,
    error: Option<String>,
    elapsed: Option<Duration>,
    /// As the scheduler numbers them.
    attempt: usize,
    retries: usize,
    /// Under task retry: the second and later attempts at its tasks.
    task_retries: usize,
    /// By fragment and task, the attempt whose statistics count.
    shown_attempts: BTreeMap<(usize, usize), usize>,
    plan: Report,
    /// By fragment.
    tasks: Vec<Vec<Observed>>,
    fills: Vec<FillHistory>,
}

/// Samples of a buffer's fill, which are thinned out as the query goes on.
#[derive(Clone, Default)]
struct FillHistory {
    points: Vec<(u64, f64)>,
    spacing_ms: u64,
}

/// Of all queries that have ended.
#[derive(Clone, Debug, Default)]
pub(crate) struct Totals {
    pub queries: BTreeMap<State, u64>,
    pub retries: u64,
    pub network_bytes: u64,
}

impl Query {
    /// It adds itself to `totals` when it ends.
    pub(super) fn new(
        id: QueryId,
        sql: String,
        started: Instant,
        totals: Arc<Mutex<Totals>>,
    ) -> Self {
        Self {
            id,
            sql,
            started_at: SystemTime::now() - started.elapsed(),
            started,
            aborted: SetOnce::new(),
            ended: SetOnce::new(),
            record: Mutex::default(),
            totals,
        }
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
        record.error = outcome.err().map(Error::to_string);
        record.state = match outcome {
            Ok(()) => State::Finished,
            Err(error) if error.is_cancelled() => State::Cancelled,
            Err(_) => State::Failed,
        };
        let mut totals = self.totals.lock();
        *totals.queries.entry(record.state).or_default() += 1;
        totals.retries += record.retries as u64;
        totals.network_bytes += record.network_bytes();
    }

    /// Starts the record of an attempt, in the place of any before it.
    pub fn begin_attempt(&self, attempt: usize, retries: usize, plan: Report) {
        let mut record = self.record.lock();
        record.state = record.state.max(State::Running);
        record.attempt = attempt;
        record.retries = retries;
        record.shown_attempts.clear();
        record.tasks = vec![Vec::new(); plan.fragments.len()];
        record.fills = vec![FillHistory::default(); plan.fragments.len()];
        record.plan = plan;
    }

    /// From now on, this attempt stands for its task.
    pub fn show_attempt(&self, task: TaskId) {
        self.record.lock().shown_attempts.insert((task.fragment, task.index), task.attempt);
    }

    pub fn count_task_retry(&self) {
        self.record.lock().task_retries += 1;
    }

    /// Takes a task's latest statistics, unless they are of an attempt that has been given up.
    pub fn observe(&self, update: TaskUpdate, node: NodeId) {
        let record = &mut *self.record.lock();
        let TaskUpdate { task: TaskId { phase, fragment, index: task, attempt }, stats } = update;
        let is_current = phase.attempt == record.attempt
            && attempt == record.shown_attempts.get(&(fragment, task)).copied().unwrap_or(0);
        let Some(tasks) = record.tasks.get_mut(fragment).filter(|_| is_current) else { return };
        let observed = Observed { task, node: node.to_string(), stats };
        match tasks.binary_search_by_key(&task, |known| known.task) {
            Ok(index) => tasks[index] = observed,
            Err(index) => tasks.insert(index, observed),
        }
        let fill = |task: &Observed| {
            task.stats.output.bytes as f64 / task.stats.output.limit_bytes.max(1) as f64
        };
        let now_ms = self.started.elapsed().as_millis() as u64;
        record.fills[fragment].add(now_ms, tasks.iter().map(fill).fold(0.0, f64::max));
    }

    /// The plan with the latest statistics.
    pub fn report(&self) -> Report {
        let record = self.record.lock();
        let mut report = record.plan.clone().analyzed(&record.tasks);
        for (fragment, fills) in report.fragments.iter_mut().zip(&record.fills) {
            fragment.stats.iter_mut().for_each(|stats| stats.fill_history = fills.points.clone());
        }
        report
    }

    pub fn summary(&self) -> Value {
        let progress = match self.state() {
            State::Running => self.report().progress(),
            State::Finished => Some(1.0),
            State::Queued | State::Failed | State::Cancelled => None,
        };
        let record = self.record.lock();
        let since_1970 = self.started_at.duration_since(SystemTime::UNIX_EPOCH);
        let root = record.tasks.first().and_then(|tasks| tasks.first());
        json!({
            "id": self.id.to_string(),
            "sql": &self.sql[..self.sql.floor_char_boundary(SUMMARY_SQL_BYTES)],
            "state": record.state,
            "error": record.error,
            "started_at_ms": since_1970.unwrap_or_default().as_millis() as u64,
            "elapsed_ms": record.elapsed.unwrap_or_else(|| self.started.elapsed()).as_millis() as u64,
            "attempt": record.retries + 1,
            "task_retries": record.task_retries,
            "rows": root.map_or(0, |root| root.stats.output.rows_in) + record.rows_served(),
            "network_bytes": record.network_bytes(),
            "progress": progress,
        })
    }

    pub fn details(&self) -> Value {
        let mut details = self.summary();
        let Report { fragments, verdict } = self.report();
        details["sql"] = json!(self.sql);
        details["verdict"] = json!(verdict);
        details["fragments"] = json!(fragments);
        details
    }
}

impl Record {
    /// The rows that went to homes on the workers, and not through the root.
    fn rows_served(&self) -> u64 {
        let fragments = &self.plan.fragments;
        let Some(serving) = fragments.iter().find(|it| it.plan.name == compat::SERVE) else {
            return 0;
        };
        let operators = self.tasks[serving.id].iter().flat_map(|task| &task.stats.operators);
        let rows = operators.filter(|it| it.name == compat::SERVE).map(|it| it.rows);
        let are_copies = serving.plan.children.iter().any(|input| input.name == "RemoteSource")
            && serving
                .sources
                .iter()
                .all(|id| fragments[*id].output_partitioning == Routing::Broadcast);
        if are_copies { rows.max().unwrap_or(0) } else { rows.sum() }
    }

    /// Between nodes, and from the coordinator to the client.
    fn network_bytes(&self) -> u64 {
        let lanes = self.tasks.iter().flatten().flat_map(|task| &task.stats.output.lanes);
        lanes.map(|lane| lane.network_bytes).sum()
    }
}

impl FillHistory {
    fn add(&mut self, now_ms: u64, fill: f64) {
        // The last point is always the present, and stays once it is far enough from the one before.
        if let [.., before, last] = &self.points[..]
            && last.0 - before.0 < self.spacing_ms.max(100)
        {
            self.points.pop();
        }
        if self.points.len() == FILL_POINTS {
            self.points = self.points.iter().copied().step_by(2).collect();
            self.spacing_ms = 2 * now_ms / FILL_POINTS as u64;
        }
        self.points.push((now_ms, fill));
    }
}
