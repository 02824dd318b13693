//! Lets a DoGet's pages reach the socket past tonic's encoder, which would copy them twice.
//!
//! [`respond`] makes an ordinary tonic response, which works in any server. It also leaves the
//! messages within reach of [`take_over`], which sends them itself: in flightx's own server, and
//! under [`DirectPages`] in tonic's. Either way, tonic writes the headers and the final status.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use arrow_flight::FlightData;
use bytes::Bytes;
use futures::future::MapOk;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use http::Response;
use http_body::Frame;
use parking_lot::Mutex;
use tonic::Status;
use tonic::body::Body;
use tower::{BoxError, Layer, Service};

use super::framer::{Chunk, Framer};
use super::message::Message;

/// One write takes at most 16 pieces, so copying smaller ones than this is cheaper.
pub(crate) const SMALL_PIECE_BYTES: usize = 8 << 10;
/// In tonic's server each piece costs a frame and three system calls.
const SMALL_PIECE_BYTES_IN_TONIC: usize = 128 << 10;

/// The answer to a DoGet.
pub type Messages = BoxStream<'static, Result<Message, Status>>;

/// What is left for tonic to send.
#[derive(Clone)]
struct Remainder(Arc<Mutex<Messages>>);

impl Remainder {
    fn replace(&self, messages: Messages) -> Messages {
        std::mem::replace(&mut self.0.lock(), messages)
    }
}

/// The response for `messages`. Adapt them before this call: an adapter on the response's stream
/// may see only their end.
pub fn respond(
    messages: Messages,
) -> tonic::Response<BoxStream<'static, Result<FlightData, Status>>> {
    let remainder = Remainder(Arc::new(Mutex::new(messages)));
    let left = remainder.clone();
    let left = stream::once(async move { left.replace(stream::empty().boxed()) }).flatten();
    let mut response = tonic::Response::new(left.map_ok(FlightData::from).boxed());
    response.extensions_mut().insert(remainder);
    response
}

/// The layer of a [`tuned_server`](crate::tuned_server) that writes large columns to the socket from
/// their own buffers. Other responses pass through it unchanged.
#[derive(Clone, Copy, Debug, Default)]
pub struct DirectPages<S = ()>(S);

impl<S> Layer<S> for DirectPages {
    type Service = DirectPages<S>;

    fn layer(&self, inner: S) -> Self::Service {
        DirectPages(inner)
    }
}

impl<S, Request, B> Service<Request> for DirectPages<S>
where
    S: Service<Request, Response = Response<B>>,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = S::Error;
    type Future = MapOk<S::Future, fn(Response<B>) -> Response<Body>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        self.0.call(request).map_ok(|response| {
            let response = response.map(Body::new);
            if response.extensions().get::<Remainder>().is_none() {
                return response;
            }
            let piecewise = |body| Body::new(Piecewise { body, chunk: Chunk::default() });
            take_over(response, SMALL_PIECE_BYTES_IN_TONIC).map(piecewise)
        })
    }
}

/// Any response, with a body that does not copy pieces of `small_bytes` or more.
pub(crate) fn take_over(mut response: Response<Body>, small_bytes: usize) -> Response<Direct> {
    let remainder = response.extensions_mut().remove::<Remainder>();
    let pages = remainder.map(|remainder| (remainder.replace(stream::empty().boxed()), remainder));
    response.map(|end| Direct { pages, framer: Framer::new(small_bytes), end })
}

pub(crate) struct Direct {
    /// `None` after the last message, or an error.
    pages: Option<(Messages, Remainder)>,
    framer: Framer,
    end: Body,
}

type Polled<T> = Poll<Option<Result<Frame<T>, Status>>>;

impl http_body::Body for Direct {
    type Data = Chunk;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<Chunk> {
        let Self { pages, framer, end } = self.get_mut();
        let data = |chunk| Poll::Ready(Some(Ok(Frame::data(chunk))));
        loop {
            if let Some(chunk) = framer.pop() {
                return data(chunk);
            }
            let Some((messages, remainder)) = pages else {
                return Pin::new(end).poll_frame(cx).map_ok(|frame| frame.map_data(Chunk::from));
            };
            let Poll::Ready(next) = messages.poll_next_unpin(cx) else {
                framer.flush();
                return framer.pop().map_or(Poll::Pending, data);
            };
            match next.map(|message| Ok(framer.push(message?)?)) {
                Some(Ok(())) => continue,
                Some(Err(status)) => drop(remainder.replace(stream::iter([Err(status)]).boxed())),
                None => {}
            }
            framer.flush();
            *pages = None;
        }
    }

    /// A call that fails at once is answered by headers alone, and those must end the stream.
    fn is_end_stream(&self) -> bool {
        self.pages.is_none() && self.framer.is_empty() && self.end.is_end_stream()
    }
}

/// tonic's server takes only bytes that lie together.
struct Piecewise {
    body: Direct,
    chunk: Chunk,
}

impl http_body::Body for Piecewise {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<Bytes> {
        if let Some(piece) = self.chunk.pop() {
            return Poll::Ready(Some(Ok(Frame::data(piece))));
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let first_piece = |chunk| {
            self.chunk = chunk;
            self.chunk.pop().unwrap_or_default()
        };
        Poll::Ready(frame.map(|frame| frame.map(|frame| frame.map_data(first_piece))))
    }
}
