//! HTTP/2 as it suits pages: both ends of a connection.
//!
//! Frames and windows are large, so that a page costs few system calls, and pings notice a dead peer.
//! Every port of the exchange and of the server takes its connections through [`accept`].

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryFutureExt};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tonic::body::Body;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tower::layer::util::{Identity, Stack};
use tower::{BoxError, Service, ServiceExt};

use crate::DirectPages;
use crate::deadline::{answer_by, deadline_of};

/// With the default of 16 KiB, a page costs 64 frames and as many system calls.
const FRAME_BYTES: u32 = 4 << 20;
const STREAM_WINDOW_BYTES: u32 = 16 << 20;
/// The most that HTTP/2 allows, so that streams which are not being read cannot starve the others.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
/// A LIMIT resets a stream per lane at once, which h2 would take for an attack.
const RESET_STREAMS: usize = 4 * crate::MAX_LANES;
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(6);
/// A peer that is pinged, and sends nothing for this long, is gone.
pub const SILENCE: Duration = PING_INTERVAL.saturating_add(PING_TIMEOUT);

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

/// The next connection to a port. A failure to accept is logged, and waited out.
pub async fn accept(incoming: &mut TcpIncoming) -> TcpStream {
    loop {
        match incoming.next().await {
            Some(Ok(socket)) => {
                let _ = socket.set_nodelay(true);
                return socket;
            }
            // Out of file descriptors, most likely, until some connection ends.
            Some(Err(error)) => tracing::warn!("cannot accept a connection: {error}"),
            None => return std::future::pending().await,
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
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
        let deadline = deadline_of(request.headers());
        let response = service.clone().oneshot(request.map(Body::new));
        answer_by(deadline, response.map_ok(|response| response.map(Body::new)))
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
