//! The sorted runs of a sort that does not fit in memory, and their merge.
//!
//! Writing a run takes no memory beyond one batch. DataFusion's sort needs more to spill than it has held, and
//! fails if its neighbours have taken that meanwhile.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::BaselineMetrics;
use datafusion::physical_plan::sorts::streaming_merge::{SortedSpillFile, StreamingMergeBuilder};
use futures::{StreamExt, TryStreamExt};

use crate::operators::feed::Rows;
use crate::turns::give_way;

pub(super) struct Runs {
    disk: SpillManager,
    files: Vec<SortedSpillFile>,
    /// The merge must yield no larger batches than it reads.
    most_batch_rows: usize,
}

impl Runs {
    pub fn new(disk: SpillManager) -> Self {
        Self { disk, files: Vec::new(), most_batch_rows: 1 }
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub async fn add(&mut self, mut sorted: Rows) -> Result<()> {
        let mut file = self.disk.create_in_progress_file("a sort")?;
        let mut max_record_batch_memory = 0;
        while let Some(batch) = sorted.try_next().await? {
            max_record_batch_memory = file.append_batch(&batch)?.max(max_record_batch_memory);
            self.most_batch_rows = self.most_batch_rows.max(batch.num_rows());
            give_way().await;
        }
        let run = file.finish()?.map(|file| SortedSpillFile { file, max_record_batch_memory });
        self.files.extend(run);
        Ok(())
    }

    /// There must be a run.
    pub fn merged(
        self,
        order: &LexOrdering,
        metrics: BaselineMetrics,
        context: &TaskContext,
    ) -> Result<Rows> {
        let merge = StreamingMergeBuilder::new()
            .with_schema(Arc::clone(self.disk.schema()))
            .with_spill_manager(self.disk)
            .with_sorted_spill_files(self.files)
            .with_expressions(order)
            .with_batch_size(self.most_batch_rows)
            .with_metrics(metrics)
            .with_reservation(
                MemoryConsumer::new("a sort's merge").register(context.memory_pool()),
            );
        Ok(merge.build()?.boxed())
    }
}
