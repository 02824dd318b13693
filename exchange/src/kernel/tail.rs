//! Appends many short strings to one buffer.
//!
//! Each is moved as a block of a fixed size where there is room, and the excess is overwritten by the next.

use arrow::buffer::MutableBuffer;

use super::cache::{self, LEAD_BYTES};

/// The end of a buffer that short strings are appended to. It keeps the length in a register meanwhile.
pub(super) struct Tail<'a> {
    buffer: &'a mut MutableBuffer,
    /// Invariant: at most the buffer's capacity, and that many of its bytes are initialised.
    len: usize,
}

impl<'a> Tail<'a> {
    pub fn of(buffer: &'a mut MutableBuffer) -> Self {
        let len = buffer.len();
        Self { buffer, len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Appends the `len` bytes at `start` in `from`.
    #[inline(always)]
    pub fn push(&mut self, from: &[u8], start: usize, len: usize) {
        /// Moving a fixed number of bytes takes no call, and no branch on the length.
        const BLOCK: usize = 64;
        match from.get(start..start + BLOCK) {
            Some(block) if len <= BLOCK && self.len + BLOCK <= self.buffer.capacity() => {
                // SAFETY: both sides have `BLOCK` bytes, as just checked, and the borrows keep them apart.
                unsafe {
                    let end = self.buffer.as_mut_ptr().add(self.len);
                    cache::destination(end.wrapping_add(LEAD_BYTES / 2), 1);
                    std::ptr::copy_nonoverlapping(block.as_ptr(), end, BLOCK);
                }
            }
            _ => {
                self.settle();
                self.buffer.extend_from_slice(&from[start..start + len]);
            }
        }
        self.len += len;
    }

    #[inline(always)]
    fn settle(&mut self) {
        // SAFETY: the invariant of `len`.
        unsafe { self.buffer.set_len(self.len) };
    }
}

impl Drop for Tail<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.settle();
    }
}
