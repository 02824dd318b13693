//! Tests of what a statement cannot show: a scan's files, and the moments between the steps of a
//! scan or a COPY. What statements do show is tested through a server, in the `flightx` crate.

mod copy;
mod files;
mod s3;
mod versions;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::execution::SessionState;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion::prelude::SessionContext;
use tempfile::TempDir;

use crate::{Access, FileTable, ReadAs};

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(relative)
    }

    fn location(&self, relative: &str) -> String {
        self.path(relative).to_str().unwrap().to_owned()
    }

    fn put_bytes(&self, relative: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// Writes a Parquet file of one column, `n`. As many values always give a file of the same size.
    fn put(&self, relative: &str, values: &[i64]) {
        let batch = batch_of(values);
        let plain = WriterProperties::builder().set_dictionary_enabled(false).build();
        let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(plain)).unwrap();
        writer.write(&batch).unwrap();
        self.put_bytes(relative, writer.into_inner().unwrap());
    }

    async fn table(&self, relative: &str) -> FileTable {
        let location = self.location(relative);
        FileTable::open(&state(), &Access::unrestricted(), "T", &location, ReadAs::Found, false)
            .await
            .unwrap()
    }
}

fn state() -> SessionState {
    SessionContext::new().state()
}

fn batch_of(values: &[i64]) -> RecordBatch {
    RecordBatch::try_from_iter([("n", Arc::new(Int64Array::from(values.to_vec())) as ArrayRef)])
        .unwrap()
}
