//! Statistics of files and of tables, in the table's types.
//!
//! DataFusion answers `count`, `min` and `max` from exact statistics without reading a row, so
//! whatever is called exact here must be so.

use arrow::datatypes::DataType;
use datafusion::common::stats::Precision::{self, Absent, Exact, Inexact};
use datafusion::common::{ColumnStatistics, ScalarValue, Statistics};
use datafusion::parquet::basic::{Encoding, Type as PhysicalType};
use datafusion::parquet::file::metadata::ColumnChunkMetaData;

/// What a string or a nested value takes in memory at least, however well it packs on disk.
const MIN_VALUE_BYTES: usize = 16;
/// A larger one is compressed too well for its size to say much.
const SMALL_DICTIONARY_BYTES: usize = 2 << 10;
const PAGE_HEADER_BYTES: usize = 14;

fn bytes(data_type: &DataType, rows: usize, stored: usize) -> Precision<usize> {
    Inexact(match (data_type, data_type.primitive_width()) {
        (DataType::Boolean | DataType::Null, _) => rows.div_ceil(8),
        (_, Some(width)) => rows.saturating_mul(width),
        (_, None) => stored.max(rows.saturating_mul(MIN_VALUE_BYTES)),
    })
}

/// A column of a file, once it is read as `data_type`.
pub(crate) fn converted(
    stored: &ColumnStatistics,
    data_type: &DataType,
    rows: usize,
) -> ColumnStatistics {
    let bound = |bound: &Precision<ScalarValue>| {
        let value = bound.get_value().filter(|value| !value.is_null());
        let value = value.and_then(|value| match value.data_type() == *data_type {
            true => Some(value.clone()),
            false => value.cast_to(data_type).ok(),
        });
        match (value, bound) {
            (None, _) => Absent,
            // Parquet's bounds leave out NaN, which SQL sorts above every number.
            (Some(value), Exact(_)) if !data_type.is_floating() => Exact(value),
            (Some(value), _) => Inexact(value),
        }
    };
    let stored_bytes = stored.byte_size.get_value().copied().unwrap_or(0);
    ColumnStatistics {
        // A footer counts the NULLs of leaves, not those of a list or a struct.
        null_count: if data_type.is_nested() { Absent } else { stored.null_count },
        min_value: bound(&stored.min_value),
        max_value: bound(&stored.max_value),
        sum_value: Absent,
        distinct_count: stored.distinct_count.to_inexact(),
        byte_size: bytes(data_type, rows, stored_bytes),
    }
}

/// About how many values a chunk of strings has, if they are few: all lie in a dictionary, whose size tells.
pub(crate) fn distinct_strings(chunk: &ColumnChunkMetaData) -> Option<usize> {
    let dictionary_bytes = chunk.data_page_offset().checked_sub(chunk.dictionary_page_offset()?)?;
    let has_plain_pages =
        chunk.page_encoding_stats_mask().is_some_and(|pages| pages.is_set(Encoding::PLAIN));
    let bounds = chunk
        .statistics()
        .filter(|_| chunk.column_type() == PhysicalType::BYTE_ARRAY && !has_plain_pages)?;
    // Each value is stored after its length.
    let value_bytes = 4 + bounds.min_bytes_opt()?.len().midpoint(bounds.max_bytes_opt()?.len());
    let bytes =
        usize::try_from(dictionary_bytes).ok().filter(|bytes| *bytes <= SMALL_DICTIONARY_BYTES)?;
    Some((bytes.saturating_sub(PAGE_HEADER_BYTES) / value_bytes).max(1))
}

/// A column that a file does not have.
pub(crate) fn missing(data_type: &DataType, rows: usize) -> ColumnStatistics {
    ColumnStatistics::new_unknown()
        .with_null_count(Exact(rows))
        .with_byte_size(bytes(data_type, rows, 0))
}

/// A column whose value comes from the file's folder.
pub(crate) fn constant(value: &ScalarValue, rows: usize) -> ColumnStatistics {
    let column = missing(&value.data_type(), rows);
    if value.is_null() || rows == 0 {
        return column;
    }
    column
        .with_null_count(Exact(0))
        .with_min_value(Exact(value.clone()))
        .with_max_value(Exact(value.clone()))
}

pub(crate) fn of_columns(rows: usize, column_statistics: Vec<ColumnStatistics>) -> Statistics {
    let sizes = column_statistics.iter().map(|column| &column.byte_size);
    Statistics {
        num_rows: Exact(rows),
        total_byte_size: sizes.fold(Inexact(0), |sum, size| sum.add(size)),
        column_statistics,
    }
}

pub(crate) fn rows(file: &Statistics) -> usize {
    file.num_rows.get_value().copied().unwrap_or(0)
}

/// A text file's rows are only estimated, and then nothing that is said of it is exact.
pub(crate) fn is_exact(file: &Statistics) -> bool {
    file.num_rows.is_exact() == Some(true)
}

/// The statistics of several files, each with the same number of `columns`.
pub(crate) fn merge(files: &[&Statistics], columns: usize) -> Statistics {
    let merge_column = |index: usize| {
        let mut merged =
            ColumnStatistics::new_unknown().with_null_count(Exact(0)).with_byte_size(Inexact(0));
        let mut has_values = false;
        for file in files.iter().filter(|file| rows(file) > 0) {
            let column = &file.column_statistics[index];
            merged.null_count = merged.null_count.add(&column.null_count);
            merged.byte_size = merged.byte_size.add(&column.byte_size);
            if column.null_count == file.num_rows {
                continue; // All NULL: it has no bounds, and takes none away.
            }
            if std::mem::replace(&mut has_values, true) {
                merged.min_value = merged.min_value.min(&column.min_value);
                merged.max_value = merged.max_value.max(&column.max_value);
                merged.distinct_count = merged.distinct_count.max(&column.distinct_count);
            } else {
                merged.min_value = column.min_value.clone();
                merged.max_value = column.max_value.clone();
                merged.distinct_count = column.distinct_count;
            }
        }
        merged
    };
    let total = files.iter().map(|file| rows(file));
    let total = total.fold(0, usize::saturating_add);
    let merged = of_columns(total, (0..columns).map(merge_column).collect());
    if files.iter().all(|file| is_exact(file)) { merged } else { merged.to_inexact() }
}
