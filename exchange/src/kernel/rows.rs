//! Which rows of a column to visit: a run of neighbours, or a list of row numbers.
//!
//! The loops that measure and copy are generic over this, so each is compiled for each kind.

use std::ops::Range;

pub(super) trait Rows: Copy {
    fn len(self) -> usize;

    fn iter(self) -> impl ExactSizeIterator<Item = usize> + Clone;

    fn slice(self, range: Range<usize>) -> Self;

    /// The rows as one range, if they are known to be neighbours: such rows are copied in one piece.
    fn span(self) -> Option<Range<usize>>;
}

/// The rows from `.0` up to `.1`.
#[derive(Clone, Copy)]
pub(super) struct Span(pub usize, pub usize);

impl Rows for Span {
    fn len(self) -> usize {
        self.1 - self.0
    }

    fn iter(self) -> impl ExactSizeIterator<Item = usize> + Clone {
        self.0..self.1
    }

    fn slice(self, range: Range<usize>) -> Self {
        Span(self.0 + range.start, self.0 + range.end)
    }

    fn span(self) -> Option<Range<usize>> {
        Some(self.0..self.1)
    }
}

/// A batch's rows are numbered in `u16`, to keep the lists small; nested values may need more.
pub(super) trait RowNumber: Copy {
    fn index(self) -> usize;
}

impl RowNumber for u16 {
    fn index(self) -> usize {
        self as usize
    }
}

impl RowNumber for usize {
    fn index(self) -> usize {
        self
    }
}

impl<N: RowNumber> Rows for &[N] {
    fn len(self) -> usize {
        <[N]>::len(self)
    }

    fn iter(self) -> impl ExactSizeIterator<Item = usize> + Clone {
        <[N]>::iter(self).map(|row| row.index())
    }

    fn slice(self, range: Range<usize>) -> Self {
        &self[range]
    }

    fn span(self) -> Option<Range<usize>> {
        let span = self.first()?.index()..self.last()?.index() + 1;
        (span.len() == self.len() && Rows::iter(self).eq(span.clone())).then_some(span)
    }
}
