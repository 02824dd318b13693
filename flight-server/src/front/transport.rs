//! From sockets to calls: each call learns its connection and its rights before its body is read.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use arrow_flight::flight_service_server::FlightServiceServer;
use bytes::Bytes;
use flightx_exchange::{MAX_MESSAGE_BYTES, tuned_server};
use futures::StreamExt;
use http_body::Frame;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_stream::wrappers::ReceiverStream;
use tonic::body::Body;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::{Connected, TcpConnectInfo};
use tonic::{Request, Status};
use tower::ServiceExt;

use super::Front;
use crate::coordinator::{Coordinator, Session};
use crate::node::Node;
use crate::node::listener::{Accepted, Port};
use crate::security::{Gate, offered_token};

/// One client's connection, for as long as it is open.
pub(super) struct Peer {
    pub addresses: TcpConnectInfo,
    /// The SQL session of calls that bring no cookie, and the cookie that would name it.
    pub session: OnceLock<(String, Arc<Session>)>,
}

/// Serves Flight on `port`, until the coordinator has closed or the process's threads stop.
pub(crate) async fn serve(port: Port, node: Arc<Node>, coordinator: Option<Arc<Coordinator>>) {
    let (gate, connections) = (node.gate.clone(), port.open(node.resources.tls.acceptor("h2")));
    let closing = coordinator.as_ref().map(|it| it.closing.clone()).unwrap_or_default();
    let service = FlightServiceServer::new(Front::new(node, coordinator))
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let service = InterceptedService::new(service, move |request| admit(&gate, request))
        .map_request(|request: http::Request<Body>| request.map(Unforgiving));
    let sockets = ReceiverStream::new(connections).map(|accepted| io::Result::Ok(Socket(accepted)));
    let served =
        tuned_server().serve_with_incoming_shutdown(service, sockets, closing.cancelled_owned());
    if let Err(error) = served.await {
        tracing::error!("the Flight service stopped: {error}");
    }
}

fn admit(gate: &Gate, mut request: Request<()>) -> Result<Request<()>, Status> {
    let offered =
        request.metadata().get("authorization").and_then(|value| offered_token(value.as_bytes()));
    let rights = gate.rights(offered.as_deref());
    if !rights.client && !rights.node {
        let fault = if offered.is_some() { "the token is wrong" } else { "a token is needed" };
        return Err(Status::unauthenticated(format!(
            "{fault}: clients give FLIGHTX_TOKEN, and workers FLIGHTX_CLUSTER_TOKEN"
        )));
    }
    let extensions = request.extensions_mut();
    if let Some(addresses) = extensions.get::<Arc<Peer>>().map(|peer| peer.addresses.clone()) {
        extensions.insert(addresses);
    }
    extensions.insert(rights);
    Ok(request)
}

/// A request's body whose errors stay errors. tonic would report a cancelled upload as a clean end.
struct Unforgiving(Body);

impl http_body::Body for Unforgiving {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let broken = |_| Status::aborted("it was cancelled, or its connection broke");
        Pin::new(&mut self.0).poll_frame(cx).map_err(broken)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }
}

struct Socket(Accepted);

impl Connected for Socket {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        let addresses =
            TcpConnectInfo { local_addr: Some(self.0.local), remote_addr: Some(self.0.remote) };
        Arc::new(Peer { addresses, session: OnceLock::new() })
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.stream).poll_shutdown(cx)
    }
}
