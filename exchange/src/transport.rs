//! HTTP/2 as it suits pages: both ends of a connection.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use arrow_flight::flight_service_client::FlightServiceClient;
use bytes::Bytes;
use futures::TryFutureExt;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;
use tonic::body::Body;
use tonic::metadata::{AsciiMetadataValue, MetadataMap};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Status};
use tower::layer::util::{Identity, Stack};
use tower::{BoxError, Service, ServiceExt};

use crate::client::courier::Courier;
use crate::wire::assembler::{Assembler, LargestChunk};
use crate::wire::receive::Download;
use crate::wire::send::{SMALL_PIECE_BYTES, take_over};
use crate::{DirectPages, Error, Result};

/// The largest gRPC message that is accepted, and so the largest row that can cross the network.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// With the default of 16 KiB, a page costs 64 frames and as many system calls.
const FRAME_BYTES: u32 = 4 << 20;
const STREAM_WINDOW_BYTES: u32 = 16 << 20;
/// The most that HTTP/2 allows, so that streams which are not being read cannot starve the others.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
/// A LIMIT resets a stream per lane at once, which h2 would take for an attack.
const RESET_STREAMS: usize = 4 * crate::MAX_LANES;
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(6);

/// A tonic server whose frames and windows suit pages. It copies columns under 128 KiB once, which
/// [`ExchangeService::serve`](crate::ExchangeService::serve) does not.
pub fn tuned_server() -> Server<Stack<DirectPages, Identity>> {
    Server::builder()
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .http2_max_pending_accept_reset_streams(Some(RESET_STREAMS))
        .tcp_nodelay(true)
        .layer(DirectPages::default())
}

/// Serves gRPC on `socket` until the peer hangs up, or `closing` has come and its calls have ended.
///
/// This is hyper, as under tonic's server. That one takes a body only in contiguous pieces and makes
/// a frame of each, whereas here all the columns of a page make one frame, with no copy.
pub async fn serve_connection<S, B>(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    service: S,
    closing: impl Future<Output = ()>,
) where
    S: Service<http::Request<Body>, Response = http::Response<B>, Error = Infallible>,
    S: Clone + Send + 'static,
    S::Future: Send,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let service = service_fn(move |request: http::Request<Incoming>| {
        let response = service.clone().oneshot(request.map(Body::new));
        response.map_ok(|response| take_over(response.map(Body::new), SMALL_PIECE_BYTES))
    });
    let connection = http2::Builder::new(TokioExecutor::new())
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(None)
        .max_pending_accept_reset_streams(RESET_STREAMS)
        .max_local_error_reset_streams(None)
        .serve_connection(TokioIo::new(socket), service);
    let mut connection = pin!(connection);
    let outcome = tokio::select! {
        outcome = &mut connection => outcome,
        () = closing => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = outcome {
        tracing::debug!(%error, "a connection broke");
    }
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
    pub(crate) courier: Courier,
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
        let (peer, channel) = (peer.into(), endpoint.connect_lazy());
        let (courier, largest_chunk) = Default::default();
        Ok(Self { peer, runtime, courier, channel, largest_chunk, authorization: None })
    }

    /// Sends `token` as a bearer token with every call.
    pub fn with_token(mut self, token: &str) -> Result<Self> {
        let mut value: AsciiMetadataValue = format!("Bearer {token}")
            .parse()
            .map_err(|_| Error::invalid("a token may hold only printable ASCII characters"))?;
        value.set_sensitive(true);
        self.authorization = Some(value);
        // A batch goes out under one token.
        self.courier = Courier::default();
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
