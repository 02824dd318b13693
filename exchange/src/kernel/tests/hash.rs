//! The hash never changes, agrees with SQL's equality, and spreads keys evenly.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::*;
use arrow::compute::cast;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Float64Type, Int64Type, IntervalDayTime, IntervalMonthDayNano};
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::arrays::{all_types, batch_of, dictionary, field, random_array, rows_as_text, runs};
use super::lanes::lane_of;
use crate::kernel::{Level, compact, hash_rows};

fn hashes(keys: &[ArrayRef]) -> Vec<u64> {
    hash_rows(keys, keys[0].len()).unwrap()
}

fn array(array: impl Array + 'static) -> ArrayRef {
    Arc::new(array)
}

/// The same table is in `docs/hash.md`.
#[test]
fn test_vectors_hold() {
    let int = |value: i64| array(Int64Array::from(vec![value]));
    let float = |value: f64| array(Float64Array::from(vec![value]));
    let text = |value: &str| array(StringArray::from(vec![value]));
    let null = new_null_array(&Int64, 1);
    let list = ListArray::from_iter_primitive::<Int64Type, _, _>([Some([Some(1), None])]);
    let day_time = IntervalDayTimeArray::from(vec![IntervalDayTime::new(1, 2)]);
    let month_day_nano = IntervalMonthDayNanoArray::from(vec![IntervalMonthDayNano::new(1, 2, 3)]);
    let vectors: [(Vec<ArrayRef>, u64); _] = [
        (vec![null.clone()], 0x1630_6816_6eb8_e0be),
        (vec![int(0)], 0x489d_8cec_6e5c_4948),
        (vec![int(1)], 0xddcb_6f27_280c_9604),
        (vec![int(-1)], 0x5051_67fe_486e_14ca),
        (vec![int(1 << 40)], 0x4d98_9014_298f_b9b3),
        (vec![array(BooleanArray::from(vec![true]))], 0xddcb_6f27_280c_9604),
        (vec![float(1.5)], 0x93f8_b1b8_54ad_8749),
        (vec![float(f64::NAN)], 0x83fa_05a7_3ea4_8d22),
        (vec![array(Decimal128Array::from(vec![1 << 64]))], 0x2e86_4ea5_48ef_6cb2),
        (vec![array(day_time)], 0xb794_b212_5a71_ff6a),
        (vec![array(month_day_nano)], 0x95a0_eda5_b565_f5ea),
        (vec![text("")], 0xa784_6a67_b9db_4957),
        (vec![text("abc")], 0x7164_1ae3_9d44_8b67),
        (vec![text("Arrow")], 0xc245_218c_0e4f_8207),
        (vec![text("columnar")], 0x11b6_63d4_dc6f_7ada),
        (vec![text("sixteen bytes ok")], 0x1254_a0b1_cd9e_eae7),
        (vec![text("a string longer than one block")], 0x3180_34e9_f685_b32f),
        (vec![array(list)], 0x33c7_6965_13bd_7f49),
        (vec![int(1), text("abc"), null], 0xe30f_3f00_7122_9b53),
    ];
    for (keys, expected) in vectors {
        assert_eq!(hashes(&keys), [expected], "{keys:?}");
    }
}

#[test]
fn encodings_of_one_value_hash_alike_in_any_key_position() {
    let rng = &mut StdRng::seed_from_u64(5);
    let item = || field("item", Int64);
    let strings = vec![
        LargeUtf8,
        Utf8View,
        Binary,
        BinaryView,
        dictionary(Int16, Utf8),
        dictionary(UInt32, Utf8View),
        runs(Int32, Utf8),
    ];
    let families: [(DataType, Vec<DataType>); _] = [
        (Utf8, strings),
        (Int8, vec![Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, dictionary(Int8, Int64)]),
        (Float16, vec![Float32, Float64]),
        (Decimal32(9, 2), vec![Decimal64(18, 2), Decimal128(38, 2), Decimal256(76, 2)]),
        (FixedSizeBinary(3), vec![Binary]),
        (List(item()), vec![LargeList(item()), ListView(item()), LargeListView(item())]),
        (FixedSizeList(item(), 2), vec![List(item())]),
    ];
    for (first, others) in families {
        for _ in 0..8 {
            let (key, other) = (random_array(rng, &first, 60), random_array(rng, &Int32, 60));
            let between = |key| hashes(&[other.clone(), key, other.clone()]);
            for data_type in &others {
                let encoded = cast(&key, data_type).unwrap();
                assert_eq!(between(encoded), between(key.clone()), "{first} as {data_type}");
            }
        }
    }
}

#[test]
fn negative_and_wide_numbers_hash_alike_at_every_width() {
    let small = array(Int8Array::from(vec![-128, -1, 0, 127]));
    for data_type in [Int16, Int32, Int64, Decimal128(38, 0), Decimal256(76, 0)] {
        assert_eq!(
            hashes(&[cast(&small, &data_type).unwrap()]),
            hashes(std::slice::from_ref(&small))
        );
    }
    let large = array(UInt32Array::from(vec![u32::MAX]));
    assert_eq!(hashes(&[cast(&large, &Int64).unwrap()]), hashes(&[large]));
    let wide = Decimal128Array::from(vec![1 << 63, -(1 << 100), 1 << 64]);
    let wide = array(wide.with_precision_and_scale(38, 0).unwrap());
    assert_eq!(hashes(&[cast(&wide, &Decimal256(76, 0)).unwrap()]), hashes(&[wide]));
}

#[test]
fn zeros_hash_alike_and_so_do_nans_even_when_nested() {
    let values = [0.0, -0.0, f64::NAN, -f64::NAN, f64::from_bits(0x7ff0_0000_0000_0001)];
    let plain = array(Float64Array::from(values.to_vec()));
    let lists = values.map(|value| Some([Some(value)]));
    for key in [
        cast(&plain, &Float32).unwrap(),
        cast(&plain, &Float16).unwrap(),
        array(ListArray::from_iter_primitive::<Float64Type, _, _>(lists)),
        array(StructArray::from(vec![(field("x", Float64), plain.clone())])),
        plain,
    ] {
        let found = hashes(&[key]);
        assert_eq!(found, [found[0], found[0], found[2], found[2], found[2]]);
        assert_ne!(found[0], found[2]);
    }
}

/// The random arrays have rubbish under their nulls, null dictionary values and repeated ones.
#[test]
fn rows_of_every_type_hash_alike_if_equal_and_otherwise_seldom() {
    let rng = &mut StdRng::seed_from_u64(6);
    let null = hashes(&[new_null_array(&Null, 1)])[0];
    for data_type in all_types() {
        let mut seen = HashMap::from([("NULL|".to_owned(), null)]);
        for rows in [3, 100, 100, 100] {
            let batch = batch_of([random_array(rng, &data_type, 400).slice(50, rows)]);
            let found = hashes(batch.columns());
            assert_eq!(hashes(compact(&batch).unwrap().columns()), found, "{data_type}");
            for (text, hash) in rows_as_text(&batch).into_iter().zip(found) {
                assert_eq!(*seen.entry(text).or_insert(hash), hash, "{data_type}");
            }
        }
        // A union does not hash which variant it holds, so their nulls and empty values collide.
        let distinct = seen.values().collect::<HashSet<_>>().len();
        match data_type.to_string().contains("Union") {
            true => assert!(distinct > seen.len() / 2, "{data_type}"),
            false => assert_eq!(distinct, seen.len(), "{data_type}"),
        }
    }
}

#[test]
fn regular_keys_spread_evenly_over_both_levels_together() {
    const ROWS: u64 = 8192;
    let ints = |key: &dyn Fn(u64) -> u64| array(UInt64Array::from_iter_values((0..ROWS).map(key)));
    let strides = (0..=51).map(|shift| 1 << shift).chain([3, 10, 1000, 86_400_000, (1 << 32) + 1]);
    let mut cases: Vec<_> = strides.map(|stride: u64| vec![ints(&|row| row * stride)]).collect();
    cases.push(vec![ints(&|row| (row / 128) << 58 | (row % 128) << 25)]);
    cases.push(vec![ints(&|row| row / 64), ints(&|row| row % 64)]);
    cases.push(vec![ints(&|row| row), ints(&|row| row)]);
    cases.push(vec![cast(&ints(&|row| row), &Float64).unwrap()]);
    let names = (0..ROWS).map(|row| format!("Customer#{row:09}"));
    cases.push(vec![array(StringArray::from_iter_values(names))]);
    for (case, keys) in cases.iter().enumerate() {
        let hashes = hashes(keys);
        for (remote, local) in [(16, 16), (256, 1), (1, 256), (3, 85)] {
            let mut counts = vec![0.0; remote * local];
            for &hash in &hashes {
                let task = lane_of(hash, Level::Remote, remote);
                counts[task * local + lane_of(hash, Level::Local, local)] += 1.0;
            }
            let mean = ROWS as f64 / counts.len() as f64;
            let chi_squared: f64 = counts.iter().map(|n| (n - mean) * (n - mean) / mean).sum();
            // Random lanes would give 255, with a standard deviation of 23.
            assert!(chi_squared < 370.0, "case {case}, {remote} by {local}: {chi_squared}");
        }
    }
}

#[test]
fn a_key_of_the_wrong_length_is_refused() {
    let error = hash_rows(&[new_null_array(&Int8, 2)], 3).unwrap_err();
    assert!(error.to_string().contains("cannot hash 3 rows"), "{error}");
}
