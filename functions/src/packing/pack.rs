//! Turns columns into packed rows, a stretch at a time: first the heads, column by column, and then each row.

use std::ops::Range;
use std::slice::ChunksExactMut;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ByteView, LargeBinaryArray, MAX_INLINE_VIEW_LEN};
use arrow::buffer::{Buffer, MutableBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::ColumnarValue;

use super::{
    IN_8_BYTES, IN_16_BYTES, LONG_TEXT, STRETCH_ROWS, append, layout, reserve_for_all, stretches,
};
use crate::partitions::row_bytes;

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

pub(super) fn pack(columns: &[ArrayRef]) -> Result<LargeBinaryArray> {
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
