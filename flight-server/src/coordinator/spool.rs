//! The coordinator's part of the spool: its folder there, its lease, and a folder for each query.
//!
//! A query's folder goes when its last user does. A worker that was given up may still write to it later, and
//! a coordinator may die, so such leftovers are looked for whenever the lease is renewed.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use flightx_runtime::{SpoolIndex, read_page};
use flightx_tables::SpoolFolder;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::node::Resources;
use crate::{Error, Result};

const PREFIX: &str = "flightx-spool-";
const LEASE: &str = "lease";
const RENEWAL: Duration = Duration::from_secs(5);
const LEASE_LIFE: Duration = Duration::from_secs(600);
const RENEWALS_PER_SWEEP: u64 = 12;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const READ_AHEAD: usize = 4;

pub(crate) struct Spool {
    root: SpoolFolder,
    own: SpoolFolder,
    in_use: Mutex<HashSet<String>>,
    /// Held during a renewal, so that none follows the close.
    is_closed: tokio::sync::Mutex<bool>,
    io: Handle,
}

/// Dropping it removes the files.
pub(crate) struct QueryFolder {
    spool: Arc<Spool>,
    name: String,
}

impl Spool {
    /// Fails if it cannot be written.
    pub async fn open(location: &str, resources: &Resources) -> Result<Arc<Self>> {
        let root = SpoolFolder::open(location, resources.state.runtime_env())?;
        let own = root.folder(&format!("{PREFIX}{:016x}", rand::random::<u64>()));
        own.touch(LEASE).await?;
        let (in_use, is_closed) = Default::default();
        let spool = Arc::new(Self { root, own, in_use, is_closed, io: resources.io.clone() });
        resources.io.spawn(Arc::clone(&spool).keep());
        Ok(spool)
    }

    pub(super) fn folder(self: &Arc<Self>, name: String) -> Arc<QueryFolder> {
        self.in_use.lock().insert(name.clone());
        Arc::new(QueryFolder { spool: Arc::clone(self), name })
    }

    pub async fn close(&self) {
        let closing = async {
            *self.is_closed.lock().await = true;
            warn_of(self.own.remove().await.map_err(Error::from));
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, closing).await;
    }

    async fn keep(self: Arc<Self>) {
        for round in 0.. {
            let is_closed = self.is_closed.lock().await;
            if *is_closed {
                return;
            }
            warn_of(self.renew().await);
            drop(is_closed);
            if round % RENEWALS_PER_SWEEP == 0 {
                warn_of(self.sweep_others().await);
            }
            tokio::time::sleep(RENEWAL).await;
        }
    }

    async fn renew(&self) -> Result<()> {
        self.own.touch(LEASE).await?;
        for name in self.own.folders().await? {
            if !self.in_use.lock().contains(&name) {
                self.own.folder(&name).remove().await?;
            }
        }
        Ok(())
    }

    /// Leases are compared with each other, so only the store's clock counts.
    async fn sweep_others(&self) -> Result<()> {
        let Some(now) = self.own.touched(LEASE).await? else { return Ok(()) };
        for name in self.root.folders().await?.iter().filter(|name| name.starts_with(PREFIX)) {
            let other = self.root.folder(name);
            match other.touched(LEASE).await? {
                Some(renewed) if renewed + LEASE_LIFE < now => other.remove().await?,
                Some(_) => {}
                // Its coordinator may be just starting. If not, this lease will run out.
                None => other.touch(LEASE).await?,
            }
        }
        Ok(())
    }
}

fn warn_of(outcome: Result<()>) {
    outcome.unwrap_or_else(|error| tracing::warn!("{error}"));
}

impl QueryFolder {
    pub fn files(&self) -> SpoolFolder {
        self.spool.own.folder(&self.name)
    }
}

impl Drop for QueryFolder {
    fn drop(&mut self) {
        let files = self.files();
        let spool = Arc::clone(&self.spool);
        let name = std::mem::take(&mut self.name);
        self.spool.io.spawn(async move {
            // What fails here is tried again with the next renewal.
            let _ = files.remove().await;
            spool.in_use.lock().remove(&name);
        });
    }
}

/// The output of the stage that fills an exchange's homes: a list of committed files that only grows.
pub(crate) struct SpooledRows {
    folder: Arc<QueryFolder>,
    page_schema: SchemaRef,
    tasks: usize,
    files: watch::Sender<Result<Vec<SpoolIndex>>>,
    /// Tells the scheduler that tasks must not wait for the homes.
    run_ahead: Box<dyn Fn() + Send + Sync>,
}

impl SpooledRows {
    pub(super) fn new(
        folder: Arc<QueryFolder>,
        page_schema: SchemaRef,
        tasks: usize,
        run_ahead: Box<dyn Fn() + Send + Sync>,
    ) -> Arc<Self> {
        Arc::new(Self {
            folder,
            page_schema,
            tasks,
            files: watch::Sender::new(Ok(Vec::new())),
            run_ahead,
        })
    }

    pub(super) fn add(&self, file: SpoolIndex) {
        self.files.send_modify(|files| files.iter_mut().for_each(|files| files.push(file.clone())));
    }

    pub(super) fn fail(&self, reason: &Error) {
        self.files.send_modify(|files| *files = Err(reason.clone()));
    }

    pub(super) async fn failure(&self) -> Error {
        let failed = self
            .files
            .subscribe()
            .wait_for(Result::is_err)
            .await
            .ok()
            .and_then(|files| files.clone().err());
        failed.unwrap_or_else(Error::stopping)
    }

    /// The pages that one home gets, in its order.
    pub(super) fn lane(&self, lane: usize) -> BoxStream<'_, Result<RecordBatch>> {
        (self.run_ahead)();
        let file = move |place: usize| async move {
            let mut files = self.files.subscribe();
            let is_there =
                |files: &Result<Vec<_>>| files.as_ref().map_or(true, |files| files.len() > place);
            let files = files.wait_for(is_there).await.map_err(|_| Error::stopping())?;
            let pages =
                files.as_ref().map_err(Error::clone)?[place].get(lane).cloned().unwrap_or_default();
            Ok::<_, Error>(stream::iter(pages).map(Ok))
        };
        let read = move |page| async move {
            let page = read_page(&self.folder.files(), page, Arc::clone(&self.page_schema)).await;
            page.map_err(|error| Error::failed(error.message()))
        };
        stream::iter(0..self.tasks)
            .then(file)
            .try_flatten()
            .map_ok(read)
            .try_buffered(READ_AHEAD)
            .boxed()
    }
}
