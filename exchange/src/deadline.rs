//! Ends a call when its `grpc-timeout` has passed, whether or not its client does, or even reads.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use http::{HeaderMap, Response};
use http_body::Frame;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tonic::body::Body;

use crate::wire::framer::Chunk;
use crate::wire::send::{Direct, SMALL_PIECE_BYTES, take_over};

/// When a call with these headers must end. gRPC writes up to eight digits and a unit.
pub(crate) fn deadline_of(headers: &HeaderMap) -> Option<Instant> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Instant::now().checked_add(unit.checked_mul(count.parse().ok()?)?)
}

fn too_late() -> Status {
    Status::deadline_exceeded("the call's deadline (grpc-timeout) has passed")
}

/// The response, with a body that does not copy its pages and that ends at `deadline`.
pub(crate) async fn answer_by<E>(
    deadline: Option<Instant>,
    response: impl Future<Output = Result<Response<Body>, E>>,
) -> Result<Response<Timed>, E> {
    let response = match deadline {
        Some(deadline) => {
            timeout_at(deadline, response).await.unwrap_or_else(|_| Ok(too_late().into_http()))?
        }
        None => response.await?,
    };
    Ok(take_over(response, SMALL_PIECE_BYTES).map(|body| {
        let state = Arc::new(Mutex::new(State::Open(Box::new(body), None)));
        let timer = deadline.map(|deadline| tokio::spawn(expire(Arc::downgrade(&state), deadline)));
        Timed { state, _timer: timer.map(AbortOnDropHandle::new) }
    }))
}

pub(crate) struct Timed {
    state: Arc<Mutex<State>>,
    _timer: Option<AbortOnDropHandle<()>>,
}

enum State {
    /// With whoever waits for its next frame.
    Open(Box<Direct>, Option<Waker>),
    Late,
    Ended,
}

/// Dropping the body is what stops the work behind it.
async fn expire(state: Weak<Mutex<State>>, deadline: Instant) {
    sleep_until(deadline).await;
    let before = state.upgrade().map(|state| std::mem::replace(&mut *state.lock(), State::Late));
    if let Some(State::Open(_, Some(waker))) = before {
        waker.wake();
    }
}

impl http_body::Body for Timed {
    type Data = Chunk;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunk>, Status>>> {
        let mut state = self.state.lock();
        match &mut *state {
            State::Open(body, waiting) => {
                let frame = Pin::new(&mut **body).poll_frame(cx);
                *waiting = frame.is_pending().then(|| cx.waker().clone());
                frame
            }
            State::Late => {
                *state = State::Ended;
                let mut trailers = HeaderMap::new();
                Poll::Ready(Some(
                    too_late().add_header(&mut trailers).map(|()| Frame::trailers(trailers)),
                ))
            }
            State::Ended => Poll::Ready(None),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &*self.state.lock() {
            State::Open(body, _) => body.is_end_stream(),
            State::Late => false,
            State::Ended => true,
        }
    }
}
