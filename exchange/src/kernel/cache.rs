//! The CPU's instruction to fetch memory into its cache, for whole ranges of bytes.
//!
//! It is a hint: it never faults, and on other processors than x86-64 it is left out.

pub(super) const LINE_BYTES: usize = 64;

/// How far ahead of a copy its destination is fetched.
pub(super) const LEAD_BYTES: usize = 1024;

/// Fetches memory that is about to be written. It need not be valid.
#[inline(always)]
pub(super) fn destination(start: *const u8, bytes: usize) {
    lines::<true>(start, bytes);
}

/// Into the first-level cache if `SOON`, and otherwise into the second.
#[inline(always)]
pub(super) fn lines<const SOON: bool>(start: *const u8, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..bytes.div_ceil(LINE_BYTES) {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        let address = start.wrapping_add(line * LINE_BYTES).cast();
        // SAFETY: every x86-64 CPU has the instruction, and it neither faults nor changes memory.
        unsafe {
            match SOON {
                true => _mm_prefetch::<_MM_HINT_T0>(address),
                false => _mm_prefetch::<_MM_HINT_T1>(address),
            }
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, bytes);
}
