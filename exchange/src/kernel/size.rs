//! What a batch keeps alive, what its rows need, and how to close the gap.
//!
//! A slice pins its whole parent. So a batch is charged for the allocations that it points into, and is
//! copied if much of them is waste.

use arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::buffer::Buffer;
use arrow::error::ArrowError;

use super::column::{Column, Layout};
use super::copy::Append;
use super::dictionary::Renumbering;
use super::measure::Measure;
use super::page::{Page, Sizes, charge, finish_array, is_tight, slot_count, total_bytes};
use super::prefetch::NextColumn;
use super::rows::Span;
use super::walk::Walk;

/// Arrow's builders and IPC pad every buffer to 64 bytes, which is no reason to copy a small batch.
const PADDING_BYTES_PER_SLOT: usize = 128;

/// Bytes the batch really keeps alive: the capacity of each distinct allocation, counted once. It is at
/// least one byte per 8 rows, and 64 are added, so that batches without columns fill buffers too.
pub fn retained_bytes(batch: &RecordBatch) -> usize {
    charge(Footprint::of(batch.columns()).allocated, batch.num_rows())
}

/// The bytes that just the rows of this batch, which may be a slice, would take once compacted.
pub fn logical_bytes(batch: &RecordBatch) -> usize {
    let mut keys = Renumbering::default();
    let bytes = |column: &ArrayRef| Fit::of(column, &mut keys).bytes;
    batch.columns().iter().map(bytes).sum()
}

/// The same rows, keeping alive little more than they use. A batch or a column that wastes less than
/// a quarter keeps its arrays, so nothing is copied unless that makes it smaller.
pub fn compact(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    Ok(compact_if(batch, |_| true)?.unwrap_or_else(|| batch.clone()))
}

/// As [`compact`], but `None` unless the bytes that the rows take are `wanted`. Of a batch that
/// evidently wastes little, no row is read, and all its bytes count as taken.
pub(crate) fn compact_if(
    batch: &RecordBatch,
    wanted: impl Fn(usize) -> bool,
) -> Result<Option<RecordBatch>, ArrowError> {
    let cost = Footprint::of(batch.columns()).cost();
    if is_tight(cost, batch.columns().iter().map(least_bytes).sum()) && wanted(cost) {
        return Ok(Some(batch.clone()));
    }
    let mut keys = Renumbering::default();
    let fit = |column: &ArrayRef| Fit::of(column, &mut keys);
    let fits: Vec<Fit> = batch.columns().iter().map(fit).collect();
    let padding = fits.iter().map(|fit| fit.needs.len()).sum::<usize>() * PADDING_BYTES_PER_SLOT;
    let needed = fits.iter().map(|fit| fit.bytes).sum();
    if !wanted(needed) {
        return Ok(None);
    }
    if is_tight(cost.saturating_sub(padding), needed) {
        return Ok(Some(batch.clone()));
    }
    // Judged alone, a column answers for all of an allocation that it shares: kept, it would pin it.
    let columns = batch.columns().iter().zip(fits).map(|(column, fit)| {
        let cost = Footprint::of(std::slice::from_ref(column)).cost();
        match fit.overflow || is_tight(cost, fit.bytes) {
            true => column.clone(),
            false => fit.copy(column, &mut keys),
        }
    });
    let options = RecordBatchOptions::new()
        .with_row_count(Some(batch.num_rows()))
        .with_match_field_names(false);
    RecordBatch::try_new_with_options(batch.schema(), columns.collect(), &options).map(Some)
}

/// What a column's rows take whatever they hold.
fn least_bytes(column: &ArrayRef) -> usize {
    column.len()
        * match Column::of(column).layout {
            Layout::Fixed(_, width) => width,
            Layout::Views(_) => size_of::<u128>(),
            _ => 0,
        }
}

/// An empty page for one column, measured for all its rows.
struct Fit {
    page: Page,
    needs: Vec<Sizes>,
    bytes: usize,
    /// The copy cannot be made: over 2 GiB of views' strings, for instance.
    overflow: bool,
}

impl Fit {
    fn of(column: &dyn Array, keys: &mut Renumbering) -> Self {
        let mut needs = vec![[0; 3]; slot_count(column.data_type())];
        let mut page = Page::default();
        page.open(needs.len());
        let pass = Measure::new(&page.slots, &mut needs);
        let mut walk = Walk { pass, keys };
        walk.array(0, column, Span(0, column.len()));
        Self {
            overflow: walk.pass.overflow,
            bytes: total_bytes(needs.iter().copied()),
            page,
            needs,
        }
    }

    fn copy(mut self, column: &dyn Array, keys: &mut Renumbering) -> ArrayRef {
        self.page.resize(&self.needs);
        let pass = Append { slots: &mut self.page.slots, next: &mut NextColumn::default() };
        Walk { pass, keys }.array(0, column, Span(0, column.len()));
        // SAFETY: the slots were just filled from a column of this type.
        unsafe { finish_array(column.data_type(), &mut self.page.slots.into_iter()) }
    }
}

struct Footprint {
    allocated: usize,
    /// The lengths of the buffers. IPC writes a view array's buffer as often as the array lists it.
    listed: usize,
}

impl Footprint {
    fn of(columns: &[ArrayRef]) -> Self {
        let mut allocations = Vec::with_capacity(2 * columns.len());
        let mut listed = 0;
        for column in columns {
            visit_buffers(column, &mut |buffer| {
                allocations.push((buffer.data_ptr(), buffer.capacity()));
                listed += buffer.len();
            });
        }
        allocations.sort_unstable();
        // Foreign memory can be wrapped twice, with different lengths: the longer comes last.
        let distinct = allocations.chunk_by(|a, b| a.0 == b.0);
        let allocated = distinct.map(|same| same[same.len() - 1].1).sum();
        Self { allocated, listed }
    }

    /// In memory or on the wire, whichever is more.
    fn cost(&self) -> usize {
        self.allocated.max(self.listed)
    }
}

fn visit_buffers(array: &dyn Array, visit: &mut impl FnMut(&Buffer)) {
    if let Some(nulls) = array.nulls() {
        visit(nulls.buffer());
    }
    match Column::of(array).layout {
        Layout::Null => {}
        Layout::Bits(bits) => visit(bits.inner()),
        Layout::Fixed(values, _) => visit(values),
        Layout::Bytes(offsets, data) => {
            visit(offsets.buffer);
            visit(data);
        }
        Layout::Views(views) => {
            visit(views.views.inner());
            views.data.iter().for_each(visit);
        }
        Layout::List(ints, child) | Layout::Dictionary(ints, child) => {
            visit(ints.buffer);
            visit_buffers(child, visit);
        }
        Layout::ListView { offsets, sizes, items } => {
            visit(offsets.buffer);
            visit(sizes.buffer);
            visit_buffers(items, visit);
        }
        Layout::FixedList(_, items) => visit_buffers(items, visit),
        Layout::Struct(fields) => fields.iter().for_each(|field| visit_buffers(field, visit)),
        Layout::Union(union) => {
            visit(union.type_ids().inner());
            if let Some(offsets) = union.offsets() {
                visit(offsets.inner());
            }
            for (type_id, _) in union.fields().iter() {
                visit_buffers(union.child(type_id), visit);
            }
        }
        Layout::Runs(runs) => {
            visit(runs.ends.buffer);
            visit_buffers(runs.values, visit);
        }
    }
}
