//! The set of a build side's keys, or somewhat more: their bounds and a Bloom filter.
//!
//! Integers that lie close together are their own hash, which makes the filter an exact bitmap when
//! it is wide enough, and keeps probes of sorted keys in the cache.

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{cast, max, min};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::Result;
use flightx_exchange::kernel::hash_rows;
use flightx_planner::plan::FilterSpec;

/// The default lets every row through.
#[derive(Clone, PartialEq, prost::Message)]
pub struct KeyFilter {
    /// A power of two of little-endian 64-bit words, or none where only the bounds are known.
    #[prost(bytes = "vec", tag = "1")]
    bits: Vec<u8>,
    #[prost(bool, tag = "2")]
    direct: bool,
    #[prost(bool, tag = "3")]
    bounded: bool,
    #[prost(int64, tag = "4")]
    lowest: i64,
    #[prost(int64, tag = "5")]
    highest: i64,
    /// The build side's rows with a key.
    #[prost(uint64, tag = "6")]
    pub(crate) keys: u64,
}

fn whole_numbers(keys: &ArrayRef) -> Result<Option<Int64Array>> {
    let numbers =
        FilterSpec::is_whole_number(keys.data_type()).then(|| cast(keys, &DataType::Int64));
    Ok(numbers.transpose()?.map(|numbers| numbers.as_primitive::<Int64Type>().clone()))
}

/// The word, before masking, and the bits in it.
#[inline]
fn position(code: u64, direct: bool) -> (usize, u64) {
    let bit = |shift: u32| 1 << ((code >> shift) & 63);
    match direct {
        true => ((code >> 6) as usize, bit(0)),
        false => (code as usize, bit(40) | bit(46) | bit(52) | bit(58)),
    }
}

/// One driver's keys, kept until their number is known.
#[derive(Debug)]
pub(crate) struct Keys {
    direct: bool,
    /// `None` once there were too many.
    codes: Option<Vec<u64>>,
    count: u64,
    bounds: Option<(i64, i64)>,
}

impl Keys {
    pub fn new(direct: bool, data_type: &DataType) -> Self {
        let bounds = FilterSpec::is_whole_number(data_type).then_some((i64::MAX, i64::MIN));
        Self { direct: direct && bounds.is_some(), codes: Some(Vec::new()), count: 0, bounds }
    }

    pub fn bytes(&self) -> usize {
        self.codes.as_ref().map_or(0, |codes| codes.capacity() * 8)
    }

    pub fn keep_only_bounds(&mut self) {
        self.codes = None;
    }

    /// NULLs are left out, as they match nothing.
    pub fn add(&mut self, keys: &ArrayRef) -> Result<()> {
        let numbers = whole_numbers(keys)?;
        let nulls = keys.logical_nulls();
        if let (Some((lowest, highest)), Some(numbers)) = (&mut self.bounds, &numbers) {
            *lowest = min(numbers).map_or(*lowest, |key| key.min(*lowest));
            *highest = max(numbers).map_or(*highest, |key| key.max(*highest));
        }
        self.count += (keys.len() - keys.logical_null_count()) as u64;
        self.codes.take_if(|codes| codes.len() > FilterSpec::MAX_KEYS);
        let Some(codes) = &mut self.codes else { return Ok(()) };
        let all = match numbers.filter(|_| self.direct) {
            Some(numbers) => numbers.values().iter().map(|key| *key as u64).collect(),
            None => hash_rows(std::slice::from_ref(keys), keys.len())?,
        };
        match nulls {
            Some(nulls) => codes.extend(nulls.valid_indices().map(|row| all[row])),
            None => codes.extend(all),
        }
        Ok(())
    }
}

impl KeyFilter {
    /// One task's filter. It is sized for `tasks` tasks with as many keys, ready to be merged.
    pub(crate) fn build(parts: &[Keys], tasks: usize, exact_bits: Option<u64>) -> Self {
        let mut filter = Self { lowest: i64::MAX, highest: i64::MIN, ..Self::default() };
        for part in parts {
            filter.keys += part.count;
            filter.direct = part.direct;
            if let Some((lowest, highest)) = part.bounds {
                filter.bounded = true;
                filter.lowest = filter.lowest.min(lowest);
                filter.highest = filter.highest.max(highest);
            }
        }
        let expected = filter.keys.saturating_mul(tasks as u64);
        let bits = match exact_bits.filter(|_| filter.direct) {
            Some(exact) => exact.min(expected.saturating_mul(128).max(1 << 22)),
            None => expected.saturating_mul(12),
        };
        let complete = parts.iter().all(|part| part.codes.is_some());
        if complete && (expected <= FilterSpec::MAX_KEYS as u64 || bits <= FilterSpec::MAX_BITS) {
            let bits = if expected == 0 {
                64
            } else {
                bits.clamp(64, FilterSpec::MAX_BITS).next_power_of_two()
            };
            let mut words = vec![0_u64; bits as usize / 64];
            let mask = words.len() - 1;
            for code in parts.iter().flat_map(|part| part.codes.iter().flatten()) {
                let (word, bits) = position(*code, filter.direct);
                words[word & mask] |= bits;
            }
            filter.bits = words.into_iter().flat_map(u64::to_le_bytes).collect();
        }
        filter
    }

    fn words(&self) -> Option<&[[u8; 8]]> {
        Some(self.bits.as_chunks().0).filter(|words| words.len().is_power_of_two())
    }

    /// Adds the keys of another task.
    pub fn merge(&mut self, mut other: Self) {
        self.keys += other.keys;
        self.bounded &= other.bounded;
        self.lowest = self.lowest.min(other.lowest);
        self.highest = self.highest.max(other.highest);
        if self.words().is_none() || other.words().is_none() || self.direct != other.direct {
            self.bits = Vec::new();
            return;
        }
        if self.bits.len() < other.bits.len() {
            std::mem::swap(&mut self.bits, &mut other.bits);
        }
        // A word's index is the low bits of the code, so a smaller filter repeats across a larger.
        for run in self.bits.chunks_mut(other.bits.len()) {
            run.iter_mut().zip(&other.bits).for_each(|(byte, more)| *byte |= more);
        }
    }

    /// Roughly how many keys it lets through, unless only its bounds are known.
    pub(crate) fn distinct_keys(&self) -> Option<u64> {
        let ones =
            self.words()?.iter().map(|word| u64::from(u64::from_le_bytes(*word).count_ones()));
        Some(self.keys.min(ones.sum::<u64>() / if self.direct { 1 } else { 3 }))
    }

    /// The lowest and the highest key. With no keys at all, the first is above the second.
    pub(crate) fn bounds(&self) -> Option<(i64, i64)> {
        self.bounded.then_some((self.lowest, self.highest))
    }

    /// Which rows may have a match. Under a NULL the answer is either.
    pub(crate) fn probe(&self, keys: &ArrayRef) -> Result<BooleanBuffer> {
        let rows = keys.len();
        let has = |words: &[[u8; 8]], (word, bits): (usize, u64)| {
            u64::from_le_bytes(words[word & (words.len() - 1)]) & bits == bits
        };
        let numbers = if self.bounded { whole_numbers(keys)? } else { None };
        let within = |key: i64| (self.lowest <= key) & (key <= self.highest);
        Ok(match (self.words(), numbers.as_ref().map(|numbers| &numbers.values()[..rows])) {
            (Some(words), Some(keys)) if self.direct => BooleanBuffer::collect_bool(rows, |row| {
                within(keys[row]) & has(words, position(keys[row] as u64, true))
            }),
            (Some(words), _) if !self.direct => {
                let hashes = hash_rows(std::slice::from_ref(keys), rows)?;
                BooleanBuffer::collect_bool(rows, |row| has(words, position(hashes[row], false)))
            }
            (_, Some(keys)) => BooleanBuffer::collect_bool(rows, |row| within(keys[row])),
            (_, None) => BooleanBuffer::new_set(rows),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn filter_of(keys: &ArrayRef, exact_bits: Option<u64>) -> KeyFilter {
        let mut part = Keys::new(exact_bits.is_some(), keys.data_type());
        part.add(keys).unwrap();
        KeyFilter::build(&[part], 3, exact_bits)
    }

    #[test]
    fn merged_filters_of_any_sizes_keep_every_key_and_drop_most_others() {
        let all: ArrayRef = Arc::new(Int64Array::from_iter_values(-50_000..50_000));
        for (data_type, exact_bits) in
            [(DataType::Int32, Some(100_000)), (DataType::Int64, None), (DataType::Utf8View, None)]
        {
            let typed = |keys: Vec<i64>| cast(&Int64Array::from(keys), &data_type).unwrap();
            let parts =
                [vec![], vec![-49_999, 7], (-50_000..50_000).step_by(10).collect()].map(typed);
            let mut filter = filter_of(&parts[0], exact_bits);
            parts[1..].iter().for_each(|part| filter.merge(filter_of(part, exact_bits)));
            for part in &parts {
                assert_eq!(filter.probe(part).unwrap().count_set_bits(), part.len());
            }
            let passed = filter.probe(&cast(&all, &data_type).unwrap()).unwrap().count_set_bits();
            assert!(passed < 15_000, "{data_type}: {passed}");

            filter.merge(KeyFilter::default());
            assert_eq!(filter.probe(&typed(vec![1, 60_000])).unwrap().count_set_bits(), 2);
        }
    }
}
