//! The rows of a partitioned COPY that a writer has not written yet, by the folder that they belong in.
//!
//! They wait in memory, so that they make row groups and not a file for each batch. Those of folders for which
//! no file can be kept open wait on the spill disk until the end, so that each folder still gets one file.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::disk_manager::DiskManager;
use datafusion::execution::{SpillFile, SpillWriter};
use flightx_exchange::internal::{conform, plain_schema};

use super::spec::WriteSpec;
use crate::hive;

const BATCH_ROWS: usize = 8192;

#[derive(Default)]
pub(super) struct PendingRows {
    batches: Vec<RecordBatch>,
    /// Each row as (batch, row).
    folders: HashMap<String, Vec<(usize, usize)>>,
    pub bytes: usize,
}

impl PendingRows {
    /// Files `rows` under the keys that `batch` has for them.
    pub fn add(&mut self, spec: &WriteSpec, batch: &RecordBatch, rows: RecordBatch) -> Result<()> {
        let mut keys = Vec::new();
        for &key in &spec.keys {
            let column = batch.column(key);
            let mut name = String::new();
            hive::escape(&spec.columns[key], &mut name);
            let values = ArrayFormatter::try_new(column, &FormatOptions::new())?;
            keys.push((name, values, column.logical_nulls()));
        }
        let mut folder = String::new();
        let mut value = String::new();
        for row in 0..batch.num_rows() {
            folder.clear();
            for (name, values, nulls) in &keys {
                folder.extend([name, "="]);
                let is_null = nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
                value.clear();
                values.value(row).write(&mut value)?;
                if is_null || (value.is_empty() && spec.is_empty_key_null) {
                    folder.push_str(hive::NULL);
                } else {
                    hive::escape(&value, &mut folder);
                }
                folder.push('/');
            }
            let place = (self.batches.len(), row);
            if let Some(places) = self.folders.get_mut(&folder) {
                places.push(place);
            } else {
                self.bytes += folder.len();
                self.folders.insert(folder.clone(), vec![place]);
            }
        }
        self.bytes += rows.get_array_memory_size() + rows.num_rows() * size_of::<(usize, usize)>();
        self.batches.push(rows);
        Ok(())
    }

    pub fn folders(&self) -> impl Iterator<Item = &String> {
        self.folders.keys()
    }

    pub fn rows_of(&self, folder: &str) -> impl Iterator<Item = Result<RecordBatch>> + Send {
        let batches: Vec<_> = self.batches.iter().collect();
        let places = self.folders.get(folder).map_or(&[][..], Vec::as_slice);
        places.chunks(BATCH_ROWS).map(move |places| Ok(interleave_record_batch(&batches, places)?))
    }
}

pub(super) struct SpilledRows {
    disks: Arc<DiskManager>,
    file: Option<(Arc<dyn SpillFile>, Box<dyn SpillWriter>)>,
    bytes: u64,
    has_failed: bool,
    folders: HashMap<String, Vec<Range<u64>>>,
}

impl SpilledRows {
    pub fn new(disks: Arc<DiskManager>) -> Self {
        Self { disks, file: None, bytes: 0, has_failed: false, folders: HashMap::new() }
    }

    pub fn folders(&self) -> impl Iterator<Item = &String> {
        self.folders.keys()
    }

    /// Says whether the disk took them. A COPY needs no spill disk: without one, it makes more files.
    pub fn put(&mut self, folder: &str, rows: &RecordBatch) -> bool {
        self.has_failed = self.has_failed || self.try_put(folder, rows).is_err();
        !self.has_failed
    }

    fn try_put(&mut self, folder: &str, rows: &RecordBatch) -> Result<()> {
        // Views and dictionaries would bring along the values of all other folders.
        let rows = conform(rows.columns(), rows.num_rows(), &plain_schema(&rows.schema()))?;
        let mut encoder = StreamWriter::try_new(Vec::new(), &rows.schema())?;
        encoder.write(&rows)?;
        let encoded = encoder.into_inner()?;
        let (_, writer) = match &mut self.file {
            Some(file) => file,
            None => {
                let file = self.disks.create_tmp_file("a partitioned COPY")?;
                self.file.insert((Arc::clone(&file), file.open_writer()?))
            }
        };
        writer.write_all(&encoded)?;
        writer.flush()?;
        let start = self.bytes;
        self.bytes += encoded.len() as u64;
        self.folders.entry(folder.to_owned()).or_default().push(start..self.bytes);
        Ok(())
    }

    /// In the order in which they were put.
    pub fn take(
        &mut self,
        folder: &str,
    ) -> impl Iterator<Item = Result<RecordBatch>> + Send + use<> {
        let path = self
            .file
            .as_ref()
            .and_then(|(file, _)| Some(file.path()?.to_owned()))
            .unwrap_or_default();
        self.folders.remove(folder).into_iter().flatten().map(move |range| {
            let mut file = File::open(&path)?;
            file.seek(SeekFrom::Start(range.start))?;
            let rows =
                StreamReader::try_new_buffered(file.take(range.end - range.start), None)?.next();
            Ok(rows.ok_or_else(|| internal_datafusion_err!("a spill file has lost rows"))??)
        })
    }
}
