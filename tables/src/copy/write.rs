//! A worker's half of COPY: one stream of rows into hidden Parquet files.
//!
//! A writer holds about `BUFFER_BYTES` of rows, or less when the memory pool refuses that, and keeps
//! at most `MAX_OPEN_FILES` open. Rows of many partitions wait in memory and go out partition by
//! partition, so that they make row groups and not a file for each batch.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::{Result, exec_err};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::arrow::{ArrowWriter, add_encoded_arrow_schema_to_metadata};
use datafusion::parquet::file::properties::WriterProperties;
use flightx_exchange::internal::conform;
use futures::TryStreamExt;
use object_store::buffered::BufWriter;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::io::AsyncWriteExt;

use super::spec::{WriteSpec, WriterId, WrittenFile};
use crate::hive;

const BUFFER_BYTES: usize = 64 << 20;
/// Held whatever the pool says: smaller row groups would make files that nobody wants.
const MIN_BUFFER_BYTES: usize = 4 << 20;
const MAX_OPEN_FILES: usize = 16;
/// A file in a folder is closed once it is this large.
const FILE_BYTES: usize = 512 << 20;
/// The least that S3 accepts as a part of an upload.
const PART_BYTES: usize = 5 << 20;
const BATCH_ROWS: usize = 8192;

/// Writes `input` to hidden files.
///
/// An input without rows gives no file. If this fails or is dropped, it removes what it wrote.
pub async fn write(
    spec: &WriteSpec,
    writer: WriterId,
    context: Arc<TaskContext>,
    mut input: SendableRecordBatchStream,
) -> Result<Vec<WrittenFile>> {
    let keys = if spec.keeps_keys { &[] } else { &spec.keys[..] };
    let stored: Vec<_> = (0..spec.columns.len()).filter(|c| !keys.contains(c)).collect();
    let mut files = Files::new(spec, writer, &context, &input.schema(), &stored)?;
    let mut waiting = PendingRows::default();
    while let Some(batch) = input.try_next().await? {
        if batch.num_rows() == 0 {
            continue;
        }
        let rows = conform(batch.project(&stored)?.columns(), batch.num_rows(), &files.schema)?;
        if spec.keys.is_empty() {
            files.append("", &rows).await?;
            if !files.may_hold(0) {
                files.end_row_group("").await?;
            }
        } else {
            waiting.add(spec, &batch, rows)?;
            if !files.may_hold(waiting.bytes) {
                std::mem::take(&mut waiting).write(&mut files).await?;
            }
        }
    }
    waiting.write(&mut files).await?;
    files.finish().await
}

/// Writes the file that stands for a result without rows. It has the partition columns too.
pub(crate) async fn empty_file(
    spec: &WriteSpec,
    context: &TaskContext,
    schema: &Schema,
) -> Result<WrittenFile> {
    let all: Vec<_> = (0..spec.columns.len()).collect();
    let writer = WriterId { number: 0, attempt: "empty".to_owned() };
    let mut files = Files::new(spec, writer, context, schema, &all)?;
    let nothing = RecordBatch::new_empty(Arc::clone(&files.schema));
    files.append("", &nothing).await?;
    Ok(files.finish().await?.remove(0))
}

/// Rows that have not been written yet, by the folder that they belong in.
#[derive(Default)]
struct PendingRows {
    batches: Vec<RecordBatch>,
    /// Each row as (batch, row).
    folders: HashMap<String, Vec<(usize, usize)>>,
    bytes: usize,
}

impl PendingRows {
    /// Files `rows` under the keys that `batch` has for them.
    fn add(&mut self, spec: &WriteSpec, batch: &RecordBatch, rows: RecordBatch) -> Result<()> {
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
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    folder.push_str(hive::NULL);
                } else {
                    value.clear();
                    values.value(row).write(&mut value)?;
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

    async fn write(self, files: &mut Files<'_>) -> Result<()> {
        let batches: Vec<_> = self.batches.iter().collect();
        for (folder, places) in &self.folders {
            for places in places.chunks(BATCH_ROWS) {
                let rows = interleave_record_batch(&batches, places)?;
                files.append(folder, &rows).await?;
            }
            files.end_row_group(folder).await?;
            // The first files stay open. Closing the oldest would close each just before its turn.
            if files.open.len() >= MAX_OPEN_FILES {
                files.close(folder).await?;
            }
        }
        Ok(())
    }
}

/// The files of one writer. Dropped before `finish` has returned, it removes them.
struct Files<'a> {
    spec: &'a WriteSpec,
    writer: WriterId,
    store: Arc<dyn ObjectStore>,
    schema: SchemaRef,
    properties: WriterProperties,
    reservation: MemoryReservation,
    /// By folder, which is empty or ends in a slash.
    open: HashMap<String, UnfinishedFile>,
    /// Open ones included.
    written: Vec<WrittenFile>,
}

struct UnfinishedFile {
    /// Its place in `Files::written`.
    number: usize,
    encoder: ArrowWriter<Vec<u8>>,
    upload: BufWriter,
}

impl UnfinishedFile {
    async fn send(&mut self) -> object_store::Result<()> {
        match std::mem::take(self.encoder.inner_mut()) {
            encoded if encoded.is_empty() => Ok(()),
            encoded => self.upload.put(encoded.into()).await,
        }
    }
}

impl<'a> Files<'a> {
    fn new(
        spec: &'a WriteSpec,
        writer: WriterId,
        context: &TaskContext,
        input: &Schema,
        stored: &[usize],
    ) -> Result<Self> {
        let width = input.fields().len();
        if width != spec.columns.len() || spec.keys.iter().any(|&key| key >= width) {
            return exec_err!("COPY expected {} columns, and got {width}", spec.columns.len());
        }
        let field = |&index: &usize| {
            let field = input.field(index).clone().with_name(&spec.columns[index]);
            Arc::new(field.with_nullable(true))
        };
        let fields: Vec<_> = stored.iter().map(field).collect();
        let settings = &context.session_config().options().execution.parquet;
        let mut properties = spec.options.properties(settings)?;
        let recorded = Schema::new(fields.iter().map(without_views).collect::<Vec<_>>());
        add_encoded_arrow_schema_to_metadata(&recorded, &mut properties);
        let consumer = MemoryConsumer::new(format!("ParquetWriter[{}]", writer.number));
        Ok(Self {
            spec,
            writer,
            store: spec.store(&context.runtime_env())?,
            schema: Arc::new(Schema::new(fields)),
            properties,
            reservation: consumer.register(context.memory_pool()),
            open: HashMap::new(),
            written: Vec::new(),
        })
    }

    /// Whether the rows in the encoders, and `waiting_bytes` more, may stay in memory.
    fn may_hold(&mut self, waiting_bytes: usize) -> bool {
        let encoding = self.open.values().map(|file| file.encoder.memory_size());
        let bytes = waiting_bytes + encoding.sum::<usize>();
        let uploading = self.open.values();
        let uploading = uploading.map(|file| file.encoder.bytes_written().min(PART_BYTES));
        let is_granted = self.reservation.try_resize(bytes + uploading.sum::<usize>()).is_ok();
        bytes < if is_granted { BUFFER_BYTES } else { MIN_BUFFER_BYTES }
    }

    fn create(&mut self, folder: &str) -> Result<UnfinishedFile> {
        let spec = self.spec;
        let WriterId { number: writer, attempt } = &self.writer;
        let number = self.written.len();
        let hidden = format!("{}{attempt}-{writer}-{number}.tmp", spec.hidden_prefix());
        let name = spec.file_name.clone();
        let name = name
            .unwrap_or_else(|| format!("{folder}part-{writer:05}-{number:05}-{}.parquet", spec.id));
        let options = ArrowWriterOptions::new()
            .with_properties(self.properties.clone())
            .with_skip_arrow_metadata(true);
        let encoder = ArrowWriter::try_new_with_options(Vec::new(), self.schema.clone(), options)?;
        let upload = BufWriter::with_capacity(self.store.clone(), spec.path(&hidden)?, PART_BYTES);
        self.written.push(WrittenFile { hidden, name, rows: 0 });
        Ok(UnfinishedFile { number, encoder, upload: upload.with_max_concurrency(2) })
    }

    async fn append(&mut self, folder: &str, rows: &RecordBatch) -> Result<()> {
        if !self.open.contains_key(folder) {
            let file = self.create(folder)?;
            self.open.insert(folder.to_owned(), file);
        }
        let file = self.open.get_mut(folder).expect("opened above");
        file.encoder.write(rows)?;
        self.written[file.number].rows += rows.num_rows() as u64;
        file.send().await.map_err(|e| self.spec.failed(&e))?;
        if self.spec.file_name.is_none() && file.encoder.bytes_written() >= FILE_BYTES {
            self.close(folder).await?;
        }
        Ok(())
    }

    async fn end_row_group(&mut self, folder: &str) -> Result<()> {
        if let Some(file) = self.open.get_mut(folder) {
            file.encoder.flush()?;
            file.send().await.map_err(|e| self.spec.failed(&e))?;
        }
        Ok(())
    }

    async fn close(&mut self, folder: &str) -> Result<()> {
        if let Some(file) = self.open.get_mut(folder) {
            file.encoder.finish()?;
            file.send().await.map_err(|e| self.spec.failed(&e))?;
        }
        // Out of `open` first: an upload that has begun to finish can no longer be aborted.
        if let Some(mut file) = self.open.remove(folder) {
            let finished = file.upload.shutdown().await;
            finished.map_err(|e| self.spec.failed(&e))?;
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<Vec<WrittenFile>> {
        for folder in self.open.keys().cloned().collect::<Vec<_>>() {
            self.close(&folder).await?;
        }
        Ok(std::mem::take(&mut self.written))
    }
}

impl Drop for Files<'_> {
    fn drop(&mut self) {
        let (Ok(runtime), [_, ..]) = (tokio::runtime::Handle::try_current(), &self.written[..])
        else {
            return;
        };
        let uploads: Vec<_> = self.open.drain().map(|(_, file)| file.upload).collect();
        let hidden = self.written.iter();
        let hidden: Vec<_> = hidden.flat_map(|file| self.spec.path(&file.hidden)).collect();
        let store = Arc::clone(&self.store);
        // Errors are of no use here: the coordinator sweeps the folder as well.
        runtime.spawn(async move {
            for mut upload in uploads {
                let _ = upload.abort().await;
            }
            for path in hidden {
                let _ = store.delete(&path).await;
            }
        });
    }
}

/// The field as it is recorded in the file. A reader that is told of a view gives its user a view,
/// and much of pyarrow and pandas cannot work on those.
fn without_views(field: &FieldRef) -> FieldRef {
    use DataType::*;
    let data_type = match field.data_type() {
        Utf8View => Utf8,
        BinaryView => Binary,
        List(item) => List(without_views(item)),
        LargeList(item) => LargeList(without_views(item)),
        FixedSizeList(item, length) => FixedSizeList(without_views(item), *length),
        Map(entries, sorted) => Map(without_views(entries), *sorted),
        Struct(fields) => Struct(fields.iter().map(without_views).collect()),
        other => other.clone(),
    };
    Arc::new(field.as_ref().clone().with_data_type(data_type))
}
