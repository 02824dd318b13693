//! Has a scan decode its other columns only for the rows that pass, where few do.
//!
//! The Parquet reader then applies the scan's own predicate, which otherwise only prunes. Skipping a row costs
//! more than decoding a narrow one, so this needs a very rare match, or else wide rows. The filter above stays.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::{FileSource, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use super::estimate::{Estimator, selectivity};
use super::failures::can_fail;
use crate::plan::{Plan, Scan, Settings};

const VERY_RARE: f64 = 0.005;
/// What an equality of unknown columns is guessed to pass.
const RARE: f64 = 0.1;
/// A row is wide if it has this many times the bytes of the columns that decide.
const WIDE: f64 = 3.0;
/// A few numbers are decoded faster than they are skipped.
const WIDE_BYTES: f64 = 64.0;
const LEAST_ROWS: usize = 50_000;

pub(super) fn decode_late(plan: Plan, settings: &Settings) -> Result<Plan> {
    let mut estimator = Estimator::default();
    let mut rewrite = |node: Plan| {
        let is_top_n = node.is::<SortExec>() && node.fetch().is_some();
        let Some(input) = node.children().pop().filter(|_| is_top_n || node.is::<FilterExec>())
        else {
            return Ok(Transformed::no(node));
        };
        let Some(scan) = Scan::of(&**input).filter(|scan| {
            scan.rows().is_some_and(|rows| rows >= LEAST_ROWS || settings.spreads_always())
        }) else {
            return Ok(Transformed::no(node));
        };
        let source = scan.config.file_source.downcast_ref::<ParquetSource>();
        let Some((source, predicate)) = source.and_then(|it| Some((it, it.filter()?))) else {
            return Ok(Transformed::no(node));
        };
        let rows = estimator.of(input);
        let share = match node.downcast_ref::<FilterExec>() {
            Some(filter) => selectivity(filter.predicate(), &rows),
            None if predicate.exists(|part| Ok(part.is::<DynamicFilterPhysicalExpr>()))? => {
                node.fetch().unwrap_or(0) as f64 * 20.0 / rows.rows
            }
            None => 1.0,
        };
        let deciding = match node.downcast_ref::<FilterExec>() {
            Some(filter) => collect_columns(filter.predicate()),
            None => node
                .downcast_ref::<SortExec>()
                .iter()
                .flat_map(|sort| sort.expr())
                .flat_map(|key| collect_columns(&key.expr))
                .collect(),
        };
        let deciding_bytes: f64 =
            deciding.iter().map(|column| rows.columns[column.index()].row_bytes).sum();
        let width = rows.bytes() / rows.rows / deciding_bytes.max(1.0);
        let is_wide = width >= WIDE && rows.bytes() / rows.rows >= WIDE_BYTES;
        let pays = (share <= VERY_RARE && width >= 1.5) || (share <= RARE && is_wide);
        if !pays || can_fail(&predicate, scan.config.file_source.table_schema().table_schema()) {
            return Ok(Transformed::no(node));
        }
        let mut config = scan.config.clone();
        config.file_source = Arc::new(source.clone().with_pushdown_filters(true));
        replace_children_if_necessary(
            Arc::clone(&node),
            vec![DataSourceExec::from_data_source(config)],
        )
        .map(Transformed::yes)
    };
    plan.transform_up(&mut rewrite).data()
}
