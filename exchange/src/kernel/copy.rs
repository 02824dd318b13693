//! The pass that copies: each value goes straight from the batch to its place in the page.
//!
//! The page was sized for these rows beforehand. Memory safety does not rest on that: every raw write
//! reserves its own room, so a wrong measure could only make a buffer grow.

use std::mem::MaybeUninit;

use arrow::buffer::{BooleanBuffer, MutableBuffer, NullBuffer};
use arrow::util::bit_mask::set_bits;

use super::cache::{self, LEAD_BYTES};
use super::column::Ints;
use super::page::{Slot, VALIDITY, VALUES};
use super::pass::Pass;
use super::prefetch::NextColumn;
use super::rows::Rows;
use super::tail::Tail;
use super::views::Views;

pub(super) struct Append<'a, 'b> {
    pub slots: &'a mut [Slot],
    pub next: &'a mut NextColumn<'b>,
}

impl Pass for Append<'_, '_> {
    fn slots(&self) -> &[Slot] {
        self.slots
    }

    #[inline(always)]
    fn validity(&mut self, at: usize, nulls: Option<&NullBuffer>, rows: impl Rows) {
        let slot = &mut self.slots[at];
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
        let slot = &mut self.slots[at];
        push_bits(&mut slot.parts[VALUES], slot.len, bits, rows);
    }

    #[inline(always)]
    fn fixed(&mut self, at: usize, values: &[u8], width: usize, rows: impl Rows) {
        let out = &mut self.slots[at].parts[VALUES];
        match width {
            1 => gather::<1>(out, values, rows, self.next),
            2 => gather::<2>(out, values, rows, self.next),
            4 => gather::<4>(out, values, rows, self.next),
            8 => gather::<8>(out, values, rows, self.next),
            16 => gather::<16>(out, values, rows, self.next),
            32 => gather::<32>(out, values, rows, self.next),
            _ => {
                let mut out = Tail::of(out);
                rows.iter().for_each(|row| out.push(values, row * width, width));
            }
        }
    }

    fn bytes(&mut self, at: usize, offsets: Ints, data: &[u8], rows: impl Rows) {
        let [ends, _, out] = &mut self.slots[at].parts;
        if let Some(span) = rows.span() {
            let base = out.len();
            let first = offsets.get(span.start);
            out.extend_from_slice(&data[first..offsets.get(span.end)]);
            let end = |row| offsets.get(row + 1) - first + base;
            return push_ints(ends, offsets.width, span.map(end));
        }
        self.next.advance(rows.len());
        match offsets.width {
            4 => push_strings::<4>(ends, out, offsets.buffer, data, rows),
            _ => push_strings::<8>(ends, out, offsets.buffer, data, rows),
        }
    }

    fn views(&mut self, at: usize, views: Views, nulls: Option<&NullBuffer>, rows: impl Rows) {
        let [out, _, data] = &mut self.slots[at].parts;
        let first = out.len() / size_of::<u128>();
        gather::<16>(out, views.views.inner(), rows, self.next);
        views.adopt(nulls, rows, &mut out.typed_data_mut()[first..], data);
    }

    fn ints(
        &mut self,
        at: usize,
        part: usize,
        width: usize,
        values: impl ExactSizeIterator<Item = usize>,
    ) {
        push_ints(&mut self.slots[at].parts[part], width, values);
    }

    fn limit(&mut self, value: usize, max: usize) {
        assert!(value <= max, "rows were copied that were measured as too many");
    }

    fn advance(&mut self, at: usize, rows: usize) {
        self.slots[at].len += rows;
    }
}

/// Appends the `N`-byte values of `rows`.
#[inline(never)]
fn gather<const N: usize>(
    out: &mut MutableBuffer,
    values: &[u8],
    rows: impl Rows,
    next: &mut NextColumn,
) {
    /// The rows between two requests for memory.
    const STEP: usize = 16;
    let values = values.as_chunks::<N>().0;
    if let Some(span) = rows.span() {
        return out.extend_from_slice(values[span].as_flattened());
    }
    let start = out.len();
    let count = rows.len();
    let (steps, rest) = spare::<N>(out, count).as_chunks_mut::<STEP>();
    let copy = |places: &mut [MaybeUninit<[u8; N]>], first: usize| {
        let rows = rows.slice(first..first + places.len());
        for (place, row) in places.iter_mut().zip(rows.iter()) {
            place.write(values[row]);
        }
    };
    for (step, places) in steps.iter_mut().enumerate() {
        next.advance(STEP);
        if step * STEP + LEAD_BYTES / N < count {
            cache::destination(places.as_ptr().cast::<u8>().wrapping_add(LEAD_BYTES), STEP * N);
        }
        copy(places, step * STEP);
    }
    next.advance(rest.len());
    copy(rest, count - rest.len());
    // SAFETY: the steps and the rest initialised all `count` places, as a slice of rows has the length asked for.
    unsafe { out.set_len(start + count * N) };
}

/// Makes room for `count` more values, and returns it.
#[inline(always)]
fn spare<const N: usize>(out: &mut MutableBuffer, count: usize) -> &mut [MaybeUninit<[u8; N]>] {
    out.reserve(count * N);
    // SAFETY: `reserve` made that room after the end, and byte arrays need no alignment.
    unsafe { std::slice::from_raw_parts_mut(out.as_mut_ptr().add(out.len()).cast(), count) }
}

/// Appends strings whose offsets are `N` bytes wide.
fn push_strings<const N: usize>(
    ends: &mut MutableBuffer,
    out: &mut MutableBuffer,
    offsets: &[u8],
    data: &[u8],
    rows: impl Rows,
) {
    let mut out = Tail::of(out);
    let copy = |row| {
        let start = Ints::read(offsets, N, row);
        out.push(data, start, Ints::read(offsets, N, row + 1) - start);
        let end = (out.len() as u64).to_le_bytes();
        std::array::from_fn(|byte| end[byte])
    };
    push_all::<N>(ends, rows.iter().map(copy));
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
    let start = out.len();
    let mut written = 0;
    let places = spare(out, values.len());
    values.for_each(|value| {
        places[written].write(value);
        written += 1;
    });
    // SAFETY: the loop initialised that many values.
    unsafe { out.set_len(start + written * N) };
}

/// Appends to a bitmap of `len` bits. Invariant, here and below: the bits after the last are zero.
fn push_bits(out: &mut MutableBuffer, mut len: usize, bits: &BooleanBuffer, rows: impl Rows) {
    out.resize((len + rows.len()).div_ceil(8), 0);
    let out = out.as_slice_mut();
    let values = bits.values();
    let offset = bits.offset();
    if let Some(span) = rows.span() {
        set_bits(out, values, len, offset + span.start, span.len());
        return;
    }
    // So many bits still fit a word when they start in the middle of a byte.
    const WORD_ROWS: usize = 56;
    for first in (0..rows.len()).step_by(WORD_ROWS) {
        let rows = rows.slice(first..rows.len().min(first + WORD_ROWS));
        let mut word = 0;
        for bit in rows.iter().map(|row| offset + row) {
            word = word >> 1 | u64::from(values[bit / 8] >> (bit % 8)) << 63;
        }
        let word = word >> (64 - rows.len()) << (len % 8);
        for (byte, bits) in out[len / 8..].iter_mut().zip(word.to_le_bytes()) {
            *byte |= bits;
        }
        len += rows.len();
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
