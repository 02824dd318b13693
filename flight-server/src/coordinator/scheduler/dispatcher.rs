//! Holds the scheduler's state machine under a lock, feeds it events, and passes its orders on.
//!
//! Events come from the workers, through `cluster`, and from each query's `execution`. Every order
//! goes into the inbox of its query's execution before the lock is let go, so a query's orders keep
//! their sequence. The tasks' statistics decide nothing, and go straight to the query's history.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flightx_exchange::ErrorKind;
use flightx_planner::fragment::ClusterSize;
use flightx_runtime::KeyFilter;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::mpsc;

use super::machine::{
    Admission, Event, Limits, Order, Policy, QueryEvent, Scheduler, WorkerChange,
};
use crate::coordinator::cluster::{Member, MemberEvent};
use crate::coordinator::history::{Circumstances, History, Query};
use crate::coordinator::spool::Spool;
use crate::node::{Node, Reporter};
use crate::protocol::{
    Fault, FromWorker, NO_BODY, NodeId, PhaseId, QueryId, TaskId, TaskUpdate, ToWorker,
};
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(50);

/// Where the workers fetch the coordinator's pages.
pub(crate) struct OwnAddress {
    pub url: String,
    /// For workers in other processes. Without it they use the URL that they joined.
    pub advertised: Option<String>,
}

pub(crate) struct Dispatcher {
    /// Where the coordinator's own tasks run.
    pub(super) node: Arc<Node>,
    pub(super) address: OwnAddress,
    pub(super) history: Arc<History>,
    pub spool: Option<Arc<Spool>>,
    state: Mutex<State>,
}

struct State {
    scheduler: Scheduler,
    /// From when each query is submitted until its `Finish`.
    inboxes: HashMap<QueryId, Inbox>,
    members: HashMap<NodeId, Arc<Member>>,
}

struct Inbox {
    orders: mpsc::UnboundedSender<Order>,
    query: Arc<Query>,
    /// For PARTITION EVENLY: the rows that the drivers have dealt beyond their whole rounds.
    turns: HashMap<PhaseId, usize>,
}

impl State {
    fn handle(&mut self, event: Event) {
        for order in self.scheduler.handle(event, Instant::now()) {
            if let Order::Dismiss(worker) = order {
                self.members.get(&worker).inspect(|member| member.dismiss());
            }
            let Some(query) = order.query() else { continue };
            let is_last = matches!(order, Order::Finish { .. });
            if let Some(inbox) = self.inboxes.get(&query) {
                let _ = inbox.orders.send(order);
            }
            if is_last {
                self.inboxes.remove(&query);
            }
        }
    }
}

impl Dispatcher {
    /// It must be called where the sockets are.
    pub fn start(
        node: Arc<Node>,
        address: OwnAddress,
        history: Arc<History>,
        spool: Option<Arc<Spool>>,
        limits: Limits,
    ) -> Arc<Self> {
        let join_url = address.advertised.as_ref().unwrap_or(&address.url).clone();
        let scheduler = Scheduler::new(limits, node.resources.cores, join_url);
        let state = State { scheduler, inboxes: HashMap::new(), members: HashMap::new() };
        let dispatcher = Arc::new(Self { node, address, history, spool, state: Mutex::new(state) });
        let ticking = Arc::clone(&dispatcher);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                ticking.tick();
            }
        });
        dispatcher
    }

    fn tick(&self) {
        let resources = &self.node.resources;
        let own = (resources.state.runtime_env().memory_pool.reserved(), resources.memory_limit);
        let mut state = self.state.lock();
        let of_workers = state
            .members
            .values()
            .map(|member| member.status())
            .map(|it| (it.memory_bytes, it.memory_limit_bytes));
        let is_short = of_workers.chain([own]).any(|(used, limit)| used > limit / 4 * 3);
        state.handle(Event::Memory { is_short });
        state.handle(Event::Tick);
    }

    pub fn cluster_size(&self) -> ClusterSize {
        self.state.lock().scheduler.cluster_size()
    }

    /// The workers that take new queries, or else how to start one.
    pub fn active_workers(&self) -> Result<Vec<Arc<Member>>> {
        let state = self.state.lock();
        let active = state.scheduler.active_workers()?;
        Ok(active.iter().filter_map(|id| state.members.get(id).cloned()).collect())
    }

    /// Reads something of the queue, as in `admission(Admission::queued)`.
    pub fn admission<T>(&self, read: impl FnOnce(&Admission) -> T) -> T {
        read(self.state.lock().scheduler.admission())
    }

    /// Refuses the queries that wait for their turn, and all that would.
    pub fn close(&self) {
        self.state.lock().handle(Event::Closing);
    }

    /// Returns the inbox of the query's orders.
    pub(super) fn submit(
        self: &Arc<Self>,
        query: &Arc<Query>,
        policy: Policy,
    ) -> mpsc::UnboundedReceiver<Order> {
        let id = query.id;
        let dispatcher = Arc::downgrade(self);
        query.ask_with(move || {
            dispatcher.upgrade().map(|it| it.circumstances(id)).unwrap_or_default()
        });
        let (orders, inbox) = mpsc::unbounded_channel();
        let mut state = self.state.lock();
        state
            .inboxes
            .insert(query.id, Inbox { orders, query: Arc::clone(query), turns: HashMap::new() });
        state.handle(Event::Submitted { query: query.id, policy });
        inbox
    }

    fn circumstances(&self, query: QueryId) -> Circumstances {
        let state = self.state.lock();
        let silences = state.members.iter().filter_map(|(id, it)| Some((*id, it.silence()?)));
        Circumstances { waiting: state.scheduler.why_waiting(query), silences: silences.collect() }
    }

    pub(super) fn post(&self, query: QueryId, event: QueryEvent) {
        self.state.lock().handle(Event::OfQuery(query, event));
    }

    /// `None` if the worker has been lost, which the scheduler then knows too.
    pub(super) fn member(&self, worker: NodeId) -> Option<Arc<Member>> {
        self.state.lock().members.get(&worker).cloned()
    }

    /// Takes what `cluster` knows of a worker, or has heard from it.
    pub fn hear(&self, member: &Arc<Member>, event: MemberEvent) {
        let change = match event {
            MemberEvent::Said(message, body) => return self.hear_message(member, message, body),
            MemberEvent::Joined => WorkerChange::Joined { cores: member.cores },
            MemberEvent::Disconnected => WorkerChange::Disconnected,
            MemberEvent::Reconnected => WorkerChange::Reconnected,
            MemberEvent::SetAside(reason, strangers) => {
                WorkerChange::SetAside { reason, strangers }
            }
            MemberEvent::Reachable => WorkerChange::Reachable,
            MemberEvent::Lost(error) => WorkerChange::Lost(error),
        };
        let mut state = self.state.lock();
        if let WorkerChange::Lost(reason) = &change {
            state.inboxes.values().for_each(|inbox| inbox.query.note_loss(member.id, reason));
        }
        match change {
            WorkerChange::Joined { .. } => state.members.insert(member.id, Arc::clone(member)),
            WorkerChange::Lost(_) => state.members.remove(&member.id),
            _ => None,
        };
        state.handle(Event::OfWorker(member.id, change));
    }

    fn hear_message(&self, member: &Member, message: FromWorker, body: Bytes) {
        let node = member.id;
        match message {
            FromWorker::Heartbeat { tasks, .. } => self.observe(node, tasks),
            FromWorker::Prepared { phase, refusal } => {
                let outcome = refusal.map_or(Ok(()), |refusal| Err(refused(member, refusal)));
                self.post(phase.query, QueryEvent::Prepared { phase, node, outcome });
            }
            FromWorker::SplitsWanted { task, scan } => {
                self.post(task.phase.query, QueryEvent::SplitsWanted { task, scan });
            }
            FromWorker::InputWanted { task, fragment } => {
                self.post(task.phase.query, QueryEvent::InputWanted { task, fragment });
            }
            FromWorker::TaskEnded { task, outcome } => {
                self.post(
                    task.phase.query,
                    QueryEvent::Spooled { task, outcome: outcome.map_err(Error::from) },
                );
            }
            FromWorker::FilterPart { task, id } => {
                // A filter is only a saving, and the default one lets every row through.
                let part = KeyFilter::decode(body).unwrap_or_default();
                self.post(task.phase.query, QueryEvent::FilterPart { task, id, part });
            }
            FromWorker::Released { phase, tasks, .. } => {
                self.observe(node, tasks);
                self.post(phase.query, QueryEvent::Released { phase, node });
            }
            FromWorker::TurnsWanted { call, task, rows } => {
                let number = self.take_turns(task, rows);
                member.link.send(&ToWorker::Answer { call, number }, NO_BODY);
            }
            FromWorker::Answer { .. }
            | FromWorker::HomeReports(_)
            | FromWorker::Endpoint { .. } => {}
            FromWorker::Draining => {
                self.state.lock().handle(Event::OfWorker(node, WorkerChange::Draining));
            }
        }
    }

    /// Returns the first of the turns.
    fn take_turns(&self, task: TaskId, rows: usize) -> usize {
        let mut state = self.state.lock();
        let Some(inbox) = state.inboxes.get_mut(&task.phase.query) else { return 0 };
        let taken = inbox.turns.entry(task.phase).or_default();
        std::mem::replace(taken, taken.saturating_add(rows))
    }

    fn observe(&self, node: NodeId, updates: Vec<TaskUpdate>) {
        for update in updates {
            let id = update.task.phase.query;
            let query = self.state.lock().inboxes.get(&id).map(|inbox| Arc::clone(&inbox.query));
            query.inspect(|query| query.observe(update, node));
        }
    }
}

fn refused(member: &Member, refusal: Fault) -> Error {
    let message = format!("{} cannot run the query: {}", member.title(), refusal.message);
    match refusal.kind {
        ErrorKind::Exhausted | ErrorKind::Conflict | ErrorKind::Unavailable => {
            Error::new(refusal.kind, message)
        }
        _ => Error::failed(message),
    }
}

/// How the coordinator's own tasks reach the scheduler. A worker's do so over its control stream.
pub(super) struct OwnReporter(pub Weak<Dispatcher>);

impl Reporter for OwnReporter {
    fn filter_part(&self, task: TaskId, id: usize, part: KeyFilter) {
        if let Some(dispatcher) = self.0.upgrade() {
            dispatcher.post(task.phase.query, QueryEvent::FilterPart { task, id, part });
        }
    }

    fn splits_wanted(&self, task: TaskId, scan: usize) {
        if let Some(dispatcher) = self.0.upgrade() {
            dispatcher.post(task.phase.query, QueryEvent::SplitsWanted { task, scan });
        }
    }

    fn input_wanted(&self, task: TaskId, fragment: usize) {
        if let Some(dispatcher) = self.0.upgrade() {
            dispatcher.post(task.phase.query, QueryEvent::InputWanted { task, fragment });
        }
    }

    fn take_turns(&self, task: TaskId, rows: usize) -> BoxFuture<'static, Result<usize>> {
        let turn = self.0.upgrade().map(|dispatcher| dispatcher.take_turns(task, rows));
        Box::pin(std::future::ready(turn.ok_or_else(Error::stopping)))
    }
}
