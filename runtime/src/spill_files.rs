//! The files of DataFusion's sorts and aggregations, under the same quota as those of joins and windows.
//!
//! DataFusion's own files stay counted for ever after a write that failed, and their errors name no folder.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::{SpillFile, SpillWriter, TempFileFactory};
use flightx_exchange::SpillStore;
use futures::{Stream, TryFutureExt, TryStreamExt};
use tempfile::TempPath;
use tokio_util::io::ReaderStream;

use crate::errors::NoDisk;

const READ_BYTES: usize = 128 << 10;

#[derive(Debug)]
pub struct SpillFiles(pub SpillStore);

struct Spilled(Arc<Counted>);

struct Counted {
    path: TempPath,
    bytes: AtomicU64,
    store: SpillStore,
}

struct Writer {
    file: File,
    counted: Arc<Counted>,
}

fn refused(store: &SpillStore, cause: &io::Error) -> io::Error {
    io::Error::other(NoDisk::new("a sort or an aggregation", store, cause))
}

impl TempFileFactory for SpillFiles {
    fn create_temp_file(&self, _: &str) -> Result<Arc<dyn SpillFile>> {
        let store = self.0.clone();
        let file =
            tempfile::Builder::new().prefix("rows-").suffix(".spill").tempfile_in(store.dir());
        let path = file.map_err(|cause| refused(&store, &cause))?.into_temp_path();
        Ok(Arc::new(Spilled(Arc::new(Counted { path, bytes: AtomicU64::new(0), store }))))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        // Before the quota is returned, so that a store that reads empty is empty.
        let _ = std::fs::remove_file(&self.path);
        self.store.give_back(*self.bytes.get_mut());
    }
}

impl SpillFile for Spilled {
    fn path(&self) -> Option<&Path> {
        Some(&self.0.path)
    }

    fn size(&self) -> Option<u64> {
        Some(self.0.bytes.load(Relaxed))
    }

    fn read_stream(&self) -> Result<Pin<Box<dyn Stream<Item = Result<Bytes>> + Send>>> {
        let opened = tokio::fs::File::open(self.0.path.to_path_buf());
        let pieces = opened
            .map_ok(|file| ReaderStream::with_capacity(file, READ_BYTES))
            .try_flatten_stream();
        Ok(Box::pin(pieces.map_err(DataFusionError::IoError)))
    }

    fn open_writer(&self) -> Result<Box<dyn SpillWriter>> {
        let file = OpenOptions::new().append(true).open(&self.0.path);
        let file = file.map_err(|cause| refused(&self.0.store, &cause))?;
        Ok(Box::new(Writer { file, counted: Arc::clone(&self.0) }))
    }
}

impl Write for Writer {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        let Counted { bytes, store, .. } = &*self.counted;
        let written = store.take(piece.len() as u64).and_then(|()| {
            bytes.fetch_add(piece.len() as u64, Relaxed);
            self.file.write_all(piece)
        });
        written.map(|()| piece.len()).map_err(|cause| refused(store, &cause))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl SpillWriter for Writer {
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
