//! The step that holds a scan back until its filters have come, and then drops what cannot match.
//!
//! The filters' bounds go into the Parquet reader, which skips row groups and pages by them. Where
//! very few rows can match, so do the filters, and the other columns are decoded only for those rows.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{BatchCoalescer, filter_record_batch};
use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::physical_plan::FileSource;
use datafusion::datasource::source::{DataSource, DataSourceExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{conjunction, split_conjunction};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use super::FilterSpec;
use super::probe::{InFilter, Probe};
use crate::scan::Scan;
use crate::task::{Clock, Host, OperatorStats, Runner, Wait, naming_files};
use crate::{Expr, Plan};

/// After this the scan starts anyway, and uses the filters from whenever they come.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Skipping rows in the Parquet reader costs more per row than decoding them. It was measured to
/// pay where about one row in a hundred is kept, or fewer.
const SKIPPING_PAYS_BELOW: f64 = 0.015;

/// The scan once its filters have come, and those that the reader does not apply, strongest first.
#[derive(Debug)]
struct Narrowed {
    scan: Plan,
    probes: Vec<Arc<Probe>>,
}

#[derive(Debug)]
pub(crate) struct FilteredScan {
    input: Plan,
    probes: Vec<Arc<Probe>>,
    clock: Arc<Clock>,
    /// The drivers share one, and so one queue of files.
    narrowed: OnceCell<Narrowed>,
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
        let probe =
            |(spec, key): (FilterSpec, Expr)| Arc::new(Probe::new(spec, key, host.filters()));
        let probes = filters.into_iter().map(probe).collect();
        Self { input, probes, clock, narrowed: OnceCell::new(), rows: 0.into(), nanos: 0.into() }
    }

    async fn narrow(&self, context: &TaskContext) -> Result<Narrowed> {
        let all_posted = join_all(self.probes.iter().map(|probe| probe.posted()));
        let _ =
            self.clock.during(Wait::Filters, tokio::time::timeout(LONGEST_WAIT, all_posted)).await;
        let mut ranked: Vec<_> =
            self.probes.iter().map(|p| (p.expected_share(), Arc::clone(p))).collect();
        ranked.sort_by(|(a, _), (b, _)| a.total_cmp(b));
        let (schema, mut terms) = (self.input.schema(), Vec::<Expr>::new());
        // Filters on one column mostly keep the same rows, so only the strongest of them counts.
        let (mut columns, mut kept_share) = (HashSet::new(), 1.0);
        for (share, probe) in &ranked {
            kept_share *= if columns.insert(&probe.key) { *share } else { 1.0 };
            terms.extend(probe.bounds(&schema)?);
        }
        let skips = kept_share < SKIPPING_PAYS_BELOW && columns.len() < schema.fields().len();
        let strong = ranked.iter().filter(|(share, _)| skips && *share < 0.5);
        terms.extend(strong.map(|(_, probe)| InFilter::of(probe)));
        let mut probes: Vec<_> = ranked.into_iter().map(|(_, probe)| probe).collect();

        let scan = Scan::of(&*self.input).filter(|_| !terms.is_empty());
        let options = context.session_config().options();
        let pushed =
            scan.map(|scan| scan.config.try_pushdown_filters(terms, options)).transpose()?;
        let Some(source) = pushed.and_then(|pushed| pushed.updated_node) else {
            return Ok(Narrowed { scan: Arc::clone(&self.input), probes });
        };
        let scan = filters_first(Arc::new(DataSourceExec::new(source)), &mut probes);
        Ok(Narrowed { scan: naming_files(&scan), probes })
    }

    /// Adds the rows of `batch` that may match to `kept`.
    fn filter(&self, mut batch: RecordBatch, kept: &mut BatchCoalescer) -> Result<()> {
        let (start, mut selection) = (Instant::now(), None::<BooleanBuffer>);
        for probe in self.narrowed.get().into_iter().flat_map(|narrowed| &narrowed.probes) {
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

/// Makes the reader apply the filters in `scan`'s predicate, before the rest of it, and takes them
/// out of `probes`.
fn filters_first(scan: Plan, probes: &mut Vec<Arc<Probe>>) -> Plan {
    let Some(parquet) = Scan::of(&*scan) else { return scan };
    let Some(predicate) = parquet.source.filter() else { return scan };
    let (mut first, rest): (Vec<_>, Vec<_>) =
        split_conjunction(&predicate).into_iter().partition(|term| term.is::<InFilter>());
    if first.is_empty() {
        return scan;
    }
    // A key that the scan computes would be computed twice, and perhaps differently.
    first.retain(|term| term.children()[0].is::<Column>());
    let applied: Vec<_> = first.iter().filter_map(|term| term.downcast_ref::<InFilter>()).collect();
    probes.retain(|probe| !applied.iter().any(|term| term.applies(probe)));
    let source = parquet.source.with_predicate(conjunction(first.into_iter().chain(rest).cloned()));
    parquet.with_source(source.with_pushdown_filters(true).with_reorder_filters(false))
}

impl Runner for FilteredScan {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (schema, batch_rows) = (self.input.schema(), context.session_config().batch_size());
        let started = stream::once(async move {
            let scan = &self.narrowed.get_or_try_init(|| self.narrow(&context)).await?.scan;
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
        OperatorStats {
            rows: self.rows.load(Relaxed),
            cpu_ms: self.nanos.load(Relaxed) as f64 / 1e6,
            filters: self.probes.iter().map(|probe| probe.stats()).collect(),
            ..OperatorStats::default()
        }
    }
}
