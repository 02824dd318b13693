//! The buffer's races, under shuttle's random and priority schedulers. Shuttle reports a lost
//! wake-up as a deadlock.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::Int64Type;
use shuttle::future::block_on;
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Runner, thread};

use super::lane::Stored;
use super::state::Fetch;
use super::{Distribution, Flow, Mode, OutputBuffer, Reader};
use crate::sync::UNDER_SHUTTLE;
use crate::{Error, Result};

const LIMIT_BYTES: usize = 2048;
const ROWS: i64 = 600;

fn explore(story: fn()) {
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    UNDER_SHUTTLE.set(true);
    Runner::new(RandomScheduler::new_from_seed(1, 300), config.clone()).run(story);
    Runner::new(PctScheduler::new_from_seed(2, 3, 100), config).run(story);
    UNDER_SHUTTLE.set(false);
}

fn numbers(range: std::ops::Range<i64>) -> RecordBatch {
    let values: ArrayRef = Arc::new(Int64Array::from_iter_values(range));
    RecordBatch::try_from_iter([("n", values)]).unwrap()
}

fn buffer(distribution: Distribution) -> OutputBuffer {
    let builder = OutputBuffer::builder(numbers(0..0).schema(), distribution);
    builder.limit_bytes(LIMIT_BYTES).page_bytes(512).writers(2).build().unwrap()
}

fn spawn_writers(buffer: &OutputBuffer) -> [thread::JoinHandle<Result<()>>; 2] {
    [0, ROWS / 2].map(|first| {
        let buffer = buffer.clone();
        thread::spawn(move || {
            let mut writer = buffer.writer()?;
            for from in (first..first + ROWS / 2).step_by(100) {
                if block_on(writer.write(numbers(from..from + 100)))? == Flow::Unwanted {
                    break;
                }
            }
            writer.finish()
        })
    })
}

/// The next page. It sweeps at once where a real reader would linger on a timer first.
fn next(reader: &mut Reader) -> Result<Option<(u64, Vec<i64>)>> {
    block_on(poll_fn(|cx| {
        loop {
            match reader.fetch(cx)? {
                Fetch::Page { number, stored: Stored::Memory(page), .. } => {
                    let values = page.batch.column(0).as_primitive::<Int64Type>().values();
                    return Poll::Ready(Ok(Some((number, values.to_vec()))));
                }
                Fetch::Page { .. } => unreachable!("these buffers have no disk"),
                Fetch::End { .. } => return Poll::Ready(Ok(None)),
                Fetch::NotYet { half_built: Some(writes) } => reader.sweep(writes)?,
                Fetch::NotYet { half_built: None } => return Poll::Pending,
            }
        }
    }))
}

fn spawn_reader(buffer: &OutputBuffer, lane: usize) -> thread::JoinHandle<Result<Vec<i64>>> {
    let buffer = buffer.clone();
    thread::spawn(move || {
        let (mut reader, mut rows) = (buffer.reader(lane)?, Vec::new());
        while let Some((_, page)) = next(&mut reader)? {
            rows.extend(page);
        }
        Ok(rows)
    })
}

fn assert_every_row_once(mut rows: Vec<i64>) {
    rows.sort_unstable();
    assert_eq!(rows, (0..ROWS).collect::<Vec<_>>());
}

fn assert_bounded_and_empty(buffer: &OutputBuffer) {
    let stats = buffer.stats();
    assert!(stats.peak_bytes <= LIMIT_BYTES + 2 * 512, "{}", stats.peak_bytes);
    assert_eq!(stats.buffered_bytes, 0);
}

fn split_between_two_readers(distribution: Distribution) {
    let buffer = buffer(distribution);
    let (writers, readers) =
        (spawn_writers(&buffer), [0, 1].map(|lane| spawn_reader(&buffer, lane)));
    let lanes = readers.map(|reader| reader.join().unwrap().unwrap());
    writers.into_iter().for_each(|writer| writer.join().unwrap().unwrap());
    for lane in &lanes {
        assert!(lane.iter().filter(|row| **row < ROWS / 2).is_sorted(), "a writer's order is kept");
    }
    assert_every_row_once(lanes.concat());
    assert_bounded_and_empty(&buffer);
}

#[test]
fn hashed_rows_arrive_once() {
    explore(|| split_between_two_readers(Distribution::Hash { keys: vec![0], lanes: 2 }));
}

#[test]
fn round_robin_rows_arrive_once() {
    explore(|| split_between_two_readers(Distribution::RoundRobin { lanes: 2 }));
}

#[test]
fn a_leaving_reader_holds_nobody_up() {
    explore(|| {
        let buffer = buffer(Distribution::Broadcast { lanes: 2 });
        let (writers, stays) = (spawn_writers(&buffer), spawn_reader(&buffer, 0));
        next(&mut buffer.reader(1).unwrap()).unwrap();
        assert_every_row_once(stays.join().unwrap().unwrap());
        writers.into_iter().for_each(|writer| writer.join().unwrap().unwrap());
        assert_bounded_and_empty(&buffer);
    });
}

#[test]
fn writers_stop_when_every_lane_closes() {
    explore(|| {
        let buffer = buffer(Distribution::Hash { keys: vec![0], lanes: 2 });
        let writers = spawn_writers(&buffer);
        [0, 1].into_iter().for_each(|lane| buffer.close_lane(lane).unwrap());
        writers.into_iter().for_each(|writer| writer.join().unwrap().unwrap());
        assert_bounded_and_empty(&buffer);
    });
}

#[test]
fn a_failure_is_never_a_short_end() {
    explore(|| {
        let buffer = buffer(Distribution::Single);
        let (writers, reader) = (spawn_writers(&buffer), spawn_reader(&buffer, 0));
        buffer.fail(Error::failed("the scan broke"));
        match reader.join().unwrap() {
            Ok(rows) => assert_every_row_once(rows),
            Err(error) => assert_eq!(error.to_string(), "the scan broke"),
        }
        writers.into_iter().for_each(|writer| drop(writer.join().unwrap()));
        assert_bounded_and_empty(&buffer);
    });
}

#[test]
fn a_reader_that_reopens_after_every_page_misses_nothing() {
    explore(|| {
        let buffer = buffer(Distribution::Single);
        let (writers, mut rows) = (spawn_writers(&buffer), Vec::new());
        let open = |start| buffer.open(0, Mode::Acknowledging { start, window_bytes: 1024 });
        for start in 0.. {
            let lost = next(&mut open(start).unwrap()).unwrap();
            assert_eq!(next(&mut open(start).unwrap()).unwrap(), lost);
            let Some((number, page)) = lost else { break };
            assert_eq!(number, start);
            rows.extend(page);
            buffer.acknowledge(0, start + 1, 1024).unwrap();
        }
        writers.into_iter().for_each(|writer| writer.join().unwrap().unwrap());
        assert_every_row_once(rows);
        assert_bounded_and_empty(&buffer);
    });
}
