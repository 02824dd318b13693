//! Small tables with NULLs, skew, sorted runs and empty files.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::Dice;
use super::expressions::{Kind, TEXTS};
use crate::lake::Lake;

/// Each table's name, and the most rows that it has.
pub const TABLES: [(&str, usize); 4] = [("t0", 8), ("t1", 40), ("t2", 90), ("t3", 200)];

pub const COLUMNS: [(&str, Kind); 8] = [
    ("id", Kind::Integer),
    ("k", Kind::Integer),
    ("n", Kind::Integer),
    ("s", Kind::Text),
    ("word", Kind::Text),
    ("f", Kind::Fraction),
    ("d", Kind::Fraction),
    ("day", Kind::Date),
];

pub fn lake(dice: &mut Dice) -> Lake {
    let lake = Lake::new();
    for (name, most_rows) in TABLES {
        let (count, mut first_id) = (1 + dice.below(5), 0);
        let group_rows = dice.pick(&[5, 20, 1000]);
        let files = (0..count).map(|_| {
            let rows = if dice.percent(12) { 0 } else { most_rows / count - dice.below(2) };
            let batch = file(dice, first_id, rows);
            first_id += rows as i64;
            (batch.schema(), vec![batch])
        });
        lake.write(name, group_rows, files);
    }
    lake
}

/// Every file has its own share of NULLs and of zeros, so that some facts hold in one file only.
fn numbers(dice: &mut Dice, rows: usize, end: usize) -> Int64Array {
    let (nulls, zeros) = (dice.pick(&[0, 0, 0, 10, 10, 30, 100]), dice.pick(&[0, 0, 0, 60]));
    let number = |_| {
        let value = if dice.percent(zeros) { 0 } else { dice.below(end) as i64 };
        (!dice.percent(nulls)).then_some(value)
    };
    (0..rows).map(number).collect()
}

fn file(dice: &mut Dice, first_id: i64, rows: usize) -> RecordBatch {
    let mut numbers = |end| numbers(dice, rows, end);
    let texts = |codes: Int64Array| -> StringArray {
        codes.iter().map(|code| Some(TEXTS[code? as usize])).collect()
    };
    // Quarters add up exactly in any order.
    let quarters = |codes: Int64Array| -> Float64Array { codes.unary(|code| code as f64 / 4.0) };
    let dictionary = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
    let columns: [ArrayRef; 8] = [
        Arc::new(Int64Array::from_iter_values(first_id..first_id + rows as i64)),
        Arc::new(numbers(25)),
        cast(&numbers(8), &DataType::Int32).unwrap(),
        Arc::new(texts(numbers(TEXTS.len()))),
        cast(&texts(numbers(TEXTS.len())), &dictionary).unwrap(),
        Arc::new(quarters(numbers(20))),
        cast(&quarters(numbers(20)), &DataType::Decimal128(9, 2)).unwrap(),
        cast(&cast(&numbers(12), &DataType::Int32).unwrap(), &DataType::Date32).unwrap(),
    ];
    let fields =
        COLUMNS.iter().zip(columns).map(|((name, _), column)| (name, column, *name != "id"));
    RecordBatch::try_from_iter_with_nullable(fields).unwrap()
}
