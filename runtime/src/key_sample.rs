//! The most frequent keys that a task has sent to a hashed exchange, so that a skewed partition has a name.
//!
//! A few rows of each page are looked at, and each stands for its share of the page.

use std::collections::HashMap;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use flightx_planner::plan::HotKey;
use parking_lot::Mutex;

/// Looking at a smaller page would cost a tiny query more than its rows do.
const FEWEST_PAGE_ROWS: usize = 32;
/// The first pages give several rows each, so that a small exchange has enough of them.
const EARLY_SAMPLES: usize = 256;
const EARLY_SAMPLES_PER_PAGE: usize = 16;
const MOST_KEYS: usize = 256;
const MOST_KEY_BYTES: usize = 1024;
const REPORTED_KEYS: usize = 3;

#[derive(Debug, Default)]
pub(crate) struct KeySample {
    columns: Vec<usize>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    rows_by_key: HashMap<String, u64>,
    samples: usize,
}

impl KeySample {
    /// Without columns it does nothing.
    pub fn of(columns: Vec<usize>) -> Self {
        Self { columns, state: Mutex::default() }
    }

    pub fn add(&self, page: &RecordBatch) {
        let rows = page.num_rows();
        if self.columns.is_empty() || rows < FEWEST_PAGE_ROWS {
            return;
        }
        let options = FormatOptions::new().with_null("NULL");
        let column =
            |place: &usize| ArrayFormatter::try_new(page.columns().get(*place)?, &options).ok();
        let Some(columns) = self.columns.iter().map(column).collect::<Option<Vec<_>>>() else {
            return;
        };
        let state = &mut *self.state.lock();
        let count = if state.samples < EARLY_SAMPLES { EARLY_SAMPLES_PER_PAGE } else { 1 };
        for _ in 0..count {
            state.samples += 1;
            // Multiples of the golden ratio spread evenly, and follow no period of the rows.
            let row =
                ((state.samples as f64 * 0.618_033_988_749_895).fract() * rows as f64) as usize;
            let value =
                |column: &ArrayFormatter| column.value(row).try_to_string().unwrap_or_default();
            let mut key = columns.iter().map(value).collect::<Vec<_>>().join(", ");
            key.truncate(key.floor_char_boundary(MOST_KEY_BYTES));
            key.shrink_to_fit();
            *state.rows_by_key.entry(key).or_default() += (rows / count) as u64;
        }
        if state.rows_by_key.len() > MOST_KEYS {
            let kept = most_frequent(&state.rows_by_key, MOST_KEYS / 8);
            state.rows_by_key = kept.into_iter().map(|it| (it.key, it.rows)).collect();
        }
    }

    pub fn hottest(&self) -> Vec<HotKey> {
        most_frequent(&self.state.lock().rows_by_key, REPORTED_KEYS)
    }
}

fn most_frequent(rows_by_key: &HashMap<String, u64>, count: usize) -> Vec<HotKey> {
    let mut all: Vec<_> = rows_by_key.iter().collect();
    all.sort_unstable_by_key(|(_, rows)| std::cmp::Reverse(**rows));
    all.into_iter()
        .take(count)
        .map(|(key, rows)| HotKey { key: key.clone(), rows: *rows })
        .collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, Int64Array};

    use super::*;

    #[test]
    fn a_key_of_every_second_row_is_found_among_millions_of_others() {
        let sample = KeySample::of(vec![0]);
        for page in 0..2000 {
            let keys = (0..1024).map(|row| (row % 2 == 0).then_some(page * 1024 + row));
            let keys: ArrayRef = Arc::new(Int64Array::from_iter(keys));
            sample.add(&RecordBatch::try_from_iter([("k", keys)]).unwrap());
        }
        let hottest = &sample.hottest()[0];
        assert_eq!(hottest.key, "NULL");
        assert!((900_000..1_150_000).contains(&hottest.rows), "{hottest:?}");
    }
}
