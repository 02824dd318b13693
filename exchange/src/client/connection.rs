//! The way to one peer, which all fetches from it share.
//!
//! It is one lazy HTTP/2 channel, with the token for its calls and the queue that batches its
//! acknowledgements. `remote` fetches the pages through it.

use std::error::Error as _;
use std::sync::Arc;
use std::time::Instant;

use arrow_flight::Action;
use arrow_flight::flight_service_client::FlightServiceClient;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use super::action_queue::{ActionQueue, Outcome, QueuedAction};
use crate::transport::SILENCE;
use crate::watched::watched_channel;
use crate::wire::action::{LaneAction, Receipt};
use crate::wire::assembler::{Assembler, LargestChunk};
use crate::wire::receive::Download;
use crate::{Error, MAX_MESSAGE_BYTES, Result, tuned_endpoint};

/// A way to a peer's [`ExchangeService`](crate::ExchangeService). Clones share one HTTP/2
/// connection, which is opened on first use and again after it breaks.
#[derive(Clone, Debug)]
pub struct Connection {
    pub(crate) peer: String,
    pub(crate) runtime: Handle,
    actions: ActionQueue,
    channel: Channel,
    largest_chunk: LargestChunk,
    authorization: Option<AsciiMetadataValue>,
    reach: Arc<Mutex<Reach>>,
}

#[derive(Debug, Default)]
struct Reach {
    was_reached: bool,
    outage: Option<Outage>,
}

/// Calls to a peer that have failed, with no answer in between.
#[derive(Clone, Debug)]
pub struct Outage {
    /// When the first of them failed.
    pub first: Instant,
    /// When the last did.
    pub last: Instant,
    /// Why the last did.
    pub cause: String,
    /// Whether the peer had ever answered.
    pub was_reached: bool,
}

impl Connection {
    /// A connection without TLS to `grpc://HOST:PORT`.
    pub fn to(url: &str) -> Result<Self> {
        let address = url.strip_prefix("grpc://").or_else(|| url.strip_prefix("grpc+tcp://"));
        let endpoint = address.and_then(|to| Endpoint::from_shared(format!("http://{to}")).ok());
        let not_a_url = || Error::invalid(format!("'{url}' is not of the form grpc://HOST:PORT"));
        Self::over_tcp(url, endpoint.ok_or_else(not_a_url)?)
    }

    /// A connection to `endpoint`, called `peer` in errors. Its sockets are served by the tokio
    /// runtime that this is called in, wherever the pages are consumed.
    pub fn new(peer: impl Into<String>, endpoint: Endpoint) -> Result<Self> {
        Self::with_channel(peer.into(), || endpoint.connect_lazy())
    }

    /// As [`Self::new`] with a tuned endpoint, but a slow link is not taken for a dead one.
    #[doc(hidden)]
    pub fn over_tcp(peer: impl Into<String>, endpoint: Endpoint) -> Result<Self> {
        Self::with_channel(peer.into(), || watched_channel(tuned_endpoint(endpoint), SILENCE))
    }

    fn with_channel(peer: String, channel: impl FnOnce() -> Channel) -> Result<Self> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::invalid("a connection must be made inside a tokio runtime"))?;
        let (actions, largest_chunk, reach) = Default::default();
        Ok(Self {
            peer,
            runtime,
            actions,
            channel: channel(),
            largest_chunk,
            authorization: None,
            reach,
        })
    }

    #[doc(hidden)]
    pub fn outage(&self) -> Option<Outage> {
        self.reach.lock().outage.clone()
    }

    /// Makes a call that does nothing, to see whether an outage has ended.
    #[doc(hidden)]
    pub async fn probe(&self) {
        let answer = self.client().list_actions(self.request(arrow_flight::Empty {})).await;
        self.note(answer.as_ref().err());
    }

    /// A refusal is an answer too.
    fn note(&self, failure: Option<&Status>) {
        let causes =
            std::iter::successors(failure.and_then(Status::source), |cause| (*cause).source());
        let mut reach = self.reach.lock();
        let Some(cause) = causes.last() else {
            return *reach = Reach { was_reached: true, outage: None };
        };
        let last = Instant::now();
        let first = reach.outage.as_ref().map_or(last, |outage| outage.first);
        reach.outage =
            Some(Outage { first, last, cause: cause.to_string(), was_reached: reach.was_reached });
    }

    /// Sends `token` as a bearer token with every call.
    pub fn with_token(mut self, token: &str) -> Result<Self> {
        let mut value: AsciiMetadataValue = format!("Bearer {token}")
            .parse()
            .map_err(|_| Error::invalid("a token may hold only printable ASCII characters"))?;
        value.set_sensitive(true);
        self.authorization = Some(value);
        // A batch goes out under one token.
        self.actions = ActionQueue::default();
        Ok(self)
    }

    pub(crate) fn client(&self) -> FlightServiceClient<Channel> {
        FlightServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) async fn do_get(&self, ticket: String) -> std::result::Result<Download, Status> {
        let request = self.request(arrow_flight::Ticket::new(ticket));
        let assembler = Assembler::new(self.largest_chunk.clone());
        let answer = Download::start(self.channel.clone(), request, assembler).await;
        self.note(answer.as_ref().err());
        answer
    }

    pub(crate) fn request<T>(&self, message: T) -> Request<T> {
        let mut metadata = MetadataMap::new();
        if let Some(value) = &self.authorization {
            metadata.insert("authorization", value.clone());
        }
        Request::from_parts(metadata, Default::default(), message)
    }
}

/// Returns when the peer has carried out `action`. It must be called in the connection's runtime.
pub(super) async fn deliver(connection: &Connection, action: LaneAction) -> Outcome {
    let (reply, outcome) = oneshot::channel();
    if connection.actions.post((action, reply)) {
        tokio::spawn(send_until_empty(connection.clone()));
    }
    outcome.await.unwrap_or_else(|_| Err(Status::unavailable("the connection's runtime stopped")))
}

async fn send_until_empty(connection: Connection) {
    while let Some(mut queued) = connection.actions.next_batch() {
        if queued.len() > 1 {
            let batch = LaneAction::encode_batch(queued.iter().map(|(action, _)| action));
            let mut done = 0;
            let outcome = call(&connection, batch, &mut done).await;
            let settle = |(_, reply): QueuedAction, outcome| drop(reply.send(outcome));
            queued.drain(..done.min(queued.len())).for_each(|one| settle(one, Ok(())));
            // A fault of the connection is everybody's. A refusal is about one of them, or comes from
            // a peer that takes no batches.
            if outcome.as_ref().is_err_and(|status| status.source().is_some()) {
                queued.drain(..).for_each(|one| settle(one, outcome.clone()));
            }
        }
        let alone = async |(action, reply): QueuedAction| {
            let _ = reply.send(call(&connection, action.encode(), &mut 0).await);
        };
        join_all(queued.into_iter().map(alone)).await;
    }
}

/// `done` gets the count of a batch's receipt, if one comes.
async fn call(connection: &Connection, action: Action, done: &mut usize) -> Outcome {
    let mut answer = connection.client().do_action(connection.request(action)).await?.into_inner();
    // Reading the answer to its end spares the stream a reset.
    while let Some(result) = answer.message().await? {
        *done = serde_json::from_slice(&result.body).map_or(0, |Receipt { done }| done);
    }
    Ok(())
}
