//! Carries out a coordinator's orders, for the length of one membership.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use flightx_exchange::ErrorKind;
use flightx_planner::filters::KeyFilter;
use flightx_planner::task::TaskPlan;
use parking_lot::Mutex;
use prost::Message;
use tokio_util::sync::CancellationToken;

use crate::control::{Link, NO_BODY, Notice, Order, Refusal};
use crate::node::{Node, Run, RunSpec, TaskSpec};
use crate::{Error, Result};

/// With more runs than this, they take turns, so that heartbeats stay small.
const RUNS_PER_HEARTBEAT: usize = 16;

pub(super) struct Service {
    pub link: Arc<Link>,
    node: Arc<Node>,
    /// The runs that were ordered and not released. One that is released while it is still being
    /// prepared must not be published afterwards.
    wanted: Mutex<HashSet<String>>,
    next_reported: AtomicUsize,
    dismissed: CancellationToken,
}

impl Service {
    pub fn new(node: Arc<Node>) -> Arc<Self> {
        let (link, wanted, next_reported, dismissed) = Default::default();
        Arc::new(Self { link, node, wanted, next_reported, dismissed })
    }

    pub fn heartbeat(&self) -> Notice {
        let all = self.node.runs();
        let first = self.next_reported.fetch_add(RUNS_PER_HEARTBEAT, Relaxed) % all.len().max(1);
        let turn = all.iter().cycle().skip(first).take(all.len().min(RUNS_PER_HEARTBEAT));
        let runs = turn.inspect(|run| run.fail_abandoned());
        let runs = runs.map(|run| (run.key().to_owned(), run.stats())).collect();
        Notice::Heartbeat { status: self.node.status(), runs }
    }

    pub fn obey(self: &Arc<Self>, order: Order, body: Bytes) {
        match order {
            Order::Heartbeat => {}
            Order::Prepare { spec, tasks } => {
                self.wanted.lock().insert(spec.key.clone());
                tokio::spawn(Arc::clone(self).prepare(*spec, tasks, body));
            }
            Order::Start { key } => drop(self.node.run(&key).map(|run| run.start(&self.node))),
            Order::Filter { key, id } => {
                // A filter is only a saving, and the default one lets every row through.
                let filter = KeyFilter::decode(body).unwrap_or_default();
                if let Some(run) = self.node.run(&key) {
                    run.post_filter(id, filter);
                }
            }
            Order::Release { key } => {
                self.wanted.lock().remove(&key);
                let ended = self.node.release(&key, Error::cancelled("the query has ended"));
                let (node, link) = (Arc::clone(&self.node), Arc::clone(&self.link));
                tokio::spawn(async move {
                    let tasks = ended.await;
                    link.send(&Notice::Released { key, tasks, status: node.status() }, NO_BODY);
                });
            }
            Order::Dismissed => self.dismissed.cancel(),
        }
    }

    async fn prepare(self: Arc<Self>, spec: RunSpec, tasks: Vec<(TaskSpec, usize)>, plans: Bytes) {
        let key = spec.key.clone();
        let run = self.node.resources.aside(Arc::clone(&self).decode(spec, tasks, plans)).await;
        let wanted = self.wanted.lock();
        if wanted.contains(&key) {
            let refusal = run.and_then(|run| self.node.publish(run)).err().map(|error| Refusal {
                is_out_of_memory: error.kind() == ErrorKind::Exhausted,
                message: error.to_string(),
            });
            self.link.send(&Notice::Prepared { key, refusal }, NO_BODY);
        }
    }

    async fn decode(
        self: Arc<Self>,
        spec: RunSpec,
        tasks: Vec<(TaskSpec, usize)>,
        plans: Bytes,
    ) -> Result<Run> {
        let (context, mut rest) = (self.node.context(&spec).await?, &plans[..]);
        let plans = tasks.into_iter().map(|(task, bytes)| {
            let plan =
                rest.split_off(..bytes).ok_or_else(|| Error::invalid("a plan is cut short"))?;
            Ok((task, TaskPlan::decode(plan, &context.for_decoding)?))
        });
        let plans = plans.collect::<Result<_>>()?;
        let (link, key) = (Arc::clone(&self.link), spec.key.clone());
        let report_filter = Box::new(move |id, part: KeyFilter| {
            link.send(&Notice::Filter { key: key.clone(), id }, part.encode_to_vec().into());
        });
        Run::new(&self.node, spec, &context, plans, None, report_filter)
    }

    pub fn drop_tasks(&self, reason: &Error) {
        let keys = std::mem::take(&mut *self.wanted.lock());
        keys.iter().for_each(|key| drop(self.node.release(key, reason.clone())));
    }

    /// Once `draining` is cancelled, asks for no more queries and waits for the last to end.
    pub async fn drain_after(&self, draining: &CancellationToken) {
        draining.cancelled().await;
        self.link.send(&Notice::Draining, NO_BODY);
        self.dismissed.cancelled().await;
        // Long enough for the last statistics to leave.
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
