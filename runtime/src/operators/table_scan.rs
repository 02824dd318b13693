//! Reads files, one split after another on each driver.
//!
//! DataFusion's scan reads a list of files that is fixed in advance. So each split is given to a scan
//! of its own, made from the plan's, and that is what lets splits arrive late and be opened with
//! the runtime filters of the moment. The Parquet decoder reports a damaged page, or panics on it,
//! without saying in which file, so the file's name is added here.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::error::ArrowError;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig};
use datafusion::datasource::source::DataSource;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_exchange::internal::panic_text;
use flightx_planner::plan::{OperatorStats, Runner, Scan, SplitBatch};
use flightx_tables::{Split, full_name, outage_behind, ready_to_read};
use futures::StreamExt;
use futures::stream::{self, CatchUnwind};
use parking_lot::Mutex;

use crate::clock::{Clock, Wait};
use crate::compat;
use crate::queue::Queue;
use crate::resources::TaskResources;

#[derive(Debug)]
pub(crate) struct TableScan {
    /// How to read a file. It has none of its own.
    pub(super) config: Arc<FileScanConfig>,
    pub(super) schema: SchemaRef,
    files: Files,
    clock: Arc<Clock>,
    rows: AtomicU64,
    nanos: AtomicU64,
}

#[derive(Debug)]
enum Files {
    /// From the scheduler, for whichever driver is free.
    Splits(Queue<Split>),
    /// From the plan, for each driver in order.
    Own(Mutex<Vec<VecDeque<PartitionedFile>>>),
}

impl TableScan {
    pub fn of_splits(
        resources: &TaskResources,
        context: &TaskContext,
        id: usize,
        scan: &Scan,
    ) -> Result<Self> {
        let host = Arc::clone(&resources.setup.host);
        let queue = Queue::new(scan.config.file_groups.len() / 2, move || host.want_splits(id));
        Self::new(resources, context, scan.config, Files::Splits(queue))
    }

    pub fn of_own_files(
        resources: &TaskResources,
        context: &TaskContext,
        config: &FileScanConfig,
    ) -> Result<Self> {
        let lists = config.file_groups.iter().map(|group| group.iter().cloned().collect());
        Self::new(resources, context, config, Files::Own(Mutex::new(lists.collect())))
    }

    fn new(
        resources: &TaskResources,
        context: &TaskContext,
        config: &FileScanConfig,
        files: Files,
    ) -> Result<Self> {
        let mut config = ready_to_read(config.clone(), context, resources.setup.query_began)?;
        config.file_groups.clear();
        Ok(Self {
            schema: config.projected_schema()?,
            config: Arc::new(config),
            files,
            clock: Arc::clone(&resources.clock),
            rows: AtomicU64::new(0),
            nanos: AtomicU64::new(0),
        })
    }

    pub fn add_splits(&self, batch: SplitBatch) {
        if let Files::Splits(queue) = &self.files {
            queue.add(batch.splits, batch.is_last);
        }
    }

    async fn next_file(&self, driver: usize) -> Option<PartitionedFile> {
        match &self.files {
            Files::Splits(queue) => queue.next().await.map(Split::into_file),
            Files::Own(lists) => lists.lock().get_mut(driver)?.pop_front(),
        }
    }
}

impl Runner for TableScan {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let schema = Arc::clone(&self.schema);
        let driver = ScanDriver::new(self, partition, context);
        let batches = stream::try_unfold(driver, |mut driver| async move {
            let config = Arc::clone(&driver.scan.config);
            let batch = driver.next_batch(|| Ok(Arc::clone(&config))).await?;
            Ok(batch.map(|batch| (batch, driver)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats {
            rows: self.rows.load(Relaxed),
            cpu_ms: self.nanos.load(Relaxed) as f64 / 1e6,
            ..OperatorStats::default()
        }
    }
}

/// One driver's way through a scan.
pub(super) struct ScanDriver {
    scan: Arc<TableScan>,
    driver: usize,
    context: Arc<TaskContext>,
    /// Of the scan's limit, which holds for each driver.
    rows_left: Option<usize>,
    current: Option<OpenSplit>,
}

struct OpenSplit {
    file_name: String,
    batches: CatchUnwind<AssertUnwindSafe<SendableRecordBatchStream>>,
}

impl ScanDriver {
    pub fn new(scan: Arc<TableScan>, driver: usize, context: Arc<TaskContext>) -> Self {
        Self { rows_left: scan.config.limit, scan, driver, context, current: None }
    }

    /// `config` is asked how to read each split, just as that is opened.
    pub async fn next_batch(
        &mut self,
        mut config: impl FnMut() -> Result<Arc<FileScanConfig>>,
    ) -> Result<Option<RecordBatch>> {
        while self.rows_left != Some(0) {
            let split = match &mut self.current {
                Some(split) => split,
                None => {
                    let Some(file) = self.scan.next_file(self.driver).await else { break };
                    let split = self.open(&*config()?, file)?;
                    self.current.insert(split)
                }
            };
            let next = split.next_batch(&self.scan.nanos);
            let Some(batch) = self.scan.clock.during(Wait::Storage, next).await? else {
                self.current = None;
                continue;
            };
            self.scan.rows.fetch_add(batch.num_rows() as u64, Relaxed);
            self.rows_left = self.rows_left.map(|rows| rows.saturating_sub(batch.num_rows()));
            return Ok(Some(batch));
        }
        Ok(None)
    }

    fn open(&self, config: &FileScanConfig, file: PartitionedFile) -> Result<OpenSplit> {
        let file_name = full_name(&config.object_store_url, file.path());
        let mut config = config.clone();
        config.file_groups = vec![FileGroup::new(vec![file])];
        config.limit = self.rows_left;
        let batches = config.open(0, Arc::clone(&self.context))?;
        Ok(OpenSplit { file_name, batches: AssertUnwindSafe(batches).catch_unwind() })
    }
}

impl OpenSplit {
    /// Adds the time that it works, and not that for which it waits, to `nanos`.
    async fn next_batch(&mut self, nanos: &AtomicU64) -> Result<Option<RecordBatch>> {
        let next = poll_fn(|cx| {
            let start = Instant::now();
            let poll = self.batches.poll_next_unpin(cx);
            nanos.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
            poll
        });
        match next.await {
            None => Ok(None),
            Some(Ok(Ok(batch))) => Ok(Some(batch)),
            Some(Ok(Err(error))) => Err(self.blame(error)),
            Some(Err(panic)) => {
                Err(self.unreadable(&format!("the scan panicked: {}", panic_text(&*panic))))
            }
        }
    }

    /// A scan also evaluates expressions, and a division by zero is not the file's fault.
    fn blame(&self, error: DataFusionError) -> DataFusionError {
        use ArrowError::{ExternalError, IoError, ParquetError};
        let is_of_file = match error.find_root() {
            _ if outage_behind(&error).is_some() => false,
            // The file's own reader has said it all.
            DataFusionError::Execution(text) if text.contains(&self.file_name) => {
                return DataFusionError::Execution(text.clone());
            }
            DataFusionError::ParquetError(_)
            | DataFusionError::IoError(_)
            | DataFusionError::ObjectStore(_) => true,
            DataFusionError::ArrowError(cause, _) => {
                matches!(**cause, ParquetError(_) | ExternalError(_) | IoError(..))
            }
            _ => false,
        };
        if is_of_file { self.unreadable(&compat::parquet_message(&error)) } else { error }
    }

    fn unreadable(&self, cause: &str) -> DataFusionError {
        exec_datafusion_err!("cannot read '{}': {cause}", self.file_name)
    }
}
