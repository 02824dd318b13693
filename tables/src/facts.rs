//! What goes with a file through DataFusion's plans, and with each of its splits to a worker.
//!
//! It is an extension of the file's `PartitionedFile`. datafusion-proto drops those, so `split` packs it.

use std::sync::Arc;

use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::ParquetRowSelection;
use datafusion::parquet::arrow::arrow_reader::RowSelector;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FileFacts {
    /// A part of the file's version. A file of a Delta table never changes, and has none.
    pub checksum: Option<u64>,
    #[serde(skip)]
    pub cuts: Cuts,
    pub reading: Reading,
}

/// Where a file can be cut into splits.
#[derive(Clone, Debug)]
pub(crate) enum Cuts {
    At(Vec<u64>),
    /// Its reader finds the next row or row group.
    Anywhere {
        least_bytes: u64,
    },
}

impl Default for Cuts {
    fn default() -> Self {
        Self::At(Vec::new())
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reading {
    AllRows,
    /// Counts of rows that are read and of rows that were deleted, in turns.
    Runs(Vec<usize>),
    /// By this layout, which only `text` understands.
    Text(String),
    Nothing,
}

impl FileFacts {
    pub fn of(file: &PartitionedFile) -> Result<Arc<Self>> {
        file.extensions.get_arc().ok_or_else(|| internal_datafusion_err!("a file has no version"))
    }

    pub fn attach(self: Arc<Self>, file: &mut PartitionedFile) {
        if let Reading::Runs(runs) = &self.reading {
            let turns = [RowSelector::select, RowSelector::skip].into_iter().cycle();
            let selection = runs.iter().zip(turns).map(|(rows, turn)| turn(*rows));
            file.extensions.insert(ParquetRowSelection::new(selection.collect()));
        }
        file.extensions.insert_arc(self);
    }
}
