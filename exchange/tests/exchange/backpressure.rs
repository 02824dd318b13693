//! Bounds, suspension and endings, stepped by hand.

use std::pin::pin;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use flightx_exchange::{Distribution, Error, ErrorKind, Flow, OutputBuffer};
use futures::future::join_all;
use futures::{FutureExt, StreamExt, poll};

use crate::support::*;

#[tokio::test]
async fn a_writer_suspends_at_the_limit_and_resumes_when_a_page_is_taken() {
    let buffer = small(Distribution::Single).build().unwrap();
    let (mut writer, mut reader) = (buffer.writer().unwrap(), buffer.reader(0).unwrap());
    while buffer.stats().buffered_bytes < 64 << 10 {
        assert_eq!(writer.write(numbers(0..1000)).now_or_never(), Some(Ok(Flow::Wanted)));
    }
    let mut write = pin!(writer.write(numbers(0..1000)));
    assert!(poll!(&mut write).is_pending());
    assert!(buffer.stats().backpressured);

    reader.next().await.unwrap().unwrap();
    assert!(!buffer.stats().backpressured);
    assert!(poll!(&mut write).is_ready());
    assert!(buffer.stats().peak_bytes <= (64 + 8) << 10);
}

#[tokio::test]
async fn a_local_writer_lets_the_readers_on_its_thread_keep_up() {
    let batch = numbers(0..1 << 17);
    let buffer = OutputBuffer::builder(batch.schema(), hash(2)).local().build().unwrap();
    let mut writer = buffer.writer().unwrap();
    let write = async {
        for _ in 0..8 {
            writer.write(batch.clone()).await.unwrap();
        }
        writer.finish().unwrap();
    };
    let lanes = join_all((0..2).map(|lane| drain(buffer.reader(lane).unwrap())));
    let ((), lanes) = soon(futures::future::join(write, lanes)).await;
    assert_eq!(lanes.into_iter().map(|rows| rows.unwrap().len()).sum::<usize>(), 8 << 17);
    let stats = buffer.stats();
    assert!(stats.peak_bytes as u64 <= stats.bytes_in / 2, "{stats:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn every_distribution_keeps_its_bound_and_its_rows() {
    let distributions = [
        (Distribution::Single, 1),
        (hash(3), 1),
        (hash(200), 1),
        (Distribution::RoundRobin { lanes: 3 }, 1),
        (Distribution::Broadcast { lanes: 3 }, 3),
    ];
    for (distribution, copies) in distributions {
        let (lanes, pool) = (distribution.lanes(), Pool::new(usize::MAX / 2));
        let buffer = small(distribution).writers(2).memory_pool(pool.clone()).build().unwrap();
        let writers = [produce(&buffer, 0..50_000), produce(&buffer, 50_000..100_000)];
        let lanes = join_all((0..lanes).map(|lane| drain(buffer.reader(lane).unwrap()))).await;
        let lanes: Vec<_> = lanes.into_iter().map(Result::unwrap).collect();
        for copy in lanes.chunks(lanes.len() / copies) {
            assert_every_row_once(copy.concat(), 100_000);
        }
        join_all(writers).await.into_iter().for_each(|writer| writer.unwrap().unwrap());
        let stats = buffer.stats();
        assert!(stats.peak_bytes <= (64 + 2 * 8) << 10, "{}", stats.peak_bytes);
        assert_eq!((stats.rows_in, stats.buffered_bytes, pool.used_bytes()), (100_000, 0, 0));
    }
}

#[tokio::test]
async fn a_broadcast_page_is_charged_once_until_its_last_reader_has_it() {
    let buffer = small(Distribution::Broadcast { lanes: 3 }).build().unwrap();
    produce(&buffer, 0..1000).await.unwrap().unwrap();
    let one_page = buffer.stats().buffered_bytes;
    assert!((8000..9000).contains(&one_page));
    for (lane, left) in [one_page, one_page, 0].into_iter().enumerate() {
        assert_every_row_once(drain(buffer.reader(lane).unwrap()).await.unwrap(), 1000);
        assert_eq!(buffer.stats().buffered_bytes, left);
    }
}

#[tokio::test]
async fn an_empty_buffer_admits_a_row_larger_than_its_limit() {
    let text: ArrayRef = Arc::new(StringArray::from(vec!["x".repeat(1 << 20)]));
    let huge = RecordBatch::try_from_iter([("text", text)]).unwrap();
    let buffer = OutputBuffer::builder(huge.schema(), hash(2)).limit_bytes(4096).build().unwrap();
    let mut writer = buffer.writer().unwrap();
    assert!(writer.write(huge.clone()).now_or_never().is_some());
    // Often enough to tell waiting for room from giving way.
    let mut second = pin!(writer.write(huge));
    for _ in 0..100 {
        assert!(poll!(&mut second).is_pending());
    }
    assert!(buffer.stats().backpressured);
}

#[tokio::test]
async fn a_waiting_reader_takes_its_half_built_page() {
    let buffer = small(hash(2)).build().unwrap();
    let mut writer = buffer.writer().unwrap();
    writer.write(numbers(0..20)).await.unwrap();
    let mut readers = [0, 1].map(|lane| buffer.reader(lane).unwrap());
    let pages = soon(join_all(readers.iter_mut().map(|reader| reader.next()))).await;
    let pages: Vec<_> = pages.into_iter().map(|page| page.unwrap().unwrap()).collect();
    assert_every_row_once(values(&pages), 20);
}

#[tokio::test]
async fn a_closed_lane_holds_nobody_up_and_the_last_one_stops_the_writer() {
    let buffer = small(hash(2)).build().unwrap();
    let mut writer = buffer.writer().unwrap();
    buffer.close_lane(0).unwrap();
    let mut reader = buffer.reader(1).unwrap();
    let write = async { while writer.write(numbers(0..1000)).await.unwrap() == Flow::Wanted {} };
    let read = async {
        for _ in 0..100 {
            reader.next().await.unwrap().unwrap();
        }
        drop(reader);
    };
    soon(async { tokio::join!(write, read, buffer.unwanted()) }).await;
    assert_eq!(buffer.stats().buffered_bytes, 0);
}

#[tokio::test]
async fn no_kind_of_failure_looks_like_the_end() {
    type Mishap = fn(&OutputBuffer);
    let mishaps: [(&str, Mishap); 4] = [
        ("disk on fire", |buffer| buffer.fail(Error::new(ErrorKind::Failed, "disk on fire"))),
        ("was dropped", |buffer| drop(buffer.writer())),
        ("panicked", |buffer| {
            let writer = buffer.writer();
            assert!(std::thread::spawn(move || panic!("{}", writer.is_ok())).join().is_err());
        }),
        ("middle of a batch", |buffer| {
            let mut writer = buffer.writer().unwrap();
            assert!(writer.write(numbers(0..100_000)).now_or_never().is_none());
            assert!(writer.finish().is_err());
        }),
    ];
    for (cause, mishap) in mishaps {
        let buffer = small(Distribution::Single).writers(2).build().unwrap();
        let reader = buffer.reader(0).unwrap();
        produce(&buffer, 0..2000).await.unwrap().unwrap();
        mishap(&buffer);
        let error = drain(reader).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
        assert_eq!(buffer.stats().buffered_bytes, 0);
    }
}

#[tokio::test]
async fn a_pool_that_refuses_growth_only_slows_the_buffer() {
    let pool = Pool::new(2 * 4096);
    let builder = small(hash(4)).writers(2).memory_pool(pool.clone());
    let buffer = builder.clone().build().unwrap();
    assert_eq!(builder.build().unwrap_err().kind(), ErrorKind::Exhausted);

    let _writers = [produce(&buffer, 0..10_000), produce(&buffer, 10_000..20_000)];
    let lanes = join_all((0..4).map(|lane| drain(buffer.reader(lane).unwrap()))).await;
    assert_every_row_once(lanes.into_iter().flat_map(Result::unwrap).collect(), 20_000);
    assert!(buffer.stats().peak_bytes <= 2 * 4096 + 4 * 64);
    assert_eq!(pool.used_bytes(), 0);
}

#[test]
fn impossible_buffers_are_refused() {
    for (distribution, cause) in [
        (hash(0), "1 to 4096"),
        (hash(4097), "1 to 4096"),
        (Distribution::Hash { keys: vec![], lanes: 2 }, "needs a key"),
        (Distribution::Hash { keys: vec![1], lanes: 2 }, "not among the 1 columns"),
    ] {
        let error = small(distribution).build().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_batch_whose_rows_share_a_number_is_not_copied_and_keeps_its_turn() {
    let buffer = small(Distribution::ByNumber { lanes: 3 }).build().unwrap();
    let mut writer = buffer.writer().unwrap();
    let whole = numbers(2..502);
    writer.write_numbered(numbers(0..2), Some(vec![1, 2].into())).await.unwrap();
    writer.write_numbered(whole.clone(), Some(vec![4; 500].into())).await.unwrap();
    let last_differs = [vec![1; 499], vec![0]].concat();
    writer.write_numbered(numbers(502..1002), Some(last_differs.into())).await.unwrap();
    writer.finish().unwrap();

    let pages: Vec<_> = buffer.reader(1).unwrap().map(Result::unwrap).collect().await;
    assert_eq!(values(&pages), [0].into_iter().chain(2..1001).collect::<Vec<_>>());
    assert!(Arc::ptr_eq(pages[1].column(0), whole.column(0)));
    assert_eq!(drain(buffer.reader(0).unwrap()).await.unwrap(), [1001]);
    assert_eq!(drain(buffer.reader(2).unwrap()).await.unwrap(), [1]);
}
