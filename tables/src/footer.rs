//! What a table needs from one file's footer: its columns, their statistics, and its version.
//!
//! The coordinator reads each footer once, when `table` first meets the file. A file that is not
//! Parquet is found out here, and the error says what it is instead.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use datafusion::common::parquet_config::DFTimeUnit;
use datafusion::common::stats::Precision;
use datafusion::common::{DataFusionError, Result, Statistics, plan_err};
use datafusion::datasource::file_format::parquet::Int96Coercer;
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::parquet::arrow::parquet_to_arrow_schema;
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::FOOTER_SIZE;
use datafusion::parquet::file::metadata::{FooterTail, ParquetMetaData, ParquetMetaDataReader};
use futures::FutureExt;
use object_store::ObjectMeta;
use twox_hash::XxHash3_64;

use crate::annotations::{self, Annotations};
use crate::facts::{Cuts, FileFacts, Reading};
use crate::file::{Copies, OpenFile, Store};
use crate::intervals;
use crate::kinds::text_format;
use crate::nested::map_leaves;
use crate::repair::repaired;
use crate::statistics::distinct_strings;

/// Enough to get most footers in one request.
pub(crate) const FOOTER_HINT_BYTES: usize = 64 << 10;

/// Spark's INT96 timestamps are read at this precision. In nanoseconds, 9999-12-31 would wrap.
pub(crate) const INT96_UNIT: DFTimeUnit = DFTimeUnit::Microsecond;

#[derive(Debug)]
pub(crate) struct Footer {
    /// With the types that a table of this file alone would have.
    pub fields: Fields,
    /// One column for each of `fields`.
    pub statistics: Statistics,
    pub facts: Arc<FileFacts>,
    pub annotations: Annotations,
}

impl Footer {
    /// Whether the column at this place is known to hold nothing but NULL, or no rows at all.
    pub fn has_no_values(&self, column: usize) -> bool {
        let rows = self.statistics.num_rows;
        // A footer counts the NULLs of leaves, not those of a list or a struct.
        let is_leaf = !self.fields[column].data_type().is_nested();
        let nulls = self.statistics.column_statistics[column].null_count;
        rows == Precision::Exact(0) || (is_leaf && nulls == rows && rows.is_exact() == Some(true))
    }
}

/// Reads the footer of a file that has just been listed.
pub(crate) async fn read(
    store: &Store,
    listed: &ObjectMeta,
    binary_as_string: bool,
) -> Result<Footer> {
    let shown = store.show(&listed.location);
    if listed.size == 0 {
        return plan_err!("'{shown}' is empty (0 bytes), and so not a Parquet file");
    }
    let file = OpenFile::open(store, listed, Copies::Refused).await?;
    // The decoders assert on some malformed footers.
    let decoded = AssertUnwindSafe(decode(&file, binary_as_string)).catch_unwind();
    let cause = match decoded.await {
        Ok(Ok(footer)) => {
            let mut seen = HashSet::new();
            return match footer.fields.iter().find(|f| !seen.insert(f.name().clone())) {
                Some(field) => plan_err!("'{shown}' has two columns named '{}'", field.name()),
                None => Ok(footer),
            };
        }
        // The bytes could not be fetched, and the error names the file.
        Ok(Err(error @ (DataFusionError::ObjectStore(_) | DataFusionError::Execution(_)))) => {
            return Err(error);
        }
        Ok(Err(error)) => error.strip_backtrace(),
        Err(_) => "its footer is malformed".to_owned(),
    };
    let start = file.read_one(0..listed.size.min(4)).await?;
    match (start.as_ref(), text_format(&shown)) {
        (b"PAR1", _) => plan_err!("'{shown}' is cut off or damaged: {cause}"),
        (b"PARE", _) => plan_err!("'{shown}' is encrypted, which flightx cannot read"),
        (_, Some(format)) => plan_err!(
            "'{shown}' is {format}, in a table that is read as Parquet; pick the files of one kind with a glob, or use {}",
            format.function()
        ),
        (_, None) => plan_err!(
            "'{shown}' is not a Parquet file; if it is text, read it with read_csv or read_json"
        ),
    }
}

/// Fetches, decodes and repairs a footer, and returns it with the checksum of its bytes.
pub(crate) async fn fetch(file: &OpenFile, hint_bytes: usize) -> Result<(ParquetMetaData, u64)> {
    let size = file.size();
    let last = |bytes: usize| file.read_one(size.saturating_sub(bytes as u64)..size);
    let too_short = || ParquetError::EOF(format!("{size} bytes are too few for its footer"));
    let mut end = last(hint_bytes.max(FOOTER_SIZE)).await?;
    let tail = FooterTail::try_new(end.last_chunk().ok_or_else(too_short)?)?;
    if tail.is_encrypted_footer() {
        return Err(ParquetError::General("its footer is encrypted".to_owned()).into());
    }
    let footer_bytes = tail.metadata_length() + FOOTER_SIZE;
    if footer_bytes as u64 > size {
        return Err(too_short().into());
    } else if footer_bytes > end.len() {
        end = last(footer_bytes).await?;
    }
    let start = end.len().checked_sub(footer_bytes).ok_or_else(too_short)?;
    let encoded = &end[start..end.len() - FOOTER_SIZE];
    let metadata = repaired(ParquetMetaDataReader::decode_metadata(encoded)?)?;
    Ok((metadata, XxHash3_64::oneshot(encoded)))
}

async fn decode(file: &OpenFile, binary_as_string: bool) -> Result<Footer> {
    let (metadata, checksum) = fetch(file, FOOTER_HINT_BYTES).await?;
    let file = metadata.file_metadata();
    let stored = parquet_to_arrow_schema(file.schema_descr(), file.key_value_metadata())?;
    let coerced = Int96Coercer::new(file.schema_descr(), &stored, &INT96_UNIT.into()).coerce();
    let stored = coerced.unwrap_or(stored);
    // Statistics are taken in the file's own types and converted later. Asked for any other type,
    // DataFusion reports an exact minimum of NULL.
    let mut statistics =
        DFParquetMetadata::statistics_from_parquet_metadata(&metadata, &Arc::new(stored.clone()))?;
    for (leaf, column) in file.schema_descr().columns().iter().enumerate() {
        let of_groups =
            metadata.row_groups().iter().map(|group| distinct_strings(group.columns().get(leaf)?));
        let most =
            of_groups.collect::<Option<Vec<_>>>().and_then(|counts| counts.into_iter().max());
        let known =
            statistics.column_statistics.get_mut(file.schema_descr().get_column_root_idx(leaf));
        if let (Some(most), Some(known), [_]) = (most, known, column.path().parts()) {
            known.distinct_count = Precision::Inexact(most);
        }
    }
    let mut fields = table_fields(&stored, binary_as_string);
    if intervals::need_decoding(file) {
        fields = fields.iter().map(|field| map_leaves(field, &intervals::decoded_type)).collect();
    }
    let first_columns = metadata.row_groups().iter().filter_map(|group| group.columns().first());
    let starts = first_columns.map(|column| {
        column.dictionary_page_offset().unwrap_or(column.data_page_offset()).max(0) as u64
    });
    let facts = FileFacts {
        checksum: Some(checksum),
        cuts: Cuts::At(starts.collect()),
        reading: Reading::AllRows,
    };
    let fields = annotations::as_they_were(fields, file);
    Ok(Footer {
        fields,
        statistics,
        facts: Arc::new(facts),
        annotations: annotations::of(file.schema_descr()),
    })
}

fn table_fields(stored: &Schema, binary_as_string: bool) -> Fields {
    let convert = |field: &Arc<Field>| {
        let data_type = table_type(field.data_type(), binary_as_string);
        // Field ids and comments differ between writers, and would make equal columns unequal.
        let metadata = field.metadata().iter();
        let extension = metadata.filter(|(key, _)| key.starts_with("ARROW:extension:"));
        let extension: std::collections::HashMap<_, _> =
            extension.map(|(k, v)| (k.clone(), v.clone())).collect();
        let nullable = field.is_nullable() || data_type.is_null();
        Field::new(field.name(), data_type, nullable).with_metadata(extension)
    };
    stored.fields().iter().map(convert).collect()
}

pub(crate) fn table_type(stored: &DataType, binary_as_string: bool) -> DataType {
    use DataType::*;
    match stored {
        // A pandas category has keys just wide enough for its own file.
        Dictionary(_, values) => table_type(values, binary_as_string),
        Binary | LargeBinary | BinaryView if !binary_as_string => BinaryView,
        Binary | LargeBinary | BinaryView | Utf8 | LargeUtf8 => Utf8View,
        other => other.clone(),
    }
}
