//! The queries that run, wait or have lately ended, for SHOW, the web UI and KILL.
//!
//! A client gets the end of its result before the workers have reported their last statistics and let
//! go of their tasks. Such a query is *answered*, and *settles* a moment later. Whatever shows
//! statistics or needs the freed memory waits briefly for that, with [`History::settled`].

mod log;
mod query;
mod statistics;
mod timeline;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use flightx_sql::Redacted;
use parking_lot::Mutex;

pub(crate) use self::log::QueryLog;
pub(crate) use self::query::{Circumstances, Query, State};
use crate::protocol::QueryId;
use crate::{Error, Result};

const SETTLING: Duration = Duration::from_millis(100);
const MAX_ENDED: usize = 200;

pub(crate) struct History {
    listed: Mutex<Listed>,
    ended: Arc<Ended>,
}

/// Where each listed query says that it has ended.
struct Ended {
    totals: Mutex<Totals>,
    log: Option<QueryLog>,
}

/// Of all queries that have ended.
#[derive(Clone, Debug, Default)]
pub(crate) struct Totals {
    pub queries: BTreeMap<State, u64>,
    pub retries: u64,
    pub network_bytes: u64,
}

pub(super) fn epoch_ms(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

struct Listed {
    last_id: QueryId,
    /// Oldest first.
    queries: VecDeque<Arc<Query>>,
}

impl History {
    pub(super) fn new(log: Option<QueryLog>) -> Self {
        let last_id = QueryId { number: 0, tag: rand::random::<u32>() >> 8 };
        let listed = Listed { last_id, queries: VecDeque::new() };
        Self {
            listed: Mutex::new(listed),
            ended: Arc::new(Ended { totals: Mutex::default(), log }),
        }
    }

    /// A query that is not listed cannot be found, and is not counted.
    pub fn begin(&self, sql: &str, started: Instant, is_listed: bool) -> Arc<Query> {
        let sql = Redacted::of(sql);
        let Listed { last_id, queries } = &mut *self.listed.lock();
        last_id.number += 1;
        let query = Query::new(*last_id, sql, started, is_listed.then(|| Arc::clone(&self.ended)));
        if is_listed {
            let ended = queries.iter().filter(|query| query.has_ended());
            let mut ended: Vec<_> =
                ended.map(|query| (Reverse(query.last_news()), query.id)).collect();
            ended.sort_unstable();
            let forgotten = ended.get(MAX_ENDED - 1..).unwrap_or_default();
            queries.retain(|query| forgotten.iter().all(|(_, id)| *id != query.id));
            queries.push_back(Arc::clone(&query));
        }
        query
    }

    /// Newest first: one that has ended by its end, and the others by their start.
    pub fn all(&self) -> Vec<Arc<Query>> {
        let mut all = Vec::from(self.listed.lock().queries.clone());
        all.sort_by_cached_key(|query| Reverse((query.last_news(), query.id)));
        all
    }

    pub fn get(&self, id: &str) -> Result<Arc<Query>> {
        let found = self.listed.lock().queries.iter().find(|it| it.id.to_string() == id).cloned();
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
        self.ended.totals.lock().clone()
    }

    pub async fn flush_log(&self) {
        if let Some(log) = &self.ended.log {
            self.settled().await;
            log.flush().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_answered_query_can_only_finish_and_is_waited_for() {
        let queries = History::new(None);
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
