//! The type that holds a column's values from two files, if there is one.
//!
//! Numbers widen, and nested types are united part by part. `snapshot` folds this over a table's files.

use std::sync::Arc;

use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{
    DECIMAL128_MAX_PRECISION, DECIMAL256_MAX_PRECISION, Field, FieldRef, Fields, IntervalUnit,
};

use crate::names;

/// Unites two fields under the first one's name. `None` is a true conflict.
pub(crate) fn unite_fields(a: &FieldRef, b: &FieldRef) -> Option<FieldRef> {
    if a == b {
        return Some(Arc::clone(a));
    }
    let data_type = unite(a.data_type(), b.data_type())?;
    let field = Field::new(a.name(), data_type, a.is_nullable() || b.is_nullable());
    Some(Arc::new(match a.metadata() == b.metadata() {
        true => field.with_metadata(a.metadata().clone()),
        false => field,
    }))
}

pub(crate) fn nullable(field: &FieldRef) -> FieldRef {
    Arc::new(field.as_ref().clone().with_nullable(true))
}

pub(crate) fn unite(a: &DataType, b: &DataType) -> Option<DataType> {
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        (Dictionary(_, values), _) => unite(values, b)?,
        (_, Dictionary(_, values)) => unite(a, values)?,
        (Utf8 | LargeUtf8 | Utf8View, Utf8 | LargeUtf8 | Utf8View) => Utf8View,
        (
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_),
            Binary | LargeBinary | BinaryView,
        )
        | (Binary | LargeBinary | BinaryView, FixedSizeBinary(_)) => BinaryView,
        _ if a.is_numeric() && b.is_numeric() => unite_numbers(a, b)?,
        // Zones only say how to print an instant. A time without one is no instant at all.
        (Timestamp(x, zone), Timestamp(y, other)) if zone.is_some() == other.is_some() => {
            Timestamp(*x.max(y), zone.clone())
        }
        (Date32 | Date64, Date32 | Date64) => Date64,
        (Duration(x), Duration(y)) => Duration(*x.max(y)),
        (Interval(_), Interval(_)) => Interval(IntervalUnit::MonthDayNano),
        (Time32(x), Time32(y)) => Time32(*x.max(y)),
        (Time32(x) | Time64(x), Time32(y) | Time64(y)) => Time64(*x.max(y)),
        (List(x) | FixedSizeList(x, _), List(y) | FixedSizeList(y, _)) => List(unite_fields(x, y)?),
        (
            List(x) | LargeList(x) | FixedSizeList(x, _),
            List(y) | LargeList(y) | FixedSizeList(y, _),
        ) => LargeList(unite_fields(x, y)?),
        (Struct(x), Struct(y)) => Struct(unite_structs(x, y)?),
        (Map(x, x_sorted), Map(y, y_sorted)) => Map(unite_entries(x, y)?, *x_sorted && *y_sorted),
        _ => return None,
    })
}

/// What `field`, one of a struct's `own` fields, is among the fields of another struct.
///
/// Letter case counts only where one of the two has fields that differ in nothing else.
pub(crate) fn counterpart<'a>(
    field: &FieldRef,
    own: &Fields,
    others: &'a Fields,
) -> Option<&'a FieldRef> {
    if let Some((_, exact)) = others.find(field.name()) {
        return Some(exact);
    }
    let is_alike = |other: &&FieldRef| names::same(other.name(), field.name());
    let is_unique = |fields: &Fields| fields.iter().filter(is_alike).count() == 1;
    others.iter().find(is_alike).filter(|_| is_unique(own) && is_unique(others))
}

fn unite_structs(a: &Fields, b: &Fields) -> Option<Fields> {
    let in_a = a.iter().map(|field| match counterpart(field, a, b) {
        Some(other) => unite_fields(field, other),
        None => Some(nullable(field)),
    });
    let only_in_b = b.iter().filter(|field| counterpart(field, b, a).is_none());
    in_a.chain(only_in_b.map(|field| Some(nullable(field)))).collect()
}

/// Writers disagree on what a map's key and value are called, so these go by position.
fn unite_entries(a: &FieldRef, b: &FieldRef) -> Option<FieldRef> {
    let (Struct(x), Struct(y)) = (a.data_type(), b.data_type()) else {
        return None;
    };
    let fields: Option<Fields> = x.iter().zip(y).map(|(x, y)| unite_fields(x, y)).collect();
    Some(Arc::new(Field::new(a.name(), Struct(fields?), false)))
}

fn unite_numbers(a: &DataType, b: &DataType) -> Option<DataType> {
    let bytes = |data_type: &DataType| data_type.primitive_width().unwrap_or(0);
    let wider = if bytes(a) >= bytes(b) { a } else { b };
    if a.is_floating() || b.is_floating() {
        let both = a.is_floating() && b.is_floating();
        return Some(if both { wider.clone() } else { Float64 });
    }
    if a.is_integer() && b.is_integer() {
        if a.is_signed_integer() == b.is_signed_integer() {
            return Some(wider.clone());
        }
        let signed_bytes = |t: &DataType| bytes(t) * if t.is_signed_integer() { 1 } else { 2 };
        match signed_bytes(a).max(signed_bytes(b)) {
            2 => return Some(Int16),
            4 => return Some(Int32),
            8 => return Some(Int64),
            _ => {}
        }
    }
    let ((a_whole, a_scale), (b_whole, b_scale)) = (digits(a)?, digits(b)?);
    let scale = a_scale.max(b_scale);
    let precision = u8::try_from(a_whole.max(b_whole) + i16::from(scale)).ok()?;
    if precision <= DECIMAL128_MAX_PRECISION {
        Some(Decimal128(precision, scale))
    } else {
        (precision <= DECIMAL256_MAX_PRECISION).then_some(Decimal256(precision, scale))
    }
}

/// The digits before and after the point.
fn digits(data_type: &DataType) -> Option<(i16, i8)> {
    Some(match *data_type {
        Int8 | UInt8 => (3, 0),
        Int16 | UInt16 => (5, 0),
        Int32 | UInt32 => (10, 0),
        Int64 => (19, 0),
        UInt64 => (20, 0),
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => (i16::from(precision) - i16::from(scale), scale),
        _ => return None,
    })
}
