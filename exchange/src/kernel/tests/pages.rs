//! Where pages end, and what they hold.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int8Type, Int16Type, Int64Type, Schema};

use super::arrays::{batch_of, dictionary, ipc_stream, rows_as_text};
use super::lanes::lane_of;
use crate::kernel::{Level, Partitioner, hash_rows, logical_bytes, retained_bytes};

/// All the pages, with the half-built ones last. The key, if one is needed, is the first column.
fn pages(batches: &[RecordBatch], lanes: usize, bytes: usize, rows: usize) -> Vec<RecordBatch> {
    let (schema, keys) = (batches[0].schema(), Vec::from_iter((lanes > 1).then_some(0)));
    let mut partitioner =
        Partitioner::new(schema, keys, lanes, Level::Remote, bytes, rows).unwrap();
    let mut full = Vec::new();
    for batch in batches {
        partitioner.load(batch.clone()).unwrap();
        while !partitioner.fill(0, &mut full).unwrap() {}
    }
    let rest = (0..lanes).filter_map(|lane| partitioner.take(lane).unwrap());
    full.into_iter().map(|(_, page)| page).chain(rest).collect()
}

fn row_counts(pages: &[RecordBatch]) -> Vec<usize> {
    pages.iter().map(RecordBatch::num_rows).collect()
}

fn all_rows(batches: &[RecordBatch]) -> Vec<String> {
    batches.iter().flat_map(rows_as_text).collect()
}

fn numbers(count: i64) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(0..count))
}

#[test]
fn pages_end_near_their_size_and_waste_little() {
    let text = (0..40_000).map(|row| "x".repeat(row * 7 % 50));
    let batch = batch_of([numbers(40_000), Arc::new(StringViewArray::from_iter_values(text))]);
    let slices: Vec<_> = (0..80).map(|at| batch.slice(at * 500, 500)).collect();
    for input in [&slices[..], std::slice::from_ref(&batch)] {
        let pages = pages(input, 4, 32 << 10, usize::MAX);
        assert_eq!(row_counts(&pages).iter().sum::<usize>(), 40_000);
        for (index, page) in pages.iter().enumerate() {
            let (kept, used) = (retained_bytes(page), logical_bytes(page));
            assert!(kept <= 64 + used + used / 4, "{kept} bytes kept for {used}");
            assert!(used >= 22 << 10 || index >= pages.len() - 4, "{used} bytes");
        }
    }
}

#[test]
fn a_batch_of_several_windows_keeps_its_order_in_each_lane() {
    let batch = batch_of([numbers(40_000)]);
    let hashes = hash_rows(batch.columns(), 40_000).unwrap();
    let lane = |row: &i64| lane_of(hashes[*row as usize], Level::Remote, 3);
    let pages = pages(&[batch], 3, 50_000, usize::MAX);
    let values = |page: &RecordBatch| page.column(0).as_primitive::<Int64Type>().values().to_vec();
    let mut found: Vec<_> = pages.iter().map(values).collect();
    found.sort_by_key(|page| lane(&page[0]));
    let mut expected = Vec::from_iter(0..40_000);
    expected.sort_by_key(lane);
    assert_eq!(found.concat(), expected);
}

#[test]
fn pages_end_at_exactly_their_rows() {
    let batches = vec![batch_of([numbers(700)]); 5];
    assert_eq!(row_counts(&pages(&batches, 1, 1 << 20, 1000)), [1000, 1000, 1000, 500]);
}

#[test]
fn a_tiny_table_allocates_little() {
    let batch = batch_of([numbers(10)]);
    let mut partitioner =
        Partitioner::new(batch.schema(), vec![0], 4, Level::Local, usize::MAX, usize::MAX).unwrap();
    partitioner.load(batch).unwrap();
    assert!(partitioner.fill(0, &mut Vec::new()).unwrap());
    assert!(partitioner.held_bytes() <= 80 + 4 * (64 + 16));
}

#[test]
fn a_finished_batch_is_released() {
    let batch = batch_of([numbers(100)]);
    let column = Arc::downgrade(batch.column(0));
    let values = batch.column(0).to_data().buffers()[0].clone();
    let mut partitioner =
        Partitioner::new(batch.schema(), vec![], 1, Level::Local, 1 << 20, 100).unwrap();
    let mut full = Vec::new();
    partitioner.load(batch).unwrap();
    assert!(partitioner.fill(0, &mut full).unwrap());
    assert_eq!((full.len(), column.strong_count(), values.strong_count()), (1, 0, 1));
}

#[test]
fn a_huge_row_travels_alone_and_does_not_cut_its_neighbours_short() {
    let text = (0..201).map(|row| "x".repeat(if row == 100 { 1 << 20 } else { 5 }));
    let batch = batch_of([Arc::new(StringArray::from_iter_values(text)) as ArrayRef]);
    assert_eq!(row_counts(&pages(&[batch], 1, 4096, usize::MAX)), [100, 1, 100]);
}

#[test]
fn rows_without_columns_fill_pages() {
    let options = RecordBatchOptions::new().with_row_count(Some(40_000));
    let batch = RecordBatch::try_new_with_options(Arc::new(Schema::empty()), vec![], &options);
    let pages = pages(&[batch.unwrap()], 1, 2064, usize::MAX);
    assert_eq!(row_counts(&pages), [16_000, 16_000, 8000]);
    assert_eq!(retained_bytes(&pages[0]), 2064);
}

#[test]
fn views_send_each_string_once_however_many_lanes() {
    let text = (0..8192).map(|row| format!("{row:0200}"));
    let batch = batch_of([numbers(8192), Arc::new(StringViewArray::from_iter_values(text))]);
    let pages = pages(&[batch], 64, 1 << 20, usize::MAX);
    let sent: usize = pages.iter().map(|page| ipc_stream(page).len()).sum();
    assert!((8192 * 224..8192 * 224 + 64 * 1024).contains(&sent), "{sent} bytes");
}

#[test]
fn a_string_that_a_join_repeated_is_copied_once_per_lane() {
    let two = StringViewArray::from_iter_values(["a", "b"].map(|letter| letter.repeat(10_000)));
    let picks = UInt32Array::from_iter_values((0..1000).map(|row| row % 2));
    let batch = batch_of([numbers(1000), arrow::compute::take(&two, &picks, None).unwrap()]);
    let pages = pages(&[batch], 4, 1 << 20, usize::MAX);
    let kept: usize = pages.iter().map(retained_bytes).sum();
    assert!(kept < 4 * 21_000 + 1000 * 24, "{kept} bytes");
}

fn int8_dictionary(values: std::ops::Range<i32>, value_type: DataType) -> RecordBatch {
    let values = cast(&Int32Array::from_iter_values(values), &value_type).unwrap();
    let keys = Int8Array::from_iter_values((0..values.len() as i8).rev());
    let array = DictionaryArray::new(keys, values);
    assert_eq!(array.data_type(), &dictionary(DataType::Int8, value_type));
    batch_of([Arc::new(array) as ArrayRef])
}

#[test]
fn equal_dictionary_values_of_different_batches_merge() {
    for value_type in [DataType::Utf8, DataType::Utf8View, DataType::Int64] {
        let batch = |first| int8_dictionary(first..first + 100, value_type.clone());
        let pages = pages(&Vec::from_iter((0..20).map(batch)), 1, 1 << 20, usize::MAX);
        assert_eq!(row_counts(&pages), [2000]);
        assert_eq!(pages[0].column(0).as_dictionary::<Int8Type>().values().len(), 119);
    }
}

#[test]
fn dictionaries_that_keep_changing_stay_right() {
    let batch = |index: i32| int8_dictionary(index * 60..index * 60 + 100, DataType::Utf8);
    // Thousands of values, so that tags are retired while pages still hold them; then the first again.
    let widen = |batch: RecordBatch| {
        batch_of([cast(batch.column(0), &dictionary(DataType::Int32, DataType::Utf8)).unwrap()])
    };
    let batches = Vec::from_iter((0..40).chain(0..3).map(batch).map(widen));
    assert_eq!(all_rows(&pages(&batches, 1, 1 << 20, usize::MAX)), all_rows(&batches));
}

#[test]
fn a_page_ends_before_its_keys_or_run_ends_overflow() {
    let batches = [0, 100, 200].map(|first| int8_dictionary(first..first + 100, DataType::Utf8));
    let cut = pages(&batches, 1, 1 << 20, usize::MAX);
    assert_eq!(row_counts(&cut), [128, 128, 44]);
    assert_eq!(all_rows(&cut), all_rows(&batches));

    let run = RunArray::<Int16Type>::try_new(&vec![20_000].into(), &numbers(1)).unwrap();
    let batches = vec![batch_of([Arc::new(run) as ArrayRef]); 2];
    assert_eq!(row_counts(&pages(&batches, 1, 1 << 20, usize::MAX)), [32_767, 7233]);
}

#[test]
fn bad_arguments_are_named() {
    let schema = Arc::new(Schema::new(vec![Field::new("k", DataType::Int64, false)]));
    let new = |keys, lanes| Partitioner::new(schema.clone(), keys, lanes, Level::Local, 999, 9);
    let refusal = |keys, lanes| new(keys, lanes).err().unwrap().to_string();
    assert!(refusal(vec![1], 2).contains("key column 1 is not among the 1 columns"));
    assert!(refusal(vec![0], 0).contains("0 lanes"));
    assert!(refusal(vec![], 2).contains("need a key"));

    let mut partitioner = new(vec![0], 2).unwrap();
    let mut refusal = |columns| partitioner.load(batch_of(columns)).unwrap_err().to_string();
    assert!(refusal(vec![numbers(1), numbers(1)]).contains("2 columns instead of 1"));
    assert!(refusal(vec![new_null_array(&DataType::Utf8, 1)]).contains("Utf8 instead of Int64"));
    assert!(refusal(vec![new_null_array(&DataType::Int64, 1)]).contains("\"k\" has nulls"));
    partitioner.load(batch_of([numbers(1)])).unwrap();
    let early = partitioner.load(batch_of([numbers(1)])).unwrap_err();
    assert!(early.to_string().contains("before the previous one was done"));
}

#[test]
fn a_lanes_share_of_a_batch_passes_alone_if_it_is_ample_and_has_room() {
    let run = |rows, room| {
        let batch = batch_of([numbers(rows)]);
        let mut partitioner =
            Partitioner::new(batch.schema(), vec![0], 4, Level::Local, 4096, usize::MAX).unwrap();
        partitioner.pass_alone(2048..=16384);
        partitioner.load(batch).unwrap();
        let mut full = Vec::new();
        while !partitioner.fill(room, &mut full).unwrap() {}
        let largest = full.iter().map(|(_, page)| retained_bytes(page)).max();
        (full.len(), largest.unwrap_or(0), partitioner.held_bytes())
    };
    assert!(matches!(run(400, 1 << 20), (0, 0, 1..)));
    assert!(matches!(run(1400, 1 << 20), (4, 2048..4096, 0)));
    assert!(matches!(run(6000, 1 << 20), (4, 8192..=16384, 0)));
    assert!(matches!(run(6000, 4096), (8.., ..=4096, _)));
}
