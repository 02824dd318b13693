//! The `RemoteSource`, `RemoteMerge` and `KeptRows` steps, when their rows are in the spool.
//!
//! Most tasks are given all of their pages at once. One that fills a buffer for outside readers starts
//! early and asks for more as it goes, which is what paces the tasks before it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_exchange::internal::decode_spooled;
use flightx_planner::plan::{Op, OperatorStats, Runner, Step, page_schema};
use flightx_tables::SpoolFolder;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::{InputBatch, SpooledPage};
use crate::clock::Wait;
use crate::pages::{merged, without_keys};
use crate::queue::Queue;
use crate::resources::TaskResources;
use crate::stats;

/// The pages that a driver asks the store for at once.
const READ_AHEAD_ON_DISK: usize = 2;
const READ_AHEAD_IN_BUCKET: usize = 6;

#[derive(Debug)]
pub(crate) struct SpoolInput {
    resources: Arc<TaskResources>,
    folder: SpoolFolder,
    step: Step,
    fragment: usize,
    page_schema: SchemaRef,
    pages: Queue<SpooledPage>,
    rows: AtomicU64,
    metrics: ExecutionPlanMetricsSet,
}

pub async fn read_page(
    folder: &SpoolFolder,
    page: SpooledPage,
    schema: SchemaRef,
) -> Result<RecordBatch> {
    let bytes = folder.read(&page.file.to_string(), page.offset..page.offset + page.bytes).await?;
    decode_spooled(schema, bytes).map_err(|error| folder.failed("read", &error))
}

impl SpoolInput {
    pub fn new(
        resources: &Arc<TaskResources>,
        folder: &SpoolFolder,
        step: &Step,
        fragment: usize,
    ) -> Result<Self> {
        let keys = if matches!(step.op, Op::RemoteSource { .. }) { &step.exprs[..] } else { &[] };
        let host = Arc::clone(&resources.setup.host);
        Ok(Self {
            resources: Arc::clone(resources),
            folder: folder.clone(),
            step: step.clone(),
            fragment,
            page_schema: page_schema(&step.schema(), keys)?,
            pages: Queue::new(0, move || host.want_input(fragment)),
            rows: AtomicU64::new(0),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    pub fn add(&self, batch: InputBatch) {
        self.pages.add(batch.pages, batch.is_last);
    }

    fn places(self: Arc<Self>) -> impl Stream<Item = SpooledPage> {
        stream::unfold(self, async |input| {
            let next =
                input.resources.clock.during(Wait::Source(input.fragment), input.pages.next());
            Some((next.await?, input))
        })
    }

    fn read(
        self: Arc<Self>,
        places: impl Stream<Item = SpooledPage> + Send + 'static,
        ahead: usize,
    ) -> SendableRecordBatchStream {
        let schema = self.step.schema();
        let read = move |place| {
            let input = Arc::clone(&self);
            async move {
                let page = read_page(&input.folder, place, Arc::clone(&input.page_schema));
                let page = input.resources.clock.during(Wait::Storage, page).await?;
                input.rows.fetch_add(page.num_rows() as u64, Relaxed);
                without_keys(page, &input.step.schema())
            }
        };
        Box::pin(RecordBatchStreamAdapter::new(schema, places.map(read).buffered(ahead)))
    }

    /// Each file is in order, and a merge needs them all.
    async fn merge(
        self: Arc<Self>,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let places: Vec<_> = Arc::clone(&self).places().collect().await;
        if places.is_empty() {
            return Ok(self.read(stream::empty(), 1));
        }
        let files = places.chunk_by(|a, b| a.file == b.file);
        let files = files.map(|pages| Arc::clone(&self).read(stream::iter(pages.to_vec()), 1));
        merged(&self.step, files.collect(), &self.metrics, &context)
    }
}

impl Runner for SpoolInput {
    fn open(
        self: Arc<Self>,
        _: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        if let Op::RemoteMerge { .. } = self.step.op {
            let schema = self.step.schema();
            let rows = stream::once(self.merge(context)).try_flatten();
            return Ok(Box::pin(RecordBatchStreamAdapter::new(schema, rows)));
        }
        let ahead =
            if self.folder.is_in_bucket() { READ_AHEAD_IN_BUCKET } else { READ_AHEAD_ON_DISK };
        Ok(Arc::clone(&self).read(self.places(), ahead))
    }

    fn stats(&self) -> OperatorStats {
        let merged = stats::of_metrics(&self.metrics.clone_inner());
        match self.step.op {
            Op::RemoteMerge { .. } => merged,
            _ => OperatorStats { rows: self.rows.load(Relaxed), ..merged },
        }
    }
}
