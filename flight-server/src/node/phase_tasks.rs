//! The tasks that one node has of one phase.
//!
//! They are prepared, started and stopped together. Until they are stopped, a task that has ended
//! keeps its buffer, so that a reader whose connection broke can still resume.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use flightx_exchange::{LaneState, LaneStats, OutputBuffer};
use flightx_planner::plan::{SplitBatch, Step};
use flightx_runtime::{
    BufferSizes, FilterBoard, InputBatch, KeptStore, KeyFilter, SpoolIndex, Spooling, Task,
    TaskSetup, to_exchange_error,
};
use flightx_tables::SpoolFolder;
use futures::future::OptionFuture;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::context::SessionForTasks;
use super::process::Resources;
use super::task_host::{PhaseHost, TaskHost};
use crate::protocol::{NodeId, PhaseId, TaskId, TaskSpec, TaskUpdate};
use crate::{Error, Result};

/// A consumer closes its lane when it leaves, and gives up trying long before this.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
/// A join that is skipped may never report its runtime filter, so a scan waits only this long.
const FILTER_WAIT: Duration = Duration::from_secs(10);

/// All that it takes to make a task.
pub(crate) struct NewTask {
    pub spec: TaskSpec,
    pub plan: Step,
    /// The first of each scan.
    pub splits: Vec<SplitBatch>,
    pub kept: Arc<KeptStore>,
}

pub(crate) struct PhaseTasks {
    host: Arc<PhaseHost>,
    /// On the coordinator, the first is the root.
    tasks: Vec<PreparedTask>,
    filters: Arc<FilterBoard>,
    /// Whether the first task writes to a buffer that it was lent, such as a named exchange's.
    lends_output: bool,
    cpu: Handle,
    stop: CancellationToken,
    running: TaskTracker,
}

struct PreparedTask {
    id: TaskId,
    has_consumers: bool,
    task: Arc<Task>,
}

impl PhaseTasks {
    pub(super) fn new(
        resources: &Resources,
        host: Arc<PhaseHost>,
        context: &SessionForTasks,
        new_tasks: Vec<NewTask>,
        mut output: Option<OutputBuffer>,
    ) -> Result<Self> {
        let addresses = &host.spec.addresses;
        let is_embedded = addresses.get(&host.spec.receiver).is_some_and(|own| own.embedded);
        let sharers = addresses.values().filter(|other| is_embedded && other.embedded).count();
        let sizes = BufferSizes::new(&context.settings, resources.memory_limit)
            .among(addresses.len(), sharers);
        let folder = host
            .spec
            .spool
            .as_ref()
            .map(|name| SpoolFolder::open(name, resources.state.runtime_env()))
            .transpose()?;
        let query_began = SystemTime::now().checked_sub(host.spec.query_age);
        let kept = new_tasks.first().filter(|_| folder.is_some()).map(|task| &task.kept);
        let filters = kept.map(|kept| Arc::clone(&kept.filters)).unwrap_or_default();
        let lends_output = output.is_some();
        let mut tasks = Vec::new();
        for NewTask { mut spec, plan, splits, kept } in new_tasks {
            let TaskSpec { id, consumers, is_toward_client, .. } = spec;
            let batches = std::mem::take(&mut spec.batches);
            let file = Some(id.phase.launch).filter(|launch| *launch > 0);
            let setup = TaskSetup {
                node: host.spec.receiver.to_string(),
                spool: folder.clone().map(|folder| Spooling { folder, file, keeper: spec.keeper }),
                index: id.index,
                tasks: spec.tasks,
                consumers,
                attempt: id.attempts(),
                query_began: query_began.unwrap_or(SystemTime::UNIX_EPOCH),
                sizes: if is_toward_client { sizes.toward_client(consumers == 0) } else { sizes },
                compression: context.settings.compression.0,
                disk: resources.operator_spill.clone(),
                filters: Arc::clone(&filters),
                kept,
                last_reads: host.spec.last_reads.clone(),
                filter_wait: FILTER_WAIT,
                host: Arc::new(TaskHost { phase: Arc::clone(&host), spec }),
            };
            let context = match host.spec.receiver {
                NodeId::COORDINATOR => context.whole(),
                _ => context.without_functions(),
            };
            let task = Task::new(&plan, context, setup, &resources.exchange_memory, output.take());
            let task = task.map_err(|error| to_exchange_error(&error))?;
            splits.into_iter().for_each(|batch| task.add_splits(batch));
            batches.into_iter().for_each(|batch| task.add_input(batch));
            let has_consumers = consumers > 0 && folder.is_none();
            tasks.push(PreparedTask { id, has_consumers, task: Arc::new(task) });
        }
        Ok(Self {
            host,
            tasks,
            filters,
            lends_output,
            cpu: resources.cpu.clone(),
            stop: CancellationToken::new(),
            running: TaskTracker::new(),
        })
    }

    pub fn id(&self) -> PhaseId {
        self.host.spec.id
    }

    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    /// The first task and the buffer that it writes to. Of the coordinator's launch 0, that is the root.
    pub fn root(&self) -> Option<(TaskId, OutputBuffer)> {
        self.tasks.first().map(|root| (root.id, root.task.output().clone()))
    }

    pub(super) fn publish(&self) -> Result<()> {
        for PreparedTask { id, task, .. } in self.tasks.iter().filter(|task| task.has_consumers) {
            self.host.buffers.publish(id.buffer_name(), task.output().clone())?;
        }
        Ok(())
    }

    /// Starts every task, and returns the outcome of the first. Those of the others reach their
    /// consumers through their buffers.
    pub fn start(&self) -> impl Future<Output = Result<SpoolIndex>> + use<> {
        let mut first = None;
        for prepared in &self.tasks {
            let task = Arc::clone(&prepared.task);
            let stop = self.stop.clone();
            let run = async move { stop.run_until_cancelled(task.run()).await };
            let running = self.running.spawn_on(run, &self.cpu);
            first.get_or_insert(running);
        }
        async move {
            let outcome = OptionFuture::from(first).await.and_then(Result::ok).flatten();
            Ok(outcome.ok_or_else(Error::stopping)??)
        }
    }

    /// A task that cannot have its splits fails, since it would otherwise wait for ever.
    pub fn add_splits(&self, id: TaskId, batch: Result<SplitBatch>) {
        let Some(prepared) = self.tasks.iter().find(|task| task.id == id) else { return };
        match batch {
            Ok(batch) => prepared.task.add_splits(batch),
            Err(error) => prepared.task.output().fail(error.into()),
        }
    }

    pub fn add_input(&self, id: TaskId, batch: InputBatch) {
        self.tasks
            .iter()
            .find(|task| task.id == id)
            .into_iter()
            .for_each(|it| it.task.add_input(batch.clone()));
    }

    pub fn post_filter(&self, id: usize, filter: KeyFilter) {
        self.filters.post(id, filter);
    }

    /// Returns whether this call was the one that stopped them.
    pub(super) fn stop(&self, reason: &Error) -> bool {
        if !self.running.close() {
            return false;
        }
        let _ = self.host.released.set(());
        for PreparedTask { id, task, .. } in self.tasks.iter().skip(self.lends_output.into()) {
            self.host.buffers.withdraw(&id.buffer_name());
            task.output().fail(reason.clone().into());
        }
        self.tasks.iter().for_each(|prepared| prepared.task.cancel());
        self.stop.cancel();
        true
    }

    /// Returns when the tasks have been stopped, and have ended.
    pub(super) async fn ended(&self) {
        self.running.wait().await;
    }

    pub(super) fn buffered_bytes(&self) -> usize {
        let lent = self.root().filter(|_| self.lends_output);
        let lent_bytes = lent.map_or(0, |(_, buffer)| buffer.stats().buffered_bytes);
        let all: usize = self.tasks.iter().map(|prepared| prepared.task.buffered_bytes()).sum();
        all.saturating_sub(lent_bytes)
    }

    pub fn stats(&self) -> Vec<TaskUpdate> {
        self.tasks.iter().map(|it| TaskUpdate { task: it.id, stats: it.task.stats() }).collect()
    }

    /// Fails each buffer that is held up by a lane whose consumer has vanished without a word.
    pub fn fail_abandoned(&self) {
        let abandoned = |lane: &LaneStats| {
            matches!(lane.state, LaneState::Waiting | LaneState::Backpressured)
                && lane.readers == 0
                && lane.idle > ABANDONED_AFTER
        };
        for PreparedTask { id, task, .. } in self.tasks.iter().filter(|task| task.has_consumers) {
            let stats = task.output().stats();
            let lane = stats.lanes.iter().position(abandoned);
            if let Some(lane) = lane.filter(|_| stats.backpressured) {
                let message = format!(
                    "consumer {lane} of fragment {} has not been heard from for {} s",
                    id.fragment,
                    ABANDONED_AFTER.as_secs(),
                );
                task.output().fail(Error::unavailable(message).into());
            }
        }
    }
}
