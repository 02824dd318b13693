//! A producer's handle: it copies rows into pages as the budget allows, and waits otherwise.
//!
//! For each batch it takes a grant from `budget`, has its partitioner copy that many bytes, and queues
//! the pages that are finished. A writer that is dropped unfinished fails the buffer.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::buffer::ScalarBuffer;

use super::state::Admission;
use super::turns::give_way;
use super::{Distribution, Shared, take_lanes};
use crate::kernel::{Level, Partitioner, compact_if, retained_bytes};
use crate::{Error, Result};

/// A batch of this many rows is worth a page of its own, however narrow it is.
const WHOLE_PAGE_ROWS: usize = 4096;
/// A local exchange gains nothing from holding back this much of a lane's rows, to add more.
const AMPLE_LOCAL_BYTES: usize = 256 << 10;

/// Whether a writer should go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Somebody may still read the rows.
    Wanted,
    /// Every reader has left, as after a `LIMIT`. That is no error, but the producer can stop.
    Unwanted,
}

/// One producer of an [`OutputBuffer`](super::OutputBuffer).
///
/// Dropping it without [`finish`](Self::finish) fails the buffer, so that a producer that panics or
/// is cancelled never looks like the end of the data.
#[derive(Debug)]
pub struct Writer {
    shared: Arc<Shared>,
    index: usize,
    /// Set while a batch is partly written.
    midway: bool,
    /// Whether the batch in hand has finished a page.
    made_page: bool,
    fails_on_drop: bool,
}

impl Writer {
    pub(super) fn new(shared: Arc<Shared>) -> Result<Self> {
        let keys = shared.distribution.splitting_keys().unwrap_or_default().to_vec();
        let lanes = shared.distribution.half_built_pages();
        let schema = Arc::clone(&shared.schema);
        let level = shared.level;
        let Shared { page_bytes, page_rows, .. } = *shared;
        let mut partitioner = match shared.distribution {
            Distribution::ByNumber { .. } => {
                Partitioner::by_number(schema, lanes, page_bytes, page_rows)?
            }
            _ => Partitioner::new(schema, keys, lanes, level, page_bytes, page_rows)?,
        };
        if level == Level::Local && lanes > 1 {
            let least = AMPLE_LOCAL_BYTES.min(shared.page_bytes / 2);
            partitioner.pass_alone(least..=shared.largest_page_bytes);
        }
        let index = shared.with(|state, _| state.start_writer())?;
        let mut slot = shared.partitioners[index].lock();
        let partitioner = slot.insert(partitioner);
        if lanes > 1 {
            let left = shared.with(|state, _| state.left_lanes());
            left.into_iter().for_each(|lane| partitioner.close(lane));
        }
        drop(slot);
        Ok(Self { shared, index, midway: false, made_page: false, fails_on_drop: true })
    }

    /// Adds the rows of `batch`, waiting while the buffer is full.
    ///
    /// If this is cancelled, only some of the rows may have been added, and the writer's next call
    /// fails the buffer.
    pub async fn write(&mut self, batch: RecordBatch) -> Result<Flow> {
        self.write_numbered(batch, None).await
    }

    /// For an owner that fails the buffer itself if this writer does not finish, with a better cause.
    #[doc(hidden)]
    pub fn leave_failure_to_owner(&mut self) {
        self.fails_on_drop = false;
    }

    /// As [`write`](Self::write). A buffer that goes by number needs one for each row.
    #[doc(hidden)]
    pub async fn write_numbered(
        &mut self,
        batch: RecordBatch,
        numbers: Option<ScalarBuffer<u16>>,
    ) -> Result<Flow> {
        self.check_not_midway()?;
        let batch = self.checked(batch)?;
        self.midway = true;
        let flow = match self.whole_page(&batch, numbers.as_deref())? {
            Some((lane, page)) => {
                drop(batch);
                self.write_page(lane, page).await?
            }
            None => self.write_rows(batch, numbers).await?,
        };
        if self.shared.level == Level::Local && std::mem::take(&mut self.made_page) {
            give_way().await;
        }
        self.midway = false;
        Ok(flow)
    }

    /// Ends this producer's part. Readers see the end when every writer has finished.
    pub fn finish(mut self) -> Result<()> {
        self.check_not_midway()?;
        let lanes = 0..self.shared.distribution.half_built_pages();
        self.change_half_built(0, |partitioner, out| take_lanes(partitioner, lanes, out))?;
        self.fails_on_drop = false;
        self.shared.with(|state, effects| state.finish_writer(effects))
    }

    fn check_not_midway(&self) -> Result<()> {
        if self.midway {
            self.shared.fail(Error::failed("a producer was interrupted in the middle of a batch"));
            return self.shared.with(|state, _| state.check());
        }
        Ok(())
    }

    /// Refuses a batch whose types are not the buffer's. Names, nullability and metadata may differ.
    fn checked(&self, batch: RecordBatch) -> Result<RecordBatch> {
        if batch.schema_ref() == &self.shared.schema {
            return Ok(batch);
        }
        let (_, columns, rows) = batch.into_parts();
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        RecordBatch::try_new_with_options(Arc::clone(&self.shared.schema), columns, &options)
            .map_err(|cause| Error::invalid(format!("a batch does not fit the schema: {cause}")))
    }

    /// The lane of all `rows`, if it is known to be one.
    fn only_lane(&self, rows: usize, numbers: Option<&[u16]>) -> Option<usize> {
        match (&self.shared.distribution, numbers) {
            (distribution, _) if distribution.splitting_keys().is_none() => Some(0),
            (Distribution::ByNumber { lanes }, Some(numbers)) if numbers.len() == rows => {
                let first = *numbers.first()?;
                numbers.iter().all(|number| *number == first).then(|| usize::from(first) % lanes)
            }
            _ => None,
        }
    }

    /// `batch` as a page for one lane, where it need not be split and is neither too large nor too small.
    fn whole_page(
        &self,
        batch: &RecordBatch,
        numbers: Option<&[u16]>,
    ) -> Result<Option<(usize, RecordBatch)>> {
        let Shared { page_bytes, page_rows, .. } = *self.shared;
        let rows = batch.num_rows();
        let lane = self.only_lane(rows, numbers).filter(|_| (1..=page_rows).contains(&rows));
        let Some(lane) = lane else { return Ok(None) };
        // Padding must not make a copy of a batch that was cut to the page size.
        let largest = page_bytes + page_bytes / 64;
        let smallest = if rows < WHOLE_PAGE_ROWS { page_bytes / 4 } else { 0 };
        let page = compact_if(batch, |bytes| (smallest..=largest).contains(&bytes))?;
        Ok(page.filter(|page| retained_bytes(page) <= largest).map(|page| (lane, page)))
    }

    async fn write_page(&mut self, lane: usize, page: RecordBatch) -> Result<Flow> {
        let Some(room) = self.admit(1).await? else { return Ok(Flow::Unwanted) };
        self.change_half_built(room, |partitioner, out| {
            take_lanes(partitioner, lane..lane + 1, out)?;
            out.push((lane, page));
            Ok(Flow::Wanted)
        })
    }

    async fn write_rows(
        &mut self,
        batch: RecordBatch,
        mut numbers: Option<ScalarBuffer<u16>>,
    ) -> Result<Flow> {
        let mut batch = Some(batch);
        let pages = self.shared.distribution.half_built_pages();
        loop {
            if self.shared.level != Level::Local && std::mem::take(&mut self.made_page) {
                let queued_bytes = || self.shared.with(|state, _| state.queued_bytes());
                self.shared.senders.let_in(pages, queued_bytes).await;
            }
            let Some(room) = self.admit(pages).await? else { return Ok(Flow::Unwanted) };
            let done = self.change_half_built(room, |partitioner, out| {
                match (batch.take(), numbers.take()) {
                    (Some(batch), Some(numbers)) => partitioner.load_numbered(batch, numbers)?,
                    (Some(batch), None) => partitioner.load(batch)?,
                    (None, _) => {}
                }
                Ok(partitioner.fill(room, out)?)
            })?;
            if done {
                return Ok(Flow::Wanted);
            }
        }
    }

    /// Waits for room, which the caller must settle before it next waits.
    async fn admit(&self, pages: usize) -> Result<Option<usize>> {
        poll_fn(|cx| match self.shared.with(|state, _| state.admit(pages, cx.waker()))? {
            Admission::Room(bytes) => Poll::Ready(Ok(Some(bytes))),
            Admission::Unwanted => Poll::Ready(Ok(None)),
            Admission::Full { sweep } => {
                if sweep {
                    self.shared.sweep(None)?;
                }
                Poll::Pending
            }
        })
        .await
    }

    fn change_half_built<T>(
        &mut self,
        granted_bytes: usize,
        change: impl FnOnce(&mut Partitioner, &mut Vec<(usize, RecordBatch)>) -> Result<T>,
    ) -> Result<T> {
        let mut slot = self.shared.partitioners[self.index].lock();
        let partitioner =
            slot.as_mut().expect("a writer's partitioner lives as long as the writer");
        let outcome =
            self.shared.change_half_built(partitioner, granted_bytes, |partitioner, out| {
                change(partitioner, out).inspect(|_| self.made_page |= !out.is_empty())
            });
        drop(slot);
        outcome.inspect_err(|error| self.shared.fail(error.clone()))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.fails_on_drop && self.shared.with(|state, _| state.is_wanted()) {
            let cause = if std::thread::panicking() { "panicked" } else { "was dropped" };
            self.shared.fail(Error::failed(format!("a producer {cause} before it had finished")));
        }
        let partitioner = self.shared.partitioners[self.index].lock().take();
        let held = partitioner.map_or(0, |partitioner| partitioner.held_bytes());
        if held > 0 {
            self.shared.with(|state, effects| state.settle(0, held, 0, Vec::new(), effects));
        }
    }
}
