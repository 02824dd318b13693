//! The OPTIONS of COPY, from pairs of text to checked values.
//!
//! Those that shape the Parquet files are DataFusion's settings of the same names. So DataFusion
//! parses them, and an option that is not given follows the SQL session.

use arrow::datatypes::TimeUnit;
use datafusion::common::config::{ConfigField, ParquetOptions, TableParquetOptions};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::parquet::file::properties::{WriterProperties, WriterPropertiesBuilder};
use serde::{Deserialize, Serialize};

use crate::kinds::{TextFormat, parquet_stem, text_format};
use crate::names::resolve_name;
use crate::units::{parse_character, parse_flag};

const OF_ALL: [&str; 6] = [
    "overwrite",
    "append",
    "format",
    "compression",
    "keep_partition_by_columns",
    "empty_partition",
];
const OF_CSV: [&str; 2] = ["header", "delimiter"];
const OF_PARQUET: [&str; 8] = [
    "max_row_group_size",
    "row_group_size",
    "data_pagesize_limit",
    "dictionary_enabled",
    "statistics_enabled",
    "bloom_filter_on_write",
    "writer_version",
    "timestamp_unit",
];

#[derive(Clone, Debug)]
pub(super) struct CopyOptions {
    pub mode: Mode,
    /// Whether the files also hold the PARTITIONED BY columns.
    pub keeps_keys: bool,
    /// Whether an empty text in such a column gets the folder of NULL.
    pub is_empty_key_null: bool,
    pub format: FileFormat,
}

/// What becomes of the files that are at the target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mode {
    Refuse,
    Replace,
    ReplacePartitions,
    Keep,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum FileFormat {
    Parquet(FileOptions),
    Csv { delimiter: u8, has_header: bool, for_excel: bool, codec: Codec },
    Json { codec: Codec },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Codec {
    None,
    Gzip,
    Zstd,
}

/// The options that the writers of Parquet need. `None` leaves the session's setting.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FileOptions {
    compression: Option<String>,
    max_row_group_size: Option<usize>,
    data_pagesize_limit: Option<usize>,
    dictionary_enabled: Option<bool>,
    statistics_enabled: Option<String>,
    bloom_filter_on_write: Option<bool>,
    writer_version: Option<String>,
    timestamp_unit: Option<String>,
}

impl CopyOptions {
    pub fn parse(
        target: &str,
        stored_as: Option<&str>,
        pairs: &[(String, String)],
    ) -> Result<Self> {
        let named = pairs.iter().find(|(key, _)| key == "format").map(|(_, value)| value.as_str());
        let format = FileFormat::of(target, named.or(stored_as))?;
        let mut options =
            Self { mode: Mode::Refuse, keeps_keys: false, is_empty_key_null: false, format };
        for (key, value) in pairs {
            let key =
                if key == "has_header" { "header" } else { key.trim_start_matches("execution.") };
            options.set(
                resolve_name("COPY option", key, &[&OF_ALL[..], &OF_CSV, &OF_PARQUET].concat())?,
                value,
            )?;
        }
        if let FileFormat::Parquet(files) = &options.format {
            files.properties(&ParquetOptions::default())?;
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let word = value.to_ascii_lowercase();
        match (name, &mut self.format) {
            ("format", _) => {}
            ("overwrite" | "append", _) if word == "false" => {}
            ("overwrite" | "append", _) if self.mode != Mode::Refuse => {
                return plan_err!("a COPY can overwrite or append, but not both");
            }
            ("overwrite", _) if word == "true" => self.mode = Mode::Replace,
            ("overwrite", _) if word == "partitions" => self.mode = Mode::ReplacePartitions,
            ("overwrite", _) => {
                return plan_err!(
                    "the option overwrite takes true or false, or 'partitions', not '{value}'"
                );
            }
            ("append", _) => self.mode = parse_flag(name, value).map(|_| Mode::Keep)?,
            ("keep_partition_by_columns", _) => self.keeps_keys = parse_flag(name, value)?,
            ("empty_partition", _) if ["null", "keep"].contains(&word.as_str()) => {
                self.is_empty_key_null = word == "null"
            }
            ("empty_partition", _) => {
                return plan_err!(
                    "the option empty_partition takes 'keep' or 'null', not '{value}'"
                );
            }
            ("compression", FileFormat::Csv { codec, .. } | FileFormat::Json { codec }) => {
                *codec = Codec::named(&word)?
            }
            ("header", FileFormat::Csv { has_header, .. }) => {
                *has_header = parse_flag(name, value)?
            }
            ("delimiter", FileFormat::Csv { delimiter, .. }) if value != "\"" => {
                *delimiter = parse_character(name, value)?
            }
            (_, FileFormat::Parquet(files)) if !OF_CSV.contains(&name) => files.set(name, value)?,
            (_, format) => {
                return plan_err!("a COPY to {} cannot take {name} '{value}'", format.name());
            }
        }
        Ok(())
    }
}

impl Codec {
    fn named(name: &str) -> Result<Self> {
        match name {
            "none" | "uncompressed" | "csv" | "tsv" | "json" | "jsonl" | "ndjson" => Ok(Self::None),
            "gzip" | "gz" => Ok(Self::Gzip),
            "zstd" | "zst" => Ok(Self::Zstd),
            _ => plan_err!("CSV and JSON are compressed with gzip or zstd, not {name}"),
        }
    }
}

impl FileFormat {
    fn of(target: &str, named: Option<&str>) -> Result<Self> {
        let target = target.to_ascii_lowercase();
        let by_extension = text_format(&target);
        let codec = target
            .rsplit('.')
            .next()
            .filter(|_| by_extension.is_some())
            .map_or(Ok(Codec::None), Codec::named)?;
        let named = named.map(str::to_ascii_lowercase);
        let is_tsv = target.rsplit('.').take(2).any(|extension| extension == "tsv");
        let delimiter = if is_tsv { b'\t' } else { b',' };
        let format = match (named.as_deref(), by_extension) {
            (Some("parquet"), _) | (None, None) => Self::Parquet(FileOptions::default()),
            (Some("csv" | "excel-csv"), _) | (None, Some(TextFormat::Csv)) => Self::Csv {
                delimiter,
                has_header: true,
                for_excel: named.as_deref() == Some("excel-csv"),
                codec,
            },
            (Some("json" | "jsonl" | "ndjson"), _) | (None, Some(TextFormat::Json)) => {
                Self::Json { codec }
            }
            (Some(other), _) => {
                return plan_err!("flightx writes Parquet, CSV and NDJSON, not {other}");
            }
        };
        if (by_extension.is_some() || parquet_stem(&target).is_some())
            && by_extension != format.text()
        {
            return plan_err!("the target's extension is not that of {}", format.name());
        }
        Ok(format)
    }

    pub fn text(&self) -> Option<TextFormat> {
        match self {
            Self::Parquet(_) => None,
            Self::Csv { .. } => Some(TextFormat::Csv),
            Self::Json { .. } => Some(TextFormat::Json),
        }
    }

    pub fn name(&self) -> String {
        self.text().map_or("Parquet".to_owned(), |format| format.to_string())
    }

    pub fn extension(&self) -> String {
        let (plain, codec) = match self {
            Self::Parquet(_) => ("parquet", Codec::None),
            Self::Csv { codec, .. } => ("csv", *codec),
            Self::Json { codec } => ("ndjson", *codec),
        };
        match codec {
            Codec::None => plain.to_owned(),
            Codec::Gzip => format!("{plain}.gz"),
            Codec::Zstd => format!("{plain}.zst"),
        }
    }
}

impl FileOptions {
    pub fn timestamp_unit(&self) -> Result<Option<TimeUnit>> {
        Ok(Some(match self.timestamp_unit.as_deref() {
            None => return Ok(None),
            Some("ms") => TimeUnit::Millisecond,
            Some("us") => TimeUnit::Microsecond,
            Some("ns") => TimeUnit::Nanosecond,
            Some(other) => {
                return plan_err!(
                    "the option timestamp_unit takes 'ms', 'us' or 'ns', not '{other}'"
                );
            }
        }))
    }

    fn set(&mut self, name: &str, value: &str) -> Result<()> {
        if name == "timestamp_unit" {
            self.timestamp_unit = Some(value.to_ascii_lowercase());
            return self.timestamp_unit().map(drop);
        }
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
