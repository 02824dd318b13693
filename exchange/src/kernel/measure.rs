//! The pass that changes nothing: it finds how large each part of a page would be with some more rows.
//!
//! The partitioner measures before it copies. So a page never outgrows its grant, and no offset overflows.

use arrow::buffer::{BooleanBuffer, NullBuffer};

use super::column::Ints;
use super::page::{EXTRA, Sizes, Slot, VALIDITY, VALUES};
use super::pass::Pass;
use super::rows::Rows;
use super::views::Views;

pub(super) struct Measure<'a> {
    slots: &'a [Slot],
    /// By slot. Only those of the columns walked are written.
    pub needs: &'a mut [Sizes],
    /// Some offset, key or run end would pass the largest value of its type.
    pub overflow: bool,
}

impl<'a> Measure<'a> {
    pub fn new(slots: &'a [Slot], needs: &'a mut [Sizes]) -> Self {
        Self { slots, needs, overflow: false }
    }

    fn bitmap(&mut self, at: usize, part: usize, rows: usize) {
        self.needs[at][part] = (self.slots[at].len + rows).div_ceil(8);
    }
}

impl Pass for Measure<'_> {
    fn slots(&self) -> &[Slot] {
        self.slots
    }

    #[inline]
    fn validity(&mut self, at: usize, nulls: Option<&NullBuffer>, rows: impl Rows) {
        let used = self.slots[at].used();
        self.needs[at] = used;
        if nulls.is_some() || used[VALIDITY] > 0 {
            self.bitmap(at, VALIDITY, rows.len());
        }
    }

    fn bits(&mut self, at: usize, _: &BooleanBuffer, rows: impl Rows) {
        self.bitmap(at, VALUES, rows.len());
    }

    fn fixed(&mut self, at: usize, _: &[u8], width: usize, rows: impl Rows) {
        self.needs[at][VALUES] += rows.len() * width;
    }

    fn bytes(&mut self, at: usize, offsets: Ints, _: &[u8], rows: impl Rows) {
        self.needs[at][VALUES] += rows.len() * offsets.width;
        self.needs[at][EXTRA] += match rows.span() {
            Some(span) => offsets.get(span.end) - offsets.get(span.start),
            None => rows.iter().map(|row| offsets.range(row).len()).sum(),
        };
        self.limit(self.needs[at][EXTRA], offsets.max);
    }

    fn views(&mut self, at: usize, views: Views, nulls: Option<&NullBuffer>, rows: impl Rows) {
        self.needs[at][VALUES] += rows.len() * size_of::<u128>();
        self.needs[at][EXTRA] += views.data_bytes(nulls, rows);
        self.limit(self.needs[at][EXTRA], i32::MAX as usize);
    }

    fn ints(
        &mut self,
        at: usize,
        part: usize,
        width: usize,
        values: impl ExactSizeIterator<Item = usize>,
    ) {
        self.needs[at][part] += values.len() * width;
    }

    fn limit(&mut self, value: usize, max: usize) {
        self.overflow |= value > max;
    }

    fn advance(&mut self, _: usize, _: usize) {}
}
