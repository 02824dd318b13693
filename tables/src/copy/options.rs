//! The OPTIONS of COPY, from pairs of text to checked values.
//!
//! Those that shape the Parquet files are DataFusion's settings of the same names. So DataFusion
//! parses them, and an option that is not given follows the SQL session.

use datafusion::common::config::{ConfigField, ParquetOptions, TableParquetOptions};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
use serde::{Deserialize, Serialize};

use crate::names::resolve_name;

const NAMES: [&str; 10] = [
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

#[derive(Clone, Debug, Default)]
pub(super) struct CopyOptions {
    pub overwrite: bool,
    /// Whether the files also hold the PARTITIONED BY columns.
    pub keeps_keys: bool,
    pub files: FileOptions,
}

/// The options that the writers need. `None` leaves the session's setting.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FileOptions {
    compression: Option<String>,
    max_row_group_size: Option<usize>,
    data_pagesize_limit: Option<usize>,
    dictionary_enabled: Option<bool>,
    statistics_enabled: Option<String>,
    bloom_filter_on_write: Option<bool>,
    writer_version: Option<String>,
}

pub fn parse_flag(key: &str, value: &str) -> Result<bool> {
    let parsed = value.to_ascii_lowercase().parse();
    parsed.or_else(|_| plan_err!("the option {key} takes true or false, not '{value}'"))
}

pub(super) fn check_format(format: &str) -> Result<()> {
    match format.eq_ignore_ascii_case("parquet") {
        true => Ok(()),
        false => plan_err!("flightx writes Parquet only, not {format}"),
    }
}

impl CopyOptions {
    pub fn parse(pairs: &[(String, String)]) -> Result<Self> {
        let mut options = Self::default();
        for (key, value) in pairs {
            match key.trim_start_matches("execution.") {
                "overwrite" => options.overwrite = parse_flag(key, value)?,
                "keep_partition_by_columns" => options.keeps_keys = parse_flag(key, value)?,
                "format" => check_format(value)?,
                _ => options.files.set(resolve_name("COPY option", key, &NAMES)?, value)?,
            }
        }
        options.files.properties(&ParquetOptions::default())?;
        Ok(options)
    }
}

impl FileOptions {
    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let name = if name == "row_group_size" { "max_row_group_size" } else { name };
        // DataFusion insists on a level for these.
        let value = match (name, value.to_ascii_lowercase().as_str()) {
            ("compression", "zstd") => "zstd(3)",
            ("compression", "gzip") => "gzip(6)",
            ("compression", "brotli") => "brotli(4)",
            ("compression", "none") => "uncompressed",
            _ => value,
        };
        let mut parsed = ParquetOptions::default();
        parsed
            .set(name, value)
            .map_err(|error| plan_datafusion_err!("COPY option {name}: {}", error.message()))?;
        match name {
            "compression" => self.compression = parsed.compression.map(|it| it.to_string()),
            "max_row_group_size" => self.max_row_group_size = Some(parsed.max_row_group_size),
            "data_pagesize_limit" => self.data_pagesize_limit = Some(parsed.data_pagesize_limit),
            "dictionary_enabled" => self.dictionary_enabled = parsed.dictionary_enabled,
            "statistics_enabled" => {
                self.statistics_enabled = parsed.statistics_enabled.map(|it| it.to_string());
            }
            "bloom_filter_on_write" => {
                self.bloom_filter_on_write = Some(parsed.bloom_filter_on_write);
            }
            "writer_version" => self.writer_version = Some(parsed.writer_version.to_string()),
            _ => return plan_err!("COPY has no option {name}"),
        }
        Ok(())
    }

    /// The session's settings with these options on top.
    pub fn properties(&self, session: &ParquetOptions) -> Result<WriterProperties> {
        let mut all = session.clone();
        all.max_row_group_size = self.max_row_group_size.unwrap_or(all.max_row_group_size);
        all.data_pagesize_limit = self.data_pagesize_limit.unwrap_or(all.data_pagesize_limit);
        all.dictionary_enabled = self.dictionary_enabled.or(all.dictionary_enabled);
        all.bloom_filter_on_write = self.bloom_filter_on_write.unwrap_or(all.bloom_filter_on_write);
        for (name, word) in [
            ("compression", &self.compression),
            ("statistics_enabled", &self.statistics_enabled),
            ("writer_version", &self.writer_version),
        ] {
            if let Some(word) = word {
                all.set(name, word)?;
            }
        }
        if all.max_row_group_size == 0 || all.data_pagesize_limit == 0 {
            return plan_err!("the sizes of row groups and pages must be above 0");
        }
        // The writer adds the Arrow schema itself.
        all.skip_arrow_metadata = true;
        let parquet = TableParquetOptions { global: all, ..TableParquetOptions::default() };
        Ok(WriterPropertiesBuilder::try_from(&parquet)?.build())
    }
}
