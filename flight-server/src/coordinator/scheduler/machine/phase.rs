//! One phase of one attempt: where its tasks run, and how far each node has got.
//!
//! All nodes prepare before any starts, so no consumer can ask for a buffer that is not there yet.
//! The first outcome that the phase hears of is final. Every node is then released, and the phase is
//! over when each has confirmed that, has been lost, or has been waited for long enough.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use flightx_runtime::KeyFilter;

use super::events::{Order, TaskOrder};
use super::shape::FragmentShape;
use super::splits::{LastReaders, SplitPool};
use crate::protocol::{NodeId, PhaseId, TaskId, TaskInput, TaskSpec};
use crate::{Error, Result};

/// How long a worker's last statistics are waited for.
pub(super) const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Phase {
    pub id: PhaseId,
    /// The root first.
    fragments: Vec<FragmentShape>,
    /// By fragment and task.
    placement: BTreeMap<usize, Vec<NodeId>>,
    /// The nodes that have tasks, and have not let go of them.
    nodes: BTreeMap<NodeId, NodeState>,
    /// By fragment and scan.
    splits: BTreeMap<(usize, usize), SplitPool>,
    /// By id, the runtime filters that are not whole yet.
    filters: BTreeMap<usize, PartialFilter>,
    pub is_started: bool,
    pub has_root_ended: bool,
    outcome: Option<Result<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum NodeState {
    Preparing,
    Prepared,
    Releasing { since: Instant },
}

struct PartialFilter {
    /// A part counts only if it takes its task from here, so a repeat never counts twice.
    missing: BTreeSet<TaskId>,
    merged: Option<KeyFilter>,
}

impl Phase {
    /// Task `i` of every fragment is on one worker, where their pages pass by reference. Small queries
    /// take turns at being on the first.
    pub fn new(id: PhaseId, fragments: Vec<FragmentShape>, workers: &[NodeId]) -> Self {
        let node_of = |fragment: &FragmentShape, task: usize| match fragment.homes.get(task) {
            Some(home) => *home,
            None if fragment.is_on_coordinator => NodeId::COORDINATOR,
            None => workers[(id.query.number + task) % workers.len()],
        };
        let mut placement = BTreeMap::new();
        let mut filters = BTreeMap::new();
        for fragment in &fragments {
            let tasks = 0..fragment.tasks;
            let nodes: Vec<_> = tasks.clone().map(|task| node_of(fragment, task)).collect();
            placement.insert(fragment.id, nodes);
            for filter in &fragment.builds_filters {
                let missing = tasks.clone().map(|task| id.task(fragment.id, task)).collect();
                filters.insert(*filter, PartialFilter { missing, merged: None });
            }
        }
        let nodes =
            placement.values().flatten().map(|node| (*node, NodeState::Preparing)).collect();
        let splits = BTreeMap::new();
        Self {
            id,
            fragments,
            placement,
            nodes,
            splits,
            filters,
            is_started: false,
            has_root_ended: false,
            outcome: None,
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.keys().copied()
    }

    /// The tasks of each node, with their inputs and their first splits.
    pub fn task_orders(
        &mut self,
        drivers: usize,
        readers: &mut LastReaders,
    ) -> BTreeMap<NodeId, Vec<TaskOrder>> {
        let mut by_node = BTreeMap::<NodeId, Vec<TaskOrder>>::new();
        for place in 0..self.fragments.len() {
            let scans = std::mem::take(&mut self.fragments[place].scans);
            let fragment = &self.fragments[place];
            let nodes = &self.placement[&fragment.id];
            let order = |task| TaskOrder { spec: self.spec(fragment, task), grants: Vec::new() };
            let mut orders: Vec<_> = (0..fragment.tasks).map(order).collect();
            for scan in scans {
                let key = (fragment.id, scan.id);
                let mut pool = SplitPool::new(scan, nodes, drivers, readers);
                for (order, grant) in orders.iter_mut().zip(pool.deal(readers)) {
                    order.grants.push(grant);
                }
                self.splits.insert(key, pool);
            }
            for (node, order) in nodes.iter().zip(orders) {
                by_node.entry(*node).or_default().push(order);
            }
        }
        by_node
    }

    fn spec(&self, fragment: &FragmentShape, index: usize) -> TaskSpec {
        let producers = |source: &usize| {
            let source = *source;
            let nodes = self.placement[&source].iter().enumerate();
            nodes.map(move |(task, node)| TaskInput {
                task: self.id.task(source, task),
                node: *node,
            })
        };
        TaskSpec {
            id: self.id.task(fragment.id, index),
            tasks: fragment.tasks,
            consumers: fragment.consumer.map_or(0, |consumer| self.placement[&consumer].len()),
            is_toward_client: fragment.consumer.unwrap_or(fragment.id) == 0,
            inputs: fragment.sources.iter().flat_map(producers).collect(),
            batches: Vec::new(),
            keeper: None,
        }
    }

    pub fn prepared(&mut self, node: NodeId, orders: &mut Vec<Order>) {
        let Some(state @ NodeState::Preparing) = self.nodes.get_mut(&node) else { return };
        *state = NodeState::Prepared;
        if self.nodes.values().all(|state| *state == NodeState::Prepared) {
            self.is_started = true;
            // The coordinator comes last, since the workers' orders have further to go.
            let nodes = self.nodes.keys().rev();
            orders.extend(nodes.map(|node| Order::Start { phase: self.id, node: *node }));
        }
    }

    pub fn splits_wanted(
        &mut self,
        task: TaskId,
        scan: usize,
        readers: &mut LastReaders,
    ) -> Option<Order> {
        let node = *self.placement.get(&task.fragment)?.get(task.index)?;
        let pool = self.splits.get_mut(&(task.fragment, scan))?;
        let is_working = self.nodes.get(&node) == Some(&NodeState::Prepared);
        is_working.then(|| Order::Splits { task, node, grant: pool.grant(task.index, readers) })
    }

    /// A filter goes to the nodes that use it once every task that builds it has given its part.
    pub fn filter_part(&mut self, task: TaskId, id: usize, mut part: KeyFilter) -> Option<Order> {
        let partial = self.filters.get_mut(&id)?;
        partial.missing.take(&task)?;
        if let Some(merged) = partial.merged.take() {
            part.merge(merged);
        }
        if !partial.missing.is_empty() {
            partial.merged = Some(part);
            return None;
        }
        let users = self.fragments.iter().filter(|fragment| fragment.uses_filters.contains(&id));
        let nodes: BTreeSet<_> = users.flat_map(|user| &self.placement[&user.id]).collect();
        let is_working = |node: &NodeId| self.nodes.get(node) == Some(&NodeState::Prepared);
        let nodes = nodes.into_iter().copied().filter(is_working).collect();
        Some(Order::Filter { phase: self.id, nodes, id, filter: part })
    }

    pub fn is_root(&self, task: TaskId) -> bool {
        task.fragment == self.fragments[0].id
    }

    /// The root has written its last row. The workers are let go, however long the client takes over
    /// the rows that the root's buffer still holds.
    pub fn release_workers(&mut self, now: Instant, orders: &mut Vec<Order>) {
        self.has_root_ended = true;
        self.release(|node| node != NodeId::COORDINATOR, &Ok(()), now, orders);
    }

    pub fn end(&mut self, outcome: Result<()>, now: Instant, orders: &mut Vec<Order>) {
        if self.outcome.is_none() {
            self.release(|_| true, &outcome, now, orders);
            self.outcome = Some(outcome);
        }
    }

    fn release(
        &mut self,
        is_chosen: impl Fn(NodeId) -> bool,
        outcome: &Result<()>,
        now: Instant,
        orders: &mut Vec<Order>,
    ) {
        for (&node, state) in self.nodes.iter_mut().rev() {
            if is_chosen(node) && !matches!(state, NodeState::Releasing { .. }) {
                *state = NodeState::Releasing { since: now };
                orders.push(Order::Release { phase: self.id, node, outcome: outcome.clone() });
            }
        }
    }

    pub fn released(&mut self, node: NodeId) {
        if let Some(NodeState::Releasing { .. }) = self.nodes.get(&node) {
            self.nodes.remove(&node);
        }
    }

    /// A worker that is lost after its release has lost nothing.
    pub fn lost(&mut self, worker: NodeId, error: &Error, now: Instant, orders: &mut Vec<Order>) {
        if let Some(NodeState::Preparing | NodeState::Prepared) = self.nodes.remove(&worker) {
            self.end(Err(error.clone()), now, orders);
        }
    }

    /// Stops waiting for workers that are slow to confirm their release.
    pub fn tick(&mut self, now: Instant) {
        self.nodes.retain(|node, state| match state {
            NodeState::Releasing { since } if *node != NodeId::COORDINATOR => {
                now.saturating_duration_since(*since) < RELEASE_TIMEOUT
            }
            _ => true,
        });
    }

    /// Whether the node still has tasks that run, or are about to.
    pub fn works_on(&self, node: NodeId) -> bool {
        matches!(self.nodes.get(&node), Some(NodeState::Preparing | NodeState::Prepared))
    }

    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.as_ref()
    }

    pub fn has_workers(&self) -> bool {
        self.nodes().any(|node| node != NodeId::COORDINATOR)
    }

    /// The outcome, once no node has tasks any more.
    pub fn ended(&self) -> Option<&Result<()>> {
        self.outcome.as_ref().filter(|_| self.nodes.is_empty())
    }
}
