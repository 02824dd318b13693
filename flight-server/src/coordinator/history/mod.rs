//! The queries that run, wait or have lately ended, for SHOW, the web UI and KILL.
//!
//! A client gets the end of its result before the workers have reported their last statistics and let
//! go of their tasks. Such a query is *answered*, and *settles* a moment later. Whatever shows
//! statistics or needs the freed memory waits briefly for that, with [`History::settled`].

mod query;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::query::Totals;
pub(crate) use self::query::{Query, State};
use crate::protocol::QueryId;
use crate::{Error, Result};

const SETTLING: Duration = Duration::from_millis(100);
const MAX_ENDED: usize = 200;

pub(crate) struct History {
    listed: Mutex<Listed>,
    totals: Arc<Mutex<Totals>>,
}

struct Listed {
    last_id: QueryId,
    /// Oldest first.
    queries: VecDeque<Arc<Query>>,
}

impl History {
    pub(super) fn new() -> Self {
        let last_id = QueryId { number: 0, tag: rand::random::<u32>() >> 8 };
        let listed = Listed { last_id, queries: VecDeque::new() };
        Self { listed: Mutex::new(listed), totals: Arc::default() }
    }

    /// A query that is not listed cannot be found, and is not counted.
    pub fn begin(&self, sql: &str, started: Instant, is_listed: bool) -> Arc<Query> {
        let sql = flightx_sql::for_display(sql);
        let totals = if is_listed { Arc::clone(&self.totals) } else { Arc::default() };
        let Listed { last_id, queries } = &mut *self.listed.lock();
        last_id.number += 1;
        let query = Arc::new(Query::new(*last_id, sql, started, totals));
        if is_listed {
            let ended = queries.iter().filter(|query| query.has_ended()).count();
            let mut excess = ended.saturating_sub(MAX_ENDED - 1);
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
        self.listed.lock().queries.iter().rev().cloned().collect()
    }

    pub fn get(&self, id: &str) -> Result<Arc<Query>> {
        let found = self.all().into_iter().find(|query| query.id.to_string() == id);
        found.ok_or_else(|| Error::not_found(format!("there is no query '{id}'")))
    }

    pub fn running(&self) -> usize {
        self.all().iter().filter(|query| query.state() == State::Running).count()
    }

    /// Waits until the queries that have been answered have also ended. Whoever has read a result
    /// then finds its statistics complete, and its slot, tasks and memory free.
    pub async fn all_settled(&self) {
        let is_settling = |query: &&Arc<Query>| query.is_settling();
        let settling =
            Vec::from_iter(self.listed.lock().queries.iter().filter(is_settling).cloned());
        for query in settling {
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

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_answered_query_can_only_finish_and_is_waited_for() {
        let queries = History::new();
        let [answered, killed, _running] =
            [(); 3].map(|()| queries.begin("", Instant::now(), true));
        killed.kill();
        assert!(!killed.mark_answered() && queries.all_settled().now_or_never().is_some());

        assert!(answered.mark_answered());
        answered.kill();
        queries.settled().await;
        let mut settled = Box::pin(queries.all_settled());
        assert!((&mut settled).now_or_never().is_none());
        answered.end(Err(&Error::unavailable("a worker was lost before its release")));
        assert!(settled.now_or_never().is_some());
        assert_eq!([answered.state(), killed.state()], [State::Finished, State::Cancelled]);
    }
}
