//! Asks for memory before it is needed. Nothing here changes a result.
//!
//! Picking a lane's rows reads a column with gaps and writes to many pages in turn, and the CPU foresees
//! neither. Left to itself it copies wide batches at half the speed: see `benches/src/partition.rs`.

use super::cache::{LEAD_BYTES, LINE_BYTES, destination, lines};
use super::column::{Column, Layout};
use super::page::{EXTRA, Slot, VALUES};

/// Beyond this, a column's strings would not stay in the cache, or mostly belong to other batches.
const MOST_DATA_BYTES_PER_ROW: usize = 64;

/// Fetches the next column at the pace at which the current one is copied. In bursts it would stall.
#[derive(Default)]
pub(super) struct NextColumn<'a> {
    current: &'a [u8],
    later: Vec<&'a [u8]>,
    bytes_per_row: usize,
}

impl<'a> NextColumn<'a> {
    pub fn of(column: &Column<'a>, rows: usize) -> Self {
        let (current, mut later): (&[u8], Vec<&[u8]>) = match column.layout {
            Layout::Fixed(values, _) => (values, Vec::new()),
            Layout::Dictionary(keys, _) => (keys.buffer, Vec::new()),
            Layout::Bytes(offsets, data) => {
                (offsets.buffer, vec![&data[offsets.get(0)..offsets.get(rows)]])
            }
            Layout::Views(views) if views.data.len() <= rows => {
                (views.views.inner(), views.data.iter().map(|data| &data[..]).collect())
            }
            _ => return Self::default(),
        };
        let mut data_bytes = later.iter().map(|data| data.len()).sum();
        if data_bytes > rows * MOST_DATA_BYTES_PER_ROW {
            (later, data_bytes) = (Vec::new(), 0);
        }
        Self { current, later, bytes_per_row: (current.len() + data_bytes).div_ceil(rows) }
    }

    /// So many more rows of the current column are being copied.
    #[inline(always)]
    pub fn advance(&mut self, rows: usize) {
        let bytes = self.current.len().min(rows * self.bytes_per_row);
        lines::<false>(self.current.as_ptr(), bytes);
        self.current = &self.current[bytes..];
        if self.current.is_empty() {
            self.current = self.later.pop().unwrap_or_default();
        }
    }
}

/// Fetches the lengths of a column's strings, which are read lane by lane before anything is copied.
pub(super) fn lengths(column: &Column) {
    let bytes: &[u8] = match column.layout {
        Layout::Bytes(offsets, _) => offsets.buffer,
        Layout::Views(views) if !views.data.is_empty() => views.views.inner(),
        _ => return,
    };
    // Real loads: a CPU may drop most of so many hints at once.
    std::hint::black_box(bytes.iter().step_by(LINE_BYTES).fold(0, |all, byte| all | byte));
}

/// Fetches the slot itself.
#[inline(always)]
pub(super) fn slot(slot: &Slot) {
    destination(std::ptr::from_ref(slot).cast(), size_of::<Slot>() + LINE_BYTES / 2);
}

/// Fetches the places where the first of `rows` more rows will go.
#[inline(always)]
pub(super) fn slot_ends(slot: &Slot, column: &Column, rows: usize) {
    let (width, has_data) = match column.layout {
        Layout::Fixed(_, width) => (width, false),
        Layout::Dictionary(keys, _) => (keys.width, false),
        Layout::Bytes(offsets, _) => (offsets.width, true),
        Layout::Views(views) => (size_of::<u128>(), !views.data.is_empty()),
        _ => return,
    };
    let end = |part: usize| slot.parts[part].as_ptr_range().end;
    destination(end(VALUES), LEAD_BYTES.min(rows * width + LINE_BYTES / 2));
    if has_data {
        destination(end(EXTRA), LEAD_BYTES / 2);
    }
}
