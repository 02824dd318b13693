//! The exchange client: one lane from each of many producers, as one bounded stream.
//!
//! A task per source moves pages into the inbox as fast as they come, so that no socket backs up.
//! The bound is the window: a producer sends only that far ahead of what has been consumed.

mod action_queue;
mod connection;
mod inbox;
mod local;
mod remote;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::Stream;
use tokio::sync::SetOnce;

pub use self::connection::{Connection, Outage};
use self::inbox::Inbox;
use crate::memory::Reservation;
use crate::{Compression, Error, MemoryPool, OutputBuffer, Result};

/// One lane of one producer's buffer.
#[derive(Clone, Debug)]
pub struct Source {
    place: Place,
    lane: usize,
    released: Option<Arc<SetOnce<()>>>,
}

#[derive(Clone, Debug)]
enum Place {
    Local(OutputBuffer),
    Remote(Connection, String),
}

impl Source {
    /// A buffer in this process. Its pages are handed over by reference.
    pub fn local(buffer: OutputBuffer, lane: usize) -> Self {
        Self { place: Place::Local(buffer), lane, released: None }
    }

    /// The buffer that a peer has published as `name`.
    pub fn remote(connection: Connection, name: impl Into<String>, lane: usize) -> Self {
        Self { place: Place::Remote(connection, name.into()), lane, released: None }
    }
}

/// `source`, for a buffer that is dropped anyway once `released` is set. If that happens soon after
/// the lane has ended, as in every short query, the call that would close it is saved.
pub fn until_released(source: Source, released: Arc<SetOnce<()>>) -> Source {
    Source { released: Some(released), ..source }
}

/// Builds an [`ExchangeClient`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    schema: SchemaRef,
    sources: Vec<Source>,
    limit_bytes: usize,
    page_bytes: usize,
    compression: Compression,
    resume_timeout: Duration,
    pool: Option<Arc<dyn MemoryPool>>,
}

impl ClientBuilder {
    /// Adds a producer.
    pub fn source(mut self, source: Source) -> Self {
        self.sources.push(source);
        self
    }

    /// The client holds at most this, plus one page per source. The default is 32 MiB.
    pub fn limit_bytes(mut self, bytes: usize) -> Self {
        self.limit_bytes = bytes;
        self
    }

    /// The pages to expect, of which one is reserved for each remote source. The most is 1 MiB.
    #[doc(hidden)]
    pub fn page_bytes(mut self, bytes: usize) -> Self {
        self.page_bytes = self.page_bytes.min(bytes);
        self
    }

    /// How remote sources compress their pages.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.compression = compression;
        self
    }

    /// How long to keep trying a peer after its connection broke. The default is 20 seconds.
    pub fn resume_timeout(mut self, timeout: Duration) -> Self {
        self.resume_timeout = timeout;
        self
    }

    /// Charges the pages of remote sources to `pool`.
    pub fn memory_pool(mut self, pool: Arc<dyn MemoryPool>) -> Self {
        self.pool = Some(pool);
        self
    }

    /// Starts pulling from every source. It must be called inside a tokio runtime.
    pub fn start(self) -> Result<ExchangeClient> {
        let runtime = tokio::runtime::Handle::try_current()
            .map_err(|_| Error::invalid("an exchange client needs a tokio runtime"))?;
        let share_bytes = (self.limit_bytes / self.sources.len().max(1)).max(1);
        let inbox = Arc::new(Inbox::new(self.sources.len()));
        // From here on, an early return closes the sources that have been started.
        let client =
            ExchangeClient { inbox: Arc::new(CloseOnDrop(Arc::clone(&inbox))), failed: false };
        for (index, Source { place, lane, released }) in self.sources.into_iter().enumerate() {
            let inbox = Arc::clone(&inbox);
            let schema = Arc::clone(&self.schema);
            match place {
                Place::Local(buffer) => {
                    check_schema(&schema, buffer.schema())?;
                    runtime.spawn(local::fetcher(inbox, index, buffer, lane, share_bytes));
                }
                Place::Remote(connection, name) => {
                    let page_bytes = share_bytes.min(self.page_bytes);
                    let floor =
                        Reservation::new(self.pool.clone(), page_bytes, "an exchange client")?;
                    let runtime = connection.runtime.clone();
                    let fetcher = remote::RemoteFetcher {
                        window: remote::Window::new(floor, share_bytes).into(),
                        compression: self.compression,
                        resume_timeout: self.resume_timeout,
                        inbox,
                        index,
                        schema,
                        connection,
                        name,
                        lane,
                        released,
                    };
                    runtime.spawn(fetcher.run());
                }
            }
        }
        Ok(client)
    }
}

fn check_schema(expected: &SchemaRef, found: &SchemaRef) -> Result<()> {
    if expected.fields() == found.fields() {
        return Ok(());
    }
    Err(Error::invalid(format!("a source has the columns {found}, but {expected} were expected")))
}

/// The pages of one lane from each of several producers. Each producer's pages come in its order.
///
/// The stream ends only when every producer has finished and its page and row counts have been
/// checked. A broken connection is resumed with no page lost or repeated. Clones share the stream,
/// each page going to one of them, and dropping the last one closes the lanes.
#[derive(Clone, Debug)]
pub struct ExchangeClient {
    inbox: Arc<CloseOnDrop>,
    failed: bool,
}

#[derive(Debug)]
struct CloseOnDrop(Arc<Inbox>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl ExchangeClient {
    /// Starts a client for pages of `schema`.
    pub fn builder(schema: SchemaRef) -> ClientBuilder {
        ClientBuilder {
            schema,
            sources: Vec::new(),
            limit_bytes: 32 << 20,
            page_bytes: 1 << 20,
            compression: Compression::default(),
            resume_timeout: Duration::from_secs(20),
            pool: None,
        }
    }

    /// The most bytes that have ever waited in the client for a consumer.
    pub fn peak_bytes(&self) -> usize {
        self.inbox.0.peak_bytes()
    }
}

impl Stream for ExchangeClient {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.failed {
            return Poll::Ready(None);
        }
        let inbox = &self.inbox.0;
        // Decoding happens here, on the consumer's thread, and not on the one that serves sockets.
        let page = ready!(inbox.poll_page(cx)).map(|arrived| arrived?.open());
        if let Some(Err(error)) = &page {
            inbox.fail(error.clone());
            self.failed = true;
        }
        Poll::Ready(page)
    }
}
