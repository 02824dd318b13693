//! Parquet scans, and how their files are shared out. Work is split by rewriting a scan's files,
//! never by running some partitions of a shared plan.

use std::sync::Arc;

use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_plan::ExecutionPlan;

use crate::Plan;

/// Drivers take pieces of about this size from one queue, so that they finish together.
const PIECE_BYTES: u64 = 16 << 20;

/// A Parquet scan that promises nothing about which partition a row is in, or in what order.
pub(crate) struct Scan<'a> {
    pub config: &'a FileScanConfig,
    pub source: &'a ParquetSource,
}

impl<'a> Scan<'a> {
    pub fn of(plan: &'a dyn ExecutionPlan) -> Option<Self> {
        let scan = plan.downcast_ref::<DataSourceExec>()?;
        let (config, source) = scan.downcast_to_file_source()?;
        let promises = config.preserve_order
            || !config.output_ordering.is_empty()
            || config.output_partitioning.is_some();
        (!promises).then_some(Self { config, source })
    }

    pub fn files(&self) -> impl Iterator<Item = &'a PartitionedFile> + use<'a> {
        self.config.file_groups.iter().flat_map(FileGroup::iter)
    }

    pub fn bytes(&self) -> u64 {
        self.files().map(|file| range(file).1 - range(file).0).sum()
    }

    pub fn rows(&self) -> Option<usize> {
        self.config.statistics().num_rows.get_value().copied()
    }

    pub fn table(&self) -> Option<String> {
        Some(self.files().next()?.table_reference.as_ref()?.table().to_owned())
    }

    /// The same scan of `files`, in `partitions` partitions of which some may be empty.
    pub fn with_files(&self, files: Vec<PartitionedFile>, partitions: usize) -> Plan {
        let mut groups = vec![Vec::new(); partitions];
        for (index, file) in files.into_iter().enumerate() {
            groups[index % partitions].push(file);
        }
        let mut config = self.config.clone();
        config.file_groups = groups.into_iter().map(FileGroup::new).collect();
        DataSourceExec::from_data_source(config)
    }

    pub fn with_partitions(&self, partitions: usize) -> Plan {
        self.with_files(self.files().cloned().collect(), partitions)
    }

    pub fn with_source(&self, source: ParquetSource) -> Plan {
        let mut config = self.config.clone();
        config.file_source = Arc::new(source);
        DataSourceExec::from_data_source(config)
    }

    /// The part of the scan that falls to `task`. The files are laid end to end and cut into nearly
    /// equal runs of bytes; a row group belongs to the piece that holds its first byte.
    pub fn share(&self, task: usize, tasks: usize) -> Plan {
        let mut files: Vec<_> = self.files().collect();
        files.sort_by_key(|file| (&file.object_meta.location, range(file)));
        let (total, drivers) = (self.bytes(), self.config.file_groups.len().max(1));
        let ends = files.iter().scan(0, |end, file| {
            *end += range(file).1 - range(file).0;
            Some(*end)
        });
        // A cut just after a file's start would hand its first row group, often the whole file, to
        // the task before.
        let boundary = |task: usize| {
            let even = (u128::from(total) * task as u128 / tasks as u128) as u64;
            let nearest = [0].into_iter().chain(ends.clone()).min_by_key(|end| end.abs_diff(even));
            nearest.filter(|end| end.abs_diff(even) <= total / tasks as u64 / 8).unwrap_or(even)
        };
        let (from, to) = (boundary(task), boundary(task + 1));
        let piece_bytes = (to - from).div_ceil(drivers as u64).clamp(256 << 10, PIECE_BYTES);
        let (mut pieces, mut offset) = (Vec::new(), 0);
        for file in files {
            let (start, end) = range(file);
            let within = |position: u64| start + position.saturating_sub(offset).min(end - start);
            let (first, last) = (within(from), within(to));
            let count = (last - first).div_ceil(piece_bytes);
            pieces.extend((0..count).map(|piece| {
                let cut = |piece| first + (last - first) / count * piece;
                let bounds = (cut(piece), if piece + 1 == count { last } else { cut(piece + 1) });
                match bounds == (start, end) {
                    true => file.clone(),
                    false => file.clone().with_range(bounds.0 as i64, bounds.1 as i64),
                }
            }));
            // A file of no bytes is not Parquet, and one task must find that out.
            if start == end && task == 0 {
                pieces.push(file.clone());
            }
            offset += end - start;
        }
        self.with_files(pieces, drivers)
    }
}

fn range(file: &PartitionedFile) -> (u64, u64) {
    let whole = (0, file.object_meta.size);
    file.range.as_ref().map_or(whole, |range| (range.start as u64, range.end as u64))
}
