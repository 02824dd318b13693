//! Random arrays of every type, and a way to compare rows whatever their encoding.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::{cast, take};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Field, FieldRef, IntervalUnit, TimeUnit, UnionFields, UnionMode};
use arrow::ipc::writer::StreamWriter;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use rand::RngExt;
use rand::rngs::StdRng;

pub fn field(name: &str, data_type: DataType) -> FieldRef {
    Arc::new(Field::new(name, data_type, true))
}

pub fn dictionary(keys: DataType, values: DataType) -> DataType {
    Dictionary(Box::new(keys), Box::new(values))
}

pub fn runs(ends: DataType, values: DataType) -> DataType {
    let ends = Arc::new(Field::new("run_ends", ends, false));
    RunEndEncoded(ends, field("values", values))
}

pub fn all_types() -> Vec<DataType> {
    let item = |data_type| field("item", data_type);
    let pair = |a, b| Struct(vec![field("a", a), field("b", b)].into());
    let variants = [field("n", Int32), field("s", Utf8View), field("l", List(item(Utf8)))];
    let variants = UnionFields::try_new([7, 2, 40], variants).unwrap();
    let entry = [Arc::new(Field::new("key", Int16, false)), field("value", Utf8View)];
    let entries = Arc::new(Field::new("entries", Struct(entry.into()), false));
    let mut types = vec![Null, Boolean, Int8, Int16, Int32, Int64];
    types.extend([UInt8, UInt16, UInt32, UInt64, Float16, Float32, Float64]);
    types.extend([Date32, Date64, Time32(TimeUnit::Second), Time64(TimeUnit::Nanosecond)]);
    types.extend([Utf8, LargeUtf8, Utf8View, Binary, LargeBinary, BinaryView]);
    types.extend([0, 3, 8, 16, 70].map(FixedSizeBinary));
    types.extend([
        Timestamp(TimeUnit::Microsecond, Some("+01:00".into())),
        Duration(TimeUnit::Millisecond),
        Interval(IntervalUnit::YearMonth),
        Interval(IntervalUnit::DayTime),
        Interval(IntervalUnit::MonthDayNano),
        Decimal32(9, 2),
        Decimal64(18, 2),
        Decimal128(38, 2),
        Decimal256(76, 2),
        List(item(Utf8View)),
        List(item(dictionary(Int8, Utf8))),
        List(item(runs(Int16, Boolean))),
        LargeList(item(List(item(Float64)))),
        ListView(item(Utf8)),
        LargeListView(item(pair(Boolean, Null))),
        FixedSizeList(item(BinaryView), 3),
        FixedSizeList(item(Int32), 0),
        pair(Utf8View, dictionary(UInt16, Int64)),
        Struct(Vec::<FieldRef>::new().into()),
        Map(entries, false),
        Union(variants.clone(), UnionMode::Sparse),
        Union(variants.clone(), UnionMode::Dense),
        List(item(Union(variants, UnionMode::Dense))),
        dictionary(Int8, Utf8),
        dictionary(UInt8, Utf8View),
        dictionary(Int16, Decimal128(38, 0)),
        dictionary(Int32, LargeBinary),
        dictionary(UInt64, List(item(dictionary(Int8, Boolean)))),
        runs(Int16, Utf8View),
        runs(Int32, Int64),
        runs(Int64, pair(Utf8, Float32)),
    ]);
    types
}

/// A slice of a larger array, with or without nulls, and with rubbish under those.
pub fn random_array(rng: &mut StdRng, data_type: &DataType, len: usize) -> ArrayRef {
    let (before, after) = (rng.random_range(0..11), rng.random_range(0..3));
    whole_array(rng, data_type, before + len + after).slice(before, len)
}

fn whole_array(rng: &mut StdRng, data_type: &DataType, len: usize) -> ArrayRef {
    let valid = [1.0, 1.0, 0.8, 0.1][rng.random_range(0..4)];
    let nulls: NullBuffer = (0..len).map(|_| rng.random_bool(valid)).collect();
    let data = ArrayData::builder(data_type.clone()).len(len);
    let nullable = ArrayData::builder(data_type.clone()).len(len).nulls(Some(nulls.clone()));
    let numbers = |numbers: Vec<usize>, data_type: &DataType| {
        let numbers = UInt64Array::from_iter_values(numbers.into_iter().map(|n| n as u64));
        cast(&numbers, data_type).unwrap().to_data()
    };
    let buffer = |values, data_type| numbers(values, data_type).buffers()[0].clone();
    let below = |rng: &mut StdRng, end: usize| (0..len).map(|_| rng.random_range(0..end)).collect();
    let child = |rng: &mut StdRng, data_type, len| random_array(rng, data_type, len).to_data();
    let offset_type = match data_type {
        LargeList(_) | LargeListView(_) => &Int64,
        _ => &Int32,
    };
    let data = match data_type {
        Null => data,
        Boolean => nullable.add_buffer((0..len).map(|_| rng.random_bool(0.5)).collect()),
        Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => {
            let longest = [3, 13, 40, 150][rng.random_range(0..4)];
            let strings = (0..len).map(|_| {
                let letter = ["a", "b", "é"][rng.random_range(0..3)];
                letter.repeat(rng.random_range(0..longest))
            });
            let mut strings = cast(&StringArray::from_iter_values(strings), data_type).unwrap();
            if len > 0 && rng.random_bool(0.3) {
                // As after a join: views then repeat, out of order.
                let picks = make_array(numbers(below(rng, len.div_ceil(4)), &UInt32));
                strings = take(&strings, &picks, None).unwrap();
            }
            strings.to_data().into_builder().nulls(Some(nulls))
        }
        FixedSizeBinary(width) => {
            let bytes = (0..len * *width as usize).map(|_| rng.random_range(0..2u8));
            nullable.add_buffer(bytes.collect::<Vec<_>>().into())
        }
        List(item) | LargeList(item) | Map(item, _) => {
            let offsets = OffsetBuffer::<i32>::from_lengths(below(rng, 4));
            let count = offsets[len] as usize;
            let items = match item.data_type() {
                Struct(entry) if !item.is_nullable() => {
                    let keys = Arc::new(Int16Array::from_iter_values(0..count as i16));
                    let columns = vec![keys as _, random_array(rng, entry[1].data_type(), count)];
                    StructArray::new(entry.clone(), columns, None).to_data()
                }
                other => child(rng, other, count),
            };
            let offsets = buffer(offsets.iter().map(|&n| n as usize).collect(), offset_type);
            nullable.add_buffer(offsets).add_child_data(items)
        }
        ListView(item) | LargeListView(item) => nullable
            .add_buffer(buffer(below(rng, len + 1), offset_type))
            .add_buffer(buffer(below(rng, 4), offset_type))
            .add_child_data(child(rng, item.data_type(), len + 4)),
        FixedSizeList(item, size) => {
            nullable.add_child_data(child(rng, item.data_type(), len * *size as usize))
        }
        Struct(fields) => {
            let children = fields.iter().map(|field| child(rng, field.data_type(), len));
            nullable.child_data(children.collect())
        }
        Union(fields, mode) => {
            let ids: Vec<i8> = fields.iter().map(|(id, _)| id).collect();
            let ids: ScalarBuffer<i8> = (0..len).map(|_| ids[rng.random_range(0..3)]).collect();
            let children = fields.iter().map(|(_, field)| child(rng, field.data_type(), len));
            let data = data.child_data(children.collect()).add_buffer(ids.into());
            match mode {
                UnionMode::Sparse => data,
                UnionMode::Dense => data.add_buffer(buffer((0..len).collect(), &Int32)),
            }
        }
        Dictionary(keys, values) => {
            let most = if keys.primitive_width() == Some(1) { 128 } else { 400 };
            let count = [1, 5, most][rng.random_range(0..3)];
            nullable
                .add_buffer(buffer(below(rng, count), keys))
                .add_child_data(child(rng, values, count))
        }
        RunEndEncoded(ends_field, values) => {
            let ends = (1..=len).filter(|&end| end == len || rng.random_bool(0.3));
            let ends = numbers(ends.collect(), ends_field.data_type());
            let values = child(rng, values.data_type(), ends.len());
            data.child_data(vec![ends, values])
        }
        _ => {
            // Two random bytes: few enough for any time or decimal, and for keys to repeat.
            let width = data_type.primitive_width().unwrap();
            let byte = |at| {
                if at % width < 2 { rng.random_range(0..12u8) } else { 0 }
            };
            let bytes: Vec<u8> = (0..len * width).map(byte).collect();
            nullable.add_buffer(Buffer::from_slice_ref(bytes))
        }
    };
    make_array(data.build().unwrap())
}

pub fn batch_of(columns: impl IntoIterator<Item = ArrayRef>) -> RecordBatch {
    let named = |(index, column)| (format!("c{index}"), column, true);
    RecordBatch::try_from_iter_with_nullable(columns.into_iter().enumerate().map(named)).unwrap()
}

/// Each row as text, after checking that the batch is valid Arrow.
pub fn rows_as_text(batch: &RecordBatch) -> Vec<String> {
    let options = FormatOptions::new().with_null("NULL").with_quoted_strings(true);
    let mut rows = vec![String::new(); batch.num_rows()];
    for column in batch.columns() {
        column.to_data().validate_full().unwrap();
        let formatter = ArrayFormatter::try_new(column, &options).unwrap();
        for (row, text) in rows.iter_mut().enumerate() {
            formatter.value(row).write(text).unwrap();
            text.push('|');
        }
    }
    rows
}

pub fn ipc_stream(batch: &RecordBatch) -> Vec<u8> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref()).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}
