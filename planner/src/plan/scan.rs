//! A view of DataFusion's scan of files, and how its files are cut into splits.
//!
//! Work is shared by handing out splits, never by running some partitions of a shared plan. A scan
//! that promises an order is not a [`Scan`]: it keeps its files, and runs on the coordinator.

use datafusion::common::Result;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::ExecutionPlan;
use flightx_tables::Split;

use super::Plan;

/// Splits are cut to about this size, so that drivers finish together.
pub const LARGEST_SPLIT_BYTES: u64 = 16 << 20;
/// Files seldom divide evenly among the drivers. With several splits each, one more matters little.
const SPLITS_PER_DRIVER: u64 = 4;
/// From this size on, opening a split costs little beside reading it.
const CHEAP_SPLIT_BYTES: u64 = 4 << 20;
/// A file is cut smaller than this only to give every task a part.
const SMALL_SPLIT_BYTES: u64 = 256 << 10;

/// A scan of files that promises nothing about which partition a row is in, or in what order.
pub struct Scan<'a> {
    pub config: &'a FileScanConfig,
}

impl<'a> Scan<'a> {
    pub fn of(plan: &'a dyn ExecutionPlan) -> Option<Self> {
        let scan = plan.downcast_ref::<DataSourceExec>()?;
        let config: &FileScanConfig = scan.data_source().downcast_ref()?;
        let promises = config.preserve_order
            || !config.output_ordering.is_empty()
            || config.output_partitioning.is_some();
        (!promises).then_some(Self { config })
    }

    pub fn files(&self) -> impl Iterator<Item = &'a PartitionedFile> + use<'a> {
        self.config.file_groups.iter().flat_map(FileGroup::iter)
    }

    pub fn bytes(&self) -> u64 {
        self.files().map(PartitionedFile::effective_size).sum()
    }

    pub fn rows(&self) -> Option<usize> {
        self.config.statistics().num_rows.get_value().copied()
    }

    pub fn table(&self) -> Option<String> {
        Some(self.files().next()?.table_reference.as_ref()?.table().to_owned())
    }

    /// The same scan in `partitions` partitions, of which some may be empty.
    pub fn with_partitions(&self, partitions: usize) -> Plan {
        let mut groups = vec![Vec::new(); partitions];
        for (index, file) in self.files().enumerate() {
            groups[index % partitions].push(file.clone());
        }
        let mut config = self.config.clone();
        config.file_groups = groups.into_iter().map(FileGroup::new).collect();
        DataSourceExec::from_data_source(config)
    }

    /// All that a task needs to read the scan's splits.
    pub fn without_files(&self) -> FileScanConfig {
        let mut config = self.config.clone();
        config.file_groups.fill(FileGroup::default());
        config
    }

    /// The scan's splits, for `tasks` tasks to share. The first are those that a TopN wants first.
    pub fn splits(&self, tasks: usize) -> Result<Vec<Split>> {
        let task_bytes = self.bytes().div_ceil(tasks as u64);
        let driver_bytes = task_bytes.div_ceil(self.config.file_groups.len().max(1) as u64);
        let even_bytes =
            (driver_bytes / SPLITS_PER_DRIVER).max(CHEAP_SPLIT_BYTES).min(driver_bytes);
        let split_bytes = even_bytes.clamp(SMALL_SPLIT_BYTES, LARGEST_SPLIT_BYTES).min(task_bytes);
        let mut files: Vec<_> = self.files().cloned().collect();
        files.sort_by(|a, b| a.path().cmp(b.path()));
        let mut splits = Vec::new();
        for file in self.config.file_source.reorder_files(files) {
            splits.extend(Split::cut(&file, split_bytes)?);
        }
        Ok(splits)
    }
}
