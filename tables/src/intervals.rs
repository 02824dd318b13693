//! Reads Parquet's INTERVAL whole: its months, its days and its milliseconds.
//!
//! The Parquet reader drops the months. So a scan hands it a footer that calls such a column twelve
//! plain bytes, and `conform` has those decoded here. A file that carries an Arrow schema needs none
//! of this: its intervals are only months or have none, and the schema says which.

use std::sync::Arc;

use arrow::array::{FixedSizeBinaryArray, IntervalMonthDayNanoArray};
use arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalUnit};
use datafusion::common::Result;
use datafusion::parquet::arrow::ARROW_SCHEMA_META_KEY;
use datafusion::parquet::basic::ConvertedType;
use datafusion::parquet::file::metadata::{FileMetaData, ParquetMetaData};
use datafusion::parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use crate::repair::with_file_metadata;

const STORED_BYTES: i32 = 12;
const NANOS_PER_MILLI: i64 = 1_000_000;

/// What the reader yields for the footer of [`as_bytes`].
pub(crate) const STORED: DataType = DataType::FixedSizeBinary(STORED_BYTES);
/// What the table has.
pub(crate) const DECODED: DataType = DataType::Interval(IntervalUnit::MonthDayNano);

/// Whether the file has intervals that must be decoded here.
pub(crate) fn need_decoding(file: &FileMetaData) -> bool {
    let mut columns = file.schema_descr().columns().iter();
    let mut entries = file.key_value_metadata().into_iter().flatten();
    columns.any(|column| column.converted_type() == ConvertedType::INTERVAL)
        && !entries.any(|entry| entry.key == ARROW_SCHEMA_META_KEY)
}

/// For a type of a file whose intervals [`need_decoding`].
pub(crate) fn decoded_type(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Interval(_) => DECODED,
        other => other.clone(),
    }
}

pub(crate) fn as_bytes(footer: ParquetMetaData) -> Result<ParquetMetaData> {
    let file = footer.file_metadata();
    if !need_decoding(file) {
        return Ok(footer);
    }
    let root = without_annotation(&file.schema_descr().root_schema_ptr())?;
    let file = FileMetaData::new(
        file.version(),
        file.num_rows(),
        file.created_by().map(str::to_owned),
        file.key_value_metadata().cloned(),
        Arc::new(SchemaDescriptor::new(root)),
        file.column_orders().cloned(),
    );
    Ok(with_file_metadata(footer, file))
}

fn without_annotation(node: &TypePtr) -> Result<TypePtr> {
    let plain = match node.as_ref() {
        Type::GroupType { basic_info, fields } => Type::GroupType {
            basic_info: basic_info.clone(),
            fields: fields.iter().map(without_annotation).collect::<Result<_>>()?,
        },
        Type::PrimitiveType { basic_info, physical_type, type_length, .. }
            if basic_info.converted_type() == ConvertedType::INTERVAL =>
        {
            Type::primitive_type_builder(basic_info.name(), *physical_type)
                .with_repetition(basic_info.repetition())
                .with_length(*type_length)
                .build()?
        }
        Type::PrimitiveType { .. } => return Ok(Arc::clone(node)),
    };
    Ok(Arc::new(plain))
}

/// Each value is three little-endian integers.
pub(crate) fn decode(stored: &FixedSizeBinaryArray) -> IntervalMonthDayNanoArray {
    let decode_one = |bytes: &[u8]| {
        let &[months, days, millis] = bytes.as_chunks().0 else { return None };
        let nanos = i64::from(u32::from_le_bytes(millis)) * NANOS_PER_MILLI;
        Some(IntervalMonthDayNano::new(i32::from_le_bytes(months), i32::from_le_bytes(days), nanos))
    };
    stored.iter().map(|bytes| decode_one(bytes?)).collect()
}
