//! Sorts 16 bytes for each row: the start of its key, and then either its place or the rest of its key.
//!
//! The entries are dealt into ranges of keys, and each range is dealt again within a core's cache. Where the keys
//! are spread evenly, hardly any comparisons are left to make.

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::datatypes::Decimal128Type;
use datafusion::physical_plan::metrics::BaselineMetrics;

use crate::turns::give_way;

const RANGE_BITS: u32 = 10;
const MOST_PART_BITS: u32 = 16;
/// Dealing a range again needs a copy of it, which may be at most this part of all entries.
const MOST_DEALT_SHARE: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Entry {
    /// The first 64 bits in which the keys differ.
    pub start: u64,
    rest: u64,
}

impl Entry {
    /// The batch and the row, in what [`Keys::sorted_places`] gives.
    pub fn place(&self) -> (usize, usize) {
        ((self.rest >> u32::BITS) as usize, self.rest as u32 as usize)
    }
}

/// Range after range. As many small allocations, they fit into memory that was freed, and are freed in turn.
pub(super) type Sorted = std::iter::Flatten<std::vec::IntoIter<Vec<Entry>>>;

/// From the least of some keys to the greatest.
#[derive(Clone, Copy)]
pub(super) struct Span {
    least: i128,
    unused_bits: u32,
}

impl Span {
    pub fn of<'a>(keys: impl Iterator<Item = &'a i128>) -> Self {
        let widen = |(least, most): (i128, i128), key: &i128| (least.min(*key), most.max(*key));
        let (least, most) = keys.fold((i128::MAX, i128::MIN), widen);
        Self { least, unused_bits: most.abs_diff(least).max(1).leading_zeros() }
    }

    /// An entry with the whole key.
    pub fn entry(&self, key: i128) -> Entry {
        let bits = (key.wrapping_sub(self.least) as u128) << self.unused_bits;
        Entry { start: (bits >> u64::BITS) as u64, rest: bits as u64 }
    }

    /// The key of such an entry.
    pub fn key(&self, entry: &Entry) -> i128 {
        let bits = u128::from(entry.start) << u64::BITS | u128::from(entry.rest);
        self.least.wrapping_add_unsigned(bits >> self.unused_bits)
    }
}

/// The keys of all batches. None is NULL.
pub(super) struct Keys {
    by_batch: Vec<ScalarBuffer<i128>>,
    pub span: Span,
}

impl Keys {
    pub fn of(batches: &[RecordBatch], column: usize) -> Self {
        let keys_of =
            |it: &RecordBatch| it.column(column).as_primitive::<Decimal128Type>().values().clone();
        let by_batch: Vec<_> = batches.iter().map(keys_of).collect();
        Self { span: Span::of(by_batch.iter().flatten()), by_batch }
    }

    pub async fn sorted_whole(self, metrics: &BaselineMetrics) -> Sorted {
        self.sorted(|entry, _| entry, |entry| entry.rest.into(), metrics).await
    }

    pub async fn sorted_places(self, metrics: &BaselineMetrics) -> Sorted {
        let whole_key = |entry: &Entry| {
            let (batch, row) = entry.place();
            self.by_batch[batch][row]
        };
        self.sorted(|entry, place| Entry { rest: place, ..entry }, whole_key, metrics).await
    }

    /// `kept` is what to keep of a whole key and its place. `tie_break` orders entries that start alike.
    async fn sorted(
        &self,
        kept: impl Fn(Entry, u64) -> Entry,
        tie_break: impl Fn(&Entry) -> i128,
        metrics: &BaselineMetrics,
    ) -> Sorted {
        let range_of = |entry: &Entry| (entry.start >> (u64::BITS - RANGE_BITS)) as usize;
        let mut sizes = vec![0; 1 << RANGE_BITS];
        self.by_batch.iter().flatten().for_each(|key| sizes[range_of(&self.span.entry(*key))] += 1);
        let total: usize = sizes.iter().sum();
        let mut ranges: Vec<Vec<Entry>> = sizes.into_iter().map(Vec::with_capacity).collect();
        for (batch, keys) in (0_u64..).zip(&self.by_batch) {
            let timer = metrics.elapsed_compute().timer();
            for (place, key) in (batch << u32::BITS..).zip(keys) {
                let entry = kept(self.span.entry(*key), place);
                ranges[range_of(&entry)].push(entry);
            }
            timer.done();
            give_way().await;
        }
        let mut scratch = Vec::new();
        for range in ranges.iter_mut().filter(|range| range.len() > 1) {
            let timer = metrics.elapsed_compute().timer();
            match range.len() <= total / MOST_DEALT_SHARE {
                true => sort_by_dealing(range, &mut scratch),
                false => range.sort_unstable_by_key(|entry| entry.start),
            }
            let alike = range.chunk_by_mut(|a, b| a.start == b.start);
            alike.filter(|it| it.len() > 1).for_each(|it| it.sort_unstable_by_key(&tie_break));
            timer.done();
            give_way().await;
        }
        ranges.into_iter().flatten()
    }
}

/// Sorts a range of several entries by their starts.
fn sort_by_dealing(range: &mut [Entry], scratch: &mut Vec<Entry>) {
    let bits = range.len().ilog2().min(MOST_PART_BITS);
    let part_of = |entry: &Entry| (entry.start << RANGE_BITS >> (u64::BITS - bits)) as usize;
    let mut next = vec![0; 1 << bits];
    range.iter().for_each(|entry| next[part_of(entry)] += 1);
    let mut total = 0;
    next.iter_mut().for_each(|size| total += std::mem::replace(size, total));
    scratch.clear();
    scratch.extend_from_slice(range);
    for entry in scratch {
        let free = &mut next[part_of(entry)];
        range[*free] = *entry;
        *free += 1;
    }
    let mut first = 0;
    for end in next {
        range[std::mem::replace(&mut first, end)..end].sort_unstable_by_key(|entry| entry.start);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use datafusion::arrow::array::{ArrayRef, Decimal128Array};
    use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;

    use super::*;

    #[tokio::test]
    async fn keys_come_in_order_however_they_are_spread() {
        let mixed = |n: i128| n.wrapping_mul(0x2545_f491_4f6c_dd1d_9e37_79b9_7f4a_7c15);
        let spreads: [&dyn Fn(i128) -> i128; 5] = [
            &mixed,
            &|n| mixed(n % 700) >> 2,
            &|n| mixed(n) >> (n % 128),
            // These differ only after their first 64 bits.
            &|n| if n == 0 { i128::MIN } else { mixed(n) >> 100 },
            &|_| -7,
        ];
        let metrics = BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
        for (spread, count) in spreads.iter().flat_map(|it| [(it, 0), (it, 1), (it, 20_000)]) {
            let mut keys: Vec<_> = (0..count).map(spread).collect();
            let batch = |keys: &[i128]| {
                let keys: ArrayRef = Arc::new(Decimal128Array::from(keys.to_vec()));
                RecordBatch::try_from_iter([("key", keys)]).unwrap()
            };
            let batches: Vec<_> = keys.chunks(999).map(batch).collect();
            let span = Keys::of(&batches, 0).span;
            let whole = Keys::of(&batches, 0).sorted_whole(&metrics).await;
            let places = Keys::of(&batches, 0).sorted_places(&metrics).await;
            let at_place = |(batch, row): (usize, usize)| keys[999 * batch + row];
            let picked: Vec<_> = places.map(|it| at_place(it.place())).collect();
            keys.sort_unstable();
            assert_eq!(picked, keys);
            assert_eq!(whole.map(|entry| span.key(&entry)).collect::<Vec<_>>(), keys);
        }
    }
}
