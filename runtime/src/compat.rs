//! All that the runtime takes from DataFusion's wording: a metric's name, a memory consumer's name,
//! a window's debug text, and the texts of two errors.
//!
//! The compiler cannot tell when an upgrade changes one of these. `tests/compat.rs` can.

use datafusion::common::DataFusionError;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::metrics::MetricsSet;

/// The time that one of DataFusion's scans spent decoding, which is not in its compute time.
pub(crate) fn scan_nanos(metrics: &MetricsSet) -> Option<usize> {
    metrics.sum_by_name("time_elapsed_processing").map(|time| time.as_usize())
}

/// Whether the memory is for a sort's rows, or for its merge.
pub(crate) fn is_sort(consumer: &MemoryConsumer) -> bool {
    consumer.name().starts_with("ExternalSorter")
}

/// Whether a date or a timestamp is too far away to be counted in nanoseconds.
pub(crate) fn is_beyond_nanoseconds(error: &DataFusionError) -> bool {
    error.to_string().contains("to Timestamp(ns") && error.to_string().contains("i64 range")
}

/// A decoder's error, without the prefix that Arrow and DataFusion each add.
pub(crate) fn parquet_message(error: &DataFusionError) -> String {
    error.strip_backtrace().replace("Parquet error: Parquet error:", "Parquet error:")
}

/// Whether an aggregate over a window has a FILTER. DataFusion shows that nowhere else.
pub(crate) fn has_filter(function: &dyn WindowExpr) -> bool {
    format!("{function:?}").contains("filter: Some(")
}
