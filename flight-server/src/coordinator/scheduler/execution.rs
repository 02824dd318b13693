//! Carries out the scheduler's orders for one query, in turn, and reports what comes of them.
//!
//! It decides nothing. It holds what the state machine must not: the plan, the coordinator's own
//! tasks, and the destination. An order for a worker becomes a message on that worker's control stream, and
//! the same order for the coordinator becomes a call on its node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flightx_exchange::OutputBuffer;
use flightx_planner::explain::Report;
use flightx_planner::fragment::{ClusterSize, SendCheck};
use flightx_planner::plan::{DistributedPlan, Retry, Settings};
use flightx_runtime::{KeptStore, KeyFilter};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, TryFutureExt};
use prost::Message;
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};

use super::destination::{Delivery, Destination, resolve_subquery};
use super::dispatcher::Dispatcher;
use super::job::{EarlyPlan, Job, Planned};
use super::launch::{self, Launch};
use super::machine::{Admission, Order, Policy, QueryEvent, SplitGrant, TaskOrder};
use super::stall::StallWatch;
use crate::coordinator::history::Query;
use crate::coordinator::spool::{QueryFolder, SpooledRows};
use crate::node::PhaseTasks;
use crate::protocol::{HEARTBEAT, NO_BODY, NodeId, PhaseId, PhaseSpec, TaskId, ToWorker};
use crate::{Error, Result};

/// How long the last statistics of the coordinator's own tasks are waited for.
const OWN_RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// Dropping it before its end cancels the query on every node.
pub(crate) struct Execution {
    dispatcher: Arc<Dispatcher>,
    query: Arc<Query>,
    job: Arc<Job>,
    destination: Destination,
    inbox: mpsc::UnboundedReceiver<Order>,
    /// An order that [`Self::wait_until_planned`] has taken from the inbox, and left undone.
    held_back: Option<Order>,
    early_plan: Option<EarlyPlan>,
    /// Until it has left the queue.
    submitted: Option<Instant>,
    /// Of the current attempt.
    plan: Option<Arc<DistributedPlan>>,
    /// Until the attempt begins, and the history takes it.
    report: Option<Report>,
    /// What the coordinator keeps of the attempt's shared subplans.
    kept: Arc<KeptStore>,
    /// The workers that may keep such rows, which must be told when the query is over.
    keepers: BTreeSet<NodeId>,
    /// Under task retry: the attempt's files.
    folder: Option<Arc<QueryFolder>>,
    /// The fragment that fills an exchange's homes, and what it has committed.
    served: Option<(usize, Arc<SpooledRows>)>,
    stall: StallWatch,
    /// The tasks that each node has been given, until it is told to start them.
    prepared: BTreeMap<(PhaseId, NodeId), Vec<TaskId>>,
    /// Of the current phase.
    own: Option<OwnPart>,
    /// The end of the root and of its destination, each as the event that it will be.
    awaited: FuturesUnordered<BoxFuture<'static, QueryEvent>>,
    heartbeat: Interval,
    has_reported_abort: bool,
}

/// The coordinator's part of a phase.
struct OwnPart {
    tasks: Arc<PhaseTasks>,
    has_workers: bool,
}

impl Execution {
    /// Hands a query to the scheduler. Nothing happens to it until the execution is driven.
    pub async fn submit(
        dispatcher: &Arc<Dispatcher>,
        query: &Arc<Query>,
        job: Arc<Job>,
        early_plan: Option<EarlyPlan>,
        mut policy: Policy,
    ) -> Result<Self> {
        policy.may_retry &= Settings::of(job.state.config_options()).retry.0 != Retry::None;
        // The last query of this client may still hold a slot and memory.
        let settled = async {
            match policy.queues {
                true if dispatcher.admission(Admission::is_full) => {
                    dispatcher.history.all_settled().await;
                }
                true => dispatcher.history.settled().await,
                false => {}
            }
            Ok(())
        };
        query.unless_aborted(settled).await?;
        let mut heartbeat = interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            inbox: dispatcher.submit(query, policy),
            dispatcher: Arc::clone(dispatcher),
            query: Arc::clone(query),
            job,
            destination: Destination::Nowhere,
            held_back: None,
            early_plan,
            submitted: Some(Instant::now()),
            plan: None,
            report: None,
            kept: Arc::default(),
            keepers: BTreeSet::new(),
            folder: None,
            served: None,
            stall: StallWatch::default(),
            prepared: BTreeMap::new(),
            own: None,
            awaited: FuturesUnordered::new(),
            heartbeat,
            has_reported_abort: false,
        })
    }

    /// Returns once the query has a plan and workers for it, before any node has heard of it.
    pub async fn wait_until_planned(&mut self) -> Result<()> {
        loop {
            match self.next_order().await {
                Order::Plan { cluster, check, .. } => self.plan(cluster, check).await,
                Order::Finish { outcome, .. } => return outcome,
                order => {
                    self.held_back = Some(order);
                    return Ok(());
                }
            }
        }
    }

    /// For a named exchange under task retry, once it is planned.
    pub fn spooled_rows(&self) -> Option<Arc<SpooledRows>> {
        self.served.as_ref().map(|(_, rows)| Arc::clone(rows))
    }

    /// Runs the query to its end, with its rows going to `destination`.
    pub fn run(mut self, destination: Destination) -> BoxFuture<'static, Result<()>> {
        self.destination = destination;
        let running = async move {
            loop {
                match self.next_order().await {
                    Order::Plan { cluster, check, .. } => self.plan(cluster, check).await,
                    Order::Prepare { phase, retries, tasks } => {
                        let outcome = self.prepare(phase, retries, tasks).await;
                        let node = NodeId::COORDINATOR;
                        self.post(QueryEvent::Prepared { phase, node, outcome });
                    }
                    Order::Start { phase, node } => self.start(phase, node),
                    Order::Splits { task, node, grant } => {
                        if let Err(error) = self.send_splits(task, node, &grant) {
                            self.post(QueryEvent::Cancelled(error));
                        }
                    }
                    Order::Input { task, node: NodeId::COORDINATOR, batch } => {
                        self.dispatcher
                            .node
                            .phase(task.phase)
                            .into_iter()
                            .for_each(|own| own.add_input(task, batch.clone()));
                    }
                    Order::Input { task, node, batch } => {
                        self.tell(node, &ToWorker::Input { task, batch }, NO_BODY)
                    }
                    Order::Commit { task, index } => {
                        self.query.note_commit(task);
                        if let Some((_, rows)) =
                            self.served.as_ref().filter(|(id, _)| *id == task.fragment)
                        {
                            rows.add(index);
                        }
                    }
                    Order::Filter { phase, nodes, id, filter } => {
                        self.send_filter(phase, &nodes, id, filter);
                    }
                    Order::Release { phase, node, outcome } => self.release(phase, node, outcome),
                    Order::NoteRetry { task, reason, .. } => self.query.note_retry(task, &reason),
                    Order::Finish { outcome, .. } => return outcome,
                    Order::Dismiss(_) => {}
                }
            }
        };
        running.boxed()
    }

    /// Meanwhile, it tells the scheduler what happens on this side.
    async fn next_order(&mut self) -> Order {
        if let Some(order) = self.held_back.take() {
            return order;
        }
        loop {
            tokio::select! {
                biased;
                Some(order) = self.inbox.recv() => return order,
                reason = self.query.aborted(), if !self.has_reported_abort => {
                    self.has_reported_abort = true;
                    self.post(QueryEvent::Cancelled(reason));
                }
                Some(event) = self.awaited.next() => self.post(event),
                _ = self.heartbeat.tick() => self.look_at_own_tasks(),
            }
        }
    }

    fn post(&self, event: QueryEvent) {
        self.dispatcher.post(self.query.id, event);
    }

    /// If the worker has been lost, the scheduler is already dealing with that.
    fn tell(&self, worker: NodeId, message: &ToWorker, body: Bytes) {
        self.dispatcher.member(worker).inspect(|member| member.link.send(message, body));
    }

    async fn plan(&mut self, cluster: ClusterSize, check: SendCheck) {
        let began = Instant::now();
        let queued = self.submitted.take().map_or(Duration::ZERO, |submitted| began - submitted);
        let fits = |early: &EarlyPlan| early.cluster == cluster && check != SendCheck::Always;
        let resources = Arc::clone(&self.dispatcher.node.resources);
        let planning = match self.early_plan.take().filter(fits) {
            Some(early) => early.finish().boxed(),
            None => Arc::clone(&self.job).plan(resources, cluster, SendCheck::Always).boxed(),
        };
        let planned = self.query.unless_aborted(planning).await;
        self.query.note_delay(queued, began.elapsed());
        let shape = planned.and_then(|Planned { plan, report, shape }| {
            self.open_spool(&plan, shape.served)?;
            self.plan = Some(plan);
            self.kept = Arc::default();
            self.report = Some(report);
            Ok(shape)
        });
        self.post(QueryEvent::Planned(shape));
    }

    fn open_spool(&mut self, plan: &DistributedPlan, served: Option<usize>) -> Result<()> {
        self.folder = None;
        self.served = None;
        if !plan.is_spooled {
            return Ok(());
        }
        let spool = self.dispatcher.spool.as_ref().ok_or_else(Error::no_spool)?;
        let id = self.query.id;
        let folder =
            self.folder.insert(spool.folder(format!("{id}-{:08x}", rand::random::<u32>())));
        let Some(fragment) = served.map(|id| &plan.fragments[id]) else { return Ok(()) };
        let schema = fragment.page_schema()?;
        let dispatcher = Arc::clone(&self.dispatcher);
        let run_ahead = Box::new(move || dispatcher.post(id, QueryEvent::RunAhead));
        self.served = Some((
            fragment.id,
            SpooledRows::new(Arc::clone(folder), schema, fragment.tasks(), run_ahead),
        ));
        Ok(())
    }

    fn current_plan(&self) -> Result<Arc<DistributedPlan>> {
        self.plan.clone().ok_or_else(|| Error::failed("the query has no plan"))
    }

    /// Makes the coordinator's tasks, and sends each worker its own.
    async fn prepare(
        &mut self,
        phase: PhaseId,
        retries: usize,
        tasks: BTreeMap<NodeId, Vec<TaskOrder>>,
    ) -> Result<()> {
        let plan = self.current_plan()?;
        if let Some(report) = self.report.take() {
            self.query.begin_attempt(phase.attempt, retries, report);
        }
        for (node, orders) in &tasks {
            self.prepared
                .insert((phase, *node), orders.iter().map(|order| order.spec.id).collect());
        }
        let is_spooled = plan.is_spooled;
        let keeps_rows = plan.keeps_rows || is_spooled;
        let output = match plan.phases[phase.index].is_subquery() || phase.launch > 0 {
            true => None,
            false => self.destination.buffer(&self.job, &plan)?,
        };
        self.keepers.extend(tasks.keys().filter(|_| keeps_rows));
        let spec = PhaseSpec {
            keeps_rows,
            last_reads: plan.last_reads(phase.index),
            spool: self.folder.as_ref().map(|folder| folder.files().name()),
            id: phase,
            changed_settings: self.job.changed_settings.clone(),
            drivers: plan.drivers,
            query_age: self.query.age(),
            addresses: BTreeMap::new(),
            receiver: NodeId::COORDINATOR,
        };
        let node = &self.dispatcher.node;
        let kept = Arc::clone(&self.kept);
        let launch = Launch::new(Arc::clone(&self.dispatcher), plan, spec, tasks, output, kept);
        let launch = self.query.unless_aborted(node.resources.on_own_thread(launch)).await?;
        let has_workers = !launch.messages.is_empty() || is_spooled;
        let own_tasks = launch.own_tasks.map(|tasks| node.publish(tasks)).transpose()?;
        if phase.launch == 0 {
            self.own = own_tasks.map(|tasks| OwnPart { tasks, has_workers });
        }
        for (member, message, body) in launch.messages {
            member.link.send(&message, body);
        }
        Ok(())
    }

    fn start(&mut self, phase: PhaseId, node: NodeId) {
        for task in self.prepared.remove(&(phase, node)).unwrap_or_default() {
            self.query.note_start(task, node);
        }
        match node {
            NodeId::COORDINATOR if phase.launch > 0 => self.start_own_spooled(phase),
            NodeId::COORDINATOR => self.start_own(phase),
            worker => self.tell(worker, &ToWorker::Start { phase }, NO_BODY),
        }
    }

    /// Starts the coordinator's tasks, and the destination that reads their root.
    fn start_own(&mut self, phase: PhaseId) {
        let (Some(own), Some(plan)) = (&self.own, self.plan.clone()) else { return };
        let Some((root, buffer)) = own.tasks.root() else { return };
        let root_ended = own.tasks.start().map_ok(drop);
        let is_subquery = plan.phases[phase.index].is_subquery();
        let delivered = move |outcome| QueryEvent::Delivered { phase, outcome };
        // An exchange outlives its query, so that has done its part when the root ends.
        if matches!(self.destination, Destination::Exchange(_)) && !is_subquery {
            return self.awaited.push(root_ended.map(delivered).boxed());
        }
        let consumed = match is_subquery {
            true => {
                async move { resolve_subquery(&plan.phases[phase.index], &buffer).await }.boxed()
            }
            false => self.consume_result(buffer, own.has_workers),
        };
        self.awaited.push(consumed.map(delivered).boxed());
        let ended = move |outcome| QueryEvent::TaskEnded { task: root, outcome };
        self.awaited.push(root_ended.map(ended).boxed());
    }

    fn start_own_spooled(&self, phase: PhaseId) {
        let Some(tasks) = self.dispatcher.node.phase(phase) else { return };
        let Some((task, _)) = tasks.root() else { return };
        let dispatcher = Arc::clone(&self.dispatcher);
        let ended =
            move |outcome| dispatcher.post(phase.query, QueryEvent::Spooled { task, outcome });
        self.dispatcher.node.resources.io.spawn(tasks.start().map(ended));
    }

    fn consume_result(
        &self,
        buffer: OutputBuffer,
        has_workers: bool,
    ) -> BoxFuture<'static, Result<()>> {
        let destination = self.destination.clone();
        let query = Arc::clone(&self.query);
        let consuming = async move {
            destination.consume(&buffer).await?;
            // The client need not wait for the workers to let go of their tasks.
            if let Destination::Client(deliveries) = destination
                && has_workers
                && query.mark_answered()
            {
                let _ = deliveries.send(Delivery::End(Ok(())));
            }
            Ok(())
        };
        consuming.boxed()
    }

    fn send_splits(&self, task: TaskId, node: NodeId, grant: &SplitGrant) -> Result<()> {
        let plan = self.current_plan()?;
        let fragment = &plan.fragments[task.fragment];
        if node != NodeId::COORDINATOR {
            self.tell(node, &ToWorker::Splits { task }, launch::encode_grant(fragment, grant)?);
        } else if let Some(own) = &self.own {
            own.tasks.add_splits(task, launch::look_up(fragment, grant));
        }
        Ok(())
    }

    fn send_filter(&self, phase: PhaseId, nodes: &[NodeId], id: usize, filter: KeyFilter) {
        let body = Bytes::from(filter.encode_to_vec());
        for worker in nodes.iter().filter(|node| **node != NodeId::COORDINATOR) {
            self.tell(*worker, &ToWorker::Filter { phase, id }, body.clone());
        }
        if let Some(own) =
            self.dispatcher.node.phase(phase).filter(|_| nodes.contains(&NodeId::COORDINATOR))
        {
            own.post_filter(id, filter);
        }
    }

    /// What a worker does before each of its heartbeats.
    fn look_at_own_tasks(&mut self) {
        let Some(own) = &self.own else { return };
        let result = own.tasks.root().filter(|(root, _)| root.fragment == 0);
        let read = result.and_then(|(_, buffer)| self.destination.read_with_more_waiting(&buffer));
        match self
            .stall
            .look(read, self.plan.as_ref().and_then(|plan| plan.settings.client_timeout.0.0))
        {
            Ok(news) => news.into_iter().for_each(|event| self.post(event)),
            Err(error) => self.query.abort(error),
        }
        own.tasks.fail_abandoned();
        for update in own.tasks.stats() {
            self.query.observe(update, NodeId::COORDINATOR);
        }
    }

    fn release(&mut self, phase: PhaseId, node: NodeId, outcome: Result<()>) {
        self.query.note_release(phase, node, &outcome);
        if node != NodeId::COORDINATOR {
            return self.tell(node, &ToWorker::Release { phase }, NO_BODY);
        }
        if phase.launch == 0 {
            self.awaited.clear();
            if let (Err(error), Some(own)) = (&outcome, self.own.take()) {
                self.fail_result(&own.tasks, error);
            }
        }
        let reason = outcome.err().unwrap_or_else(Error::query_ended);
        let last_stats = self.dispatcher.node.release(phase, reason);
        let dispatcher = Arc::clone(&self.dispatcher);
        let query = Arc::clone(&self.query);
        self.dispatcher.node.resources.io.spawn(async move {
            for update in timeout(OWN_RELEASE_TIMEOUT, last_stats).await.unwrap_or_default() {
                query.observe(update, node);
            }
            dispatcher.post(phase.query, QueryEvent::Released { phase, node });
        });
    }

    fn fail_result(&self, own_tasks: &PhaseTasks, error: &Error) {
        let Some((root, buffer)) = own_tasks.root() else { return };
        buffer.fail(error.clone().into());
        // No more rows can leave the buffer now, so its count is final.
        let is_to_client = root.fragment == 0 && matches!(self.destination, Destination::Client(_));
        if is_to_client && buffer.stats().lanes[0].rows_out > 0 {
            self.post(QueryEvent::RowsSent);
        }
    }
}

impl Drop for Execution {
    /// After `Finish` the scheduler has forgotten the query, and only kept rows are left to free.
    fn drop(&mut self) {
        self.post(QueryEvent::Cancelled(Error::query_ended()));
        while let Ok(order) = self.inbox.try_recv() {
            if let Order::Release { phase, node, outcome } = order {
                self.release(phase, node, outcome);
            }
        }
        for worker in &self.keepers {
            self.tell(*worker, &ToWorker::Forget { query: self.query.id }, NO_BODY);
        }
    }
}
