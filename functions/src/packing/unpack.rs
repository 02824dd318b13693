//! Turns packed rows back into columns. They may come from a peer, so a row of another length is an error.

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, LargeBinaryArray, LargeStringArray, make_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::{DataFusionError, Result, internal_datafusion_err};

use super::{
    IN_8_BYTES, IN_16_BYTES, LONG_TEXT, STRETCH_ROWS, append, layout, reserve_for_all, stretches,
};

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
