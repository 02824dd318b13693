//! The one memory pool of a process. Its limit is hard, and what can spill leaves room for what cannot.
//!
//! DataFusion's greedy pool lets one sort take everything, and its fair pool can grant more than it
//! has. Under both, a full sort has nothing left with which to merge and spill its rows.

use std::fmt;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::memory_pool::{
    MemoryConsumer, MemoryLimit, MemoryPool, MemoryReservation,
};
use flightx_tables::units::format_size;
use parking_lot::Mutex;

use crate::compat;

/// The name of the memory that a hash join asks for before it builds. Refused, it spills.
pub(crate) const JOIN_BUDGET: &str = "a join's build side";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    /// Fails when it is refused, or is an exchange, which has a share of its own.
    Firm,
    Spilling,
    /// A sort's rows, which spill too.
    Sorting,
    /// A sort's merge, which cannot. It needs up to twice what the sort held.
    Merging,
}

impl Class {
    fn of(consumer: &MemoryConsumer) -> Self {
        match (compat::is_sort(consumer), consumer.can_spill()) {
            (false, false) => Self::Firm,
            (false, true) => Self::Spilling,
            (true, true) => Self::Sorting,
            (true, false) => Self::Merging,
        }
    }

    /// The part that the class may use of what firm consumers leave.
    fn allowance(self, room_bytes: usize) -> usize {
        match self {
            Self::Firm => usize::MAX,
            Self::Spilling => room_bytes / 2,
            Self::Sorting => room_bytes / 5,
            Self::Merging => room_bytes / 5 * 3,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    consumers: usize,
    bytes: usize,
}

#[derive(Debug)]
pub struct Pool {
    limit_bytes: usize,
    by_class: Mutex<[Usage; 4]>,
}

impl Pool {
    pub fn new(limit_bytes: usize) -> Self {
        Self { limit_bytes, by_class: Mutex::default() }
    }

    fn change(&self, consumer: &MemoryConsumer, change: impl FnOnce(&mut Usage)) {
        change(&mut self.by_class.lock()[Class::of(consumer) as usize]);
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a node's memory limit of {}", format_size(self.limit_bytes as u64))
    }
}

impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "flightx"
    }

    fn register(&self, consumer: &MemoryConsumer) {
        self.change(consumer, |usage| usage.consumers += 1);
    }

    fn unregister(&self, consumer: &MemoryConsumer) {
        self.change(consumer, |usage| usage.consumers -= 1);
    }

    fn grow(&self, reservation: &MemoryReservation, bytes: usize) {
        self.change(reservation.consumer(), |usage| usage.bytes += bytes);
    }

    fn shrink(&self, reservation: &MemoryReservation, bytes: usize) {
        self.change(reservation.consumer(), |usage| usage.bytes -= bytes);
    }

    fn try_grow(&self, reservation: &MemoryReservation, bytes: usize) -> Result<()> {
        let class = Class::of(reservation.consumer());
        let held = reservation.size();
        let mut by_class = self.by_class.lock();
        let used: usize = by_class.iter().map(|usage| usage.bytes).sum();
        let room = self.limit_bytes.saturating_sub(by_class[Class::Firm as usize].bytes);
        let usage = &mut by_class[class as usize];
        let allowance = class.allowance(room);
        // Whoever came first may have used the allowance up, so each also has a right to an even part
        // of it. One that holds nothing has nothing to spill.
        let is_within_class = usage.bytes.saturating_add(bytes) <= allowance
            || held.saturating_add(bytes) <= allowance / usage.consumers.max(1)
            || held == 0;
        // The last part is kept for the operators that take the rows of a spill, and for new tasks.
        let ceiling = match class {
            // A table cannot be given back, so it leaves room for the operators above it.
            Class::Firm if reservation.consumer().name() == JOIN_BUDGET => self.limit_bytes / 4 * 3,
            Class::Firm => self.limit_bytes,
            _ => self.limit_bytes - room / 8,
        };
        if bytes == 0 || (is_within_class && used.saturating_add(bytes) <= ceiling) {
            usage.bytes += bytes;
            return Ok(());
        }
        drop(by_class);
        Err(DataFusionError::ResourcesExhausted(format!(
            "{} holds {} and needs {} more, which {self} (--memory-limit) does not leave it",
            reservation.consumer().name(),
            format_size(held as u64),
            format_size(bytes as u64),
        )))
    }

    fn reserved(&self) -> usize {
        self.by_class.lock().iter().map(|usage| usage.bytes).sum()
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.limit_bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn greedy(pool: &Arc<dyn MemoryPool>, name: &str, can_spill: bool) -> MemoryReservation {
        let reservation = MemoryConsumer::new(name).with_can_spill(can_spill).register(pool);
        while reservation.try_grow(1).is_ok() {}
        reservation
    }

    #[test]
    fn a_full_sort_leaves_room_for_its_merge_and_for_others() {
        let pool: Arc<dyn MemoryPool> = Arc::new(Pool::new(600));
        let sort = greedy(&pool, "ExternalSorter[0]", true);
        let merge = greedy(&pool, "ExternalSorterMerge[0]", false);
        let join = greedy(&pool, "HashJoinInput[0]", false);
        assert_eq!([sort.size(), merge.size(), join.size()], [120, 360, 120]);
        drop((sort, merge, join));
        assert_eq!(pool.reserved(), 0);
    }

    #[test]
    fn latecomers_get_a_share_and_the_limit_holds() {
        let pool: Arc<dyn MemoryPool> = Arc::new(Pool::new(600));
        let groups: Vec<_> = (0..50).map(|_| greedy(&pool, "Aggregate", true)).collect();
        assert_eq!([groups[0].size(), groups[1].size()], [300, 150]);
        let join = greedy(&pool, "HashJoinInput[0]", false);
        assert_eq!((join.size(), pool.reserved()), (75, 600));
    }
}
