//! Named exchanges: output buffers that any Flight client may read or feed.
//!
//! This file keeps them by name, and drops those that nobody uses. `statements` creates them, and
//! `front` serves Flight's calls on them. `named` is one exchange, `uploads` decides which uploads count,
//! `intake` keeps their state, `columns` says whether their columns fit, `table` lets SQL read one, and
//! `resume` reads one from the spool.

mod columns;
mod intake;
mod named;
mod resume;
mod table;
mod uploads;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use flightx_sql::ExchangeSpec;
use futures::future::join_all;
use parking_lot::Mutex;

pub(super) use self::columns::{Fitting, for_all_uploads};
pub(super) use self::intake::Uploads;
pub(crate) use self::named::Named;
use self::named::unknown;
pub(super) use self::named::{home_routing, is_routed_by_buffer};
pub(super) use self::table::{ExchangeFunction, ExchangeTable};
pub(crate) use self::uploads::{Committed, Producer};
use super::cluster::Member;
use super::homes::Placement;
use crate::node::Node;
use crate::protocol::{HomeOrder, NO_BODY};
use crate::{Error, Result};

const MAX_EXCHANGES: usize = 1000;
/// A listing shows what a worker last said, rather than wait longer for it.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Exchanges {
    node: Arc<Node>,
    /// By the name in lower case.
    named: Mutex<BTreeMap<String, Arc<Named>>>,
}

impl Exchanges {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, named: Mutex::default() }
    }

    /// The exchange is listed at once, and goes again unless `start` succeeds. Without `uploads`, a
    /// query feeds it.
    pub(super) async fn create<T>(
        &self,
        spec: ExchangeSpec,
        placement: Placement,
        uploads: Option<Uploads<Named>>,
        start: impl FnOnce(Arc<Named>) -> T,
    ) -> Result<Arc<Named>>
    where
        T: Future<Output = Result<()>>,
    {
        let key = spec.name.to_lowercase();
        let (named, opened) = {
            let mut all = self.named.lock();
            if all.contains_key(&key) {
                return Err(Error::conflict(format!(
                    "the exchange '{}' already exists",
                    spec.name
                )));
            } else if all.len() >= MAX_EXCHANGES {
                let message =
                    format!("the limit of {MAX_EXCHANGES} named exchanges is reached; drop one");
                return Err(Error::exhausted(message));
            }
            let (named, opened) = Named::open(spec, placement, uploads, &self.node);
            all.insert(key, Arc::clone(&named));
            (named, opened)
        };
        let started = async {
            opened.await?;
            start(Arc::clone(&named)).await
        };
        if let Err(error) = started.await {
            self.named.lock().retain(|_, other| !Arc::ptr_eq(other, &named));
            named.close(&error);
            return Err(error);
        }
        Ok(named)
    }

    pub fn get(&self, name: &str) -> Result<Arc<Named>> {
        self.named.lock().get(&name.to_lowercase()).cloned().ok_or_else(|| unknown(name))
    }

    pub fn all(&self) -> Vec<Arc<Named>> {
        self.named.lock().values().cloned().collect()
    }

    /// Asks the workers that are homes how their partitions stand.
    pub async fn refresh(&self) {
        let all = self.all();
        let workers = all.iter().flat_map(|named| &named.homes.placement.workers);
        let workers: BTreeMap<_, &Arc<Member>> =
            workers.map(|worker| (worker.id, worker)).collect();
        let reports: Vec<_> =
            workers.values().map(|worker| worker.order(HomeOrder::Report, NO_BODY)).collect();
        let _ = tokio::time::timeout(REPORT_TIMEOUT, join_all(reports)).await;
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let named = self.named.lock().remove(&name.to_lowercase()).ok_or_else(|| unknown(name))?;
        named.close(&Error::cancelled(format!("the exchange '{name}' was dropped")));
        Ok(())
    }

    pub fn drop_all(&self, reason: &Error) {
        let all = std::mem::take(&mut *self.named.lock());
        all.values().for_each(|named| named.close(reason));
    }

    pub fn expire(&self) {
        self.all().iter().for_each(|named| named.notice_loss());
        let expired: Vec<_> =
            self.named.lock().extract_if(.., |_, named| named.is_expired()).collect();
        for (_, named) in expired {
            let ExchangeSpec { name, idle_timeout, .. } = &named.spec;
            let message =
                format!("the exchange '{name}' expired after {idle_timeout:?} (idle_timeout)");
            tracing::info!("{}", message.escape_debug());
            named.close(&Error::cancelled(message));
        }
    }

    pub fn is_in_use(&self) -> bool {
        self.all().iter().any(|named| named.schema().is_some() && named.homes.has_readers())
    }
}
