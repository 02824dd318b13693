//! What each statement does. `front` brings SQL text here, and gets an [`Answer`].
//!
//! `planning` parses and plans the statement on a thread of its own, and carries out at once what needs
//! no workers, such as SET or DROP. A query is then only planned: it runs when its rows are asked for,
//! in `answer`. The statements that run a query in order to change something are in `changes`, and CREATE
//! EXCHANGE is in `exchanges`. Bulk uploads are in `ingest`.

mod answer;
mod changes;
mod describe;
mod exchanges;
mod ingest;
mod keys;
mod planning;
mod request;
mod rows;
mod undo;

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::ScalarValue;
use flightx_planner::fragment::SendCheck;
use flightx_sql::Redacted;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use parking_lot::Mutex;

pub(crate) use self::answer::Answer;
pub(crate) use self::ingest::{IfExists, Ingest};
use self::planning::Next;
use self::request::Request;
use self::undo::{Undo, UndoOnDrop};
use super::catalog::{Catalog, Session};
use super::exchanges::Exchanges;
use super::history::History;
use super::listings::Listings;
use super::results::WorkerResults;
use super::scheduler::Dispatcher;
use crate::node::{Node, Resources};
use crate::{Error, Result};

const MAX_WARNINGS: usize = 20;

pub(crate) struct Statements {
    pub(super) node: Arc<Node>,
    pub(super) resources: Arc<Resources>,
    pub(super) results: Arc<WorkerResults>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) exchanges: Arc<Exchanges>,
    pub(super) scheduler: Arc<Dispatcher>,
    pub(super) history: Arc<History>,
    pub(super) listings: Listings,
}

/// Who sent a statement.
#[derive(Clone)]
pub(crate) struct Caller {
    pub session: Arc<Session>,
    pub access: flightx_tables::Access,
    /// It may change only what belongs to its SQL session, and exchanges.
    pub is_read_only: bool,
    /// What the caller is to be told beside the answer.
    pub warnings: Arc<Mutex<Vec<String>>>,
}

impl Caller {
    /// For a statement that would change `what`, which all sessions share.
    fn check_may_change(&self, what: impl std::fmt::Display) -> Result<()> {
        if self.is_read_only {
            return Err(Error::invalid(format!(
                "the server is read-only (--read-only), so {what} is not allowed; temporary tables and exchanges are"
            )));
        }
        Ok(())
    }

    fn warn(&self, new: impl IntoIterator<Item = String>) {
        let mut warnings = self.warnings.lock();
        for warning in new {
            if !warnings.contains(&warning) && warnings.len() < MAX_WARNINGS {
                warnings.push(warning);
            }
        }
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }
}

impl Statements {
    /// A query is only planned here. Everything else is done when this returns, and is cancelled if
    /// the future is dropped.
    pub fn execute(
        self: &Arc<Self>,
        caller: Caller,
        sql: String,
        parameters: Vec<ScalarValue>,
    ) -> BoxFuture<'_, Result<Answer>> {
        self.execute_undoably(caller, sql, parameters, None)
    }

    /// Runs `sql` once for each row of parameters, and returns the count of rows that it changed. If one
    /// run fails, or the future is dropped, the tables in memory are as before the first.
    pub async fn update(
        self: &Arc<Self>,
        caller: &Caller,
        sql: &str,
        rows: Vec<Vec<ScalarValue>>,
    ) -> Result<u64> {
        let undo = (rows.len() > 1).then(UndoOnDrop::default);
        let runs = async {
            let mut count = 0;
            for parameters in rows {
                let undo = undo.as_ref().map(UndoOnDrop::shared);
                match self
                    .execute_undoably(caller.clone(), sql.to_owned(), parameters, undo)
                    .await?
                {
                    Answer::Count(rows) => count += rows,
                    Answer::Nothing | Answer::Exchange(_) => {}
                    Answer::Rows(_) | Answer::Plan(_) | Answer::Query(_) => {
                        return Err(Error::invalid(
                            "the statement has a result, so run it as a query",
                        ));
                    }
                }
            }
            Ok(count)
        };
        let outcome = runs.await;
        if let Some(undo) = undo {
            undo.shared().end(outcome.is_ok()).await;
        }
        outcome
    }

    fn execute_undoably(
        self: &Arc<Self>,
        caller: Caller,
        sql: String,
        parameters: Vec<ScalarValue>,
        undo: Option<Arc<Undo>>,
    ) -> BoxFuture<'_, Result<Answer>> {
        let statements = Arc::clone(self);
        let request = Arc::new(Request {
            statements,
            caller,
            sql,
            parameters,
            undo,
            began: Instant::now(),
            query: OnceLock::new(),
        });
        let carrying_out = self.carry_out(Arc::clone(&request));
        carrying_out.map_err(move |error| without_secrets(error, &request.sql)).boxed()
    }

    async fn carry_out(&self, request: Arc<Request>) -> Result<Answer> {
        let planning = Arc::clone(&request);
        let planning = self.resources.on_own_thread(async move { planning.plan().await });
        let answer = match request.while_listed_if_slow(planning).await? {
            Next::Answer(answer @ Answer::Query(_)) => return Ok(answer),
            Next::Answer(answer) => answer,
            Next::Explain(options, job) => {
                let resources = Arc::clone(&self.resources);
                let cluster = self.scheduler.cluster_size();
                let planning = Arc::new(job).plan(resources, cluster, SendCheck::Always);
                let report = request.while_listed_if_slow(planning).await?.report;
                Answer::Plan(answer::render(&report, || serde_json::json!(report), options))
            }
            Next::CreateForUploads(new, declared) => {
                let creating = Arc::clone(&request);
                let created = async move { new.create_for_uploads(&creating, declared).await };
                let created = self.resources.on_io(created).await;
                Answer::Exchange(
                    created.inspect_err(|error| request.add_to_history(true).end(Err(error)))?,
                )
            }
            Next::Change(change, job) => return changes::carry_out(request, change, job).await,
        };
        request.query.get().inspect(|query| query.end(Ok(())));
        Ok(answer)
    }

    /// The schemas of a statement's result and of its parameters. It changes nothing.
    pub fn describe(
        &self,
        caller: Caller,
        sql: String,
    ) -> BoxFuture<'_, Result<(SchemaRef, Schema)>> {
        let describing = async move {
            describe::describe(caller, &sql).await.map_err(|error| without_secrets(error, &sql))
        };
        self.resources.on_own_thread(describing).boxed()
    }
}

/// Clients put errors into their logs.
fn without_secrets(error: Error, sql: &str) -> Error {
    Error::new(error.kind(), Redacted::of(sql).hide_in(&error.to_string()))
}
