//! The functions that tell the partition of a row in a named exchange.
//!
//! `partitioning`, in `flightx-sql`, writes the queries that call them. A partition is a `UInt16`, and
//! `n`, the number of partitions, is always a literal.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, UInt16Array, make_comparator};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Decimal128Type, Int64Type, UInt16Type};
use arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::logical_expr::ColumnarValue;
use flightx_exchange::MAX_LANES;
use flightx_exchange::kernel::hash_rows;

use crate::kernel::Kernel;

pub(crate) static KERNELS: [&Kernel; 5] =
    [&BY_HASH, &BY_VALUE, &BY_POSITION, &BY_RANGE, &SORT_BYTES];

/// `(n, keys...)`: the partition that a HASH exchange gives the keys.
static BY_HASH: Kernel = Kernel {
    name: "partition_by_hash",
    result_type: |types| (types.len() > 1).then_some(DataType::UInt16),
    run: by_hash,
    is_strict: false,
};

/// `(n, value)`: the value, if it is the number of a partition.
static BY_VALUE: Kernel = Kernel {
    name: "partition_by_value",
    result_type: |types| match types {
        [_, value] if value.is_integer() || value.is_null() => Some(DataType::UInt16),
        _ => None,
    },
    run: by_value,
    is_strict: false,
};

/// `(n, rows so far, rows of this key, all rows)`: the even share in which the key's middle row lies.
static BY_POSITION: Kernel = Kernel {
    name: "partition_by_position",
    result_type: |types| (types == [const { DataType::Int64 }; 4]).then_some(DataType::UInt16),
    run: by_position,
    is_strict: true,
};

/// `(key, starts)`. `starts` lists the lowest key and the number of each partition that has keys, in order.
static BY_RANGE: Kernel = Kernel {
    name: "partition_by_range",
    result_type: |types| {
        let [key, DataType::List(start)] = types else { return None };
        let DataType::Struct(fields) = start.data_type() else { return None };
        let types: Vec<_> = fields.iter().map(|field| field.data_type()).collect();
        (types == [key, &DataType::UInt16]).then_some(DataType::UInt16)
    },
    run: by_range,
    is_strict: false,
};

/// `(keys...)`: bytes that sort as ORDER BY sorts the keys.
pub(crate) static SORT_BYTES: Kernel = Kernel {
    name: "sort_bytes",
    result_type: |_| Some(DataType::Binary),
    run: |args| Ok(ColumnarValue::Array(Arc::new(row_bytes(args)?.try_into_binary()?))),
    is_strict: false,
};

fn partition_count(n: &ColumnarValue) -> Result<u16> {
    match n {
        &ColumnarValue::Scalar(ScalarValue::Int64(Some(n)))
            if (1..=MAX_LANES as i64).contains(&n) =>
        {
            Ok(n as u16)
        }
        _ => exec_err!("the number of partitions is a literal from 1 to {MAX_LANES}"),
    }
}

fn partitions(numbers: impl IntoIterator<Item = u16>) -> Result<ColumnarValue> {
    Ok(ColumnarValue::Array(Arc::new(UInt16Array::from_iter_values(numbers))))
}

fn by_hash(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let n = u64::from(partition_count(&args[0])?);
    let keys = ColumnarValue::values_to_arrays(&args[1..])?;
    let hashes = hash_rows(&keys, keys[0].len())?;
    partitions(hashes.iter().map(|hash| (((hash >> 32) * n) >> 32) as u16))
}

fn by_value(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let n = partition_count(&args[0])?;
    let values = ColumnarValue::values_to_arrays(&args[1..])?;
    let values = cast(&values[0], &DataType::Decimal128(38, 0))?;
    let values = values.as_primitive::<Decimal128Type>();
    let is_wrong = |value: &Option<i128>| !value.is_some_and(|it| (0..n.into()).contains(&it));
    if let Some(wrong) = values.iter().find(is_wrong) {
        let shown = wrong.map_or("NULL".to_owned(), |value| value.to_string());
        return exec_err!(
            "PARTITION BY gave {shown}, which is out of range: the partitions are 0 to {}",
            n - 1
        );
    }
    partitions(values.values().iter().map(|value| *value as u16))
}

fn by_position(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let n = i128::from(partition_count(&args[0])?);
    let counts = ColumnarValue::values_to_arrays(&args[1..])?;
    let count = |arg: usize, row| i128::from(counts[arg].as_primitive::<Int64Type>().value(row));
    partitions((0..counts[0].len()).map(|row| {
        let twice_the_middle = 2 * count(0, row) - count(1, row);
        (n * twice_the_middle / (2 * count(2, row)).max(1)) as u16
    }))
}

fn by_range(args: &[ColumnarValue]) -> Result<ColumnarValue> {
    let keys = args[0].to_array(1)?;
    let lists = args[1].to_array(1)?;
    let Some(starts) = lists.as_list::<i32>().iter().next().flatten() else {
        return partitions(vec![0; keys.len()]);
    };
    let starts = starts.as_struct();
    let numbers = starts.column(1).as_primitive::<UInt16Type>().values();
    let after = |passed: usize| passed.checked_sub(1).map_or(0, |last| numbers[last]);
    // A shuffle's keys are numbers.
    if let Some(keys) = keys.as_primitive_opt::<Decimal128Type>().filter(|it| it.null_count() == 0)
    {
        let lowest = starts.column(0).as_primitive::<Decimal128Type>().values();
        let number = |key| after(lowest.partition_point(|start| start <= key));
        return partitions(keys.values().iter().map(number));
    }
    let compare = make_comparator(starts.column(0), &keys, SortOptions::default())?;
    let places: Vec<_> = (0..starts.len()).collect();
    let number = |row| after(places.partition_point(|start| compare(*start, row).is_le()));
    partitions((0..keys.len()).map(number))
}

pub(crate) fn row_bytes(args: &[ColumnarValue]) -> Result<Rows> {
    let columns = ColumnarValue::values_to_arrays(args)?;
    let ascending = SortOptions { descending: false, nulls_first: false };
    let field = |it: &ArrayRef| SortField::new_with_options(it.data_type().clone(), ascending);
    Ok(RowConverter::new(columns.iter().map(field).collect())?.convert_columns(&columns)?)
}
