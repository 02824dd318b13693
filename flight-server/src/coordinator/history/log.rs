//! The query log: a line of JSON for each query that ends.
//!
//! A thread of its own writes it, so a slow disk holds up no query. The file is opened for each line, so
//! it can be rotated by renaming it.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use tokio::sync::oneshot;

use super::Query;
use crate::{Error, Result};

const MAX_WAITING_LINES: usize = 10_000;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct QueryLog {
    entries: mpsc::SyncSender<Entry>,
    /// The lines that found no room since that was last said.
    dropped: Arc<AtomicU64>,
}

enum Entry {
    Ended(Arc<Query>),
    Flush(oneshot::Sender<()>),
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).append(true).open(path)
}

impl QueryLog {
    pub fn open(path: PathBuf) -> Result<Self> {
        let unusable = |cause| format!("cannot write the query log '{}': {cause}", path.display());
        open(&path).map_err(|cause| Error::invalid(unusable(cause)))?;
        let (entries, waiting) = mpsc::sync_channel(MAX_WAITING_LINES);
        let dropped = Arc::<AtomicU64>::default();
        let log = Self { entries, dropped: Arc::clone(&dropped) };
        let writing = thread::Builder::new().name("flightx-log".to_owned());
        let started =
            writing.spawn(move || waiting.iter().for_each(|it| write(&path, it, &dropped)));
        started.map_err(|cause| Error::failed(format!("cannot start threads: {cause}")))?;
        Ok(log)
    }

    pub(super) fn add(&self, query: Arc<Query>) {
        if self.entries.try_send(Entry::Ended(query)).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Waits until the lines so far are in the file.
    pub(super) async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        let _ = self.entries.try_send(Entry::Flush(done));
        let _ = tokio::time::timeout(FLUSH_TIMEOUT, flushed).await;
    }
}

fn write(path: &Path, entry: Entry, dropped: &AtomicU64) {
    let query = match entry {
        Entry::Ended(query) => query,
        Entry::Flush(done) => return drop(done),
    };
    let line = query.log_line().to_string() + "\n";
    if let Err(cause) = open(path).and_then(|mut file| file.write_all(line.as_bytes())) {
        tracing::warn!(
            "query {} is missing from the query log '{}': {cause}",
            query.id,
            path.display()
        );
    }
    if let lines @ 1.. = dropped.swap(0, Relaxed) {
        tracing::warn!("{lines} queries are missing from the query log, whose disk is too slow");
    }
}
