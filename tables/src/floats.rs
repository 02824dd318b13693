//! Keeps a scan from skipping rows that hold NaN or a zero of the other sign.
//!
//! Parquet's bounds leave out NaN, which SQL sorts above every number. Its Bloom filters tell -0.0
//! from 0.0, which SQL does not. Neither matters to a filter that such a row fails anyway, like
//! `v = 5` or `v BETWEEN 1 AND 2`. So each scan tries its filter on NaN and on zero, and `reader` hands
//! DataFusion a footer without the parts that would mislead this one filter.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator;
use datafusion::parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use datafusion::parquet::file::statistics::Statistics;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, InListExpr, IsNullExpr, Literal};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr_common::physical_expr::is_volatile;

use crate::repair::{edit_chunks, without_bounds};

type Expr = Arc<dyn PhysicalExpr>;

/// The float columns of which a scan must not believe all that a footer says.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Doubts {
    /// Those whose upper bounds may hide a NaN that the scan wants.
    upper_bounds: Vec<String>,
    /// Those whose Bloom filters may hide a zero that it wants.
    bloom_filters: Vec<String>,
}

impl Doubts {
    /// For a scan whose filter is not known yet.
    pub fn of_any_filter(stored: &Schema) -> Self {
        let names: Vec<_> = floats(stored).map(|field| field.name().clone()).collect();
        Self { upper_bounds: names.clone(), bloom_filters: names }
    }

    /// `is_only_filter` says that no operator above the scan applies `filter` again. The scan then
    /// also passes whole row groups on the word of their bounds, NaN and all.
    pub fn of_filter(filter: &Expr, stored: &Schema, is_only_filter: bool) -> Self {
        let mut doubts = Self::default();
        for field in floats(stored).filter(|field| mentions(filter, field)) {
            if is_only_filter || may_want(filter, field, f64::NAN) {
                doubts.upper_bounds.push(field.name().clone());
            }
            if may_want(filter, field, 0.0) {
                doubts.bloom_filters.push(field.name().clone());
            }
        }
        doubts
    }

    /// `footer` must not hold its page index yet.
    pub fn apply(&self, footer: ParquetMetaData) -> Result<ParquetMetaData> {
        edit_chunks(footer, |chunk| self.apply_to_chunk(chunk))
    }

    fn apply_to_chunk(&self, chunk: &ColumnChunkMetaData) -> Result<Option<ColumnChunkMetaData>> {
        let [name] = chunk.column_path().parts() else { return Ok(None) };
        let has_no_nan = chunk.statistics().and_then(Statistics::nan_count_opt) == Some(0);
        let doubts_bounds = self.upper_bounds.contains(name) && !has_no_nan;
        let doubts_bloom_filter = self.bloom_filters.contains(name);
        if !doubts_bounds && !doubts_bloom_filter {
            return Ok(None);
        }
        let mut builder = chunk.clone().into_builder();
        if doubts_bounds {
            builder = builder.set_column_index_offset(None).set_column_index_length(None);
            if let Some(statistics) = chunk.statistics() {
                builder = builder.set_statistics(reaching_nan(statistics));
            }
        }
        if doubts_bloom_filter {
            builder = builder.set_bloom_filter_offset(None).set_bloom_filter_length(None);
        }
        Ok(Some(builder.build()?))
    }
}

fn floats(schema: &Schema) -> impl Iterator<Item = &FieldRef> {
    schema.fields().iter().filter(|field| field.data_type().is_floating())
}

/// The lower bound still holds. A file may also store as integers what the table has as floats.
fn reaching_nan(statistics: &Statistics) -> Statistics {
    let distinct = statistics.distinct_count_opt();
    let nulls = statistics.null_count_opt();
    match statistics {
        Statistics::Float(it) => {
            Statistics::float(it.min_opt().copied(), Some(f32::NAN), distinct, nulls, false)
        }
        Statistics::Double(it) => {
            Statistics::double(it.min_opt().copied(), Some(f64::NAN), distinct, nulls, false)
        }
        // Half floats.
        Statistics::FixedLenByteArray(_) => without_bounds(statistics),
        other => other.clone(),
    }
}

fn mentions(expr: &Expr, field: &FieldRef) -> bool {
    collect_columns(expr).iter().any(|column| column.name() == field.name())
}

/// The two sides of an AND or an OR, and which it is.
fn connective(expr: &Expr) -> Option<(&Expr, Operator, &Expr)> {
    let binary = expr.downcast_ref::<BinaryExpr>()?;
    let is_connective = matches!(binary.op(), Operator::And | Operator::Or);
    is_connective.then(|| (binary.left(), *binary.op(), binary.right()))
}

/// Whether a row might pass `filter` by having `value` in `field`.
fn may_want(filter: &Expr, field: &FieldRef, value: f64) -> bool {
    if !mentions(filter, field) || rejects(filter, field, value) {
        return false;
    }
    match connective(filter) {
        Some((left, _, right)) => may_want(left, field, value) || may_want(right, field, value),
        None => true,
    }
}

/// Whether every row with `value` in `field` is sure to fail `filter`.
fn rejects(filter: &Expr, field: &FieldRef, value: f64) -> bool {
    match connective(filter) {
        Some((left, Operator::And, right)) => {
            rejects(left, field, value) || rejects(right, field, value)
        }
        Some((left, _, right)) => rejects(left, field, value) && rejects(right, field, value),
        None => is_test_of(filter, field) && matches!(passes(filter, field, value), Ok(false)),
    }
}

/// Whether `filter` depends on `field` alone. That of a TopN, for one, changes while the scan runs.
fn is_test_of(filter: &Expr, field: &FieldRef) -> bool {
    let is_test =
        filter.is::<BinaryExpr>() || filter.is::<InListExpr>() || filter.is::<IsNullExpr>();
    let is_own = |column: &Column| column.name() == field.name();
    is_test && !is_volatile(filter) && collect_columns(filter).iter().all(is_own)
}

fn passes(filter: &Expr, field: &FieldRef, value: f64) -> Result<bool> {
    let value = ScalarValue::from(value).cast_to(field.data_type())?;
    let row = RecordBatch::try_from_iter([(field.name(), value.to_array()?)])?;
    let with_value = Arc::clone(filter).transform_up(|expr| {
        Ok(match expr.is::<Column>() {
            true => Transformed::yes(Arc::new(Literal::new(value.clone())) as Expr),
            false => Transformed::no(expr),
        })
    });
    let outcome = with_value.data()?.evaluate(&row)?.into_array(1)?;
    Ok(outcome.as_boolean_opt().is_none_or(|outcome| outcome.true_count() > 0))
}
