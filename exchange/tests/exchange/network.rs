//! The service and the client over real sockets.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arrow_flight::error::FlightError;
use flightx_exchange::{
    Distribution, Error, ErrorKind, ExchangeClient, LaneState, OutputBuffer, Source, tuned_server,
};
use futures::StreamExt;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tonic::Code;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use crate::support::*;

fn client(source: Source) -> flightx_exchange::ClientBuilder {
    ExchangeClient::builder(numbers(0..0).schema()).source(source).limit_bytes(32 << 10)
}

fn remote(buffer: &OutputBuffer, lane: usize) -> Source {
    Source::remote(connect(serve(buffer)), "x", lane)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_connection_cut_anywhere_resumes_exactly() {
    for seed in 0..4 {
        let buffer = small(Distribution::Single).build().unwrap();
        let mut rng = StdRng::seed_from_u64(seed);
        let (proxy, cuts) =
            cutting_proxy(serve(&buffer), move || rng.random_range(0..40_000)).await;
        let producer = produce(&buffer, 0..60_000);
        let rows = drain(client(Source::remote(connect(proxy), "x", 0)).start().unwrap()).await;
        assert!(rows.unwrap().into_iter().eq(0..60_000));
        producer.await.unwrap().unwrap();
        assert!(cuts.load(SeqCst) > 10);
        until(|| buffer.stats().buffered_bytes == 0).await;
    }
}

#[tokio::test]
async fn a_cut_after_each_page_in_turn_resumes_exactly() {
    for page in 0..=10 {
        let buffer = small(Distribution::Single).limit_bytes(1 << 20).build().unwrap();
        let mut budgets = [1000 + page * 8200].into_iter();
        let budget = move || budgets.next().unwrap_or(u64::MAX);
        let (proxy, cuts) = cutting_proxy(serve(&buffer), budget).await;
        produce(&buffer, 0..11_000);
        let rows = drain(client(Source::remote(connect(proxy), "x", 0)).start().unwrap()).await;
        assert!(rows.unwrap().into_iter().eq(0..11_000));
        assert_eq!(cuts.load(SeqCst), 1);
    }
}

#[tokio::test]
async fn a_client_that_is_not_read_suspends_its_producers_within_both_bounds() {
    let buffers = [(); 2].map(|()| small(Distribution::Single).build().unwrap());
    let _producers = [produce(&buffers[0], 0..100_000), produce(&buffers[1], 100_000..200_000)];
    let pool = Pool::new(1 << 20);
    let builder = client(remote(&buffers[0], 0)).source(Source::local(buffers[1].clone(), 0));
    let mut pages = builder.memory_pool(pool.clone()).start().unwrap();
    until(|| buffers.iter().all(|buffer| buffer.stats().backpressured) && pages.peak_bytes() > 0)
        .await;
    assert!(buffers.iter().all(|buffer| buffer.stats().rows_in < 10_000));

    assert_every_row_once(drain(&mut pages).await.unwrap(), 200_000);
    assert!(pages.peak_bytes() <= (16 + 9) << 10, "{}", pages.peak_bytes());
    drop(pages);
    until(|| pool.used_bytes() == 0 && buffers.iter().all(|b| b.stats().buffered_bytes == 0)).await;
}

#[tokio::test]
async fn a_stalled_lane_does_not_freeze_its_neighbour_on_the_connection() {
    let buffer = small(Distribution::Broadcast { lanes: 2 }).limit_bytes(64 << 20).build().unwrap();
    let connection = connect(serve(&buffer));
    produce(&buffer, 0..3_000_000);
    let start = |lane| client(Source::remote(connection.clone(), "x", lane)).limit_bytes(32 << 20);
    let _stalled = start(0).start().unwrap();
    assert_eq!(drain(start(1).start().unwrap()).await.unwrap().len(), 3_000_000);
}

#[tokio::test]
async fn dropping_the_last_clone_closes_the_lane_opened_or_not() {
    for pages_read in [0, 3] {
        let buffer = small(Distribution::Single).build().unwrap();
        let producer = produce(&buffer, 0..1_000_000);
        let first = client(remote(&buffer, 0)).start().unwrap();
        let second = first.clone();
        drop(first);
        assert_eq!(
            second.take(pages_read).filter_map(async |page| page.ok()).count().await,
            pages_read
        );
        soon(producer).await.unwrap().unwrap();
        let stats = buffer.stats();
        assert_eq!((stats.lanes[0].state, stats.buffered_bytes), (LaneState::Left, 0));
    }
}

#[tokio::test]
async fn a_failure_keeps_its_cause_across_the_wire() {
    let buffer = small(Distribution::Single).build().unwrap();
    let _producer = produce(&buffer, 0..1_000_000);
    let mut pages = client(remote(&buffer, 0)).start().unwrap();
    pages.next().await.unwrap().unwrap();
    let cause = format!("lineitem.parquet {} is damaged", "é".repeat(50_000));
    buffer.fail(Error::new(ErrorKind::Exhausted, cause));
    let error = drain(pages).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(
        error.to_string().starts_with("lineitem.parquet é")
            && error.to_string().ends_with("é is damaged")
    );
}

#[tokio::test]
async fn a_cancellation_crosses_as_aborted_and_keeps_its_kind() {
    let buffer = small(Distribution::Single).build().unwrap();
    buffer.fail(Error::new(ErrorKind::Cancelled, "the exchange was dropped"));
    let error = drain(client(remote(&buffer, 0)).start().unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert_eq!(tonic::Status::from(error).code(), Code::Aborted);
}

#[tokio::test]
async fn large_and_small_pages_cross_alike_in_every_server() {
    let tuned = |buffer: &OutputBuffer| {
        serve_with(buffer, |service, listener| {
            let sockets = TcpIncoming::from(listener);
            tokio::spawn(tuned_server().serve_with_incoming(service.into_server(), sockets));
        })
    };
    let untuned = |buffer: &OutputBuffer| {
        serve_with(buffer, |service, listener| {
            let sockets = TcpIncoming::from(listener);
            tokio::spawn(Server::builder().serve_with_incoming(service.into_server(), sockets));
        })
    };
    for serve in [serve as fn(&_) -> _, tuned, untuned] {
        let both = Distribution::Broadcast { lanes: 2 };
        let buffer = OutputBuffer::builder(numbers(0..0).schema(), both).build().unwrap();
        let (address, mut writer) = (serve(&buffer), buffer.writer().unwrap());
        for rows in [0..3, 3..100_000, 100_000..100_001, 100_001..105_000] {
            writer.write(numbers(rows)).await.unwrap();
        }
        writer.finish().unwrap();
        let ours = drain(client(Source::remote(connect(address), "x", 0)).start().unwrap()).await;
        assert!(ours.unwrap().into_iter().eq(0..105_000));
        assert!(values(&read_plain(address, "x/1").await.unwrap()).into_iter().eq(0..105_000));

        let unknown = client(Source::remote(connect(address), "y", 0)).start().unwrap();
        assert_eq!(drain(unknown).await.unwrap_err().kind(), ErrorKind::NotFound);
    }
}

#[tokio::test]
async fn a_peer_that_stays_away_is_named() {
    let buffer = small(Distribution::Single).build().unwrap();
    let (proxy, _) = cutting_proxy(serve(&buffer), || 0).await;
    let source = Source::remote(connect(proxy), "x", 0);
    let pages = client(source).resume_timeout(Duration::from_millis(100)).start().unwrap();
    let error = drain(pages).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains(&proxy.to_string()), "{error}");
}

#[tokio::test]
async fn wrong_requests_get_their_status_and_harm_nobody() {
    let buffer = small(hash(2)).build().unwrap();
    let address = serve(&buffer);
    let producer = produce(&buffer, 0..100_000);
    let holder = buffer.reader(0).unwrap();
    let refused = async |ticket, code, cause| match read_plain(address, ticket).await {
        Err(FlightError::Tonic(status)) => {
            assert!(status.code() == code && status.message().contains(cause), "{status}");
        }
        other => panic!("{ticket}: {other:?}"),
    };
    refused("y/0", Code::NotFound, "no exchange 'y'").await;
    refused("x/2", Code::OutOfRange, "partition 2").await;
    refused("x", Code::InvalidArgument, "NAME/PARTITION").await;
    refused("x/0", Code::FailedPrecondition, "already has a reader").await;
    refused("x/1?page=5&window=1", Code::InvalidArgument, "page 5").await;

    let (first, second) = tokio::join!(drain(holder), read_plain(address, "x/1"));
    assert_every_row_once([first.unwrap(), values(&second.unwrap())].concat(), 100_000);
    producer.await.unwrap().unwrap();
    refused("x/1", Code::FailedPrecondition, "retain = true").await;
}
