//! The kinds of argument that functions take, and the names of types as SQL spells them.
//!
//! A kind stands for many Arrow types. [`Kind::convert`] leaves a kernel with one or two of them.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{
    DataType, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, TimeUnit,
};
use datafusion::common::{Result, exec_datafusion_err};

use super::moment::ticks_per_second;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Text,
    Integer,
    /// Any number, read as a double.
    Number,
    /// A date or a timestamp, or text that spells one.
    Timestamp,
    /// An interval, the difference of two timestamps, or a time of day as the time since midnight.
    Interval,
    List,
    Any,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Integer => "integer",
            Self::Number => "number",
            Self::Timestamp => "date or timestamp",
            Self::Interval => "interval",
            Self::List => "list",
            Self::Any => "value",
        }
    }

    pub fn accepts(self, data_type: &DataType) -> bool {
        use DataType::*;
        match (self, data_type) {
            (Self::Any, _) | (_, Null) => true,
            (_, Dictionary(_, values)) => self.accepts(values),
            (Self::Text | Self::Timestamp, Utf8 | LargeUtf8 | Utf8View) => true,
            (Self::Integer, Decimal128(_, 0)) => true,
            (Self::Integer, _) => data_type.is_integer(),
            (Self::Number, _) => data_type.is_numeric(),
            (Self::Timestamp, Date32 | Date64 | Timestamp(..)) => true,
            (Self::Interval, Interval(_) | Duration(_) | Time32(_) | Time64(_)) => true,
            (Self::List, List(_) | LargeList(_) | FixedSizeList(..)) => true,
            _ => false,
        }
    }

    /// Timestamps keep their unit, since no one unit has both the range and the precision of all.
    pub(super) fn convert(self, array: ArrayRef) -> Result<ArrayRef> {
        use DataType::*;
        match (self, array.data_type()) {
            (Self::Any, _) => Ok(array),
            (_, Dictionary(_, values)) => self.convert(cast(&array, values)?),
            (Self::Text, _) => cast(&array, &Utf8View),
            (Self::Integer, _) => cast(&array, &Int64),
            (Self::Number, _) => cast(&array, &Float64),
            (Self::Timestamp, Date32 | Timestamp(..)) | (Self::List, _) => Ok(array),
            (Self::Timestamp, _) => cast(&array, &Timestamp(TimeUnit::Microsecond, None)),
            (Self::Interval, Duration(unit) | Time64(unit)) => to_intervals(&array, *unit),
            (Self::Interval, Time32(unit)) => to_intervals(&cast(&array, &Int32)?, *unit),
            (Self::Interval, _) => cast(&array, &Interval(IntervalUnit::MonthDayNano)),
        }
    }
}

/// Fails on a value that does not fit, where Arrow's default is to make it NULL.
fn cast(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let options = CastOptions { safe: false, ..CastOptions::default() };
    Ok(cast_with_options(array, to, &options)?)
}

/// Splits counts of `unit` into days and the rest.
fn to_intervals(counts: &ArrayRef, unit: TimeUnit) -> Result<ArrayRef> {
    let per_day = ticks_per_second(unit) * 86_400;
    let nanos_per_tick = 1_000_000_000 / ticks_per_second(unit);
    let split = |count: i64| {
        let days = i32::try_from(count / per_day);
        let days = days.map_err(|_| exec_datafusion_err!("the interval is too long"))?;
        Result::<_>::Ok(IntervalMonthDayNano::new(0, days, count % per_day * nanos_per_tick))
    };
    let counts = cast(counts, &DataType::Int64)?;
    let counts = counts.as_primitive::<Int64Type>();
    Ok(Arc::new(counts.try_unary::<_, IntervalMonthDayNanoType, _>(split)?))
}

/// The name that DuckDB has for the type.
pub(crate) fn sql_name(data_type: &DataType) -> String {
    use DataType::*;
    let name = match data_type {
        Null => "\"NULL\"",
        Boolean => "BOOLEAN",
        Int8 => "TINYINT",
        Int16 => "SMALLINT",
        Int32 => "INTEGER",
        Int64 => "BIGINT",
        UInt8 => "UTINYINT",
        UInt16 => "USMALLINT",
        UInt32 => "UINTEGER",
        UInt64 => "UBIGINT",
        Float16 | Float32 => "FLOAT",
        Float64 => "DOUBLE",
        Utf8 | LargeUtf8 | Utf8View => "VARCHAR",
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "BLOB",
        Date32 | Date64 => "DATE",
        Time32(_) | Time64(_) => "TIME",
        Timestamp(_, None) => "TIMESTAMP",
        Timestamp(_, Some(_)) => "TIMESTAMP WITH TIME ZONE",
        Interval(_) | Duration(_) => "INTERVAL",
        Union(..) => "UNION",
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => &format!("DECIMAL({precision},{scale})"),
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _) => &format!("{}[]", sql_name(item.data_type())),
        Struct(fields) => {
            let fields = fields.iter().map(|f| format!("{} {}", f.name(), sql_name(f.data_type())));
            &format!("STRUCT({})", fields.collect::<Vec<_>>().join(", "))
        }
        Map(entry, _) => match entry.data_type() {
            Struct(fields) => {
                let types: Vec<_> = fields.iter().map(|f| sql_name(f.data_type())).collect();
                &format!("MAP({})", types.join(", "))
            }
            _ => "MAP",
        },
        Dictionary(_, values) => &sql_name(values),
        RunEndEncoded(_, values) => &sql_name(values.data_type()),
    };
    name.to_owned()
}
