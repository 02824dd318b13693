//! The hidden files that one writer of a COPY has open, and those that it has finished.
//!
//! It counts what their encoders and uploads hold against the memory pool.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::{Result, exec_err};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use object_store::buffered::BufWriter;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::io::AsyncWriteExt;

use super::encoder::{Encoder, Encoding};
use super::spec::{WriteSpec, WriterId, WrittenFile};

const BUFFER_BYTES: usize = 64 << 20;
/// Held whatever the pool says: smaller row groups would make files that nobody wants.
const MIN_BUFFER_BYTES: usize = 4 << 20;
const MAX_OPEN_FILES: usize = 16;
/// A file in a folder is closed once it is this large.
const FILE_BYTES: usize = 512 << 20;
/// The least that S3 accepts as a part of an upload.
const PART_BYTES: usize = 5 << 20;

/// The files of one writer. Dropped before `finish` has returned, it removes them.
pub(super) struct Files<'a> {
    spec: &'a WriteSpec,
    writer: WriterId,
    store: Arc<dyn ObjectStore>,
    pub schema: SchemaRef,
    encoding: Encoding,
    reservation: MemoryReservation,
    /// By folder, which is empty or ends in a slash.
    open: HashMap<String, UnfinishedFile>,
    /// Open ones included.
    written: Vec<WrittenFile>,
}

struct UnfinishedFile {
    /// Its place in `Files::written`.
    number: usize,
    encoder: Encoder,
    upload: BufWriter,
    sent_bytes: usize,
}

impl UnfinishedFile {
    async fn send(&mut self) -> object_store::Result<()> {
        let encoded = self.encoder.take();
        self.sent_bytes += encoded.len();
        if encoded.is_empty() { Ok(()) } else { self.upload.put(encoded.into()).await }
    }
}

impl<'a> Files<'a> {
    pub fn new(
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
        let schema = Arc::new(Schema::new(fields));
        let consumer =
            MemoryConsumer::new(format!("{}Writer[{}]", spec.format.name(), writer.number));
        Ok(Self {
            spec,
            writer,
            store: spec.store(&context.runtime_env())?,
            encoding: Encoding::new(spec, &schema, settings)?,
            schema,
            reservation: consumer.register(context.memory_pool()),
            open: HashMap::new(),
            written: Vec::new(),
        })
    }

    /// Whether the rows in the encoders, and `waiting_bytes` more, may stay in memory.
    pub fn may_hold(&mut self, waiting_bytes: usize) -> bool {
        let encoding = self.open.values().map(|file| file.encoder.held_bytes());
        let bytes = waiting_bytes + encoding.sum::<usize>();
        let uploading = self.open.values();
        let uploading = uploading.map(|file| file.sent_bytes.min(PART_BYTES));
        let is_granted = self.reservation.try_resize(bytes + uploading.sum::<usize>()).is_ok();
        bytes < if is_granted { BUFFER_BYTES } else { MIN_BUFFER_BYTES }
    }

    /// Whether `folder` has a file open, or one more may stay open.
    pub fn has_room_for(&self, folder: &str) -> bool {
        self.open.contains_key(folder) || self.open.len() < MAX_OPEN_FILES
    }

    fn create(&mut self, folder: &str) -> Result<UnfinishedFile> {
        let spec = self.spec;
        let WriterId { number: writer, attempt } = &self.writer;
        let number = self.written.len();
        let hidden = format!("{}{attempt}-{writer}-{number}.tmp", spec.hidden_prefix());
        let name = spec.file_name.clone();
        let extension = spec.format.extension();
        let name = name.unwrap_or_else(|| {
            format!("{folder}part-{writer:05}-{number:05}-{}.{extension}", spec.id)
        });
        let encoder = self.encoding.begin()?;
        let upload = BufWriter::with_capacity(self.store.clone(), spec.path(&hidden)?, PART_BYTES);
        self.written.push(WrittenFile { hidden, name, rows: 0 });
        Ok(UnfinishedFile {
            number,
            encoder,
            upload: upload.with_max_concurrency(2),
            sent_bytes: 0,
        })
    }

    pub async fn append(&mut self, folder: &str, rows: &RecordBatch) -> Result<()> {
        if !self.open.contains_key(folder) {
            let file = self.create(folder)?;
            self.open.insert(folder.to_owned(), file);
        }
        let file = self.open.get_mut(folder).expect("opened above");
        file.encoder.write(rows)?;
        self.written[file.number].rows += rows.num_rows() as u64;
        file.send().await.map_err(|e| self.spec.failed(e))?;
        if self.spec.file_name.is_none() && file.sent_bytes >= FILE_BYTES {
            self.close(folder).await?;
        }
        Ok(())
    }

    pub async fn end_row_group(&mut self, folder: &str) -> Result<()> {
        if let Some(file) = self.open.get_mut(folder) {
            file.encoder.end_row_group()?;
            file.send().await.map_err(|e| self.spec.failed(e))?;
        }
        Ok(())
    }

    pub async fn close(&mut self, folder: &str) -> Result<()> {
        if let Some(file) = self.open.get_mut(folder) {
            file.encoder.finish()?;
            file.send().await.map_err(|e| self.spec.failed(e))?;
        }
        // Out of `open` first: an upload that has begun to finish can no longer be aborted.
        if let Some(mut file) = self.open.remove(folder) {
            let finished = file.upload.shutdown().await;
            finished.map_err(|e| self.spec.failed(e))?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Vec<WrittenFile>> {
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
