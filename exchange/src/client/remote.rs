//! Fetching from a peer: DoGet from a page number, acknowledgements beside it, and resuming.
//!
//! One task for each source moves pages into the inbox. If the connection breaks, it asks again from
//! the first page that it lacks, at growing intervals, and in the end fails the client.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::SchemaRef;
use parking_lot::Mutex;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::check_schema;
use super::connection::deliver;
use super::inbox::{ArrivedPage, Inbox};
use crate::memory::Reservation;
use crate::wire::Marker;
use crate::wire::action::{Acknowledge, Close, LaneAction};
use crate::wire::ipc::{Decoded, Decoder};
use crate::wire::ticket::{Resume, Ticket};
use crate::{Compression, Connection, Error, ErrorKind, Result};

/// An acknowledgement that the producer has not asked for waits this long for more to join it.
const ACKNOWLEDGE_DELAY: Duration = Duration::from_millis(10);
const FIRST_WINDOW_BYTES: usize = 2 << 20;

/// How far a producer may send ahead. It widens as pages are consumed, so an input that nobody
/// reads yet, such as the probe side of a join, takes little from the pool.
#[derive(Debug)]
pub(super) struct Window {
    reservation: Reservation,
    /// The page by which a producer may overrun the window.
    floor_bytes: usize,
    widest_bytes: usize,
}

impl Window {
    pub fn new(floor: Reservation, widest_bytes: usize) -> Self {
        Self { floor_bytes: floor.bytes(), reservation: floor, widest_bytes }
    }

    fn widen(&mut self) -> usize {
        let bytes = self.reservation.bytes() - self.floor_bytes;
        let wanted = bytes.saturating_mul(4).max(FIRST_WINDOW_BYTES).min(self.widest_bytes);
        if self.reservation.grow_to(self.floor_bytes.saturating_add(wanted)) {
            wanted
        } else {
            bytes
        }
    }
}

pub(super) struct RemoteFetcher {
    pub inbox: Arc<Inbox>,
    pub index: usize,
    pub schema: SchemaRef,
    pub connection: Connection,
    pub name: String,
    pub lane: usize,
    pub window: Mutex<Window>,
    pub compression: Compression,
    pub resume_timeout: Duration,
    pub released: Option<Arc<SetOnce<()>>>,
}

enum Fault {
    /// The connection's: worth another try.
    Broken(String),
    Final(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        if let Some(error) = Error::verdict_of(&status) {
            return Self::Final(error);
        }
        let root = std::iter::successors(status.source(), |cause| (*cause).source()).last();
        Self::Broken(root.map_or_else(|| status.message().to_owned(), ToString::to_string))
    }
}

/// Paces the attempts to reach a peer, and gives up in the end.
#[derive(Default)]
struct Retry {
    broken_since: Option<Instant>,
}

impl Retry {
    async fn after(&mut self, fault: Fault, fetcher: &RemoteFetcher) -> Result<()> {
        let cause = match fault {
            Fault::Broken(cause) => cause,
            Fault::Final(error) => return Err(error),
        };
        let broken_for = self.broken_since.get_or_insert_with(Instant::now).elapsed();
        if broken_for >= fetcher.resume_timeout {
            let peer = &fetcher.connection.peer;
            let seconds = broken_for.as_secs();
            let message = format!("cannot reach {peer}, after trying for {seconds} s: {cause}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        tracing::debug!(peer = fetcher.connection.peer, cause, "trying again");
        sleep((broken_for / 2).clamp(Duration::from_millis(2), Duration::from_millis(500))).await;
        Ok(())
    }
}

#[derive(Default)]
struct Received {
    pages: u64,
    rows: u64,
}

impl RemoteFetcher {
    pub async fn run(self) {
        let guard = self.inbox.source_guard();
        let outcome = tokio::select! {
            outcome = self.receive() => outcome.map(|()| true),
            Err(error) = self.acknowledge() => Err(error),
            () = self.inbox.closed() => Ok(false),
        };
        // Before the end, the lane may be holding up its producer.
        let patience = if matches!(outcome, Ok(true)) { ACKNOWLEDGE_DELAY } else { Duration::ZERO };
        guard.end(outcome.map(drop));
        let close = async {
            if let Some(released) = &self.released
                && timeout(patience, released.wait()).await.is_ok()
            {
                return;
            }
            let close = Close { name: self.name.clone(), partition: self.lane };
            if let Err(error) = self.act(LaneAction::Close(close)).await {
                tracing::debug!(%error, "a lane was not closed");
            }
        };
        let release = async {
            self.inbox.closed().await;
            self.window.lock().reservation.shrink_to(0);
        };
        tokio::join!(close, release);
    }

    async fn receive(&self) -> Result<()> {
        let mut received = Received::default();
        let mut retry = Retry::default();
        while let Err(fault) = self.stream(&mut received, &mut retry).await {
            retry.after(fault, self).await?;
        }
        Ok(())
    }

    async fn stream(
        &self,
        received: &mut Received,
        retry: &mut Retry,
    ) -> std::result::Result<(), Fault> {
        let window_bytes = self.window.lock().widen();
        let resume = Resume { page: received.pages, window_bytes, compression: self.compression };
        let ticket =
            Ticket { name: self.name.clone(), lane: self.lane, from_row: 0, resume: Some(resume) };
        let mut stream = self.connection.do_get(ticket.to_string()).await?;
        let cut_short = || Fault::Broken("the stream stopped before its end".to_owned());
        let first = stream.message().await?.ok_or_else(cut_short)?;
        let Decoded::Schema(schema) = Decoder::default().decode(&first)? else {
            return Err(self.misbehaved("did not begin with a schema").into());
        };
        check_schema(&self.schema, &schema)?;
        let opened = Instant::now();
        let mut messages = Vec::new();
        loop {
            let message = stream.message().await;
            // A lane may be quiet for hours between two breaks, and each deserves its own tries.
            if opened.elapsed() > self.resume_timeout / 4 {
                *retry = Retry::default();
            }
            let message = message?.ok_or_else(cut_short)?;
            if message.app_metadata.is_empty() {
                messages.push(message);
                continue;
            }
            match Marker::decode(&message.app_metadata)? {
                Marker::Page { number, rows, prompt } if number == received.pages => {
                    messages.push(message);
                    let schema = Arc::clone(&schema);
                    let messages = std::mem::take(&mut messages);
                    self.inbox.push(
                        self.index,
                        prompt,
                        ArrivedPage::Wire { schema, messages, rows },
                    );
                    received.pages += 1;
                    received.rows = received.rows.saturating_add(rows);
                    *retry = Retry::default();
                }
                Marker::End { pages, rows } if (pages, rows) == (received.pages, received.rows) => {
                    return Ok(());
                }
                marker => {
                    let Received { pages, rows } = received;
                    let what = format!("sent {marker:?} after {pages} pages of {rows} rows");
                    return Err(self.misbehaved(&what).into());
                }
            }
        }
    }

    fn misbehaved(&self, what: &str) -> Error {
        Error::failed(format!("{} {what}, for {}/{}", self.connection.peer, self.name, self.lane))
    }

    /// One acknowledgement is in flight at a time, and each covers all that was consumed by then.
    async fn acknowledge(&self) -> Result<()> {
        let mut progress = self.inbox.progress(self.index);
        let mut acknowledged = 0;
        while progress.wait_for(|progress| progress.consumed > acknowledged).await.is_ok() {
            let prompted = progress.wait_for(|progress| progress.prompted > acknowledged);
            let _ = timeout(ACKNOWLEDGE_DELAY, prompted).await.is_ok();
            acknowledged = progress.borrow().consumed;
            let name = self.name.clone();
            let window = self.window.lock().widen();
            let body = Acknowledge { name, partition: self.lane, page: acknowledged, window };
            self.act(LaneAction::Acknowledge(body)).await?;
        }
        Ok(())
    }

    async fn act(&self, action: LaneAction) -> Result<()> {
        let mut retry = Retry::default();
        while let Err(status) = deliver(&self.connection, action.clone()).await {
            retry.after(status.into(), self).await?;
        }
        Ok(())
    }
}
