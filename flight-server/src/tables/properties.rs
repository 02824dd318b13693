//! The options of COPY that shape its Parquet files.

use datafusion::common::config::{ConfigField, ParquetOptions, TableParquetOptions};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::parquet::file::properties::WriterPropertiesBuilder;

use super::names::resolve_name;

/// With those that the coordinator keeps for itself, so that a slip is corrected to them too.
const OPTIONS: [&str; 10] = [
    "overwrite",
    "keep_partition_by_columns",
    "compression",
    "max_row_group_size",
    "row_group_size",
    "data_pagesize_limit",
    "dictionary_enabled",
    "statistics_enabled",
    "bloom_filter_on_write",
    "writer_version",
];

/// The session's settings with a statement's `options` on top.
pub(super) fn build(
    session: &ParquetOptions,
    options: &[(String, String)],
) -> Result<WriterPropertiesBuilder> {
    let mut parquet =
        TableParquetOptions { global: session.clone(), ..TableParquetOptions::default() };
    for (key, value) in options {
        let key = match resolve_name("COPY option", key, &OPTIONS)? {
            "row_group_size" => "max_row_group_size",
            key => key,
        };
        // DataFusion insists on a level for these.
        let value = match (key, value.to_ascii_lowercase().as_str()) {
            ("compression", "zstd") => "zstd(3)",
            ("compression", "gzip") => "gzip(6)",
            ("compression", "brotli") => "brotli(4)",
            ("compression", "none") => "uncompressed",
            _ => value,
        };
        parquet
            .set(key, value)
            .map_err(|error| plan_datafusion_err!("COPY option {key}: {}", error.message()))?;
    }
    if parquet.global.max_row_group_size == 0 || parquet.global.data_pagesize_limit == 0 {
        return plan_err!("the sizes of row groups and pages must be above 0");
    }
    // The writer adds the Arrow schema itself.
    parquet.global.skip_arrow_metadata = true;
    WriterPropertiesBuilder::try_from(&parquet)
}
