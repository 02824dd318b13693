//! One query, from its slot to its one outcome.
//!
//! An attempt plans the query for the workers that are there, and runs its phases in turn. If it
//! fails because a worker was lost, there is another attempt, unless that could repeat a row.
//! Under task retry a loss ends no attempt, and is left to `spooled`. A consumer can hear of a worker's end a moment before the coordinator does, so a failure
//! that looks like a loss waits briefly for the news.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use flightx_exchange::ErrorKind;
use flightx_planner::fragment::SendCheck;

use super::context::Context;
use super::events::{Order, Policy, QueryEvent, WorkerChange};
use super::phase::Phase;
use super::shape::{FragmentShape, PlanShape};
use super::spooled::SpooledTasks;
use crate::protocol::{NodeId, PhaseId, QueryId};
use crate::{Error, Result};

pub(super) const MAX_ATTEMPTS: usize = 5;
/// How long a failure waits for the news of a lost worker.
const LOSS_DELAY: Duration = Duration::from_millis(1500);
/// Long enough for workers to find a coordinator that has just been restarted.
pub(crate) const WORKER_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Query {
    id: QueryId,
    policy: Policy,
    state: State,
    attempt: Attempt,
    /// What ended each earlier attempt that counts.
    losses: Vec<Error>,
    has_sent_rows: bool,
    cancelled: Option<Error>,
}

enum State {
    Queued,
    Planning,
    WaitingForWorkers { until: Instant },
    Running(Box<Phase>),
    WaitingForLoss { error: Error, until: Instant },
    Finished,
}

#[derive(Default)]
struct Attempt {
    /// Counts up from 1, also over attempts that never started.
    number: usize,
    workers: Vec<NodeId>,
    /// The workers that it needs for their partitions, even if they drain.
    homes: Vec<NodeId>,
    holds_leases: bool,
    /// The first loss among `workers` and `homes`.
    loss: Option<Error>,
    phases_begun: usize,
    later_phases: VecDeque<Vec<FragmentShape>>,
    drivers: usize,
    is_send_checked: bool,
    /// Under task retry: all tasks but the running phase's root.
    spooled: Option<SpooledTasks>,
}

impl Query {
    pub fn new(id: QueryId, policy: Policy) -> Self {
        Self {
            id,
            policy,
            state: State::Queued,
            attempt: Attempt::default(),
            losses: Vec::new(),
            has_sent_rows: false,
            cancelled: None,
        }
    }

    pub fn waits_for_workers(&self) -> bool {
        matches!(self.state, State::WaitingForWorkers { .. })
            || self.attempt.spooled.as_ref().is_some_and(SpooledTasks::waits_for_workers)
    }

    pub fn is_being_planned(&self) -> bool {
        matches!(self.state, State::Planning)
    }

    pub fn admit(&mut self, context: &mut Context) {
        let check =
            if self.attempt.number == 0 { SendCheck::IfSeveralPhases } else { SendCheck::Always };
        self.begin_attempt(check, context);
    }

    pub fn handle(&mut self, event: QueryEvent, context: &mut Context) {
        match (event, &mut self.state) {
            (QueryEvent::Planned(plan), State::Planning) => self.planned(plan, context),
            (QueryEvent::RowsSent, _) => self.has_sent_rows = true,
            (QueryEvent::Stalled(is_stalled), _) => {
                context.admission.set_stalled(self.id, is_stalled)
            }
            (QueryEvent::Cancelled(reason), State::Running(phase)) => {
                self.attempt
                    .spooled
                    .iter_mut()
                    .for_each(|tasks| tasks.stop(Err(reason.clone()), context));
                phase.end(Err(reason.clone()), context.now, context.orders);
                self.cancelled.get_or_insert(reason);
            }
            (QueryEvent::Cancelled(reason), _) => self.finish(Err(reason), context),
            (event, State::Running(phase)) => match &mut self.attempt.spooled {
                Some(tasks) if SpooledTasks::takes(&event) => tasks.handle(event, context),
                _ => tell_phase(phase, event, context),
            },
            (_, _) => {}
        }
        self.advance(context);
    }

    pub fn worker_changed(&mut self, worker: NodeId, change: &WorkerChange, context: &mut Context) {
        if let State::WaitingForWorkers { .. } = self.state
            && !context.workers.active().is_empty()
        {
            return self.begin_attempt(SendCheck::Always, context);
        }
        if let Some(tasks) = &mut self.attempt.spooled {
            if let WorkerChange::Lost(error) = change {
                tasks.lost(worker, error, context);
            }
            return self.advance(context);
        }
        let (WorkerChange::Lost(error) | WorkerChange::SetAside { reason: error, .. }) = change
        else {
            return;
        };
        if !self.attempt.workers.contains(&worker) && !self.attempt.homes.contains(&worker) {
            return;
        }
        let loss = self.attempt.loss.get_or_insert_with(|| error.clone()).clone();
        match &mut self.state {
            State::Running(phase) => match change {
                // A connection that has worked may come back, and the query with it.
                WorkerChange::SetAside { strangers, .. } => {
                    if phase.works_on(worker) && strangers.iter().any(|node| phase.works_on(*node))
                    {
                        phase.end(Err(error.clone()), context.now, context.orders);
                    }
                }
                _ => phase.lost(worker, error, context.now, context.orders),
            },
            State::WaitingForLoss { .. } => self.retry_after(loss, context),
            State::Queued | State::Planning | State::WaitingForWorkers { .. } | State::Finished => {
            }
        }
        self.advance(context);
    }

    pub fn tick(&mut self, context: &mut Context) {
        match &mut self.state {
            State::Running(phase) => phase.tick(context.now),
            State::WaitingForWorkers { until } if context.now >= *until => {
                self.fail_before_start(context.workers.none_available(), context);
            }
            State::WaitingForLoss { error, until } if context.now >= *until => {
                let error = error.clone();
                self.finish(Err(error), context);
            }
            _ => {}
        }
        self.advance(context);
    }

    fn begin_attempt(&mut self, check: SendCheck, context: &mut Context) {
        self.return_leases(context);
        let workers = context.workers.lease_active();
        let cluster = context.workers.size_of(&workers);
        let number = self.attempt.number + 1;
        self.attempt = Attempt { number, workers, holds_leases: true, ..Attempt::default() };
        self.state = State::Planning;
        context.orders.push(Order::Plan { query: self.id, cluster, check });
    }

    fn planned(&mut self, plan: Result<PlanShape>, context: &mut Context) {
        let plan = match plan {
            Ok(plan) => plan,
            Err(error) => return self.fail_before_start(error, context),
        };
        if !plan.needs_workers() {
            self.return_leases(context);
            self.attempt.workers.clear();
        } else if self.attempt.loss.is_some() {
            // Nothing has run, so this does not count as a retry.
            return self.begin_attempt(SendCheck::Always, context);
        } else if self.attempt.workers.is_empty() {
            // A check may find that its fragments must stay on the coordinator anyway.
            if !plan.is_send_checked || !context.workers.active().is_empty() {
                return self.begin_attempt(SendCheck::Always, context);
            }
            self.state = State::WaitingForWorkers { until: context.now + WORKER_TIMEOUT };
            return;
        }
        self.policy.may_retry &= !plan.consumes;
        if plan.is_spooled {
            self.return_leases(context);
            self.attempt.workers.clear();
            self.attempt.spooled = Some(SpooledTasks::new(plan.served));
        } else {
            self.attempt.homes =
                plan.phases.iter().flatten().flat_map(|it| it.homes.clone()).collect();
        }
        self.attempt.later_phases = plan.phases.into();
        self.attempt.drivers = plan.drivers;
        self.attempt.is_send_checked = plan.is_send_checked;
        self.begin_next_phase(context);
    }

    fn begin_next_phase(&mut self, context: &mut Context) {
        let attempt = &mut self.attempt;
        let Some(fragments) = attempt.later_phases.pop_front() else {
            return self.finish(Ok(()), context);
        };
        if let Some(reason) = self.cancelled.take() {
            return self.finish(Err(reason), context);
        }
        let id = PhaseId {
            query: self.id,
            attempt: attempt.number,
            index: attempt.phases_begun,
            launch: 0,
        };
        attempt.phases_begun += 1;
        let retries = self.losses.len();
        let fragments = match &mut attempt.spooled {
            Some(tasks) => vec![tasks.begin_phase(id, fragments, retries)],
            None => fragments,
        };
        let mut phase = Phase::new(id, fragments, &attempt.workers);
        // A worker that had no task in the phases before may have been lost meanwhile.
        if let Some(loss) = attempt.loss.clone()
            && !phase.nodes().all(|node| context.workers.is_alive(node))
        {
            return self.retry_after(loss, context);
        }
        let mut tasks = phase.task_orders(attempt.drivers, context.last_readers);
        if let Some(spooled) = &attempt.spooled {
            tasks
                .values_mut()
                .flatten()
                .for_each(|root| root.spec.batches = spooled.batches_of_root());
        }
        context.orders.push(Order::Prepare { phase: id, retries, tasks });
        self.state = State::Running(Box::new(phase));
        self.advance(context);
    }

    /// Goes on from the running phase, if that has ended.
    fn advance(&mut self, context: &mut Context) {
        let State::Running(phase) = &mut self.state else { return };
        let has_started = phase.is_started;
        let mut ended = Some(Ok(()));
        if let Some(tasks) = &mut self.attempt.spooled {
            ended = tasks.advance(phase, context);
        }
        match phase.ended().cloned().zip(ended).map(|(root, others)| others.and(root)) {
            Some(Ok(())) => self.begin_next_phase(context),
            Some(Err(error)) => self.attempt_failed(error, has_started, context),
            // A draining worker need not wait for a slow client.
            None if self.attempt.later_phases.is_empty() && !phase.has_workers() => {
                self.return_leases(context);
            }
            None => {}
        }
    }

    fn attempt_failed(&mut self, error: Error, has_started: bool, context: &mut Context) {
        self.return_leases(context);
        let is_refusal = matches!(error.kind(), ErrorKind::Invalid | ErrorKind::Failed);
        let has_workers = !self.attempt.workers.is_empty() || !self.attempt.homes.is_empty();
        let looks_like_loss =
            has_workers && matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::NotFound);
        if let Some(reason) = self.cancelled.take() {
            self.finish(Err(reason), context);
        } else if is_refusal && !has_started && !self.attempt.is_send_checked {
            // Some fragment may be unable to travel, which the check will find.
            self.begin_attempt(SendCheck::Always, context);
        } else if error.kind() == ErrorKind::Exhausted
            && self.may_run_again()
            && context.admission.requeue(self.id, context.now)
        {
            tracing::info!("query {} waits for fewer others beside it, because {error}", self.id);
            let reason = format!("there was no memory for it beside other queries: {error}");
            context.orders.push(Order::NoteRetry { query: self.id, task: None, reason });
            self.state = State::Queued;
        } else if !looks_like_loss {
            self.finish(Err(error), context);
        } else if let Some(loss) = self.attempt.loss.clone() {
            self.retry_after(loss, context);
        } else {
            self.state = State::WaitingForLoss { error, until: context.now + LOSS_DELAY };
        }
    }

    fn may_run_again(&self) -> bool {
        self.policy.may_retry && !self.has_sent_rows
    }

    fn retry_after(&mut self, loss: Error, context: &mut Context) {
        if !self.may_run_again() || self.losses.len() + 1 == MAX_ATTEMPTS {
            return self.finish(Err(loss), context);
        }
        tracing::info!("running query {} again, because {loss}", self.id);
        context.orders.push(Order::NoteRetry {
            query: self.id,
            task: None,
            reason: loss.to_string(),
        });
        self.losses.push(loss);
        self.begin_attempt(SendCheck::Always, context);
    }

    /// If this was a retry, the user also hears why there was one.
    fn fail_before_start(&mut self, error: Error, context: &mut Context) {
        let error = match self.losses.last() {
            Some(loss) if !error.is_cancelled() => {
                Error::new(error.kind(), format!("{loss}, and {error}"))
            }
            _ => error,
        };
        self.finish(Err(error), context);
    }

    fn finish(&mut self, outcome: Result<()>, context: &mut Context) {
        self.return_leases(context);
        self.state = State::Finished;
        context.orders.push(Order::Finish { query: self.id, outcome });
    }

    fn return_leases(&mut self, context: &mut Context) {
        if std::mem::take(&mut self.attempt.holds_leases) {
            context.workers.return_leases(&self.attempt.workers);
        }
    }
}

/// Passes `event` to the running phase, if it is about that one.
fn tell_phase(phase: &mut Phase, event: QueryEvent, context: &mut Context) {
    let Context { orders, now, last_readers, .. } = context;
    if event.phase() != Some(phase.id) {
        return;
    }
    match event {
        QueryEvent::Prepared { node, outcome: Ok(()), .. } => phase.prepared(node, orders),
        QueryEvent::Prepared { outcome: refusal, .. } => phase.end(refusal, *now, orders),
        QueryEvent::SplitsWanted { task, scan } => {
            orders.extend(phase.splits_wanted(task, scan, last_readers));
        }
        QueryEvent::FilterPart { task, id, part } => {
            orders.extend(phase.filter_part(task, id, part))
        }
        QueryEvent::TaskEnded { task, .. } if !phase.is_root(task) => {}
        QueryEvent::TaskEnded { outcome: Ok(()), .. } => phase.release_workers(*now, orders),
        QueryEvent::TaskEnded { outcome, .. } | QueryEvent::Delivered { outcome, .. } => {
            phase.end(outcome, *now, orders);
        }
        QueryEvent::Released { node, .. } => phase.released(node),
        _ => {}
    }
}
