//! Mends a decoded footer, so that the Parquet reader draws no wrong conclusion from it.
//!
//! Some writers state things that are not so, and some things that are so mislead the reader. Every
//! footer passes through [`repaired`], on the coordinator and on the workers alike. No file is changed.

use arrow::datatypes::{DataType, FieldRef, Fields, Schema};
use datafusion::common::{Result, plan_err};
use datafusion::parquet::arrow::{
    ARROW_SCHEMA_META_KEY, encode_arrow_schema, parquet_to_arrow_schema,
};
use datafusion::parquet::basic::{ConvertedType, Type as PhysicalType};
use datafusion::parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, KeyValue, ParquetMetaData, ParquetMetaDataBuilder,
};
use datafusion::parquet::file::statistics::Statistics;

use crate::nested::map_leaves;

/// How Arrow's C++ writer signed its files before version 4, which mended its order of decimals.
const OLD_PARQUET_CPP: &str = "parquet-cpp version";

pub(crate) fn repaired(footer: ParquetMetaData) -> Result<ParquetMetaData> {
    let file = footer.file_metadata();
    let is_old_cpp = file.created_by().is_some_and(|writer| writer.starts_with(OLD_PARQUET_CPP));
    let file = FileMetaData::new(
        file.version(),
        total_rows(&footer)?,
        file.created_by().map(str::to_owned),
        with_readable_arrow_schema(file)?,
        file.schema_descr_ptr(),
        file.column_orders().cloned(),
    );
    edit_chunks(with_file_metadata(footer, file), |chunk| {
        match chunk.statistics().filter(|_| has_misordered_bounds(chunk, is_old_cpp)) {
            Some(statistics) => {
                let builder = chunk.clone().into_builder();
                Ok(Some(builder.set_statistics(without_bounds(statistics)).build()?))
            }
            None => Ok(None),
        }
    })
}

pub(crate) fn with_file_metadata(footer: ParquetMetaData, file: FileMetaData) -> ParquetMetaData {
    let row_groups = footer.into_builder().take_row_groups();
    ParquetMetaDataBuilder::new(file).set_row_groups(row_groups).build()
}

/// Replaces each column chunk for which `edit` returns another.
pub(crate) fn edit_chunks(
    footer: ParquetMetaData,
    edit: impl Fn(&ColumnChunkMetaData) -> Result<Option<ColumnChunkMetaData>>,
) -> Result<ParquetMetaData> {
    let mut builder = footer.into_builder();
    let mut row_groups = builder.take_row_groups();
    for chunk in row_groups.iter_mut().flat_map(|group| group.columns_mut()) {
        if let Some(edited) = edit(chunk)? {
            *chunk = edited;
        }
    }
    Ok(builder.set_row_groups(row_groups).build())
}

/// The row groups decide. The reader sizes its batches by the footer's own total, which some
/// writers leave at 0.
fn total_rows(footer: &ParquetMetaData) -> Result<i64> {
    let mut total = 0_i64;
    for group in footer.row_groups() {
        if group.num_rows() < 0 {
            return plan_err!("a row group has a negative number of rows");
        }
        total = total.saturating_add(group.num_rows());
    }
    Ok(total)
}

/// The file's keys and values, where Arrow's writers leave the types that they would like back.
fn with_readable_arrow_schema(file: &FileMetaData) -> Result<Option<Vec<KeyValue>>> {
    let mut entries = file.key_value_metadata().cloned();
    let hint = entries.iter_mut().flatten().find(|entry| entry.key == ARROW_SCHEMA_META_KEY);
    if let Some(hint) = hint {
        let wished = parquet_to_arrow_schema(file.schema_descr(), file.key_value_metadata())?;
        let readable = |field: &FieldRef| map_leaves(field, &without_unreadable_dictionary);
        let fields: Fields = wished.fields().iter().map(readable).collect();
        if fields != *wished.fields() {
            hint.value = Some(encode_arrow_schema(&Schema::new(fields)));
        }
    }
    Ok(entries)
}

/// The reader makes dictionaries of strings and of plain numbers, and fails on the others.
fn without_unreadable_dictionary(data_type: &DataType) -> DataType {
    use DataType::*;
    let Dictionary(_, values) = data_type else { return data_type.clone() };
    let is_unreadable =
        values.is_decimal() || matches!(**values, Boolean | Null | Float16 | FixedSizeBinary(_));
    if is_unreadable { values.as_ref().clone() } else { data_type.clone() }
}

/// Whether the writer found the bounds by comparing in another order than that of the values.
///
/// Parquet's first pair of bounds, which is all that parquet-mr wrote before 1.10, compares every
/// integer and every byte as signed. DataFusion allows for that in strings only.
fn has_misordered_bounds(chunk: &ColumnChunkMetaData, is_old_cpp: bool) -> bool {
    let is_first_pair = chunk.statistics().is_some_and(Statistics::is_min_max_deprecated);
    match (chunk.column_descr().converted_type(), chunk.column_type()) {
        (ConvertedType::DECIMAL, PhysicalType::BYTE_ARRAY | PhysicalType::FIXED_LEN_BYTE_ARRAY) => {
            is_first_pair || is_old_cpp
        }
        (ConvertedType::UINT_32 | ConvertedType::UINT_64, _) => is_first_pair,
        _ => chunk.statistics().is_some_and(has_nan_bound),
    }
}

/// A writer that let NaN into its comparisons may have got the other bound wrong as well.
fn has_nan_bound(statistics: &Statistics) -> bool {
    match statistics {
        Statistics::Float(it) => it.min_opt().into_iter().chain(it.max_opt()).any(|v| v.is_nan()),
        Statistics::Double(it) => it.min_opt().into_iter().chain(it.max_opt()).any(|v| v.is_nan()),
        _ => false,
    }
}

/// Keeps the counts of distinct values and of NULLs.
pub(crate) fn without_bounds(statistics: &Statistics) -> Statistics {
    let distinct = statistics.distinct_count_opt();
    let nulls = statistics.null_count_opt();
    match statistics {
        Statistics::Boolean(_) => Statistics::boolean(None, None, distinct, nulls, false),
        Statistics::Int32(_) => Statistics::int32(None, None, distinct, nulls, false),
        Statistics::Int64(_) => Statistics::int64(None, None, distinct, nulls, false),
        Statistics::Int96(_) => Statistics::int96(None, None, distinct, nulls, false),
        Statistics::Float(_) => Statistics::float(None, None, distinct, nulls, false),
        Statistics::Double(_) => Statistics::double(None, None, distinct, nulls, false),
        Statistics::ByteArray(_) => Statistics::byte_array(None, None, distinct, nulls, false),
        Statistics::FixedLenByteArray(_) => {
            Statistics::fixed_len_byte_array(None, None, distinct, nulls, false)
        }
    }
}
