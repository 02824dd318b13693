//! HTTP/2 settings for moving pages, and a connection to a peer that uses them.

use std::time::Duration;

use arrow_flight::flight_service_client::FlightServiceClient;
use tokio::runtime::Handle;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Status};
use tower::layer::util::{Identity, Stack};

use crate::wire::receive::Download;
use crate::{DirectPages, Error, Result};

/// The largest gRPC message that is accepted, and so the largest row that can cross the network.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// With the default of 16 KiB, a page costs 64 frames and as many system calls.
const FRAME_BYTES: u32 = 4 << 20;
const STREAM_WINDOW_BYTES: u32 = 16 << 20;
/// The most that HTTP/2 allows, so that streams which are not being read cannot starve the others.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(6);

/// A tonic server whose frames and windows suit pages, and which sends them without a copy.
pub fn tuned_server() -> Server<Stack<DirectPages, Identity>> {
    Server::builder()
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        // A LIMIT resets a stream per lane at once, which h2 would take for an attack.
        .http2_max_pending_accept_reset_streams(Some(4 * crate::MAX_LANES))
        .tcp_nodelay(true)
        .layer(DirectPages::default())
}

/// Gives `endpoint` frames and windows that suit pages, and pings that notice a stalled connection.
pub fn tuned_endpoint(endpoint: Endpoint) -> Endpoint {
    endpoint
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .connect_timeout(Duration::from_secs(5))
        .tcp_nodelay(true)
}

/// A way to a peer's [`ExchangeService`](crate::ExchangeService). Clones share one HTTP/2
/// connection, which is opened on first use and again after it breaks.
#[derive(Clone, Debug)]
pub struct Connection {
    pub(crate) peer: String,
    pub(crate) runtime: Handle,
    channel: Channel,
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
        let channel = endpoint.connect_lazy();
        Ok(Self { peer: peer.into(), runtime, channel, authorization: None })
    }

    /// Sends `token` as a bearer token with every call.
    pub fn with_token(mut self, token: &str) -> Result<Self> {
        let mut value: AsciiMetadataValue = format!("Bearer {token}")
            .parse()
            .map_err(|_| Error::invalid("a token may hold only printable ASCII characters"))?;
        value.set_sensitive(true);
        self.authorization = Some(value);
        Ok(self)
    }

    pub(crate) fn client(&self) -> FlightServiceClient<Channel> {
        FlightServiceClient::new(self.channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub(crate) async fn do_get(&self, ticket: String) -> std::result::Result<Download, Status> {
        Download::start(self.channel.clone(), self.request(arrow_flight::Ticket::new(ticket))).await
    }

    pub(crate) fn request<T>(&self, message: T) -> Request<T> {
        let mut metadata = MetadataMap::new();
        if let Some(value) = &self.authorization {
            metadata.insert("authorization", value.clone());
        }
        Request::from_parts(metadata, Default::default(), message)
    }
}
