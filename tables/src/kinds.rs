//! What a file's name says about it.
//!
//! Only names known to hold no rows are passed over. Any other file is read, or is an error.

const PARQUET: [&str; 3] = ["parquet", "parq", "pq"];
const CODECS: [&str; 9] = ["snappy", "gz", "gzip", "zst", "zstd", "lz4", "brotli", "bz2", "xz"];

/// Splits off the last extension, in lower case.
fn split_extension(name: &str) -> (&str, String) {
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    (stem, extension.to_ascii_lowercase())
}

fn without_codec(name: &str) -> &str {
    match split_extension(name) {
        (stem, extension) if CODECS.contains(&extension.as_str()) => stem,
        _ => name,
    }
}

/// `trips` for `trips.snappy.parquet`, and `None` for a name with no Parquet extension.
pub fn parquet_stem(name: &str) -> Option<&str> {
    let (stem, extension) = split_extension(without_codec(name));
    PARQUET.contains(&extension.as_str()).then(|| without_codec(stem))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TextFormat {
    Csv,
    Json,
}

impl TextFormat {
    /// The function of SQL that reads it.
    pub fn function(self) -> &'static str {
        match self {
            Self::Csv => "read_csv",
            Self::Json => "read_json",
        }
    }
}

impl std::fmt::Display for TextFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::Csv { "CSV" } else { "JSON" })
    }
}

/// The text format that the extension stands for, if any.
pub fn text_format(name: &str) -> Option<TextFormat> {
    match split_extension(without_codec(name)).1.as_str() {
        "csv" | "tsv" => Some(TextFormat::Csv),
        "json" | "jsonl" | "ndjson" => Some(TextFormat::Json),
        _ => None,
    }
}

/// `trips` for `trips.csv.gz`, and `None` for a name with no extension of a text format.
pub(crate) fn text_stem(name: &str) -> Option<&str> {
    text_format(name).map(|_| split_extension(without_codec(name)).0)
}

/// Whether a file or folder is hidden. Spark and Hive hide names with `_` too, but `_id=7` is a
/// partition and `_2024.parquet` is somebody's data.
pub(crate) fn is_hidden(name: &str) -> bool {
    name.starts_with('.')
        || (name.starts_with('_') && !name.contains('=') && parquet_stem(name).is_none())
}

/// Whether a file describes the data files beside it, and so is stale once they are replaced.
pub(crate) fn is_marker(name: &str) -> bool {
    ["_SUCCESS", "_metadata", "_common_metadata"].contains(&name) || name.ends_with(".crc")
}

/// Whether a file is one that people and tools leave beside their data.
pub(crate) fn is_companion(name: &str) -> bool {
    let (stem, extension) = split_extension(name);
    let is_notice = ["readme", "license"].iter().any(|notice| stem.eq_ignore_ascii_case(notice));
    ["crc", "md"].contains(&extension.as_str())
        || (is_notice && ["", "txt", "rst"].contains(&extension.as_str()))
        || ["Thumbs.db", "desktop.ini"].contains(&name)
        || name.ends_with("_$folder$")
}
