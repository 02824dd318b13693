//! The Flight service over a set of named buffers.
//!
//! DoGet opens a reader at the lane that the ticket names, and streams its pages through `wire::send`.
//! DoAction carries the readers' acknowledgements and closes.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightEndpoint, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaAsIpc, SchemaResult,
};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::RwLock;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tonic::body::Body;
use tonic::transport::server::{Connected, TcpIncoming};
use tonic::{Request, Response, Status, Streaming};
use tower::ServiceExt;

use crate::buffer::{Delivery, Mode};
use crate::transport::{accept, serve_connection};
use crate::wire::Marker;
use crate::wire::action::{ACTIONS, Acknowledge, LaneAction};
use crate::wire::ipc::Encoder;
use crate::wire::message::Message;
use crate::wire::plain::{plain_schema, to_plain};
use crate::wire::send::{Messages, respond};
use crate::wire::ticket::Ticket;
use crate::{Compression, Error, ErrorKind, OutputBuffer, Reader, Result};

type Reply<T> = std::result::Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, std::result::Result<T, Status>>;

/// Offers output buffers to [`ExchangeClient`](crate::ExchangeClient)s and to any other Flight
/// client, which reads lane 3 of the buffer `orders` with the ticket `orders/3`.
///
/// It is fastest on a port of its own, with [`serve`](Self::serve). For TLS or beside other services,
/// mount [`into_server`](Self::into_server) in a tonic server, best one from
/// [`tuned_server`](crate::tuned_server). A server that has a Flight service of its own can instead
/// pass `do_get` and `do_action` on to this one. Clones share the buffers.
#[derive(Clone, Debug, Default)]
pub struct ExchangeService {
    buffers: Arc<RwLock<BTreeMap<String, OutputBuffer>>>,
}

impl ExchangeService {
    /// A service with no buffers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Answers whoever connects to `listener`, without TLS or tokens. It never returns, and dropping
    /// it closes the connections.
    pub async fn serve(self, listener: TcpListener) -> Infallible {
        let mut incoming = TcpIncoming::from(listener);
        let mut connections = JoinSet::new();
        loop {
            let socket = accept(&mut incoming).await;
            while connections.try_join_next().is_some() {}
            let ends = socket.connect_info();
            let service = self.clone().into_server();
            let service = service.map_request(move |mut request: http::Request<Body>| {
                request.extensions_mut().insert(ends.clone());
                request
            });
            connections.spawn(serve_connection(socket, service, std::future::pending()));
        }
    }

    /// The service in the form that tonic's `add_service` takes.
    pub fn into_server(self) -> FlightServiceServer<Self> {
        FlightServiceServer::new(self)
    }

    /// Offers `buffer` under `name`. Do this before its readers are told of it.
    pub fn publish(&self, name: impl Into<String>, buffer: OutputBuffer) -> Result<()> {
        let name = name.into();
        let mut buffers = self.buffers.write();
        if buffers.contains_key(&name) {
            return Err(Error::conflict(format!("the exchange '{name}' already exists")));
        }
        buffers.insert(name, buffer);
        Ok(())
    }

    /// Stops offering a buffer. Its open readers go on, unless the caller fails it.
    pub fn withdraw(&self, name: &str) -> Option<OutputBuffer> {
        self.buffers.write().remove(name)
    }

    /// The buffer that is published as `name`.
    pub fn buffer(&self, name: &str) -> Result<OutputBuffer> {
        let unknown = || Error::new(ErrorKind::NotFound, format!("there is no exchange '{name}'"));
        self.buffers.read().get(name).cloned().ok_or_else(unknown)
    }

    fn described(&self, descriptor: &FlightDescriptor) -> Result<(String, OutputBuffer)> {
        match descriptor.path.as_slice() {
            [name] => Ok((name.clone(), self.buffer(name)?)),
            _ => Err(Error::invalid("the descriptor must be a path of one name")),
        }
    }
}

/// The buffer and the lane that a ticket names.
pub fn ticket_lane(ticket: &[u8]) -> Result<(String, usize)> {
    Ticket::parse(ticket).map(|ticket| (ticket.name, ticket.lane))
}

/// Carries out one of a reader's actions on the buffers of `service`.
pub fn act(service: &ExchangeService, action: &LaneAction) -> Result<()> {
    let buffer = service.buffer(action.buffer())?;
    match action {
        &LaneAction::Acknowledge(Acknowledge { partition, page, window, .. }) => {
            buffer.acknowledge(partition, page, window)
        }
        LaneAction::Close(close) => buffer.close_lane(close.partition),
    }
}

/// The answer to a bare ticket. HTTP/2 flow control is the backpressure: a page leaves the buffer
/// only when the transport asks for more.
pub fn serve_plain(buffer: &OutputBuffer, lane: usize) -> Result<Messages> {
    serve_from_row(buffer, lane, 0)
}

/// As [`serve_plain`], without the lane's first `rows`, which are read and dropped.
pub fn serve_skipping(buffer: &OutputBuffer, lane: usize, rows: u64) -> Result<Messages> {
    let start = (buffer.plain_reader(lane)?, rows);
    let rest = stream::try_unfold(start, move |(mut pages, mut left)| async move {
        while let Some(page) = pages.try_next().await? {
            let skipped = left.min(page.num_rows() as u64) as usize;
            left -= skipped as u64;
            if skipped < page.num_rows() {
                return Ok(Some((page.slice(skipped, page.num_rows() - skipped), (pages, left))));
            }
        }
        match left {
            0 => Ok(None),
            _ => Err(Error::no_such_row(lane, rows - left, rows)),
        }
    });
    serve_pages(buffer, lane, rest.boxed())
}

/// The row from which a ticket reads, unless it is an exchange client's.
pub fn ticket_row(ticket: &[u8]) -> Result<Option<u64>> {
    Ticket::parse(ticket).map(|ticket| ticket.resume.is_none().then_some(ticket.from_row))
}

fn serve_from_row(buffer: &OutputBuffer, lane: usize, from_row: u64) -> Result<Messages> {
    serve_pages(buffer, lane, buffer.open(lane, Mode::Plain { from_row })?.boxed())
}

fn serve_pages(
    buffer: &OutputBuffer,
    lane: usize,
    reader: BoxStream<'static, Result<arrow::array::RecordBatch>>,
) -> Result<Messages> {
    let schema = plain_schema(buffer.schema());
    let mut encoder = Encoder::new(Arc::clone(&schema), Compression::None)?;
    let first = encoder.schema();
    let pieces: Box<dyn Iterator<Item = _> + Send> = Box::new(std::iter::empty());
    let state = (reader, pieces, schema);
    let pieces = stream::try_unfold(state, |(mut reader, mut pieces, schema)| async move {
        loop {
            if let Some(piece) = pieces.next().transpose()? {
                return Ok::<_, Error>(Some((piece, (reader, pieces, schema))));
            }
            let Some(page) = reader.try_next().await? else { return Ok(None) };
            pieces = Box::new(to_plain(page, SchemaRef::clone(&schema)));
        }
    });
    let messages = pieces
        .map(move |piece| Result::Ok(stream::iter(encoder.page(&piece?, Bytes::new())?).map(Ok)));
    Ok(counted(buffer, lane, first, messages.try_flatten().boxed()))
}

/// The answer to an exchange client: numbered pages, and then the end with its counts.
fn serve_numbered(reader: Reader, encoder: Encoder) -> BoxStream<'static, Result<Message>> {
    let messages = stream::try_unfold(Some((reader, encoder)), |state| async move {
        let Some((mut reader, mut encoder)) = state else { return Ok::<_, Error>(None) };
        Ok(Some(match poll_fn(|cx| reader.poll_delivery(cx)).await? {
            Delivery::Page { number, batch, prompt } => {
                let marker = Marker::Page { number, rows: batch.num_rows() as u64, prompt };
                (encoder.page(&batch, marker.encode())?, Some((reader, encoder)))
            }
            Delivery::End { pages, rows } => {
                let marker = Marker::End { pages, rows };
                (vec![FlightData::new().with_app_metadata(marker.encode()).into()], None)
            }
        }))
    });
    messages
        .map_ok(|messages| stream::iter(messages).map(Message::aligned).map(Ok))
        .try_flatten()
        .boxed()
}

/// Sends the schema at once, since some clients open their next stream only when it has come.
fn counted(
    buffer: &OutputBuffer,
    lane: usize,
    schema: Message,
    messages: BoxStream<'static, Result<Message>>,
) -> Messages {
    let buffer = buffer.clone();
    let count = move |message: &Message| buffer.count_network_bytes(lane, message.framed_bytes());
    stream::iter([Ok(schema)]).chain(messages).inspect_ok(count).map_err(Status::from).boxed()
}

fn flight_info(name: &str, buffer: &OutputBuffer) -> Result<FlightInfo> {
    let endpoint = |lane| {
        FlightEndpoint::new().with_ticket(arrow_flight::Ticket::new(format!("{name}/{lane}")))
    };
    Ok(FlightInfo::new()
        .try_with_schema(&plain_schema(buffer.schema()))?
        .with_descriptor(FlightDescriptor::new_path(vec![name.to_owned()]))
        .with_endpoints((0..buffer.distribution().lanes()).map(endpoint).collect()))
}

fn is_from_this_host<T>(request: &Request<T>) -> bool {
    let Some(peer) = request.remote_addr() else { return true };
    peer.ip().is_loopback() || request.local_addr().is_some_and(|own| own.ip() == peer.ip())
}

fn unsupported<T>(call: &str) -> Reply<T> {
    Err(Status::unimplemented(format!("the exchange does not support {call}")))
}

#[tonic::async_trait]
impl FlightService for ExchangeService {
    type HandshakeStream = Replies<HandshakeResponse>;
    type ListFlightsStream = Replies<FlightInfo>;
    type DoGetStream = Replies<FlightData>;
    type DoPutStream = Replies<PutResult>;
    type DoExchangeStream = Replies<FlightData>;
    type DoActionStream = Replies<arrow_flight::Result>;
    type ListActionsStream = Replies<ActionType>;

    async fn do_get(&self, request: Request<arrow_flight::Ticket>) -> Reply<Self::DoGetStream> {
        let Ticket { name, lane, from_row, resume } = Ticket::parse(&request.get_ref().ticket)?;
        let buffer = self.buffer(&name)?;
        let named = |error: Error| Error::new(error.kind(), format!("exchange '{name}': {error}"));
        let Some(resume) = resume else {
            return Ok(respond(serve_from_row(&buffer, lane, from_row).map_err(named)?));
        };
        let compression = match resume.compression {
            Compression::Auto if is_from_this_host(&request) => Compression::None,
            asked => asked,
        };
        let encoder = Encoder::new(Arc::clone(buffer.schema()), compression)?;
        let mode = Mode::Acknowledging { start: resume.page, window_bytes: resume.window_bytes };
        let reader = buffer.open(lane, mode)?;
        let schema = encoder.schema();
        Ok(respond(counted(&buffer, lane, schema, serve_numbered(reader, encoder))))
    }

    async fn do_action(&self, request: Request<Action>) -> Reply<Self::DoActionStream> {
        let action = request.get_ref();
        let Some(answer) = LaneAction::carry_out(action, |action| Ok(act(self, action)?)) else {
            let kind: String = action.r#type.chars().take(100).collect();
            return unsupported(&format!("the action '{kind}'"));
        };
        answer.map(Response::new)
    }

    async fn list_actions(&self, _: Request<Empty>) -> Reply<Self::ListActionsStream> {
        let actions = ACTIONS
            .map(|(name, text)| Ok(ActionType { r#type: name.into(), description: text.into() }));
        Ok(Response::new(stream::iter(actions).boxed()))
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Reply<Self::ListFlightsStream> {
        let buffers = stream::iter(self.buffers.read().clone());
        Ok(Response::new(buffers.map(|(name, buffer)| Ok(flight_info(&name, &buffer)?)).boxed()))
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        let (name, buffer) = self.described(request.get_ref())?;
        Ok(Response::new(flight_info(&name, &buffer)?))
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        let schema = plain_schema(self.described(request.get_ref())?.1.schema());
        let result = SchemaAsIpc::new(&schema, &IpcWriteOptions::default()).try_into();
        Ok(Response::new(result.map_err(Error::from)?))
    }

    async fn handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> Reply<Self::HandshakeStream> {
        unsupported("Handshake")
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Reply<PollInfo> {
        unsupported("PollFlightInfo")
    }

    async fn do_put(&self, _: Request<Streaming<FlightData>>) -> Reply<Self::DoPutStream> {
        unsupported("DoPut")
    }

    async fn do_exchange(
        &self,
        _: Request<Streaming<FlightData>>,
    ) -> Reply<Self::DoExchangeStream> {
        unsupported("DoExchange")
    }
}
