//! What passes between the two halves of COPY: the orders for its writers, and their reports.
//!
//! The orders travel in the plan. The reports come back as the rows of the query.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray, StructArray, UInt64Array};
use arrow::datatypes::{DataType, Field, Fields, UInt64Type};
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::runtime_env::RuntimeEnv;
use object_store::ObjectStore;
use object_store::path::Path as StorePath;
use serde::{Deserialize, Serialize};

use super::options::FileFormat;
use crate::annotations::Annotations;
use crate::outage::outage_behind;
use crate::stores::scrub;

/// What the writers of one COPY share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WriteSpec {
    /// Random, and part of every file's name, so that no two COPYs touch the same file.
    pub(crate) id: String,
    pub(crate) store_url: String,
    /// Where the files go, as the store spells it.
    pub(crate) folder: String,
    /// Set if the target is a single file.
    pub(crate) file_name: Option<String>,
    pub(crate) columns: Vec<String>,
    /// The places of the PARTITIONED BY columns.
    pub(crate) keys: Vec<usize>,
    pub(crate) keeps_keys: bool,
    pub(crate) is_empty_key_null: bool,
    pub(crate) format: FileFormat,
    pub(crate) annotations: Annotations,
    /// Whether a failed COPY should take the folder away again.
    pub(crate) is_new_folder: bool,
}

/// A finished file that waits for the commit. Both names are relative to the spec's folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WrittenFile {
    pub(crate) hidden: String,
    pub(crate) name: String,
    pub(crate) rows: u64,
}

impl WriteSpec {
    /// Whether the target is one file, which takes exactly one writer.
    pub fn is_single_file(&self) -> bool {
        self.file_name.is_some()
    }

    /// The places of the PARTITIONED BY columns. Rows that agree in them should come to one writer.
    pub fn keys(&self) -> &[usize] {
        &self.keys
    }

    pub(crate) fn store(&self, runtime: &RuntimeEnv) -> Result<Arc<dyn ObjectStore>> {
        runtime.object_store(ObjectStoreUrl::parse(&self.store_url)?)
    }

    /// Refuses `..`, so the result lies in the folder.
    pub(crate) fn path(&self, relative: &str) -> Result<StorePath> {
        StorePath::parse(format!("{}/{relative}", self.folder))
            .map_err(|error| exec_datafusion_err!("cannot write '{relative}': {error}"))
    }

    pub(crate) fn hidden_prefix(&self) -> String {
        format!(".flightx-{}-", self.id)
    }

    pub(super) fn failed(
        &self,
        error: impl std::error::Error + Send + Sync + 'static,
    ) -> DataFusionError {
        if outage_behind(&error).is_some() {
            return DataFusionError::External(Box::new(error));
        }
        let store = self.store_url.trim_start_matches("file://");
        exec_datafusion_err!("cannot write to '{store}{}': {}", self.folder, scrub(&error))
    }
}

/// Which writer of a COPY this is.
#[derive(Clone, Debug)]
pub struct WriterId {
    /// Unique within an attempt. It orders the files' names.
    pub number: usize,
    /// Part of the hidden names, so that an attempt which is stopped removes only its own files.
    pub attempt: String,
}

impl WrittenFile {
    /// The type of the column in which writers report their files.
    pub fn data_type() -> DataType {
        DataType::Struct(Self::fields())
    }

    fn fields() -> Fields {
        Fields::from(vec![
            Field::new("hidden", DataType::Utf8, false),
            Field::new("name", DataType::Utf8, false),
            Field::new("rows", DataType::UInt64, false),
        ])
    }

    pub fn to_column(files: &[Self]) -> ArrayRef {
        let hidden = StringArray::from_iter_values(files.iter().map(|file| &file.hidden));
        let names = StringArray::from_iter_values(files.iter().map(|file| &file.name));
        let rows = UInt64Array::from_iter_values(files.iter().map(|file| file.rows));
        let parts: Vec<ArrayRef> = vec![Arc::new(hidden), Arc::new(names), Arc::new(rows)];
        Arc::new(StructArray::new(Self::fields(), parts, None))
    }

    /// `column` must have [`Self::data_type`], as the buffers that it came through make sure.
    pub fn from_column(column: &ArrayRef) -> impl Iterator<Item = Self> {
        let parts = column.as_struct();
        (0..column.len()).map(|row| Self {
            hidden: parts.column(0).as_string::<i32>().value(row).to_owned(),
            name: parts.column(1).as_string::<i32>().value(row).to_owned(),
            rows: parts.column(2).as_primitive::<UInt64Type>().value(row),
        })
    }
}
