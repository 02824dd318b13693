//! What a Parquet file says of a column that the column's Arrow type does not.
//!
//! UUID and JSON columns are plain bytes and text to a query, and COPY marks them again. Times in seconds
//! are stored in milliseconds, since Parquet has no larger unit, and a note has them read back.

use std::collections::HashMap;

use arrow::datatypes::{DataType, FieldRef, Fields, TimeUnit};
use datafusion::parquet::basic::ConvertedType;
use datafusion::parquet::basic::LogicalType;
use datafusion::parquet::file::metadata::{FileMetaData, KeyValue};
use datafusion::parquet::schema::types::SchemaDescriptor;
use serde::{Deserialize, Serialize};

use crate::nested::map_leaves;

/// Its value lists the columns, in JSON.
const IN_SECONDS_KEY: &str = "flightx.seconds";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Annotation {
    Uuid,
    Json,
}

/// For each leaf of a column, in the order of Parquet's schema.
pub(crate) type Leaves = Vec<Option<Annotation>>;
/// By column, for those that have any.
pub(crate) type Annotations = HashMap<String, Leaves>;

pub(crate) fn of(schema: &SchemaDescriptor) -> Annotations {
    let mut annotations = Annotations::new();
    for (place, leaf) in schema.columns().iter().enumerate() {
        let annotation = match (leaf.logical_type_ref(), leaf.converted_type()) {
            (Some(LogicalType::Uuid), _) => Some(Annotation::Uuid),
            (_, ConvertedType::JSON) => Some(Annotation::Json),
            _ => None,
        };
        annotations
            .entry(schema.get_column_root(place).name().to_owned())
            .or_default()
            .push(annotation);
    }
    annotations.retain(|_, leaves| leaves.iter().any(Option::is_some));
    annotations
}

/// `data_type`, with the unit `to` if it has the unit `from`.
pub(crate) fn in_unit(data_type: &DataType, from: TimeUnit, to: TimeUnit) -> DataType {
    match data_type {
        DataType::Timestamp(unit, zone) if *unit == from => DataType::Timestamp(to, zone.clone()),
        DataType::Time32(unit) if *unit == from => DataType::Time32(to),
        other => other.clone(),
    }
}

/// The note for a file that stores `columns` as `stored`.
pub(crate) fn note_of_seconds(columns: &Fields, stored: &Fields) -> Option<KeyValue> {
    let has_seconds = |(column, stored): &(&FieldRef, &FieldRef)| {
        let again = in_seconds(stored);
        again != **stored && again.data_type() == column.data_type()
    };
    let names: Vec<_> =
        columns.iter().zip(stored).filter(has_seconds).map(|(column, _)| column.name()).collect();
    (!names.is_empty())
        .then(|| KeyValue::new(IN_SECONDS_KEY.to_owned(), serde_json::json!(names).to_string()))
}

fn in_seconds(field: &FieldRef) -> FieldRef {
    map_leaves(field, &|leaf| in_unit(leaf, TimeUnit::Millisecond, TimeUnit::Second))
}

/// Another writer may have copied the note along with other values, so only flightx's own counts.
pub(crate) fn in_seconds_again(fields: Fields, file: &FileMetaData) -> Fields {
    let mut notes = file.key_value_metadata().into_iter().flatten();
    let note = notes.find(|note| note.key == IN_SECONDS_KEY).and_then(|note| note.value.as_ref());
    let note =
        note.filter(|_| file.created_by().is_some_and(|writer| writer.starts_with("datafusion")));
    let Some(names) = note.and_then(|note| serde_json::from_str::<Vec<String>>(note).ok()) else {
        return fields;
    };
    fields
        .iter()
        .map(|field| if names.contains(field.name()) { in_seconds(field) } else { field.clone() })
        .collect()
}
