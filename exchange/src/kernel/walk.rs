//! Says what appending some rows of a column adds to each slot of a page, for every layout.
//!
//! A `Pass` then counts those bytes or copies them. Both follow this one walk, so they cannot disagree.

use std::collections::HashMap;
use std::ops::Range;

use arrow::array::{Array, UnionArray};

use super::column::{Column, Ints, Layout, Runs, union_rows};
use super::dictionary::{Renumbering, renumber};
use super::page::{EXTRA, VALUES};
use super::pass::Pass;
use super::rows::{Rows, Span};

pub(super) struct Walk<'a, P> {
    pub pass: P,
    pub keys: &'a mut Renumbering,
}

impl<P: Pass> Walk<'_, P> {
    /// Visits the column whose first slot is `at`, and returns the slot after its last.
    #[inline(always)]
    pub fn column(&mut self, at: usize, column: &Column, rows: impl Rows) -> usize {
        // No rows must add nothing, not even a bitmap: that is how a page without any room left ends.
        let nulls = column.nulls.filter(|_| rows.len() > 0);
        self.pass.validity(at, nulls, rows);
        let next = match column.layout {
            Layout::Fixed(values, width) => {
                self.pass.fixed(at, values, width, rows);
                at + 1
            }
            _ => self.values(at, column, rows),
        };
        self.pass.advance(at, rows.len());
        next
    }

    fn values(&mut self, at: usize, column: &Column, rows: impl Rows) -> usize {
        let child = at + 1;
        match column.layout {
            Layout::Null => {}
            Layout::Bits(bits) => self.pass.bits(at, bits, rows),
            Layout::Fixed(values, width) => self.pass.fixed(at, values, width, rows),
            Layout::Views(views) => self.pass.views(at, views, column.nulls, rows),
            Layout::Bytes(offsets, data) => {
                self.first_offset(at, offsets);
                self.pass.bytes(at, offsets, data, rows);
            }
            Layout::List(offsets, items) => return self.list(at, offsets, items, rows),
            Layout::ListView { offsets, sizes, items } => {
                let range = |row| match column.is_null(row) {
                    true => 0..0,
                    false => offsets.get(row)..offsets.get(row) + sizes.get(row),
                };
                return self.list_view(at, offsets, items, rows.iter().map(range));
            }
            Layout::FixedList(size, items) => {
                return self.items(child, items, rows, |row| row * size);
            }
            Layout::Struct(fields) => {
                let visit = |at, field: &dyn Array| self.array(at, field, rows);
                return fields.iter().map(AsRef::as_ref).fold(child, visit);
            }
            Layout::Union(union) => return self.union(at, union, rows),
            Layout::Dictionary(keys, values) => {
                let added = renumber(self.keys, &mut self.pass, at, column, keys, values, rows);
                return self.array(child, values, &added[..]);
            }
            Layout::Runs(runs) => return self.runs(at, runs, rows),
        }
        child
    }

    pub fn array(&mut self, at: usize, array: &dyn Array, rows: impl Rows) -> usize {
        self.column(at, &Column::of(array), rows)
    }

    fn len(&self, at: usize) -> usize {
        self.pass.slots()[at].len
    }

    /// Offsets begin with a zero, even in an array without rows.
    fn first_offset(&mut self, at: usize, offsets: Ints) {
        if self.pass.slots()[at].parts[VALUES].is_empty() {
            self.pass.ints(at, VALUES, offsets.width, 0..1);
        }
    }

    fn list(&mut self, at: usize, offsets: Ints, items: &dyn Array, rows: impl Rows) -> usize {
        self.first_offset(at, offsets);
        let mut end = self.len(at + 1);
        let lens = rows.iter().map(|row| offsets.range(row).len());
        let added = lens.clone().sum::<usize>();
        self.pass.limit(end + added, offsets.max);
        let ends = lens.map(|len| {
            end += len;
            end
        });
        self.pass.ints(at, VALUES, offsets.width, ends);
        self.items(at + 1, items, rows, |row| offsets.get(row))
    }

    /// Visits the items of lists that each end where the next starts.
    fn items(
        &mut self,
        at: usize,
        items: &dyn Array,
        rows: impl Rows,
        start: impl Fn(usize) -> usize,
    ) -> usize {
        if let Some(span) = rows.span() {
            return self.array(at, items, Span(start(span.start), start(span.end)));
        }
        let selected = rows.iter().flat_map(|row| start(row)..start(row + 1));
        self.array(at, items, &selected.collect::<Vec<_>>()[..])
    }

    fn list_view(
        &mut self,
        at: usize,
        offsets: Ints,
        items: &dyn Array,
        ranges: impl ExactSizeIterator<Item = Range<usize>> + Clone,
    ) -> usize {
        let base = self.len(at + 1);
        // A join repeats a list by repeating its range: such rows go on sharing their items.
        let mut copied = HashMap::new();
        let mut selected = Vec::new();
        let start = |range: Range<usize>| {
            *copied.entry(range.clone()).or_insert_with(|| {
                let start = base + selected.len();
                selected.extend(range);
                start
            })
        };
        let starts: Vec<usize> = ranges.clone().map(start).collect();
        self.pass.limit(base + selected.len(), offsets.max);
        self.pass.ints(at, VALUES, offsets.width, starts.into_iter());
        let sizes = ranges.map(|range| range.len());
        self.pass.ints(at, EXTRA, offsets.width, sizes);
        self.array(at + 1, items, &selected[..])
    }

    fn union(&mut self, at: usize, union: &UnionArray, rows: impl Rows) -> usize {
        self.pass.fixed(at, union.type_ids().inner(), 1, rows);
        let mut next = at + 1;
        let mut lens = [0; 128];
        for (type_id, _) in union.fields().iter() {
            let child = union.child(type_id);
            next = if union.is_dense() {
                let len = self.len(next);
                let selected = union_rows(union, type_id, rows.iter());
                lens[type_id as usize] = len;
                self.pass.limit(len + selected.len(), i32::MAX as usize);
                self.array(next, child, &selected[..])
            } else {
                self.array(next, child, rows)
            };
        }
        if union.is_dense() {
            let offsets = rows.iter().map(|row| {
                let len = &mut lens[union.type_id(row) as usize];
                std::mem::replace(len, *len + 1)
            });
            self.pass.ints(at, EXTRA, size_of::<i32>(), offsets);
        }
        next
    }

    fn runs(&mut self, at: usize, runs: Runs, rows: impl Rows) -> usize {
        let mut selected = Vec::new();
        let mut ends = Vec::new();
        for (run, end) in runs.find(rows.iter()).zip(self.len(at) + 1..) {
            if selected.last() == Some(&run) {
                ends.pop();
            } else {
                selected.push(run);
            }
            ends.push(end);
        }
        self.pass.limit(self.len(at) + rows.len(), runs.ends.max);
        self.pass.ints(at, VALUES, runs.ends.width, ends.into_iter());
        self.array(at + 1, runs.values, &selected[..])
    }
}
