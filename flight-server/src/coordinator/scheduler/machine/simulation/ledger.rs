//! The promises of the scheduler, checked against its orders.
//!
//! The ledger keeps its own account of what was submitted, ordered and read. It shares no state with
//! the scheduler, so it does not inherit the scheduler's mistakes.

use std::collections::{BTreeMap, BTreeSet};

use flightx_runtime::InputBatch;

use super::commits::Commits;
use crate::Result;
use crate::coordinator::scheduler::machine::query::MAX_ATTEMPTS;
use crate::coordinator::scheduler::machine::{
    Event, Order, PlanShape, Policy, QueryEvent, SplitGrant, WorkerChange,
};
use crate::protocol::{NodeId, PhaseId, QueryId, TaskId};

/// How often each kind of thing has happened.
pub type Tally = BTreeMap<&'static str, usize>;

/// Parts of the errors that a query may end with.
const FAILURES: [&str; 11] = [
    "no memory",
    "no workers",
    "was killed",
    "was lost",
    "refuses",
    "queue is full",
    "timed out",
    "shutting down",
    "cannot reach",
    "divide by zero",
    "no such table",
];

#[derive(Default)]
pub struct Ledger {
    /// Those that have not finished.
    queries: BTreeMap<QueryId, Account>,
    /// The workers that the scheduler knows to be lost, or has dismissed.
    gone: BTreeSet<NodeId>,
    draining: BTreeSet<NodeId>,
    /// The nodes that have been given tasks, and have not been told to let go of them.
    busy: BTreeSet<(PhaseId, NodeId)>,
    unprepared: BTreeSet<(PhaseId, NodeId)>,
    pub seen: Vec<&'static str>,
}

struct Account {
    policy: Policy,
    is_admitted: bool,
    /// It has stalled, or has run out of memory.
    may_be_out_of_slot: bool,
    commits: Option<Commits>,
    has_sent_rows: bool,
    started_attempts: BTreeSet<usize>,
    // The rest is of the latest attempt. A split is named by its scan and its place there.
    ungranted: BTreeSet<(usize, usize)>,
    unread: BTreeSet<(usize, usize)>,
    undelivered_phases: usize,
    /// By filter, the tasks that have not given their part. A filter that was sent has no entry.
    missing_parts: BTreeMap<usize, BTreeSet<usize>>,
}

impl Account {
    fn new(policy: Policy) -> Self {
        Self {
            policy,
            is_admitted: false,
            may_be_out_of_slot: false,
            commits: None,
            has_sent_rows: false,
            started_attempts: BTreeSet::new(),
            ungranted: BTreeSet::new(),
            unread: BTreeSet::new(),
            undelivered_phases: 0,
            missing_parts: BTreeMap::new(),
        }
    }

    fn grant(&mut self, grant: &SplitGrant) {
        for split in &grant.splits {
            assert!(self.ungranted.remove(&(grant.scan, *split)), "a split was granted twice");
        }
        let is_any_left = self.ungranted.iter().any(|(scan, _)| *scan == grant.scan);
        assert!(grant.is_last || !grant.splits.is_empty() || is_any_left, "a task asks in vain");
    }
}

impl Ledger {
    fn account(&mut self, query: QueryId) -> &mut Account {
        self.queries.get_mut(&query).expect("an order for a query that has finished")
    }

    pub fn planned(&mut self, query: QueryId, plan: &PlanShape) {
        let account = self.account(query);
        account.commits = plan.is_spooled.then(|| Commits::new(plan));
        account.ungranted.clear();
        account.missing_parts.clear();
        for fragment in plan.phases.iter().flatten() {
            for scan in &fragment.scans {
                account.ungranted.extend((0..scan.splits.len()).map(|split| (scan.id, split)));
            }
            for filter in &fragment.builds_filters {
                account.missing_parts.insert(*filter, (0..fragment.tasks).collect());
            }
        }
        account.unread = account.ungranted.clone();
        account.undelivered_phases = plan.phases.len();
    }

    pub fn read(&mut self, task: TaskId, grant: &SplitGrant) {
        for split in &grant.splits {
            let was_unread = self.account(task.phase.query).unread.remove(&(grant.scan, *split));
            assert!(was_unread, "a split was read twice");
        }
    }

    pub fn gave_part(&mut self, task: TaskId, filter: usize) {
        let missing = self.account(task.phase.query).missing_parts.get_mut(&filter);
        missing.expect("a filter was sent without all of its parts").remove(&task.index);
    }

    pub fn check_input(&mut self, task: TaskId, batches: &[InputBatch]) {
        self.account(task.phase.query)
            .commits
            .iter()
            .for_each(|commits| commits.check_input(task, batches));
    }

    pub fn may_leave_its_slot(&mut self, query: QueryId) {
        self.queries.entry(query).and_modify(|account| account.may_be_out_of_slot = true);
    }

    pub fn delivered(&mut self, phase: PhaseId) {
        self.account(phase.query).undelivered_phases -= 1;
    }

    pub fn heard(&mut self, event: &Event) {
        match event {
            Event::Submitted { query, policy } => {
                self.queries.insert(*query, Account::new(*policy));
            }
            Event::OfQuery(_, QueryEvent::Prepared { phase, node, outcome: Ok(()) }) => {
                self.unprepared.remove(&(*phase, *node));
            }
            Event::OfQuery(query, QueryEvent::RowsSent) => {
                self.account(*query).has_sent_rows = true
            }
            Event::OfWorker(worker, WorkerChange::Draining) => {
                self.draining.insert(*worker);
            }
            Event::OfWorker(worker, WorkerChange::Lost(_)) => {
                self.gone.insert(*worker);
                self.busy.retain(|(_, node)| node != worker);
            }
            _ => {}
        }
    }

    pub fn ordered(&mut self, order: &Order) {
        match order {
            Order::Plan { query, .. } => {
                assert!(!self.is_busy(*query), "two attempts run at once");
                let account = self.account(*query);
                assert!(!account.has_sent_rows, "a retry would repeat rows");
                assert!(account.policy.may_retry || account.started_attempts.is_empty());
                assert!(
                    account.started_attempts.len() < MAX_ATTEMPTS || account.may_be_out_of_slot
                );
                account.is_admitted = true;
            }
            Order::Prepare { phase, tasks, .. } if phase.launch > 0 => {
                for (node, tasks) in tasks {
                    assert!(!self.gone.contains(node), "a task for a worker that has gone");
                    self.busy.insert((*phase, *node));
                    self.unprepared.insert((*phase, *node));
                    self.account(phase.query)
                        .commits
                        .as_mut()
                        .expect("it has a spool")
                        .launch(&tasks[0]);
                }
            }
            Order::Commit { task, index } => {
                let account = self.account(task.phase.query);
                let grants = account.commits.as_mut().expect("it has a spool").commit(*task, index);
                // A made-up filter has the id of the fragment that builds it.
                account
                    .missing_parts
                    .entry(task.fragment)
                    .and_modify(|missing| _ = missing.remove(&task.index));
                grants.iter().for_each(|grant| self.read(*task, grant));
                self.seen.push(match (index.is_empty(), task.attempt) {
                    (true, _) => "gave up a home",
                    (false, 0) => "committed a first attempt",
                    (false, _) => "committed a later attempt",
                });
            }
            Order::Input { task, node, .. } => {
                assert!(self.busy.contains(&(task.phase, *node)), "input for a released task")
            }
            Order::Filter { phase, id, .. } if self.account(phase.query).commits.is_some() => {
                assert!(
                    self.account(phase.query).missing_parts[id].is_empty(),
                    "a filter came before its commits"
                );
                self.seen.push("sent a filter of commits");
            }
            Order::Prepare { phase, tasks, .. } => {
                assert!(!self.is_busy(phase.query), "two phases run at once");
                for (node, tasks) in tasks {
                    assert!(!self.gone.contains(node), "tasks for a worker that has gone");
                    self.busy.insert((*phase, *node));
                    self.unprepared.insert((*phase, *node));
                    for grant in tasks.iter().flat_map(|task| &task.grants) {
                        self.account(phase.query).grant(grant);
                    }
                }
            }
            Order::Start { phase, .. } => {
                let is_early = self.unprepared.iter().any(|(other, _)| other == phase);
                assert!(!is_early, "a start before every node has prepared");
                self.account(phase.query).started_attempts.insert(phase.attempt);
            }
            Order::Splits { task, node, grant } => {
                assert!(self.busy.contains(&(task.phase, *node)), "splits for a released task");
                self.account(task.phase.query).grant(grant);
                self.seen.push("asked for more splits");
            }
            Order::Filter { phase, id, .. } => {
                let missing = self.account(phase.query).missing_parts.remove(id);
                assert_eq!(missing, Some(BTreeSet::new()), "a filter came early, or twice");
                self.seen.push("sent a filter");
            }
            Order::Release { phase, node, .. } => {
                assert!(self.busy.remove(&(*phase, *node)), "a node was released twice");
            }
            Order::Finish { query, outcome } => self.finished(*query, outcome),
            Order::NoteRetry { reason, .. } => assert!(!reason.is_empty(), "a retry has no reason"),
            Order::Dismiss(worker) => {
                assert!(self.draining.contains(worker) && self.gone.insert(*worker));
                assert!(self.busy.iter().all(|(_, node)| node != worker), "dismissed with tasks");
                self.seen.push("dismissed a worker");
            }
        }
    }

    fn finished(&mut self, query: QueryId, outcome: &Result<()>) {
        assert!(!self.is_busy(query), "a finished query keeps tasks");
        let account = self.queries.remove(&query).expect("a query finished twice");
        self.seen.push("finished");
        if let Err(error) = outcome {
            let cause = FAILURES.into_iter().find(|cause| error.to_string().contains(cause));
            return self.seen.push(cause.expect("an error that names no cause"));
        }
        assert!(account.is_admitted && account.undelivered_phases == 0, "a success came early");
        assert_eq!(account.unread, BTreeSet::new(), "a success that left splits out");
        account.commits.inspect(|commits| commits.check_success());
        self.seen.push("succeeded");
        if account.started_attempts.len() > 1 {
            self.seen.push("succeeded in a later attempt");
        }
    }

    fn is_busy(&self, query: QueryId) -> bool {
        self.busy.iter().any(|(phase, _)| phase.query == query)
    }

    pub fn slots_in_use(&self) -> usize {
        self.queries
            .values()
            .filter(|it| it.is_admitted && it.policy.queues && !it.may_be_out_of_slot)
            .count()
    }

    pub fn has_queries(&self) -> bool {
        !self.queries.is_empty()
    }

    pub fn has_draining_workers(&self) -> bool {
        !self.draining.is_subset(&self.gone)
    }
}
