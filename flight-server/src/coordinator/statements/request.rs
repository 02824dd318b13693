//! One statement, with its caller and its parameters. Every step of its way is given this.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use datafusion::common::ScalarValue;

use flightx_planner::plan::Settings;

use super::undo::Undo;
use super::{Caller, Statements};
use crate::coordinator::history::Query;
use crate::{Error, Result};

const SLOW_PLANNING: Duration = Duration::from_millis(500);

/// A statement on its way.
pub(super) struct Request {
    pub statements: Arc<Statements>,
    pub caller: Caller,
    pub sql: String,
    pub parameters: Vec<ScalarValue>,
    /// If it is one of a batch of updates.
    pub undo: Option<Arc<Undo>>,
    pub began: Instant,
    /// Once it has one, its record in the history.
    pub query: OnceLock<Arc<Query>>,
}

impl Request {
    /// The statement's record in the history, which it gets now unless it has one.
    pub fn add_to_history(&self, is_listed: bool) -> Arc<Query> {
        let begin = || {
            let query = self.statements.history.begin(&self.sql, self.began, is_listed);
            self.enforce_timeout(Arc::clone(&query));
            query
        };
        Arc::clone(self.query.get_or_init(begin))
    }

    /// Awaits a step of planning. If that is slow, the statement is listed meanwhile and so can be killed.
    pub async fn while_listed_if_slow<T>(
        &self,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        struct AbortIfDropped<'a>(Option<&'a Request>);
        impl Drop for AbortIfDropped<'_> {
            fn drop(&mut self) {
                let query = self.0.and_then(|request| request.query.get());
                query.inspect(|query| {
                    query.abort(Error::cancelled("the client left before the end"))
                });
            }
        }
        let mut guard = AbortIfDropped(Some(self));
        let aborted = async {
            tokio::time::sleep(SLOW_PLANNING).await;
            self.add_to_history(true).aborted().await
        };
        let outcome = tokio::select! {
            biased;
            outcome = step => outcome,
            reason = aborted => Err(reason),
        };
        guard.0 = None;
        outcome.inspect_err(|error| self.add_to_history(true).end(Err(error)))
    }

    fn enforce_timeout(&self, query: Arc<Query>) {
        let settings =
            Settings::of(self.caller.session.context.state_ref().read().config_options());
        let Some(timeout) = settings.query_timeout.0.0 else { return };
        let deadline = (self.began + timeout).into();
        self.statements.resources.io.spawn(async move {
            if tokio::time::timeout_at(deadline, query.ended()).await.is_err() {
                query.abort(Error::failed(format!(
                    "the query ran for longer than {timeout:?} (query_timeout)"
                )));
            }
        });
    }
}
