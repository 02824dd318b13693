//! Delta Lake tables. `delta_kernel` replays the log, and flightx reads the data files like any Parquet.
//!
//! Opening a version lists its files, and touches none of them. A scan then asks the kernel which files its
//! filters rule out (`skipping`), and reads the deletion vectors of the others, for their splits to carry.

mod columns;
mod engine;
mod skipping;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::{ColumnStatistics, Result, plan_datafusion_err, plan_err};
use datafusion::logical_expr::Expr;
use delta_kernel::scan::state::{DvInfo, ScanFile};
use delta_kernel::{Engine, KernelError, PredicateRef, SnapshotRef};
use object_store::ObjectMeta;

use self::columns::Columns;
use self::engine::Kernel;
use crate::access::Access;
use crate::facts::{Cuts, FileFacts, Reading};
use crate::file::{Store, blocking};
use crate::listing::{self, Entry};
use crate::location::Location;
use crate::renames::Renames;
use crate::snapshot::{DataFile, Snapshot};
use crate::statistics;
use crate::table_formats::DELTA_LOG;

/// Without its footer, a file is cut blindly, and smaller parts would often hold no row group.
const LEAST_SPLIT_BYTES: u64 = 4 << 20;
/// Only the estimate for a file without statistics depends on it.
const USUAL_ROW_BYTES: u64 = 50;

#[derive(Debug)]
pub(crate) struct Version {
    log: SnapshotRef,
    pub renames: Renames,
    /// By a file's path in the log: its deletion vector, and its rows with the deleted ones.
    deletions: HashMap<String, (DvInfo, u64)>,
}

/// The files of the log. While they stay the same, so does the table.
pub(crate) async fn list_log(
    store: &Store,
    access: &Access,
    table: &Location,
) -> Result<Vec<Entry>> {
    let written = &table.written;
    access.check_read(table)?;
    if !table.glob.is_empty() {
        return plan_err!("a Delta Lake table is one folder, and '{written}' is a glob");
    }
    let log = Location {
        root: table.root.join(DELTA_LOG),
        written: format!("{}/{DELTA_LOG}/", written.trim_end_matches('/')),
        ..table.clone()
    };
    let no_log =
        || plan_datafusion_err!("'{written}' is not a Delta Lake table: it has no {DELTA_LOG}");
    if store.is_disk() && !access.check_read(&log)?.is_dir() {
        return Err(no_log());
    }
    let entries = listing::list(&store.objects, access, &log, false).await?.entries;
    Some(entries).filter(|entries| !entries.is_empty()).ok_or_else(no_log)
}

/// Without a `number`, the latest version.
pub(crate) async fn open(
    store: &Store,
    access: &Access,
    table: &Location,
    number: Option<u64>,
) -> Result<(Arc<Version>, Snapshot)> {
    let kernel = Kernel::new(store, access, table)?;
    blocking(move || {
        let builder = delta_kernel::Snapshot::builder_for(kernel.root.as_str());
        let builder =
            number.into_iter().fold(builder, |builder, number| builder.at_version(number));
        let log = builder.build(&kernel).map_err(|error| match (number, error) {
            (Some(number), KernelError::MissingVersion(_)) => {
                kernel.wrong(&format!("its log has no version {number}"))
            }
            (_, error) => kernel.failed(error),
        })?;
        let columns = Columns::of(&log).map_err(|error| kernel.failed(error))?;
        let mut deletions = HashMap::new();
        let mut files = Vec::new();
        for file in files_of(&kernel, &log, None)? {
            files.push(data_file(&kernel, &columns, &file)?);
            if let (true, Some(stats)) = (file.dv_info.has_vector(), file.stats) {
                deletions.insert(file.path, (file.dv_info, stats.num_records));
            }
        }
        files.sort_by(|a, b| a.entry.relative.cmp(&b.entry.relative));
        let version = Version { log, renames: columns.renames.clone(), deletions };
        Ok((Arc::new(version), columns.snapshot(files)?))
    })
    .await
}

fn files_of(
    kernel: &Kernel,
    log: &SnapshotRef,
    filter: Option<PredicateRef>,
) -> Result<Vec<ScanFile>> {
    let replay = || {
        let scan = Arc::clone(log).scan_builder().with_predicate(filter).build()?;
        let mut batches = scan.scan_metadata(kernel as &dyn Engine)?;
        batches.try_fold(Vec::new(), |files, batch| batch?.visit_scan_files(files, Vec::push))
    };
    replay().map_err(|error| kernel.failed(error))
}

fn data_file(kernel: &Kernel, columns: &Columns, file: &ScanFile) -> Result<DataFile> {
    let size = file.size.max(0) as u64;
    let deleted = file.dv_info.cardinality().map_err(|error| kernel.failed(error))?;
    let rows = match (&file.stats, deleted) {
        (Some(stats), deleted) => stats.num_records.saturating_sub(deleted.unwrap_or(0)),
        (None, None) => size.div_ceil(USUAL_ROW_BYTES),
        (None, Some(_)) => {
            return Err(kernel
                .wrong(&format!("'{}' has a deletion vector, but no count of rows", file.path)));
        }
    } as usize;
    let key_values =
        columns.key_values(&file.partition_values).map_err(|error| kernel.failed(error))?;
    let unknown = ColumnStatistics::new_unknown();
    let stored = columns
        .stored
        .fields()
        .iter()
        .map(|field| statistics::converted(&unknown, field.data_type(), rows));
    let keys = key_values.iter().map(|value| statistics::constant(value, rows));
    let statistics = statistics::of_columns(rows, stored.chain(keys).collect());
    let meta = ObjectMeta {
        location: kernel.path_of(&file.path)?,
        last_modified: Default::default(),
        size,
        e_tag: None,
        version: None,
    };
    Ok(DataFile {
        entry: Entry { relative: file.path.clone(), meta },
        facts: facts(Reading::AllRows),
        key_values,
        statistics: Arc::new(if file.stats.is_some() {
            statistics
        } else {
            statistics.to_inexact()
        }),
    })
}

fn facts(reading: Reading) -> Arc<FileFacts> {
    Arc::new(FileFacts {
        checksum: None,
        cuts: Cuts::Anywhere { least_bytes: LEAST_SPLIT_BYTES },
        reading,
    })
}

impl Version {
    /// Those of `files` that may hold rows for `filters`, each checked against `access`, and with its deleted rows.
    pub async fn files_to_read(
        self: &Arc<Self>,
        store: &Store,
        access: &Access,
        table: &Location,
        files: Vec<&DataFile>,
        filters: &[Expr],
    ) -> Result<Vec<DataFile>> {
        let kernel = Kernel::new(store, access, table)?;
        let mut files: Vec<_> = files.into_iter().cloned().collect();
        let filter = skipping::predicate(filters, &self.log).filter(|_| !files.is_empty());
        let version = Arc::clone(self);
        blocking(move || {
            if let Some(filter) = filter {
                let kept = files_of(&kernel, &version.log, Some(Arc::new(filter)))?;
                let kept: HashSet<_> = kept.into_iter().map(|file| file.path).collect();
                files.retain(|file| kept.contains(&file.entry.relative));
            }
            for file in &mut files {
                file.entry.meta.location = kernel.allowed(&file.entry.meta.location)?;
                if let Some((vector, rows)) = version.deletions.get(&file.entry.relative) {
                    let deleted = vector
                        .get_row_indexes(&kernel, &kernel.root)
                        .map_err(|error| kernel.failed(error))?;
                    let runs = runs(deleted.unwrap_or_default(), *rows);
                    let beyond = || {
                        kernel.wrong(&format!(
                            "a deletion vector does not fit '{}'",
                            file.entry.relative
                        ))
                    };
                    file.facts = facts(Reading::Runs(runs.ok_or_else(beyond)?));
                }
            }
            Ok(files)
        })
        .await
    }
}

/// Counts of kept and of deleted rows in turns, unless a deleted row lies beyond the end.
fn runs(mut deleted: Vec<u64>, rows: u64) -> Option<Vec<usize>> {
    deleted.sort_unstable();
    let mut runs = Vec::new();
    let mut next = 0;
    for run in deleted.chunk_by(|row, after| after - row == 1) {
        runs.extend([run[0].checked_sub(next)? as usize, run.len()]);
        next = run[0].checked_add(run.len() as u64)?;
    }
    runs.push(rows.checked_sub(next)? as usize);
    Some(runs)
}
