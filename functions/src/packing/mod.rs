//! The numbers, times and texts of a row as one run of bytes.
//!
//! A SHUFFLE moves every row to a random place. That costs a cache miss for each column, so it packs them first.
//! A packed row has a head, whose size its types fix, and a tail. The head is a bit for each NULL and then a cell
//! for each column. The tail has, column by column, what is too long for a cell. Equal rows give equal bytes.

/// With a constant width, a copy is one instruction and not a call.
macro_rules! by_width {
    ($width:expr, |$constant:ident| $body:expr) => {
        match $width {
            4 => by_width!(@ 4, $constant, $body),
            8 => by_width!(@ 8, $constant, $body),
            other => by_width!(@ other, $constant, $body),
        }
    };
    (@ $value:expr, $constant:ident, $body:expr) => {{
        let $constant: usize = $value;
        $body
    }};
}

mod pack;
mod unpack;

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::logical_expr::{ColumnarValue, Expr};

use self::pack::pack;
pub(crate) use self::pack::{Packer, simplified};
pub use self::unpack::unpack;
use crate::kernel::Kernel;

/// The rows that are worked on at a time, which then stay in a core's cache.
const STRETCH_ROWS: usize = 128;
/// Most 64-bit integers and decimals fit a cell of 32 bits. These two say that one is in the tail, and how long.
const IN_8_BYTES: i32 = i32::MIN;
const IN_16_BYTES: i32 = i32::MIN + 1;
/// In a text's cell, which else has its length: that is in the tail, before the text.
const LONG_TEXT: u8 = u8::MAX;
/// Copying this many bytes takes less time than a copy that must first look at the length.
const SHORT_COPY_BYTES: usize = 48;

pub(crate) static PACK: Kernel = Kernel {
    name: "pack_row",
    result_type: |types| types.iter().all(can_pack).then_some(DataType::LargeBinary),
    run: |args| Ok(ColumnarValue::Array(Arc::new(pack(&ColumnarValue::values_to_arrays(args)?)?))),
    is_strict: false,
};

pub fn can_pack(kind: &DataType) -> bool {
    cell_bytes(kind).is_some()
}

/// One value for all of `columns`, whose types must be those that [`unpack`] will be given.
pub fn pack_row(columns: Vec<Expr>) -> Expr {
    PACK.call(columns)
}

fn cell_bytes(kind: &DataType) -> Option<usize> {
    use DataType::*;
    match kind {
        Int64 | Decimal128(..) => Some(size_of::<i32>()),
        Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => Some(1),
        other => other.primitive_width(),
    }
}

/// Where each column's cell begins, and the size of a head.
fn layout<'a>(types: impl ExactSizeIterator<Item = &'a DataType>) -> (Vec<usize>, usize) {
    let mut end = types.len().div_ceil(8);
    let cells = types.map(|kind| (end, end += cell_bytes(kind).unwrap_or_default()).0).collect();
    (cells, end)
}

/// Appends the first `length` bytes of `from`. `None` if it has fewer.
#[inline(always)]
fn append(bytes: &mut Vec<u8>, from: &[u8], length: usize) -> Option<()> {
    match from.first_chunk::<SHORT_COPY_BYTES>() {
        Some(more) if length <= SHORT_COPY_BYTES => {
            let end = bytes.len() + length;
            bytes.extend_from_slice(more);
            bytes.truncate(end);
        }
        _ => bytes.extend_from_slice(from.get(..length)?),
    }
    Some(())
}

fn stretches(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(STRETCH_ROWS).map(move |first| first..rows.min(first + STRETCH_ROWS))
}

/// `bytes` are those of the first stretch. It makes room for all `rows`, unless the rest would be a wild guess.
fn reserve_for_all(bytes: &mut Vec<u8>, rows: usize) {
    const MOST_GUESSED_BYTES: usize = 4 << 20;
    let guess = bytes.len() * rows.saturating_sub(STRETCH_ROWS) / STRETCH_ROWS;
    bytes.reserve_exact(MOST_GUESSED_BYTES.min(guess + guess / 6) + SHORT_COPY_BYTES);
}

#[cfg(test)]
mod tests {
    use arrow::array::{ArrayRef, Decimal128Array, Int64Array, LargeBinaryArray, StringArray};
    use arrow::compute::{cast, nullif};
    use arrow::datatypes::TimeUnit;

    use super::*;

    const ROWS: usize = 3 * STRETCH_ROWS + 5;

    /// Each has other rows NULL, with values left beneath them. The first has none.
    fn columns() -> Vec<ArrayRef> {
        use DataType::*;
        let numbers = Int64Array::from_iter_values((0..ROWS as i64).map(|it| it % 200 - 100));
        let texts = (0..ROWS).map(|it| "é".repeat(it / 2) + &"x".repeat(it % 2));
        let texts = StringArray::from_iter_values(texts);
        let edges: [i64; 5] = [0, i32::MIN.into(), i32::MAX.into(), i64::MIN, i64::MAX];
        let edges = [&edges.map(i128::from)[..], &[10i128.pow(37)]].concat();
        let decimals = (0..ROWS).map(|it| edges[it / 5 % 6] + it as i128 % 5 - 2);
        let integers = Int64Array::from_iter_values(decimals.clone().map(|it| it as i64));
        let zoned = Timestamp(TimeUnit::Millisecond, Some("+01:00".into()));
        let fixed = [Int64, Int8, Int16, Float32, Date32, zoned, Decimal256(50, 2)];
        let varying = [Utf8, LargeUtf8, Utf8View, Binary, LargeBinary, BinaryView];
        let columns = (fixed.iter().map(|kind| cast(&numbers, kind).unwrap()))
            .chain([Arc::new(integers) as ArrayRef])
            .chain([Arc::new(Decimal128Array::from_iter_values(decimals)) as ArrayRef])
            .chain(varying.iter().map(|kind| cast(&texts, kind).unwrap()));
        let with_nulls = |(place, column): (usize, ArrayRef)| {
            let is_null = (0..ROWS).map(|row| place > 0 && row % (place + 4) == 2);
            nullif(&column, &is_null.collect::<Vec<_>>().into()).unwrap()
        };
        columns.enumerate().map(with_nulls).collect()
    }

    fn types_of(columns: &[ArrayRef]) -> Vec<DataType> {
        columns.iter().map(|column| column.data_type().clone()).collect()
    }

    #[test]
    fn any_stretch_of_rows_comes_back_as_it_was() {
        for (first, count) in [(0, ROWS), (3, ROWS - 4), (255, 1), (9, 0)] {
            let columns: Vec<_> = columns().iter().map(|it| it.slice(first, count)).collect();
            let packed = pack(&columns).unwrap();
            let unpacked = unpack(&packed, &types_of(&columns)).unwrap();
            assert_eq!(unpacked, columns);
            // What lay beneath the NULLs is gone by now.
            assert_eq!(pack(&unpacked).unwrap(), packed);
        }
    }

    #[test]
    fn a_row_of_any_other_length_is_an_error() {
        let columns = columns();
        let packed = pack(&columns).unwrap();
        let row = [packed.value(ROWS - 2), &[0]].concat();
        for length in 0..=row.len() {
            let cut = LargeBinaryArray::from_iter_values([&row[..length]]);
            assert_eq!(unpack(&cut, &types_of(&columns)).is_ok(), length == row.len() - 1);
        }
    }
}
