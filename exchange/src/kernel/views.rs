//! Measures and copies string views, so that a page holds just its own strings, in one buffer.
//!
//! A join repeats a string by repeating its view. Copying it each time could take far more memory than
//! the input did, so large strings that repeat among the rows are copied once.

use std::collections::{HashMap, HashSet};

use arrow::buffer::{Buffer, MutableBuffer, NullBuffer, ScalarBuffer};

use super::rows::Rows;
use super::tail::Tail;

/// A string up to this long lies in its view.
pub(super) const INLINE_BYTES: u32 = 12;

/// From this length on, looking for an earlier copy of a string costs little beside copying it.
const LARGE_BYTES: u32 = 64;

#[derive(Clone, Copy)]
pub(super) struct Views<'a> {
    pub views: &'a ScalarBuffer<u128>,
    pub data: &'a [Buffer],
}

fn len(view: u128) -> u32 {
    view as u32
}

/// The buffer and the offset of a string that is not inline.
fn place(view: u128) -> (usize, usize) {
    ((view >> 64) as u32 as usize, (view >> 96) as usize)
}

impl<'a> Views<'a> {
    #[inline]
    pub fn value(self, row: usize) -> &'a [u8] {
        let (index, offset) = place(self.views[row]);
        match len(self.views[row]) {
            len @ ..=INLINE_BYTES => &self.views.inner()[16 * row + 4..][..len as usize],
            len => &self.data[index][offset..][..len as usize],
        }
    }

    /// The views of `rows`, with an empty string in place of whatever lies under a null.
    fn valid(
        self,
        nulls: Option<&NullBuffer>,
        rows: impl Rows,
    ) -> impl Iterator<Item = u128> + Clone {
        let views = &self.views[..];
        rows.iter().map(move |row| {
            let valid = nulls.is_none_or(|nulls| nulls.is_valid(row));
            views[row] * u128::from(valid)
        })
    }

    /// The bytes that `adopt` adds to the page's buffer.
    pub fn data_bytes(self, nulls: Option<&NullBuffer>, rows: impl Rows) -> usize {
        if self.data.is_empty() {
            return 0;
        }
        let views = self.valid(nulls, rows);
        let mut bytes = 0;
        let mut all_lens = 0;
        for len in views.clone().map(len) {
            bytes += std::hint::select_unpredictable(len > INLINE_BYTES, len, 0) as usize;
            all_lens |= len;
        }
        if all_lens >= LARGE_BYTES && may_repeat(views.clone()) {
            let mut seen = HashSet::new();
            let repeats = views.filter(|&view| len(view) >= LARGE_BYTES && !seen.insert(view));
            bytes -= repeats.map(|view| len(view) as usize).sum::<usize>();
        }
        bytes
    }

    /// Copies the strings of `rows` to `data`, and points `added`, a copy of their views, at them.
    pub fn adopt(
        self,
        nulls: Option<&NullBuffer>,
        rows: impl Rows,
        added: &mut [u128],
        data: &mut MutableBuffer,
    ) {
        if let Some(nulls) = nulls {
            for (view, row) in added.iter_mut().zip(rows.iter()) {
                *view *= u128::from(nulls.is_valid(row));
            }
        }
        if self.data.is_empty() {
            return;
        }
        let mut data = Tail::of(data);
        // Stays unset unless a large string turns up.
        let mut copies: Option<Option<HashMap<u128, usize>>> = None;
        for block in added.chunks_mut(64) {
            // Short and long strings often alternate at random, which a branch per row would mispredict.
            let mark = |long: u64, view: &u128| long << 1 | u64::from(len(*view) > INLINE_BYTES);
            let mut long = block.iter().rev().fold(0, mark);
            while long != 0 {
                let view = &mut block[long.trailing_zeros() as usize];
                long &= long - 1;
                let mut start = data.len();
                if len(*view) >= LARGE_BYTES {
                    let decide = || may_repeat(self.valid(nulls, rows)).then(HashMap::new);
                    if let Some(copies) = copies.get_or_insert_with(decide) {
                        start = *copies.entry(*view).or_insert(start);
                    }
                }
                if start == data.len() {
                    let (index, offset) = place(*view);
                    data.push(&self.data[index], offset, len(*view) as usize);
                }
                *view = u128::from(*view as u64) | (start as u128) << 96;
            }
        }
    }
}

/// False if each large string lies after the one before, as they do unless a join or a sort moved them.
fn may_repeat(views: impl Iterator<Item = u128>) -> bool {
    let large = views.filter(|&view| len(view) >= LARGE_BYTES);
    !large.map(place).is_sorted_by(|before, after| before < after)
}
