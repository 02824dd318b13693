//! The functions of a SHUFFLE: the fingerprint of a row, and small sets of the first bits of fingerprints.
//!
//! A fingerprint is the hash of a row as `packing` lays it out. A row of one text is hashed as it is.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Decimal128Array, Int64Array};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Decimal128Type, Int64Type};
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use twox_hash::XxHash3_128;

use crate::kernel::Kernel;
use crate::packing::{Packer, simplified};

const FINGERPRINT_BITS: i64 = 126;
const FINGERPRINT_TYPE: DataType = DataType::Decimal128(38, 0);
const MOST_SET_BITS: i64 = 24;

pub(crate) static KERNELS: [&Kernel; 4] = [&FINGERPRINT, &FIRST_BITS, &BIT_SET, &BEGINS_IN_SET];

/// `(seed, values...)`: 126 bits that tell rows apart, whatever their encoding.
static FINGERPRINT: Kernel = Kernel {
    name: "row_fingerprint",
    result_type: |types| (types.len() > 1).then_some(FINGERPRINT_TYPE),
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

/// `(fingerprint, count, set)`: whether the set, which is the same for all rows, has its first bits.
static BEGINS_IN_SET: Kernel = Kernel {
    name: "fingerprint_begins_in",
    result_type: |types| {
        (types == [FINGERPRINT_TYPE, DataType::Int64, DataType::Binary])
            .then_some(DataType::Boolean)
    },
    run: begins_in_set,
    is_strict: false,
};

/// Whether `value` computes the fingerprints of rows.
pub fn is_fingerprint(value: &dyn PhysicalExpr) -> bool {
    value.downcast_ref::<ScalarFunctionExpr>().is_some_and(|call| call.name() == FINGERPRINT.name)
}

fn fingerprint(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let ColumnarValue::Scalar(seed) = &args[0] else {
        return exec_err!("the seed is the same for all rows");
    };
    // Seeds that differ in few bits would give related hashes.
    let seed = XxHash3_128::oneshot(seed.to_string().as_bytes()) as u64;
    let hash = |row: Option<&[u8]>| {
        let (seed, bytes) = row.map_or((!seed, &[][..]), |bytes| (seed, bytes));
        (XxHash3_128::oneshot_with_seed(seed, bytes) >> (128 - FINGERPRINT_BITS)) as i128
    };
    let mut columns = ColumnarValue::values_to_arrays(&args[1..])?;
    let mut hashes = Vec::with_capacity(columns[0].len());
    if let [only] = &mut columns[..]
        && *only.data_type() != DataType::LargeBinary
    {
        *only = simplified(Arc::clone(only))?;
    }
    match (&columns[..], columns[0].data_type()) {
        ([only], DataType::LargeBinary) => hashes.extend(only.as_binary::<i64>().iter().map(hash)),
        ([only], DataType::BinaryView) => hashes.extend(only.as_binary_view().iter().map(hash)),
        _ => Packer::new(&columns)?.pack(&mut Vec::new(), |row| {
            hashes.push(hash(Some(row)));
            row.clear();
        }),
    }
    Ok(ColumnarValue::Array(Arc::new(
        Decimal128Array::from(hashes).with_data_type(FINGERPRINT_TYPE),
    )))
}

/// `count` is at most 63.
#[inline]
pub fn first_bits_of(fingerprint: i128, count: u32) -> i64 {
    (fingerprint >> (FINGERPRINT_BITS - 63)) as i64 >> (63 - count)
}

fn bit_count(count: &ColumnarValue) -> Result<u32> {
    match count {
        ColumnarValue::Scalar(ScalarValue::Int64(Some(count @ 1..=63))) => Ok(*count as u32),
        _ => exec_err!("the number of bits is a literal from 1 to 63"),
    }
}

fn first_bits(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let count = bit_count(&args[1])?;
    let fingerprints = args[0].to_array(1)?;
    let first = |fingerprint| first_bits_of(fingerprint, count);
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

fn begins_in_set(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let count = bit_count(&args[1])?;
    let ColumnarValue::Scalar(ScalarValue::Binary(set)) = &args[2] else {
        return exec_err!("the bit set is the same for all rows");
    };
    let set = set.as_deref().unwrap_or_default();
    let fingerprints = args[0].to_array(1)?;
    let values = fingerprints.as_primitive::<Decimal128Type>().values();
    let has = |row| {
        let number = first_bits_of(values[row], count) as usize;
        set.get(number / 8).is_some_and(|byte| byte >> (number % 8) & 1 == 1)
    };
    let found = match set {
        [] => BooleanBuffer::new_unset(values.len()),
        _ => BooleanBuffer::collect_bool(values.len(), has),
    };
    Ok(ColumnarValue::Array(Arc::new(BooleanArray::new(found, fingerprints.nulls().cloned()))))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use arrow::array::StringArray;
    use arrow::compute::cast;

    use super::*;

    fn fingerprints(columns: &[ArrayRef]) -> Vec<i128> {
        let mut args = vec![ColumnarValue::Scalar("1".into())];
        args.extend(columns.iter().cloned().map(ColumnarValue::Array));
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

    #[test]
    fn so_do_rows_of_one_text() {
        let texts = [None, Some(""), Some("\0"), Some("long enough to lie outside its view")];
        let texts: ArrayRef = Arc::new(StringArray::from_iter(texts));
        let expected = fingerprints(&[Arc::clone(&texts)]);
        assert_eq!(expected.iter().collect::<HashSet<_>>().len(), texts.len());
        for encoding in [DataType::LargeBinary, DataType::Binary, DataType::Utf8View] {
            assert_eq!(fingerprints(&[cast(&texts, &encoding).unwrap()]), expected);
        }
    }
}
