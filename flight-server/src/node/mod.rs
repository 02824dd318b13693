//! What a coordinator and a worker have in common: they run tasks, and serve those tasks' buffers.
//!
//! A [`Node`] takes a phase's tasks through three steps: [`Node::prepare`] and [`Node::publish`], then
//! [`PhaseTasks::start`], then [`Node::release`]. It does as it is told, by `worker/orders.rs` on a
//! worker and by `scheduler/execution.rs` on the coordinator. The nodes of one process share the
//! [`Resources`] of `process`. What outside readers get from a node is in its `homes`, which outlive tasks.

mod context;
mod home;
mod homes;
pub(crate) mod listener;
mod peers;
mod phase_tasks;
mod process;
mod task_host;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use flightx_exchange::{ExchangeService, OutputBuffer};
use flightx_planner::compat;
use parking_lot::Mutex;
use tonic::transport::Endpoint;

use self::context::SessionForTasks;
pub(crate) use self::home::Home;
use self::homes::NodeHomes;
use self::peers::Peers;
pub(crate) use self::phase_tasks::{NewTask, PhaseTasks};
pub(crate) use self::process::{Process, Resources};
use self::task_host::PhaseHost;
pub(crate) use self::task_host::Reporter;
use crate::protocol::{NodeStatus, PhaseId, PhaseSpec, RowTotals, TaskUpdate};
use crate::security::Gate;
use crate::{Error, Result};

pub(crate) struct Node {
    pub resources: Arc<Resources>,
    pub gate: Gate,
    /// The output buffers of this node's tasks.
    pub buffers: ExchangeService,
    pub homes: Arc<NodeHomes>,
    /// Whether it is a worker in a process of its own.
    is_alone: bool,
    pub peers: Arc<Peers>,
    /// On a worker.
    pub coordinator: OnceLock<Endpoint>,
    /// From when each is published until its tasks have ended after its release.
    phases: Mutex<HashMap<PhaseId, Arc<PhaseTasks>>>,
    last_context: Mutex<Option<Arc<SessionForTasks>>>,
    totals: Mutex<RowTotals>,
}

impl Node {
    /// `joined` is the coordinator's URL, for a worker in a process of its own.
    pub fn new(resources: &Arc<Resources>, gate: Gate, joined: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            resources: Arc::clone(resources),
            homes: Arc::default(),
            is_alone: joined.is_some(),
            peers: Arc::new(Peers::new(resources, gate.cluster.clone(), joined)),
            coordinator: OnceLock::new(),
            gate,
            buffers: ExchangeService::new(),
            phases: Mutex::default(),
            last_context: Mutex::default(),
            totals: Mutex::default(),
        })
    }

    pub fn phase(&self, id: PhaseId) -> Option<Arc<PhaseTasks>> {
        self.phases.lock().get(&id).cloned()
    }

    pub fn phases(&self) -> Vec<Arc<PhaseTasks>> {
        self.phases.lock().values().cloned().collect()
    }

    pub fn status(&self) -> NodeStatus {
        let phases = self.phases();
        let environment = self.resources.state.runtime_env();
        let in_tasks: usize = phases.iter().map(|phase| phase.buffered_bytes()).sum();
        // The nodes inside a server share one store, which the coordinator reports.
        let homes_on_disk = if self.is_alone { self.resources.spill.used_bytes() } else { 0 };
        NodeStatus {
            tasks: phases.iter().map(|phase| phase.len()).sum(),
            buffered_bytes: in_tasks + self.homes.buffered_bytes(),
            spilled_bytes: self.resources.operator_spill.used_bytes() + homes_on_disk,
            memory_bytes: environment.memory_pool.reserved(),
            memory_limit_bytes: self.resources.memory_limit,
            totals: *self.totals.lock(),
        }
    }

    /// The settings and functions for a phase's tasks. Those of the last phase mostly suit.
    pub async fn session_for(&self, spec: &PhaseSpec) -> Result<Arc<SessionForTasks>> {
        let last = self.last_context.lock().clone();
        if let Some(last) = last.filter(|last| last.suits(spec)) {
            return Ok(last);
        }
        let context = Arc::new(SessionForTasks::new(&self.resources.state, spec).await?);
        *self.last_context.lock() = Some(Arc::clone(&context));
        Ok(context)
    }

    /// Makes tasks that nobody else can see yet. The first writes to `output`, if that is given.
    pub fn prepare(
        &self,
        spec: PhaseSpec,
        context: &SessionForTasks,
        tasks: Vec<NewTask>,
        output: Option<OutputBuffer>,
        reporter: Box<dyn Reporter>,
    ) -> Result<PhaseTasks> {
        let host = PhaseHost::new(spec, self, reporter);
        PhaseTasks::new(&self.resources, host, context, tasks, output)
    }

    /// Offers the tasks' buffers to their consumers.
    pub fn publish(&self, tasks: PhaseTasks) -> Result<Arc<PhaseTasks>> {
        tasks.publish()?;
        let tasks = Arc::new(tasks);
        self.phases.lock().insert(tasks.id(), Arc::clone(&tasks));
        Ok(tasks)
    }

    /// Stops a phase's tasks at once, and gives `reason` to whoever still reads them. When they have
    /// ended they are forgotten, and the future yields their last statistics. It need not be awaited.
    pub fn release(
        self: &Arc<Self>,
        id: PhaseId,
        reason: Error,
    ) -> impl Future<Output = Vec<TaskUpdate>> + use<> {
        let stopped = self.phase(id).filter(|tasks| tasks.stop(&reason));
        let node = Arc::clone(self);
        let ended = self.resources.io.spawn(async move {
            let Some(tasks) = stopped else { return Vec::new() };
            tasks.ended().await;
            let updates = tasks.stats();
            node.count(&updates);
            node.phases.lock().remove(&id);
            updates
        });
        async move { ended.await.unwrap_or_default() }
    }

    fn count(&self, updates: &[TaskUpdate]) {
        let mut totals = self.totals.lock();
        for operator in updates.iter().flat_map(|update| &update.stats.operators) {
            match operator.name.as_str() {
                compat::TABLE_SCAN => totals.rows_scanned += operator.rows,
                compat::AGGREGATE => totals.rows_aggregated += operator.rows,
                name if compat::is_join(name) => totals.rows_joined += operator.rows,
                _ => {}
            }
        }
    }
}
