//! The client's side of a DoGet, past tonic's decoder, which would leave bodies unaligned.
//!
//! It makes the gRPC call itself on tonic's channel, and feeds the body's chunks to `assembler`.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};

use arrow_flight::{FlightData, Ticket};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use http_body::{Body as _, Frame};
use prost::Message as _;
use tonic::body::Body;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};
use tower::ServiceExt;

use super::assembler::Assembler;

const DO_GET: &str = "/arrow.flight.protocol.FlightService/DoGet";

pub(crate) struct Download {
    body: Body,
    chunk: Bytes,
    assembler: Assembler,
}

impl Download {
    pub async fn start(
        channel: Channel,
        request: Request<Ticket>,
        assembler: Assembler,
    ) -> Result<Self, Status> {
        let (metadata, _, ticket) = request.into_parts();
        let ticket = ticket.encode_to_vec();
        let framed = [&[0], &(ticket.len() as u32).to_be_bytes()[..], &ticket].concat();
        let mut request = http::Request::new(Body::new(Whole(Some(framed.into()))));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = Uri::from_static(DO_GET);
        *request.version_mut() = http::Version::HTTP_2;
        let headers = request.headers_mut();
        *headers = metadata.into_headers();
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));

        let response = channel.oneshot(request).await;
        let response = response.map_err(|cause| Status::from_error(cause.into()))?;
        check_status(response.headers())?;
        let code = match response.status() {
            StatusCode::OK => {
                return Ok(Self { body: response.into_body(), chunk: Bytes::new(), assembler });
            }
            // Something that is not gRPC has answered, such as a proxy.
            StatusCode::UNAUTHORIZED => Code::Unauthenticated,
            StatusCode::FORBIDDEN => Code::PermissionDenied,
            StatusCode::NOT_FOUND => Code::Unimplemented,
            _ => Code::Unavailable,
        };
        Err(Status::new(code, format!("the answer has the HTTP status {}", response.status())))
    }

    /// `None` where the stream stops, even within a message. Only the end marker says it is whole.
    pub async fn message(&mut self) -> Result<Option<FlightData>, Status> {
        loop {
            if let Some(message) = self.assembler.take(&mut self.chunk)? {
                return Ok(Some(message));
            }
            // Even an empty slice would keep the transport from using its buffer again.
            self.chunk = Bytes::new();
            let frame = poll_fn(|cx| Pin::new(&mut self.body).poll_frame(cx)).await;
            let Some(frame) = frame.transpose()? else { return Ok(None) };
            match frame.into_data() {
                Ok(chunk) => self.chunk = chunk,
                Err(frame) => frame.trailers_ref().map_or(Ok(()), check_status)?,
            }
        }
    }
}

fn check_status(headers: &HeaderMap) -> Result<(), Status> {
    Status::from_header_map(headers).filter(|status| status.code() != Code::Ok).map_or(Ok(()), Err)
}

/// A request's body in one chunk.
struct Whole(Option<Bytes>);

impl http_body::Body for Whole {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        Poll::Ready(self.0.take().map(Frame::data).map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_none()
    }
}
