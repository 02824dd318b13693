//! The pages that have reached a client, between the tasks that fetch them and their consumers.
//!
//! Pages wait in the order of their arrival. Taking one moves its source's count on, and that is what
//! the source's fetching task acknowledges.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow_flight::FlightData;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::wire::ipc::{Decoded, Decoder};
use crate::{Error, Result};

#[derive(Debug)]
pub(super) enum ArrivedPage {
    Local(RecordBatch),
    Wire { schema: SchemaRef, messages: Vec<FlightData>, rows: u64 },
}

impl ArrivedPage {
    pub fn open(self) -> Result<RecordBatch> {
        let (schema, messages, rows) = match self {
            Self::Local(page) => return Ok(page),
            Self::Wire { schema, messages, rows } => (schema, messages, rows),
        };
        let mut decoder = Decoder::after(schema);
        let last =
            messages.iter().try_fold(Decoded::Other, |_, message| decoder.decode(message))?;
        match last {
            Decoded::Batch(page) if page.num_rows() as u64 == rows => Ok(page),
            _ => Err(Error::invalid(format!("a page does not hold the {rows} rows it announced"))),
        }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Local(_) => 0, // It is still charged to its buffer.
            Self::Wire { messages, .. } => messages.iter().map(|m| m.data_body.len()).sum(),
        }
    }
}

/// How far the consumers have got with one source.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Progress {
    pub consumed: u64,
    /// The producer asked to hear at once when this many pages had been consumed.
    pub prompted: u64,
}

#[derive(Debug)]
pub(super) struct Inbox {
    queue: Mutex<Queue>,
    progress: Vec<watch::Sender<Progress>>,
    closed: watch::Sender<bool>,
}

#[derive(Debug, Default)]
struct Queue {
    /// In order of arrival: the source, whether it prompts, and the page.
    pages: VecDeque<(usize, bool, ArrivedPage)>,
    bytes: usize,
    peak_bytes: usize,
    open_sources: usize,
    error: Option<Error>,
    consumers: Vec<Waker>,
}

/// Tells the inbox how a fetching task ended. If the task vanishes, as when its runtime stops, the client fails.
pub(super) struct SourceGuard {
    inbox: Arc<Inbox>,
    outcome: Option<Result<()>>,
}

impl SourceGuard {
    pub fn end(mut self, outcome: Result<()>) {
        self.outcome = Some(outcome);
    }
}

impl Drop for SourceGuard {
    fn drop(&mut self) {
        match self.outcome.take() {
            Some(Ok(())) => self.inbox.change(|queue| queue.open_sources -= 1),
            Some(Err(error)) => self.inbox.fail(error),
            None => self.inbox.fail(Error::failed("the task that fetches a source was stopped")),
        }
    }
}

impl Inbox {
    pub fn new(sources: usize) -> Self {
        Self {
            queue: Mutex::new(Queue { open_sources: sources, ..Queue::default() }),
            progress: (0..sources).map(|_| watch::Sender::default()).collect(),
            closed: watch::Sender::new(false),
        }
    }

    pub fn source_guard(self: &Arc<Self>) -> SourceGuard {
        SourceGuard { inbox: Arc::clone(self), outcome: None }
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue.lock();
        change(&mut queue);
        let consumers = std::mem::take(&mut queue.consumers);
        drop(queue);
        consumers.into_iter().for_each(Waker::wake);
    }

    pub fn push(&self, source: usize, prompt: bool, arrived: ArrivedPage) {
        self.change(|queue| {
            if queue.error.is_none() {
                queue.bytes += arrived.bytes();
                queue.peak_bytes = queue.peak_bytes.max(queue.bytes);
                queue.pages.push_back((source, prompt, arrived));
            }
        });
    }

    pub fn poll_page(&self, cx: &Context<'_>) -> Poll<Option<Result<ArrivedPage>>> {
        let mut queue = self.queue.lock();
        if let Some(error) = &queue.error {
            return Poll::Ready(Some(Err(error.clone())));
        }
        let Some((source, prompt, arrived)) = queue.pages.pop_front() else {
            if queue.open_sources == 0 {
                return Poll::Ready(None);
            }
            if !queue.consumers.iter().any(|known| known.will_wake(cx.waker())) {
                queue.consumers.push(cx.waker().clone());
            }
            return Poll::Pending;
        };
        queue.bytes -= arrived.bytes();
        drop(queue);
        self.progress[source].send_modify(|progress| {
            progress.consumed += 1;
            if prompt {
                progress.prompted = progress.consumed;
            }
        });
        Poll::Ready(Some(Ok(arrived)))
    }

    pub fn progress(&self, source: usize) -> watch::Receiver<Progress> {
        self.progress[source].subscribe()
    }

    /// The first error wins, and stops every source.
    pub fn fail(&self, error: Error) {
        self.change(|queue| {
            queue.error.get_or_insert(error);
            queue.pages.clear();
            queue.bytes = 0;
        });
        self.closed.send_replace(true);
    }

    pub fn close(&self) {
        self.fail(Error::failed("the client was closed"));
    }

    pub async fn closed(&self) {
        let _ = self.closed.subscribe().wait_for(|closed| *closed).await;
    }

    pub fn peak_bytes(&self) -> usize {
        self.queue.lock().peak_bytes
    }
}
