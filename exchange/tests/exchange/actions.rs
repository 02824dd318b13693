//! Acknowledgements and closes, which the lanes of a connection send together.

use std::net::SocketAddr;
use std::sync::Arc;

use arrow_flight::{Action, FlightClient};
use flightx_exchange::{
    Connection, Distribution, ErrorKind, ExchangeClient, LaneState, OutputBuffer, Source,
};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::SetOnce;
use tonic::body::Body;
use tonic::transport::Channel;
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::support::*;

const LANES: usize = 32;

type Heard = Arc<Mutex<Vec<Action>>>;

/// Serves `buffer`, and notes each action. Those that `is_known` rejects are not implemented.
fn serve_listening(buffer: &OutputBuffer, is_known: fn(&str) -> bool) -> (SocketAddr, Heard) {
    let heard = Heard::default();
    let notes = Arc::clone(&heard);
    let address = serve_with(buffer, |service, listener| {
        let listening = tower::service_fn(move |request: http::Request<Body>| {
            let (server, notes) = (service.clone().into_server(), Arc::clone(&notes));
            async move {
                let (head, body) = request.into_parts();
                let bytes = body.collect().await.unwrap().to_bytes();
                if head.uri.path().ends_with("/DoAction") {
                    let action = Action::decode(&bytes[5..]).unwrap();
                    notes.lock().push(action.clone());
                    if !is_known(&action.r#type) {
                        return Ok(Status::unimplemented("no such action").into_http());
                    }
                }
                server.oneshot(http::Request::from_parts(head, Full::new(bytes))).await
            }
        });
        tokio::spawn(async move {
            let (socket, _) = listener.accept().await.unwrap();
            socket.set_nodelay(true).unwrap();
            let forever = std::future::pending();
            flightx_exchange::internal::serve_connection(socket, listening, forever).await;
        });
    });
    (address, heard)
}

fn client(connection: &Connection, name: &str, lane: usize) -> ExchangeClient {
    let source = Source::remote(connection.clone(), name, lane);
    ExchangeClient::builder(numbers(0..0).schema()).source(source).start().unwrap()
}

async fn read_all_lanes(buffer: &OutputBuffer, connection: &Connection) {
    produce(buffer, 0..100_000);
    let lanes = join_all((0..LANES).map(|lane| drain(client(connection, "x", lane)))).await;
    assert_every_row_once(lanes.into_iter().flat_map(Result::unwrap).collect(), 100_000);
    until(|| buffer.stats().buffered_bytes == 0).await;
}

fn count(heard: &Heard, kind: &str) -> usize {
    heard.lock().iter().filter(|action| action.r#type == kind).count()
}

#[tokio::test]
async fn the_lanes_of_a_connection_share_their_calls() {
    let buffer = small(hash(LANES)).build().unwrap();
    let (address, heard) = serve_listening(&buffer, |_| true);
    read_all_lanes(&buffer, &connect(address)).await;
    let (calls, pages) = (heard.lock().len() as u64, buffer.stats().pages_in);
    assert!(
        count(&heard, "lane_batch") > 0 && calls < pages / 4,
        "{calls} calls for {pages} pages"
    );
}

#[tokio::test]
async fn a_peer_that_takes_no_batches_gets_each_action_alone() {
    let buffer = small(hash(LANES)).build().unwrap();
    let (address, heard) = serve_listening(&buffer, |kind| kind != "lane_batch");
    read_all_lanes(&buffer, &connect(address)).await;
    assert!(count(&heard, "lane_batch") > 0);
    until(|| count(&heard, "close") == LANES).await;
}

#[tokio::test]
async fn a_refusal_in_a_batch_reaches_only_the_lane_that_it_is_about() {
    let (buffer, gone) = (small(hash(LANES)).build().unwrap(), small(hash(LANES)).build().unwrap());
    let mut exchange = None;
    let address = serve_with(&buffer, |service, listener| {
        service.publish("gone", gone.clone()).unwrap();
        tokio::spawn(exchange.insert(service).clone().serve(listener));
    });
    let connection = connect(address);
    let doomed = Vec::from_iter((0..LANES).map(|lane| client(&connection, "gone", lane)));
    until(|| gone.stats().lanes.iter().all(|lane| lane.readers == 1)).await;
    exchange.unwrap().withdraw("gone").unwrap();
    produce(&gone, 0..100_000);
    let doomed = join_all(doomed.into_iter().map(drain));
    let (doomed, ()) = tokio::join!(doomed, read_all_lanes(&buffer, &connection));
    assert!(doomed.into_iter().all(|rows| rows.unwrap_err().kind() == ErrorKind::NotFound));
}

#[tokio::test]
async fn a_batch_is_carried_out_in_order_up_to_its_first_error() {
    let buffer = small(Distribution::Broadcast { lanes: 3 }).build().unwrap();
    let channel = Channel::from_shared(format!("http://{}", serve(&buffer))).unwrap();
    let mut flight = FlightClient::new(channel.connect_lazy());
    let mut receipts = Vec::new();
    let mut refusal = async |body: String| {
        let answer = async {
            let answer = flight.do_action(Action::new("lane_batch", body)).await?;
            answer.map_ok(|receipt| receipts.push(receipt)).try_collect::<()>().await
        };
        Status::from(soon(answer).await.unwrap_err())
    };
    let closes = |lanes: &[usize]| {
        let close = |lane| format!(r#"{{"close": {{"name": "x", "partition": {lane}}}}}"#);
        format!("[{}]", Vec::from_iter(lanes.iter().map(close)).join(","))
    };
    assert_eq!(refusal(closes(&[0, 7, 2])).await.code(), Code::OutOfRange);
    assert!(refusal(closes(&[1; 30_000])).await.message().contains("at most 1 MiB"));
    assert!(
        refusal(r#"[{"open": {}}]"#.into()).await.message().contains("'lane_batch' is garbled")
    );
    assert_eq!(receipts, [r#"{"done":1}"#]);
    let states = Vec::from_iter(buffer.stats().lanes.iter().map(|lane| lane.state));
    assert_eq!(states, [LaneState::Left, LaneState::Waiting, LaneState::Waiting]);
}

#[tokio::test]
async fn a_lane_is_closed_unless_its_buffer_has_been_released() {
    for is_released in [true, false] {
        let buffer = small(Distribution::Broadcast { lanes: 2 }).build().unwrap();
        let (address, heard) = serve_listening(&buffer, |_| true);
        let (connection, released) =
            (connect(address), Arc::new(SetOnce::new_with(is_released.then_some(()))));
        let source = Source::remote(connection.clone(), "x", 0);
        let source = flightx_exchange::internal::until_released(source, released);
        let first = ExchangeClient::builder(buffer.schema().clone()).source(source).start();
        buffer.writer().unwrap().finish().unwrap();
        assert_eq!(soon(first.unwrap().count()).await, 0);
        assert_eq!(soon(client(&connection, "x", 1).count()).await, 0);
        let bodies = || Vec::from_iter(heard.lock().iter().flat_map(|action| action.body.clone()));
        let closed = |lane| String::from_utf8(bodies()).unwrap().contains(&format!(":{lane}}}"));
        until(|| closed(1) && closed(0) != is_released).await;
    }
}
