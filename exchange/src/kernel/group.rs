//! Turns each row's lane into each lane's rows, in their order. Every instruction set gives the same lists.
//!
//! With few lanes, vector instructions select one lane's rows after another. With many, it is a counting sort.

use std::ops::Range;

use super::isa::{Isa, Kind};

/// Selecting with vectors costs a pass per lane. It measures faster than scattering up to so many.
#[cfg(target_arch = "x86_64")]
const FEW_LANES_AVX2: usize = 8;
#[cfg(target_arch = "x86_64")]
const FEW_LANES_AVX512: usize = 16;

/// The rows of lane `l` are `rows[ranges[l]]`.
#[derive(Default)]
pub(super) struct Groups {
    pub rows: Vec<u16>,
    pub ranges: Vec<Range<usize>>,
    cursors: Vec<u32>,
    #[cfg(target_arch = "x86_64")]
    lane_bytes: Vec<u8>,
}

impl Groups {
    /// Every one of `lane_of_row` must be below `lanes`.
    pub fn rebuild(&mut self, isa: Isa, lane_of_row: &[u32], lanes: usize) {
        assert!(lane_of_row.len() <= 1 << u16::BITS, "rows are numbered in 16 bits");
        self.ranges.clear();
        match isa.kind() {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 if lanes <= FEW_LANES_AVX512 => {
                self.select(isa, lane_of_row, lanes, |blocks, lane, out| {
                    // SAFETY: `isa` proves that the CPU has AVX-512BW, VBMI2 and POPCNT.
                    unsafe { x86::select_avx512(blocks, lane, out) }
                })
            }
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 if lanes <= FEW_LANES_AVX2 => {
                self.select(isa, lane_of_row, lanes, |blocks, lane, out| {
                    // SAFETY: `isa` proves that the CPU has AVX2 and POPCNT.
                    unsafe { x86::select_avx2(blocks, lane, out) }
                })
            }
            _ => self.scatter(lane_of_row, lanes),
        }
    }

    /// Lists one lane after another. `select` says how many rows it listed.
    #[cfg(target_arch = "x86_64")]
    fn select<const N: usize>(
        &mut self,
        isa: Isa,
        lane_of_row: &[u32],
        lanes: usize,
        select: impl Fn(&[[u8; N]], u8, &mut [u16]) -> usize,
    ) {
        const NO_LANE: u8 = u8::MAX;
        // A store writes a whole register, however few of its rows belong to the lane.
        self.make_room(lane_of_row.len() + N);
        self.lane_bytes.resize(lane_of_row.len().next_multiple_of(N), NO_LANE);
        let (bytes, padding) = self.lane_bytes.split_at_mut(lane_of_row.len());
        padding.fill(NO_LANE);
        isa.run(
            #[inline(always)]
            move || bytes.iter_mut().zip(lane_of_row).for_each(|(byte, &lane)| *byte = lane as u8),
        );
        let mut end = 0;
        for lane in 0..lanes as u8 {
            let start = end;
            end += select(self.lane_bytes.as_chunks().0, lane, &mut self.rows[start..]);
            self.ranges.push(start..end);
        }
    }

    /// A counting sort that skips the counting: it guesses that no lane gets twice its share. If one
    /// does, it overwrites its neighbours, but the pass has then counted the rows for an exact second one.
    fn scatter(&mut self, lane_of_row: &[u32], lanes: usize) {
        // An odd number of cache lines, or the lanes would compete for the same sets of the cache.
        let stride = ((2 * lane_of_row.len() / lanes).div_ceil(32) | 1) * 32;
        self.make_room(lanes * stride + lane_of_row.len());
        let guesses = (0..lanes).map(|lane| lane * stride..lane * stride);
        self.ranges.extend(guesses);
        self.scatter_once(lane_of_row);
        if self.ranges.iter().any(|range| range.len() > stride) {
            let mut start = 0;
            for range in &mut self.ranges {
                start += std::mem::replace(range, start..start).len();
            }
            self.scatter_once(lane_of_row);
        }
    }

    fn scatter_once(&mut self, lane_of_row: &[u32]) {
        self.cursors.clear();
        let starts = self.ranges.iter().map(|range| range.start as u32);
        self.cursors.extend(starts);
        let rows = &mut self.rows[..];
        let cursors = &mut self.cursors[..];
        let mut claim = |lane: u32| {
            let cursor = &mut cursors[lane as usize];
            std::mem::replace(cursor, *cursor + 1) as usize
        };
        // Eight claims, then eight stores. Cloud hosts often forbid a load to pass a store whose address
        // is not known yet, and row by row each claim would then wait for the one before.
        let (blocks, rest) = lane_of_row.as_chunks::<8>();
        let mut row = 0;
        let mut store = |place: usize| {
            rows[place] = row as u16;
            row += 1_usize;
        };
        for &[a, b, c, d, e, f, g, h] in blocks {
            let places =
                [claim(a), claim(b), claim(c), claim(d), claim(e), claim(f), claim(g), claim(h)];
            places.into_iter().for_each(&mut store);
        }
        rest.iter().for_each(|&lane| store(claim(lane)));
        for (range, &cursor) in self.ranges.iter_mut().zip(&self.cursors) {
            range.end = cursor as usize;
        }
    }

    fn make_room(&mut self, rows: usize) {
        self.rows.resize(rows.max(self.rows.len()), 0);
    }
}

/// Both routines write the numbers of the rows whose lane is `lane` to the start of `out`, and return how
/// many there are. They may write rubbish to a register's length beyond, and panic if `out` ends sooner.
/// A block is all loaded before any of it is stored, for the reason given in `scatter_once`.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx512bw,avx512vbmi2,popcnt")]
    pub fn select_avx512(blocks: &[[u8; 256]], lane: u8, out: &mut [u16]) -> usize {
        let lane = _mm512_set1_epi8(lane as i8);
        let first_rows: [u16; 32] = std::array::from_fn(|row| row as u16);
        // SAFETY: `first_rows` is the 64 bytes that are read, and the load needs no alignment.
        let mut rows = unsafe { _mm512_loadu_si512(first_rows.as_ptr().cast()) };
        let mut count = 0;
        for block in blocks {
            let mut masks = [0; 4];
            for (mask, lanes) in masks.iter_mut().zip(block.as_chunks::<64>().0) {
                // SAFETY: `lanes` is the 64 bytes that are read, and the load needs no alignment.
                let lanes = unsafe { _mm512_loadu_si512(lanes.as_ptr().cast()) };
                *mask = _mm512_cmpeq_epi8_mask(lanes, lane);
            }
            for mask in masks {
                for mask in [mask as u32, (mask >> 32) as u32] {
                    // Into a register first: compressing straight to memory is microcoded on Zen 4.
                    let selected = _mm512_maskz_compress_epi16(mask, rows);
                    let place = &mut out[count..count + 32];
                    // SAFETY: `place` is the 64 bytes that are written, and the store needs no alignment.
                    unsafe { _mm512_storeu_si512(place.as_mut_ptr().cast(), selected) };
                    count += mask.count_ones() as usize;
                    rows = _mm512_add_epi16(rows, _mm512_set1_epi16(32));
                }
            }
        }
        count
    }

    /// For each mask, the positions of its set bits, one to a byte. AVX2 has no compress instruction.
    static POSITIONS: [u64; 256] = {
        let mut table = [0; 256];
        let mut mask = 1;
        while mask < 256 {
            table[mask] = table[mask & (mask - 1)] << 8 | mask.trailing_zeros() as u64;
            mask += 1;
        }
        table
    };

    #[target_feature(enable = "avx2,popcnt")]
    pub fn select_avx2(blocks: &[[u8; 32]], lane: u8, out: &mut [u16]) -> usize {
        let lane = _mm256_set1_epi8(lane as i8);
        let mut first_row = _mm_setzero_si128();
        let mut count = 0;
        for block in blocks {
            // SAFETY: `block` is the 32 bytes that are read, and the load needs no alignment.
            let lanes = unsafe { _mm256_loadu_si256(block.as_ptr().cast()) };
            let masks = _mm256_movemask_epi8(_mm256_cmpeq_epi8(lanes, lane)).to_le_bytes();
            // Not `masks.map`: it lacks these instructions, so a closure from here is never inlined into it.
            let mut all_positions = [0; 4];
            for (positions, mask) in all_positions.iter_mut().zip(masks) {
                *positions = POSITIONS[usize::from(mask)];
            }
            for (mask, positions) in masks.into_iter().zip(all_positions) {
                let positions = _mm_cvtepu8_epi16(_mm_cvtsi64_si128(positions as i64));
                let selected = _mm_add_epi16(positions, first_row);
                let place = &mut out[count..count + 8];
                // SAFETY: `place` is the 16 bytes that are written, and the store needs no alignment.
                unsafe { _mm_storeu_si128(place.as_mut_ptr().cast(), selected) };
                count += mask.count_ones() as usize;
                first_row = _mm_add_epi16(first_row, _mm_set1_epi16(8));
            }
        }
        count
    }
}
