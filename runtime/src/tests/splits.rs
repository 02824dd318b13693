//! A scan asks for its splits as it goes, and reads each with the filters that have come by then.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use datafusion::arrow::array::{ArrayRef, Int64Array};
use datafusion::arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::expressions::Column;
use datafusion::prelude::SessionContext;
use flightx_exchange::internal::Routing;
use flightx_exchange::{Compression, Source};
use flightx_planner::plan::{FilterSpec, Op, Place, Scan, Settings, SplitBatch, Step};
use flightx_tables::{Access, FileTable, ReadAs, Split};
use tokio::sync::mpsc;

use super::write_keys;
use crate::filters::Keys;
use crate::{BufferSizes, ExchangeMemory, FilterBoard, Host, KeyFilter, Task, TaskSetup};

const FILES: i64 = 10;
const FILE_ROWS: i64 = 100;

/// Passes on each wish for splits.
#[derive(Debug)]
struct Wishes(mpsc::UnboundedSender<usize>);

impl Host for Wishes {
    fn sources(&self, _: usize) -> Result<Vec<Source>> {
        Ok(Vec::new())
    }

    fn report_filter(&self, _: usize, _: KeyFilter) {}

    fn want_splits(&self, scan: usize) {
        self.0.send(scan).unwrap();
    }

    fn want_input(&self, _: usize) {
        unreachable!("the plan reads no spool")
    }

    fn take_turns(&self, _: usize) -> futures::future::BoxFuture<'static, Result<usize>> {
        unreachable!("the plan deals no rows")
    }

    fn home_buffer(&self, _: u64) -> Result<flightx_exchange::OutputBuffer> {
        unreachable!("the plan serves no rows")
    }

    fn home_readers(&self, _: u64) -> Result<Vec<flightx_exchange::Reader>> {
        unreachable!("the plan reads no exchange")
    }
}

/// Scans ten files of consecutive keys, one split at a time. The filter keeps one key of the last
/// file, and is posted when `splits_before_filter` have been read. Returns the rows that were decoded,
/// and those that passed.
async fn scan_with_filter_after(splits_before_filter: usize) -> (u64, u64) {
    let folder = tempfile::tempdir().unwrap();
    for file in 0..FILES {
        let keys = file * FILE_ROWS..(file + 1) * FILE_ROWS;
        write_keys(&folder.path().join(format!("{file}.parquet")), keys);
    }
    let state = SessionContext::new().state();
    let table = FileTable::of_path(
        &state,
        &Access::unrestricted(),
        folder.path().to_str().unwrap(),
        ReadAs::Found,
    )
    .await;
    let files = table.unwrap().scan(&state, None, &[], None).await.unwrap();
    let files = Scan::of(&*files).unwrap().with_partitions(1);
    let splits: Vec<Split> = Scan::of(&*files).unwrap().splits(1).unwrap();

    let scan = Step::over(Op::TableScan { id: 0 }, Vec::new(), files).plan();
    let filters = vec![FilterSpec { id: 0, exact_bits: None, key_values: 1000 }];
    let filtered =
        Step::over(Op::RuntimeFilter { filters }, vec![Arc::new(Column::new("k", 0))], scan);
    let output = Op::Output { routing: Routing::Single, place: Place::One };
    let plan = Step::over(output, Vec::new(), filtered.plan());

    let (wish, mut wishes) = mpsc::unbounded_channel();
    let board = Arc::new(FilterBoard::default());
    let setup = TaskSetup {
        host: Arc::new(Wishes(wish)),
        node: String::new(),
        spool: None,
        disk: flightx_exchange::SpillStore::new(folder.path(), 0),
        index: 0,
        tasks: 1,
        consumers: 1,
        attempt: String::new(),
        query_began: SystemTime::now(),
        sizes: BufferSizes::new(&Settings::default(), 1 << 30),
        compression: Compression::None,
        filters: Arc::clone(&board),
        kept: Arc::default(),
        last_reads: Vec::new(),
        filter_wait: Duration::ZERO,
    };
    let memory = ExchangeMemory::new(&state.runtime_env().memory_pool);
    let task = Task::new(&plan, TaskContext::from(&state), setup, &memory, None).unwrap();

    let schedule = async {
        let mut give = async |splits| {
            task.add_splits(SplitBatch { scan: 0, splits, is_last: false });
            assert_eq!(wishes.recv().await, Some(0));
        };
        for (given, split) in splits.into_iter().enumerate() {
            if given == splits_before_filter {
                let mut keys = Keys::new(false, &DataType::Int64);
                keys.add(&(Arc::new(Int64Array::from(vec![950])) as ArrayRef)).unwrap();
                board.post(0, KeyFilter::build(&[keys], 1, None));
            }
            give(vec![split]).await;
            // The task asks ahead as it takes a split. It asks again only once it has read that one.
            give(Vec::new()).await;
        }
        task.add_splits(SplitBatch { scan: 0, splits: Vec::new(), is_last: true });
    };
    let both = async { tokio::join!(task.run(), schedule).0 };
    tokio::time::timeout(Duration::from_secs(120), both).await.expect("it hangs").unwrap();
    let operators = task.stats().operators;
    let rows = |name: &str| operators.iter().find(|it| it.name == name).unwrap().rows;
    (rows("TableScan"), rows("RuntimeFilter"))
}

#[tokio::test]
async fn a_filter_that_comes_late_prunes_the_splits_that_are_left() {
    assert_eq!(scan_with_filter_after(0).await, (100, 1));
    assert_eq!(scan_with_filter_after(3).await, (400, 301));
    assert_eq!(scan_with_filter_after(usize::MAX).await, (1000, 1000));
}
