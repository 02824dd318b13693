//! Turns each row's lane into each lane's rows, in their order. Every instruction set gives the same lists.

use std::ops::Range;

use super::isa::{Isa, Kind};

/// Selecting with vectors costs a pass per lane. With AVX2 it measures faster than scattering up to here.
#[cfg(target_arch = "x86_64")]
const FEW_LANES: usize = 8;

/// The rows of lane `l` are `rows[ranges[l]]`.
#[derive(Default)]
pub(super) struct Groups {
    pub rows: Vec<u32>,
    pub ranges: Vec<Range<usize>>,
    cursors: Vec<u32>,
}

impl Groups {
    /// Every one of `lane_of_row` must be below `lanes`.
    pub fn rebuild(&mut self, isa: Isa, lane_of_row: &[u32], lanes: usize) {
        self.ranges.clear();
        match isa.kind() {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 if lanes <= FEW_LANES => {
                self.select(lane_of_row, lanes, |blocks, lane, out| {
                    // SAFETY: `isa` proves that the CPU has AVX-512F and POPCNT.
                    unsafe { x86::select_avx512(blocks, lane, out) }
                })
            }
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 if lanes <= FEW_LANES => {
                self.select(lane_of_row, lanes, |blocks, lane, out| {
                    // SAFETY: `isa` proves that the CPU has AVX2 and POPCNT.
                    unsafe { x86::select_avx2(blocks, lane, out) }
                })
            }
            _ => self.scatter(lane_of_row, lanes),
        }
    }

    /// Lists one lane after another. `select` does the whole blocks, and says how many rows it listed.
    #[cfg(target_arch = "x86_64")]
    fn select<const N: usize>(
        &mut self,
        lane_of_row: &[u32],
        lanes: usize,
        select: impl Fn(&[[u32; N]], u32, &mut [u32]) -> usize,
    ) {
        // A store writes a whole register, however few of its rows belong to the lane.
        self.make_room(lane_of_row.len() + N);
        let blocks = lane_of_row.as_chunks().0;
        let mut end = 0;
        for lane in 0..lanes as u32 {
            let start = end;
            end += select(blocks, lane, &mut self.rows[start..]);
            for row in (blocks.len() * N..lane_of_row.len()).filter(|&row| lane_of_row[row] == lane)
            {
                self.rows[end] = row as u32;
                end += 1;
            }
            self.ranges.push(start..end);
        }
    }

    /// A counting sort that skips the counting: it guesses that no lane gets twice its share. If one
    /// does, it overwrites its neighbours, but the pass has then counted the rows for an exact second one.
    fn scatter(&mut self, lane_of_row: &[u32], lanes: usize) {
        // An odd number of cache lines, or the lanes would compete for the same sets of the cache.
        let stride = ((2 * lane_of_row.len() / lanes).div_ceil(16) | 1) * 16;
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
        let (rows, cursors) = (&mut self.rows[..], &mut self.cursors[..]);
        let mut claim = |lane: u32| {
            let cursor = &mut cursors[lane as usize];
            std::mem::replace(cursor, *cursor + 1) as usize
        };
        // Eight claims, then eight stores. Cloud hosts often forbid a load to pass a store whose address
        // is not known yet, and row by row each claim would then wait for the one before.
        let (blocks, rest) = lane_of_row.as_chunks::<8>();
        let mut row = 0;
        let mut store = |place: usize| {
            rows[place] = row;
            row += 1;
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
/// A block is four registers, all loaded before any is stored, for the reason given in `scatter_once`.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx512f,popcnt")]
    pub fn select_avx512(blocks: &[[u32; 64]], lane: u32, out: &mut [u32]) -> usize {
        let lane = _mm512_set1_epi32(lane as i32);
        let mut rows = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        let mut count = 0;
        for block in blocks {
            let mut masks = [0; 4];
            for (mask, sixteen) in masks.iter_mut().zip(block.as_chunks::<16>().0) {
                // SAFETY: `sixteen` is the 64 bytes that are read, and the load needs no alignment.
                let sixteen = unsafe { _mm512_loadu_si512(sixteen.as_ptr().cast()) };
                *mask = _mm512_cmpeq_epi32_mask(sixteen, lane);
            }
            for mask in masks {
                // Into a register first: compressing straight to memory is microcoded on Zen 4.
                let selected = _mm512_maskz_compress_epi32(mask, rows);
                let place = &mut out[count..count + 16];
                // SAFETY: `place` is the 64 bytes that are written, and the store needs no alignment.
                unsafe { _mm512_storeu_si512(place.as_mut_ptr().cast(), selected) };
                count += mask.count_ones() as usize;
                rows = _mm512_add_epi32(rows, _mm512_set1_epi32(16));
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
    pub fn select_avx2(blocks: &[[u32; 32]], lane: u32, out: &mut [u32]) -> usize {
        let lane = _mm256_set1_epi32(lane as i32);
        let mut first_row = _mm256_setzero_si256();
        let mut count = 0;
        for block in blocks {
            let mut masks = [0; 4];
            for (mask, eight) in masks.iter_mut().zip(block.as_chunks::<8>().0) {
                // SAFETY: `eight` is the 32 bytes that are read, and the load needs no alignment.
                let eight = unsafe { _mm256_loadu_si256(eight.as_ptr().cast()) };
                let equal = _mm256_castsi256_ps(_mm256_cmpeq_epi32(eight, lane));
                *mask = _mm256_movemask_ps(equal) as u8;
            }
            for mask in masks {
                let positions = _mm_cvtsi64_si128(POSITIONS[usize::from(mask)] as i64);
                let selected = _mm256_add_epi32(_mm256_cvtepu8_epi32(positions), first_row);
                let place = &mut out[count..count + 8];
                // SAFETY: `place` is the 32 bytes that are written, and the store needs no alignment.
                unsafe { _mm256_storeu_si256(place.as_mut_ptr().cast(), selected) };
                count += mask.count_ones() as usize;
                first_row = _mm256_add_epi32(first_row, _mm256_set1_epi32(8));
            }
        }
        count
    }
}
