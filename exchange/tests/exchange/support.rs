//! Pages, servers and a faulty network for the tests.

use std::future::Future;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::Int64Type;
use arrow_flight::{FlightClient, Ticket};
use flightx_exchange::{
    BufferBuilder, Connection, Distribution, ExchangeService, MemoryPool, OutputBuffer, Result,
};
use futures::{Stream, TryStreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinHandle;
use tonic::transport::Channel;

pub fn numbers(range: Range<i64>) -> RecordBatch {
    let values: ArrayRef = Arc::new(Int64Array::from_iter_values(range));
    RecordBatch::try_from_iter([("n", values)]).unwrap()
}

pub fn values(pages: &[RecordBatch]) -> Vec<i64> {
    let column = |page: &RecordBatch| page.column(0).as_primitive::<Int64Type>().values().to_vec();
    pages.iter().flat_map(column).collect()
}

pub fn hash(lanes: usize) -> Distribution {
    Distribution::Hash { keys: vec![0], lanes }
}

/// A buffer of 64 KiB for [`numbers`].
pub fn small(distribution: Distribution) -> BufferBuilder {
    let builder = OutputBuffer::builder(numbers(0..0).schema(), distribution);
    builder.limit_bytes(64 << 10).page_bytes(8 << 10)
}

pub fn produce(buffer: &OutputBuffer, rows: Range<i64>) -> JoinHandle<Result<()>> {
    let mut writer = buffer.writer().unwrap();
    tokio::spawn(async move {
        for from in rows.clone().step_by(1000) {
            writer.write(numbers(from..rows.end.min(from + 1000))).await?;
        }
        writer.finish()
    })
}

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(120), future).await.expect("this hangs")
}

pub async fn until(condition: impl Fn() -> bool) {
    soon(async {
        while !condition() {
            tokio::task::yield_now().await;
        }
    })
    .await;
}

pub async fn drain(pages: impl Stream<Item = Result<RecordBatch>>) -> Result<Vec<i64>> {
    Ok(values(&soon(pages.try_collect::<Vec<_>>()).await?))
}

pub fn assert_every_row_once(mut found: Vec<i64>, rows: i64) {
    found.sort_unstable();
    assert_eq!(found.len() as i64, rows);
    assert!(found.into_iter().eq(0..rows));
}

/// Publishes `buffer` as `x` on a port of its own.
pub fn serve(buffer: &OutputBuffer) -> SocketAddr {
    serve_with(buffer, |service, listener| drop(tokio::spawn(service.serve(listener))))
}

pub fn serve_with(
    buffer: &OutputBuffer,
    start: impl FnOnce(ExchangeService, TcpListener),
) -> SocketAddr {
    let service = ExchangeService::new();
    service.publish("x", buffer.clone()).unwrap();
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    start(service, socket.listen(128).unwrap());
    address
}

pub fn connect(address: SocketAddr) -> Connection {
    Connection::to(&format!("grpc://{address}")).unwrap()
}

/// Reads with arrow-flight's own client and its default limits, as an outsider would.
pub async fn read_plain(
    address: SocketAddr,
    ticket: &str,
) -> arrow_flight::error::Result<Vec<RecordBatch>> {
    let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy();
    let stream = FlightClient::new(channel).do_get(Ticket::new(ticket.to_owned())).await?;
    soon(stream.try_collect()).await
}

/// Forwards to `server`, and cuts each connection after `budget()` bytes have come back. Returns
/// its address and the count of cuts.
pub async fn cutting_proxy(
    server: SocketAddr,
    mut budget: impl FnMut() -> u64 + Send + 'static,
) -> (SocketAddr, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, cuts) = (listener.local_addr().unwrap(), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&cuts);
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let (budget, cuts) = (budget(), Arc::clone(&counted));
            tokio::spawn(async move {
                let mut server = TcpStream::connect(server).await.unwrap();
                [&client, &server].iter().for_each(|socket| socket.set_nodelay(true).unwrap());
                let ((mut asked, mut answer), (answered, mut ask)) =
                    (client.split(), server.split());
                let mut answered = answered.take(budget);
                tokio::select! {
                    _ = tokio::io::copy(&mut asked, &mut ask) => {}
                    _ = tokio::io::copy(&mut answered, &mut answer) => { cuts.fetch_add(1, SeqCst); }
                }
                let _ = answer.shutdown().await;
            });
        }
    });
    (address, cuts)
}

#[derive(Debug)]
pub struct Pool {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
}

impl Pool {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self { limit_bytes, used_bytes: AtomicUsize::new(0) })
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(SeqCst)
    }
}

impl MemoryPool for Pool {
    fn try_grow(&self, bytes: usize) -> bool {
        let within = |used: usize| Some(used + bytes).filter(|total| *total <= self.limit_bytes);
        self.used_bytes.fetch_update(SeqCst, SeqCst, within).is_ok()
    }

    fn shrink(&self, bytes: usize) {
        self.used_bytes.fetch_sub(bytes, SeqCst);
    }
}
