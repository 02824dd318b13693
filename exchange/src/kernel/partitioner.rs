//! Cuts batches into one page per lane, a bounded number of bytes at a time.
//!
//! For each slice of a batch it hashes the keys, groups the rows by lane, measures what fits, and copies
//! that. It can stop after any step of copying and go on later, which is how a full buffer suspends it.

use std::ops::{Range, RangeInclusive};

use arrow::array::{Array, RecordBatch};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;

use super::column::Column;
use super::copy::Append;
use super::group::Groups;
use super::hash::Level;
use super::isa::Isa;
use super::page::Page;
use super::plan::{Draft, Planner};
use super::prefetch::{self, NextColumn};
use super::rows::{Rows, Span};
use super::walk::Walk;

/// A larger batch is worked through in slices, which bounds the scratch space and keeps it in the cache.
const WINDOW_ROWS: usize = 16384;

/// Far more than any exchange has, and few enough to number the places in `Groups` in 32 bits.
const MAX_LANES: usize = 1 << 20;

/// Holds one half-built page per lane. One writer owns it.
///
/// Rows keep their order within a lane. Pages have exactly the given schema and never pin their input.
/// A page ends at about `page_bytes`, never above unless one row is larger, or at `page_rows` rows, or
/// when its dictionary keys, offsets or run ends would overflow.
pub struct Partitioner {
    schema: SchemaRef,
    keys: Vec<usize>,
    level: Level,
    page_bytes: usize,
    alone_bytes: Option<RangeInclusive<usize>>,
    pub(super) isa: Isa,
    planner: Planner,
    /// `None` once the lane is closed.
    lanes: Vec<Option<Draft>>,
    /// Invariant: the sum over the lanes' pages.
    held_bytes: usize,
    current: Option<BatchInProgress>,
    /// Without keys: a number for each row of the current batch, which names its lane.
    numbers: ScalarBuffer<u16>,
    lane_of_row: Vec<u32>,
    /// Each lane's rows of the current window. A range shrinks as its rows are copied.
    groups: Groups,
}

/// The batch whose rows are being copied, and how far that has got.
struct BatchInProgress {
    batch: RecordBatch,
    /// The slice of `batch` being copied, which ends before its row `next_row`.
    window: RecordBatch,
    next_row: usize,
    /// The lanes before this one have all their rows of the window.
    next_lane: usize,
}

/// Rows to copy into a page that has room for them.
struct Job<R> {
    lane: usize,
    rows: R,
    page: Page,
    ends_page: bool,
}

impl Partitioner {
    /// `keys` are column indices. With one lane no key is needed: it then just coalesces batches.
    pub fn new(
        schema: SchemaRef,
        keys: Vec<usize>,
        lanes: usize,
        level: Level,
        page_bytes: usize,
        page_rows: usize,
    ) -> Result<Self, ArrowError> {
        let columns = schema.fields().len();
        if let Some(key) = keys.iter().find(|&&key| key >= columns) {
            return invalid(format!("key column {key} is not among the {columns} columns"));
        }
        if keys.is_empty() && lanes > 1 {
            return invalid(format!("{lanes} lanes need a key column"));
        }
        Ok(Self { keys, level, ..Self::by_number(schema, lanes, page_bytes, page_rows)? })
    }

    /// For batches that come through [`Self::load_numbered`].
    #[doc(hidden)]
    pub fn by_number(
        schema: SchemaRef,
        lanes: usize,
        page_bytes: usize,
        page_rows: usize,
    ) -> Result<Self, ArrowError> {
        if !(1..=MAX_LANES).contains(&lanes) {
            return invalid(format!("{lanes} lanes: there must be 1 to {MAX_LANES}"));
        }
        Ok(Self {
            planner: Planner::new(&schema, page_bytes, page_rows),
            schema,
            keys: Vec::new(),
            level: Level::Remote,
            page_bytes,
            alone_bytes: None,
            isa: Isa::best(),
            lanes: (0..lanes).map(|_| Some(Draft::default())).collect(),
            held_bytes: 0,
            current: None,
            numbers: Vec::new().into(),
            lane_of_row: Vec::new(),
            groups: Groups::default(),
        })
    }

    /// Where a lane's rows of one batch take `bytes`, they make a page by themselves, even one above
    /// `page_bytes`. It is sized exactly and never half-built, and its reader finds it in the cache.
    pub(crate) fn pass_alone(&mut self, bytes: RangeInclusive<usize>) {
        self.alone_bytes = Some(bytes);
    }

    /// As [`Self::load`]. Each row's lane is its number, modulo the lanes.
    #[doc(hidden)]
    pub fn load_numbered(
        &mut self,
        batch: RecordBatch,
        numbers: ScalarBuffer<u16>,
    ) -> Result<(), ArrowError> {
        self.numbers = numbers;
        self.load(batch)
    }

    /// Hashes `batch` and makes it the current one, copying nothing yet. The previous batch must be done.
    ///
    /// The columns must have the schema's types; their names and metadata may differ.
    pub fn load(&mut self, batch: RecordBatch) -> Result<(), ArrowError> {
        if self.current.is_some() {
            return invalid("a batch was loaded before the previous one was done".into());
        }
        if self.keys.is_empty() && self.lanes.len() > 1 && self.numbers.len() != batch.num_rows() {
            return invalid("a batch does not name the lane of each row".into());
        }
        let (expected, found) = (self.schema.fields().len(), batch.num_columns());
        if found != expected {
            return invalid(format!("a batch has {found} columns instead of {expected}"));
        }
        for (field, column) in self.schema.fields().iter().zip(batch.columns()) {
            let name = field.name();
            let expected = field.data_type();
            let found = column.data_type();
            if found != expected {
                return invalid(format!("column {name:?} is {found} instead of {expected}"));
            }
            if !field.is_nullable() && column.null_count() > 0 {
                return invalid(format!("column {name:?} has nulls, but is not nullable"));
            }
        }
        self.current = self.open_window(batch, 0);
        Ok(())
    }

    fn open_window(&mut self, batch: RecordBatch, first_row: usize) -> Option<BatchInProgress> {
        let rows = WINDOW_ROWS.min(batch.num_rows() - first_row);
        let window = match rows {
            0 => return None,
            _ if rows == batch.num_rows() => batch.clone(),
            _ => batch.slice(first_row, rows),
        };
        self.planner.keys.next_batch();
        let lanes = self.lanes.len();
        if lanes == 1 {
            self.groups.ranges.clear();
            self.groups.ranges.push(0..rows);
        } else {
            let keys = self.keys.iter().map(|&key| window.column(key));
            let out = &mut self.lane_of_row;
            if self.keys.is_empty() {
                let numbers = &self.numbers[first_row..first_row + rows];
                out.clear();
                out.extend(numbers.iter().map(|&number| u32::from(number) % lanes as u32));
            } else {
                self.level.lanes(self.isa, keys, rows, lanes as u32, out);
            }
            self.groups.rebuild(self.isa, out, lanes);
            window.columns().iter().for_each(|array| prefetch::lengths(&Column::of(array)));
        }
        Some(BatchInProgress { batch, window, next_row: first_row + rows, next_lane: 0 })
    }

    /// Copies rows of the current batch into the lanes' pages, pushing finished pages to `full`. Returns
    /// true when the batch is done and released. After an error the rest of the batch is dropped.
    ///
    /// `held_bytes()` plus the retained bytes of the pages pushed grows by at most the larger of `room`
    /// and `page_bytes`, or else by a single row larger than that. Every call makes progress.
    pub fn fill(
        &mut self,
        room: usize,
        full: &mut Vec<(usize, RecordBatch)>,
    ) -> Result<bool, ArrowError> {
        let mut growth = Growth { bytes: 0, limit_bytes: room.max(self.page_bytes) };
        while let Some(mut current) = self.current.take() {
            if self.lanes.len() == 1 {
                let rows = |range: Range<usize>| Span(range.start, range.end);
                self.fill_window(&mut current, rows, &mut growth, full)?;
            } else {
                let rows = std::mem::take(&mut self.groups.rows);
                self.fill_window(&mut current, |range| &rows[range], &mut growth, full)?;
                self.groups.rows = rows;
            }
            if current.next_lane < self.lanes.len() {
                self.current = Some(current);
                return Ok(false);
            }
            self.current = self.open_window(current.batch, current.next_row);
        }
        Ok(true)
    }

    fn fill_window<R: Rows>(
        &mut self,
        current: &mut BatchInProgress,
        rows_of: impl Fn(Range<usize>) -> R,
        growth: &mut Growth,
        full: &mut Vec<(usize, RecordBatch)>,
    ) -> Result<(), ArrowError> {
        let columns = current.window.columns().iter();
        let columns: Vec<Column> = columns.map(|array| Column::of(array)).collect();
        let mut jobs = Vec::new();
        let planned = self.plan(&columns, &mut current.next_lane, rows_of, growth, &mut jobs);

        self.copy(&columns, current.window.num_rows(), &mut jobs);
        for job in jobs {
            if job.ends_page {
                full.push((job.lane, self.finish(job.page)?));
            } else if let Some(draft) = &mut self.lanes[job.lane] {
                self.held_bytes += job.page.held_bytes();
                draft.page = job.page;
            }
        }
        planned
    }

    /// Moves pages out of their lanes into `jobs`, until the window is planned or `growth` is spent.
    fn plan<R: Rows>(
        &mut self,
        columns: &[Column],
        lane: &mut usize,
        rows_of: impl Fn(Range<usize>) -> R,
        growth: &mut Growth,
        jobs: &mut Vec<Job<R>>,
    ) -> Result<(), ArrowError> {
        self.planner.notice(columns);
        let (least, most) = self.alone_bytes.clone().map_or((1, 0), RangeInclusive::into_inner);
        while let Some(range) = self.groups.ranges.get_mut(*lane) {
            let Some(draft) = self.lanes[*lane].as_mut().filter(|_| range.start < range.end) else {
                *lane += 1;
                continue;
            };
            let rows = rows_of(range.clone());
            let held_bytes = draft.page.held_bytes();
            let alone = least..=most.min(growth.limit_bytes);
            let allowance = growth.allowance();
            let Some(step) = self.planner.step(draft, columns, rows, alone, allowance)? else {
                break;
            };
            growth.bytes += step.growth_bytes;
            range.start += step.rows;
            self.held_bytes -= held_bytes;
            jobs.push(Job {
                lane: *lane,
                rows: rows.slice(0..step.rows),
                ends_page: step.ended.is_some(),
                page: step.ended.unwrap_or_else(|| std::mem::take(&mut draft.page)),
            });
        }
        Ok(())
    }

    /// Column by column, so that the source stays in the cache while every lane picks from it.
    fn copy(&mut self, columns: &[Column], rows: usize, jobs: &mut [Job<impl Rows>]) {
        for (index, column) in columns.iter().enumerate() {
            let at = self.planner.first_slot(index);
            let keys = &mut self.planner.keys;
            let next = columns.get(index + 1).map(|next| NextColumn::of(next, rows));
            let next = &mut next.unwrap_or_default();
            let mut jobs = &mut jobs[..];
            while let [job, later @ ..] = jobs {
                if let Some(job) = later.get(3) {
                    prefetch::slot(&job.page.slots[at]);
                }
                if let Some(job) = later.first() {
                    prefetch::slot_ends(&job.page.slots[at], column, job.rows.len());
                }
                let pass = Append { slots: &mut job.page.slots, next };
                Walk { pass, keys }.column(at, column, job.rows);
                jobs = later;
            }
        }
    }

    fn finish(&self, page: Page) -> Result<RecordBatch, ArrowError> {
        // SAFETY: only `fill_window` copies into pages, from batches whose types `load` has checked.
        unsafe { page.finish(&self.schema) }
    }

    /// Bytes that the half-built pages really keep alive.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Rows in the lane's half-built page.
    pub fn pending_rows(&self, lane: usize) -> usize {
        self.lanes[lane].as_ref().map_or(0, |draft| draft.page.rows)
    }

    /// Finishes the lane's half-built page, if it has rows, also between two `fill`s of one batch.
    /// It keeps alive no more than `held_bytes()` drops by.
    pub fn take(&mut self, lane: usize) -> Result<Option<RecordBatch>, ArrowError> {
        let draft = self.lanes[lane].as_mut();
        let Some(page) = draft.filter(|draft| draft.page.rows > 0).map(Draft::turn) else {
            return Ok(None);
        };
        self.held_bytes -= page.held_bytes();
        self.finish(page).map(Some)
    }

    /// The lane's reader left: drops its half-built page and skips its rows from now on.
    pub fn close(&mut self, lane: usize) {
        if let Some(draft) = self.lanes[lane].take() {
            self.held_bytes -= draft.page.held_bytes();
        }
    }
}

/// What one call of `fill` has added so far.
struct Growth {
    bytes: usize,
    limit_bytes: usize,
}

impl Growth {
    /// The first step is never refused: it adds at most the limit, or else the one row that must pass.
    fn allowance(&self) -> usize {
        match self.bytes {
            0 => usize::MAX,
            bytes => self.limit_bytes.saturating_sub(bytes),
        }
    }
}

fn invalid<T>(message: String) -> Result<T, ArrowError> {
    Err(ArrowError::InvalidArgumentError(message))
}
