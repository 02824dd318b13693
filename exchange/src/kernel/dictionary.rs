//! Gives a page a dictionary of its own, with only the values that its rows use.
//!
//! Values of a large dictionary are added once per batch. Those of small ones are also recognised in
//! later batches, which keeps Int8 keys from running out: each gets a tag, looked up once per batch and
//! not per lane, and a page remembers the tags of its first entries.

use std::collections::HashMap;
use std::hint::select_unpredictable;

use arrow::array::Array;

use super::column::{Column, Ints, Layout};
use super::page::{EXTRA, VALUES};
use super::pass::Pass;
use super::rows::Rows;

/// All that 8-bit keys can number.
const SMALL: usize = 256;

/// These two bound the memory of one column's tags.
const LIVE_TAGS: usize = 1024;
const LONGEST_TAGGED_BYTES: usize = 128;

/// What is kept between the walks over one schema.
#[derive(Default)]
pub(super) struct Renumbering {
    /// By place: one more than the page's key. Invariant: all zero between columns, so that a large
    /// dictionary costs only the entries that are used.
    page_keys: Vec<usize>,
    /// By slot. Empty where only one batch goes into a page, and tags would be wasted.
    tags: Vec<Tags>,
}

impl Renumbering {
    /// For pages of so many slots that several batches go into.
    pub fn merging(slots: usize) -> Self {
        Self { page_keys: Vec::new(), tags: (0..slots).map(|_| Tags::default()).collect() }
    }

    /// Must be called before the walks over another batch.
    pub fn next_batch(&mut self) {
        self.tags.iter_mut().for_each(|tags| tags.places.clear());
    }
}

/// A tag is never reused, so equal tags mean equal values. Tag 0 stands for no value.
#[derive(Default)]
struct Tags {
    /// The live tags are `retired + 1` and the following; a tag's place is its index among them.
    retired: usize,
    live: usize,
    place_of_value: HashMap<Box<[u8]>, usize>,
    /// By the key of the current batch. Empty until it is first needed.
    places: Vec<usize>,
}

impl Tags {
    fn learn(&mut self, values: &dyn Array) {
        if !self.places.is_empty() {
            return;
        }
        if self.live + values.len() > LIVE_TAGS {
            self.retired += std::mem::take(&mut self.live);
            self.place_of_value.clear();
        }
        let column = Column::of(values);
        for key in 0..values.len() {
            let value = plain_value(&column, key).filter(|it| it.len() <= LONGEST_TAGGED_BYTES);
            let known = value.and_then(|value| self.place_of_value.get(value).copied());
            self.places.push(known.unwrap_or(self.live));
            if known.is_none() {
                self.place_of_value.extend(value.map(|value| (value.into(), self.live)));
                self.live += 1;
            }
        }
    }
}

/// The bytes of a value, unless it is null or nested.
fn plain_value<'a>(values: &Column<'a>, key: usize) -> Option<&'a [u8]> {
    match values.layout {
        _ if values.is_null(key) => None,
        Layout::Fixed(values, width) => Some(&values[key * width..][..width]),
        Layout::Bytes(offsets, data) => Some(&data[offsets.range(key)]),
        Layout::Views(views) => Some(views.value(key)),
        _ => None,
    }
}

/// Passes on the keys of `rows` as the page numbers them, and returns the values that it lacks so far.
pub(super) fn renumber(
    Renumbering { page_keys, tags }: &mut Renumbering,
    pass: &mut impl Pass,
    at: usize,
    column: &Column,
    keys: Ints,
    values: &dyn Array,
    rows: impl Rows,
) -> Vec<usize> {
    let remembers = at < tags.len();
    let mut tags = tags.get_mut(at).filter(|_| (1..=SMALL).contains(&values.len()));
    if let Some(tags) = &mut tags {
        tags.learn(values);
    }
    // Without tags a value's place is its key. The place after the last belongs to null rows.
    let null_place = tags.as_ref().map_or(values.len(), |tags| tags.live);
    if page_keys.len() <= null_place {
        *page_keys = vec![0; null_place + 1];
    }
    let page_keys = &mut page_keys[..=null_place];
    page_keys[null_place] = 1;
    if let Some(tags) = &tags {
        let known = pass.slots()[at].parts[EXTRA].as_chunks().0;
        for (entry, &tag) in known.iter().enumerate() {
            if let Some(place) = (u64::from_le_bytes(tag) as usize).checked_sub(tags.retired + 1) {
                page_keys[place] = entry + 1;
            }
        }
    }
    let places =
        Places { column, keys, of_key: tags.as_ref().map(|tags| &tags.places[..]), null_place };

    let mut added = Vec::new();
    for row in rows.iter() {
        let page_key = &mut page_keys[places.of_row(row)];
        if *page_key == 0 {
            *page_key = usize::MAX;
            added.push(keys.get(row));
        }
    }
    // The order of a dictionary's values can carry meaning.
    added.sort_unstable();
    let entries = pass.slots()[at + 1].len;
    for (&key, entry) in added.iter().zip(entries..) {
        page_keys[places.of_key(key)] = entry + 1;
    }

    pass.limit((entries + added.len()).saturating_sub(1), keys.max);
    let page_key = rows.iter().map(
        #[inline(always)]
        |row| page_keys[places.of_row(row)] - 1,
    );
    pass.ints(at, VALUES, keys.width, page_key);
    if remembers {
        let tag =
            |&key: &usize| tags.as_ref().map_or(0, |tags| tags.retired + 1 + tags.places[key]);
        let first = added.iter().take(SMALL.saturating_sub(entries));
        pass.ints(at, EXTRA, size_of::<u64>(), first.map(tag));
    }
    match tags {
        Some(_) => page_keys.fill(0),
        None => added.iter().chain([&null_place]).for_each(|&key| page_keys[key] = 0),
    }
    added
}

/// Where in `page_keys` a row's value is looked up.
struct Places<'a> {
    column: &'a Column<'a>,
    keys: Ints<'a>,
    of_key: Option<&'a [usize]>,
    null_place: usize,
}

impl Places<'_> {
    #[inline(always)]
    fn of_key(&self, key: usize) -> usize {
        self.of_key.map_or(key, |places| places[key])
    }

    /// Nulls come at random, so they are handled without a branch. The key under one may be anything.
    #[inline(always)]
    fn of_row(&self, row: usize) -> usize {
        let null = self.column.is_null(row);
        let place = self.of_key(select_unpredictable(null, 0, self.keys.get(row)));
        select_unpredictable(null, self.null_place, place)
    }
}
