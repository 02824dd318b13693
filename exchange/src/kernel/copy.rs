//! The pass that copies: each value goes straight from the batch to its place in the page.
//!
//! The page was sized for these rows beforehand. Memory safety does not rest on that: every raw write
//! reserves its own room, so a wrong measure could only make a buffer grow.

use std::mem::MaybeUninit;

use arrow::buffer::{BooleanBuffer, MutableBuffer, NullBuffer};
use arrow::util::bit_mask::set_bits;

use super::column::Ints;
use super::page::{Slot, VALIDITY, VALUES};
use super::rows::Rows;
use super::views::Views;
use super::walk::Pass;

pub(super) struct Append<'a>(pub &'a mut [Slot]);

impl Pass for Append<'_> {
    fn slots(&self) -> &[Slot] {
        self.0
    }

    #[inline(always)]
    fn validity(&mut self, at: usize, nulls: Option<&NullBuffer>, rows: impl Rows) {
        let slot = &mut self.0[at];
        let out = &mut slot.parts[VALIDITY];
        match nulls {
            Some(nulls) => {
                if out.is_empty() {
                    push_ones(out, 0, slot.len);
                }
                push_bits(out, slot.len, nulls.inner(), rows);
            }
            None if out.is_empty() => {}
            None => push_ones(out, slot.len, rows.len()),
        }
    }

    fn bits(&mut self, at: usize, bits: &BooleanBuffer, rows: impl Rows) {
        let slot = &mut self.0[at];
        push_bits(&mut slot.parts[VALUES], slot.len, bits, rows);
    }

    #[inline(always)]
    fn fixed(&mut self, at: usize, values: &[u8], width: usize, rows: impl Rows) {
        let out = &mut self.0[at].parts[VALUES];
        match width {
            1 => gather::<1>(out, values, rows),
            2 => gather::<2>(out, values, rows),
            4 => gather::<4>(out, values, rows),
            8 => gather::<8>(out, values, rows),
            16 => gather::<16>(out, values, rows),
            32 => gather::<32>(out, values, rows),
            _ => rows
                .iter()
                .for_each(|row| push_bytes(out, &values[row * width..], width)),
        }
    }

    fn bytes(&mut self, at: usize, offsets: Ints, data: &[u8], rows: impl Rows) {
        let [ends, _, out] = &mut self.0[at].parts;
        if let Some(span) = rows.span() {
            let (base, first) = (out.len(), offsets.get(span.start));
            out.extend_from_slice(&data[first..offsets.get(span.end)]);
            let end = |row| offsets.get(row + 1) - first + base;
            return push_ints(ends, offsets.width, span.map(end));
        }
        let copy = |row| {
            let range = offsets.range(row);
            push_bytes(out, &data[range.start..], range.len());
            out.len()
        };
        push_ints(ends, offsets.width, rows.iter().map(copy));
    }

    fn views(&mut self, at: usize, views: Views, nulls: Option<&NullBuffer>, rows: impl Rows) {
        let [out, _, data] = &mut self.0[at].parts;
        views.append(nulls, rows, out, data);
    }

    fn ints(
        &mut self,
        at: usize,
        part: usize,
        width: usize,
        values: impl ExactSizeIterator<Item = usize>,
    ) {
        push_ints(&mut self.0[at].parts[part], width, values);
    }

    fn limit(&mut self, value: usize, max: usize) {
        assert!(
            value <= max,
            "rows were copied that were measured as too many"
        );
    }

    fn advance(&mut self, at: usize, rows: usize) {
        self.0[at].len += rows;
    }
}

/// Appends the `N`-byte values of `rows`.
#[inline]
pub(super) fn gather<const N: usize>(out: &mut MutableBuffer, values: &[u8], rows: impl Rows) {
    let values = values.as_chunks::<N>().0;
    match rows.span() {
        Some(span) => out.extend_from_slice(values[span].as_flattened()),
        None => push_all(out, rows.iter().map(|row| values[row])),
    }
}

#[inline(always)]
fn push_ints(out: &mut MutableBuffer, width: usize, values: impl ExactSizeIterator<Item = usize>) {
    match width {
        1 => push_all(out, values.map(|value| [value as u8])),
        2 => push_all(out, values.map(|value| (value as u16).to_le_bytes())),
        4 => push_all(out, values.map(|value| (value as u32).to_le_bytes())),
        _ => push_all(out, values.map(|value| (value as u64).to_le_bytes())),
    }
}

#[inline(always)]
fn push_all<const N: usize>(
    out: &mut MutableBuffer,
    values: impl ExactSizeIterator<Item = [u8; N]>,
) {
    let (start, count) = (out.len(), values.len());
    out.reserve(count * N);
    // SAFETY: `reserve` made room for `count` values after `start`, and byte arrays need no alignment.
    let spare: &mut [MaybeUninit<[u8; N]>] =
        unsafe { std::slice::from_raw_parts_mut(out.as_mut_ptr().add(start).cast(), count) };
    let mut written = 0;
    for (place, value) in spare.iter_mut().zip(values) {
        place.write(value);
        written += 1;
    }
    // SAFETY: the loop initialised that many values.
    unsafe { out.set_len(start + written * N) };
}

/// Appends the first `len` bytes of `from`.
#[inline(always)]
pub(super) fn push_bytes(out: &mut MutableBuffer, from: &[u8], len: usize) {
    /// Moving a fixed number of bytes takes a few instructions, with no call and no branch on the length.
    const BLOCK: usize = 64;
    let start = out.len();
    if len <= BLOCK && from.len() >= BLOCK && out.capacity() - start >= BLOCK {
        // SAFETY: both sides have `BLOCK` bytes, as just checked, and the borrows keep them apart.
        // The `len` bytes that are kept are among those written.
        unsafe {
            std::ptr::copy_nonoverlapping(from.as_ptr(), out.as_mut_ptr().add(start), BLOCK);
            out.set_len(start + len);
        }
    } else {
        out.extend_from_slice(&from[..len]);
    }
}

/// Appends to a bitmap of `len` bits. Invariant, here and below: the bits after the last are zero.
fn push_bits(out: &mut MutableBuffer, mut len: usize, bits: &BooleanBuffer, rows: impl Rows) {
    out.resize((len + rows.len()).div_ceil(8), 0);
    let (out, values, offset) = (out.as_slice_mut(), bits.values(), bits.offset());
    if let Some(span) = rows.span() {
        set_bits(out, values, len, offset + span.start, span.len());
        return;
    }
    let mut done = 0;
    while done < rows.len() {
        let count = (8 - len % 8).min(rows.len() - done);
        let mut byte = 0;
        for (place, row) in rows.slice(done..done + count).iter().enumerate() {
            let bit = offset + row;
            byte |= (values[bit / 8] >> (bit % 8) & 1) << place;
        }
        out[len / 8] |= byte << (len % 8);
        (len, done) = (len + count, done + count);
    }
}

fn push_ones(out: &mut MutableBuffer, len: usize, count: usize) {
    let end = len + count;
    out.resize(end.div_ceil(8), 0xff);
    if !len.is_multiple_of(8) {
        out[len / 8] |= 0xff << (len % 8);
    }
    if !end.is_multiple_of(8) {
        out[end / 8] &= !(0xff << (end % 8));
    }
}
