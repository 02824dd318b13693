//! Joins the parts of two sides that are on disk.
//!
//! A build part that does not fit is split again. Where that does not help, as with one huge key, the side
//! whose rows the join keeps or marks is taken a chunk at a time, and each chunk meets all of the other side.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{JoinType, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder, PartitionMode};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricValue};
use flightx_exchange::internal::Extent;
use flightx_planner::plan::Plan;
use futures::{StreamExt, TryStreamExt, stream};

use super::budget::Budget;
use super::split::Splitter;
use crate::operators::feed::{Feed, Rows};
use crate::operators::on_disk::{Disk, OnDisk, read_page};

/// By then, the keys that are still together have the same hash.
const MAX_DEPTH: u32 = 8;

pub(super) struct Parts {
    pub join: Arc<HashJoinExec>,
    pub context: Arc<TaskContext>,
    pub disk: Disk,
    pub memory_bytes: usize,
    pub metrics: ExecutionPlanMetricsSet,
}

/// Rows in memory, with the budget for their table.
struct Chunk {
    batches: Vec<Result<RecordBatch>>,
    budget: Budget,
}

/// A variant of the join, and whether its probe side is the one to hold in memory.
#[derive(Clone, Copy)]
enum Pass {
    Straight(JoinType),
    Swapped,
    /// The probe rows without a match, as they are.
    UnmatchedProbe,
}

impl Parts {
    /// Both sides have been split at `depth`.
    pub fn join_each(self: Arc<Self>, build: Vec<OnDisk>, probe: Vec<OnDisk>, depth: u32) -> Rows {
        let all_rows: usize = build.iter().map(|part| part.rows).sum();
        let join = move |(build, probe): (OnDisk, OnDisk)| {
            let can_split = depth < MAX_DEPTH && build.rows < all_rows;
            Arc::clone(&self).join_one(build, probe, can_split.then_some(depth + 1))
        };
        stream::iter(build.into_iter().zip(probe)).then(join).try_flatten().boxed()
    }

    async fn join_one(
        self: Arc<Self>,
        build: OnDisk,
        probe: OnDisk,
        next_depth: Option<u32>,
    ) -> Result<Rows> {
        let kind = *self.join.join_type();
        let mut pages = build.pages.iter().cloned().collect();
        let chunk = self.load(&mut pages).await?;
        if pages.is_empty() {
            return self.run(Pass::Straight(kind), chunk, probe.read());
        }
        drop(chunk);
        if let Some(depth) = next_depth {
            let build = Splitter::of_build(&self.join, &self.disk, self.memory_bytes)
                .split(build.read(), depth)
                .await?;
            let probe = Splitter::of_probe(&self.join, &self.disk, self.memory_bytes)
                .split(probe.read(), depth)
                .await?;
            return Ok(self.join_each(build, probe, depth));
        }
        use JoinType::*;
        Ok(match kind {
            Inner | Left | LeftSemi | LeftAnti | LeftMark => {
                self.by_chunks(Pass::Straight(kind), build, probe)
            }
            Right | RightSemi | RightAnti | RightMark => {
                self.by_chunks(Pass::Swapped, probe, build)
            }
            Full => {
                let unmatched =
                    Arc::clone(&self).by_chunks(Pass::UnmatchedProbe, probe.clone(), build.clone());
                let nothing = self.load(&mut VecDeque::new()).await?;
                let padded = self.run(Pass::Straight(Full), nothing, unmatched)?;
                self.by_chunks(Pass::Straight(Left), build, probe).chain(padded).boxed()
            }
        })
    }

    fn by_chunks(self: Arc<Self>, pass: Pass, chunked: OnDisk, other: OnDisk) -> Rows {
        let state = (self, VecDeque::from(chunked.pages), other);
        let runs = stream::try_unfold(state, move |(parts, mut pages, other)| async move {
            if pages.is_empty() {
                return Result::<_>::Ok(None);
            }
            let chunk = parts.load(&mut pages).await?;
            Ok(Some((parts.run(pass, chunk, other.read())?, (parts, pages, other))))
        });
        runs.try_flatten().boxed()
    }

    /// Takes as many of `pages` as fit, and at least one.
    async fn load(&self, pages: &mut VecDeque<Extent>) -> Result<Chunk> {
        let mut chunk =
            Chunk { batches: Vec::new(), budget: Budget::new(&self.context, self.memory_bytes) };
        while let Some(page) = pages.front() {
            let batch = read_page(page.clone()).await?;
            if !chunk.budget.admit(&batch) && !chunk.batches.is_empty() {
                break;
            }
            chunk.batches.push(Ok(batch));
            pages.pop_front();
        }
        Ok(chunk)
    }

    fn run(&self, pass: Pass, chunk: Chunk, other: Rows) -> Result<Rows> {
        let held = stream::iter(chunk.batches).boxed();
        let other = chunk.budget.settled_by(other);
        let over = |build: Rows, probe: Rows| -> Result<HashJoinExecBuilder> {
            let inputs = vec![
                Feed::of(&self.join.left().schema(), build),
                Feed::of(&self.join.right().schema(), probe),
            ];
            let builder = self.join.builder().reset_state().with_fetch(None).recompute_properties();
            builder.with_partition_mode(PartitionMode::CollectLeft).with_new_children(inputs)
        };
        let plan: Plan = match pass {
            Pass::Straight(kind) => over(held, other)?.with_type(kind).build_exec()?,
            Pass::Swapped => over(other, held)?.build()?.swap_inputs(PartitionMode::CollectLeft)?,
            Pass::UnmatchedProbe => {
                let anti = over(other, held)?.with_type(JoinType::RightAnti).with_projection(None);
                anti.build()?.swap_inputs(PartitionMode::CollectLeft)?
            }
        };
        let rows = plan.execute(0, chunk.budget.context(&self.context))?;
        let metrics = plan.metrics().unwrap_or_default();
        let times =
            metrics.iter().filter(|it| matches!(it.value(), MetricValue::ElapsedCompute(_)));
        times.for_each(|time| self.metrics.register(Arc::clone(time)));
        Ok(rows)
    }
}
