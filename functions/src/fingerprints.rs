//! The functions of a SHUFFLE: the fingerprint of a row, and small sets of the first bits of fingerprints.
//!
//! A row is laid out as one cell for each column, and those bytes are hashed. A cell is a tag and then the
//! value, or the hash of a value that is too long for it. A tag of 0 means NULL.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Int64Array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::logical_expr::ColumnarValue;
use twox_hash::XxHash3_128;

use crate::kernel::Kernel;
use crate::partitions::row_bytes;

const FINGERPRINT_BITS: i64 = 126;
const FINGERPRINT_TYPE: DataType = DataType::Decimal128(38, 0);
const HASH_BYTES: usize = 16;
/// The rows that are laid out at a time, which then stay in a core's cache.
const STRETCH_ROWS: usize = 128;
const MOST_SET_BITS: i64 = 24;

pub(crate) static KERNELS: [&Kernel; 4] = [&FINGERPRINT, &FIRST_BITS, &BIT_SET, &IN_BIT_SET];

/// `(values...)`: 126 bits that tell rows apart, whatever their encoding.
static FINGERPRINT: Kernel = Kernel {
    name: "row_fingerprint",
    result_type: |_| Some(FINGERPRINT_TYPE),
    run: fingerprint,
    is_strict: false,
};

/// `(fingerprint, count)`: its first bits, up to 63 of them.
static FIRST_BITS: Kernel = Kernel {
    name: "fingerprint_bits",
    result_type: |types| (types == [FINGERPRINT_TYPE, DataType::Int64]).then_some(DataType::Int64),
    run: first_bits,
    is_strict: true,
};

/// `(numbers)`: bytes with a bit for each number of the list.
static BIT_SET: Kernel = Kernel {
    name: "bit_set_of",
    result_type: |types| match types {
        [DataType::List(item)] if *item.data_type() == DataType::Int64 => Some(DataType::Binary),
        _ => None,
    },
    run: bit_set,
    is_strict: false,
};

/// `(number, set)`, where the set is the same for all rows.
static IN_BIT_SET: Kernel = Kernel {
    name: "in_bit_set",
    result_type: |types| {
        (types == [DataType::Int64, DataType::Binary]).then_some(DataType::Boolean)
    },
    run: in_bit_set,
    is_strict: false,
};

fn fingerprint(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let columns = ColumnarValue::values_to_arrays(args)?;
    let columns = columns.into_iter().map(simplified).collect::<Result<Vec<_>>>()?;
    let rows = columns.first().map_or(0, |column| column.len());
    let cell_bytes =
        |column: &ArrayRef| 1 + column.data_type().primitive_width().unwrap_or(HASH_BYTES);
    let row_bytes: usize = columns.iter().map(cell_bytes).sum();
    let mut laid_out = Vec::new();
    let mut hashes = Vec::with_capacity(rows);
    for first in (0..rows).step_by(STRETCH_ROWS) {
        let count = STRETCH_ROWS.min(rows - first);
        laid_out.clear();
        laid_out.resize(count * row_bytes, 0);
        let mut start = 0;
        for column in &columns {
            let end = start + cell_bytes(column);
            fill(
                laid_out.chunks_exact_mut(row_bytes).map(|row| &mut row[start..end]),
                column,
                first,
            );
            start = end;
        }
        let hash = |row| (XxHash3_128::oneshot(row) >> (128 - FINGERPRINT_BITS)) as i128;
        hashes.extend(laid_out.chunks_exact(row_bytes).map(hash));
    }
    Ok(ColumnarValue::Array(Arc::new(
        Decimal128Array::from(hashes).with_data_type(FINGERPRINT_TYPE),
    )))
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

/// Writes the values from row `first` on into `cells`, which are zero.
fn fill<'a>(cells: impl Iterator<Item = &'a mut [u8]>, column: &ArrayRef, first: usize) {
    const INLINE: u8 = 1;
    const HASHED: u8 = 2;
    const MOST_INLINE_BYTES: u32 = 12;
    let nulls = column.nulls();
    let present = (first..).zip(cells).filter(|(row, _)| nulls.is_none_or(|it| it.is_valid(*row)));
    if let Some(texts) = column.as_binary_view_opt() {
        for (row, cell) in present {
            // A short value lies in its view, after its length and before zeros.
            let view = texts.views()[row];
            let (tag, value) = match view as u32 {
                ..=MOST_INLINE_BYTES => (INLINE, view),
                _ => (HASHED, XxHash3_128::oneshot(texts.value(row))),
            };
            cell[0] = tag;
            cell[1..].copy_from_slice(&value.to_le_bytes());
        }
        return;
    }
    let data = column.to_data();
    let width = column.data_type().primitive_width().unwrap_or_default();
    let values = &data.buffers()[0][data.offset() * width..];
    // With a constant width, a copy is one instruction and not a call.
    macro_rules! copy {
        ($width:expr) => {
            for (row, cell) in present {
                cell[0] = INLINE;
                cell[1..=$width].copy_from_slice(&values[row * $width..][..$width]);
            }
        };
    }
    match width {
        4 => copy!(4),
        8 => copy!(8),
        16 => copy!(16),
        _ => copy!(width),
    }
}

fn first_bits(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let ColumnarValue::Scalar(ScalarValue::Int64(Some(count @ 1..=63))) = args[1] else {
        return exec_err!("the number of bits is a literal from 1 to 63");
    };
    let fingerprints = args[0].to_array(1)?;
    let first = |fingerprint: i128| (fingerprint >> (FINGERPRINT_BITS - count)) as i64;
    let bits: Int64Array = fingerprints.as_primitive::<Decimal128Type>().unary(first);
    Ok(ColumnarValue::Array(Arc::new(bits)))
}

fn bit_set(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let lists = args[0].to_array(1)?;
    let set_of = |list: Option<ArrayRef>| {
        let mut set = Vec::new();
        for number in list.iter().flat_map(|it| it.as_primitive::<Int64Type>().iter().flatten()) {
            if !(0..1 << MOST_SET_BITS).contains(&number) {
                return exec_err!(
                    "a bit set holds numbers of {MOST_SET_BITS} bits, and not {number}"
                );
            }
            let byte = number as usize / 8;
            set.resize(set.len().max(byte + 1), 0);
            set[byte] |= 1 << (number % 8);
        }
        Ok(ScalarValue::Binary(Some(set)))
    };
    let sets = lists.as_list::<i32>().iter().map(set_of).collect::<Result<Vec<_>>>()?;
    Ok(ColumnarValue::Array(match sets.is_empty() {
        true => arrow::array::new_empty_array(&DataType::Binary),
        false => ScalarValue::iter_to_array(sets)?,
    }))
}

fn in_bit_set(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let ColumnarValue::Scalar(ScalarValue::Binary(set)) = &args[1] else {
        return exec_err!("the bit set is the same for all rows");
    };
    let set = set.as_deref().unwrap_or_default();
    let numbers = args[0].to_array(1)?;
    let numbers = numbers.as_primitive::<Int64Type>();
    let has = |row| {
        let number = numbers.value(row) as usize;
        set.get(number / 8).is_some_and(|byte| byte >> (number % 8) & 1 == 1)
    };
    let found = BooleanBuffer::collect_bool(numbers.len(), has);
    Ok(ColumnarValue::Array(Arc::new(BooleanArray::new(found, numbers.nulls().cloned()))))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use arrow::array::StringArray;

    use super::*;

    fn fingerprints(columns: &[ArrayRef]) -> Vec<i128> {
        let args: Vec<_> = columns.iter().cloned().map(ColumnarValue::Array).collect();
        let hashes = fingerprint(&args).unwrap().into_array(0).unwrap();
        hashes.as_primitive::<Decimal128Type>().values().to_vec()
    }

    #[test]
    fn rows_differ_by_their_values_and_not_by_their_encoding() {
        let long = "long enough to lie outside its view";
        let texts = [None, Some(""), Some("\0"), Some("a"), Some(long), Some(&long[1..])];
        let pairs = || (0..300).flat_map(|number| texts.map(|text| (number, text)));
        let numbers = pairs().map(|(number, _)| (number > 0).then_some(number - 1));
        let numbers: ArrayRef = Arc::new(Int64Array::from_iter(numbers));
        let texts: ArrayRef = Arc::new(StringArray::from_iter(pairs().map(|(_, text)| text)));
        let expected = fingerprints(&[Arc::clone(&numbers), Arc::clone(&texts)]);
        assert_eq!(expected.iter().collect::<HashSet<_>>().len(), numbers.len());

        let coded = |values| DataType::Dictionary(Box::new(DataType::Int32), Box::new(values));
        for encoding in [DataType::LargeUtf8, DataType::Utf8View, coded(DataType::Utf8)] {
            let columns = [cast(&numbers, &coded(DataType::Int64)), cast(&texts, &encoding)];
            let sliced = columns.map(|column| column.unwrap().slice(5, 1000));
            assert_eq!(fingerprints(&sliced), expected[5..1005]);
        }
        assert_eq!(fingerprints(&[numbers.slice(7, 9), texts.slice(7, 9)]), expected[7..16]);
    }
}
