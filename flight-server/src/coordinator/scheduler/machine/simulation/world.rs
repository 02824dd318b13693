//! A made-up cluster, which carries out the scheduler's orders on a made-up clock.
//!
//! All that is going to happen waits in an agenda, by its time. An order takes effect at once, and
//! its answer goes into the agenda with a random delay, so answers overtake each other. A task ends
//! when it has had its last splits and pages, and all of its producers have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use flightx_planner::fragment::SendCheck;
use flightx_runtime::{InputBatch, KeyFilter};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::commits::made_up_file;
use super::ledger::{Ledger, Tally};
use super::plans::{random_plan, random_spooled_plan};
use crate::Error;
use crate::coordinator::scheduler::machine::{
    Event, Limits, Order, PlanShape, Policy, QueryEvent, Scheduler, SplitGrant, TaskOrder,
    WorkerChange,
};
use crate::protocol::{NodeId, PhaseId, QueryId, TaskId};

const TICK_MS: u64 = 250;
/// Queries and faults come during this time.
const BUSY_MS: u64 = 4000;
/// A query that has not ended by then hangs.
const DEADLINE_MS: u64 = 600_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Faults {
    /// Answers come late or twice, and workers join and drain, but one always stays.
    Harmless,
    /// All queries are under task retry. Workers die too, even all of them, but a new one comes.
    Losses,
    Many,
}

enum Happening {
    Event(Event),
    Work(TaskId),
    Death(NodeId),
    Resume(QueryId),
}

struct Task {
    node: NodeId,
    is_root: bool,
    is_started: bool,
    has_ended: bool,
    producers: Vec<TaskId>,
    /// What it has been given and has not read.
    grants: Vec<SplitGrant>,
    open_scans: usize,
    builds_filters: Vec<usize>,
    consumers: usize,
    /// All that it has been given of the spool, and how many of those it has read.
    batches: Vec<InputBatch>,
    batches_read: usize,
    open_inputs: usize,
}

pub struct World {
    seed: u64,
    faults: Faults,
    random: StdRng,
    limits: Limits,
    scheduler: Scheduler,
    ledger: Ledger,
    epoch: Instant,
    now_ms: u64,
    agenda: BTreeMap<u64, Vec<Happening>>,
    plans: BTreeMap<QueryId, PlanShape>,
    tasks: BTreeMap<TaskId, Task>,
    dead: BTreeSet<NodeId>,
}

impl World {
    pub fn new(seed: u64, faults: Faults) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let mut limits = Limits { max_queries: random.random_range(1..=3), ..Limits::default() };
        if faults == Faults::Many {
            limits.max_queued = random.random_range(0..=4);
            limits.queue_timeout = Duration::from_secs(random.random_range(1..=30));
        }
        Self {
            seed,
            faults,
            random,
            limits,
            scheduler: Scheduler::new(limits, 2, String::new()),
            ledger: Ledger::default(),
            epoch: Instant::now(),
            now_ms: 0,
            agenda: BTreeMap::new(),
            plans: BTreeMap::new(),
            tasks: BTreeMap::new(),
            dead: BTreeSet::new(),
        }
    }

    pub fn run(mut self, tally: &mut Tally) {
        self.plan_workers();
        self.plan_queries();
        self.after(TICK_MS, Happening::Event(Event::Tick));
        while let Some((time, happenings)) = self.agenda.pop_first() {
            assert!(time < DEADLINE_MS, "a query hangs");
            self.now_ms = time;
            happenings.into_iter().for_each(|happening| self.happen(happening));
        }
        assert!(!self.ledger.has_queries() && !self.ledger.has_draining_workers());
        assert!(self.tasks.is_empty() && self.scheduler.queries.is_empty());
        assert_eq!(self.scheduler.workers.leases(), 0);
        assert_eq!(self.scheduler.admission.running() + self.scheduler.admission.queued(), 0);
        self.ledger.seen.iter().for_each(|case| *tally.entry(case).or_default() += 1);
    }

    fn is_faulty(&mut self, chance: f64) -> bool {
        self.faults == Faults::Many && self.random.random_bool(chance)
    }

    fn after(&mut self, delay_ms: u64, happening: Happening) {
        self.agenda.entry(self.now_ms + delay_ms).or_default().push(happening);
    }

    fn soon(&mut self, happening: Happening) {
        let longest = if self.random.random_bool(0.02) { 5000 } else { 100 };
        let delay = self.random.random_range(0..longest);
        self.after(delay, happening);
    }

    fn answer(&mut self, query: QueryId, event: QueryEvent) {
        self.soon(Happening::Event(Event::OfQuery(query, event)));
    }

    /// As `answer`, for what a worker sends again if its stream was cut.
    fn answer_perhaps_twice(&mut self, query: QueryId, event: impl Fn() -> QueryEvent) {
        self.answer(query, event());
        if self.random.random_bool(0.1) {
            self.answer(query, event());
        }
    }

    fn plan_workers(&mut self) {
        for worker in (1..=self.random.random_range(1..=5)).map(NodeId) {
            let change = |change| Happening::Event(Event::OfWorker(worker, change));
            let stays = worker == NodeId(1) && self.faults == Faults::Harmless;
            let is_late = !stays && self.random.random_bool(0.3);
            let joins = if is_late { self.random.random_range(0..BUSY_MS) } else { 0 };
            self.after(joins, change(WorkerChange::Joined { cores: 2 }));
            let [drains, cut, back, dies] =
                [(); 4].map(|()| joins + self.random.random_range(1..BUSY_MS));
            if !stays && self.random.random_bool(0.25) {
                self.after(drains, change(WorkerChange::Draining));
            }
            if !stays && self.random.random_bool(0.2) {
                self.after(cut, change(WorkerChange::Disconnected));
                self.after(cut + back, change(WorkerChange::Reconnected));
            }
            if self.is_faulty(0.35)
                || (self.faults == Faults::Losses && self.random.random_bool(0.7))
            {
                self.after(dies, Happening::Death(worker));
            }
        }
        if self.faults == Faults::Losses {
            self.after(
                BUSY_MS,
                Happening::Event(Event::OfWorker(NodeId(9), WorkerChange::Joined { cores: 2 })),
            );
        }
    }

    fn plan_queries(&mut self) {
        for number in 1..=self.random.random_range(1..=6) {
            let query = QueryId { number, tag: 0 };
            let queues = self.random.random_bool(0.9);
            let policy = Policy { queues, may_retry: self.random.random_bool(0.8) };
            let comes = self.random.random_range(1..BUSY_MS);
            self.after(comes, Happening::Event(Event::Submitted { query, policy }));
            if self.is_faulty(0.1) {
                let stalls = comes + self.random.random_range(0..1000);
                self.after(
                    stalls,
                    Happening::Event(Event::OfQuery(query, QueryEvent::Stalled(true))),
                );
            }
            if self.is_faulty(0.15) {
                let kill = QueryEvent::Cancelled(Error::cancelled("the query was killed"));
                let killed = comes + self.random.random_range(0..1000);
                self.after(killed, Happening::Event(Event::OfQuery(query, kill)));
            }
        }
        if self.is_faulty(0.05) {
            let closes = self.random.random_range(0..BUSY_MS);
            self.after(closes, Happening::Event(Event::Closing));
        }
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Event(Event::Tick) => {
                self.tell(Event::Tick);
                if self.ledger.has_queries() || !self.agenda.is_empty() {
                    self.after(TICK_MS, Happening::Event(Event::Tick));
                }
            }
            Happening::Event(event) => self.tell(event),
            Happening::Work(task) => self.work(task),
            Happening::Death(worker) => self.die(worker),
            Happening::Resume(query) => self.tell(Event::OfQuery(query, QueryEvent::RunAhead)),
        }
    }

    fn tell(&mut self, event: Event) {
        self.ledger.heard(&event);
        if let Event::OfQuery(query, QueryEvent::Stalled(_)) = event {
            self.ledger.may_leave_its_slot(query);
        }
        for order in self.scheduler.handle(event, self.epoch + Duration::from_millis(self.now_ms)) {
            self.ledger.ordered(&order);
            self.carry_out(order);
        }
        assert!(self.ledger.slots_in_use() <= self.limits.max_queries);
    }

    fn carry_out(&mut self, order: Order) {
        match order {
            Order::Plan { query, .. } if self.is_faulty(0.02) => {
                self.answer(query, QueryEvent::Planned(Err(Error::invalid("no such table"))));
            }
            Order::Plan { query, cluster, check } => {
                let plan = match self.faults == Faults::Losses || self.random.random_bool(0.3) {
                    true => random_spooled_plan(&mut self.random, cluster.workers),
                    false => {
                        random_plan(&mut self.random, cluster.workers, check == SendCheck::Always)
                    }
                };
                // The readers of lost homes come back.
                if plan.served.is_some() {
                    self.after(3 * BUSY_MS, Happening::Resume(query));
                }
                self.ledger.planned(query, &plan);
                self.plans.insert(query, plan.clone());
                self.answer(query, QueryEvent::Planned(Ok(plan)));
            }
            Order::Prepare { phase, tasks, .. } => {
                tasks.into_iter().for_each(|(node, tasks)| self.prepare(phase, node, tasks));
            }
            Order::Start { phase, node } => {
                let tasks = self.tasks.iter_mut();
                for (_, task) in tasks.filter(|(id, task)| id.phase == phase && task.node == node) {
                    task.is_started = true;
                }
                self.wake(|id, task| id.phase == phase && task.node == node);
            }
            Order::Splits { task, grant, .. } => {
                self.tasks.entry(task).and_modify(|task| task.grants.push(grant));
                self.soon(Happening::Work(task));
            }
            Order::Input { task, batch, .. } => {
                self.tasks.entry(task).and_modify(|task| task.batches.push(batch));
                self.soon(Happening::Work(task));
            }
            Order::Release { phase, node, .. } => {
                self.tasks.retain(|id, task| id.phase != phase || task.node != node);
                let is_silent = node != NodeId::COORDINATOR && self.is_faulty(0.03);
                if !is_silent && !self.dead.contains(&node) {
                    self.answer_perhaps_twice(phase.query, || QueryEvent::Released { phase, node });
                }
            }
            Order::Filter { .. }
            | Order::Commit { .. }
            | Order::Finish { .. }
            | Order::NoteRetry { .. }
            | Order::Dismiss(_) => {}
        }
    }

    fn prepare(&mut self, phase: PhaseId, node: NodeId, orders: Vec<TaskOrder>) {
        if self.dead.contains(&node) {
            return;
        }
        if self.is_faulty(0.03) {
            let outcome = Err(Error::failed(format!("{node} refuses its tasks")));
            return self.answer(phase.query, QueryEvent::Prepared { phase, node, outcome });
        }
        let fragments = &self.plans[&phase.query].phases[phase.index];
        for TaskOrder { spec, grants } in orders {
            let task = Task {
                node,
                is_root: spec.consumers == 0,
                consumers: spec.consumers,
                open_inputs: spec.batches.len(),
                batches: spec.batches,
                batches_read: 0,
                is_started: false,
                has_ended: false,
                producers: spec.inputs.iter().map(|input| input.task).collect(),
                open_scans: grants.len(),
                grants,
                builds_filters: fragments[spec.id.fragment - fragments[0].id]
                    .builds_filters
                    .clone(),
            };
            self.tasks.insert(spec.id, task);
        }
        let prepared = || QueryEvent::Prepared { phase, node, outcome: Ok(()) };
        self.answer_perhaps_twice(phase.query, prepared);
    }

    fn wake(&mut self, is_chosen: impl Fn(&TaskId, &Task) -> bool) {
        let chosen = self.tasks.iter().filter(|(id, task)| is_chosen(id, task));
        for id in chosen.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.soon(Happening::Work(id));
        }
    }

    fn work(&mut self, id: TaskId) {
        let Some(task) = self.tasks.get_mut(&id).filter(|it| it.is_started && !it.has_ended) else {
            return;
        };
        let grants = std::mem::take(&mut task.grants);
        task.open_scans -= grants.iter().filter(|grant| grant.is_last).count();
        let batches = task.batches[task.batches_read..].to_vec();
        task.batches_read += batches.len();
        task.open_inputs -= batches.iter().filter(|batch| batch.is_last).count();
        for batch in batches.iter().filter(|batch| !batch.is_last) {
            self.answer(
                id.phase.query,
                QueryEvent::InputWanted { task: id, fragment: batch.fragment },
            );
        }
        // What an attempt has read counts only once it is committed.
        for grant in grants.into_iter().filter(|_| id.phase.launch == 0) {
            self.ledger.read(id, &grant);
            if !grant.is_last {
                self.answer(
                    id.phase.query,
                    QueryEvent::SplitsWanted { task: id, scan: grant.scan },
                );
            }
        }
        let task = &self.tasks[&id];
        let has_ended = |id| self.tasks.get(id).is_some_and(|producer| producer.has_ended);
        if task.open_scans == 0 && task.open_inputs == 0 && task.producers.iter().all(has_ended) {
            self.end(id);
        } else if task.is_root && id.fragment == 0 && self.random.random_bool(0.1) {
            self.tell(Event::OfQuery(id.phase.query, QueryEvent::RowsSent));
        }
    }

    fn end(&mut self, id: TaskId) {
        let phase = id.phase;
        let query = id.phase.query;
        let task = self.tasks.get_mut(&id).expect("it has just worked");
        task.has_ended = true;
        let is_root = task.is_root;
        let consumers = task.consumers;
        self.ledger.check_input(id, &task.batches);
        for filter in task.builds_filters.clone() {
            if phase.launch == 0 {
                self.ledger.gave_part(id, filter);
            }
            let part =
                || QueryEvent::FilterPart { task: id, id: filter, part: KeyFilter::default() };
            self.answer_perhaps_twice(query, part);
        }
        if phase.launch > 0 {
            let is_wrong = self.is_faulty(0.01);
            let outcome = || {
                if is_wrong {
                    Err(Error::failed("divide by zero"))
                } else {
                    Ok(made_up_file(id, consumers))
                }
            };
            return self.answer_perhaps_twice(query, || QueryEvent::Spooled {
                task: id,
                outcome: outcome(),
            });
        }
        if is_root && self.is_faulty(0.1) {
            let lacks_memory = self.random.random_bool(0.7);
            if lacks_memory {
                self.ledger.may_leave_its_slot(query);
            }
            let outcome = Err(if lacks_memory {
                Error::exhausted("no memory")
            } else {
                Error::failed("divide by zero")
            });
            return self.answer(query, QueryEvent::TaskEnded { task: id, outcome });
        }
        self.answer(query, QueryEvent::TaskEnded { task: id, outcome: Ok(()) });
        self.wake(|_, consumer| consumer.producers.contains(&id));
        if is_root {
            self.ledger.delivered(phase);
            self.answer(query, QueryEvent::Delivered { phase, outcome: Ok(()) });
        }
    }

    /// A root that misses the worker's pages may say so before the coordinator notices the loss.
    fn die(&mut self, worker: NodeId) {
        self.dead.insert(worker);
        let lost = self.tasks.extract_if(.., |_, task| task.node == worker);
        let broken: BTreeSet<_> = lost.map(|(id, _)| id.phase).collect();
        let is_stuck = |id: &TaskId, task: &mut Task| {
            broken.contains(&id.phase) && task.is_root && task.is_started && !task.has_ended
        };
        let stuck: Vec<_> = self.tasks.extract_if(.., is_stuck).collect();
        for (task, _) in stuck {
            let outcome = Err(Error::unavailable(format!("cannot reach {worker}")));
            self.answer(task.phase.query, QueryEvent::TaskEnded { task, outcome });
        }
        let loss = WorkerChange::Lost(Error::unavailable(format!("{worker} was lost")));
        self.soon(Happening::Event(Event::OfWorker(worker, loss)));
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in the schedule of seed {}, at {} ms", self.seed, self.now_ms);
        }
    }
}
