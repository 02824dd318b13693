//! Gives a page a dictionary of its own, with only the values that its rows use.
//!
//! A value is added once per batch. Values of small dictionaries are also recognised in later batches,
//! by a fingerprint of each of the page's first entries: that is what keeps Int8 keys from running out.

use arrow::array::Array;

use super::column::{Column, Ints, Layout};
use super::hash::digest;
use super::page::{EXTRA, Slot, VALUES};
use super::rows::Rows;
use super::views;
use super::walk::{Pass, Walk};

/// All that 8-bit keys can number, and few enough fingerprints to search one by one.
const SMALL: usize = 256;

/// Stands for an entry that no later value may match.
const NO_FINGERPRINT: u32 = 0;

/// Scratch space, kept so that a large dictionary costs only the entries that are used.
pub(super) struct Renumbering {
    /// By the batch's key: one more than the page's key. Invariant: all zero between columns.
    page_keys: Vec<usize>,
    /// Whether more batches may join the page. If not, fingerprints would be wasted.
    merging: bool,
}

impl Renumbering {
    pub fn new(merging: bool) -> Self {
        Self {
            page_keys: Vec::new(),
            merging,
        }
    }
}

/// Passes on the keys of `rows` as the page numbers them, and returns the values that it lacks so far.
pub(super) fn renumber<P: Pass>(
    walk: &mut Walk<P>,
    at: usize,
    column: &Column,
    keys: Ints,
    values: &dyn Array,
    rows: impl Rows,
) -> Vec<usize> {
    let Renumbering { page_keys, merging } = &mut *walk.keys;
    if page_keys.len() < values.len() {
        *page_keys = vec![0; values.len()];
    }
    let mut used = Vec::with_capacity(values.len().min(rows.len()));
    for row in rows.iter().filter(|&row| !column.is_null(row)) {
        let key = keys.get(row);
        if std::mem::replace(&mut page_keys[key], 1) == 0 {
            used.push(key);
        }
    }
    // The order of a dictionary's values can carry meaning.
    used.sort_unstable();

    let (own, entries) = (&walk.pass.slots()[at], &walk.pass.slots()[at + 1]);
    let known = own.parts[EXTRA].as_chunks().0;
    let small = (*merging && values.len() <= SMALL).then(|| Column::of(values));
    let (mut added, mut fingerprints) = (Vec::new(), Vec::new());
    for &key in &used {
        let value = small.and_then(|values| batch_value(&values, key));
        let fingerprint = value.map_or(NO_FINGERPRINT, |value| digest(value) as u32 | 1);
        let found = small.zip(value).and_then(|(values, value)| {
            let mut prints = known.iter().map(|print| u32::from_le_bytes(*print));
            let entry = prints.position(|print| print == fingerprint)?;
            (page_value(&values, entries, entry)? == value).then_some(entry)
        });
        page_keys[key] = 1 + found.unwrap_or_else(|| {
            let entry = entries.len + added.len();
            added.push(key);
            if *merging && entry < SMALL {
                fingerprints.push(fingerprint as usize);
            }
            entry
        });
    }

    let last_entry = (entries.len + added.len()).saturating_sub(1);
    walk.pass.limit(last_entry, keys.max);
    let page_key = |row| match column.is_null(row) {
        true => 0,
        false => page_keys[keys.get(row)] - 1,
    };
    walk.pass
        .ints(at, VALUES, keys.width, rows.iter().map(page_key));
    walk.pass
        .ints(at, EXTRA, size_of::<u32>(), fingerprints.into_iter());
    for key in used {
        page_keys[key] = 0;
    }
    added
}

/// The bytes of a value, unless it is null or nested.
fn batch_value<'a>(values: &Column<'a>, key: usize) -> Option<&'a [u8]> {
    match values.layout {
        _ if values.is_null(key) => None,
        Layout::Fixed(values, width) => Some(&values[key * width..][..width]),
        Layout::Bytes(offsets, data) => Some(&data[offsets.range(key)]),
        Layout::Views(views) => Some(views.value(key)),
        _ => None,
    }
}

/// The bytes of one of the page's `entries`, which are laid out like `values`.
fn page_value<'a>(values: &Column, entries: &'a Slot, entry: usize) -> Option<&'a [u8]> {
    let (own, data) = (&entries.parts[VALUES], &entries.parts[EXTRA]);
    match values.layout {
        Layout::Fixed(_, width) => Some(&own[entry * width..][..width]),
        Layout::Bytes(offsets, _) => {
            let offset = |entry| Ints::read(own, offsets.width, entry);
            Some(&data[offset(entry)..offset(entry + 1)])
        }
        Layout::Views(_) => Some(views::value(&own.as_chunks().0[entry], |_| data)),
        _ => None,
    }
}
