//! The sending process: the same pages from flightx, from arrow-flight as it comes, and as raw TCP.
//!
//! It prints its three addresses. Each line of standard input then chooses the next run's pages.

use std::io::{self, Read, Write, stdin};
use std::net::TcpListener;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use flightx_exchange::{Distribution, ExchangeService, OutputBuffer};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::sync::watch;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use super::PAGES;
use crate::Result;
use crate::inputs::Input;
use crate::local::write_all;

type Chosen = watch::Receiver<Arc<Vec<RecordBatch>>>;

pub async fn serve() -> Result<()> {
    let inputs = PAGES.iter().map(|(shape, rows)| Input::new(*shape, *rows));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let (choose, chosen) = watch::channel(Arc::default());
    let ours = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let default = TcpIncoming::bind("127.0.0.1:0".parse()?)?;
    let (default, raw) = (default.with_nodelay(Some(true)), TcpListener::bind("127.0.0.1:0")?);
    let addresses = [ours.local_addr()?, default.local_addr()?, raw.local_addr()?];
    println!("{}", serde_json::to_string(&addresses)?);

    let exchange = ExchangeService::new();
    tokio::spawn(exchange.clone().serve(ours));
    let service = FlightServiceServer::new(AsItComes(chosen.clone()));
    tokio::spawn(Server::builder().add_service(service).serve_with_incoming(default));
    std::thread::spawn(move || serve_raw(&raw, &chosen));

    let mut before = String::new();
    for line in stdin().lines() {
        let (name, input, bytes): (String, usize, usize) = serde_json::from_str(&line?)?;
        let pages = inputs[input].repeated(bytes).batches;
        choose.send_replace(Arc::new(pages.clone()));
        let buffer = OutputBuffer::builder(pages[0].schema(), Distribution::Single).build()?;
        tokio::spawn(write_all(buffer.writer()?, pages));
        exchange.publish(&name, buffer)?;
        let mut sent_bytes = 0;
        if let Some(buffer) = exchange.withdraw(&std::mem::replace(&mut before, name)) {
            sent_bytes = buffer.stats().lanes[0].network_bytes;
            buffer.close_lane(0)?;
        }
        println!("{sent_bytes}");
    }
    Ok(())
}

/// Answers each byte with the length of the pages' buffers, and then the buffers.
fn serve_raw(listener: &TcpListener, chosen: &Chosen) -> io::Result<()> {
    let (mut socket, _) = listener.accept()?;
    socket.set_nodelay(true)?;
    while socket.read(&mut [0])? > 0 {
        let pages = Arc::clone(&chosen.borrow());
        let buffers = |page: &RecordBatch| {
            Vec::from_iter(page.columns().iter().flat_map(|c| c.to_data().buffers().to_vec()))
        };
        let pages = Vec::from_iter(pages.iter().map(buffers));
        let bytes: usize = pages.iter().flatten().map(|buffer| buffer.len()).sum();
        socket.write_all(&bytes.to_le_bytes())?;
        for page in pages {
            let mut slices = Vec::from_iter(page.iter().map(|buffer| io::IoSlice::new(buffer)));
            let mut slices = &mut slices[..];
            while !slices.is_empty() {
                let written = socket.write_vectored(slices)?;
                io::IoSlice::advance_slices(&mut slices, written);
            }
        }
    }
    Ok(())
}

struct AsItComes(Chosen);

type Reply<T> = std::result::Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, std::result::Result<T, Status>>;

/// The trait demands every call.
macro_rules! only_do_get {
    ($($call:ident($request:ty) -> $reply:ty;)*) => {
        #[tonic::async_trait]
        impl FlightService for AsItComes {
            type HandshakeStream = Replies<HandshakeResponse>;
            type ListFlightsStream = Replies<FlightInfo>;
            type DoGetStream = Replies<FlightData>;
            type DoPutStream = Replies<PutResult>;
            type DoExchangeStream = Replies<FlightData>;
            type DoActionStream = Replies<arrow_flight::Result>;
            type ListActionsStream = Replies<ActionType>;

            async fn do_get(&self, _: Request<Ticket>) -> Reply<Self::DoGetStream> {
                let pages = Arc::clone(&self.0.borrow());
                let pages = stream::iter(0..pages.len()).map(move |page| Ok(pages[page].clone()));
                let messages = FlightDataEncoderBuilder::new().build(pages);
                Ok(Response::new(messages.map_err(Status::from).boxed()))
            }

            $(async fn $call(&self, _: Request<$request>) -> Reply<$reply> {
                Err(Status::unimplemented(stringify!($call)))
            })*
        }
    };
}

only_do_get! {
    handshake(Streaming<HandshakeRequest>) -> Replies<HandshakeResponse>;
    list_flights(Criteria) -> Replies<FlightInfo>;
    get_flight_info(FlightDescriptor) -> FlightInfo;
    poll_flight_info(FlightDescriptor) -> PollInfo;
    get_schema(FlightDescriptor) -> SchemaResult;
    do_put(Streaming<FlightData>) -> Replies<PutResult>;
    do_exchange(Streaming<FlightData>) -> Replies<FlightData>;
    do_action(Action) -> Replies<arrow_flight::Result>;
    list_actions(Empty) -> Replies<ActionType>;
}
