//! What is known of each query: its state, and the statistics of its tasks. Ended queries are kept
//! in a bounded history.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use flightx_planner::explain::{Observed, Report};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::SetOnce;

use crate::node::TaskUpdate;
use crate::{Error, Result, statement};

const SETTLING: Duration = Duration::from_millis(100);
const HISTORY: usize = 200;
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
    pub id: String,
    /// Counts up from 1.
    pub number: usize,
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
    attempt: usize,
    forgotten_attempts: usize,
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

pub(crate) struct Queries {
    /// In every id, so that no buffer of a coordinator that was restarted can be taken for a new one.
    tag: String,
    /// The number of the last query, and the listed ones, oldest first.
    listed: Mutex<(usize, VecDeque<Arc<Query>>)>,
    totals: Arc<Mutex<Totals>>,
}

impl Queries {
    pub fn new() -> Self {
        let tag = format!("{:06x}", rand::random::<u32>() >> 8);
        Self { tag, listed: Mutex::default(), totals: Arc::default() }
    }

    /// A query that is not `listed` cannot be found, and is not counted.
    pub fn begin(&self, sql: &str, started: Instant, listed: bool) -> Arc<Query> {
        let sql = statement::for_display(sql);
        let (last, queries) = &mut *self.listed.lock();
        *last += 1;
        let query = Arc::new(Query {
            id: format!("q{last}_{}", self.tag),
            number: *last,
            sql,
            started_at: SystemTime::now() - started.elapsed(),
            started,
            aborted: SetOnce::new(),
            ended: SetOnce::new(),
            record: Mutex::default(),
            totals: if listed { Arc::clone(&self.totals) } else { Arc::default() },
        });
        if listed {
            let mut excess =
                queries.iter().filter(|q| q.has_ended()).count().saturating_sub(HISTORY - 1);
            queries.retain(|query| {
                let is_forgotten = excess > 0 && query.has_ended();
                excess -= usize::from(is_forgotten);
                !is_forgotten
            });
            queries.push_back(Arc::clone(&query));
        }
        query
    }

    /// Newest first.
    pub fn all(&self) -> Vec<Arc<Query>> {
        self.listed.lock().1.iter().rev().cloned().collect()
    }

    pub fn get(&self, id: &str) -> Result<Arc<Query>> {
        let found = self.listed.lock().1.iter().rfind(|query| query.id == id).cloned();
        found.ok_or_else(|| Error::not_found(format!("there is no query '{id}'")))
    }

    /// Waits until the queries that have been answered have also ended. Whoever has read a result
    /// then finds its statistics complete, and its slot, tasks and memory free.
    pub async fn all_settled(&self) {
        let answered = |query: &&Arc<Query>| !query.ended.initialized() && query.is_answered();
        let answered = Vec::from_iter(self.listed.lock().1.iter().filter(answered).cloned());
        for query in answered {
            query.settled().await;
        }
    }

    /// The same, but gives up soon: a frozen worker of one query must not hold up everybody.
    pub async fn settled(&self) {
        let _ = tokio::time::timeout(SETTLING, self.all_settled()).await;
    }

    pub fn totals(&self) -> Totals {
        self.totals.lock().clone()
    }
}

impl Query {
    pub fn state(&self) -> State {
        self.record.lock().state
    }

    pub fn has_ended(&self) -> bool {
        !matches!(self.state(), State::Queued | State::Running)
    }

    /// Says that the client has been given every row. From here on the query can only finish, so it
    /// is `false` if it has been aborted.
    pub fn answer(&self) -> bool {
        let mut record = self.record.lock();
        record.is_answered = record.elapsed.is_none();
        record.is_answered
    }

    pub fn is_answered(&self) -> bool {
        self.record.lock().is_answered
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

    /// `work`, unless the query is aborted first.
    pub async fn unless_aborted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            reason = self.aborted.wait() => Err(reason.clone()),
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
        record.elapsed = Some(self.started.elapsed());
        record.error = outcome.err().map(Error::to_string);
        record.state = match outcome {
            Ok(()) => State::Finished,
            Err(error) if error.is_cancelled() => State::Cancelled,
            Err(_) => State::Failed,
        };
        let mut totals = self.totals.lock();
        *totals.queries.entry(record.state).or_default() += 1;
        totals.retries += record.attempt.saturating_sub(1) as u64;
        totals.network_bytes += record.network_bytes();
    }

    /// Starts the record of the next attempt, and returns a number that no other has had.
    pub fn attempt(&self, plan: Report) -> usize {
        let mut record = self.record.lock();
        record.state = record.state.max(State::Running);
        record.attempt += 1;
        record.tasks = vec![Vec::new(); plan.fragments.len()];
        record.fills = vec![FillHistory::default(); plan.fragments.len()];
        record.plan = plan;
        record.attempt + record.forgotten_attempts
    }

    /// The last attempt does not count, because none of its tasks started.
    pub fn forget_attempt(&self) {
        let mut record = self.record.lock();
        record.attempt -= 1;
        record.forgotten_attempts += 1;
    }

    pub fn observe(&self, update: TaskUpdate, node: &str) {
        let (TaskUpdate { fragment, task, stats }, record) = (update, &mut *self.record.lock());
        let Some(tasks) = record.tasks.get_mut(fragment) else { return };
        let observed = Observed { task, node: node.to_owned(), stats };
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
        let (record, since_1970) =
            (self.record.lock(), self.started_at.duration_since(SystemTime::UNIX_EPOCH));
        let root = record.tasks.first().and_then(|tasks| tasks.first());
        json!({
            "id": self.id,
            "sql": &self.sql[..self.sql.floor_char_boundary(SUMMARY_SQL_BYTES)],
            "state": record.state,
            "error": record.error,
            "started_at_ms": since_1970.unwrap_or_default().as_millis() as u64,
            "elapsed_ms": record.elapsed.unwrap_or_else(|| self.started.elapsed()).as_millis() as u64,
            "attempt": record.attempt.max(1),
            "rows": root.map_or(0, |root| root.stats.output.rows_in),
            "network_bytes": record.network_bytes(),
            "progress": progress,
        })
    }

    pub fn details(&self) -> Value {
        let (mut details, Report { fragments, verdict }) = (self.summary(), self.report());
        details["sql"] = json!(self.sql);
        details["verdict"] = json!(verdict);
        details["fragments"] = json!(fragments);
        details
    }
}

impl Record {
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

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_answered_query_can_only_finish_and_is_waited_for() {
        let queries = Queries::new();
        let [answered, killed, _running] =
            [(); 3].map(|()| queries.begin("", Instant::now(), true));
        killed.kill();
        assert!(!killed.answer() && queries.all_settled().now_or_never().is_some());

        assert!(answered.answer());
        answered.kill();
        queries.settled().await;
        let mut settled = Box::pin(queries.all_settled());
        assert!((&mut settled).now_or_never().is_none());
        answered.end(Ok(()));
        assert!(settled.now_or_never().is_some());
        assert_eq!([answered.state(), killed.state()], [State::Finished, State::Cancelled]);
    }
}
