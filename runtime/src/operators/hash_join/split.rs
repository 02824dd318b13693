//! Puts one side of a join on disk, in parts by a hash of its keys.
//!
//! The rows that reach a driver already agree in some bits of the exchange's hash. So that is mixed anew,
//! and differently for each depth at which a part is split again.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::physical_plan::joins::HashJoinExec;
use flightx_exchange::internal::conform;
use flightx_exchange::kernel::{Partitioner, hash_rows};
use flightx_planner::plan::{Expr, nullable};
use futures::TryStreamExt;

use crate::operators::feed::Rows;
use crate::operators::on_disk::{Disk, OnDisk};
use crate::turns;

const PART_BITS: u32 = 5;
const PAGE_ROWS: usize = 8192;

pub(super) struct Splitter {
    schema: SchemaRef,
    keys: Vec<Expr>,
    parts: usize,
    page_bytes: usize,
    disk: Disk,
}

impl Splitter {
    pub fn of_build(join: &HashJoinExec, disk: &Disk, memory_bytes: usize) -> Self {
        Self {
            schema: nullable(&join.left().schema()),
            keys: join.on().iter().map(|(key, _)| Arc::clone(key)).collect(),
            // Under NOT IN, a NULL meets every key.
            parts: if join.null_aware { 1 } else { 1 << PART_BITS },
            page_bytes: (memory_bytes / 2048).clamp(4 << 10, 256 << 10),
            disk: disk.clone(),
        }
    }

    pub fn of_probe(join: &HashJoinExec, disk: &Disk, memory_bytes: usize) -> Self {
        let keys = join.on().iter().map(|(_, key)| Arc::clone(key)).collect();
        Self {
            schema: nullable(&join.right().schema()),
            keys,
            ..Self::of_build(join, disk, memory_bytes)
        }
    }

    pub async fn split(self, mut rows: Rows, depth: u32) -> Result<Vec<OnDisk>> {
        let mut partitioner = Partitioner::by_number(
            Arc::clone(&self.schema),
            self.parts,
            self.page_bytes,
            PAGE_ROWS,
        )?;
        let mut parts = vec![OnDisk::default(); self.parts];
        let mut writer = self.disk.writer();
        let mut full = Vec::new();
        while let Some(batch) = rows.try_next().await? {
            let batch = conform(batch.columns(), batch.num_rows(), &self.schema)?;
            let numbers = self.part_of_each(&batch, depth)?;
            partitioner.load_numbered(batch, numbers)?;
            let mut is_done = false;
            while !is_done {
                is_done = partitioner.fill(self.page_bytes * self.parts, &mut full)?;
                full.drain(..).try_for_each(|(part, page)| writer.add(&page, &mut parts[part]))?;
            }
            turns::give_way().await;
        }
        for (number, part) in parts.iter_mut().enumerate() {
            partitioner.take(number)?.iter().try_for_each(|page| writer.add(page, part))?;
        }
        writer.flush()?;
        Ok(parts)
    }

    fn part_of_each(&self, batch: &RecordBatch, depth: u32) -> Result<ScalarBuffer<u16>> {
        let keys = self.keys.iter().map(|key| key.evaluate(batch)?.into_array(batch.num_rows()));
        let hashes = hash_rows(&keys.collect::<Result<Vec<_>>>()?, batch.num_rows())?;
        let part = |hash: u64| {
            let mixed = (hash ^ (hash >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            ((mixed << (depth * PART_BITS)) >> (u64::BITS - PART_BITS)) as u16
        };
        Ok(hashes.into_iter().map(part).collect())
    }
}
