//! The scheduler's decisions, as a state machine with no I/O, no locks and no clock of its own.
//!
//! [`Scheduler::handle`] takes an [`Event`] and the time, and returns the [`Order`]s to carry out.
//! So any fault can be tested as a list of events, and `simulation` runs thousands of such lists.
//!
//! | file | decides |
//! |---|---|
//! | `admission` | which queries run, and which wait |
//! | `workers` | which workers a query gets, and when a draining one may go |
//! | `query` | a query's attempts, and its one outcome |
//! | `phase` | where each task runs, and when the nodes start and let go |
//! | `splits` | which task reads which split |
//! | `spooled` | under task retry, which task runs when and where, and which attempt counts |

mod admission;
mod context;
mod events;
mod phase;
mod query;
mod shape;
#[cfg(test)]
mod simulation;
mod splits;
mod spooled;
#[cfg(test)]
mod tests;
mod workers;

use std::collections::BTreeMap;
use std::time::Instant;

use flightx_planner::fragment::ClusterSize;

pub(crate) use self::admission::{Admission, Limits};
use self::context::Context;
pub(crate) use self::events::Policy;
pub(super) use self::events::{Event, Order, QueryEvent, SplitGrant, TaskOrder, WorkerChange};
use self::query::Query;
pub(crate) use self::query::WORKER_TIMEOUT;
pub(super) use self::shape::PlanShape;
use self::splits::LastReaders;
use self::workers::Workers;
use crate::Result;
use crate::protocol::{NodeId, QueryId};

pub(super) struct Scheduler {
    admission: Admission,
    workers: Workers,
    last_readers: LastReaders,
    /// From when each is submitted until its `Finish`.
    queries: BTreeMap<QueryId, Query>,
}

impl Scheduler {
    /// `join_url` is where a user who has no workers is told to start one.
    pub fn new(limits: Limits, own_cores: usize, join_url: String) -> Self {
        Self {
            admission: Admission::new(limits),
            workers: Workers::new(own_cores, join_url),
            last_readers: LastReaders::default(),
            queries: BTreeMap::new(),
        }
    }

    pub fn admission(&self) -> &Admission {
        &self.admission
    }

    /// What a query that began now would be planned for.
    pub fn cluster_size(&self) -> ClusterSize {
        self.workers.size_of(&self.workers.active())
    }

    pub fn active_workers(&self) -> Result<Vec<NodeId>> {
        let active = self.workers.active();
        if active.is_empty() { Err(self.workers.none_available()) } else { Ok(active) }
    }

    /// Why the query does not run, if it does not.
    pub fn why_waiting(&self, id: QueryId) -> Option<String> {
        let query = self.queries.get(&id)?;
        if query.waits_for_workers() {
            Some(self.workers.none_available().to_string())
        } else if query.is_being_planned() {
            Some("it is being planned".to_owned())
        } else {
            self.admission.why_waiting(id)
        }
    }

    /// An event about a query or a phase that is over is ignored, so answers may come late.
    pub fn handle(&mut self, event: Event, now: Instant) -> Vec<Order> {
        let mut orders = Vec::new();
        let Self { admission, workers, last_readers, queries } = self;
        let mut context = Context { admission, workers, last_readers, orders: &mut orders, now };
        match event {
            Event::Submitted { query: id, policy } => {
                let query = queries.entry(id).or_insert(Query::new(id, policy));
                match policy.queues {
                    true => context.admission.enqueue(id, now),
                    false => query.admit(&mut context),
                }
            }
            Event::OfQuery(id, event) => {
                if let Some(query) = queries.get_mut(&id) {
                    query.handle(event, &mut context);
                }
            }
            Event::OfWorker(worker, change) => {
                context.workers.change(worker, &change);
                let all = queries.values_mut();
                all.for_each(|query| query.worker_changed(worker, &change, &mut context));
            }
            Event::Closing => context.admission.close(),
            Event::Memory { is_short } => context.admission.is_memory_short = is_short,
            Event::Tick => queries.values_mut().for_each(|query| query.tick(&mut context)),
        }
        self.settle(orders, now)
    }

    /// Frees what finished queries held, and gives it to those that wait.
    fn settle(&mut self, mut orders: Vec<Order>, now: Instant) -> Vec<Order> {
        let Self { admission, workers, last_readers, queries } = self;
        for order in &orders {
            if let Order::Finish { query, .. } = order {
                queries.remove(query);
                admission.leave(*query);
            }
        }
        for (id, verdict) in admission.decide(now) {
            match (verdict, queries.get_mut(&id)) {
                (Ok(()), Some(query)) => {
                    query.admit(&mut Context {
                        admission,
                        workers,
                        last_readers,
                        orders: &mut orders,
                        now,
                    });
                }
                (outcome, _) => {
                    queries.remove(&id);
                    orders.push(Order::Finish { query: id, outcome });
                }
            }
        }
        orders.extend(workers.take_drained().into_iter().map(Order::Dismiss));
        orders
    }
}
