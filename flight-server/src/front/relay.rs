//! The coordinator as a plain proxy, for a client that cannot reach the worker which has its partition.
//!
//! Tickets, messages, actions, cancellation and the verdict pass unchanged. The connections are the relay's
//! own, and have small windows: streams that nobody reads hold little here, and hold up no query's pages.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::{Arc, Weak};

use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::{Action, FlightData, Ticket};
use flightx_exchange::internal::{SILENCE, watched_channel};
use flightx_exchange::{MAX_MESSAGE_BYTES, tuned_endpoint};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status, Streaming};

use super::peer::{FORWARDED_FOR, client_address};
use super::{Replies, Reply};
use crate::coordinator::Member;
use crate::node::{Node, listener};
use crate::protocol::NodeId;
use crate::security::{Trust, authorized};
use crate::{Error, Result};

const WINDOW_BYTES: u32 = 256 << 10;

/// A header by which a worker knows not to pass the call back.
pub(super) const RELAYED: &str = "x-flightx-relayed";

type Service = FlightServiceClient<Channel>;

pub(super) struct Relay {
    node: Arc<Node>,
    connections: Mutex<HashMap<NodeId, (Weak<Member>, Service)>>,
}

impl Relay {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, connections: Mutex::default() }
    }

    fn service(&self, worker: &Arc<Member>) -> Result<Service> {
        worker.loss().map_or(Ok(()), Err)?;
        let mut connections = self.connections.lock();
        if let Some((_, service)) = connections.get(&worker.id) {
            return Ok(service.clone());
        }
        let trust = if worker.address.embedded { Trust::OwnCertificate } else { Trust::Authority };
        let endpoint =
            self.node.resources.tls.endpoint(&listener::from_here(worker.url()), trust)?;
        let service = service(endpoint);
        connections.retain(|_, (member, _)| member.strong_count() > 0);
        connections.insert(worker.id, (Arc::downgrade(worker), service.clone()));
        Ok(service)
    }

    pub async fn do_get(
        &self,
        worker: &Arc<Member>,
        request: Request<Ticket>,
    ) -> Reply<Replies<FlightData>> {
        let reader = client_address(&request).parse();
        let mut request = authorized(request.into_inner(), self.node.gate.cluster.as_ref())?;
        reader
            .into_iter()
            .for_each(|reader| _ = request.metadata_mut().insert(FORWARDED_FOR, reader));
        request.metadata_mut().insert(RELAYED, MetadataValue::from_static("1"));
        let answer = self.service(worker)?.do_get(request).await;
        let messages = answer.map_err(|status| passed_on(worker, status))?.into_inner();
        let messages =
            stream::try_unfold((messages, Arc::clone(worker)), async |(mut messages, worker)| {
                let message = next(&mut messages, &worker).await?;
                Ok(message.map(|message| (message, (messages, worker))))
            });
        Ok(Response::new(messages.boxed()))
    }

    /// On a worker: passes a reader that resumes on to the coordinator, with the reader's own token.
    pub async fn resume_at_coordinator(
        &self,
        request: Request<Ticket>,
    ) -> Reply<Replies<FlightData>> {
        let endpoint = self.node.coordinator.get().ok_or_else(Error::stopping)?;
        let token = request.metadata().get("authorization").cloned();
        let mut request = Request::new(request.into_inner());
        token
            .into_iter()
            .for_each(|token| _ = request.metadata_mut().insert("authorization", token));
        let messages = service(endpoint.clone()).do_get(request).await?.into_inner();
        let cut_short = || {
            Status::unavailable(
                "the connection to the coordinator ended in the middle of the partition",
            )
        };
        let messages = stream::try_unfold(messages, move |mut messages| async move {
            Ok(next_or(&mut messages, |status| status, cut_short)
                .await?
                .map(|message| (message, messages)))
        });
        Ok(Response::new(messages.boxed()))
    }

    /// For an action on one lane, whose answer is empty.
    pub async fn do_action(&self, worker: &Arc<Member>, action: Action) -> Result<(), Status> {
        let request = authorized(action, self.node.gate.cluster.as_ref())?;
        let answer = self.service(worker)?.do_action(request).await;
        next(answer.map_err(|status| passed_on(worker, status))?.get_mut(), worker).await.map(drop)
    }
}

fn service(endpoint: Endpoint) -> Service {
    let endpoint = tuned_endpoint(endpoint).initial_stream_window_size(WINDOW_BYTES);
    FlightServiceClient::new(watched_channel(endpoint, SILENCE))
        .max_decoding_message_size(MAX_MESSAGE_BYTES)
}

async fn next<T>(messages: &mut Streaming<T>, worker: &Member) -> Result<Option<T>, Status> {
    let cut_short = || unreachable(worker, "its connection ended in the middle of the partition");
    next_or(messages, |status| passed_on(worker, status), cut_short).await
}

async fn next_or<T>(
    messages: &mut Streaming<T>,
    failed: impl Fn(Status) -> Status + Copy,
    cut_short: impl Fn() -> Status,
) -> Result<Option<T>, Status> {
    if let Some(message) = messages.message().await.map_err(failed)? {
        return Ok(Some(message));
    }
    // tonic takes a stream that just stops for one that has ended well.
    match messages.trailers().await.map_err(failed)? {
        Some(trailers) if trailers.contains_key("grpc-status") => Ok(None),
        _ => Err(cut_short()),
    }
}

/// What the worker said itself, or else that it could not be reached.
fn passed_on(worker: &Member, status: Status) -> Status {
    match std::iter::successors(status.source(), |cause| (*cause).source()).last() {
        Some(root) => unreachable(worker, &root.to_string()),
        None => status,
    }
}

/// It is no verdict, so an acknowledging reader tries again.
fn unreachable(worker: &Member, why: &str) -> Status {
    let message = worker
        .loss()
        .unwrap_or_else(|| Error::unavailable(format!("cannot reach {}: {why}", worker.title())));
    Status::unavailable(message.to_string())
}
