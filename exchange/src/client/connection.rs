//! The way to one peer, which all fetches from it share.
//!
//! It is one lazy HTTP/2 channel, with the token for its calls and the queue that batches its
//! acknowledgements. `remote` fetches the pages through it.

use std::error::Error as _;

use arrow_flight::Action;
use arrow_flight::flight_service_client::FlightServiceClient;
use futures::future::join_all;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use super::action_queue::{ActionQueue, Outcome, QueuedAction};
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
}

impl Connection {
    /// A connection without TLS to `grpc://HOST:PORT`.
    pub fn to(url: &str) -> Result<Self> {
        let address = url.strip_prefix("grpc://").or_else(|| url.strip_prefix("grpc+tcp://"));
        let endpoint = address.and_then(|to| Endpoint::from_shared(format!("http://{to}")).ok());
        let not_a_url = || Error::invalid(format!("'{url}' is not of the form grpc://HOST:PORT"));
        Self::new(url, tuned_endpoint(endpoint.ok_or_else(not_a_url)?))
    }

    /// A connection to `endpoint`, called `peer` in errors. Its sockets are served by the tokio
    /// runtime that this is called in, wherever the pages are consumed.
    pub fn new(peer: impl Into<String>, endpoint: Endpoint) -> Result<Self> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::invalid("a connection must be made inside a tokio runtime"))?;
        let peer = peer.into();
        let channel = endpoint.connect_lazy();
        let (actions, largest_chunk) = Default::default();
        Ok(Self { peer, runtime, actions, channel, largest_chunk, authorization: None })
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
        Download::start(self.channel.clone(), request, assembler).await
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
