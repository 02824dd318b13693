//! One stream per driver, which can be taken away whether or not the driver has opened it.
//!
//! Both kinds of exchange hand out their pages through these. Closing the slots drops the readers,
//! which tells the producers that their rows are no longer wanted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_err};
use futures::{Stream, StreamExt};
use parking_lot::Mutex;

use crate::errors::from_exchange_error;
use crate::pages::without_keys;

#[derive(Debug)]
pub(super) struct Slots<S> {
    /// What the plan says the rows look like.
    schema: SchemaRef,
    slots: Vec<(AtomicBool, Mutex<Option<S>>)>,
    rows: AtomicU64,
}

/// A driver's hold on its stream. Dropping it drops the stream.
pub(super) struct Slot<S>(Arc<Slots<S>>, usize);

impl<S> Drop for Slot<S> {
    fn drop(&mut self) {
        let stream = self.0.slots[self.1].1.lock().take();
        drop(stream);
    }
}

impl<S> Slots<S> {
    pub fn new(schema: SchemaRef, streams: impl Iterator<Item = S>) -> Arc<Self> {
        let slots =
            streams.map(|stream| (AtomicBool::new(false), Mutex::new(Some(stream)))).collect();
        Arc::new(Self { schema, slots, rows: AtomicU64::new(0) })
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn rows(&self) -> u64 {
        self.rows.load(Relaxed)
    }

    /// An exchange can be read once. A second read must fail, or it would look like no rows.
    pub fn open(self: &Arc<Self>, index: usize) -> Result<Slot<S>> {
        match self.slots.get(index) {
            Some((opened, _)) if !opened.swap(true, Relaxed) => Ok(Slot(Arc::clone(self), index)),
            _ => internal_err!("partition {index} of an exchange is read twice, or does not exist"),
        }
    }

    pub fn close(&self) {
        let streams: Vec<_> = self.slots.iter().map(|(_, slot)| slot.lock().take()).collect();
        drop(streams);
    }

    fn restore(&self, page: RecordBatch) -> Result<RecordBatch> {
        self.rows.fetch_add(page.num_rows() as u64, Relaxed);
        without_keys(page, &self.schema)
    }
}

impl<S: Stream<Item = flightx_exchange::Result<RecordBatch>> + Unpin> Slot<S> {
    pub fn poll_next(&self, cx: &mut Context<'_>) -> Poll<Option<Result<RecordBatch>>> {
        let page = match self.0.slots[self.1].1.lock().as_mut() {
            Some(stream) => ready!(stream.poll_next_unpin(cx)),
            None => return Poll::Ready(Some(internal_err!("an exchange was closed while in use"))),
        };
        Poll::Ready(page.map(|page| self.0.restore(page.map_err(from_exchange_error)?)))
    }
}
