//! The results that the workers serve, with an endpoint on each.
//!
//! The first reader starts the query, and one that leaves before its end cancels it. The homes stay until
//! every endpoint has had its reader, so that a late one still gets its rows or the true cause.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flightx_planner::plan::Routing;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::history::Query;
use super::homes::{HomeSet, Placement};
use crate::node::Node;
use crate::protocol::{EndpointNews, HomeSpec, RESULT_PREFIX};
use crate::security::unguessable;
use crate::{Error, Result};

/// How long a result waits for its reader.
pub(crate) const RESULT_LIFETIME: Duration = Duration::from_secs(600);
/// With more results than this that wait, the oldest goes.
pub(crate) const MAX_WAITING_RESULTS: usize = 2048;
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct WorkerResult {
    pub name: String,
    pub homes: HomeSet,
    pub(super) query: Arc<Query>,
    pub(super) first_reader: SetOnce<()>,
    ended: Mutex<Vec<EndpointNews>>,
}

#[derive(Default)]
pub(crate) struct WorkerResults(Mutex<BTreeMap<String, Arc<WorkerResult>>>);

pub(crate) fn used_or_expired() -> Error {
    Error::not_found(
        "this ticket has been used or has expired; a result is read once, within ten minutes, \
         unless it is an exchange with retain = true",
    )
}

impl WorkerResult {
    pub fn endpoints(&self) -> usize {
        self.homes.placement.count()
    }

    fn cancel(&self, reason: &Error) {
        self.query.abort(reason.clone());
        self.homes.fail(reason);
    }
}

impl WorkerResults {
    /// Returns when its homes are ready for readers. Each will hold `buffer_bytes`.
    pub(super) async fn open(
        &self,
        node: &Arc<Node>,
        placement: Placement,
        query: &Arc<Query>,
        buffer_bytes: usize,
    ) -> Result<Arc<WorkerResult>> {
        let name = format!("{RESULT_PREFIX}{}", unguessable());
        let spec = HomeSpec {
            id: placement.id,
            name: name.clone(),
            partitions: placement.count(),
            index: 0,
            homes: placement.count(),
            routing: Routing::Single,
            keys: Vec::new(),
            buffer_bytes,
            writers: 1,
            retain: false,
            stall_timeout: STALL_TIMEOUT,
        };
        let (homes, opened) = HomeSet::open(node, placement, spec);
        query.unless_aborted(opened).await?;
        query.note_rows_sent(Some(0));
        let query = Arc::clone(query);
        let result = WorkerResult {
            name,
            homes,
            query,
            first_reader: SetOnce::new(),
            ended: Mutex::default(),
        };
        let result = Arc::new(result);
        self.0.lock().insert(result.name.clone(), Arc::clone(&result));
        self.make_room();
        Ok(result)
    }

    fn make_room(&self) {
        let all = self.0.lock();
        let waiting = || all.values().filter(|result| !result.first_reader.initialized());
        let oldest = waiting().min_by_key(|result| result.query.id).cloned();
        let oldest = oldest.filter(|_| waiting().count() > MAX_WAITING_RESULTS);
        drop(all);
        oldest.inspect(|oldest| self.remove(oldest, &never_read()));
    }

    pub fn get(&self, name: &str) -> Result<Arc<WorkerResult>> {
        self.0.lock().get(name).cloned().ok_or_else(used_or_expired)
    }

    pub(super) fn hear(&self, name: &str, news: EndpointNews) {
        let Ok(result) = self.get(name) else { return };
        match &news {
            EndpointNews::Opened => return drop(result.first_reader.set(())),
            EndpointNews::Unfinished(fault) => result.cancel(&fault.clone().into()),
            EndpointNews::Read => {}
        }
        let mut ended = result.ended.lock();
        ended.push(news);
        if ended.len() == result.endpoints() {
            if ended.iter().all(|news| matches!(news, EndpointNews::Read)) {
                result.query.note_rows_sent(None);
                result.query.mark_answered();
            }
            self.remove(&result, &used_or_expired());
        }
    }

    fn remove(&self, result: &WorkerResult, reason: &Error) {
        self.0.lock().remove(&result.name);
        result.query.abort(reason.clone());
        result.homes.close(reason);
    }

    fn all(&self) -> Vec<Arc<WorkerResult>> {
        self.0.lock().values().cloned().collect()
    }

    /// Also tells each query how many of its rows have been sent.
    pub(super) fn expire(&self) {
        for result in self.all() {
            let ended = result.ended.lock();
            if ended.len() < result.endpoints() {
                result.query.note_rows_sent(Some(result.homes.rows().1));
            }
        }
        for result in self.all().iter().filter(|it| it.homes.is_idle_for(RESULT_LIFETIME)) {
            self.remove(result, &never_read());
        }
    }

    pub(super) fn drop_all(&self, reason: &Error) {
        self.all().iter().for_each(|result| self.remove(result, reason));
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.all().iter().any(|result| result.homes.has_readers())
    }
}

fn never_read() -> Error {
    Error::cancelled("an endpoint of the result was never read")
}
