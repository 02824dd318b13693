//! The scheduler's answers to particular faults, as lists of events.
//!
//! `simulation` shows that no schedule breaks a promise. These tests pin what should happen in a few.

use std::time::Duration;

use flightx_planner::fragment::SendCheck;

use super::query::MAX_ATTEMPTS;
use super::shape::FragmentShape;
use super::*;
use crate::protocol::{NodeId, PhaseId};
use crate::{Error, Result};

const QUERY: QueryId = QueryId { number: 1, tag: 0 };

struct Rig {
    scheduler: Scheduler,
    now: Instant,
}

impl Rig {
    /// The query has been submitted, and waits for its plan.
    fn new(workers: usize) -> Self {
        let scheduler = Scheduler::new(Limits::default(), 2, "grpc://here".to_owned());
        let mut rig = Self { scheduler, now: Instant::now() };
        for worker in 1..=workers {
            rig.worker(worker, WorkerChange::Joined { cores: 2 });
        }
        let policy = Policy { queues: true, may_retry: true };
        rig.scheduler.handle(Event::Submitted { query: QUERY, policy }, rig.now);
        rig
    }

    fn worker(&mut self, worker: usize, change: WorkerChange) -> Vec<Order> {
        self.scheduler.handle(Event::OfWorker(NodeId(worker), change), self.now)
    }

    fn lose(&mut self, worker: usize) -> Vec<Order> {
        let orders = self.worker(worker, WorkerChange::Lost(Error::unavailable("it was lost")));
        self.confirm(orders)
    }

    fn tell(&mut self, event: QueryEvent) -> Vec<Order> {
        let orders = self.scheduler.handle(Event::OfQuery(QUERY, event), self.now);
        self.confirm(orders)
    }

    /// Answers each `Release` at once, and returns the other orders.
    fn confirm(&mut self, orders: Vec<Order>) -> Vec<Order> {
        let confirm = |order| match order {
            Order::Release { phase, node, .. } => self.tell(QueryEvent::Released { phase, node }),
            other => vec![other],
        };
        orders.into_iter().flat_map(confirm).collect()
    }

    fn wait(&mut self, seconds: u64) -> Vec<Order> {
        self.now += Duration::from_secs(seconds);
        self.scheduler.handle(Event::Tick, self.now)
    }

    /// Answers with a plan that has one task on each worker.
    fn plan(&mut self, is_send_checked: bool) -> Vec<Order> {
        let tasks = self.scheduler.cluster_size().workers.max(1);
        let root = FragmentShape {
            tasks: 1,
            is_on_coordinator: true,
            sources: vec![1],
            ..Default::default()
        };
        let leaf = FragmentShape { id: 1, tasks, consumer: Some(0), ..Default::default() };
        let plan = PlanShape {
            phases: vec![vec![root, leaf]],
            drivers: 1,
            is_send_checked,
            ..Default::default()
        };
        self.tell(QueryEvent::Planned(Ok(plan)))
    }

    fn start(&mut self) -> PhaseId {
        let Some(Order::Prepare { phase, tasks, .. }) = self.plan(true).pop() else { panic!() };
        for node in tasks.into_keys() {
            self.tell(QueryEvent::Prepared { phase, node, outcome: Ok(()) });
        }
        phase
    }
}

fn outcome(orders: &[Order]) -> Result<(), String> {
    let [Order::Finish { outcome, .. }] = orders else { panic!("{orders:?}") };
    outcome.clone().map_err(|error| error.to_string())
}

#[test]
fn a_loss_is_retried_on_the_workers_that_are_left_until_the_attempts_run_out() {
    let mut rig = Rig::new(MAX_ATTEMPTS + 1);
    for worker in 1..MAX_ATTEMPTS {
        rig.start();
        let orders = rig.lose(worker);
        let [Order::NoteRetry { reason, .. }, Order::Plan { cluster, .. }] = &orders[..] else {
            panic!()
        };
        assert_eq!(reason, "it was lost");
        assert_eq!(cluster.workers, MAX_ATTEMPTS + 1 - worker);
    }
    rig.start();
    assert_eq!(outcome(&rig.lose(MAX_ATTEMPTS)).unwrap_err(), "it was lost");
}

#[test]
fn a_failure_waits_a_moment_for_the_news_of_a_loss() {
    for is_lost in [true, false] {
        let mut rig = Rig::new(2);
        let task = rig.start().task(0, 0);
        let failure = Err(Error::unavailable("cannot reach it"));
        assert!(rig.tell(QueryEvent::TaskEnded { task, outcome: failure }).is_empty());
        match is_lost {
            true => {
                assert!(matches!(rig.lose(1)[..], [Order::NoteRetry { .. }, Order::Plan { .. }]))
            }
            false => assert_eq!(outcome(&rig.wait(2)).unwrap_err(), "cannot reach it"),
        }
    }
}

#[test]
fn a_worker_is_let_go_before_a_slow_client_has_its_rows() {
    let mut rig = Rig::new(1);
    let phase = rig.start();
    assert!(rig.worker(1, WorkerChange::Draining).is_empty());
    let orders = rig.tell(QueryEvent::TaskEnded { task: phase.task(0, 0), outcome: Ok(()) });
    assert!(matches!(orders[..], [Order::Dismiss(NodeId(1))]));
    assert!(rig.lose(1).is_empty());
    assert_eq!(outcome(&rig.tell(QueryEvent::Delivered { phase, outcome: Ok(()) })), Ok(()));
}

#[test]
fn a_refused_plan_is_made_once_more_with_its_fragments_checked() {
    let mut rig = Rig::new(1);
    let mut refuse = |is_send_checked| {
        let [Order::Prepare { phase, .. }] = rig.plan(is_send_checked)[..] else { panic!() };
        let outcome = Err(Error::failed("no such operator"));
        rig.tell(QueryEvent::Prepared { phase, node: NodeId(1), outcome })
    };
    assert!(matches!(refuse(false)[..], [Order::Plan { check: SendCheck::Always, .. }]));
    assert_eq!(outcome(&refuse(true)).unwrap_err(), "no such operator");
}

#[test]
fn a_query_waits_a_little_for_the_first_worker() {
    let mut rig = Rig::new(0);
    assert!(rig.plan(true).is_empty() && rig.wait(4).is_empty());
    assert!(matches!(rig.worker(1, WorkerChange::Joined { cores: 1 })[..], [Order::Plan { .. }]));

    let mut rig = Rig::new(0);
    rig.plan(true);
    assert!(outcome(&rig.wait(5)).unwrap_err().ends_with("flightx worker --join grpc://here"));
}

#[test]
fn a_query_that_uses_up_an_exchange_runs_on_its_homes_and_only_once() {
    let mut rig = Rig::new(2);
    // It joins after the query has leased its workers.
    rig.worker(3, WorkerChange::Joined { cores: 2 });
    let root =
        FragmentShape { tasks: 1, is_on_coordinator: true, sources: vec![1], ..Default::default() };
    let homes = vec![NodeId(3), NodeId(1)];
    let scan = FragmentShape { id: 1, tasks: 2, consumer: Some(0), homes, ..Default::default() };
    let plan = PlanShape {
        phases: vec![vec![root, scan]],
        drivers: 1,
        is_send_checked: true,
        consumes: true,
        ..Default::default()
    };
    let Some(Order::Prepare { tasks, .. }) = rig.tell(QueryEvent::Planned(Ok(plan))).pop() else {
        panic!()
    };
    let placed = tasks.iter().map(|(node, orders)| (node.0, orders[0].spec.id.index));
    assert_eq!(placed.collect::<Vec<_>>(), [(0, 0), (1, 1), (3, 0)]);
    assert!(rig.lose(2).is_empty());
    assert_eq!(outcome(&rig.lose(3)).unwrap_err(), "it was lost");
}

fn planned_queries(orders: &[Order]) -> Vec<usize> {
    let plans = orders.iter().filter(|order| matches!(order, Order::Plan { .. }));
    plans.filter_map(Order::query).map(|query| query.number).collect()
}

#[test]
fn a_query_that_finds_no_memory_beside_another_waits_for_it_and_then_fails_only_alone() {
    let mut rig = Rig::new(1);
    let other = QueryId { number: 2, tag: 0 };
    let policy = Policy { queues: true, may_retry: true };
    rig.scheduler.handle(Event::Submitted { query: other, policy }, rig.now);
    let run_out = |rig: &mut Rig| {
        let task = rig.start().task(0, 0);
        rig.tell(QueryEvent::TaskEnded { task, outcome: Err(Error::exhausted("no memory")) })
    };
    assert!(matches!(run_out(&mut rig)[..], [Order::NoteRetry { task: None, .. }]));
    assert_eq!(rig.scheduler.admission().queued(), 1);
    let stall = Event::OfQuery(other, QueryEvent::Stalled(true));
    assert_eq!(planned_queries(&rig.scheduler.handle(stall, rig.now)), [1]);
    assert_eq!(outcome(&run_out(&mut rig)).unwrap_err(), "no memory");
}

#[test]
fn a_stalled_query_gives_up_its_slot_only_while_there_is_memory() {
    let mut scheduler =
        Scheduler::new(Limits { max_queries: 1, ..Limits::default() }, 2, String::new());
    let mut handle = |event| planned_queries(&scheduler.handle(event, Instant::now()));
    let policy = Policy { queues: true, may_retry: true };
    assert_eq!(handle(Event::Submitted { query: QUERY, policy }), [1]);
    assert!(handle(Event::Submitted { query: QueryId { number: 2, tag: 0 }, policy }).is_empty());
    assert!(handle(Event::Memory { is_short: true }).is_empty());
    assert!(handle(Event::OfQuery(QUERY, QueryEvent::Stalled(true))).is_empty());
    assert_eq!(handle(Event::Memory { is_short: false }), [2]);
}

#[test]
fn a_worker_that_is_set_aside_ends_an_attempt_only_if_it_was_never_reached() {
    for strangers in [vec![], vec![NodeId(1)]] {
        let mut rig = Rig::new(2);
        rig.start();
        let is_hopeless = !strangers.is_empty();
        let orders = rig
            .worker(2, WorkerChange::SetAside { reason: Error::unavailable("cut off"), strangers });
        assert_eq!(planned_queries(&rig.confirm(orders)).len(), usize::from(is_hopeless));
        assert_eq!(rig.scheduler.cluster_size().workers, 1);
        rig.worker(2, WorkerChange::Reachable);
        assert_eq!(rig.scheduler.cluster_size().workers, 2);
    }
}
