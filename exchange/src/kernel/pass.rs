//! What a walk over a column does with each addition to a page.
//!
//! There are two passes: `measure` counts the bytes, and `copy` appends them.

use arrow::buffer::{BooleanBuffer, NullBuffer};

use super::column::Ints;
use super::page::Slot;
use super::rows::Rows;
use super::views::Views;

/// What to do with the additions to slot `at`.
pub(super) trait Pass {
    /// The page. A slot looks as it did before the walk until the walk reaches it.
    fn slots(&self) -> &[Slot];

    /// Comes first for every slot.
    fn validity(&mut self, at: usize, nulls: Option<&NullBuffer>, rows: impl Rows);

    fn bits(&mut self, at: usize, bits: &BooleanBuffer, rows: impl Rows);

    fn fixed(&mut self, at: usize, values: &[u8], width: usize, rows: impl Rows);

    /// The offsets and the data of strings.
    fn bytes(&mut self, at: usize, offsets: Ints, data: &[u8], rows: impl Rows);

    fn views(&mut self, at: usize, views: Views, nulls: Option<&NullBuffer>, rows: impl Rows);

    /// Numbers of `width` bytes that the walk made up.
    fn ints(
        &mut self,
        at: usize,
        part: usize,
        width: usize,
        values: impl ExactSizeIterator<Item = usize>,
    );

    /// The rows can be appended only if `value`, an offset or the like, is at most `max`.
    fn limit(&mut self, value: usize, max: usize);

    /// Comes last for every slot.
    fn advance(&mut self, at: usize, rows: usize);
}
