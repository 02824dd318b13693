//! The memory for one build side and its table, which is reserved before DataFusion's join sees a row.
//!
//! The join then draws on that, through a pool that never refuses it. What is left over goes back when
//! the table is built.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use flightx_exchange::kernel::logical_bytes;
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use crate::operators::feed::Rows;
use crate::pool::JOIN_BUDGET;

/// What a row takes in the table: a bucket with its share of empty ones, and a link.
const ENTRY_BYTES: usize = 40;
/// A join gets this share of the limit even from a full pool, or it could never finish.
const ASSURED_SHARE: usize = 64;

#[derive(Clone, Debug)]
pub(super) struct Budget(Arc<Prepaid>);

#[derive(Debug)]
struct Prepaid {
    pool: Arc<dyn MemoryPool>,
    /// Locked, since the join's drivers draw on it together.
    reservation: Mutex<MemoryReservation>,
    counter: Mutex<RecordBatchMemoryCounter>,
    assured_bytes: usize,
}

impl Budget {
    pub fn new(context: &TaskContext, memory_bytes: usize) -> Self {
        let pool = Arc::clone(context.memory_pool());
        let reservation = MemoryConsumer::new(JOIN_BUDGET).register(&pool).into();
        Self(Arc::new(Prepaid {
            pool,
            reservation,
            counter: Mutex::default(),
            assured_bytes: memory_bytes / ASSURED_SHARE,
        }))
    }

    /// Reserves room for the batch, its copy in the join and its entries. Says whether there was any.
    pub fn admit(&mut self, batch: &RecordBatch) -> bool {
        let held = self.0.counter.lock().count_batch(batch);
        let bytes = held + logical_bytes(batch) + batch.num_rows() * ENTRY_BYTES;
        let reservation = self.0.reservation.lock();
        let is_assured = reservation.size() < self.0.assured_bytes;
        if is_assured {
            reservation.grow(bytes);
        }
        is_assured || reservation.try_grow(bytes).is_ok()
    }

    /// For the join that the budget is for.
    pub fn context(&self, task: &TaskContext) -> Arc<TaskContext> {
        let mut runtime = task.runtime_env().as_ref().clone();
        runtime.memory_pool = Arc::clone(&self.0) as _;
        let context = TaskContext::new(
            None,
            task.session_id(),
            task.session_config().clone(),
            Default::default(),
            Default::default(),
            Default::default(),
            Default::default(),
            Arc::new(runtime),
        );
        Arc::new(context)
    }

    /// Gives back what is left when `rows` is first asked for a batch.
    pub fn settled_by(&self, rows: Rows) -> Rows {
        let prepaid = Arc::clone(&self.0);
        let settle = async move {
            prepaid.reservation.lock().free();
            rows
        };
        stream::once(settle).flatten().boxed()
    }
}

impl fmt::Display for Prepaid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.pool, f)
    }
}

impl MemoryPool for Prepaid {
    fn name(&self) -> &str {
        self.pool.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.pool.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.pool.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        let prepaid = self.reservation.lock();
        prepaid.shrink(bytes.min(prepaid.size()));
        self.pool.grow(reservation, bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        self.grow(reservation, bytes);
        Ok(())
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.pool.shrink(reservation, bytes);
    }

    fn reserved(&self) -> usize {
        self.pool.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.pool.memory_limit()
    }
}
