//! What a Parquet file says of a column that the column's Arrow type does not.
//!
//! UUID and JSON columns are plain bytes and text to a query, and COPY marks them again. Parquet has no
//! times in seconds and no Date64, so COPY stores the nearest types, with a note that has them read back.

use std::collections::{BTreeMap, HashMap};

use arrow::datatypes::{DataType, FieldRef, Fields, TimeUnit};
use datafusion::parquet::basic::ConvertedType;
use datafusion::parquet::basic::LogicalType;
use datafusion::parquet::file::metadata::{FileMetaData, KeyValue};
use datafusion::parquet::schema::types::SchemaDescriptor;
use serde::{Deserialize, Serialize};

use crate::nested::map_leaves;

/// Its value is JSON: for each column that has any, the changes to undo.
const TYPES_KEY: &str = "flightx.types";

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

/// The two changes that a note can undo: from seconds to milliseconds, and from Date64 to Date32.
fn undone(field: &FieldRef, [in_seconds, as_date64]: [bool; 2]) -> FieldRef {
    map_leaves(field, &|leaf| match leaf {
        DataType::Date32 if as_date64 => DataType::Date64,
        _ if in_seconds => in_unit(leaf, TimeUnit::Millisecond, TimeUnit::Second),
        _ => leaf.clone(),
    })
}

/// The note for a file that stores `columns` as `stored`.
pub(crate) fn note_of_types(columns: &Fields, stored: &Fields) -> Option<KeyValue> {
    let changes = |(column, stored): (&FieldRef, &FieldRef)| {
        let mut choices = [[false, false], [true, false], [false, true], [true, true]].into_iter();
        let changes =
            choices.find(|changes| undone(stored, *changes).data_type() == column.data_type())?;
        changes.contains(&true).then(|| (column.name().clone(), changes))
    };
    let note: BTreeMap<_, _> = columns.iter().zip(stored).filter_map(changes).collect();
    (!note.is_empty())
        .then(|| KeyValue::new(TYPES_KEY.to_owned(), serde_json::json!(note).to_string()))
}

/// Another writer may have copied the note and changed the values, so only a file that is as COPY wrote it counts.
pub(crate) fn as_they_were(fields: Fields, file: &FileMetaData) -> Fields {
    let mut notes = file.key_value_metadata().into_iter().flatten();
    let note = notes.find(|note| note.key == TYPES_KEY).and_then(|note| note.value.as_ref());
    let note =
        note.filter(|_| file.created_by().is_some_and(|writer| writer.starts_with("datafusion")));
    let Some(note) =
        note.and_then(|note| serde_json::from_str::<BTreeMap<String, [bool; 2]>>(note).ok())
    else {
        return fields;
    };
    fields
        .iter()
        .map(|field| undone(field, note.get(field.name()).copied().unwrap_or_default()))
        .collect()
}
