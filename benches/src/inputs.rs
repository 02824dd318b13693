//! The rows that the micro-benchmarks move. They are seeded, so two processes make the same ones.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, Decimal128Array, DictionaryArray, Int32Array, Int64Array, RecordBatch, StringArray,
};
use flightx_exchange::kernel::{compact, logical_bytes};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tpchgen::generators::LineItemGenerator;
use tpchgen_arrow::LineItemArrow;

use crate::Result;

/// As in DataFusion.
pub const BATCH_ROWS: usize = 8192;
/// A run cycles through these, which is too many keys for a branch predictor to learn.
const DISTINCT_BATCHES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Narrow,
    Wide,
    LineItem,
    /// A key, then a decimal, a string and a dictionary that are each null in one row of ten.
    Nullable,
}

/// The key is the first column.
#[derive(Clone)]
pub struct Input {
    pub name: &'static str,
    pub batches: Vec<RecordBatch>,
}

impl Input {
    pub fn new(shape: Shape, rows: usize) -> Result<Self> {
        let rng = &mut StdRng::seed_from_u64(1);
        let mut generate = |columns: &dyn Fn(&mut StdRng) -> Vec<ArrayRef>| {
            let named = |(index, column)| (format!("c{index}"), column);
            let batch =
                |_| RecordBatch::try_from_iter(columns(rng).into_iter().enumerate().map(named));
            (0..DISTINCT_BATCHES).map(batch).collect::<std::result::Result<_, _>>()
        };
        let (name, batches) = match shape {
            Shape::Narrow => ("one Int64", generate(&|rng| vec![numbers(rng, rows)])),
            Shape::Wide => {
                ("16 Int64", generate(&|rng| (0..16).map(|_| numbers(rng, rows)).collect()))
            }
            Shape::LineItem => {
                let all = LineItemArrow::new(LineItemGenerator::new(1.0, 1, 1));
                let batches = all.with_batch_size(rows).take(DISTINCT_BATCHES);
                ("lineitem", batches.map(|batch| compact(&batch?)).collect())
            }
            Shape::Nullable => ("nulls and dictionaries", generate(&|rng| nullable(rng, rows))),
        };
        Ok(Self { name, batches: batches? })
    }

    /// The batches over and over, in whole cycles, until they make at least `bytes`.
    pub fn repeated(&self, bytes: usize) -> Self {
        let count = bytes.div_ceil(self.bytes()) * self.batches.len();
        Self {
            name: self.name,
            batches: self.batches.iter().cycle().take(count).cloned().collect(),
        }
    }

    pub fn bytes(&self) -> usize {
        let cycle: usize = self.batches[..DISTINCT_BATCHES].iter().map(logical_bytes).sum();
        cycle * (self.batches.len() / DISTINCT_BATCHES)
    }

    pub fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }
}

fn numbers(rng: &mut StdRng, rows: usize) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values((0..rows).map(|_| rng.random())))
}

fn nullable(rng: &mut StdRng, rows: usize) -> Vec<ArrayRef> {
    let key = numbers(rng, rows);
    let mut below = |end: i32| -> Vec<Option<i32>> {
        let value = |_| rng.random_bool(0.9).then(|| rng.random_range(0..end));
        (0..rows).map(value).collect()
    };
    let prices = below(1_000_000).into_iter().map(|price| price.map(i128::from));
    let names = below(1_000_000).into_iter().map(|id| id.map(|id| format!("Customer#{id}")));
    let nations = StringArray::from_iter_values((0..25).map(|id| format!("nation {id}")));
    vec![
        key,
        Arc::new(Decimal128Array::from_iter(prices)),
        Arc::new(StringArray::from_iter(names)),
        Arc::new(DictionaryArray::new(Int32Array::from(below(25)), Arc::new(nations))),
    ]
}
