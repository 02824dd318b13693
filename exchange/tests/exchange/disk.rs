//! The stall rule and retained buffers.

use std::time::Duration;

use flightx_exchange::{Distribution, ErrorKind, OutputBuffer, SpillStore};
use futures::future::join_all;
use tempfile::TempDir;

use crate::support::*;

const STALL: Duration = Duration::from_millis(20);

fn store(limit_bytes: u64) -> (TempDir, SpillStore) {
    let dir = TempDir::new().unwrap();
    let store = SpillStore::new(dir.path(), limit_bytes);
    (dir, store)
}

async fn read(buffer: &OutputBuffer, lane: usize) -> Vec<i64> {
    drain(buffer.reader(lane).unwrap()).await.unwrap()
}

#[tokio::test]
async fn lanes_can_be_read_one_after_another() {
    let (dir, store) = store(u64::MAX);
    let buffer = small(hash(4)).spill(store.clone(), STALL).build().unwrap();
    produce(&buffer, 0..200_000);
    let mut rows = read(&buffer, 0).await;
    assert!(store.used_bytes() > 1_000_000);
    for lane in 1..4 {
        let lane = read(&buffer, lane).await;
        assert!(lane.is_sorted());
        rows.extend(lane);
    }
    assert_every_row_once(rows, 200_000);
    assert!(buffer.stats().peak_bytes <= (64 + 8) << 10);
    until(|| store.used_bytes() == 0).await;
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn nothing_spills_unless_a_reader_is_kept_waiting() {
    let (_dir, store) = store(0);
    let buffer = small(hash(2)).spill(store, Duration::from_secs(60)).build().unwrap();
    produce(&buffer, 0..200_000);
    until(|| buffer.stats().backpressured).await;
    assert_every_row_once(join_all([read(&buffer, 0), read(&buffer, 1)]).await.concat(), 200_000);
}

#[tokio::test]
async fn a_plain_client_gets_the_small_pages_of_many_lanes_joined() {
    let (_dir, store) = store(u64::MAX);
    let buffer = small(hash(64)).retain(store).build().unwrap();
    soon(produce(&buffer, 0..200_000)).await.unwrap().unwrap();
    until(|| buffer.stats().buffered_bytes == 0).await;
    let rows = read(&buffer, 5).await;
    let joined = read_plain(serve(&buffer), "x/5").await.unwrap();
    assert_eq!(values(&joined), rows);
    assert!(joined.len() as u64 * 4 < buffer.stats().lanes[5].pages_in, "{}", joined.len());
    for from in [1, 700, rows.len() - 1] {
        let rest = read_plain(serve(&buffer), &format!("x/5?from={from}")).await.unwrap();
        assert_eq!(values(&rest), rows[from..]);
    }
}

#[tokio::test]
async fn a_broadcast_page_spills_once() {
    let (_dir, store) = store(u64::MAX);
    let buffer =
        small(Distribution::Broadcast { lanes: 4 }).spill(store.clone(), STALL).build().unwrap();
    produce(&buffer, 0..200_000);
    assert_every_row_once(read(&buffer, 0).await, 200_000);
    assert!((1_400_000..2_000_000).contains(&store.used_bytes()), "{}", store.used_bytes());
    for lane in 1..4 {
        assert!(read(&buffer, lane).await.into_iter().eq(0..200_000));
    }
}

#[tokio::test]
async fn a_full_quota_names_the_unread_partition() {
    let (_dir, store) = store(100_000);
    let buffer = small(hash(2)).spill(store.clone(), STALL).build().unwrap();
    produce(&buffer, 0..200_000);
    let error = drain(buffer.reader(0).unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(error.to_string().contains("partition 1 is not being read"), "{error}");
    until(|| store.used_bytes() == 0).await;
}

#[tokio::test]
async fn a_retained_buffer_lets_writers_run_ahead_and_is_read_again() {
    let (dir, store) = store(u64::MAX);
    let buffer = small(hash(2)).retain(store.clone()).build().unwrap();
    soon(produce(&buffer, 0..200_000)).await.unwrap().unwrap();
    drop(buffer.reader(0).unwrap());
    let first = read(&buffer, 0).await;
    assert_eq!(values(&read_plain(serve(&buffer), "x/0").await.unwrap()), first);
    assert_every_row_once([first, read(&buffer, 1).await].concat(), 200_000);

    buffer.fail(flightx_exchange::Error::new(ErrorKind::Cancelled, "dropped"));
    until(|| store.used_bytes() == 0).await;
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}
