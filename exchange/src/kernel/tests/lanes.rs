//! Partitioning loses no row, keeps their order and stays within its bounds, whatever happens in between.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::datatypes::DataType;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::arrays::{all_types, batch_of, random_array, rows_as_text};
use crate::kernel::group::Groups;
use crate::kernel::isa::Isa;
use crate::kernel::{Level, Partitioner, hash_rows, retained_bytes};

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
        batch_of(types.iter().map(|data_type| random_array(rng, data_type, rows)))
    };
    let schema = random_batch(rng, 0).schema();
    let mut partitioner =
        Partitioner::new(schema.clone(), keys.clone(), lanes, level, page_bytes, page_rows)
            .unwrap();
    partitioner.isa = *Isa::supported().collect::<Vec<_>>().choose(rng).unwrap();
    let mut largest_bytes = page_bytes;
    if rng.random_bool(0.3) {
        largest_bytes *= 2;
        partitioner.pass_alone(page_bytes / 2..=largest_bytes);
    }

    let mut expected = vec![Vec::new(); lanes];
    let mut found = vec![Vec::new(); lanes];
    let mut closed = vec![false; lanes];
    let receive = |found: &mut Vec<String>, page: &RecordBatch| {
        let (rows, bytes) = (page.num_rows(), retained_bytes(page));
        assert_eq!(page.schema(), schema, "{story}");
        assert!((1..=page_rows).contains(&rows), "{story}");
        assert!(bytes <= largest_bytes || rows == 1, "{bytes} bytes, {story}");
        found.extend(rows_as_text(page));
    };
    let take = |partitioner: &mut Partitioner, found: &mut [Vec<String>], lane| {
        let (held, rows) = (partitioner.held_bytes(), partitioner.pending_rows(lane));
        let page = partitioner.take(lane).unwrap();
        assert_eq!(page.as_ref().map_or(0, RecordBatch::num_rows), rows, "{story}");
        if let Some(page) = page {
            let freed = held - partitioner.held_bytes();
            assert!(retained_bytes(&page) <= freed && freed <= page_bytes, "{story}");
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
            let after = partitioner.held_bytes() + sizes.sum::<usize>();
            let single_rows = full.iter().filter(|(_, page)| page.num_rows() == 1);
            let single_rows = single_rows.map(|(_, page)| retained_bytes(page));
            let bound = single_rows.fold(room.max(page_bytes), usize::max);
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
        let sizes =
            [(1, 9), (15, 9), (256, 1), (1003, 3), (1 << 16, u64::MAX), (1003, 99), (16, 9)];
        for (rows, distinct) in sizes {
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
                    expected[lane as usize].push(row as u16);
                }
                for isa in Isa::supported() {
                    assert_eq!(lanes_with(isa), portable, "{isa:?}");
                    groups.rebuild(isa, &portable, lanes);
                    let lists = groups.ranges.iter().map(|range| &groups.rows[range.clone()]);
                    assert_eq!(lists.collect::<Vec<_>>(), expected, "{isa:?}, {lanes} lanes");
                }
            }
        }
    }
}
