//! Batches are charged for what they keep alive, and compacted only when that pays.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::take;
use arrow::datatypes::Int32Type;
use arrow::ipc::reader::StreamReader;
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::arrays::{all_types, batch_of, ipc_stream, random_array, rows_as_text};
use crate::kernel::{compact, logical_bytes, retained_bytes};

fn shares_column(a: &RecordBatch, b: &RecordBatch, column: usize) -> bool {
    Arc::ptr_eq(a.column(column), b.column(column))
}

#[test]
fn slices_of_every_type_shrink_and_keep_their_rows() {
    let rng = &mut StdRng::seed_from_u64(3);
    for data_type in all_types() {
        let whole = batch_of([random_array(rng, &data_type, 2000)]);
        for rows in [0, 1, 70] {
            let slice = whole.slice(1001, rows);
            let small = compact(&slice).unwrap();
            assert_eq!(small.schema(), slice.schema());
            assert_eq!(rows_as_text(&small), rows_as_text(&slice), "{data_type}");
            let (kept, needed) = (retained_bytes(&small), logical_bytes(&slice));
            assert!(
                needed <= kept && kept <= needed * 5 / 4 + 1024,
                "{data_type}: {kept}, {needed}"
            );
            assert!(shares_column(&compact(&small).unwrap(), &small, 0), "{data_type}");
        }
    }
}

#[test]
fn retained_bytes_agree_with_arrow_for_every_type() {
    fn allocations(data: &ArrayData, found: &mut std::collections::HashMap<usize, usize>) {
        for buffer in data.buffers().iter().chain(data.nulls().map(|nulls| nulls.buffer())) {
            found.insert(buffer.data_ptr().addr().get(), buffer.capacity());
        }
        data.child_data().iter().for_each(|child| allocations(child, found));
    }
    let rng = &mut StdRng::seed_from_u64(4);
    for data_type in all_types() {
        let column = random_array(rng, &data_type, 80);
        let mut found = Default::default();
        allocations(&column.to_data(), &mut found);
        let twice = batch_of([column.clone(), column]);
        let expected = found.values().sum::<usize>().max(10) + 64;
        assert_eq!(retained_bytes(&twice), expected, "{data_type}");
    }
}

#[test]
fn columns_of_one_decoded_message_are_left_alone_until_some_are_dropped() {
    let text = (0..1000).map(|row| format!("{row:030}"));
    let batch = batch_of([
        Arc::new(Int64Array::from_iter_values(0..1000)) as ArrayRef,
        Arc::new(StringViewArray::from_iter_values(text)),
    ]);
    let stream = ipc_stream(&batch);
    let mut reader = StreamReader::try_new(&stream[..], None).unwrap();
    let decoded = reader.next().unwrap().unwrap();
    assert!(retained_bytes(&decoded) <= stream.len());
    let same = compact(&decoded).unwrap();
    assert!(shares_column(&same, &decoded, 0) && shares_column(&same, &decoded, 1));
    let numbers = decoded.project(&[0]).unwrap();
    assert!(retained_bytes(&numbers) > 50_000);
    assert_eq!(retained_bytes(&compact(&numbers).unwrap()), 8064);
}

#[test]
fn a_repeated_view_neither_expands_nor_pins_its_neighbours() {
    let strings = StringViewArray::from_iter_values((0..100).map(|row| format!("{row:05000}")));
    let repeated = take(&strings, &UInt32Array::from(vec![7; 1000]), None).unwrap();
    let batch = batch_of([Arc::new(Int64Array::from_iter_values(0..1000)) as ArrayRef, repeated]);
    let small = compact(&batch).unwrap();
    assert_eq!(rows_as_text(&small), rows_as_text(&batch));
    assert_eq!(retained_bytes(&small), 8000 + 16_000 + 5008 + 64);
    assert!(shares_column(&small, &batch, 0));
}

#[test]
fn a_buffer_listed_many_times_is_sent_once() {
    let one = StringViewArray::from_iter_values((0..100).map(|row| format!("{row:050}"))).gc();
    let buffers = vec![one.data_buffers()[0].clone(); 20];
    let batch = batch_of([Arc::new(StringViewArray::new(one.views().clone(), buffers, None)) as _]);
    assert!(ipc_stream(&batch).len() > 100_000);
    assert!(ipc_stream(&compact(&batch).unwrap()).len() < 8000);
}

#[test]
fn unused_dictionary_values_go_and_the_rest_keep_their_order() {
    let values = StringArray::from(vec!["low", &"unused".repeat(1000), "high"]);
    let array = DictionaryArray::new(Int32Array::from(vec![2, 0, 2]), Arc::new(values));
    let small = compact(&batch_of([Arc::new(array) as ArrayRef])).unwrap();
    let values = small.column(0).as_dictionary::<Int32Type>().values();
    assert_eq!(values.as_string(), &StringArray::from(vec!["low", "high"]));
}
