//! The plan of a query's current attempt, and the latest statistics of its tasks.
//!
//! A few seconds of earlier readings are kept too, so that a running query can be judged by the present.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use flightx_planner::compat;
use flightx_planner::explain::{Effort, Observed, Period, Report};
use flightx_planner::plan::Routing;

use crate::protocol::{NodeId, TaskId, TaskUpdate};

const FILL_POINTS: usize = 240;
/// How far back the verdict of a running query looks.
const WINDOW_MS: u64 = 3000;

#[derive(Default)]
pub(super) struct Statistics {
    /// As the scheduler numbers them.
    attempt: usize,
    plan: Report,
    /// By fragment and task, the attempt whose statistics count.
    shown_attempts: BTreeMap<(usize, usize), usize>,
    /// By fragment, and then by task.
    tasks: Vec<BTreeMap<usize, Task>>,
    fills: Vec<FillHistory>,
}

struct Task {
    latest: TaskUpdate,
    node: NodeId,
    /// With their times, oldest first. At most one is from before the window.
    readings: VecDeque<(u64, Effort)>,
}

/// Samples of a buffer's fill, which are thinned out as the query goes on.
#[derive(Clone, Default)]
struct FillHistory {
    points: Vec<(u64, f64)>,
    spacing_ms: u64,
}

/// What a query has spent outside its tasks.
#[derive(Clone, Copy, Default)]
pub(super) struct Delays {
    pub planning: Duration,
    pub queued: Duration,
}

/// The present of a query that runs.
pub(super) struct Live<'a> {
    pub now_ms: u64,
    /// For how long a task's reports have been overdue, if they are.
    pub silent_ms: &'a dyn Fn(TaskId, NodeId) -> Option<f64>,
}

impl Statistics {
    pub fn new(attempt: usize, plan: Report) -> Self {
        Self {
            attempt,
            shown_attempts: BTreeMap::new(),
            tasks: plan.fragments.iter().map(|_| BTreeMap::new()).collect(),
            fills: vec![FillHistory::default(); plan.fragments.len()],
            plan,
        }
    }

    /// From now on, this attempt stands for its task.
    pub fn show_attempt(&mut self, task: TaskId) {
        self.shown_attempts.insert((task.fragment, task.index), task.attempt);
    }

    /// Takes a task's latest statistics, unless they are of an attempt that has been given up.
    pub fn observe(&mut self, update: TaskUpdate, node: NodeId, now_ms: u64) {
        let id = update.task;
        let shown = self.shown_attempts.get(&(id.fragment, id.index)).copied().unwrap_or(0);
        let is_current = id.phase.attempt == self.attempt && id.attempt == shown;
        let Some(tasks) = self.tasks.get_mut(id.fragment).filter(|_| is_current) else { return };
        let known = tasks.remove(&id.index).filter(|known| known.latest.task == id);
        let mut readings = known.map_or_else(VecDeque::new, |known| known.readings);
        readings.push_back((now_ms, Effort::of(&update.stats)));
        while readings.get(1).is_some_and(|(ms, _)| ms + WINDOW_MS <= now_ms) {
            readings.pop_front();
        }
        tasks.insert(id.index, Task { latest: update, node, readings });
        let outputs = tasks.values().map(|task| &task.latest.stats.output);
        let fills = outputs.map(|output| output.bytes as f64 / output.limit_bytes.max(1) as f64);
        self.fills[id.fragment].add(now_ms, fills.fold(0.0, f64::max));
    }

    pub fn forget_readings(&mut self) {
        let tasks = self.tasks.iter_mut().flat_map(BTreeMap::values_mut);
        tasks.for_each(|task| task.readings = VecDeque::new());
    }

    pub fn report(&self, live: Option<Live>, delays: Delays) -> Report {
        let period = match live {
            Some(_) => Period::Lately { window_ms: WINDOW_MS },
            None => Period::Whole {
                planning_ms: delays.planning.as_secs_f64() * 1e3,
                queued_ms: delays.queued.as_secs_f64() * 1e3,
            },
        };
        let observed = |task: &Task| {
            let before_window = live.as_ref().and_then(|live| {
                task.readings.iter().rfind(|(ms, _)| ms + WINDOW_MS <= live.now_ms)
            });
            Observed {
                task: task.latest.task.index,
                node: task.node.to_string(),
                stats: task.latest.stats.clone(),
                earlier: before_window.map(|(_, effort)| effort.clone()).unwrap_or_default(),
                silent_ms: live.as_ref().and_then(|it| (it.silent_ms)(task.latest.task, task.node)),
            }
        };
        let tasks: Vec<_> =
            self.tasks.iter().map(|all| all.values().map(observed).collect()).collect();
        let mut report = self.plan.clone().analyzed(&tasks, period);
        for (fragment, fills) in report.fragments.iter_mut().zip(&self.fills) {
            fragment.stats.iter_mut().for_each(|stats| stats.fill_history = fills.points.clone());
        }
        report
    }

    /// The named exchange that the query fills.
    pub fn exchange(&self) -> Option<&str> {
        self.plan.fragments.iter().find_map(|it| Some(it.serves.as_ref()?.exchange.as_str()))
    }

    /// Those that have been sent to the client, or put into a named exchange or into homes on the workers.
    pub fn rows(&self) -> u64 {
        let fragments = &self.plan.fragments;
        let Some(serving) = fragments.iter().find(|it| it.plan.name == compat::SERVE) else {
            let Some(root) = self.tasks.first().and_then(|tasks| tasks.get(&0)) else { return 0 };
            let output = &root.latest.stats.output;
            let sent = output.lanes.iter().map(|lane| lane.rows_out).sum();
            return if self.exchange().is_some() { output.rows_in } else { sent };
        };
        let operators =
            self.tasks[serving.id].values().flat_map(|task| &task.latest.stats.operators);
        let rows = operators.filter(|it| it.name == compat::SERVE).map(|it| it.rows);
        let is_broadcast = |id: &usize| fragments[*id].output_partitioning == Routing::Broadcast;
        let are_copies = serving.plan.children.iter().any(|input| input.name == "RemoteSource")
            && serving.sources.iter().all(is_broadcast);
        if are_copies { rows.max().unwrap_or(0) } else { rows.sum() }
    }

    /// Between nodes, and to the client.
    pub fn network_bytes(&self) -> u64 {
        let tasks = self.tasks.iter().flat_map(BTreeMap::values);
        tasks.flat_map(|task| &task.latest.stats.output.lanes).map(|lane| lane.network_bytes).sum()
    }
}

impl FillHistory {
    fn add(&mut self, now_ms: u64, fill: f64) {
        // The last point is always the present, and stays once it is far enough from the one before.
        if let [.., before, last] = &self.points[..]
            && last.0 - before.0 < self.spacing_ms.max(100)
        {
            self.points.pop();
        }
        if self.points.len() == FILL_POINTS {
            self.points = self.points.iter().copied().step_by(2).collect();
            self.spacing_ms = 2 * now_ms / FILL_POINTS as u64;
        }
        self.points.push((now_ms, fill));
    }
}
