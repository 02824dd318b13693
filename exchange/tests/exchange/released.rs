//! Pins the public API of `flightx-exchange` 0.1.0 as a program of that time uses it: signatures,
//! fields, variants, trait impls, defaults, status codes and the hash. This file is never edited. If
//! it stops compiling or passing, the change has broken such a program, and the change must give way.
//! It shares no code with the other tests.

#![allow(deprecated)]

use std::convert::Infallible;
use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Decimal128Array, Float64Array, Int64Array,
    IntervalDayTimeArray, IntervalMonthDayNanoArray, ListArray, RecordBatch, StringArray,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, IntervalDayTime, IntervalMonthDayNano, SchemaRef};
use arrow::error::ArrowError;
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::{FlightClient, FlightDescriptor, Ticket};
use flightx_exchange::{
    BufferBuilder, BufferStats, ClientBuilder, Compression, Connection, DirectPages, Distribution,
    Error, ErrorKind, ExchangeClient, ExchangeService, FillHistogram, Flow, LaneState, LaneStats,
    MAX_LANES, MAX_MESSAGE_BYTES, MemoryPool, OutputBuffer, Reader, Result, Source, SpillStore,
    Writer, tuned_endpoint, tuned_server,
};
use futures::{FutureExt, Stream, TryStreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic::{Code, Request, Status};
use tower::layer::util::{Identity, Stack};
use tower::{Layer, Service};

/// Compiles only if the type has these traits, and those that every type of the crate has.
macro_rules! implements {
    ($type:ty: $($bounds:tt)*) => {
        const _: () = {
            const fn check<T: Debug + Send + Sync + Unpin + 'static + $($bounds)*>() {}
            check::<$type>()
        };
    };
}

type Routes = FlightServiceServer<ExchangeService>;
type Call = http::Request<tonic::body::Body>;
type Answer = http::Response<tonic::body::Body>;
type Pool = Arc<dyn MemoryPool>;

implements!(BufferBuilder: Clone);
implements!(BufferStats: Clone);
implements!(ClientBuilder: Clone);
implements!(Compression: Copy + Default + Eq + Display + FromStr<Err = Error>);
implements!(Compression: Serialize + DeserializeOwned);
implements!(Connection: Clone);
implements!(DirectPages: Copy + Default + Layer<Routes, Service = DirectPages<Routes>>);
implements!(DirectPages<Routes>: Clone + Service<Call, Response = Answer, Error = Infallible>);
implements!(Distribution: Clone + Eq);
implements!(Error: Clone + Eq + std::error::Error + From<ArrowError> + Into<Status>);
implements!(ErrorKind: Copy + Eq);
implements!(ExchangeClient: Clone + Stream<Item = Result<RecordBatch>>);
implements!(ExchangeService: Clone + Default + FlightService);
implements!(FillHistogram: Clone + Default + Eq + Serialize + DeserializeOwned);
implements!(Flow: Copy + Eq);
implements!(LaneState: Copy + Default + Eq);
implements!(LaneStats: Clone + Default);
implements!(OutputBuffer: Clone);
implements!(Pool: Clone);
implements!(Reader: Stream<Item = Result<RecordBatch>>);
implements!(Source: Clone);
implements!(SpillStore: Clone);
implements!(Writer: Sized);

const _: Result<()> = std::result::Result::<(), Error>::Ok(());

const _: fn(&Distribution) -> usize = Distribution::lanes;
const _: fn(SchemaRef, Distribution) -> BufferBuilder = OutputBuffer::builder;
const _: fn(&OutputBuffer) -> &SchemaRef = OutputBuffer::schema;
const _: fn(&OutputBuffer) -> &Distribution = OutputBuffer::distribution;
const _: fn(&OutputBuffer) -> Result<Writer> = OutputBuffer::writer;
const _: fn(&OutputBuffer, usize) -> Result<Reader> = OutputBuffer::reader;
const _: fn(&OutputBuffer, usize) -> Result<()> = OutputBuffer::close_lane;
const _: fn(&OutputBuffer, Error) = OutputBuffer::fail;
const _: fn(&OutputBuffer) -> BufferStats = OutputBuffer::stats;
const _: fn(BufferBuilder, usize) -> BufferBuilder = BufferBuilder::limit_bytes;
const _: fn(BufferBuilder, usize) -> BufferBuilder = BufferBuilder::page_bytes;
const _: fn(BufferBuilder, usize) -> BufferBuilder = BufferBuilder::page_rows;
const _: fn(BufferBuilder, usize) -> BufferBuilder = BufferBuilder::writers;
const _: fn(BufferBuilder) -> BufferBuilder = BufferBuilder::local;
const _: fn(BufferBuilder, Pool) -> BufferBuilder = BufferBuilder::memory_pool;
const _: fn(BufferBuilder, SpillStore, Duration) -> BufferBuilder = BufferBuilder::spill;
const _: fn(BufferBuilder, SpillStore) -> BufferBuilder = BufferBuilder::retain;
const _: fn(BufferBuilder) -> Result<OutputBuffer> = BufferBuilder::build;
const _: fn(Writer) -> Result<()> = Writer::finish;
const _: fn(&mut FillHistogram, &FillHistogram) = FillHistogram::merge;
const _: fn(&FillHistogram, f64) -> f64 = FillHistogram::quantile;
const _: fn(String, u64) -> SpillStore = SpillStore::new;
const _: fn(&SpillStore) -> u64 = SpillStore::used_bytes;

const _: fn(OutputBuffer, usize) -> Source = Source::local;
const _: fn(Connection, String, usize) -> Source = Source::remote;
const _: fn(SchemaRef) -> ClientBuilder = ExchangeClient::builder;
const _: fn(&ExchangeClient) -> usize = ExchangeClient::peak_bytes;
const _: fn(ClientBuilder, Source) -> ClientBuilder = ClientBuilder::source;
const _: fn(ClientBuilder, usize) -> ClientBuilder = ClientBuilder::limit_bytes;
const _: fn(ClientBuilder, Compression) -> ClientBuilder = ClientBuilder::compression;
const _: fn(ClientBuilder, Duration) -> ClientBuilder = ClientBuilder::resume_timeout;
const _: fn(ClientBuilder, Pool) -> ClientBuilder = ClientBuilder::memory_pool;
const _: fn(ClientBuilder) -> Result<ExchangeClient> = ClientBuilder::start;

const _: fn() -> ExchangeService = ExchangeService::new;
const _: fn(ExchangeService) -> Routes = ExchangeService::into_server;
const _: fn(&ExchangeService, String, OutputBuffer) -> Result<()> = ExchangeService::publish;
const _: fn(&ExchangeService, &str) -> Option<OutputBuffer> = ExchangeService::withdraw;
const _: fn(&ExchangeService, &str) -> Result<OutputBuffer> = ExchangeService::buffer;
const _: fn(&str) -> Result<Connection> = Connection::to;
const _: fn(String, Endpoint) -> Result<Connection> = Connection::new;
const _: fn(Connection, &str) -> Result<Connection> = Connection::with_token;
const _: fn(Endpoint) -> Endpoint = tuned_endpoint;
const _: fn() -> Server<Stack<DirectPages, Identity>> = tuned_server;
const _: fn(ErrorKind, String) -> Error = Error::new;
const _: fn(&Error) -> ErrorKind = Error::kind;

/// `Flow` is exhaustive, so a new variant would break this match.
const _: fn(Flow) -> u8 = |flow| match flow {
    Flow::Wanted => 1,
    Flow::Unwanted => 0,
};

/// Compiles only if `future` yields a `T` and may move between threads. Only a hang times out.
async fn sendable<T>(future: impl Future<Output = T> + Send) -> T {
    tokio::time::timeout(Duration::from_secs(180), future).await.expect("it hangs")
}

fn numbers(count: i64) -> RecordBatch {
    let column: ArrayRef = Arc::new(Int64Array::from_iter_values(0..count));
    RecordBatch::try_from_iter([("n", column)]).unwrap()
}

fn builder(distribution: Distribution) -> BufferBuilder {
    OutputBuffer::builder(numbers(0).schema(), distribution)
}

fn by_key(lanes: usize) -> Distribution {
    Distribution::Hash { keys: vec![0], lanes }
}

async fn fill(buffer: &OutputBuffer, batch: RecordBatch) {
    let mut writer = buffer.writer().unwrap();
    assert_eq!(sendable::<Result<Flow>>(writer.write(batch)).await, Ok(Flow::Wanted));
    writer.finish().unwrap();
}

async fn filled(builder: BufferBuilder, count: i64) -> OutputBuffer {
    let buffer = builder.build().unwrap();
    fill(&buffer, numbers(count)).await;
    buffer
}

async fn read<E: Send>(
    pages: impl Stream<Item = std::result::Result<RecordBatch, E>> + Send,
) -> std::result::Result<Vec<i64>, E> {
    let pages: Vec<RecordBatch> = sendable(pages.try_collect()).await?;
    let values = |page: &RecordBatch| page.column(0).as_primitive::<Int64Type>().values().to_vec();
    Ok(pages.iter().flat_map(values).collect())
}

async fn lane(buffer: &OutputBuffer, lane: usize) -> Vec<i64> {
    read(buffer.reader(lane).unwrap()).await.unwrap()
}

async fn pull(source: Source) -> Result<Vec<i64>> {
    read(ExchangeClient::builder(numbers(0).schema()).source(source).start()?).await
}

fn up_to(count: i64) -> Vec<i64> {
    (0..count).collect()
}

fn sorted(mut values: Vec<i64>) -> Vec<i64> {
    values.sort_unstable();
    values
}

/// Returns the `HOST:PORT`.
async fn serve(service: &ExchangeService) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let _serving: JoinHandle<Infallible> = tokio::spawn(service.clone().serve(listener));
    address
}

/// A pool with only the methods that the trait required.
#[derive(Debug)]
struct Counted {
    limit: usize,
    used: AtomicUsize,
}

impl MemoryPool for Counted {
    fn try_grow(&self, bytes: usize) -> bool {
        let fits = self.used.fetch_add(bytes, SeqCst) + bytes <= self.limit;
        if !fits {
            self.shrink(bytes);
        }
        fits
    }

    fn shrink(&self, bytes: usize) {
        self.used.fetch_sub(bytes, SeqCst);
    }
}

#[test]
fn limits_do_not_shrink() {
    for (limit, released) in [(MAX_LANES, 4096_usize), (MAX_MESSAGE_BYTES, 256 << 20)] {
        assert!(limit >= released, "{limit} is below {released}");
    }
}

#[test]
fn compressions_keep_their_names() {
    assert_eq!(Compression::default(), Compression::Auto);
    for (compression, name) in [
        (Compression::Auto, "auto"),
        (Compression::None, "none"),
        (Compression::Lz4, "lz4"),
        (Compression::Zstd, "zstd"),
    ] {
        assert_eq!(compression.to_string(), name);
        assert_eq!(name.parse::<Compression>(), Ok(compression));
        assert_eq!(name.to_uppercase().parse::<Compression>(), Ok(compression));
        assert_eq!(serde_json::to_value(compression).unwrap(), name);
        assert_eq!(serde_json::from_value::<Compression>(name.into()).unwrap(), compression);
    }
    assert_eq!("tight".parse::<Compression>().unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn error_kinds_keep_their_status_codes() {
    for (kind, code) in [
        (ErrorKind::Invalid, Code::InvalidArgument),
        (ErrorKind::NotFound, Code::NotFound),
        (ErrorKind::OutOfRange, Code::OutOfRange),
        (ErrorKind::Conflict, Code::FailedPrecondition),
        (ErrorKind::Exhausted, Code::ResourceExhausted),
        (ErrorKind::Unavailable, Code::Unavailable),
        (ErrorKind::Cancelled, Code::Aborted),
        (ErrorKind::Failed, Code::Aborted),
    ] {
        let error = Error::new(kind, "the cause");
        assert_eq!((error.kind(), error.to_string().as_str()), (kind, "the cause"));
        let status = Status::from(error);
        assert_eq!((status.code(), status.message()), (code, "the cause"));
        let verdict = status.metadata().get("flightx-verdict").unwrap();
        assert_eq!(verdict == "cancelled", kind == ErrorKind::Cancelled);
    }
    assert_eq!(Error::from(ArrowError::DivideByZero).kind(), ErrorKind::Invalid);
}

#[test]
fn a_fill_histogram_is_stored_as_nanoseconds_per_percent() {
    let mut fill: FillHistogram = serde_json::from_str("[10, 0, 0, 0, 30]").unwrap();
    assert_eq!((fill.quantile(0.25), fill.quantile(0.5)), (0.0, 0.04));
    fill.merge(&serde_json::from_str("[0, 100]").unwrap());
    assert_eq!(fill.quantile(0.5), 0.01);
    assert_eq!(serde_json::to_string(&fill).unwrap(), "[10,100,0,0,30]");
    assert_eq!(FillHistogram::default().quantile(0.5), 0.0);
}

#[tokio::test]
async fn each_distribution_sends_rows_where_it_did() {
    let single = filled(builder(Distribution::Single).page_rows(7), 100).await;
    assert_eq!((single.schema(), single.distribution().lanes()), (&numbers(0).schema(), 1));
    let pages: Vec<RecordBatch> = single.reader(0).unwrap().try_collect().await.unwrap();
    assert!(pages.iter().all(|page| page.num_rows() <= 7));
    assert_eq!(
        read(futures::stream::iter(pages.into_iter().map(Result::Ok))).await,
        Ok(up_to(100))
    );

    let broadcast = filled(builder(Distribution::Broadcast { lanes: 2 }), 100).await;
    assert_eq!(broadcast.stats().rows_in, 100);
    assert_eq!([lane(&broadcast, 0).await, lane(&broadcast, 1).await], [up_to(100), up_to(100)]);

    for distribution in [by_key(2), Distribution::RoundRobin { lanes: 2 }] {
        let buffer = filled(builder(distribution.clone()).page_rows(7), 100).await;
        assert_eq!((buffer.distribution(), distribution.lanes()), (&distribution, 2));
        let lanes = [lane(&buffer, 0).await, lane(&buffer, 1).await];
        assert!(lanes.iter().all(|lane| lane.is_sorted()));
        assert_eq!(sorted(lanes.concat()), up_to(100));
    }
}

#[tokio::test]
async fn stats_keep_their_fields() {
    let buffer = filled(builder(Distribution::Single), 100).await;
    let stats = buffer.stats();
    let _: (&FillHistogram, Duration) = (&stats.fill, stats.since_write);
    let (lanes, error): (Vec<LaneStats>, Option<Error>) = (stats.lanes, stats.error);
    assert_eq!((lanes.len(), error), (1, None));
    assert_eq!((stats.limit_bytes, stats.rows_in), (32_usize << 20, 100_u64));
    assert_eq!((stats.backpressured, stats.sealed), (false, true));
    assert!(stats.peak_bytes >= stats.buffered_bytes && stats.buffered_bytes >= 800_usize);
    assert!(stats.pages_in > 0_u64 && stats.bytes_in >= 800_u64);

    let waiting = &lanes[0];
    let _: Duration = waiting.idle;
    assert_eq!((waiting.state, LaneState::default()), (LaneState::Waiting, LaneState::Waiting));
    assert_eq!((waiting.readers, waiting.rows_in, waiting.rows_out), (0_usize, 100_u64, 0_u64));
    assert_eq!((waiting.pages_in, waiting.bytes_in), (stats.pages_in, stats.bytes_in));
    assert_eq!((waiting.network_bytes, waiting.spilled_bytes), (0_u64, 0_u64));
    assert!(waiting.buffered_bytes >= 800_usize);

    let now = || buffer.stats().lanes.remove(0);
    let reader = buffer.reader(0).unwrap();
    assert_eq!((now().state, now().readers), (LaneState::Flowing, 1));
    assert_eq!(read(reader).await, Ok(up_to(100)));
    assert_eq!((now().state, now().rows_out, now().buffered_bytes), (LaneState::Finished, 100, 0));
}

#[tokio::test]
async fn a_full_buffer_suspends_its_writer() {
    let small = builder(Distribution::Single).limit_bytes(16 << 10).page_bytes(4 << 10);
    let buffer = small.build().unwrap();
    let mut writing = Box::pin(fill(&buffer, numbers(100_000)));
    while !buffer.stats().backpressured {
        assert_eq!(writing.as_mut().now_or_never(), None);
        tokio::task::yield_now().await;
    }
    assert_eq!(buffer.stats().lanes[0].state, LaneState::Backpressured);
    assert_eq!(tokio::join!(writing, lane(&buffer, 0)).1, up_to(100_000));
    assert!(buffer.stats().peak_bytes <= (16 + 4) << 10);
}

#[tokio::test]
async fn the_data_ends_when_every_writer_has_finished() {
    let buffer = filled(builder(Distribution::Single).writers(2), 2).await;
    assert!(!buffer.stats().sealed);
    fill(&buffer, numbers(1)).await;
    assert_eq!(sorted(lane(&buffer, 0).await), [0, 0, 1]);
    assert_eq!(buffer.writer().unwrap_err().kind(), ErrorKind::Conflict);
}

#[tokio::test]
async fn rows_are_unwanted_once_every_lane_is_closed() {
    let buffer = builder(by_key(2)).build().unwrap();
    let mut writer = buffer.writer().unwrap();
    buffer.close_lane(0).unwrap();
    assert_eq!(buffer.unwanted().now_or_never(), None);
    drop(buffer.reader(1).unwrap());
    sendable::<()>(buffer.unwanted()).await;
    assert_eq!(writer.write(numbers(100)).await, Ok(Flow::Unwanted));
    assert_eq!(buffer.stats().lanes[1].state, LaneState::Left);
}

#[tokio::test]
async fn a_failure_reaches_readers_and_writers() {
    let buffer = builder(Distribution::Single).build().unwrap();
    let (mut writer, reader) = (buffer.writer().unwrap(), buffer.reader(0).unwrap());
    let first = Error::new(ErrorKind::Cancelled, "first");
    buffer.fail(first.clone());
    buffer.fail(Error::new(ErrorKind::Failed, "second"));
    assert_eq!(buffer.stats().lanes[0].state, LaneState::Failed);
    assert_eq!(read(reader).await, Err(first.clone()));
    assert_eq!(writer.write(numbers(1)).await, Err(first.clone()));
    assert_eq!(buffer.stats().error, Some(first));

    let buffer = builder(Distribution::Single).build().unwrap();
    let reader = buffer.reader(0).unwrap();
    drop(buffer.writer().unwrap());
    assert_eq!(read(reader).await.unwrap_err().kind(), ErrorKind::Failed);
}

#[tokio::test]
async fn mistakes_keep_their_kinds() {
    let no_such_key = Distribution::Hash { keys: vec![1], lanes: 2 };
    for wrong in [builder(by_key(0)), builder(by_key(MAX_LANES + 1)), builder(no_such_key)] {
        assert_eq!(wrong.build().unwrap_err().kind(), ErrorKind::Invalid);
    }
    let buffer = builder(Distribution::Single).build().unwrap();
    let _reader = buffer.reader(0).unwrap();
    assert_eq!(buffer.reader(0).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(buffer.reader(1).unwrap_err().kind(), ErrorKind::OutOfRange);
    assert_eq!(Connection::to("not a URL").unwrap_err().kind(), ErrorKind::Invalid);

    let service = ExchangeService::default();
    service.publish("b", buffer.clone()).unwrap();
    assert_eq!(service.publish("b", buffer).unwrap_err().kind(), ErrorKind::Conflict);
    assert!(service.buffer("b").is_ok() && service.withdraw("b").is_some());
    assert!(service.withdraw("b").is_none());
    assert_eq!(service.buffer("b").unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn pages_are_charged_to_the_pool() {
    let pool = |limit| Arc::new(Counted { limit, used: AtomicUsize::new(0) });
    let ample = pool(64 << 20);
    let buffer = filled(builder(Distribution::Single).memory_pool(ample.clone()), 1000).await;
    assert!(ample.used.load(SeqCst) >= 8000);
    drop(buffer);
    assert_eq!(ample.used.load(SeqCst), 0);
    let refused = builder(Distribution::Single).memory_pool(pool(0)).build();
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Exhausted);
}

#[tokio::test]
async fn a_retained_lane_can_be_read_again() {
    let folder = tempfile::tempdir().unwrap();
    let store = SpillStore::new(folder.path(), 1 << 30);
    let small = builder(Distribution::Single).limit_bytes(16 << 10);
    let buffer = filled(small.retain(store.clone()), 20_000).await;
    assert_eq!([lane(&buffer, 0).await, lane(&buffer, 0).await], [up_to(20_000), up_to(20_000)]);
    assert!(store.used_bytes() > 0);
}

#[tokio::test]
async fn with_a_spill_store_lanes_can_be_read_in_turn() {
    let folder = tempfile::tempdir().unwrap();
    let (store, stall) = (SpillStore::new(folder.path(), 1 << 30), Duration::from_millis(10));
    let buffer = builder(by_key(2)).limit_bytes(16 << 10).spill(store, stall).build().unwrap();
    let ((), first) = tokio::join!(fill(&buffer, numbers(20_000)), lane(&buffer, 0));
    assert_eq!(buffer.stats().lanes[1].state, LaneState::Spilling);
    assert_eq!(sorted([first, lane(&buffer, 1).await].concat()), up_to(20_000));
}

#[tokio::test]
async fn a_client_joins_local_and_remote_sources() {
    let service = ExchangeService::new();
    let connection = Connection::to(&format!("grpc://{}", serve(&service).await)).unwrap();
    for compression in [Compression::Auto, Compression::None, Compression::Lz4, Compression::Zstd] {
        let name = format!("any/name?{compression}");
        service.publish(&name, filled(builder(Distribution::Single), 1000).await).unwrap();
        let mut client = ExchangeClient::builder(numbers(0).schema())
            .source(Source::local(filled(builder(Distribution::Single), 10).await, 0))
            .source(Source::remote(connection.clone(), name.as_str(), 0))
            .limit_bytes(1 << 20)
            .compression(compression)
            .resume_timeout(Duration::from_secs(60))
            .memory_pool(Arc::new(Counted { limit: 64 << 20, used: AtomicUsize::new(0) }))
            .start()
            .unwrap();
        let values = read(&mut client).await.unwrap();
        assert_eq!(sorted(values), sorted([up_to(10), up_to(1000)].concat()));
        assert!(client.peak_bytes() > 0);
    }
}

#[tokio::test]
async fn errors_keep_their_kind_and_message_on_the_wire() {
    let service = ExchangeService::new();
    let connection = Connection::to(&format!("grpc+tcp://{}", serve(&service).await)).unwrap();
    for kind in [ErrorKind::Exhausted, ErrorKind::Cancelled, ErrorKind::Failed] {
        let (name, buffer) = (format!("{kind:?}"), builder(Distribution::Single).build().unwrap());
        buffer.fail(Error::new(kind, "the cause"));
        service.publish(&name, buffer).unwrap();
        let error = pull(Source::remote(connection.clone(), name, 0)).await.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains("the cause"), "{error:?}");
    }
    let error = pull(Source::remote(connection, "missing", 0)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn the_service_mounts_in_tonic_behind_a_bearer_token() {
    let service = ExchangeService::new();
    service.publish("b", filled(builder(Distribution::Single), 100).await).unwrap();
    let check = |request: Request<()>| match request.metadata().get("authorization") {
        Some(header) if header == "Bearer sesame" => Ok(request),
        _ => Err(Status::unauthenticated("no token")),
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = Endpoint::from_shared(format!("http://{}", listener.local_addr().unwrap()));
    let router = tuned_server().add_service(FlightServiceServer::with_interceptor(service, check));
    tokio::spawn(router.serve_with_incoming(TcpIncoming::from(listener)));

    let stranger = Connection::new("peer", tuned_endpoint(endpoint.unwrap())).unwrap();
    assert!(pull(Source::remote(stranger.clone(), "b", 0)).await.is_err());
    let guest = stranger.with_token("sesame").unwrap();
    assert_eq!(pull(Source::remote(guest, "b", 0)).await, Ok(up_to(100)));
}

#[tokio::test]
async fn any_flight_client_finds_and_reads_a_buffer() {
    let service = ExchangeService::new();
    let buffer = filled(builder(Distribution::Broadcast { lanes: 2 }), 100).await;
    service.publish("orders", buffer).unwrap();
    let endpoint = Endpoint::from_shared(format!("http://{}", serve(&service).await)).unwrap();
    let mut client = FlightClient::new(endpoint.connect().await.unwrap());

    let path = FlightDescriptor::new_path(vec!["orders".to_owned()]);
    assert_eq!(client.get_schema(path.clone()).await.unwrap().field(0).name(), "n");
    let info = client.get_flight_info(path.clone()).await.unwrap();
    let tickets: Vec<_> = info.endpoint.into_iter().filter_map(|it| it.ticket).collect();
    assert_eq!(tickets, [Ticket::new("orders/0"), Ticket::new("orders/1")]);
    let flights: Vec<_> = client.list_flights("").await.unwrap().try_collect().await.unwrap();
    assert_eq!(Vec::from_iter(flights.into_iter().map(|it| it.flight_descriptor)), [Some(path)]);
    let actions: Vec<_> = client.list_actions().await.unwrap().try_collect().await.unwrap();
    for name in ["acknowledge", "close", "lane_batch"] {
        assert!(actions.iter().any(|action| action.r#type == name), "{name}");
    }
    let pages = client.do_get(Ticket::new("orders/1")).await.unwrap();
    assert_eq!(read(pages).await.unwrap(), up_to(100));
}

/// Checks the lane that one row of `keys` takes, by each half of `hash`.
async fn assert_hash(keys: &[ArrayRef], hash: u64) {
    let named = keys.iter().enumerate().map(|(at, key)| (at.to_string(), Arc::clone(key), true));
    let row = RecordBatch::try_from_iter_with_nullable(named).unwrap();
    for lanes in [10, 4093] {
        let distribution = Distribution::Hash { keys: (0..keys.len()).collect(), lanes };
        let remote = OutputBuffer::builder(row.schema(), distribution);
        for (builder, half) in [(remote.clone().local(), hash & 0xffff_ffff), (remote, hash >> 32)]
        {
            let buffer = builder.build().unwrap();
            fill(&buffer, row.clone()).await;
            let taken = buffer.stats().lanes.iter().position(|lane| lane.rows_in == 1);
            assert_eq!(taken, Some(((half * lanes as u64) >> 32) as usize), "{keys:?}");
        }
    }
}

fn int(value: impl Into<Option<i64>>) -> ArrayRef {
    Arc::new(Int64Array::from(vec![value.into()]))
}

fn float(value: f64) -> ArrayRef {
    Arc::new(Float64Array::from(vec![value]))
}

fn text(value: &str) -> ArrayRef {
    Arc::new(StringArray::from(vec![value]))
}

#[tokio::test]
async fn the_hash_keeps_its_values() {
    let list = ListArray::from_iter_primitive::<Int64Type, _, _>([Some([Some(1), None])]);
    let day_time = IntervalDayTimeArray::from(vec![IntervalDayTime::new(1, 2)]);
    let month_day_nano = IntervalMonthDayNanoArray::from(vec![IntervalMonthDayNano::new(1, 2, 3)]);
    let vectors: [(ArrayRef, u64); 18] = [
        (int(None), 0x1630_6816_6eb8_e0be),
        (int(0), 0x489d_8cec_6e5c_4948),
        (int(1), 0xddcb_6f27_280c_9604),
        (int(-1), 0x5051_67fe_486e_14ca),
        (int(1_i64 << 40), 0x4d98_9014_298f_b9b3),
        (Arc::new(BooleanArray::from(vec![true])), 0xddcb_6f27_280c_9604),
        (float(1.5), 0x93f8_b1b8_54ad_8749),
        (float(f64::NAN), 0x83fa_05a7_3ea4_8d22),
        (Arc::new(Decimal128Array::from(vec![1 << 64])), 0x2e86_4ea5_48ef_6cb2),
        (Arc::new(day_time), 0xb794_b212_5a71_ff6a),
        (Arc::new(month_day_nano), 0x95a0_eda5_b565_f5ea),
        (text(""), 0xa784_6a67_b9db_4957),
        (text("abc"), 0x7164_1ae3_9d44_8b67),
        (text("Arrow"), 0xc245_218c_0e4f_8207),
        (text("columnar"), 0x11b6_63d4_dc6f_7ada),
        (text("sixteen bytes ok"), 0x1254_a0b1_cd9e_eae7),
        (text("a string longer than one block"), 0x3180_34e9_f685_b32f),
        (Arc::new(list), 0x33c7_6965_13bd_7f49),
    ];
    for (key, hash) in vectors {
        assert_hash(&[key], hash).await;
    }
    assert_hash(&[int(1), text("abc"), int(None)], 0xe30f_3f00_7122_9b53).await;
}

#[tokio::test]
async fn encodings_of_a_value_hash_alike() {
    let coded = DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8));
    for (key, data_type, hash) in [
        (int(-1), DataType::Int8, 0x5051_67fe_486e_14ca),
        (int(1), DataType::UInt16, 0xddcb_6f27_280c_9604),
        (int(1), DataType::Decimal256(40, 0), 0xddcb_6f27_280c_9604),
        (int(None), DataType::Utf8, 0x1630_6816_6eb8_e0be),
        (float(1.5), DataType::Float32, 0x93f8_b1b8_54ad_8749),
        (float(-0.0), DataType::Float64, 0x489d_8cec_6e5c_4948),
        (text("abc"), DataType::LargeUtf8, 0x7164_1ae3_9d44_8b67),
        (text("abc"), DataType::Utf8View, 0x7164_1ae3_9d44_8b67),
        (text("abc"), DataType::Binary, 0x7164_1ae3_9d44_8b67),
        (text("abc"), coded, 0x7164_1ae3_9d44_8b67),
    ] {
        assert_hash(&[cast(&key, &data_type).unwrap()], hash).await;
    }
}
