//! What a table needs from one file's footer: its columns and their statistics.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use datafusion::common::parquet_config::DFTimeUnit;
use datafusion::common::{DataFusionError, Result, Statistics, plan_err};
use datafusion::datasource::file_format::parquet::Int96Coercer;
use datafusion::datasource::physical_plan::parquet::metadata::DFParquetMetadata;
use datafusion::parquet::arrow::parquet_to_arrow_schema;
use futures::FutureExt;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};

use super::kinds::text_format;

/// Enough to get most footers in one request.
const FOOTER_HINT_BYTES: usize = 64 << 10;

/// Spark's INT96 timestamps are read at this precision. In nanoseconds, 9999-12-31 would wrap.
pub(super) const INT96_UNIT: DFTimeUnit = DFTimeUnit::Microsecond;

#[derive(Debug)]
pub(super) struct Footer {
    /// With the types that a table of this file alone would have.
    pub fields: Fields,
    /// One column for each of `fields`.
    pub statistics: Statistics,
}

/// Reads the footer of the file that messages call `shown`.
pub(super) async fn read(
    store: &dyn ObjectStore,
    meta: &ObjectMeta,
    shown: &str,
    binary_as_string: bool,
) -> Result<Footer> {
    if meta.size == 0 {
        return plan_err!("'{shown}' is empty (0 bytes), and so not a Parquet file");
    }
    // The decoders assert on some malformed footers.
    let decoded = AssertUnwindSafe(decode(store, meta, binary_as_string)).catch_unwind();
    let cause = match decoded.await {
        Ok(Ok(footer)) => {
            let mut seen = HashSet::new();
            return match footer.fields.iter().find(|f| !seen.insert(f.name().clone())) {
                Some(field) => plan_err!("'{shown}' has two columns named '{}'", field.name()),
                None => Ok(footer),
            };
        }
        Ok(Err(error @ DataFusionError::ObjectStore(_))) => return Err(error),
        Ok(Err(error)) => error.strip_backtrace(),
        Err(_) => "its footer is malformed".to_owned(),
    };
    let start = store.get_range(&meta.location, 0..meta.size.min(4)).await?;
    match (start.as_ref(), text_format(shown)) {
        (b"PAR1", _) => plan_err!("'{shown}' is cut off or damaged: {cause}"),
        (b"PARE", _) => plan_err!("'{shown}' is encrypted, which flightx cannot read"),
        (_, Some(format)) => plan_err!("'{shown}' is {format}, and flightx reads Parquet only"),
        (_, None) => plan_err!("'{shown}' is not a Parquet file, and flightx reads Parquet only"),
    }
}

async fn decode(
    store: &dyn ObjectStore,
    meta: &ObjectMeta,
    binary_as_string: bool,
) -> Result<Footer> {
    let metadata = DFParquetMetadata::new(store, meta)
        .with_metadata_size_hint(Some(FOOTER_HINT_BYTES))
        .fetch_metadata()
        .await?;
    let file = metadata.file_metadata();
    if metadata.row_groups().iter().any(|g| g.num_rows() < 0) {
        return plan_err!("a row group has a negative number of rows");
    }
    let stored = parquet_to_arrow_schema(file.schema_descr(), file.key_value_metadata())?;
    let coerced = Int96Coercer::new(file.schema_descr(), &stored, &INT96_UNIT.into()).coerce();
    let stored = coerced.unwrap_or(stored);
    // Statistics are taken in the file's own types and converted later. Asked for any other type,
    // DataFusion reports an exact minimum of NULL.
    let statistics =
        DFParquetMetadata::statistics_from_parquet_metadata(&metadata, &Arc::new(stored.clone()))?;
    let fields = table_fields(&stored, binary_as_string);
    Ok(Footer { fields, statistics })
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

fn table_type(stored: &DataType, binary_as_string: bool) -> DataType {
    use DataType::*;
    match stored {
        // A pandas category has keys just wide enough for its own file.
        Dictionary(_, values) => table_type(values, binary_as_string),
        Binary | LargeBinary | BinaryView if !binary_as_string => BinaryView,
        Binary | LargeBinary | BinaryView | Utf8 | LargeUtf8 => Utf8View,
        other => other.clone(),
    }
}
