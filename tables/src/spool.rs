//! A folder of the spool, on a file system that all nodes see or in an S3 bucket.
//!
//! It holds files that are written once and read by ranges. Every error names the spool.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::runtime_env::RuntimeEnv;
use futures::{StreamExt, TryStreamExt};
use object_store::buffered::BufWriter;
use object_store::path::Path as StorePath;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::file::blocking;
use crate::location::{Location, store_path};
use crate::stores::scrub;

/// S3 takes no part under 5 MiB.
const PART_BYTES_IN_BUCKET: usize = 8 << 20;
const PART_BYTES_ON_DISK: usize = 2 << 20;
const PARTS_IN_FLIGHT: usize = 2;

#[derive(Clone, Debug)]
pub struct SpoolFolder {
    store: Arc<dyn ObjectStore>,
    location: Arc<Location>,
    path: StorePath,
}

/// A file that nobody can read until it is finished.
pub struct SpoolFile {
    folder: SpoolFolder,
    writer: BufWriter,
    bytes: u64,
}

impl SpoolFolder {
    /// It touches nothing yet.
    pub fn open(written: &str, runtime: &RuntimeEnv) -> Result<Self> {
        let location = Location::literal(written)?;
        let store = runtime.object_store(location.store_url()?)?;
        Ok(Self { store, path: store_path(&location.real_root())?, location: Arc::new(location) })
    }

    /// What [`Self::open`] takes on any node.
    pub fn name(&self) -> String {
        self.location.show(&self.path)
    }

    pub fn is_in_bucket(&self) -> bool {
        self.location.bucket.is_some()
    }

    pub fn folder(&self, name: &str) -> Self {
        Self { path: self.path_of(name), ..self.clone() }
    }

    fn path_of(&self, name: &str) -> StorePath {
        self.path.clone().join(name)
    }

    pub fn failed(&self, verb: &str, cause: &dyn Display) -> DataFusionError {
        exec_datafusion_err!("cannot {verb} the spool at '{}': {}", self.name(), scrub(cause))
    }

    pub fn create(&self, name: &str) -> SpoolFile {
        let part_bytes =
            if self.is_in_bucket() { PART_BYTES_IN_BUCKET } else { PART_BYTES_ON_DISK };
        let writer =
            BufWriter::with_capacity(Arc::clone(&self.store), self.path_of(name), part_bytes);
        SpoolFile {
            folder: self.clone(),
            writer: writer.with_max_concurrency(PARTS_IN_FLIGHT),
            bytes: 0,
        }
    }

    pub async fn read(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        match self.store.get_range(&self.path_of(name), range.clone()).await {
            Ok(bytes) if bytes.len() as u64 == range.end - range.start => Ok(bytes),
            Ok(_) => Err(self.failed("read", &format!("the file '{name}' has been cut short"))),
            Err(object_store::Error::NotFound { .. }) => {
                let cause = format!(
                    "the file '{name}' is missing; every node must see the same spool, and nothing else may change it"
                );
                Err(self.failed("read", &cause))
            }
            Err(error) => Err(self.failed("read", &error)),
        }
    }

    /// Makes an empty file, or renews its time.
    pub async fn touch(&self, name: &str) -> Result<()> {
        let written = self.store.put(&self.path_of(name), Bytes::new().into()).await;
        written.map(drop).map_err(|error| self.failed("write to", &error))
    }

    /// When the file was last touched, by the store's clock.
    pub async fn touched(&self, name: &str) -> Result<Option<SystemTime>> {
        match self.store.head(&self.path_of(name)).await {
            Ok(found) => Ok(Some(found.last_modified.into())),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed("read", &error)),
        }
    }

    /// The names of the folders in it.
    pub async fn folders(&self) -> Result<Vec<String>> {
        let found = self.store.list_with_delimiter(Some(&self.path)).await;
        let found = found.map_err(|error| self.failed("list", &error))?.common_prefixes;
        Ok(found.iter().filter_map(|path| path.filename().map(Into::into)).collect())
    }

    /// Removes it with all that it holds, if it exists.
    pub async fn remove(&self) -> Result<()> {
        if self.is_in_bucket() {
            let files = self.store.list(Some(&self.path)).map_ok(|file| file.location).boxed();
            let removed = self.store.delete_stream(files).try_for_each(async |_| Ok(())).await;
            return removed.map_err(|error| self.failed("clear", &error));
        }
        // The store would list neither folders nor the half-written files of a worker that died.
        let this = self.clone();
        blocking(move || match std::fs::remove_dir_all(this.name()) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                Err(this.failed("clear", &error))
            }
            _ => Ok(()),
        })
        .await
    }
}

impl SpoolFile {
    /// Returns where the pieces lie.
    pub async fn append(&mut self, pieces: Vec<Bytes>) -> Result<Range<u64>> {
        let start = self.bytes;
        for piece in pieces {
            self.bytes += piece.len() as u64;
            self.writer.put(piece).await.map_err(|error| self.folder.failed("write to", &error))?;
        }
        Ok(start..self.bytes)
    }

    /// Without any bytes, there is no file.
    pub async fn finish(mut self) -> Result<()> {
        if self.bytes == 0 {
            return Ok(());
        }
        let finished = tokio::io::AsyncWriteExt::shutdown(&mut self.writer).await;
        finished.map_err(|error| self.folder.failed("write to", &error))
    }
}
