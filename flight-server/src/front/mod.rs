//! A node's one Flight service. It checks each call's rights, and passes it on.
//!
//! | the call is about | it goes to |
//! |---|---|
//! | a statement, or its result's ticket | `sql` and `results` |
//! | a bulk upload into a table | `ingest` |
//! | describing a named exchange, or uploading to it | `named` |
//! | reading a partition of one, or of a result on the workers | `homes`, and perhaps the `relay` or `spooled` |
//! | a task's buffer, whose name begins with `@` | the node's own exchange service |
//! | a worker that joins | the coordinator's `cluster` |
//!
//! `transport` brings the calls, and `service` is the trait that tonic wants.

mod actions;
mod columns;
mod endpoints;
mod handshake;
mod homes;
mod ingest;
mod messages;
mod metadata;
mod named;
mod peer;
mod prepared;
mod relay;
mod results;
mod service;
mod session_options;
mod sessions;
mod spooled;
mod sql;
mod sql_info;
mod transport;

use std::sync::Arc;

use arrow_flight::flight_descriptor::DescriptorType;
use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use flightx_exchange::internal::{LaneAction, plain_schema, respond, ticket_lane};
use flightx_sql::INTERNAL_PREFIX;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use self::endpoints::Origin;
use self::relay::Relay;
use self::sql::Sql;
pub(crate) use self::transport::serve;
use crate::coordinator::Coordinator;
use crate::node::{Node, listener};
use crate::protocol::{self, Hello, RESULT_PREFIX, Wire};
use crate::security::Rights;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

struct Front {
    node: Arc<Node>,
    /// A worker has none.
    sql: Option<Sql>,
    relay: Relay,
}

fn rights<T>(request: &Request<T>) -> Rights {
    request.extensions().get().copied().unwrap_or_default()
}

fn one<T: Send + 'static>(message: T) -> Replies<T> {
    stream::iter([Ok(message)]).boxed()
}

impl Front {
    fn new(node: Arc<Node>, coordinator: Option<Arc<Coordinator>>) -> Self {
        Self { relay: Relay::new(Arc::clone(&node)), node, sql: coordinator.map(Sql::new) }
    }

    fn coordinator(&self) -> Result<&Sql, Status> {
        let worker = || Status::failed_precondition("this is a worker; connect to its coordinator");
        self.sql.as_ref().ok_or_else(worker)
    }

    fn for_client<T>(&self, request: &Request<T>) -> Result<&Sql, Status> {
        match rights(request).client {
            true => self.coordinator(),
            false => {
                Err(Status::permission_denied("this call needs the clients' token, FLIGHTX_TOKEN"))
            }
        }
    }

    fn check_node<T>(request: &Request<T>) -> Result<(), Status> {
        match rights(request).node {
            true => Ok(()),
            false => Err(Status::permission_denied(
                "this call needs FLIGHTX_CLUSTER_TOKEN, set to the same value on every node",
            )),
        }
    }

    async fn handshake(
        &self,
        request: Request<Streaming<HandshakeRequest>>,
    ) -> Reply<Replies<HandshakeResponse>> {
        self.for_client(&request)?;
        handshake::answer(&self.node.gate, request)
    }

    async fn list_flights(&self, request: Request<Criteria>) -> Reply<Replies<FlightInfo>> {
        let all = self.for_client(&request)?.coordinator.exchanges.all();
        let origin = Origin::of(&request);
        Ok(Response::new(
            stream::iter(all).map(move |named| Ok(named::flight_info(&named, &origin)?)).boxed(),
        ))
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        let sql = self.for_client(&request)?;
        let origin = Origin::of(&request);
        if let Some(named) = named::described(&sql.coordinator.exchanges, request.get_ref())? {
            named.ready().await?;
            return Ok(Response::new(named::flight_info(&named, &origin)?));
        }
        let mut call = sql.sessions.call(&request)?;
        let info = sql.flight_info(&mut call, request.into_inner(), &origin).await?;
        sql.sessions.reply(&call, info)
    }

    async fn poll_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<PollInfo> {
        let info = self.get_flight_info(request).await?;
        Ok(info.map(|info| PollInfo {
            info: Some(info),
            progress: Some(1.0),
            ..PollInfo::default()
        }))
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        let sql = self.for_client(&request)?;
        let schema = match named::described(&sql.coordinator.exchanges, request.get_ref())? {
            Some(named) => plain_schema(&*named.ready().await?),
            None => sql.schema(&sql.sessions.call(&request)?.caller, request.into_inner()).await?,
        };
        Ok(Response::new(SchemaResult { schema: messages::schema_bytes(&schema)? }))
    }

    async fn do_get(&self, request: Request<Ticket>) -> Reply<Replies<FlightData>> {
        let ticket = &request.get_ref().ticket;
        if results::is_ticket(ticket) {
            let sql = self.for_client(&request)?;
            return Ok(respond(sql.results.take(ticket)?));
        }
        let (name, partition) = ticket_lane(ticket)?;
        if name.starts_with(INTERNAL_PREFIX) && !name.starts_with(RESULT_PREFIX) {
            Self::check_node(&request)?;
            return self.node.buffers.do_get(request).await;
        }
        self.read_partition(request, &name, partition).await
    }

    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> Reply<Replies<PutResult>> {
        let sql = self.for_client(&request)?;
        let mut call = sql.sessions.call(&request)?;
        let mut messages = request.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        let descriptor = first.flight_descriptor.clone();
        let descriptor = descriptor
            .ok_or_else(|| Status::invalid_argument("an upload must begin with a descriptor; ADBC sends none for a table without batches, so give it one batch of no rows"))?;
        let messages = one(first).chain(messages).boxed();
        let result = match descriptor.r#type() {
            DescriptorType::Cmd => sql.put(&mut call, &descriptor, messages).await?,
            _ => named::upload(&sql.coordinator.exchanges, &descriptor.path, messages).await?,
        };
        sql.sessions.reply(&call, one(result))
    }

    /// A worker's control stream.
    async fn do_exchange(
        &self,
        request: Request<Streaming<FlightData>>,
    ) -> Reply<Replies<FlightData>> {
        Self::check_node(&request)?;
        let host = match request.remote_addr().map(|address| address.ip().to_canonical()) {
            Some(std::net::IpAddr::V6(address)) => format!("[{address}]"),
            other => other.map_or(String::new(), |address| address.to_string()),
        };
        let ends = request.remote_addr().zip(request.local_addr());
        let coordinator = &self.coordinator()?.coordinator;
        let mut incoming = request.into_inner();
        let hello: Hello = protocol::decode(&incoming.message().await?.unwrap_or_default())
            .map_err(|_| Status::invalid_argument("DoExchange is only for workers that join"))?;
        ends.map_or(Ok(()), |(remote, local)| {
            listener::check_reachable(&hello.url, remote, local)
        })?;
        let (outgoing, messages) = mpsc::channel(16);
        coordinator.cluster.welcome(hello, &host, Wire { incoming, outgoing })?;
        Ok(Response::new(ReceiverStream::new(messages).map(Ok).boxed()))
    }

    async fn do_action(&self, request: Request<Action>) -> Reply<Replies<arrow_flight::Result>> {
        if let Some(actions) = LaneAction::decode(request.get_ref()) {
            return self.act_on_lanes(&request, &actions?).await;
        }
        if request.get_ref().r#type == actions::STATUS {
            let status = match &self.sql {
                Some(Sql { coordinator, .. }) => {
                    coordinator.history.settled().await;
                    coordinator.status()
                }
                None => self.node.status(),
            };
            return Ok(Response::new(one(arrow_flight::Result::new(
                serde_json::json!(status).to_string(),
            ))));
        }
        self.for_client(&request)?.act(request).await
    }

    async fn list_actions(&self, request: Request<Empty>) -> Reply<Replies<ActionType>> {
        let own =
            actions::ALL.iter().filter(|(name, _)| self.sql.is_some() || *name == actions::STATUS);
        let own = own.map(|(name, text)| {
            Ok(ActionType { r#type: (*name).into(), description: (*text).into() })
        });
        let own = stream::iter(own.collect::<Vec<_>>());
        Ok(self.node.buffers.list_actions(request).await?.map(|lanes| own.chain(lanes).boxed()))
    }
}
