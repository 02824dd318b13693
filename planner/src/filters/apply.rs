//! The step that holds a scan back until its filters have come, and then drops what cannot match.
//!
//! The filters' bounds go into the Parquet reader, which skips row groups and pages by them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{BatchCoalescer, filter_record_batch};
use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Literal};
use datafusion::physical_plan::filter_pushdown::FilterPushdownPropagation;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{OnceCell, watch};

use super::{FilterSpec, KeyFilter};
use crate::scan::Scan;
use crate::task::{Clock, FilterStats, Host, OperatorStats, Runner, Wait, naming_files};
use crate::{Expr, Plan};

/// After this the scan starts anyway, and uses the filters from whenever they come.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// A filter that removes less than an eighth of this many rows is switched off for a while. Data is
/// often clustered, so it is tried again after sixteen times as many.
const TRIAL_ROWS: u64 = 32 << 10;

#[derive(Debug)]
struct Probe {
    id: usize,
    key: Expr,
    filter: watch::Receiver<Option<Arc<KeyFilter>>>,
    offered: AtomicU64,
    probed: AtomicU64,
    removed: AtomicU64,
    trial_rows: AtomicU64,
    trial_removed: AtomicU64,
    resting_until: AtomicU64,
}

impl Probe {
    fn filter(&self) -> Option<Arc<KeyFilter>> {
        self.filter.borrow().clone()
    }

    /// The rows to keep, or `None` for all.
    fn select(&self, keys: &ArrayRef) -> Result<Option<BooleanBuffer>> {
        let rows = keys.len() as u64;
        let offered = self.offered.fetch_add(rows, Relaxed);
        let Some(filter) = self.filter().filter(|_| offered >= self.resting_until.load(Relaxed))
        else {
            return Ok(None);
        };
        let kept = filter.probe(keys)?;
        let removed = rows - kept.count_set_bits() as u64;
        self.probed.fetch_add(rows, Relaxed);
        self.removed.fetch_add(removed, Relaxed);
        self.trial_removed.fetch_add(removed, Relaxed);
        if self.trial_rows.fetch_add(rows, Relaxed) + rows >= TRIAL_ROWS
            && self.trial_removed.swap(0, Relaxed) * 8 < self.trial_rows.swap(0, Relaxed)
        {
            self.resting_until.store(offered + 16 * TRIAL_ROWS, Relaxed);
        }
        Ok((removed > 0).then_some(kept))
    }
}

#[derive(Debug)]
pub(crate) struct FilteredScan {
    input: Plan,
    probes: Vec<Probe>,
    clock: Arc<Clock>,
    /// The scan with the filters' bounds in it. Its drivers share one, and so one queue of files.
    narrowed: OnceCell<Plan>,
    rows: AtomicU64,
    nanos: AtomicU64,
}

impl FilteredScan {
    pub fn new(
        host: &dyn Host,
        clock: Arc<Clock>,
        input: Plan,
        filters: Vec<(FilterSpec, Expr)>,
    ) -> Self {
        let probe = |(spec, key): (FilterSpec, Expr)| Probe {
            id: spec.id,
            key,
            filter: host.filters().watch(spec.id),
            offered: 0.into(),
            probed: 0.into(),
            removed: 0.into(),
            trial_rows: 0.into(),
            trial_removed: 0.into(),
            resting_until: 0.into(),
        };
        let probes = filters.into_iter().map(probe).collect();
        Self { input, probes, clock, narrowed: OnceCell::new(), rows: 0.into(), nanos: 0.into() }
    }

    async fn narrow(&self, context: &TaskContext) -> Result<Plan> {
        let all_posted = async {
            for probe in &self.probes {
                let _ = probe.filter.clone().wait_for(Option::is_some).await;
            }
        };
        let _ =
            self.clock.during(Wait::Filters, tokio::time::timeout(LONGEST_WAIT, all_posted)).await;
        let (schema, mut terms) = (self.input.schema(), Vec::<Expr>::new());
        for probe in &self.probes {
            let Some((lowest, highest)) = probe.filter().and_then(|filter| filter.bounds()) else {
                continue;
            };
            // With no keys the bounds are out of the type's range, and any empty range will do.
            let (lowest, highest) = if lowest > highest { (1, 0) } else { (lowest, highest) };
            for (operator, bound) in [(Operator::GtEq, lowest), (Operator::LtEq, highest)] {
                let bound = ScalarValue::from(bound).cast_to(&probe.key.data_type(&schema)?)?;
                let bound = Arc::new(Literal::new(bound));
                terms.push(Arc::new(BinaryExpr::new(Arc::clone(&probe.key), operator, bound)));
            }
        }
        let Some(scan) = Scan::of(&*self.input).filter(|_| !terms.is_empty()) else {
            return Ok(Arc::clone(&self.input));
        };
        let FilterPushdownPropagation { updated_node, .. } =
            scan.config.try_pushdown_filters(terms, context.session_config().options())?;
        let narrowed = updated_node.map(|scan| Arc::new(DataSourceExec::new(scan)) as Plan);
        Ok(narrowed.as_ref().map_or(Arc::clone(&self.input), naming_files))
    }

    /// Adds the rows of `batch` that may match to `kept`.
    fn filter(&self, mut batch: RecordBatch, kept: &mut BatchCoalescer) -> Result<()> {
        let (start, mut selection) = (Instant::now(), None::<BooleanBuffer>);
        for probe in &self.probes {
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

impl Runner for FilteredScan {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (schema, batch_rows) = (self.input.schema(), context.session_config().batch_size());
        let started = stream::once(async move {
            let scan = self.narrowed.get_or_try_init(|| self.narrow(&context)).await?;
            let input = scan.execute(partition, context)?.fuse();
            let kept = BatchCoalescer::new(scan.schema(), batch_rows)
                .with_biggest_coalesce_batch_size(Some(batch_rows / 2));
            Ok::<_, DataFusionError>(stream::try_unfold(
                (self, input, kept),
                |(step, mut input, mut kept)| async move {
                    while !kept.has_completed_batch() && !input.is_done() {
                        match input.try_next().await? {
                            Some(batch) => step.filter(batch, &mut kept)?,
                            None => kept.finish_buffered_batch()?,
                        }
                    }
                    Ok::<_, DataFusionError>(
                        kept.next_completed_batch().map(|batch| (batch, (step, input, kept))),
                    )
                },
            ))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, started.try_flatten())))
    }

    fn stats(&self) -> OperatorStats {
        let filter = |probe: &Probe| FilterStats {
            id: probe.id,
            offered_rows: probe.offered.load(Relaxed),
            probed_rows: probe.probed.load(Relaxed),
            removed_rows: probe.removed.load(Relaxed),
        };
        OperatorStats {
            rows: self.rows.load(Relaxed),
            cpu_ms: self.nanos.load(Relaxed) as f64 / 1e6,
            filters: self.probes.iter().map(filter).collect(),
            ..OperatorStats::default()
        }
    }
}
