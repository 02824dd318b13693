//! A half-built page: bare buffers whose capacity is exactly what was asked for, until they become a batch.
//!
//! Each array of the schema, at any depth, has a slot of a few buffers. Finishing hands those to Arrow
//! without a copy.

use std::sync::Arc;

use arrow::array::{
    ArrayData, ArrayRef, PrimitiveArray, RecordBatch, RecordBatchOptions, downcast_primitive,
    make_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, MutableBuffer, NullBuffer};
use arrow::datatypes::{DataType, SchemaRef, UnionMode};
use arrow::error::ArrowError;

/// A slot's values, bits, offsets, views, keys, type ids or run ends.
pub(super) const VALUES: usize = 0;
/// A slot's null bitmap. Empty until a batch with nulls comes.
pub(super) const VALIDITY: usize = 1;
/// A slot's string data, list sizes, union offsets or dictionary tags.
pub(super) const EXTRA: usize = 2;

/// A number of bytes for each part of a slot.
pub(super) type Sizes = [usize; 3];

/// Capacities are multiples of this, which is also the strictest alignment of any Arrow type.
pub(super) const GRAIN_BYTES: usize = 16;

/// What every page is charged on top of its buffers.
pub(super) const OVERHEAD_BYTES: usize = 64;

/// The charge for a page. Rows count too, or pages without columns would never fill a buffer.
pub(super) fn charge(buffer_bytes: usize, rows: usize) -> usize {
    buffer_bytes.max(rows.div_ceil(8)) + OVERHEAD_BYTES
}

/// One array of a page, without its children.
#[repr(C)] // Keeps what a plain column touches together.
pub(super) struct Slot {
    pub len: usize,
    pub parts: [MutableBuffer; 3],
}

impl Slot {
    pub fn used(&self) -> Sizes {
        self.parts.each_ref().map(MutableBuffer::len)
    }

    pub fn capacities(&self) -> Sizes {
        self.parts.each_ref().map(MutableBuffer::capacity)
    }
}

/// The slots that a column of this type takes: its own, then those of each child in turn.
pub(super) fn slot_count(data_type: &DataType) -> usize {
    1 + child_types(data_type).into_iter().map(slot_count).sum::<usize>()
}

fn child_types(data_type: &DataType) -> Vec<&DataType> {
    match data_type {
        DataType::List(child)
        | DataType::LargeList(child)
        | DataType::ListView(child)
        | DataType::LargeListView(child)
        | DataType::FixedSizeList(child, _)
        | DataType::Map(child, _)
        | DataType::RunEndEncoded(_, child) => vec![child.data_type()],
        DataType::Dictionary(_, values) => vec![values],
        DataType::Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        DataType::Union(fields, _) => fields.iter().map(|(_, field)| field.data_type()).collect(),
        _ => Vec::new(),
    }
}

#[derive(Default)]
pub(super) struct Page {
    pub slots: Vec<Slot>,
    /// Planned rows count at once, a moment before they are copied.
    pub rows: usize,
    /// Invariant: the sum of the capacities of all parts.
    capacity_bytes: usize,
}

impl Page {
    /// Gives the page its empty slots, unless it has them.
    pub fn open(&mut self, slots: usize) {
        self.slots.resize_with(slots, || Slot { len: 0, parts: [0; 3].map(allocate) });
    }

    pub fn capacity_bytes(&self) -> usize {
        self.capacity_bytes
    }

    pub fn held_bytes(&self) -> usize {
        match self.rows {
            0 => 0,
            rows => charge(self.capacity_bytes, rows),
        }
    }

    /// Sets the capacity of every part, to no less than it uses.
    pub fn resize(&mut self, capacities: &[Sizes]) {
        self.capacity_bytes = 0;
        for (slot, capacities) in self.slots.iter_mut().zip(capacities) {
            for (part, &bytes) in slot.parts.iter_mut().zip(capacities) {
                reallocate(part, bytes);
                self.capacity_bytes += part.capacity();
            }
        }
    }

    /// Makes the batch, which keeps alive no more than the page did.
    ///
    /// # Safety
    /// The slots must have been filled by `copy`, from columns of exactly the types in `schema`.
    pub unsafe fn finish(self, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        let mut slots = self.tightened().into_iter();
        let columns = schema.fields().iter().map(|field| {
            // SAFETY: the caller's promise; each column takes its own slots, in the order of the walk.
            unsafe { finish_array(field.data_type(), &mut slots) }
        });
        RecordBatch::try_new_with_options(schema.clone(), columns.collect(), &options)
    }

    /// The slots, copied to smaller buffers if the page ends with much of its capacity unused.
    fn tightened(mut self) -> Vec<Slot> {
        let used = total_bytes(self.slots.iter().map(Slot::used));
        debug_assert_eq!(
            total_bytes(self.slots.iter().map(Slot::capacities)),
            self.capacity_bytes,
            "a copy outgrew what was measured for it"
        );
        if !is_tight(self.capacity_bytes, used) {
            for part in self.slots.iter_mut().flat_map(|slot| &mut slot.parts) {
                reallocate(part, part.len());
            }
        }
        self.slots
    }
}

/// Whether so little is wasted that a copy is not worth its time.
pub(super) fn is_tight(kept_bytes: usize, used_bytes: usize) -> bool {
    kept_bytes <= used_bytes + used_bytes / 4
}

/// The capacity that holding `sizes` takes.
pub(super) fn total_bytes(sizes: impl IntoIterator<Item = Sizes>) -> usize {
    let grains = |sizes: Sizes| sizes.map(|bytes| bytes.div_ceil(GRAIN_BYTES));
    let sum = |[a, b, c]: Sizes| a + b + c;
    sizes.into_iter().map(grains).map(sum).sum::<usize>() * GRAIN_BYTES
}

/// Through a `Vec`, because `MutableBuffer` would round up to 64 bytes: too coarse for small pages.
fn allocate(bytes: usize) -> MutableBuffer {
    Vec::<u128>::with_capacity(bytes.div_ceil(GRAIN_BYTES)).into()
}

fn reallocate(part: &mut MutableBuffer, bytes: usize) {
    if part.capacity() != bytes.next_multiple_of(GRAIN_BYTES) {
        let old = std::mem::replace(part, allocate(bytes));
        part.extend_from_slice(old.as_slice());
    }
}

/// Makes an array of the next slots.
///
/// # Safety
/// They must have been filled by `copy`, from columns of exactly this type.
pub(super) unsafe fn finish_array(
    data_type: &DataType,
    slots: &mut std::vec::IntoIter<Slot>,
) -> ArrayRef {
    macro_rules! primitive {
        ($native:ty) => {{
            let (_, nulls, values, _) = next_slot(slots);
            let array = PrimitiveArray::<$native>::new(Buffer::from(values).into(), nulls);
            Arc::new(array.with_data_type(data_type.clone()))
        }};
    }
    downcast_primitive! {
        data_type => (primitive),
        // SAFETY: the caller's promise.
        _ => make_array(unsafe { finish_data(data_type, slots) }),
    }
}

/// # Safety
/// As for `finish_array`.
unsafe fn finish_data(data_type: &DataType, slots: &mut std::vec::IntoIter<Slot>) -> ArrayData {
    let (len, nulls, values, extra) = next_slot(slots);
    // SAFETY: the caller's promise covers the children, whose slots come next.
    let child = |data_type| unsafe { finish_data(data_type, slots) };
    let mut children: Vec<_> = child_types(data_type).into_iter().map(child).collect();
    let buffers = match data_type {
        DataType::Null | DataType::Struct(_) | DataType::FixedSizeList(..) => Vec::new(),
        DataType::RunEndEncoded(ends, _) => {
            let ends = ArrayData::builder(ends.data_type().clone()).len(children[0].len());
            // SAFETY: the walk wrote one run end of this type for each value.
            children.insert(0, unsafe { ends.add_buffer(values.into()).build_unchecked() });
            Vec::new()
        }
        DataType::Utf8View | DataType::BinaryView if extra.is_empty() => vec![values.into()],
        DataType::Utf8View
        | DataType::BinaryView
        | DataType::Utf8
        | DataType::LargeUtf8
        | DataType::Binary
        | DataType::LargeBinary
        | DataType::ListView(_)
        | DataType::LargeListView(_)
        | DataType::Union(_, UnionMode::Dense) => vec![values.into(), extra.into()],
        _ => vec![values.into()],
    };
    let data = ArrayData::builder(data_type.clone()).len(len).nulls(nulls);
    // SAFETY: the walk copied whole values from valid arrays of this type and renumbered every offset,
    // view and key, after `measure` had checked that they fit. The tests validate such pages in full.
    unsafe { data.buffers(buffers).child_data(children).build_unchecked() }
}

/// The length, nulls, values and extra part of the next slot.
fn next_slot(
    slots: &mut std::vec::IntoIter<Slot>,
) -> (usize, Option<NullBuffer>, MutableBuffer, MutableBuffer) {
    let Slot { len, parts } = slots.next().expect("a page has a slot for every array");
    let [values, validity, extra] = parts;
    let nulls = (!validity.is_empty())
        .then(|| NullBuffer::new(BooleanBuffer::new(validity.into(), 0, len)))
        .filter(|nulls| nulls.null_count() > 0);
    (len, nulls, values, extra)
}
