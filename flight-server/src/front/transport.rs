//! From sockets to calls: each call learns its connection and its rights before its body is read.
//!
//! A node's Flight service starts here. Each connection is served by the exchange crate's HTTP/2 server,
//! which sends pages without copying them, and each call ends up at a method of `Front`.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arrow_flight::flight_service_server::FlightServiceServer;
use bytes::Bytes;
use flightx_exchange::MAX_MESSAGE_BYTES;
use flightx_exchange::internal::serve_connection;
use http_body::Frame;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::body::Body;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpConnectInfo;
use tonic::{Request, Status};
use tower::ServiceExt;

use super::Front;
use super::peer::Peer;
use crate::coordinator::Coordinator;
use crate::node::Node;
use crate::node::listener::{Accepted, Port};
use crate::security::{Gate, offered_token};

/// Serves Flight on `port`, until `closing` has come and every call has been answered, or the process's
/// threads stop.
pub(crate) async fn serve(
    port: Port,
    node: Arc<Node>,
    coordinator: Option<Arc<Coordinator>>,
    closing: CancellationToken,
) {
    let gate = node.gate.clone();
    let mut connections = port.open(node.resources.tls.acceptor("h2"));
    let service = FlightServiceServer::new(Front::new(node, coordinator))
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let service = InterceptedService::new(service, move |request| admit(&gate, request));
    let open = TaskTracker::new();
    while let Some(Some(accepted)) = closing.run_until_cancelled(connections.recv()).await {
        let Accepted { stream, local, remote } = accepted;
        let addresses = TcpConnectInfo { local_addr: Some(local), remote_addr: Some(remote) };
        let peer = Arc::new(Peer::default());
        let stream = Arc::clone(&peer).watching(stream);
        let service = service.clone().map_request(move |mut request: http::Request<Body>| {
            request.extensions_mut().insert(addresses.clone());
            request.extensions_mut().insert(Arc::clone(&peer));
            if let Some(authority) = request.uri().authority().cloned() {
                request.extensions_mut().insert(authority);
            }
            request.map(FailOnCancel)
        });
        open.spawn(serve_connection(stream, service, closing.clone().cancelled_owned()));
    }
    drop(connections);
    open.close();
    open.wait().await;
}

fn admit(gate: &Gate, mut request: Request<()>) -> Result<Request<()>, Status> {
    let offered =
        request.metadata().get("authorization").and_then(|value| offered_token(value.as_bytes()));
    let rights = gate.rights(offered.as_deref());
    if !rights.client && !rights.homes {
        let fault = if offered.is_some() { "the token is wrong" } else { "a token is needed" };
        return Err(Status::unauthenticated(format!(
            "{fault}: clients give FLIGHTX_TOKEN, and workers FLIGHTX_CLUSTER_TOKEN"
        )));
    }
    request.extensions_mut().insert(rights);
    Ok(request)
}

/// Wraps a request's body so that a cancelled call is an error.
///
/// tonic reports a cancelled client stream as a clean end, which would make half an upload look whole.
struct FailOnCancel(Body);

impl http_body::Body for FailOnCancel {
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
