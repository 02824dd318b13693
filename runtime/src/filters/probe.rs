//! One filter as one scan uses it: on batches, or as a predicate inside the Parquet reader.
//!
//! A [`Probe`] lets every row through until its filter arrives. It counts what it removes, and rests
//! while that is too little to pay for the probing.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::{Result, ScalarValue, internal_datafusion_err};
use datafusion::logical_expr::{ColumnarValue, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Literal};
use flightx_planner::plan::{Expr, FilterSpec, FilterStats};
use tokio::sync::watch;

use super::board::FilterBoard;
use super::key_filter::KeyFilter;

/// A filter that removes less than an eighth of this many rows is switched off for a while. Data is
/// often clustered, so it is tried again after sixteen times as many.
const SAMPLE_ROWS: u64 = 32 << 10;

#[derive(Debug)]
pub(crate) struct Probe {
    pub key: Expr,
    spec: FilterSpec,
    filter: watch::Receiver<Option<Arc<KeyFilter>>>,
    rows: RowCounts,
}

#[derive(Debug, Default)]
struct RowCounts {
    offered: AtomicU64,
    probed: AtomicU64,
    removed: AtomicU64,
    in_sample: AtomicU64,
    removed_in_sample: AtomicU64,
    resting_until: AtomicU64,
}

impl Probe {
    pub fn new(spec: FilterSpec, key: Expr, board: &FilterBoard) -> Self {
        Self { key, spec, filter: board.watch(spec.id), rows: RowCounts::default() }
    }

    pub async fn posted(&self) {
        let _ = self.filter.clone().wait_for(Option::is_some).await;
    }

    pub fn has_arrived(&self) -> bool {
        self.filter.borrow().is_some()
    }

    fn filter(&self) -> Option<Arc<KeyFilter>> {
        self.filter.borrow().clone()
    }

    /// The share of the scan's rows that it is likely to keep.
    pub fn expected_share(&self) -> f64 {
        let keys = self.filter().and_then(|filter| filter.distinct_keys());
        keys.map_or(1.0, |keys| (keys as f64 / self.spec.key_values.max(1) as f64).min(1.0))
    }

    /// Comparisons of the key with the lowest and the highest that can match.
    pub fn bounds(&self, schema: &Schema) -> Result<Vec<Expr>> {
        let Some((lowest, highest)) = self.filter().and_then(|filter| filter.bounds()) else {
            return Ok(Vec::new());
        };
        // With no keys the bounds are out of the type's range, and any empty range will do.
        let (lowest, highest) = if lowest > highest { (1, 0) } else { (lowest, highest) };
        let compare = |(operator, bound): (Operator, i64)| {
            let bound =
                Literal::new(ScalarValue::from(bound).cast_to(&self.key.data_type(schema)?)?);
            Ok(Arc::new(BinaryExpr::new(Arc::clone(&self.key), operator, Arc::new(bound))) as Expr)
        };
        [(Operator::GtEq, lowest), (Operator::LtEq, highest)].into_iter().map(compare).collect()
    }

    /// The rows to keep, or `None` for all.
    pub fn select(&self, keys: &ArrayRef) -> Result<Option<BooleanBuffer>> {
        let rows = &self.rows;
        let count = keys.len() as u64;
        let offered = rows.offered.fetch_add(count, Relaxed);
        let Some(filter) = self.filter().filter(|_| offered >= rows.resting_until.load(Relaxed))
        else {
            return Ok(None);
        };
        let kept = filter.probe(keys)?;
        let removed = count - kept.count_set_bits() as u64;
        rows.probed.fetch_add(count, Relaxed);
        rows.removed.fetch_add(removed, Relaxed);
        rows.removed_in_sample.fetch_add(removed, Relaxed);
        if rows.in_sample.fetch_add(count, Relaxed) + count >= SAMPLE_ROWS
            && rows.removed_in_sample.swap(0, Relaxed) * 8 < rows.in_sample.swap(0, Relaxed)
        {
            rows.resting_until.store(offered + 16 * SAMPLE_ROWS, Relaxed);
        }
        Ok((removed > 0).then_some(kept))
    }

    pub fn stats(&self) -> FilterStats {
        FilterStats {
            id: self.spec.id,
            offered_rows: self.rows.offered.load(Relaxed),
            probed_rows: self.rows.probed.load(Relaxed),
            removed_rows: self.rows.removed.load(Relaxed),
        }
    }
}

/// Whether a key may be in a filter. The reader rewrites the key for each file's schema.
#[derive(Debug)]
pub(crate) struct InFilter {
    key: Expr,
    probe: Arc<Probe>,
}

impl InFilter {
    pub fn of(probe: &Arc<Probe>) -> Expr {
        Arc::new(Self { key: Arc::clone(&probe.key), probe: Arc::clone(probe) })
    }

    pub fn applies(&self, probe: &Arc<Probe>) -> bool {
        Arc::ptr_eq(&self.probe, probe)
    }
}

impl PartialEq for InFilter {
    fn eq(&self, other: &Self) -> bool {
        self.applies(&other.probe) && *self.key == *other.key
    }
}

impl Eq for InFilter {}

impl Hash for InFilter {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.probe.spec.id, &self.key).hash(state);
    }
}

impl fmt::Display for InFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in #{}", self.key, self.probe.spec.id)
    }
}

impl PhysicalExpr for InFilter {
    fn data_type(&self, _: &Schema) -> Result<DataType> {
        Ok(DataType::Boolean)
    }

    fn nullable(&self, _: &Schema) -> Result<bool> {
        Ok(false)
    }

    fn evaluate(&self, batch: &RecordBatch) -> Result<ColumnarValue> {
        let kept = self.probe.select(&self.key.evaluate(batch)?.into_array(batch.num_rows())?)?;
        let kept = kept.unwrap_or_else(|| BooleanBuffer::new_set(batch.num_rows()));
        Ok(ColumnarValue::Array(Arc::new(BooleanArray::new(kept, None))))
    }

    fn children(&self) -> Vec<&Expr> {
        vec![&self.key]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Expr>) -> Result<Expr> {
        let key = children.pop().ok_or_else(|| internal_datafusion_err!("a filter has no key"))?;
        Ok(Arc::new(Self { key, probe: Arc::clone(&self.probe) }))
    }

    fn fmt_sql(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
