//! Carries out the coordinator's orders on a worker's node, for the length of one membership.
//!
//! Orders arrive in turn on the control stream, and none may hold that up. So preparing, which decodes
//! plans, goes on in the background, and a release may overtake it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use flightx_planner::codec;
use flightx_runtime::{KeptStore, KeyFilter};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use prost::Message;
use tokio_util::sync::CancellationToken;

use super::homes;
use crate::node::{NewTask, Node, PhaseTasks, Reporter};
use crate::protocol::{
    Fault, FromWorker, Link, NO_BODY, PhaseId, PhaseSpec, PrepareBody, QueryId, TaskId, TaskSpec,
    ToWorker,
};
use crate::{Error, Result};

/// With more phases than this, they take turns, so that heartbeats stay small.
const PHASES_PER_HEARTBEAT: usize = 16;

pub(super) struct OrderHandler {
    pub link: Arc<Link>,
    node: Arc<Node>,
    /// The phases that were ordered and not released. One that is released while it is still being
    /// prepared must not be published afterwards.
    wanted: Mutex<HashSet<PhaseId>>,
    /// By query: its latest attempt, and the rows that this has kept here.
    kept: Mutex<HashMap<QueryId, (usize, Arc<KeptStore>)>>,
    next_reported: AtomicUsize,
    dismissed: CancellationToken,
}

impl OrderHandler {
    pub fn new(node: Arc<Node>) -> Arc<Self> {
        Arc::new(Self {
            link: Arc::default(),
            node,
            wanted: Mutex::default(),
            kept: Mutex::default(),
            next_reported: AtomicUsize::new(0),
            dismissed: CancellationToken::new(),
        })
    }

    pub fn heartbeat(&self) -> FromWorker {
        let all = self.node.phases();
        let first = self.next_reported.fetch_add(PHASES_PER_HEARTBEAT, Relaxed) % all.len().max(1);
        let mut tasks = Vec::new();
        for phase in all.iter().cycle().skip(first).take(all.len().min(PHASES_PER_HEARTBEAT)) {
            phase.fail_abandoned();
            tasks.extend(phase.stats());
        }
        let homes = self.node.homes.all().iter().map(|home| home.pulse()).collect();
        FromWorker::Heartbeat {
            status: self.node.status(),
            tasks,
            homes,
            unreached: self.node.peers.unreached(),
        }
    }

    pub fn obey(self: &Arc<Self>, order: ToWorker, body: Bytes) {
        match order {
            ToWorker::Heartbeat { starved, recheck } => {
                homes::note_starved(&self.node, &starved);
                recheck.into_iter().for_each(|peer| self.node.peers.recheck(peer));
            }
            ToWorker::Home { call, order } => {
                let fault = homes::obey(&self.node, &self.link, order, body).err().map(Fault::from);
                self.link.send(&FromWorker::Answer { call, fault }, NO_BODY);
            }
            ToWorker::Answer { call, number } => self.link.calls.answered(call, Ok(number)),
            ToWorker::Prepare { phase, tasks } => {
                self.wanted.lock().insert(phase.id);
                let kept = self.kept_for(&phase);
                tokio::spawn(Arc::clone(self).prepare(*phase, tasks, body, kept));
            }
            ToWorker::Start { phase } => self.start(phase),
            ToWorker::Input { task, batch } => {
                if let Some(tasks) = self.node.phase(task.phase) {
                    tasks.add_input(task, batch);
                }
            }
            ToWorker::Splits { task } => {
                if let Some(tasks) = self.node.phase(task.phase) {
                    tasks.add_splits(task, codec::decode_splits(&body).map_err(Error::from));
                }
            }
            ToWorker::Filter { phase, id } => {
                if let Some(tasks) = self.node.phase(phase) {
                    // A filter is only a saving, and the default one lets every row through.
                    tasks.post_filter(id, KeyFilter::decode(body).unwrap_or_default());
                }
            }
            ToWorker::Release { phase } => self.release(phase),
            ToWorker::Forget { query } => drop(self.kept.lock().remove(&query)),
            ToWorker::Dismissed => self.dismissed.cancel(),
        }
    }

    /// Only of a task that was launched alone does the scheduler hear the end.
    fn start(&self, phase: PhaseId) {
        let Some(tasks) = self.node.phase(phase) else { return };
        let ended = tasks.start();
        let Some((task, _)) = tasks.root().filter(|_| phase.launch > 0) else { return };
        let link = Arc::clone(&self.link);
        tokio::spawn(async move {
            let outcome = ended.await.map_err(Fault::from);
            link.send(&FromWorker::TaskEnded { task, outcome }, NO_BODY);
        });
    }

    fn kept_for(&self, phase: &PhaseSpec) -> Arc<KeptStore> {
        if !phase.keeps_rows {
            return Arc::default();
        }
        let mut all = self.kept.lock();
        let (attempt, store) = all.entry(phase.id.query).or_default();
        if std::mem::replace(attempt, phase.id.attempt) != phase.id.attempt {
            *store = Arc::default();
        }
        Arc::clone(store)
    }

    async fn prepare(
        self: Arc<Self>,
        spec: PhaseSpec,
        tasks: Vec<TaskSpec>,
        body: Bytes,
        kept: Arc<KeptStore>,
    ) {
        let phase = spec.id;
        let decoding = Arc::clone(&self).decode(spec, tasks, body, kept);
        let prepared = self.node.resources.on_own_thread(decoding).await;
        let wanted = self.wanted.lock();
        if wanted.contains(&phase) {
            let published = prepared.and_then(|tasks| self.node.publish(tasks));
            let refusal = published.err().map(Fault::from);
            self.link.send(&FromWorker::Prepared { phase, refusal }, NO_BODY);
        }
    }

    async fn decode(
        self: Arc<Self>,
        phase: PhaseSpec,
        specs: Vec<TaskSpec>,
        body: Bytes,
        kept: Arc<KeptStore>,
    ) -> Result<PhaseTasks> {
        let body = PrepareBody::decode(body).ok().filter(|body| body.tasks.len() == specs.len());
        let body = body.ok_or_else(|| Error::invalid("the plans of its tasks are garbled"))?;
        let context = self.node.session_for(&phase).await?;
        let mut tasks = Vec::new();
        for (spec, encoded) in specs.into_iter().zip(body.tasks) {
            let plan = codec::decode(&encoded.plan, &context.for_decoding)?;
            let splits = encoded.split_batches.iter().map(|batch| codec::decode_splits(batch));
            let splits = splits.collect::<Result<_, _>>()?;
            tasks.push(NewTask { spec, plan, splits, kept: Arc::clone(&kept) });
        }
        let reporter = Box::new(LinkReporter(Arc::clone(&self.link)));
        self.node.prepare(phase, &context, tasks, None, reporter)
    }

    fn release(&self, phase: PhaseId) {
        self.wanted.lock().remove(&phase);
        let last_stats = self.node.release(phase, Error::query_ended());
        let node = Arc::clone(&self.node);
        let link = Arc::clone(&self.link);
        tokio::spawn(async move {
            let tasks = last_stats.await;
            link.send(&FromWorker::Released { phase, tasks, status: node.status() }, NO_BODY);
        });
    }

    pub fn drop_tasks(&self, reason: &Error) {
        self.kept.lock().clear();
        self.node.homes.close_all(reason);
        self.link.calls.end(reason);
        let phases = std::mem::take(&mut *self.wanted.lock());
        phases.into_iter().for_each(|phase| drop(self.node.release(phase, reason.clone())));
    }

    /// Once `draining` is cancelled, asks for no more queries and waits for the last to end, and
    /// for its homes to be read.
    pub async fn drain_after(&self, draining: &CancellationToken) {
        draining.cancelled().await;
        self.link.send(&FromWorker::Draining, NO_BODY);
        self.dismissed.cancelled().await;
        // A query that reads a home has a task here, dismissed or not.
        while self.node.homes.is_needed() || !self.wanted.lock().is_empty() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        homes::report(&self.node, &self.link);
        // Long enough for the last statistics to leave.
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Sends what the tasks have to tell the scheduler over the control stream.
struct LinkReporter(Arc<Link>);

impl Reporter for LinkReporter {
    fn filter_part(&self, task: TaskId, id: usize, part: KeyFilter) {
        self.0.send(&FromWorker::FilterPart { task, id }, part.encode_to_vec().into());
    }

    fn splits_wanted(&self, task: TaskId, scan: usize) {
        self.0.send(&FromWorker::SplitsWanted { task, scan }, NO_BODY);
    }

    fn input_wanted(&self, task: TaskId, fragment: usize) {
        self.0.send(&FromWorker::InputWanted { task, fragment }, NO_BODY);
    }

    fn take_turns(&self, task: TaskId, rows: usize) -> BoxFuture<'static, Result<usize>> {
        self.0.call(|call| FromWorker::TurnsWanted { call, task, rows }, NO_BODY)
    }
}
