//! Partitioning loses no row, keeps their order, and stays within its bounds.

use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int8Type, Int16Type, Schema};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::arrays::{all_types, batch_of, dictionary, ipc_stream, random_array, rows_as_text};
use crate::kernel::group::Groups;
use crate::kernel::isa::Isa;
use crate::kernel::{Level, Partitioner, hash_rows, logical_bytes, retained_bytes};

/// Runs random batches of `types` through a random partitioner, taking and closing lanes in between.
fn check_random_run(seed: u64, types: &[DataType]) {
    let rng = &mut StdRng::seed_from_u64(seed);
    let story = format!("seed {seed}, {types:?}");
    let lanes = *[1, 2, 3, 8, 16, 67].choose(rng).unwrap();
    let page_bytes = *[256, 1000, 5000, 1 << 20].choose(rng).unwrap();
    let page_rows = *[1, 37, usize::MAX, usize::MAX].choose(rng).unwrap();
    let level = *[Level::Remote, Level::Local].choose(rng).unwrap();
    let keys: Vec<usize> = (0..rng.random_range(1..=types.len().min(2))).collect();
    let meddling = *[0.0, 0.3].choose(rng).unwrap();
    let random_batch = |rng: &mut StdRng, rows| {
        batch_of(
            types
                .iter()
                .map(|data_type| random_array(rng, data_type, rows)),
        )
    };
    let schema = random_batch(rng, 0).schema();
    let mut partitioner = Partitioner::new(
        schema.clone(),
        keys.clone(),
        lanes,
        level,
        page_bytes,
        page_rows,
    )
    .unwrap();
    partitioner.isa = *Isa::supported().collect::<Vec<_>>().choose(rng).unwrap();

    let mut expected = vec![Vec::new(); lanes];
    let mut found = vec![Vec::new(); lanes];
    let mut closed = vec![false; lanes];
    let receive = |found: &mut Vec<String>, page: &RecordBatch| {
        let (rows, bytes) = (page.num_rows(), retained_bytes(page));
        assert_eq!(page.schema(), schema, "{story}");
        assert!((1..=page_rows).contains(&rows), "{story}");
        assert!(bytes <= page_bytes || rows == 1, "{bytes} bytes, {story}");
        found.extend(rows_as_text(page));
    };
    let take = |partitioner: &mut Partitioner, found: &mut [Vec<String>], lane| {
        let (held, rows) = (partitioner.held_bytes(), partitioner.pending_rows(lane));
        let page = partitioner.take(lane).unwrap();
        assert_eq!(
            page.as_ref().map_or(0, RecordBatch::num_rows),
            rows,
            "{story}"
        );
        if let Some(page) = page {
            let freed = held - partitioner.held_bytes();
            assert!(
                retained_bytes(&page) <= freed && freed <= page_bytes,
                "{story}"
            );
            receive(&mut found[lane], &page);
        }
    };

    for _ in 0..6 {
        let rows = *[0, 1, 9, 40, 150].choose(rng).unwrap();
        let batch = random_batch(rng, rows);
        let hashes = hash_rows(batch.project(&keys).unwrap().columns(), rows).unwrap();
        for (hash, text) in hashes.into_iter().zip(rows_as_text(&batch)) {
            expected[lane_of(hash, level, lanes)].push(text);
        }
        partitioner.load(batch).unwrap();
        for call in 0.. {
            assert!(call <= 2 * rows, "no progress, {story}");
            let room = *[0, 3 * page_bytes, usize::MAX].choose(rng).unwrap();
            let (before, mut full) = (partitioner.held_bytes(), Vec::new());
            let done = partitioner.fill(room, &mut full).unwrap();
            let sizes = full.iter().map(|(_, page)| retained_bytes(page));
            let after = partitioner.held_bytes() + sizes.clone().sum::<usize>();
            let bound = sizes.fold(room.max(page_bytes), usize::max);
            assert!(after.saturating_sub(before) <= bound, "{story}");
            for (lane, page) in full {
                assert!(!closed[lane], "{story}");
                receive(&mut found[lane], &page);
            }
            if rng.random_bool(meddling) {
                take(&mut partitioner, &mut found, rng.random_range(0..lanes));
            }
            if rng.random_bool(meddling / 10.0) {
                let lane = rng.random_range(0..lanes);
                partitioner.close(lane);
                closed[lane] = true;
            }
            if done {
                break;
            }
        }
    }
    for lane in 0..lanes {
        take(&mut partitioner, &mut found, lane);
        if closed[lane] {
            expected[lane].truncate(found[lane].len());
        }
    }
    assert_eq!(found, expected, "{story}");
    assert_eq!(partitioner.held_bytes(), 0, "{story}");
}

pub fn lane_of(hash: u64, level: Level, lanes: usize) -> usize {
    let half = match level {
        Level::Remote => hash >> 32,
        Level::Local => hash & 0xffff_ffff,
    };
    ((half * lanes as u64) >> 32) as usize
}

#[test]
fn every_type_passes_as_key() {
    for (index, data_type) in all_types().into_iter().enumerate() {
        for round in 0..4 {
            check_random_run(100 * index as u64 + round, std::slice::from_ref(&data_type));
        }
    }
}

#[test]
fn every_type_passes_as_payload_beside_others() {
    let types = all_types();
    let rng = &mut StdRng::seed_from_u64(1);
    for seed in 0..2 * types.len() {
        let other = types.choose(rng).unwrap().clone();
        let payload = types[seed % types.len()].clone();
        check_random_run(seed as u64, &[DataType::Int64, other, payload]);
    }
}

#[test]
fn every_instruction_set_gives_the_same_lanes_and_lists() {
    let rng = &mut StdRng::seed_from_u64(2);
    for lanes in (2..=18).chain([64, 4096]) {
        let mut groups = Groups::default();
        for (rows, distinct) in [
            (1, 9),
            (15, 9),
            (64, 1),
            (1003, 3),
            (1003, u64::MAX),
            (16, 9),
        ] {
            let key = |_| rng.random_range(0..distinct);
            let key: ArrayRef = Arc::new(UInt64Array::from_iter_values((0..rows).map(key)));
            let keys = [key.clone(), key];
            for level in [Level::Remote, Level::Local] {
                let lanes_with = |isa| {
                    let mut out = Vec::new();
                    level.lanes(isa, keys.iter(), rows, lanes as u32, &mut out);
                    out
                };
                let portable = lanes_with(Isa::PORTABLE);
                let mut expected = vec![Vec::new(); lanes];
                for (row, &lane) in portable.iter().enumerate() {
                    expected[lane as usize].push(row as u32);
                }
                for isa in Isa::supported() {
                    assert_eq!(lanes_with(isa), portable, "{isa:?}");
                    groups.rebuild(isa, &portable, lanes);
                    let lists = groups
                        .ranges
                        .iter()
                        .map(|range| &groups.rows[range.clone()]);
                    assert_eq!(
                        lists.collect::<Vec<_>>(),
                        expected,
                        "{isa:?}, {lanes} lanes"
                    );
                }
            }
        }
    }
}

/// All the pages, with the half-built ones last. The key, if one is needed, is the first column.
fn pages(batches: &[RecordBatch], lanes: usize, bytes: usize, rows: usize) -> Vec<RecordBatch> {
    let (schema, keys) = (
        batches[0].schema(),
        Vec::from_iter((lanes > 1).then_some(0)),
    );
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

fn numbers(count: i64) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(0..count))
}

#[test]
fn pages_end_near_their_size_and_waste_little() {
    let text = (0..40_000).map(|row| "x".repeat(row * 7 % 50));
    let batch = batch_of([
        numbers(40_000),
        Arc::new(StringViewArray::from_iter_values(text)),
    ]);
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
fn pages_end_at_exactly_their_rows() {
    let batches = vec![batch_of([numbers(700)]); 5];
    assert_eq!(
        row_counts(&pages(&batches, 1, 1 << 20, 1000)),
        [1000, 1000, 1000, 500]
    );
}

#[test]
fn a_tiny_table_allocates_little() {
    let batch = batch_of([numbers(10)]);
    let mut partitioner = Partitioner::new(
        batch.schema(),
        vec![0],
        4,
        Level::Local,
        usize::MAX,
        usize::MAX,
    )
    .unwrap();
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
    assert_eq!(
        (full.len(), column.strong_count(), values.strong_count()),
        (1, 0, 1)
    );
}

#[test]
fn a_huge_row_travels_alone_and_does_not_cut_its_neighbours_short() {
    let text = (0..201).map(|row| "x".repeat(if row == 100 { 1 << 20 } else { 5 }));
    let batch = batch_of([Arc::new(StringArray::from_iter_values(text)) as ArrayRef]);
    assert_eq!(
        row_counts(&pages(&[batch], 1, 4096, usize::MAX)),
        [100, 1, 100]
    );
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
    let batch = batch_of([
        numbers(8192),
        Arc::new(StringViewArray::from_iter_values(text)),
    ]);
    let pages = pages(&[batch], 64, 1 << 20, usize::MAX);
    let sent: usize = pages.iter().map(|page| ipc_stream(page).len()).sum();
    assert!(
        (8192 * 224..8192 * 224 + 64 * 1024).contains(&sent),
        "{sent} bytes"
    );
}

#[test]
fn a_string_that_a_join_repeated_is_copied_once_per_lane() {
    let two = StringViewArray::from_iter_values(["a", "b"].map(|letter| letter.repeat(10_000)));
    let picks = UInt32Array::from_iter_values((0..1000).map(|row| row % 2));
    let batch = batch_of([
        numbers(1000),
        arrow::compute::take(&two, &picks, None).unwrap(),
    ]);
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
        assert_eq!(
            pages[0]
                .column(0)
                .as_dictionary::<Int8Type>()
                .values()
                .len(),
            119
        );
    }
}

#[test]
fn a_page_ends_before_its_keys_or_run_ends_overflow() {
    let batches = [0, 100, 200].map(|first| int8_dictionary(first..first + 100, DataType::Utf8));
    let cut = pages(&batches, 1, 1 << 20, usize::MAX);
    assert_eq!(row_counts(&cut), [128, 128, 44]);
    let text = |batches: &[RecordBatch]| Vec::from_iter(batches.iter().flat_map(rows_as_text));
    assert_eq!(text(&cut), text(&batches));

    let run = RunArray::<Int16Type>::try_new(&vec![20_000].into(), &numbers(1)).unwrap();
    let batches = vec![batch_of([Arc::new(run) as ArrayRef]); 2];
    assert_eq!(
        row_counts(&pages(&batches, 1, 1 << 20, usize::MAX)),
        [32_767, 7233]
    );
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
    assert!(
        early
            .to_string()
            .contains("before the previous one was done")
    );
}
