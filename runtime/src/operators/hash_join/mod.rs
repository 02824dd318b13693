//! Hash joins that spill. DataFusion's join does all the joining, on whatever part of the rows fits.
//!
//! It cannot give rows back, so the build side is gathered here first, and `budget` says whether it fits
//! with its table. If so, the join runs as planned. If not, `split` puts both sides on disk by a hash of their
//! keys, and `parts` joins them part by part. No driver ever waits for another to finish.

mod budget;
mod order;
mod parts;
mod split;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet};
use flightx_exchange::internal::conform;
use flightx_planner::plan::{Plan, follows_probe, nullable, partitions};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use self::budget::Budget;
use self::parts::Parts;
use self::split::Splitter;
use super::feed::{Feed, Rows};
use super::interruptible;
use super::on_disk::{Disk, OnDisk};
use super::stand_in::{OwnWay, stand_in};
use crate::resources::TaskResources;

/// `operator` itself, unless it is a hash join.
pub(crate) fn spilling(resources: &TaskResources, operator: Plan) -> Result<Plan> {
    let Some(planned) = operator.downcast_ref::<HashJoinExec>() else { return Ok(operator) };
    let feeds = [planned.left(), planned.right()].map(Feed::like);
    let join =
        planned.builder().reset_state().with_filter(planned.filter().map(interruptible::filter));
    let join =
        join.with_new_children(feeds.iter().map(|feed| Arc::clone(feed) as Plan).collect())?;
    let metrics = ExecutionPlanMetricsSet::new();
    let join = SpillingJoin {
        build: Arc::clone(planned.left()),
        probe: Arc::clone(planned.right()),
        join: Arc::new(join.build()?),
        feeds,
        shared_build: Mutex::default(),
        probes: Mutex::default(),
        disk: Disk::new(&resources.setup.disk, "a join", &metrics),
        memory_bytes: resources.setup.sizes.memory_bytes,
        metrics,
    };
    Ok(stand_in(operator, join))
}

type SharedBuild = Shared<BoxFuture<'static, Result<Build, Arc<DataFusionError>>>>;

#[derive(Debug)]
struct SpillingJoin {
    build: Plan,
    probe: Plan,
    /// Over `feeds`, which stand for the two inputs.
    join: Arc<HashJoinExec>,
    feeds: [Arc<Feed>; 2],
    /// Where all drivers have one build side.
    shared_build: Mutex<Option<SharedBuild>>,
    /// The parts of each driver's probe side, where only the last driver can join them.
    probes: Mutex<Vec<Vec<OnDisk>>>,
    disk: Disk,
    memory_bytes: usize,
    /// Of what was spilled.
    metrics: ExecutionPlanMetricsSet,
}

#[derive(Clone)]
enum Build {
    /// Its rows are in the feed.
    Fits(Budget),
    Spilled(Arc<Mutex<Vec<OnDisk>>>),
}

impl OwnWay for SpillingJoin {
    fn open(self: Arc<Self>, driver: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let build = match &mut *self.shared_build.lock() {
            Some(shared) => shared.clone(),
            none if self.is_shared() => none.insert(self.gathering(0, &context)?).clone(),
            None => self.gathering(driver, &context)?,
        };
        let probe = self.probe.execute(driver, Arc::clone(&context))?;
        let joined = async move {
            match build.await.map_err(DataFusionError::Shared)? {
                Build::Fits(budget) => {
                    self.feeds[1].put(driver, budget.settled_by(probe));
                    Ok(self.join.execute(driver, budget.context(&context))? as Rows)
                }
                Build::Spilled(parts) => self.join_spilled(driver, parts, probe, context).await,
            }
        };
        Ok(stream::once(joined).try_flatten().boxed())
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let mut all = self.join.metrics()?;
        self.metrics.clone_inner().iter().for_each(|metric| all.push(Arc::clone(metric)));
        Some(all)
    }
}

impl SpillingJoin {
    fn is_shared(&self) -> bool {
        *self.join.partition_mode() == PartitionMode::CollectLeft
    }

    fn gathering(&self, partition: usize, context: &Arc<TaskContext>) -> Result<SharedBuild> {
        let mut rows: Rows = self.build.execute(partition, Arc::clone(context))?;
        let feed = Arc::clone(&self.feeds[0]);
        let splitter = Splitter::of_build(&self.join, &self.disk, self.memory_bytes);
        let mut budget = Budget::new(context, self.memory_bytes);
        let gathering = async move {
            let mut batches = Vec::new();
            while let Some(batch) = rows.try_next().await? {
                let fits = budget.admit(&batch);
                batches.push(Ok(batch));
                if !fits {
                    // The budget goes as soon as the rows that it paid for have.
                    let gathered = stream::iter(batches).chain(budget.settled_by(rows));
                    return Ok(Build::Spilled(Arc::new(
                        splitter.split(gathered.boxed(), 0).await?.into(),
                    )));
                }
            }
            feed.put(partition, stream::iter(batches).boxed());
            Ok(Build::Fits(budget))
        };
        Ok(gathering.map(|build: Result<_>| build.map_err(Arc::new)).boxed().shared())
    }

    async fn join_spilled(
        &self,
        driver: usize,
        build: Arc<Mutex<Vec<OnDisk>>>,
        probe: Rows,
        context: Arc<TaskContext>,
    ) -> Result<Rows> {
        let keeps_order = self.probe.properties().output_ordering().is_some()
            && self.join.maintains_input_order()[1];
        let (join, probe) = match keeps_order {
            true => order::numbered(&self.join, probe)?,
            false => (Arc::clone(&self.join), probe),
        };
        let mut probe =
            Splitter::of_probe(&join, &self.disk, self.memory_bytes).split(probe, 0).await?;
        if self.is_shared() && !follows_probe(*join.join_type()) {
            // A build row's fate depends on the probe rows of all drivers.
            let mut probes = self.probes.lock();
            probes.push(probe);
            if probes.len() < partitions(&self.probe) {
                return Ok(stream::empty().boxed());
            }
            let mut all = std::mem::take(&mut *probes);
            probe = (0..all[0].len())
                .map(|part| OnDisk::join(all.iter_mut().map(|it| std::mem::take(&mut it[part]))))
                .collect();
        }
        let build = if self.is_shared() {
            build.lock().clone()
        } else {
            std::mem::take(&mut *build.lock())
        };
        let metrics = BaselineMetrics::new(&self.metrics, driver);
        let parts = Parts {
            join: Arc::clone(&join),
            context: Arc::clone(&context),
            disk: self.disk.clone(),
            memory_bytes: self.memory_bytes,
            metrics: self.metrics.clone(),
        };
        let mut rows = Arc::new(parts).join_each(build, probe, 0);
        if keeps_order {
            let promised = self.join.properties().output_ordering();
            rows = order::restored(&join.schema(), rows, promised, context)?;
        }
        let schema = nullable(&self.join.schema());
        let typed = move |batch: RecordBatch| {
            metrics.record_output(batch.num_rows());
            Ok(conform(batch.columns(), batch.num_rows(), &schema)?)
        };
        Ok(first_rows(rows, self.join.fetch()).map(move |batch| typed(batch?)).boxed())
    }
}

fn first_rows(rows: Rows, fetch: Option<usize>) -> Rows {
    let Some(fetch) = fetch else { return rows };
    let limited = stream::try_unfold((rows, fetch), async |(mut rows, left)| {
        let batch = if left > 0 { rows.try_next().await? } else { None };
        let batch = batch.map(|batch| batch.slice(0, batch.num_rows().min(left)));
        Ok(batch
            .map(|batch| (batch.num_rows(), batch))
            .map(|(taken, batch)| (batch, (rows, left - taken))))
    });
    limited.boxed()
}
