//! A run: the tasks that one node has of one phase of one attempt at a query.
//!
//! It is prepared, which publishes its buffers; started, once every node has prepared; and released.
//! Until then a task that has ended keeps its buffer, so that a reader can still resume.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use datafusion::common::{DataFusionError, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use flightx_exchange::internal::until_released;
use flightx_exchange::{LaneState, LaneStats, OutputBuffer, Source};
use flightx_planner::filters::{FilterBoard, KeyFilter};
use flightx_planner::settings::Settings;
use flightx_planner::task::{Host, Task, TaskPlan, TaskStats};
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::context::Context;
use super::{Address, INTERNAL, Node};
use crate::{Error, Result, tables};

/// The coordinator's index among a run's nodes. The workers follow.
pub(crate) const COORDINATOR: usize = 0;
/// A consumer closes its lane when it leaves, and gives up trying long before this.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// What all nodes of a run are told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunSpec {
    /// Names the query, the attempt and the phase.
    pub key: String,
    pub settings: Settings,
    /// DataFusion's settings, where the session has changed them.
    pub overrides: Vec<(String, String)>,
    pub nodes: Vec<Address>,
    /// The receiver's index in `nodes`.
    pub own: usize,
    /// By fragment and task, an index in `nodes`.
    pub placement: Vec<Vec<usize>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct TaskSpec {
    pub fragment: usize,
    pub task: usize,
    pub consumers: usize,
    /// Whether it yields the result, or is read by the task that does.
    pub is_toward_client: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TaskUpdate {
    pub fragment: usize,
    pub task: usize,
    pub stats: TaskStats,
}

type FilterReporter = Box<dyn Fn(usize, KeyFilter) + Send + Sync>;

struct Shared {
    node: Weak<Node>,
    spec: RunSpec,
    filters: FilterBoard,
    report_filter: FilterReporter,
    /// Once one node has released the run, all the others do.
    released: Arc<SetOnce<()>>,
}

pub(crate) struct Run {
    shared: Arc<Shared>,
    tasks: Vec<(TaskSpec, Arc<Task>)>,
    /// Whether the first task writes to a buffer that outlives the run.
    lends_output: bool,
    stop: CancellationToken,
    running: TaskTracker,
}

impl RunSpec {
    fn buffer_name(&self, fragment: usize, task: usize) -> String {
        format!("{INTERNAL}{}.{fragment}.{task}", self.key)
    }
}

impl Run {
    /// Makes the tasks. The first one writes to `output`, if that is given.
    pub fn new(
        node: &Arc<Node>,
        spec: RunSpec,
        context: &Context,
        plans: Vec<(TaskSpec, TaskPlan)>,
        mut output: Option<OutputBuffer>,
        report_filter: FilterReporter,
    ) -> Result<Self> {
        let is_coordinator = spec.own == COORDINATOR;
        let settings = spec.settings.clone().within(node.resources.memory_limit);
        let ((filters, released), weak) = (Default::default(), Arc::downgrade(node));
        let shared = Arc::new(Shared { node: weak, spec, filters, report_filter, released });
        let (lends_output, memory) = (output.is_some(), &node.resources.exchange_memory);
        let tasks = plans.into_iter().map(|(spec, plan)| {
            let host = Arc::new(TaskHost { shared: Arc::clone(&shared), spec });
            let context =
                if is_coordinator { context.whole() } else { context.without_functions() };
            let settings = match spec.is_toward_client {
                true => settings.clone().toward_client(spec.consumers == 0),
                false => settings.clone(),
            };
            let task = Task::new(plan, context, settings, memory, host, output.take());
            let task = task.map_err(|error| flightx_planner::task::to_exchange_error(&error))?;
            Ok((spec, Arc::new(task)))
        });
        let tasks = tasks.collect::<Result<_>>()?;
        let (stop, running) = Default::default();
        Ok(Self { shared, tasks, lends_output, stop, running })
    }

    pub fn key(&self) -> &str {
        &self.shared.spec.key
    }

    pub fn tasks(&self) -> usize {
        self.tasks.len()
    }

    /// On the coordinator, the first task is the root.
    pub fn first_output(&self) -> Option<&OutputBuffer> {
        self.tasks.first().map(|(_, task)| task.output())
    }

    pub fn buffered_bytes(&self) -> usize {
        let lent = self.first_output().filter(|_| self.lends_output);
        let lent_bytes = lent.map_or(0, |buffer| buffer.stats().buffered_bytes);
        let all: usize = self.tasks.iter().map(|(_, task)| task.buffered_bytes()).sum();
        all.saturating_sub(lent_bytes)
    }

    pub fn stats(&self) -> Vec<TaskUpdate> {
        let update = |(spec, task): &(TaskSpec, Arc<Task>)| TaskUpdate {
            fragment: spec.fragment,
            task: spec.task,
            stats: task.stats(),
        };
        self.tasks.iter().map(update).collect()
    }

    pub fn post_filter(&self, id: usize, filter: KeyFilter) {
        self.shared.filters.post(id, filter);
    }

    /// Starts every task, and returns the outcome of the first. Those of the others reach their
    /// consumers through their buffers.
    pub fn start(&self, node: &Node) -> impl Future<Output = Result<()>> + use<> {
        let spawn = |(_, task): &(TaskSpec, Arc<Task>)| {
            let (task, stop) = (Arc::clone(task), self.stop.clone());
            let run = async move { stop.run_until_cancelled(task.run()).await };
            self.running.spawn_on(run, &node.resources.cpu)
        };
        let first = self.tasks.iter().map(spawn).collect::<Vec<_>>().into_iter().next();
        async move {
            let outcome = futures::future::OptionFuture::from(first).await;
            Ok(outcome.and_then(Result::ok).flatten().ok_or_else(super::stopping)??)
        }
    }

    /// Fails each buffer that is held up by a lane whose consumer has vanished without a word.
    pub fn fail_abandoned(&self) {
        let abandoned = |lane: &LaneStats| {
            matches!(lane.state, LaneState::Waiting | LaneState::Backpressured)
                && lane.readers == 0
                && lane.idle > ABANDONED_AFTER
        };
        for (spec, task) in self.tasks.iter().filter(|(spec, _)| spec.consumers > 0) {
            let stats = task.output().stats();
            let lane = stats.lanes.iter().position(abandoned);
            if let Some(lane) = lane.filter(|_| stats.backpressured) {
                let message = format!(
                    "consumer {lane} of fragment {} has not been heard from for {} s",
                    spec.fragment,
                    ABANDONED_AFTER.as_secs(),
                );
                task.output().fail(Error::unavailable(message).into());
            }
        }
    }
}

impl Node {
    /// Offers the run's buffers to its consumers.
    pub fn publish(&self, run: Run) -> Result<Arc<Run>> {
        for (spec, task) in run.tasks.iter().filter(|(spec, _)| spec.consumers > 0) {
            let name = run.shared.spec.buffer_name(spec.fragment, spec.task);
            self.buffers.publish(name, task.output().clone())?;
        }
        let run = Arc::new(run);
        self.runs.lock().insert(run.key().to_owned(), Arc::clone(&run));
        Ok(run)
    }

    /// Stops a run's tasks at once, and gives `reason` to whoever still reads them. The future
    /// forgets the run when they have ended, and yields their last statistics.
    pub fn release(
        self: &Arc<Self>,
        key: &str,
        reason: Error,
    ) -> impl Future<Output = Vec<TaskUpdate>> + use<> {
        let run = self.run(key).filter(|run| run.running.close());
        if let Some(run) = &run {
            let _ = run.shared.released.set(());
            for (spec, task) in run.tasks.iter().skip(run.lends_output.into()) {
                self.buffers.withdraw(&run.shared.spec.buffer_name(spec.fragment, spec.task));
                task.output().fail(reason.clone().into());
            }
            run.stop.cancel();
        }
        let node = Arc::clone(self);
        let ended = self.resources.io.spawn(async move {
            let Some(run) = run else { return Vec::new() };
            run.running.wait().await;
            let updates = run.stats();
            node.count(&updates);
            node.runs.lock().remove(run.key());
            updates
        });
        async move { ended.await.unwrap_or_default() }
    }

    fn count(&self, updates: &[TaskUpdate]) {
        let mut totals = self.totals.lock();
        for operator in updates.iter().flat_map(|update| &update.stats.operators) {
            match operator.name.as_str() {
                "TableScan" => totals.rows_scanned += operator.rows,
                "Aggregate" => totals.rows_aggregated += operator.rows,
                name if name.ends_with("Join") => totals.rows_joined += operator.rows,
                _ => {}
            }
        }
    }
}

struct TaskHost {
    shared: Arc<Shared>,
    spec: TaskSpec,
}

impl fmt::Debug for TaskHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec.fmt(f)
    }
}

impl TaskHost {
    fn source(&self, fragment: usize, task: usize, at: usize) -> Result<Source> {
        let node = self.shared.node.upgrade().ok_or_else(super::stopping)?;
        let (run, lane) = (&self.shared.spec, self.spec.task);
        let name = run.buffer_name(fragment, task);
        if at == run.own {
            return Ok(Source::local(node.buffers.buffer(&name)?, lane));
        }
        let peer = run.nodes.get(at).ok_or_else(|| Error::failed("a task is on no node"))?;
        let source = Source::remote(node.connection(peer)?, name, lane);
        Ok(until_released(source, Arc::clone(&self.shared.released)))
    }
}

impl Host for TaskHost {
    fn task(&self) -> usize {
        self.spec.task
    }

    fn tasks(&self) -> usize {
        self.shared.spec.placement.get(self.spec.fragment).map_or(1, Vec::len)
    }

    fn consumers(&self) -> usize {
        self.spec.consumers.max(1)
    }

    fn sources(&self, fragment: usize) -> Result<Vec<Source>, DataFusionError> {
        let places = self.shared.spec.placement.get(fragment).filter(|places| !places.is_empty());
        let places = places.ok_or_else(|| internal_datafusion_err!("no fragment {fragment}"))?;
        let sources = places.iter().enumerate().map(|(task, at)| self.source(fragment, task, *at));
        let passed_on =
            |error| DataFusionError::External(Box::new(flightx_exchange::Error::from(error)));
        sources.collect::<Result<_>>().map_err(passed_on)
    }

    fn filters(&self) -> &FilterBoard {
        &self.shared.filters
    }

    fn report_filter(&self, id: usize, part: KeyFilter) {
        (self.shared.report_filter)(id, part);
    }

    fn write(
        &self,
        spec: &str,
        writer: usize,
        context: Arc<TaskContext>,
        rows: SendableRecordBatchStream,
    ) -> BoxFuture<'static, Result<String, DataFusionError>> {
        let garbled = |cause| internal_datafusion_err!("a COPY is garbled: {cause}");
        let spec = serde_json::from_str::<tables::WriteSpec>(spec).map_err(garbled);
        Box::pin(async move {
            serde_json::to_string(&tables::write(&spec?, writer, context, rows).await?)
                .map_err(garbled)
        })
    }
}
