//! The numbers, times and texts of a row as one run of bytes.
//!
//! A SHUFFLE moves every row to a random place. That costs a cache miss for each column, so it packs them first.
//! A packed row has a head, whose size its types fix, and a tail. The head is a bit for each NULL and then a cell
//! for each column. The tail has, column by column, what is too long for a cell. Equal rows give equal bytes.

use std::ops::Range;
use std::slice::ChunksExactMut;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, ByteView, LargeBinaryArray, LargeStringArray,
    MAX_INLINE_VIEW_LEN, make_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};
use datafusion::logical_expr::{ColumnarValue, Expr};

use crate::kernel::Kernel;
use crate::partitions::row_bytes;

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

/// The same values as numbers of a fixed width, or as views of bytes.
pub(crate) fn simplified(column: ArrayRef) -> Result<ArrayRef> {
    use DataType::*;
    Ok(match column.data_type() {
        Dictionary(_, values) => simplified(cast(&column, values)?)?,
        RunEndEncoded(_, values) => simplified(cast(&column, values.data_type())?)?,
        Boolean => cast(&column, &UInt8)?,
        Utf8View => Arc::new(column.as_string_view().clone().to_binary_view()),
        Utf8 | LargeUtf8 => simplified(cast(&column, &Utf8View)?)?,
        Binary | LargeBinary | BinaryView => cast(&column, &BinaryView)?,
        other if other.primitive_width().is_some() => column,
        _ => {
            let rows = row_bytes(&[ColumnarValue::Array(column)])?;
            cast(&rows.try_into_binary()?, &BinaryView)?
        }
    })
}

/// A column that is being packed. It has zeros beneath its NULLs.
enum Source {
    Fixed(Buffer, usize),
    Integers(ScalarBuffer<i64>),
    Decimals(ScalarBuffer<i128>),
    Texts { views: ScalarBuffer<u128>, data: Vec<Buffer> },
}

#[inline(always)]
fn cell_of(number: i128) -> i32 {
    match i32::try_from(number) {
        Ok(small) if small > IN_16_BYTES => small,
        _ if i64::try_from(number).is_ok() => IN_8_BYTES,
        _ => IN_16_BYTES,
    }
}

/// Returns whether any of the numbers is left for its tail.
fn write_numbers(
    numbers: &[impl Copy + Into<i128>],
    heads: ChunksExactMut<u8>,
    cell: usize,
) -> bool {
    let mut has_tails = false;
    for (head, number) in heads.zip(numbers) {
        let value = cell_of((*number).into());
        head[cell..cell + 4].copy_from_slice(&value.to_le_bytes());
        has_tails |= value <= IN_16_BYTES;
    }
    has_tails
}

fn append_number(number: i128, bytes: &mut Vec<u8>) {
    match cell_of(number) {
        IN_8_BYTES => bytes.extend_from_slice(&(number as i64).to_le_bytes()),
        IN_16_BYTES => bytes.extend_from_slice(&number.to_le_bytes()),
        _ => {}
    }
}

impl Source {
    fn of(simple: &ArrayRef) -> Self {
        let data = simple.to_data();
        let width = data.data_type().primitive_width().unwrap_or(size_of::<u128>());
        let mut values =
            data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width);
        if let Some(nulls) = data.nulls().filter(|it| it.null_count() > 0) {
            let mut zeroed = MutableBuffer::from_len_zeroed(values.len());
            for (first, end) in nulls.valid_slices() {
                let present = first * width..end * width;
                zeroed[present.clone()].copy_from_slice(&values[present]);
            }
            values = zeroed.into();
        }
        match data.data_type() {
            DataType::BinaryView => {
                Self::Texts { views: values.into(), data: data.buffers()[1..].to_vec() }
            }
            DataType::Int64 => Self::Integers(values.into()),
            DataType::Decimal128(..) => Self::Decimals(values.into()),
            _ => Self::Fixed(values, width),
        }
    }

    /// Returns whether any of the rows has something for its tail.
    fn write_cells(&self, rows: Range<usize>, heads: ChunksExactMut<u8>, cell: usize) -> bool {
        match self {
            Self::Fixed(values, width) => by_width!(*width, |width| {
                for (head, value) in heads.zip(values[rows.start * width..].chunks_exact(width)) {
                    head[cell..cell + width].copy_from_slice(value);
                }
                false
            }),
            Self::Integers(integers) => write_numbers(&integers[rows], heads, cell),
            Self::Decimals(decimals) => write_numbers(&decimals[rows], heads, cell),
            Self::Texts { views, .. } => {
                for (head, view) in heads.zip(&views[rows]) {
                    head[cell] = u8::try_from(*view as u32).unwrap_or(LONG_TEXT);
                }
                true
            }
        }
    }

    #[inline(always)]
    fn append_tail(&self, row: usize, bytes: &mut Vec<u8>) {
        match self {
            Self::Fixed(..) => {}
            Self::Integers(integers) => append_number(integers[row].into(), bytes),
            Self::Decimals(decimals) => append_number(decimals[row], bytes),
            Self::Texts { views, data } => {
                let view = ByteView::from(views[row]);
                if view.length >= LONG_TEXT.into() {
                    bytes.extend_from_slice(&view.length.to_le_bytes());
                }
                let text = match view.length {
                    // A short text lies in its view, after its length.
                    ..=MAX_INLINE_VIEW_LEN => {
                        &views.inner()[row * size_of::<u128>() + size_of::<u32>()..]
                    }
                    _ => &data[view.buffer_index as usize][view.offset as usize..],
                };
                append(bytes, text, view.length as usize).expect("Arrow has checked the view");
            }
        }
    }
}

/// Packs columns of any type. Only those that [`can_pack`] allows can be unpacked.
pub(crate) struct Packer {
    columns: Vec<ArrayRef>,
    sources: Vec<Source>,
    cells: Vec<usize>,
    head_bytes: usize,
}

impl Packer {
    pub fn new(columns: &[ArrayRef]) -> Result<Self> {
        let columns = columns.iter().cloned().map(simplified).collect::<Result<Vec<_>>>()?;
        let (cells, head_bytes) = layout(columns.iter().map(|column| column.data_type()));
        Ok(Self { sources: columns.iter().map(Source::of).collect(), columns, cells, head_bytes })
    }

    /// Appends row after row to `bytes`, and calls `ended` with them after each.
    pub fn pack(&self, bytes: &mut Vec<u8>, mut ended: impl FnMut(&mut Vec<u8>)) {
        let mut heads = Vec::new();
        let mut with_tails = Vec::new();
        for stretch in stretches(self.columns.first().map_or(0, |column| column.len())) {
            heads.clear();
            heads.resize(stretch.len() * self.head_bytes, 0);
            with_tails.clear();
            for (place, (source, cell)) in self.sources.iter().zip(&self.cells).enumerate() {
                self.mark_nulls(place, stretch.start, &mut heads);
                let heads = heads.chunks_exact_mut(self.head_bytes);
                if source.write_cells(stretch.clone(), heads, *cell) {
                    with_tails.push(source);
                }
            }
            for (row, head) in stretch.zip(heads.chunks_exact(self.head_bytes)) {
                bytes.extend_from_slice(head);
                with_tails.iter().for_each(|source| source.append_tail(row, bytes));
                ended(bytes);
            }
        }
    }

    fn mark_nulls(&self, place: usize, first: usize, heads: &mut [u8]) {
        let nulls = self.columns[place].nulls().filter(|it| it.null_count() > 0);
        let Some(nulls) = nulls else { return };
        for (row, head) in (first..).zip(heads.chunks_exact_mut(self.head_bytes)) {
            head[place / 8] |= u8::from(nulls.is_null(row)) << (place % 8);
        }
    }
}

fn pack(columns: &[ArrayRef]) -> Result<LargeBinaryArray> {
    let rows = columns.first().map_or(0, |column| column.len());
    let mut bytes = Vec::new();
    let mut ends = Vec::with_capacity(rows + 1);
    ends.push(0);
    Packer::new(columns)?.pack(&mut bytes, |bytes| {
        if ends.len() == STRETCH_ROWS {
            reserve_for_all(bytes, rows);
        }
        ends.push(bytes.len() as i64);
    });
    Ok(LargeBinaryArray::try_new(OffsetBuffer::new(ends.into()), bytes.into(), None)?)
}

/// A column that is being unpacked.
enum Target {
    Fixed(MutableBuffer, usize),
    Integers(Vec<i64>),
    Decimals(Vec<i128>),
    Texts { ends: Vec<i64>, bytes: Vec<u8> },
}

/// A row's head, and all bytes from what is left of its tail on, those of later rows too.
type Row<'a> = (&'a [u8], &'a [u8]);

fn damaged() -> DataFusionError {
    internal_datafusion_err!("a packed row does not have the columns that were planned")
}

impl Target {
    fn new(kind: &DataType, rows: usize) -> Self {
        match (kind, kind.primitive_width()) {
            (DataType::Int64, _) => Self::Integers(vec![0; rows]),
            (DataType::Decimal128(..), _) => Self::Decimals(vec![0; rows]),
            (_, Some(width)) => Self::Fixed(MutableBuffer::from_len_zeroed(rows * width), width),
            (_, None) => Self::Texts { ends: vec![0; rows + 1], bytes: Vec::new() },
        }
    }

    /// `None` if the bytes run out.
    fn read(&mut self, cell: usize, first: usize, rows: &mut [Row]) -> Option<()> {
        match self {
            Self::Fixed(values, width) => by_width!(*width, |width| {
                let values = values.as_slice_mut()[first * width..].chunks_exact_mut(width);
                for (value, (head, _)) in values.zip(rows) {
                    value.copy_from_slice(&head[cell..cell + width]);
                }
            }),
            Self::Integers(integers) => {
                for (integer, row) in integers[first..].iter_mut().zip(rows) {
                    *integer = read_number(row, cell)?.try_into().ok()?;
                }
            }
            Self::Decimals(decimals) => {
                for (decimal, row) in decimals[first..].iter_mut().zip(rows) {
                    *decimal = read_number(row, cell)?;
                }
            }
            Self::Texts { ends, bytes } => {
                // As a local, its length stays in a register.
                let mut texts = std::mem::take(bytes);
                for (end, (head, tail)) in ends[first + 1..].iter_mut().zip(rows) {
                    let length = match head[cell] {
                        LONG_TEXT => u32::from_le_bytes(take(tail)?) as usize,
                        short => short.into(),
                    };
                    append(&mut texts, tail, length)?;
                    *tail = &tail[length..];
                    *end = texts.len() as i64;
                }
                if first == 0 {
                    reserve_for_all(&mut texts, ends.len() - 1);
                }
                *bytes = texts;
            }
        }
        Some(())
    }

    fn finish(self, kind: &DataType, rows: usize, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let values: Buffer = match self {
            Self::Fixed(values, _) => values.into(),
            Self::Integers(integers) => integers.into(),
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

#[inline(always)]
fn read_number((head, tail): &mut Row, cell: usize) -> Option<i128> {
    Some(match i32::from_le_bytes(*head[cell..].first_chunk()?) {
        small if small > IN_16_BYTES => small.into(),
        IN_8_BYTES => i64::from_le_bytes(take(tail)?).into(),
        _ => i128::from_le_bytes(take(tail)?),
    })
}

fn take<const N: usize>(tail: &mut &[u8]) -> Option<[u8; N]> {
    tail.split_off(..N)?.try_into().ok()
}

/// The columns, of `types`, that `packed` was made of.
pub fn unpack(packed: &dyn Array, types: &[DataType]) -> Result<Vec<ArrayRef>> {
    let packed = packed.as_binary_opt::<i64>().ok_or_else(damaged)?;
    let (count, offsets, bytes) = (packed.len(), packed.value_offsets(), packed.value_data());
    let (cells, head_bytes) = layout(types.iter());
    let mut targets: Vec<_> = types.iter().map(|kind| Target::new(kind, count)).collect();
    let mut any_null = vec![0; types.len().div_ceil(8)];
    let mut rows = Vec::with_capacity(STRETCH_ROWS);
    for stretch in stretches(count) {
        rows.clear();
        for start in &offsets[stretch.clone()] {
            let (head, tail) =
                bytes[*start as usize..].split_at_checked(head_bytes).ok_or_else(damaged)?;
            any_null.iter_mut().zip(head).for_each(|(any, bits)| *any |= bits);
            rows.push((head, tail));
        }
        for (target, cell) in targets.iter_mut().zip(&cells) {
            target.read(*cell, stretch.start, &mut rows).ok_or_else(damaged)?;
        }
        let ends = rows.iter().map(|(_, rest)| (bytes.len() - rest.len()) as i64);
        if !ends.eq(offsets[stretch.start + 1..=stretch.end].iter().copied()) {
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
