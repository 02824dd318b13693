//! A consumer's handle: it waits for a lane's next page, wherever that page is.
//!
//! It asks `state::reading` for a page, and sleeps until it is woken if there is none. A reader that
//! starves has the writers' half-built pages finished, so that first rows come at once. A plain client
//! gets small pages from the disk joined into larger ones, since it pays for every message.

use std::collections::VecDeque;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use arrow::array::RecordBatch;
use futures::Stream;
use tokio::task::JoinHandle;
use tokio::time::{Sleep, sleep};

use super::Shared;
use super::lane::{Mode, Stored};
use super::state::{Fetch, ReadPosition};
use crate::disk::{Extent, read_pages};
use crate::kernel::Partitioner;
use crate::{Error, Result};

/// How long a starved reader waits before it takes half-built pages. The wait grows with each page,
/// so first rows come at once, and a fast reader does not grind a slow writer's pages into crumbs.
#[derive(Debug)]
struct Linger {
    next: Duration,
    longest: Duration,
}

impl Linger {
    /// The more lanes share a writer's rows, the longer each one's page takes to fill. With the
    /// waits of few lanes, `flightx-benches shuffle` makes half as many pages again at 64.
    fn new(lanes: usize) -> Self {
        let next = Duration::from_millis(2 * lanes.div_ceil(4).min(32) as u64);
        Self { next, longest: Duration::from_secs(1).min(next * 64) }
    }

    fn grow(&mut self) {
        self.next = self.longest.min(self.next * 4);
    }
}

#[derive(Debug)]
pub(crate) enum Delivery {
    Page { number: u64, batch: RecordBatch, prompt: bool },
    End { pages: u64, rows: u64 },
}

/// The pages of one lane, as a stream that must be polled inside a tokio runtime.
///
/// The stream ends only when every writer has finished. Any other outcome is an error.
#[derive(Debug)]
pub struct Reader {
    shared: Arc<Shared>,
    position: ReadPosition,
    linger: Linger,
    lingering: Option<Pin<Box<Sleep>>>,
    loading: Option<JoinHandle<Result<VecDeque<Delivery>>>>,
    loaded: VecDeque<Delivery>,
    is_sender: bool,
    done: bool,
}

impl Reader {
    pub(super) fn new(shared: Arc<Shared>, lane: usize, mode: Mode) -> Result<Self> {
        let is_sender = !matches!(mode, Mode::Owned);
        let position = shared.with(|state, effects| state.open(lane, mode, effects))?;
        let linger = Linger::new(shared.distribution.half_built_pages());
        Ok(Self {
            shared,
            position,
            linger,
            lingering: None,
            loading: None,
            loaded: VecDeque::new(),
            is_sender,
            done: false,
        })
    }

    pub(super) fn fetch(&mut self, cx: &Context<'_>) -> Result<Fetch> {
        self.shared.with(|state, effects| state.fetch(&mut self.position, cx.waker(), effects))
    }

    pub(super) fn sweep(&mut self, writes: u64) -> Result<()> {
        self.position.swept = writes;
        self.shared.sweep(Some(self.position.lane))
    }

    fn take_rows_to_skip(&mut self) -> usize {
        std::mem::take(&mut self.position.rows_to_skip) as usize
    }

    /// Only for a plain client do pages' numbers and bounds not matter.
    fn run_from(&mut self, first: Extent, cx: &Context<'_>) -> Result<Vec<Extent>> {
        let position = &mut self.position;
        if !matches!(position.mode, Mode::Plain { .. }) {
            return Ok(vec![first]);
        }
        self.shared.with(|state, effects| state.fetch_run(first, position, cx.waker(), effects))
    }

    pub(crate) fn poll_delivery(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery>> {
        loop {
            if let Some(loading) = &mut self.loading {
                let loaded = ready!(Pin::new(loading).poll(cx));
                self.loading = None;
                let lost = |cause| Error::failed(format!("a spilled page was not read: {cause}"));
                self.loaded = loaded.map_err(lost)??;
            }
            if let Some(delivery) = self.loaded.pop_front() {
                return Poll::Ready(Ok(delivery));
            }
            match self.fetch(cx)? {
                Fetch::Page { number, stored: Stored::Memory(page), prompt } => {
                    self.lingering = None;
                    self.linger.grow();
                    if self.is_sender {
                        self.shared.senders.took_page();
                    }
                    let batch = without_first(&page.batch, self.take_rows_to_skip());
                    return Poll::Ready(Ok(Delivery::Page { number, batch, prompt }));
                }
                Fetch::Page { number, stored: Stored::Disk(extent), prompt } => {
                    self.linger.grow();
                    let skipped = self.take_rows_to_skip();
                    let run = self.run_from(extent, cx)?;
                    let shared = Arc::clone(&self.shared);
                    let deliver = move |batch| Delivery::Page { number, batch, prompt };
                    let load = move || Ok(load(&shared, &run, skipped)?.map(deliver).collect());
                    self.loading = Some(tokio::task::spawn_blocking(load));
                }
                Fetch::End { pages, rows } => {
                    return Poll::Ready(Ok(Delivery::End { pages, rows }));
                }
                Fetch::NotYet { half_built: None } => return Poll::Pending,
                Fetch::NotYet { half_built: Some(writes) } => {
                    let linger = self.linger.next;
                    let timer = self.lingering.get_or_insert_with(|| Box::pin(sleep(linger)));
                    ready!(timer.as_mut().poll(cx));
                    self.lingering = None;
                    self.sweep(writes)?;
                }
            }
        }
    }
}

fn without_first(page: &RecordBatch, rows: usize) -> RecordBatch {
    if rows == 0 { page.clone() } else { page.slice(rows, page.num_rows() - rows) }
}

/// The rows of `run` after the first `skipped`, in few pages. Blocks on the disk.
fn load(
    shared: &Shared,
    run: &[Extent],
    skipped: usize,
) -> Result<impl Iterator<Item = RecordBatch> + use<>> {
    let mut pages = read_pages(run)?;
    pages[0] = without_first(&pages[0], skipped);
    if pages.len() == 1 {
        return Ok(pages.into_iter());
    }
    let schema = Arc::clone(&shared.schema);
    let mut joiner =
        Partitioner::by_number(schema, 1, shared.largest_page_bytes, shared.page_rows)?;
    let mut full = Vec::new();
    for page in pages {
        joiner.load(page)?;
        while !joiner.fill(shared.largest_page_bytes, &mut full)? {}
    }
    let joined: Vec<_> = full.into_iter().map(|(_, page)| page).chain(joiner.take(0)?).collect();
    Ok(joined.into_iter())
}

impl Stream for Reader {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.done {
            return Poll::Ready(None);
        }
        let item = match ready!(self.poll_delivery(cx)) {
            Ok(Delivery::Page { batch, .. }) => return Poll::Ready(Some(Ok(batch))),
            Ok(Delivery::End { .. }) => None,
            Err(error) => Some(Err(error)),
        };
        self.done = true;
        Poll::Ready(item)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if self.shared.with(|state, effects| state.leave(&self.position, effects)) {
            self.shared.discard(self.position.lane);
        }
    }
}
