//! The numbers, times and texts of a row as one run of bytes.
//!
//! A SHUFFLE moves every row to a random place. That costs a cache miss for each column, so it packs them first.
//! A packed row has a head, whose size its types fix, and a tail. The head is a bit for each NULL and then a cell
//! for each column. The tail has, column by column, what is too long for a cell. Equal rows give equal bytes.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BinaryViewArray, LargeBinaryArray, LargeStringArray,
    make_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type};
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::logical_expr::{ColumnarValue, Expr};

use crate::fingerprints::simplified;
use crate::kernel::Kernel;

/// The rows that are worked on at a time, which then stay in a core's cache.
const STRETCH_ROWS: usize = 128;
/// In a decimal's cell: all 16 bytes of it are in the tail.
const WIDE_DECIMAL: i64 = i64::MIN;
/// In a text's cell, which else has its length: that is in the tail, before the text.
const LONG_TEXT: u8 = u8::MAX;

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
        Decimal128(..) => Some(size_of::<i64>()),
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

enum Values {
    Fixed(Buffer, usize),
    Decimals(ScalarBuffer<i128>),
    Texts(BinaryViewArray),
}

struct Source {
    values: Values,
    nulls: Option<NullBuffer>,
}

fn narrow(decimal: i128) -> Option<i64> {
    i64::try_from(decimal).ok().filter(|it| *it != WIDE_DECIMAL)
}

impl Source {
    fn of(column: &ArrayRef) -> Result<Self> {
        let column = simplified(Arc::clone(column))?;
        let values = if let Some(texts) = column.as_binary_view_opt() {
            Values::Texts(texts.clone())
        } else if let Some(decimals) = column.as_primitive_opt::<Decimal128Type>() {
            Values::Decimals(decimals.values().clone())
        } else {
            let width = column.data_type().primitive_width().unwrap_or_default();
            let data = column.to_data();
            Values::Fixed(data.buffers()[0].slice(data.offset() * width), width)
        };
        Ok(Self { values, nulls: column.nulls().filter(|it| it.null_count() > 0).cloned() })
    }

    fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|it| it.is_null(row))
    }

    fn add_tails(&self, sizes: &mut [usize]) {
        let present = sizes.iter_mut().enumerate().filter(|(row, _)| !self.is_null(*row));
        match &self.values {
            Values::Fixed(..) => {}
            Values::Decimals(decimals) => {
                let wide = present.filter(|(row, _)| narrow(decimals[*row]).is_none());
                wide.for_each(|(_, size)| *size += size_of::<i128>());
            }
            Values::Texts(texts) => {
                for (row, size) in present {
                    let length = texts.views()[row] as u32 as usize;
                    let is_long = length >= usize::from(LONG_TEXT);
                    *size += length + usize::from(is_long) * size_of::<u32>();
                }
            }
        }
    }

    /// `rows` has the head of each row from `first` on, and what is left of its tail.
    fn write(&self, place: usize, cell: usize, first: usize, rows: &mut [(&mut [u8], &mut [u8])]) {
        if self.nulls.is_some() {
            let absent = (first..).zip(&mut *rows).filter(|(row, _)| self.is_null(*row));
            absent.for_each(|(_, (head, _))| head[place / 8] |= 1 << (place % 8));
        }
        let present = (first..).zip(rows).filter(|(row, _)| !self.is_null(*row));
        match &self.values {
            Values::Fixed(values, width) => by_width!(*width, |width| {
                let values = values.as_slice();
                for (row, (head, _)) in present {
                    head[cell..cell + width].copy_from_slice(&values[row * width..][..width]);
                }
            }),
            Values::Decimals(decimals) => {
                for (row, (head, tail)) in present {
                    let short = narrow(decimals[row]).unwrap_or_else(|| {
                        put(tail, &decimals[row].to_le_bytes());
                        WIDE_DECIMAL
                    });
                    head[cell..cell + 8].copy_from_slice(&short.to_le_bytes());
                }
            }
            Values::Texts(texts) => {
                for (row, (head, tail)) in present {
                    let text = texts.value(row);
                    head[cell] = u8::try_from(text.len()).unwrap_or(LONG_TEXT);
                    if head[cell] == LONG_TEXT {
                        put(tail, &(text.len() as u32).to_le_bytes());
                    }
                    put(tail, text);
                }
            }
        }
    }
}

fn put(tail: &mut &mut [u8], bytes: &[u8]) {
    let (filled, rest) = std::mem::take(tail).split_at_mut(bytes.len());
    match bytes {
        [byte] => filled[0] = *byte,
        _ => filled.copy_from_slice(bytes),
    }
    *tail = rest;
}

fn stretches(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(STRETCH_ROWS).map(move |first| first..rows.min(first + STRETCH_ROWS))
}

fn pack(columns: &[ArrayRef]) -> Result<LargeBinaryArray> {
    let (cells, head_bytes) = layout(columns.iter().map(|column| column.data_type()));
    let sources = columns.iter().map(Source::of).collect::<Result<Vec<_>>>()?;
    let mut sizes = vec![head_bytes; columns.first().map_or(0, |column| column.len())];
    sources.iter().for_each(|source| source.add_tails(&mut sizes));

    let mut bytes = vec![0; sizes.iter().sum()];
    let mut free = &mut bytes[..];
    let mut rows = Vec::with_capacity(STRETCH_ROWS);
    for stretch in stretches(sizes.len()) {
        rows.clear();
        for size in &sizes[stretch.clone()] {
            let row;
            (row, free) = free.split_at_mut(*size);
            rows.push(row.split_at_mut(head_bytes));
        }
        for (place, (source, cell)) in sources.iter().zip(&cells).enumerate() {
            source.write(place, *cell, stretch.start, &mut rows);
        }
    }
    Ok(LargeBinaryArray::try_new(OffsetBuffer::from_lengths(sizes), bytes.into(), None)?)
}

/// A column that is being unpacked.
enum Target {
    Fixed(MutableBuffer, usize),
    Decimals(Vec<i128>),
    Texts { ends: Vec<i64>, bytes: Vec<u8> },
}

fn damaged() -> DataFusionError {
    internal_datafusion_err!("a packed row does not have the columns that were planned")
}

impl Target {
    fn new(kind: &DataType, rows: usize) -> Self {
        match (kind, kind.primitive_width()) {
            (DataType::Decimal128(..), _) => Self::Decimals(Vec::with_capacity(rows)),
            (_, Some(width)) => Self::Fixed(MutableBuffer::from_len_zeroed(rows * width), width),
            (_, None) => {
                let mut ends = Vec::with_capacity(rows + 1);
                ends.push(0);
                Self::Texts { ends, bytes: Vec::with_capacity(rows) }
            }
        }
    }

    /// `None` if a tail is too short.
    fn read(&mut self, cell: usize, first: usize, rows: &mut [(&[u8], &[u8])]) -> Option<()> {
        match self {
            Self::Fixed(values, width) => by_width!(*width, |width| {
                let values = values.as_slice_mut()[first * width..].chunks_exact_mut(width);
                for (value, (head, _)) in values.zip(rows) {
                    value.copy_from_slice(&head[cell..cell + width]);
                }
            }),
            Self::Decimals(decimals) => {
                for (head, tail) in rows {
                    decimals.push(match i64::from_le_bytes(*head[cell..].first_chunk()?) {
                        WIDE_DECIMAL => i128::from_le_bytes(take(tail)?),
                        short => short.into(),
                    });
                }
            }
            Self::Texts { ends, bytes } => {
                for (head, tail) in rows {
                    let length = match head[cell] {
                        LONG_TEXT => u32::from_le_bytes(take(tail)?) as usize,
                        short => short.into(),
                    };
                    match tail.split_off(..length)? {
                        [byte] => bytes.push(*byte),
                        text => bytes.extend_from_slice(text),
                    }
                    ends.push(bytes.len() as i64);
                }
            }
        }
        Some(())
    }

    fn finish(self, kind: &DataType, rows: usize, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let values: Buffer = match self {
            Self::Fixed(values, _) => values.into(),
            Self::Decimals(decimals) => decimals.into(),
            Self::Texts { ends, bytes } => {
                let ends = OffsetBuffer::new(ends.into());
                return Ok(match kind.is_string() {
                    true => cast(&LargeStringArray::try_new(ends, bytes.into(), nulls)?, kind)?,
                    false => cast(&LargeBinaryArray::try_new(ends, bytes.into(), nulls)?, kind)?,
                });
            }
        };
        let data = ArrayData::builder(kind.clone()).len(rows).add_buffer(values).nulls(nulls);
        Ok(make_array(data.build()?))
    }
}

fn take<const N: usize>(tail: &mut &[u8]) -> Option<[u8; N]> {
    tail.split_off(..N)?.try_into().ok()
}

/// The columns, of `types`, that `packed` was made of.
pub fn unpack(packed: &dyn Array, types: &[DataType]) -> Result<Vec<ArrayRef>> {
    let packed = packed.as_binary_opt::<i64>().ok_or_else(damaged)?;
    let count = packed.len();
    let (cells, head_bytes) = layout(types.iter());
    let mut targets: Vec<_> = types.iter().map(|kind| Target::new(kind, count)).collect();
    let mut any_null = vec![0; types.len().div_ceil(8)];
    let mut rows = Vec::with_capacity(STRETCH_ROWS);
    for stretch in stretches(count) {
        rows.clear();
        for row in stretch.clone() {
            let (head, tail) =
                packed.value(row).split_at_checked(head_bytes).ok_or_else(damaged)?;
            any_null.iter_mut().zip(head).for_each(|(any, bits)| *any |= bits);
            rows.push((head, tail));
        }
        for (target, cell) in targets.iter_mut().zip(&cells) {
            target.read(*cell, stretch.start, &mut rows).ok_or_else(damaged)?;
        }
        if rows.iter().any(|(_, tail)| !tail.is_empty()) {
            return Err(damaged());
        }
    }
    let finish = |(place, (target, kind)): (usize, (Target, &DataType))| {
        let is_null = |bits: &[u8]| bits[place / 8] >> (place % 8) & 1 == 1;
        let present = || BooleanBuffer::collect_bool(count, |row| !is_null(packed.value(row)));
        target.finish(kind, count, is_null(&any_null).then(|| present().into()))
    };
    targets.into_iter().zip(types).enumerate().map(finish).collect()
}

#[cfg(test)]
mod tests {
    use arrow::array::{Decimal128Array, Int64Array, StringArray};
    use arrow::compute::nullif;
    use arrow::datatypes::TimeUnit;

    use super::*;

    const ROWS: usize = 3 * STRETCH_ROWS + 5;

    /// Each has other rows NULL, with values left beneath them. The first has none.
    fn columns() -> Vec<ArrayRef> {
        use DataType::*;
        let numbers = Int64Array::from_iter_values((0..ROWS as i64).map(|it| it % 200 - 100));
        let texts = (0..ROWS).map(|it| "é".repeat(it / 2) + &"x".repeat(it % 2));
        let texts = StringArray::from_iter_values(texts);
        let edges = [0, i64::MIN.into(), i64::MAX.into(), 10i128.pow(37)];
        let decimals = (0..ROWS).map(|it| edges[it / 3 % 4] + it as i128 % 3 - 1);
        let zoned = Timestamp(TimeUnit::Millisecond, Some("+01:00".into()));
        let fixed = [Int64, Int8, Int16, Float32, Date32, zoned, Decimal256(50, 2)];
        let varying = [Utf8, LargeUtf8, Utf8View, Binary, LargeBinary, BinaryView];
        let columns = (fixed.iter().map(|kind| cast(&numbers, kind).unwrap()))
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
