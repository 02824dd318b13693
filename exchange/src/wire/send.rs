//! Lets a DoGet's pages reach the socket past tonic's encoder, which would copy them twice.
//!
//! [`respond`] makes an ordinary tonic response, which works in any server. It also leaves the
//! messages within reach of [`DirectPages`], which sends them itself where it is installed. Either
//! way, tonic writes the headers and the final status.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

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

use super::message::{Framer, Message};

/// The answer to a DoGet.
pub(crate) type Messages = BoxStream<'static, Result<Message, Status>>;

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
pub(crate) fn respond(
    messages: Messages,
) -> tonic::Response<BoxStream<'static, Result<FlightData, Status>>> {
    let remainder = Remainder(Arc::new(Mutex::new(messages)));
    let left = remainder.clone();
    let left = stream::once(async move { left.replace(stream::empty().boxed()) }).flatten();
    let mut response = tonic::Response::new(left.map_ok(FlightData::from).boxed());
    response.extensions_mut().insert(remainder);
    response
}

/// The layer of a [`tuned_server`](crate::tuned_server) that writes pages to the socket from their
/// own buffers. Other responses pass through it unchanged.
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
        self.0.call(request).map_ok(|response| take_over(response.map(Body::new)))
    }
}

fn take_over(mut response: Response<Body>) -> Response<Body> {
    let Some(remainder) = response.extensions_mut().remove::<Remainder>() else { return response };
    let messages = Some(remainder.replace(stream::empty().boxed()));
    response.map(|end| Body::new(Direct { messages, framer: Framer::default(), remainder, end }))
}

struct Direct {
    /// `None` after the last message, or an error.
    messages: Option<Messages>,
    framer: Framer,
    remainder: Remainder,
    end: Body,
}

impl http_body::Body for Direct {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let data = |chunk| Poll::Ready(Some(Ok(Frame::data(chunk))));
        loop {
            if let Some(chunk) = self.framer.pop() {
                return data(chunk);
            }
            let Some(messages) = &mut self.messages else {
                return Pin::new(&mut self.end).poll_frame(cx);
            };
            let Poll::Ready(next) = messages.poll_next_unpin(cx) else {
                self.framer.flush();
                return self.framer.pop().map_or(Poll::Pending, data);
            };
            match next.map(|message| Ok(self.framer.push(message?)?)) {
                Some(Ok(())) => continue,
                Some(Err(status)) => {
                    drop(self.remainder.replace(stream::iter([Err(status)]).boxed()))
                }
                None => {}
            }
            self.framer.flush();
            self.messages = None;
        }
    }
}
