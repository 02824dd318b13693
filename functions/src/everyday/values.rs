//! Functions of any value or any number: `hash`, `typeof`, `isinf` and `isfinite`.
//!
//! `hash` feeds a plain encoding of each value to XXH64 with a fixed seed. The encoding does not depend
//! on the width of a number, the unit of a timestamp or the layout of a string, so equal values have
//! one hash in every file and on every node.

use std::hash::Hasher;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::DataType::{self, Boolean, Int64, Utf8View};
use arrow::datatypes::{Decimal128Type, Float64Type, Int64Type, TimeUnit};
use datafusion::common::Result;
use twox_hash::XxHash64;

use super::scalar::Kind::{Any, Number};
use super::scalar::{Call, Function, sql_name};

const NULL_HASH: u64 = 0x9e37_79b9_7f4a_7c15;

pub(super) fn functions() -> Vec<Function> {
    vec![
        Function::new(&["hash"]).form(&[Any], Int64, hash).repeating(),
        Function::new(&["typeof"]).form(&[Any], Utf8View, type_name),
        Function::new(&["isinf", "is_infinite"]).form(&[Number], Boolean, |call| {
            call.booleans(&mut |row| Ok(Some(row.number(0).is_infinite())))
        }),
        Function::new(&["isfinite", "is_finite"]).form(&[Number], Boolean, |call| {
            call.booleans(&mut |row| Ok(Some(row.number(0).is_finite())))
        }),
    ]
}

fn type_name(call: &Call) -> Result<ArrayRef> {
    let name = call.rows().next().map(|row| sql_name(row.value(0).0.data_type()));
    let names: StringViewArray = call.rows().map(|_| name.as_deref()).collect();
    Ok(Arc::new(names))
}

fn hash(call: &Call) -> Result<ArrayRef> {
    let mut columns = Vec::new();
    if let Some(row) = call.rows().next() {
        for position in 0..row.len() {
            columns.push(hashes(row.value(position).0)?);
        }
    }
    let combined = call.rows().map(|row| {
        let mut parts = columns.iter().enumerate().map(|(at, column)| column[row.value(at).1]);
        // Without its sign bit, so that `hash(x) % 10` is never negative.
        (combine(&mut parts) >> 1) as i64
    });
    Ok(Arc::new(Int64Array::from_iter_values(combined)))
}

fn digest(bytes: &[u8]) -> u64 {
    XxHash64::oneshot(0, bytes)
}

fn combine(hashes: &mut dyn Iterator<Item = u64>) -> u64 {
    let mut hasher = XxHash64::with_seed(0);
    hashes.for_each(|hash| hasher.write(&hash.to_le_bytes()));
    hasher.finish()
}

/// One hash for each row.
fn hashes(array: &dyn Array) -> Result<Vec<u64>> {
    let mut hashes = hashes_ignoring_nulls(array)?;
    if let Some(nulls) = array.logical_nulls() {
        let null_rows = hashes.iter_mut().zip(&nulls).filter(|(_, is_valid)| !is_valid);
        null_rows.for_each(|(hash, _)| *hash = NULL_HASH);
    }
    Ok(hashes)
}

fn hashes_ignoring_nulls(array: &dyn Array) -> Result<Vec<u64>> {
    use DataType::*;
    let via = |data_type: DataType| hashes(&cast(array, &data_type)?);
    let rows = 0..array.len();
    Ok(match array.data_type() {
        Null => vec![NULL_HASH; array.len()],
        Dictionary(_, values) => via(values.as_ref().clone())?,
        Int64 => {
            let values = array.as_primitive::<Int64Type>().values();
            values.iter().map(|value| decimal_hash((*value).into(), 0)).collect()
        }
        Boolean | Int8 | Int16 | Int32 | UInt8 | UInt16 | UInt32 | Date32 => via(Int64)?,
        Date64 => via(Date32)?,
        UInt64 => via(Decimal128(20, 0))?,
        Decimal32(precision, scale) | Decimal64(precision, scale) => {
            via(Decimal128(*precision, *scale))?
        }
        Decimal128(_, scale) => {
            let values = array.as_primitive::<Decimal128Type>().values();
            values.iter().map(|value| decimal_hash(*value, *scale)).collect()
        }
        Timestamp(unit, _) | Duration(unit) => {
            let ticks = cast(array, &Int64)?;
            let ticks = ticks.as_primitive::<Int64Type>().values();
            ticks.iter().map(|ticks| decimal_hash((*ticks).into(), digits(*unit))).collect()
        }
        Float16 | Float32 => via(Float64)?,
        Float64 => array.as_primitive::<Float64Type>().values().iter().map(float_hash).collect(),
        BinaryView => rows.map(|row| digest(array.as_binary_view().value(row))).collect(),
        Utf8View => rows.map(|row| digest(array.as_string_view().value(row).as_bytes())).collect(),
        Binary | LargeBinary | FixedSizeBinary(_) => via(BinaryView)?,
        Struct(_) => {
            let fields = array.as_struct().columns().iter().map(|field| hashes(field));
            let fields = fields.collect::<Result<Vec<_>>>()?;
            rows.map(|row| combine(&mut fields.iter().map(|field| field[row]))).collect()
        }
        List(_) => list_hashes(array.as_list::<i32>().values(), array.as_list::<i32>().offsets())?,
        Map(..) => list_hashes(array.as_map().entries(), array.as_map().offsets())?,
        LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item) => {
            via(List(Arc::clone(item)))?
        }
        _ => via(Utf8View)?,
    })
}

fn digits(unit: TimeUnit) -> i8 {
    match unit {
        TimeUnit::Second => 0,
        TimeUnit::Millisecond => 3,
        TimeUnit::Microsecond => 6,
        TimeUnit::Nanosecond => 9,
    }
}

/// Zeros at the end of the fraction do not count.
fn decimal_hash(mut value: i128, mut scale: i8) -> u64 {
    while scale > 0 && value % 10 == 0 {
        value /= 10;
        scale -= 1;
    }
    XxHash64::oneshot(scale as u64, &value.to_le_bytes())
}

fn float_hash(value: &f64) -> u64 {
    // Adding zero turns -0.0 into 0.0.
    let canonical = if value.is_nan() { f64::NAN } else { value + 0.0 };
    digest(&canonical.to_le_bytes())
}

fn list_hashes(elements: &dyn Array, offsets: &[i32]) -> Result<Vec<u64>> {
    let elements = hashes(elements)?;
    let lists = offsets.windows(2).map(|ends| &elements[ends[0] as usize..ends[1] as usize]);
    Ok(lists.map(|list| combine(&mut list.iter().copied())).collect())
}
