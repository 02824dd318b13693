//! Holds a scan back until its runtime filters have come, and then drops the rows that cannot match.
//!
//! The filters' bounds go into the Parquet reader, which skips files, row groups and pages by them.
//! Where very few rows can match, so do the filters themselves, and the other columns are decoded only
//! for those rows. The remaining filters are applied to the batches. This is decided anew for each
//! split, so a filter that comes late still prunes the splits that are left.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{BatchCoalescer, filter_record_batch};
use datafusion::common::Result;
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource, ParquetSource};
use datafusion::datasource::source::DataSource;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{conjunction, split_conjunction};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_planner::plan::{Expr, FilterSpec, OperatorStats, Runner};
use flightx_tables::ready_to_read;
use futures::future::join_all;
use futures::stream;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::table_scan::{ScanDriver, TableScan};
use crate::clock::Wait;
use crate::filters::{InFilter, Probe};
use crate::resources::TaskResources;

/// Skipping rows in the Parquet reader costs more per row than decoding them. It was measured to
/// pay where about one row in a hundred is kept, or fewer.
const SKIPPING_PAYS_BELOW: f64 = 0.015;

#[derive(Debug)]
pub(crate) struct RuntimeFilter {
    resources: Arc<TaskResources>,
    scan: Arc<TableScan>,
    probes: Vec<Arc<Probe>>,
    /// Set once the filters have come, or have been waited for long enough.
    has_waited: OnceCell<()>,
    /// The drivers share it for as long as no further filter arrives.
    latest: Mutex<Option<Arc<Narrowed>>>,
    rows: AtomicU64,
    nanos: AtomicU64,
}

/// How to read a split with the filters that had come at one moment.
#[derive(Debug)]
struct Narrowed {
    arrived_filters: usize,
    config: Arc<FileScanConfig>,
    /// Those that the reader does not apply, strongest first.
    probes: Vec<Arc<Probe>>,
}

impl RuntimeFilter {
    pub fn new(
        resources: &Arc<TaskResources>,
        scan: Arc<TableScan>,
        filters: Vec<(FilterSpec, Expr)>,
    ) -> Self {
        let probe = |(spec, key)| Arc::new(Probe::new(spec, key, &resources.setup.filters));
        Self {
            resources: Arc::clone(resources),
            scan,
            probes: filters.into_iter().map(probe).collect(),
            has_waited: OnceCell::new(),
            latest: Mutex::default(),
            rows: AtomicU64::new(0),
            nanos: AtomicU64::new(0),
        }
    }

    async fn wait_for_filters(&self) {
        let all_posted = join_all(self.probes.iter().map(|probe| probe.posted()));
        let waited = tokio::time::timeout(self.resources.setup.filter_wait, all_posted);
        let _ = self.resources.clock.during(Wait::Filters, waited).await;
    }

    fn narrowed(&self, context: &TaskContext) -> Result<Arc<Narrowed>> {
        let arrived_filters = self.probes.iter().filter(|probe| probe.has_arrived()).count();
        let mut latest = self.latest.lock();
        if let Some(known) = latest.as_ref().filter(|it| it.arrived_filters >= arrived_filters) {
            return Ok(Arc::clone(known));
        }
        let mut ranked: Vec<_> =
            self.probes.iter().map(|probe| (probe.expected_share(), Arc::clone(probe))).collect();
        ranked.sort_by(|(a, _), (b, _)| a.total_cmp(b));
        let terms = self.terms_for_reader(&ranked)?;
        let mut probes = ranked.into_iter().map(|(_, probe)| probe).collect();
        let config = self.push_down(terms, &mut probes, context)?;
        Ok(Arc::clone(latest.insert(Arc::new(Narrowed { arrived_filters, config, probes }))))
    }

    /// `ranked` has each probe after the share of the rows that it is expected to keep.
    fn terms_for_reader(&self, ranked: &[(f64, Arc<Probe>)]) -> Result<Vec<Expr>> {
        let schema = &self.scan.schema;
        let mut terms = Vec::new();
        let mut columns = HashSet::new();
        let mut kept_share = 1.0;
        for (share, probe) in ranked {
            // Filters on one column mostly keep the same rows, so only the strongest of them counts.
            if columns.insert(&probe.key) {
                kept_share *= share;
            }
            terms.extend(probe.bounds(schema)?);
        }
        if kept_share < SKIPPING_PAYS_BELOW && columns.len() < schema.fields().len() {
            let strong = ranked.iter().filter(|(share, _)| *share < 0.5);
            terms.extend(strong.map(|(_, probe)| InFilter::of(probe)));
        }
        Ok(terms)
    }

    /// The scan with `terms` in its predicate. The probes that it then applies leave `probes`.
    fn push_down(
        &self,
        terms: Vec<Expr>,
        probes: &mut Vec<Arc<Probe>>,
        context: &TaskContext,
    ) -> Result<Arc<FileScanConfig>> {
        let plain = &self.scan.config;
        if terms.is_empty() {
            return Ok(Arc::clone(plain));
        }
        let options = context.session_config().options();
        let pushed = plain.try_pushdown_filters(terms, options)?.updated_node;
        let Some(config) = pushed.as_ref().and_then(|it| it.downcast_ref::<FileScanConfig>())
        else {
            return Ok(Arc::clone(plain));
        };
        let config = filters_first(config.clone(), probes);
        Ok(Arc::new(ready_to_read(config, context, self.resources.setup.query_began)?))
    }

    /// Adds the rows of `batch` that pass `probes` to `kept`.
    fn filter(
        &self,
        probes: &[Arc<Probe>],
        mut batch: RecordBatch,
        kept: &mut BatchCoalescer,
    ) -> Result<()> {
        let start = Instant::now();
        let mut selection = None::<BooleanBuffer>;
        for probe in probes {
            // Where few rows are left, copying them costs less than probing them all again.
            if let Some(few) = selection.take_if(|rows| rows.count_set_bits() * 8 < rows.len()) {
                batch = filter_record_batch(&batch, &BooleanArray::new(few, None))?;
            }
            let keys = probe.key.evaluate(&batch)?.into_array(batch.num_rows())?;
            selection = match (selection, probe.select(&keys)?) {
                (Some(before), Some(now)) => Some(&before & &now),
                (before, now) => before.or(now),
            };
        }
        let rows = selection.as_ref().map_or(batch.num_rows(), BooleanBuffer::count_set_bits);
        match selection {
            Some(rows) => kept.push_batch_with_filter(batch, &BooleanArray::new(rows, None))?,
            None => kept.push_batch(batch)?,
        }
        self.rows.fetch_add(rows as u64, Relaxed);
        self.nanos.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        Ok(())
    }
}

/// Makes the reader apply the filters in the scan's predicate, before the rest of it, and takes them
/// out of `probes`.
fn filters_first(mut config: FileScanConfig, probes: &mut Vec<Arc<Probe>>) -> FileScanConfig {
    let Some(source) = config.file_source.downcast_ref::<ParquetSource>() else { return config };
    let Some(predicate) = source.filter() else { return config };
    let (mut first, rest): (Vec<_>, Vec<_>) =
        split_conjunction(&predicate).into_iter().partition(|term| term.is::<InFilter>());
    if first.is_empty() {
        return config;
    }
    // A key that the scan computes would be computed twice, and perhaps differently.
    first.retain(|term| term.children()[0].is::<Column>());
    let applied: Vec<_> = first.iter().filter_map(|term| term.downcast_ref::<InFilter>()).collect();
    probes.retain(|probe| !applied.iter().any(|term| term.applies(probe)));
    let source = source.with_predicate(conjunction(first.into_iter().chain(rest).cloned()));
    config.file_source = Arc::new(source.with_pushdown_filters(true).with_reorder_filters(false));
    config
}

/// One driver's way through the filtered scan.
struct FilterDriver {
    filter: Arc<RuntimeFilter>,
    context: Arc<TaskContext>,
    /// `None` once it has ended.
    scan: Option<ScanDriver>,
    /// What the reader of the current split leaves to be done.
    probes: Vec<Arc<Probe>>,
    kept: BatchCoalescer,
}

impl FilterDriver {
    async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        self.filter.has_waited.get_or_init(|| self.filter.wait_for_filters()).await;
        while let Some(scan) = self.scan.as_mut().filter(|_| !self.kept.has_completed_batch()) {
            let config = || {
                let narrowed = self.filter.narrowed(&self.context)?;
                self.probes.clone_from(&narrowed.probes);
                Ok(Arc::clone(&narrowed.config))
            };
            match scan.next_batch(config).await? {
                Some(batch) => self.filter.filter(&self.probes, batch, &mut self.kept)?,
                None => {
                    self.scan = None;
                    self.kept.finish_buffered_batch()?;
                }
            }
        }
        Ok(self.kept.next_completed_batch())
    }
}

impl Runner for RuntimeFilter {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let schema = Arc::clone(&self.scan.schema);
        let batch_rows = self.resources.batch_rows;
        let kept = BatchCoalescer::new(Arc::clone(&schema), batch_rows)
            .with_biggest_coalesce_batch_size(Some(batch_rows / 2));
        let scan = ScanDriver::new(Arc::clone(&self.scan), partition, Arc::clone(&context));
        let driver =
            FilterDriver { filter: self, context, scan: Some(scan), probes: Vec::new(), kept };
        let batches = stream::try_unfold(driver, |mut driver| async move {
            Ok(driver.next_batch().await?.map(|batch| (batch, driver)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches)))
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats {
            rows: self.rows.load(Relaxed),
            cpu_ms: self.nanos.load(Relaxed) as f64 / 1e6,
            filters: self.probes.iter().map(|probe| probe.stats()).collect(),
            ..OperatorStats::default()
        }
    }
}
