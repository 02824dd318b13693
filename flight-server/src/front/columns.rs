//! Columns and parameters as Flight SQL's drivers need to hear of them.
//!
//! JDBC and ODBC take a column's precision, scale and type name from its metadata, and not from its type.
//! JDBC also binds each parameter in exactly the type that the server has announced.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};

const PREFIX: &str = "ARROW:FLIGHT:SQL:";

/// The same columns, each with Flight SQL's metadata.
pub(super) fn described(schema: &Schema) -> SchemaRef {
    let fields: Vec<_> = schema.fields().iter().map(described_field).collect();
    Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))
}

fn described_field(field: &FieldRef) -> Field {
    let (name, precision, scale) = sql_type(field.data_type());
    let flag = |is: bool| Some(u8::from(is).to_string());
    let facts = [
        ("TYPE_NAME", Some(name.to_owned())),
        ("PRECISION", precision.map(|digits| digits.to_string())),
        ("SCALE", scale.map(|digits| digits.to_string())),
        ("IS_AUTO_INCREMENT", flag(false)),
        ("IS_CASE_SENSITIVE", flag(field.data_type().is_string())),
        ("IS_SEARCHABLE", flag(true)),
    ];
    let mut metadata = field.metadata().clone();
    // A column that was uploaded from a driver's result brings the facts of its former type.
    for (key, value) in facts {
        let key = format!("{PREFIX}{key}");
        match value {
            Some(value) => metadata.insert(key, value),
            None => metadata.remove(&key),
        };
    }
    Field::clone(field).with_metadata(metadata)
}

/// The name, the precision and the scale. As in JDBC, the precision of a date or a time is the length of
/// its text, and its scale is the digits of its fraction.
fn sql_type(data_type: &DataType) -> (&'static str, Option<i32>, Option<i32>) {
    use DataType::*;
    let integer = |name, digits| (name, Some(digits), Some(0));
    let time = |name, length: i32, unit: &TimeUnit| {
        let fraction = match unit {
            TimeUnit::Second => 0,
            TimeUnit::Millisecond => 3,
            TimeUnit::Microsecond => 6,
            TimeUnit::Nanosecond => 9,
        };
        (name, Some(length + fraction + fraction.signum()), Some(fraction))
    };
    match data_type {
        Null => ("NULL", None, None),
        Boolean => ("BOOLEAN", Some(1), None),
        Int8 => integer("TINYINT", 3),
        Int16 => integer("SMALLINT", 5),
        Int32 => integer("INTEGER", 10),
        Int64 => integer("BIGINT", 19),
        UInt8 => integer("TINYINT UNSIGNED", 3),
        UInt16 => integer("SMALLINT UNSIGNED", 5),
        UInt32 => integer("INTEGER UNSIGNED", 10),
        UInt64 => integer("BIGINT UNSIGNED", 20),
        Float16 | Float32 => ("REAL", Some(7), None),
        Float64 => ("DOUBLE", Some(15), None),
        Decimal32(digits, scale)
        | Decimal64(digits, scale)
        | Decimal128(digits, scale)
        | Decimal256(digits, scale) => ("DECIMAL", Some((*digits).into()), Some((*scale).into())),
        Utf8 | LargeUtf8 | Utf8View => ("VARCHAR", None, None),
        Binary | LargeBinary | BinaryView => ("BYTEA", None, None),
        FixedSizeBinary(bytes) => ("BYTEA", Some(*bytes), None),
        Date32 | Date64 => ("DATE", Some(10), None),
        Time32(unit) | Time64(unit) => time("TIME", 8, unit),
        Timestamp(unit, None) => time("TIMESTAMP", 19, unit),
        Timestamp(unit, Some(_)) => time("TIMESTAMP WITH TIME ZONE", 25, unit),
        Interval(_) | Duration(_) => ("INTERVAL", None, None),
        List(_) | LargeList(_) | ListView(_) | LargeListView(_) | FixedSizeList(..) => {
            ("ARRAY", None, None)
        }
        Struct(_) => ("STRUCT", None, None),
        Map(..) => ("MAP", None, None),
        Union(..) => ("UNION", None, None),
        Dictionary(_, values) => sql_type(values),
        RunEndEncoded(_, values) => sql_type(values.data_type()),
    }
}

/// The types to announce. Any client may still bind a value of another type, or of a finer unit.
pub(super) fn parameters(schema: &Schema, is_java: bool) -> SchemaRef {
    let announced = |field: &FieldRef| {
        let data_type = match field.data_type() {
            // JDBC's drivers write milliseconds and days, whatever the unit.
            DataType::Timestamp(_, zone) => {
                DataType::Timestamp(TimeUnit::Millisecond, zone.clone())
            }
            DataType::Time32(_) | DataType::Time64(_) => DataType::Time32(TimeUnit::Millisecond),
            DataType::Date64 => DataType::Date32,
            // Null says that any type will do, but JDBC can bind no value to it.
            DataType::Null if is_java => DataType::Utf8,
            other => other.clone(),
        };
        Field::clone(field).with_data_type(data_type)
    };
    described(&Schema::new(schema.fields().iter().map(announced).collect::<Vec<_>>()))
}
