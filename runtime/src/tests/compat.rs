//! Fails when DataFusion changes a name or a text that `compat` relies on.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::parquet::errors::ParquetError;
use datafusion::physical_plan::collect;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::prelude::{SessionConfig, SessionContext};
use parking_lot::Mutex;

use super::write_keys;
use crate::{Pool, compat};

#[tokio::test]
async fn a_date_beyond_nanoseconds_is_recognised() {
    let sql = "SELECT day::TIMESTAMP FROM (VALUES (DATE '9999-12-31'), (NULL)) t (day)";
    let error = SessionContext::new().sql(sql).await.unwrap().collect().await.unwrap_err();
    assert!(compat::is_beyond_nanoseconds(error.find_root()), "{error}");
}

#[tokio::test]
async fn a_scan_has_its_metric() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.parquet");
    write_keys(&path, 0..10);
    let context = SessionContext::new();
    let frame = context.read_parquet(path.to_str().unwrap(), Default::default()).await.unwrap();
    let scan = frame.create_physical_plan().await.unwrap();
    collect(Arc::clone(&scan), context.task_ctx()).await.unwrap();
    assert!(compat::scan_nanos(&scan.metrics().unwrap()).is_some());
}

/// A pool that notes, of each consumer, whether it is taken for a sort.
#[derive(Debug)]
struct Noting(Pool, Mutex<Vec<bool>>);

impl std::fmt::Display for Noting {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl MemoryPool for Noting {
    fn name(&self) -> &str {
        "noting"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.1.lock().push(compat::is_sort(consumer));
        self.0.register(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.grow(reservation, bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.0.shrink(reservation, bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        self.0.try_grow(reservation, bytes)
    }

    fn reserved(&self) -> usize {
        self.0.reserved()
    }
}

#[tokio::test]
async fn a_sort_is_recognised() {
    let pool = Arc::new(Noting(Pool::new(2 << 20), Mutex::default()));
    let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool.clone());
    let config =
        SessionConfig::new().with_target_partitions(1).with_sort_spill_reservation_bytes(0);
    let context = SessionContext::new_with_config_rt(config, runtime.build_arc().unwrap());
    let sort = context.sql("SELECT value FROM range(1000) ORDER BY value % 1000").await.unwrap();
    sort.collect().await.unwrap();
    assert_eq!(pool.1.lock()[..2], [true, true], "one for the rows, and one for the merge");
}

#[tokio::test]
async fn a_windows_filter_is_recognised() {
    let sql =
        "SELECT sum(value) OVER (), sum(value) FILTER (WHERE value > 1) OVER () FROM range(3)";
    let mut plan =
        SessionContext::new().sql(sql).await.unwrap().create_physical_plan().await.unwrap();
    while !plan.is::<WindowAggExec>() {
        plan = Arc::clone(plan.children()[0]);
    }
    let functions = plan.downcast_ref::<WindowAggExec>().unwrap().window_expr();
    assert_eq!(Vec::from_iter(functions.iter().map(|it| compat::has_filter(&**it))), [false, true]);
}

#[test]
fn a_decoders_error_says_parquet_once() {
    let error = DataFusionError::from(ParquetError::General("bad page".to_owned()));
    assert_eq!(compat::parquet_message(&error), "Parquet error: bad page");
}
