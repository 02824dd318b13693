//! Rows that a join or a window has put on disk, and can read any number of times.

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder};
use flightx_exchange::SpillStore;
use flightx_exchange::internal::{Appender, Extent, read_pages};
use futures::{StreamExt, stream};

use super::feed::Rows;
use crate::errors::{NoDisk, from_exchange_error};
use crate::turns;

/// Where one operator spills, and its count of that.
#[derive(Clone, Debug)]
pub(crate) struct Disk {
    store: SpillStore,
    operator: &'static str,
    written_bytes: Count,
}

pub(crate) struct DiskWriter {
    disk: Disk,
    appender: Appender,
}

/// The files go with the last clone.
#[derive(Clone, Debug, Default)]
pub(crate) struct OnDisk {
    pub pages: Vec<Extent>,
    pub rows: usize,
}

impl Disk {
    /// `operator` is for errors, as in "a join".
    pub fn new(
        store: &SpillStore,
        operator: &'static str,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Self {
        Self {
            store: store.clone(),
            operator,
            written_bytes: MetricBuilder::new(metrics).spilled_bytes(0),
        }
    }

    pub fn writer(&self) -> DiskWriter {
        DiskWriter { disk: self.clone(), appender: Appender::new(&self.store) }
    }
}

impl DiskWriter {
    /// All of `page`'s buffers are written, so it should be compact.
    pub fn add(&mut self, page: &RecordBatch, to: &mut OnDisk) -> Result<()> {
        let extent = self.appender.append(page).map_err(|cause| self.refused(&cause))?;
        self.disk.written_bytes.add(extent.bytes);
        to.pages.push(extent);
        to.rows += page.num_rows();
        Ok(())
    }

    /// Only after this can the pages be read.
    pub fn flush(&mut self) -> Result<()> {
        self.appender.flush().map_err(|cause| self.refused(&cause))
    }

    fn refused(&self, cause: &std::io::Error) -> DataFusionError {
        std::io::Error::other(NoDisk::new(self.disk.operator, &self.disk.store, cause)).into()
    }
}

impl OnDisk {
    pub fn read(&self) -> Rows {
        stream::iter(self.pages.clone()).then(read_page).boxed()
    }

    pub fn join(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.pages.extend(part.pages);
            all.rows += part.rows;
        }
        all
    }
}

pub(crate) async fn read_page(page: Extent) -> Result<RecordBatch> {
    turns::give_way().await;
    Ok(read_pages(&[page]).map_err(from_exchange_error)?.swap_remove(0))
}
