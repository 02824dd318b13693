//! The hash of a row's keys, as `docs/hash.md` defines it. It must never change: every node has to agree.
//!
//! Each value becomes one 64-bit word, whatever its encoding. The words are mixed into two 32-bit halves
//! that share nothing, so an exchange computes only its own half, 8 or 16 rows to an instruction.

use std::borrow::Cow;
use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::Buffer;
use arrow::datatypes::{ArrowNativeType, DataType, Float16Type, ToByteSlice};
use arrow::error::ArrowError;

use super::column::{Column, Layout, union_rows};
use super::isa::Isa;
use super::rows::{Rows, Span};

/// Which bits of the hash choose the lane: remote and local exchanges use independent halves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// The high 32 bits.
    Remote,
    /// The low 32 bits.
    Local,
}

const NULL: u64 = 0x243f_6a88_85a3_08d3;
const NAN: u64 = 0x7ff8_0000_0000_0000;
const START: u64 = 0x1319_8a2e_0370_7344;
const FOLD: u64 = 0x9e37_79b9_7f4a_7c15;

/// One 64-bit hash per row. Fails if a key does not have `rows` rows.
pub fn hash_rows(keys: &[ArrayRef], rows: usize) -> Result<Vec<u64>, ArrowError> {
    if let Some(key) = keys.iter().find(|key| key.len() != rows) {
        return Err(ArrowError::InvalidArgumentError(format!(
            "cannot hash {rows} rows: a key of type {} has {}",
            key.data_type(),
            key.len()
        )));
    }
    let isa = Isa::best();
    let (mut remote, mut local) = (Vec::new(), Vec::new());
    Level::Remote.begin(&mut remote, rows);
    Level::Local.begin(&mut local, rows);
    for key in keys {
        let words = key_words(key);
        Level::Remote.mix(isa, &mut remote, &words);
        Level::Local.mix(isa, &mut local, &words);
    }
    let join = |(remote, local)| u64::from(remote) << 32 | u64::from(local);
    Ok(remote.into_iter().zip(local).map(join).collect())
}

impl Level {
    /// Replaces `out` with the lane of each row.
    pub(super) fn lanes<'a>(
        self,
        isa: Isa,
        keys: impl Iterator<Item = &'a ArrayRef>,
        rows: usize,
        lanes: u32,
        out: &mut Vec<u32>,
    ) {
        self.begin(out, rows);
        for key in keys {
            self.mix(isa, out, &key_words(key));
        }
        isa.run(
            #[inline(always)]
            move || {
                for half in out {
                    *half = ((u64::from(*half) * u64::from(lanes)) >> 32) as u32;
                }
            },
        );
    }

    fn begin(self, halves: &mut Vec<u32>, rows: usize) {
        let seed = match self {
            Self::Remote => 0xa409_3822,
            Self::Local => 0x299f_31d0,
        };
        halves.clear();
        halves.resize(rows, seed);
    }

    fn mix(self, isa: Isa, halves: &mut [u32], words: &[u64]) {
        let [a, b, c]: [u32; 3] = match self {
            Self::Remote => [0x9e37_79b1, 0x7feb_352d, 0x846c_a68b],
            Self::Local => [0x85eb_ca6b, 0x21f0_aaad, 0x735a_2d97],
        };
        isa.run(
            #[inline(always)]
            move || {
                // Read as pairs: one 64-bit value in the loop would halve the rows per instruction.
                let words = words.to_byte_slice().as_chunks().0.as_chunks().0;
                for (half, [low, high]) in halves.iter_mut().zip(words) {
                    let high = u32::from_le_bytes(*high).wrapping_mul(a);
                    let mut x = *half ^ u32::from_le_bytes(*low) ^ high ^ (high >> 15);
                    x = (x ^ (x >> 16)).wrapping_mul(b);
                    x = (x ^ (x >> 15)).wrapping_mul(c);
                    *half = x ^ (x >> 16);
                }
            },
        );
    }
}

fn key_words(key: &dyn Array) -> Cow<'_, [u64]> {
    let column = Column::of(key);
    match column.layout {
        // The commonest key already is its words.
        Layout::Fixed(values, 8) if key.data_type().is_integer() && column.nulls.is_none() => {
            Cow::Borrowed(values.typed_data())
        }
        _ => Cow::Owned(words(key, Span(0, key.len()))),
    }
}

fn words(array: &dyn Array, rows: impl Rows) -> Vec<u64> {
    let column = Column::of(array);
    let mut words = match column.layout {
        Layout::Null => vec![NULL; rows.len()],
        Layout::Bits(bits) => rows.iter().map(|row| bits.value(row).into()).collect(),
        Layout::Fixed(values, width) => fixed_words(array, values, width, rows),
        Layout::Bytes(offsets, data) => {
            let word = |row| digest(&data[offsets.range(row)]);
            rows.iter().map(word).collect()
        }
        Layout::Views(views) => {
            let word = |row| match column.is_null(row) {
                true => NULL,
                false => digest(views.value(row)),
            };
            rows.iter().map(word).collect()
        }
        Layout::List(offsets, items) => list_words(items, rows, |row| offsets.range(row)),
        Layout::ListView { offsets, sizes, items } => {
            list_words(items, rows, |row| match column.is_null(row) {
                true => 0..0,
                false => offsets.get(row)..offsets.get(row) + sizes.get(row),
            })
        }
        Layout::FixedList(size, items) => {
            list_words(items, rows, |row| row * size..(row + 1) * size)
        }
        Layout::Struct(fields) => {
            let mut states = vec![start(fields.len()); rows.len()];
            for field in fields {
                for (state, word) in states.iter_mut().zip(words(field, rows)) {
                    *state = absorb(*state, word);
                }
            }
            states
        }
        Layout::Union(union) => {
            let mut all = vec![NULL; rows.len()];
            for (type_id, _) in union.fields().iter() {
                let selected = union_rows(union, type_id, rows.iter());
                let places = all.iter_mut().zip(rows.iter());
                let places = places.filter(|(_, row)| union.type_id(*row) == type_id);
                for ((place, _), word) in places.zip(words(union.child(type_id), &selected[..])) {
                    *place = word;
                }
            }
            all
        }
        Layout::Dictionary(keys, values) => {
            let key = |row| {
                if column.is_null(row) { 0 } else { keys.get(row) }
            };
            indirect_words(values, rows.iter().map(key), rows.len())
        }
        Layout::Runs(runs) => indirect_words(runs.values, runs.find(rows.iter()), rows.len()),
    };
    if let Some(nulls) = column.nulls {
        for (word, row) in words.iter_mut().zip(rows.iter()) {
            *word = if nulls.is_null(row) { NULL } else { *word };
        }
    }
    words
}

fn fixed_words(array: &dyn Array, values: &Buffer, width: usize, rows: impl Rows) -> Vec<u64> {
    fn each<T: ArrowNativeType>(
        values: &Buffer,
        rows: impl Rows,
        word: impl Fn(T) -> u64,
    ) -> Vec<u64> {
        let values = values.typed_data::<T>();
        match rows.span() {
            Some(span) => values[span].iter().map(|&value| word(value)).collect(),
            None => rows.iter().map(|row| word(values[row])).collect(),
        }
    }
    let bytes = rows.iter().map(|row| &values[row * width..][..width]);
    match (array.data_type(), width) {
        (DataType::FixedSizeBinary(_), _) => bytes.map(digest).collect(),
        (DataType::Float16, _) => {
            let values = array.as_primitive::<Float16Type>();
            let word = |row| float_word(values.value(row).to_f64());
            rows.iter().map(word).collect()
        }
        (DataType::Float32, _) => each(values, rows, |value: f32| float_word(value.into())),
        (DataType::Float64, _) => each(values, rows, float_word),
        (DataType::UInt8, _) => each::<u8>(values, rows, u64::from),
        (DataType::UInt16, _) => each::<u16>(values, rows, u64::from),
        (DataType::UInt32, _) => each::<u32>(values, rows, u64::from),
        (_, 1) => each(values, rows, |value: i8| value as u64),
        (_, 2) => each(values, rows, |value: i16| value as u64),
        (_, 4) => each(values, rows, |value: i32| value as u64),
        // Some intervals are not aligned as an integer of their width would be.
        _ => bytes.map(integer_word).collect(),
    }
}

fn float_word(value: f64) -> u64 {
    // Adding zero turns -0.0 into 0.0 and changes nothing else.
    if value.is_nan() { NAN } else { (value + 0.0).to_bits() }
}

/// The word of a signed integer of one or more 64-bit limbs. Limbs that only repeat the sign do not count.
#[inline]
fn integer_word(bytes: &[u8]) -> u64 {
    let mut limbs = bytes.as_chunks().0;
    while let [.., below, top] = limbs
        && i64::from_le_bytes(*top) == i64::from_le_bytes(*below) >> 63
    {
        limbs = &limbs[..limbs.len() - 1];
    }
    match limbs {
        [only] => u64::from_le_bytes(*only),
        _ => sequence(limbs.iter().map(|limb| u64::from_le_bytes(*limb))),
    }
}

fn list_words(
    items: &dyn Array,
    rows: impl Rows,
    range: impl Fn(usize) -> Range<usize>,
) -> Vec<u64> {
    let selected: Vec<usize> = rows.iter().flat_map(&range).collect();
    let mut items = words(items, &selected[..]).into_iter();
    let word = |row| sequence(items.by_ref().take(range(row).len()));
    rows.iter().map(word).collect()
}

/// Hashes all the values once or only those selected, whichever is less work.
fn indirect_words(
    values: &dyn Array,
    selected: impl Iterator<Item = usize>,
    count: usize,
) -> Vec<u64> {
    if values.is_empty() {
        vec![NULL; count]
    } else if values.len() <= count {
        let words = words(values, Span(0, values.len()));
        selected.map(|index| words[index]).collect()
    } else {
        words(values, &selected.collect::<Vec<_>>()[..])
    }
}

fn sequence(words: impl ExactSizeIterator<Item = u64>) -> u64 {
    let state = start(words.len());
    words.fold(state, absorb)
}

/// The word of a string of bytes.
#[inline]
fn digest(bytes: &[u8]) -> u64 {
    let block = |state, block: u128| absorb(absorb(state, block as u64), (block >> 64) as u64);
    let (whole, last) = bytes.split_at(bytes.len().saturating_sub(1) / 16 * 16);
    let blocks = whole.as_chunks().0.iter().copied().map(u128::from_le_bytes);
    block(blocks.fold(start(bytes.len()), block), zero_padded(last))
}

/// Up to 16 bytes as a little-endian number, by two reads that may overlap.
#[inline(always)]
fn zero_padded(bytes: &[u8]) -> u128 {
    let len = bytes.len();
    if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        let [first, last] = [first, last].map(|part| u128::from(u64::from_le_bytes(part)));
        first | last << (8 * (len - 8))
    } else if let (Some(&first), Some(&last)) = (bytes.first_chunk(), bytes.last_chunk()) {
        let [first, last] = [first, last].map(|part| u64::from(u32::from_le_bytes(part)));
        (first | last << (8 * (len - 4))).into()
    } else {
        let push = |number: u32, &byte| number << 8 | u32::from(byte);
        bytes.iter().rev().fold(0, push).into()
    }
}

fn start(len: usize) -> u64 {
    absorb(START, len as u64)
}

fn absorb(state: u64, word: u64) -> u64 {
    let product = u128::from(state ^ word) * u128::from(FOLD);
    product as u64 ^ (product >> 64) as u64
}
