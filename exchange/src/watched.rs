//! A channel that tells a slow link from a dead one.
//!
//! HTTP/2 gives up when a ping is not answered in time, and on a slow link the answer waits behind whole
//! pages. So here the pings only make a live peer speak, and it is silence that ends a connection.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;

const NEVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// A lazy channel over TCP, which breaks after `patience` without a byte. `endpoint` must be a
/// [`tuned_endpoint`](crate::tuned_endpoint), for its pings.
pub fn watched_channel(endpoint: Endpoint, patience: Duration) -> Channel {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    let watch = move |socket: TokioIo<TcpStream>| {
        let alarm = Box::pin(sleep(patience));
        TokioIo::new(Watched {
            socket: socket.into_inner(),
            patience,
            heard: Instant::now(),
            alarm,
        })
    };
    let endpoint = endpoint.keep_alive_while_idle(true).keep_alive_timeout(NEVER);
    endpoint.connect_with_connector_lazy(connector.map_response(watch))
}

struct Watched {
    socket: TcpStream,
    patience: Duration,
    heard: Instant,
    /// It is set again only when it rings, which is cheaper than with every read.
    alarm: Pin<Box<Sleep>>,
}

impl AsyncRead for Watched {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, patience, heard, alarm } = self.get_mut();
        if let Poll::Ready(outcome) = Pin::new(socket).poll_read(cx, buffer) {
            *heard = Instant::now();
            return Poll::Ready(outcome);
        }
        loop {
            ready!(alarm.as_mut().poll(cx));
            if heard.elapsed() >= *patience {
                let message = format!("it has been silent for {patience:?}");
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, message)));
            }
            alarm.as_mut().reset(*heard + *patience);
        }
    }
}

impl AsyncWrite for Watched {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
