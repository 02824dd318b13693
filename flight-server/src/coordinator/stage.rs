//! One phase of one attempt, on every node that has a task of it.
//!
//! All nodes prepare before any starts, so no consumer can ask for a buffer that is not there yet.
//! Failures of tasks travel through the buffers, in order with the rows. Only a lost worker, and an
//! abort, are heard of here.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flightx_exchange::OutputBuffer;
use flightx_planner::filters::KeyFilter;
use flightx_planner::fragment::{DistributedPlan, Fragment, Place};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use prost::Message;
use tokio::sync::mpsc;
use tokio::time::{MissedTickBehavior, interval, timeout};

use super::Coordinator;
use super::queries::Query;
use super::workers::Member;
use crate::control::{HEARTBEAT, NO_BODY, Order, Refusal};
use crate::node::{Address, COORDINATOR, Run, RunSpec, TaskSpec, TaskUpdate};
use crate::{Error, Result};

/// How long the last statistics are waited for.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) enum Event {
    Prepared(Arc<Member>, Option<Refusal>),
    Filter(usize, KeyFilter),
    EncodedFilter(usize, Bytes),
    Stats(Vec<TaskUpdate>),
    Released(Arc<Member>),
}

pub(super) struct Stage<'a> {
    coordinator: &'a Coordinator,
    query: &'a Query,
    plan: Arc<DistributedPlan>,
    fragments: Range<usize>,
    workers: Vec<Arc<Member>>,
    spec: RunSpec,
    events: (mpsc::UnboundedSender<Event>, mpsc::UnboundedReceiver<Event>),
    /// The workers that have tasks, and have neither confirmed their release nor been lost.
    engaged: Vec<Arc<Member>>,
    unprepared: usize,
    is_releasing: bool,
    /// By id: the parts that have come, and what they make together.
    filters: HashMap<usize, (usize, KeyFilter)>,
}

impl<'a> Stage<'a> {
    pub fn new(
        coordinator: &'a Coordinator,
        query: &'a Query,
        key: String,
        plan: &Arc<DistributedPlan>,
        fragments: Range<usize>,
        workers: &[Arc<Member>],
        overrides: &[(String, String)],
    ) -> Self {
        // Task `i` of every fragment is on one worker, where their pages pass by reference. Small
        // queries take turns at being on the first.
        let place = |fragment: &Fragment| match fragment.place {
            Place::Coordinator => vec![COORDINATOR],
            _ => (0..fragment.tasks())
                .map(|task| 1 + (query.number + task) % workers.len())
                .collect(),
        };
        let own = Address { url: Some(coordinator.settings.url.clone()), embedded: true };
        let spec = RunSpec {
            settings: plan.settings.clone(),
            overrides: overrides.to_vec(),
            nodes: [own].into_iter().chain(workers.iter().map(|w| w.address.clone())).collect(),
            own: COORDINATOR,
            placement: plan.fragments.iter().map(place).collect(),
            key,
        };
        let events = mpsc::unbounded_channel();
        coordinator.workers.listen(&spec.key, events.0.clone());
        Self {
            coordinator,
            query,
            plan: Arc::clone(plan),
            fragments,
            workers: workers.to_vec(),
            spec,
            events,
            engaged: Vec::new(),
            unprepared: 0,
            is_releasing: false,
            filters: HashMap::new(),
        }
    }

    fn tasks_on(&self, node: usize) -> Vec<TaskSpec> {
        let of = |fragment: &Fragment| {
            let consumers = fragment.consumer.map_or(0, |id| self.plan.fragments[id].tasks());
            let is_toward_client = fragment.consumer.unwrap_or(fragment.id) == 0;
            let (fragment, places) = (fragment.id, &self.spec.placement[fragment.id]);
            let here = places.iter().enumerate().filter(move |(_, at)| **at == node);
            here.map(move |(task, _)| TaskSpec { fragment, task, consumers, is_toward_client })
        };
        self.plan.fragments[self.fragments.clone()].iter().flat_map(of).collect()
    }

    /// What a worker is told. One in another process finds the coordinator by its own way.
    fn spec_for(&self, own: usize) -> Box<RunSpec> {
        let mut spec = Box::new(RunSpec { own, ..self.spec.clone() });
        if !spec.nodes[own].embedded {
            spec.nodes[COORDINATOR].url = self.coordinator.settings.advertised.clone();
        }
        spec
    }

    /// Makes every task, and returns the buffer of the root. That is `output`, if one is given.
    pub async fn prepare(&mut self, output: Option<OutputBuffer>) -> Result<OutputBuffer> {
        let (node, plan) = (Arc::clone(&self.coordinator.node), Arc::clone(&self.plan));
        let remote: Vec<_> = (1..=self.workers.len()).map(|node| self.tasks_on(node)).collect();
        let (spec, local, events) =
            (self.spec.clone(), self.tasks_on(COORDINATOR), self.events.0.clone());
        let made = self.coordinator.node.resources.aside(async move {
            let encode = |tasks: Vec<TaskSpec>| {
                let mut plans = Vec::new();
                let tasks = tasks.into_iter().map(|task| {
                    let bytes = plan.fragments[task.fragment].encode(task.task)?;
                    plans.extend_from_slice(&bytes);
                    Ok((task, bytes.len()))
                });
                Ok((tasks.collect::<Result<Vec<_>>>()?, plans))
            };
            let remote = remote.into_iter().map(encode).collect::<Result<Vec<_>>>()?;
            let local = local.into_iter().map(|task| (task, plan.fragments[task.fragment].local()));
            let report_filter =
                Box::new(move |id, part| drop(events.send(Event::Filter(id, part))));
            let context = node.context(&spec).await?;
            Ok((remote, Run::new(&node, spec, &context, local.collect(), output, report_filter)?))
        });
        let (remote, run) = made.await?;
        let run = self.coordinator.node.publish(run)?;
        for (index, (tasks, plans)) in
            remote.into_iter().enumerate().filter(|(_, (t, _))| !t.is_empty())
        {
            let worker = Arc::clone(&self.workers[index]);
            worker
                .link
                .send(&Order::Prepare { spec: self.spec_for(index + 1), tasks }, plans.into());
            self.engaged.push(worker);
        }
        self.unprepared = self.engaged.len();
        while self.unprepared > 0 {
            self.next_event().await?;
        }
        run.first_output().cloned().ok_or_else(|| Error::failed("a plan has no root"))
    }

    /// Starts every task, and serves them until the root has ended. Then the workers are let go,
    /// however long the client takes over the rows that the root's buffer still holds.
    pub async fn run(&mut self) -> Result<()> {
        let (node, key) = (&self.coordinator.node, &self.spec.key);
        let run = node.run(key).ok_or_else(|| Error::failed("the query was not prepared"))?;
        self.tell_workers(&Order::Start { key: key.clone() });
        let (mut root, mut ticks) = (std::pin::pin!(run.start(node)), interval(HEARTBEAT));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        loop {
            tokio::select! {
                biased;
                outcome = &mut root => break outcome?,
                _ = ticks.tick() => {
                    run.fail_abandoned();
                    self.observe(run.stats());
                }
                event = self.next_event() => event?,
            }
        }
        self.release_workers().await;
        Ok(())
    }

    /// Keeps the statistics of the coordinator's own tasks fresh, for ever.
    pub async fn watch(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            self.observe(
                self.coordinator.node.run(&self.spec.key).map_or(Vec::new(), |run| run.stats()),
            );
        }
    }

    /// Ends every task. Whoever still reads one gets `reason`.
    pub async fn release(&mut self, reason: Error) {
        let local = self.coordinator.node.release(&self.spec.key, reason);
        self.release_workers().await;
        self.observe(timeout(RELEASE_TIMEOUT, local).await.unwrap_or_default());
    }

    async fn release_workers(&mut self) {
        self.order_release();
        let confirmed = async {
            while !self.engaged.is_empty() {
                // A worker that is lost now has nothing left to lose.
                let _ = self.next_event().await;
            }
        };
        let _ = timeout(RELEASE_TIMEOUT, confirmed).await;
        self.engaged.clear();
    }

    fn order_release(&mut self) {
        if !std::mem::replace(&mut self.is_releasing, true) {
            self.tell_workers(&Order::Release { key: self.spec.key.clone() });
        }
    }

    fn tell_workers(&self, order: &Order) {
        self.engaged.iter().for_each(|worker| worker.link.send(order, NO_BODY));
    }

    async fn next_event(&mut self) -> Result<()> {
        let event = {
            let mut losses: FuturesUnordered<_> =
                self.engaged.iter().map(|w| w.lost.wait()).collect();
            tokio::select! {
                biased;
                Some(event) = self.events.1.recv() => Ok(event),
                Some(error) = losses.next() => Err(error.clone()),
            }
        };
        match event.inspect_err(|_| self.engaged.retain(|worker| !worker.lost.initialized()))? {
            Event::Prepared(_, None) => self.unprepared = self.unprepared.saturating_sub(1),
            Event::Prepared(worker, Some(Refusal { message, is_out_of_memory })) => {
                let message = format!("{} cannot run the query: {message}", worker.title());
                return Err(if is_out_of_memory {
                    Error::exhausted(message)
                } else {
                    Error::failed(message)
                });
            }
            Event::Filter(id, part) => self.merge_filter(id, part),
            Event::EncodedFilter(id, part) => {
                self.merge_filter(id, KeyFilter::decode(part).unwrap_or_default())
            }
            Event::Stats(tasks) => self.observe(tasks),
            Event::Released(worker) => self.engaged.retain(|other| !Arc::ptr_eq(other, &worker)),
        }
        Ok(())
    }

    fn observe(&self, tasks: Vec<TaskUpdate>) {
        for update in tasks {
            let node =
                self.spec.placement.get(update.fragment).and_then(|places| places.get(update.task));
            match node {
                Some(&COORDINATOR) => self.query.observe(update, "coordinator"),
                Some(node) => self.query.observe(update, &self.workers[node - 1].name),
                None => {}
            }
        }
    }

    /// A filter goes to the nodes that use it once every task that builds it has given its part.
    fn merge_filter(&mut self, id: usize, mut filter: KeyFilter) {
        let fragments = &self.plan.fragments[self.fragments.clone()];
        let builder = fragments.iter().find(|fragment| fragment.builds_filters.contains(&id));
        let Some(builder) = builder.filter(|_| !self.is_releasing) else { return };
        let parts = self.filters.remove(&id).map_or(1, |(parts, so_far)| {
            filter.merge(so_far);
            parts + 1
        });
        if parts < builder.tasks() {
            self.filters.insert(id, (parts, filter));
            return;
        }
        let users = fragments.iter().filter(|fragment| fragment.uses_filters.contains(&id));
        let nodes: BTreeSet<_> =
            users.flat_map(|user| &self.spec.placement[user.id]).copied().collect();
        let (order, body) =
            (Order::Filter { key: self.spec.key.clone(), id }, Bytes::from(filter.encode_to_vec()));
        for node in nodes.range(COORDINATOR + 1..) {
            self.workers[node - 1].link.send(&order, body.clone());
        }
        if let Some(run) =
            self.coordinator.node.run(&self.spec.key).filter(|_| nodes.contains(&COORDINATOR))
        {
            run.post_filter(id, filter);
        }
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        self.order_release();
        drop(
            self.coordinator.node.release(&self.spec.key, Error::cancelled("the query has ended")),
        );
        self.coordinator.workers.stop_listening(&self.spec.key);
    }
}
