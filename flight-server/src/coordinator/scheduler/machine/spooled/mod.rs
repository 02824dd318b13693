//! Task retry: each task but a phase's root runs alone, and leaves its output in the spool.
//!
//! A task starts when all that it reads has been committed, on whichever worker has room. The first attempt
//! that ends is committed, and one that is lost with its worker is made again. The root, and the tasks that
//! fill an exchange's homes, start at once and ask for their input, so they set the pace of the last stage.
//! A home that is lost is given up: its readers go on from the spool.

mod filters;
mod stage;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use flightx_exchange::ErrorKind;
use flightx_runtime::{InputBatch, KeyFilter, SpoolIndex};

use self::filters::Filters;
use self::stage::Stage;
use super::context::Context;
use super::events::{Order, QueryEvent, TaskOrder};
use super::phase::{Phase, RELEASE_TIMEOUT};
use super::shape::FragmentShape;
use crate::protocol::{NodeId, PhaseId, TaskId, TaskSpec};
use crate::{Error, Result};

/// Of one query. With two, a worker stays busy while one of them starts or ends.
const TASKS_PER_WORKER: usize = 2;
/// A task that is lost this often may be what kills its workers.
const MAX_LOSSES: usize = 10;
/// How long a query with no worker left waits for a new one.
const REPLACEMENT_TIMEOUT: Duration = Duration::from_secs(60);

/// Of one attempt at a query, through all of its phases.
#[derive(Default)]
pub(super) struct SpooledTasks {
    phase: Option<PhaseId>,
    query_retries: usize,
    root: FragmentShape,
    /// By fragment, those of the running phase.
    stages: BTreeMap<usize, Stage>,
    /// The shared subplans of earlier phases.
    kept: BTreeMap<usize, Stage>,
    filters: Filters,
    /// By number, until their nodes have let go of them.
    launches: BTreeMap<usize, Launch>,
    last_launch: usize,
    served: Option<usize>,
    /// Someone reads the spool itself, so no stage of any phase waits for its consumer.
    runs_ahead: bool,
    without_workers_since: Option<Instant>,
    /// Once it is set, nothing more is launched.
    outcome: Option<Result<()>>,
}

/// One attempt at a task.
struct Launch {
    task: TaskId,
    node: NodeId,
    state: LaunchState,
    since: Instant,
    filter_parts: BTreeMap<usize, KeyFilter>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum LaunchState {
    Preparing,
    Running,
    Releasing,
}

fn first_batches(reader: &FragmentShape) -> Vec<InputBatch> {
    reader
        .sources
        .iter()
        .map(|&fragment| InputBatch { fragment, pages: Vec::new(), is_last: false })
        .collect()
}

fn note_retry(task: TaskId, reason: String, context: &mut Context) {
    context.orders.push(Order::NoteRetry { query: task.phase.query, task: Some(task), reason });
}

impl SpooledTasks {
    pub fn new(served: Option<usize>) -> Self {
        Self { served, ..Self::default() }
    }

    /// Returns the root, as a fragment that has nothing to do with the others.
    pub fn begin_phase(
        &mut self,
        id: PhaseId,
        mut fragments: Vec<FragmentShape>,
        query_retries: usize,
    ) -> FragmentShape {
        self.kept.extend(
            std::mem::take(&mut self.stages).into_iter().filter(|(_, stage)| stage.shape.is_kept),
        );
        let starts_early =
            |shape: &&FragmentShape| shape.consumer.is_none() || !shape.homes.is_empty();
        let paced: Vec<_> =
            fragments.iter().filter(starts_early).flat_map(|shape| shape.sources.clone()).collect();
        self.root = fragments.remove(0);
        for shape in fragments {
            let is_paced = paced.contains(&shape.id) && shape.homes.is_empty() && !self.runs_ahead;
            self.stages.insert(shape.id, Stage::new(shape, is_paced));
        }
        self.filters = Filters::new(&mut self.stages);
        self.phase = Some(id);
        self.query_retries = query_retries;
        self.outcome = None;
        FragmentShape { sources: Vec::new(), builds_filters: Vec::new(), ..self.root.clone() }
    }

    pub fn waits_for_workers(&self) -> bool {
        self.without_workers_since.is_some()
    }

    pub fn batches_of_root(&self) -> Vec<InputBatch> {
        first_batches(&self.root)
    }

    pub fn takes(event: &QueryEvent) -> bool {
        matches!(event, QueryEvent::InputWanted { .. } | QueryEvent::RunAhead)
            || event.phase().is_some_and(|phase| phase.launch > 0)
    }

    pub fn handle(&mut self, event: QueryEvent, context: &mut Context) {
        let Some(id) = event.phase() else {
            self.runs_ahead = true;
            return self.stages.values_mut().for_each(|stage| stage.is_paced = false);
        };
        let launch = self.launches.get_mut(&id.launch).filter(|launch| launch.task.phase == id);
        let Some(launch) = launch else {
            if let QueryEvent::InputWanted { task, fragment } = event
                && self.phase == Some(id)
            {
                self.stages
                    .entry(fragment)
                    .and_modify(|stage| stage.wanted_by(task, NodeId::COORDINATOR));
            }
            return;
        };
        match (launch.state, event) {
            (LaunchState::Preparing, QueryEvent::Prepared { node, outcome: Ok(()), .. })
                if node == launch.node =>
            {
                launch.state = LaunchState::Running;
                let wanted = &self.stages[&launch.task.fragment].shape.uses_filters;
                self.filters.send(wanted, &self.stages, id, node, context.orders);
                context.orders.push(Order::Start { phase: id, node });
            }
            (LaunchState::Preparing, QueryEvent::Prepared { outcome: Err(error), .. })
            | (LaunchState::Running, QueryEvent::Spooled { outcome: Err(error), .. }) => {
                let task = launch.task;
                self.release(id.launch, context);
                self.failed(task, error, context);
            }
            (LaunchState::Running, QueryEvent::Spooled { outcome: Ok(index), .. }) => {
                let parts = std::mem::take(&mut launch.filter_parts);
                let took = context.now.saturating_duration_since(launch.since);
                let task = launch.task;
                self.filters.add(task.fragment, parts);
                self.commit(task, index, took, context);
            }
            (LaunchState::Running, QueryEvent::FilterPart { id, part, .. }) => {
                drop(launch.filter_parts.insert(id, part))
            }
            (LaunchState::Running, QueryEvent::InputWanted { task, fragment }) => {
                self.stages.entry(fragment).and_modify(|stage| stage.wanted_by(task, launch.node));
            }
            (LaunchState::Releasing, QueryEvent::Released { .. }) => {
                self.forget(id.launch, context)
            }
            _ => {}
        }
    }

    pub fn lost(&mut self, worker: NodeId, error: &Error, context: &mut Context) {
        let there = self.launches.extract_if(.., |_, launch| launch.node == worker);
        let broken: Vec<_> =
            there.filter(|(_, launch)| launch.state != LaunchState::Releasing).collect();
        broken.iter().for_each(|(_, launch)| self.ceased(launch.task));
        broken.iter().for_each(|(_, launch)| self.failed(launch.task, error.clone(), context));
    }

    fn stage(&mut self, task: TaskId) -> &mut Stage {
        self.stages.get_mut(&task.fragment).expect("a phase ends only after its launches")
    }

    fn commit(&mut self, task: TaskId, index: SpoolIndex, took: Duration, context: &mut Context) {
        context.orders.push(Order::Commit { task, index: index.clone() });
        self.stage(task).commit(task.index, index, took);
        self.release_all(
            |other| (other.fragment, other.index) == (task.fragment, task.index),
            context,
        );
    }

    /// Only a task whose worker has gone, or is going, is run again.
    fn failed(&mut self, task: TaskId, error: Error, context: &mut Context) {
        let stage = self.stage(task);
        let losses = &mut stage.tasks[task.index].losses;
        *losses += 1;
        let losses = *losses;
        if stage.shape.is_on_coordinator
            || !matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Cancelled)
        {
            self.stop(Err(error), context);
        } else if !stage.shape.homes.is_empty() {
            self.commit(task, SpoolIndex::new(), Duration::ZERO, context);
        } else if losses == MAX_LOSSES {
            self.stop(
                Err(Error::unavailable(format!(
                    "{error}, and a task has been lost {losses} times"
                ))),
                context,
            );
        } else {
            tracing::info!(
                "running task {}.{} of query {} again, because {error}",
                task.fragment,
                task.index,
                task.phase.query
            );
            note_retry(task, error.to_string(), context);
        }
    }

    /// The first outcome counts.
    pub fn stop(&mut self, outcome: Result<()>, context: &mut Context) {
        self.outcome.get_or_insert(outcome);
        self.release_all(|_| true, context);
    }

    fn release_all(&mut self, is_chosen: impl Fn(TaskId) -> bool, context: &mut Context) {
        let chosen = self.live().filter(|launch| is_chosen(launch.task));
        for number in chosen.map(|launch| launch.task.phase.launch).collect::<Vec<_>>() {
            self.release(number, context);
        }
    }

    fn release(&mut self, number: usize, context: &mut Context) {
        let Some(launch) = self.launches.get_mut(&number) else { return };
        launch.state = LaunchState::Releasing;
        launch.since = context.now;
        let task = launch.task;
        context.orders.push(Order::Release {
            phase: task.phase,
            node: launch.node,
            outcome: Ok(()),
        });
        self.ceased(task);
    }

    /// The attempt no longer runs, nor reads.
    fn ceased(&mut self, task: TaskId) {
        self.stage(task).tasks[task.index].running -= 1;
        let sources =
            self.stages.values_mut().filter(|stage| stage.shape.consumer == Some(task.fragment));
        sources.for_each(|source| source.forget_reader(task.index));
    }

    fn forget(&mut self, number: usize, context: &mut Context) {
        if let Some(launch) = self.launches.remove(&number) {
            context.workers.return_leases(&[launch.node]);
        }
    }

    fn live(&self) -> impl Iterator<Item = &Launch> {
        self.launches.values().filter(|launch| launch.state != LaunchState::Releasing)
    }

    /// Does what has become due, and keeps step with `root`. Returns the outcome, once no node has a task.
    pub fn advance(&mut self, root: &mut Phase, context: &mut Context) -> Option<Result<()>> {
        if root.is_started && root.works_on(NodeId::COORDINATOR) && self.outcome.is_none() {
            self.filters.send(
                &self.root.uses_filters,
                &self.stages,
                root.id,
                NodeId::COORDINATOR,
                context.orders,
            );
        } else if root.outcome().is_some() {
            let sources = self
                .stages
                .values_mut()
                .filter(|stage| self.root.sources.contains(&stage.shape.id));
            sources.for_each(|source| source.forget_reader(0));
        }
        let is_served =
            self.served.and_then(|id| self.stages.get(&id)).is_none_or(Stage::is_complete);
        match root.outcome() {
            Some(Err(error)) => self.stop(Err(error.clone()), context),
            outcome if is_served && (outcome.is_some() || root.has_root_ended) => {
                self.stop(Ok(()), context)
            }
            _ if self.outcome.is_none() => self.launch_due(root.id, context),
            _ => {}
        }
        if let Some(Err(error)) = &self.outcome {
            root.end(Err(error.clone()), context.now, context.orders);
        }
        let is_overdue = |launch: &&Launch| {
            let waited = context.now.saturating_duration_since(launch.since);
            launch.state == LaunchState::Releasing
                && launch.node != NodeId::COORDINATOR
                && waited >= RELEASE_TIMEOUT
        };
        let overdue: Vec<_> =
            self.launches.values().filter(is_overdue).map(|it| it.task.phase.launch).collect();
        overdue.into_iter().for_each(|number| self.forget(number, context));
        self.outcome.clone().filter(|_| self.launches.is_empty())
    }

    fn launch_due(&mut self, phase: PhaseId, context: &mut Context) {
        let mut workers = context.workers.active();
        // Small queries take turns at being on the first.
        let first = phase.query.number % workers.len().max(1);
        workers.rotate_left(first);
        let ahead = TASKS_PER_WORKER * workers.len().max(1) + 1;
        self.stages.values_mut().for_each(|stage| stage.answer_readers(context.orders));
        let is_ready = |stage: &&Stage| {
            !stage.is_complete() && stage.waits_for.iter().all(|id| self.stages[id].is_complete())
        };
        let ready: Vec<_> =
            self.stages.values().rev().filter(is_ready).map(|stage| stage.shape.id).collect();
        let mut lacks_room = false;
        for fragment in ready {
            while let Some(index) = self.stages[&fragment].next_due(ahead) {
                let shape = &self.stages[&fragment].shape;
                let fixed = shape
                    .homes
                    .get(index)
                    .copied()
                    .or(shape.is_on_coordinator.then_some(NodeId::COORDINATOR));
                let task = phase.task(fragment, index);
                match fixed.or_else(|| self.least_busy(&workers, TASKS_PER_WORKER)) {
                    Some(node) if context.workers.is_alive(node) => {
                        self.launch(task, node, context)
                    }
                    Some(_lost_home) => {
                        self.commit(task, SpoolIndex::new(), Duration::ZERO, context)
                    }
                    None => {
                        lacks_room = true;
                        break;
                    }
                }
            }
        }
        if !lacks_room {
            self.help_a_straggler(&workers, context);
        }
        let since = self.without_workers_since.unwrap_or(context.now);
        self.without_workers_since =
            (lacks_room && workers.is_empty() && self.load(|_| true) == 0).then_some(since);
        if self.without_workers_since.is_some_and(|since| {
            context.now.saturating_duration_since(since) >= REPLACEMENT_TIMEOUT
        }) {
            self.stop(Err(context.workers.none_available()), context);
        }
    }

    /// The tasks at work on these nodes. One that fills a home mostly waits, and does not count.
    fn load(&self, is_chosen: impl Fn(NodeId) -> bool) -> usize {
        let works = |launch: &&Launch| self.stages[&launch.task.fragment].shape.homes.is_empty();
        self.live().filter(|launch| is_chosen(launch.node)).filter(works).count()
    }

    fn least_busy(&self, workers: &[NodeId], below: usize) -> Option<NodeId> {
        let loads = workers.iter().map(|worker| (self.load(|node| node == *worker), *worker));
        loads
            .filter(|(load, _)| *load < below)
            .min_by_key(|(load, _)| *load)
            .map(|(_, worker)| worker)
    }

    fn help_a_straggler(&mut self, workers: &[NodeId], context: &mut Context) {
        let straggles = |launch: &&Launch| {
            let stage = &self.stages[&launch.task.fragment];
            stage.shape.homes.is_empty()
                && stage.is_straggler(
                    launch.task.index,
                    context.now.saturating_duration_since(launch.since),
                )
        };
        let Some(&Launch { task, node, .. }) = self.live().find(straggles) else { return };
        if let Some(idle) = self.least_busy(workers, 1) {
            let reason =
                format!("it took far longer on {node} than its fellows, and {idle} was idle");
            note_retry(task, reason, context);
            self.launch(task, idle, context);
        }
    }

    /// `task` is any attempt at it.
    fn launch(&mut self, task: TaskId, node: NodeId, context: &mut Context) {
        self.last_launch += 1;
        let phase = PhaseId { launch: self.last_launch, ..task.phase };
        let state = &mut self.stage(task).tasks[task.index];
        let task = TaskId { phase, attempt: state.attempts, ..task };
        state.attempts += 1;
        state.running += 1;
        let order = TaskOrder { grants: state.grants.clone(), spec: self.spec(task) };
        context.workers.lease(node);
        context.orders.push(Order::Prepare {
            phase,
            retries: self.query_retries,
            tasks: [(node, vec![order])].into(),
        });
        let launch = Launch {
            task,
            node,
            state: LaunchState::Preparing,
            since: context.now,
            filter_parts: BTreeMap::new(),
        };
        self.launches.insert(phase.launch, launch);
    }

    fn spec(&self, id: TaskId) -> TaskSpec {
        let shape = &self.stages[&id.fragment].shape;
        let mut batches = match shape.homes.is_empty() {
            true => shape.sources.iter().map(|source| self.stages[source].lane(id.index)).collect(),
            false => first_batches(shape),
        };
        // Rows that a root has kept are in the coordinator's memory.
        let keeper = shape.keeper.and_then(|keeper| self.kept.get(&keeper));
        batches.extend(keeper.map(|keeper| keeper.kept_by(id.index)));
        TaskSpec {
            id,
            tasks: shape.tasks,
            consumers: shape
                .consumer
                .and_then(|consumer| self.stages.get(&consumer))
                .map_or(1, |it| it.shape.tasks),
            is_toward_client: false,
            inputs: Vec::new(),
            batches,
            keeper: keeper.map(|keeper| keeper.shape.id),
        }
    }
}
