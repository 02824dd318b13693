//! One memory limit for operators and exchanges together, and each task's peak within it.
//!
//! `pool` holds the limit. DataFusion and the exchange each have a trait for asking for memory, and
//! [`TaskMemory`] implements both, so it sees all that one task holds.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};

/// What all of a node's exchanges hold of its pool.
///
/// Buffers are happy to use whatever they get, and operators fail without it. So beyond the pages
/// that they need to make progress, exchanges together take at most a quarter of the limit.
#[derive(Debug)]
pub struct ExchangeMemory {
    reservation: MemoryReservation,
    share_bytes: usize,
}

impl ExchangeMemory {
    pub fn new(pool: &Arc<dyn MemoryPool>) -> Arc<Self> {
        let share_bytes = match pool.memory_limit() {
            MemoryLimit::Finite(bytes) => bytes / 4,
            MemoryLimit::Infinite | MemoryLimit::Unknown => usize::MAX,
        };
        Arc::new(Self {
            reservation: MemoryConsumer::new("exchange buffers").register(pool),
            share_bytes,
        })
    }

    /// The pool for one buffer outside any task. Its first request is for the pages that it needs.
    pub fn for_buffer(self: &Arc<Self>) -> Arc<dyn flightx_exchange::MemoryPool> {
        Arc::new(BufferMemory {
            exchanges: Arc::clone(self),
            has_its_floor: AtomicBool::new(false),
        })
    }

    fn grow(&self, bytes: usize, essential: bool) -> bool {
        (essential || self.reservation.size().saturating_add(bytes) <= self.share_bytes)
            && self.reservation.try_grow(bytes).is_ok()
    }
}

#[derive(Debug)]
struct BufferMemory {
    exchanges: Arc<ExchangeMemory>,
    has_its_floor: AtomicBool,
}

impl flightx_exchange::MemoryPool for BufferMemory {
    fn try_grow(&self, bytes: usize) -> bool {
        self.exchanges.grow(bytes, !self.has_its_floor.swap(true, Relaxed))
    }

    fn shrink(&self, bytes: usize) {
        self.exchanges.reservation.shrink(bytes);
    }
}

/// The node's pool as one task sees it.
#[derive(Debug)]
pub(crate) struct TaskMemory {
    operators: Arc<dyn MemoryPool>,
    exchanges: Arc<ExchangeMemory>,
    started: AtomicBool,
    bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
}

impl TaskMemory {
    pub fn install(
        exchanges: &Arc<ExchangeMemory>,
        context: TaskContext,
    ) -> (Arc<Self>, TaskContext) {
        let mut runtime = context.runtime_env().as_ref().clone();
        let memory = Arc::new(Self {
            operators: runtime.memory_pool,
            exchanges: Arc::clone(exchanges),
            started: AtomicBool::new(false),
            bytes: AtomicUsize::new(0),
            peak_bytes: AtomicUsize::new(0),
        });
        runtime.memory_pool = Arc::clone(&memory) as _;
        (memory, context.with_runtime(Arc::new(runtime)))
    }

    /// The task's buffers have reserved their first pages. Whatever they ask for now is optional.
    pub fn started(&self) {
        self.started.store(true, Relaxed);
    }

    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes.load(Relaxed)
    }

    fn add(&self, bytes: usize) {
        self.peak_bytes.fetch_max(self.bytes.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }
}

impl flightx_exchange::MemoryPool for TaskMemory {
    fn try_grow(&self, bytes: usize) -> bool {
        let granted = self.exchanges.grow(bytes, !self.started.load(Relaxed));
        self.add(if granted { bytes } else { 0 });
        granted
    }

    fn shrink(&self, bytes: usize) {
        self.exchanges.reservation.shrink(bytes);
        self.bytes.fetch_sub(bytes, Relaxed);
    }
}

impl fmt::Display for TaskMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.operators, f)
    }
}

impl MemoryPool for TaskMemory {
    fn name(&self) -> &str {
        self.operators.name()
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.operators.register(consumer);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.operators.unregister(consumer);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.operators.grow(reservation, bytes);
        self.add(bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.operators.shrink(reservation, bytes);
        self.bytes.fetch_sub(bytes, Relaxed);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        self.operators.try_grow(reservation, bytes).inspect(|()| self.add(bytes))
    }

    fn reserved(&self) -> usize {
        self.operators.reserved()
    }

    fn memory_limit(&self) -> MemoryLimit {
        self.operators.memory_limit()
    }
}
