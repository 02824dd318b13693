//! Copies the rows of a sort out of the batches that they came in, once their order is known.

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::interleave_record_batch;
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use flightx_exchange::kernel::{compact, retained_bytes};

use super::entries::Entry;

/// The batches that still have rows to give. Each is freed with its last.
pub(super) struct Unpicked {
    batches: Vec<RecordBatch>,
    rows_left: Vec<usize>,
    /// During a pick, each batch's place among those that it reads.
    read_as: Vec<Option<u32>>,
    memory: MemoryReservation,
}

impl Unpicked {
    pub fn new(batches: Vec<RecordBatch>, memory: MemoryReservation) -> Self {
        let rows_left = batches.iter().map(RecordBatch::num_rows).collect();
        Self { read_as: vec![None; batches.len()], rows_left, batches, memory }
    }

    /// Arrow takes time for each batch that it is given, so it gets only those that it needs.
    pub fn pick(&mut self, entries: &[Entry]) -> Result<RecordBatch> {
        let mut read = Vec::new();
        let mut wanted = Vec::with_capacity(entries.len());
        for (batch, row) in entries.iter().map(Entry::place) {
            let read_as = self.read_as[batch].get_or_insert_with(|| {
                read.push(batch);
                read.len() as u32 - 1
            });
            wanted.push((*read_as as usize, row));
            self.rows_left[batch] -= 1;
        }
        let sources: Vec<_> = read.iter().map(|batch| &self.batches[*batch]).collect();
        let picked = compact(&interleave_record_batch(&sources, &wanted)?)?;
        for batch in read {
            self.read_as[batch] = None;
            if self.rows_left[batch] == 0 {
                self.memory.shrink(retained_bytes(&self.batches[batch]));
                self.batches[batch] = RecordBatch::new_empty(picked.schema());
            }
        }
        Ok(picked)
    }
}
