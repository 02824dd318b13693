//! Where a task's wall time goes.
//!
//! At each moment a task is in one state, so the shares add up to its wall time however many drivers
//! it has. It is busy while any driver runs or is ready to; otherwise blocked on output if a driver
//! waits for its buffer; and otherwise blocked on input, whatever it waits for. Busy time in which drivers
//! were ready but none had a core is also counted apart: it is the doing of other tasks.
//!
//! Some of DataFusion's operators spawn work of their own. That counts as a driver of the task that was
//! running then, or its time would look like waiting.

use std::any::Any;
use std::cell::RefCell;
use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::{Arc, Once};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use datafusion::common::runtime::{JoinSetTracer, set_join_set_tracer};
use flightx_planner::plan::{Activity, Times};
use futures::future::BoxFuture;
use futures::task::AtomicWaker;
use parking_lot::Mutex;

use crate::turns::{Turns, YoungWaiting};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    Output,
    Source(usize),
    Filters,
    /// A table's files, or the spool.
    Storage,
}

thread_local! {
    /// That of the driver which this thread is running.
    static RUNNING: RefCell<Option<Arc<Clock>>> = const { RefCell::new(None) };
}

/// Sees all that DataFusion spawns.
struct SpawnedWork;

type Outcome = Box<dyn Any + Send>;

impl JoinSetTracer for SpawnedWork {
    fn trace_future(&self, work: BoxFuture<'static, Outcome>) -> BoxFuture<'static, Outcome> {
        match RUNNING.with_borrow(Clone::clone) {
            Some(clock) => Box::pin(clock.counted(work, false)),
            None => work,
        }
    }

    fn trace_block(
        &self,
        work: Box<dyn FnOnce() -> Outcome + Send>,
    ) -> Box<dyn FnOnce() -> Outcome + Send> {
        work
    }
}

/// One for each task.
#[derive(Debug, Default)]
pub(crate) struct Clock {
    state: Mutex<ClockState>,
    pub turns: Turns,
}

#[derive(Debug, Default)]
struct ClockState {
    /// `None` before the start and after the end.
    since: Option<Instant>,
    /// Woken or running.
    ready_drivers: usize,
    running_drivers: usize,
    waits: Vec<Wait>,
    times: Times,
}

impl ClockState {
    fn change(&mut self, change: impl FnOnce(&mut Self)) {
        let Some(since) = self.since else { return change(self) };
        // While a driver runs the state is the same whatever else happens, so the hot path of a
        // busy task never reads the time.
        if self.running_drivers > 0 {
            change(self);
            if self.running_drivers == 0 {
                self.charge(since, true);
            }
        } else {
            self.charge(since, false);
            change(self);
        }
        self.times.activity = match self.waits.as_slice() {
            _ if self.ready_drivers > 0 => Activity::Busy,
            waits if waits.contains(&Wait::Output) => Activity::Backpressured,
            _ => Activity::Starved,
        };
    }

    fn charge(&mut self, since: Instant, was_running: bool) {
        let now = Instant::now();
        let ms = (now - since).as_secs_f64() * 1e3;
        self.since = Some(now);
        match self.times.activity {
            Activity::Busy => {
                self.times.busy_ms += ms;
                if !was_running && self.ready_drivers > 0 {
                    self.times.waiting_for_core_ms += ms;
                }
            }
            Activity::Backpressured => self.times.blocked_on_output_ms += ms,
            Activity::Starved => {
                self.times.blocked_on_input_ms += ms;
                if self.waits.is_empty() {
                    self.times.unexplained_ms += ms;
                }
                for (index, wait) in self.waits.iter().enumerate() {
                    match wait {
                        _ if self.waits[..index].contains(wait) => {}
                        Wait::Source(id) => *self.times.starved_ms.entry(*id).or_default() += ms,
                        Wait::Filters => self.times.waiting_for_filters_ms += ms,
                        Wait::Storage => self.times.waiting_for_storage_ms += ms,
                        Wait::Output => {}
                    }
                }
            }
            Activity::Finished => {}
        }
    }
}

/// Says that a driver waits for something, until it is dropped.
#[derive(Debug)]
pub(crate) struct Waiting(Arc<Clock>, Wait);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.state.lock().change(|state| {
            if let Some(index) = state.waits.iter().position(|wait| *wait == self.1) {
                state.waits.swap_remove(index);
            }
        });
    }
}

impl Clock {
    pub fn new(turns: Turns) -> Self {
        static TRACING: Once = Once::new();
        // A program that embeds the server may have set a tracer of its own.
        TRACING.call_once(|| _ = set_join_set_tracer(&SpawnedWork));
        Self { state: Mutex::default(), turns }
    }

    pub fn start(&self) {
        let mut state = self.state.lock();
        state.since = Some(Instant::now());
        state.times.activity = Activity::Busy;
    }

    pub fn stop(&self) {
        self.times();
        let mut state = self.state.lock();
        state.since = None;
        state.times.activity = Activity::Finished;
    }

    pub fn times(&self) -> Times {
        let mut state = self.state.lock();
        if let Some(since) = state.since {
            let is_running = state.running_drivers > 0;
            state.charge(since, is_running);
        }
        state.times.clone()
    }

    /// Keeps `waiting` set for as long as `poll` is pending.
    pub fn note<T>(
        self: &Arc<Self>,
        wait: Wait,
        waiting: &mut Option<Waiting>,
        poll: Poll<T>,
    ) -> Poll<T> {
        if poll.is_ready() {
            *waiting = None;
        } else if waiting.is_none() {
            self.state.lock().change(|state| state.waits.push(wait));
            *waiting = Some(Waiting(Arc::clone(self), wait));
        }
        poll
    }

    pub async fn during<T>(self: &Arc<Self>, wait: Wait, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        let mut waiting = None;
        poll_fn(|cx| self.note(wait, &mut waiting, future.as_mut().poll(cx))).await
    }

    /// Counts `future` as a driver: ready from when it is woken until its poll returns.
    pub fn driver<F: Future>(
        self: &Arc<Self>,
        future: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        self.counted(future, true)
    }

    fn counted<F: Future>(
        self: &Arc<Self>,
        future: F,
        takes_turns: bool,
    ) -> impl Future<Output = F::Output> + use<F> {
        let clock = Arc::clone(self);
        let driver = DriverGuard(Arc::new(DriverWaker {
            clock,
            inner: AtomicWaker::new(),
            state: Mutex::default(),
        }));
        driver.0.update(|state| state.woken = true);
        async move {
            let mut future = pin!(future);
            let waker = Waker::from(Arc::clone(&driver.0));
            poll_fn(|cx| {
                driver.0.inner.register(cx.waker());
                let clock = &driver.0.clock;
                let mut run = || {
                    let outer = RUNNING.replace(Some(Arc::clone(clock)));
                    driver.0.update(|state| (state.woken, state.polling) = (false, true));
                    let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
                    driver.0.update(|state| state.polling = false);
                    RUNNING.set(outer);
                    poll
                };
                let turn = if takes_turns { clock.turns.take(run) } else { Some(run()) };
                turn.unwrap_or_else(|| {
                    waker.wake_by_ref();
                    Poll::Pending
                })
            })
            .await
        }
    }
}

/// Stops counting a driver when its future is dropped.
struct DriverGuard(Arc<DriverWaker>);

impl Drop for DriverGuard {
    fn drop(&mut self) {
        self.0.update(|state| state.gone = true);
    }
}

#[derive(Default)]
struct DriverState {
    woken: bool,
    polling: bool,
    gone: bool,
    young_waiting: Option<YoungWaiting>,
}

/// Notes that a driver is ready, and then wakes it.
struct DriverWaker {
    clock: Arc<Clock>,
    inner: AtomicWaker,
    state: Mutex<DriverState>,
}

impl DriverWaker {
    fn update(&self, update: impl FnOnce(&mut DriverState)) {
        let counts = |state: &DriverState| {
            [state.woken || state.polling, state.polling].map(|is| usize::from(is && !state.gone))
        };
        let mut state = self.state.lock();
        let before = counts(&state);
        update(&mut state);
        let after = counts(&state);
        let is_waiting = after == [1, 0];
        if is_waiting != (before == [1, 0]) {
            state.young_waiting = is_waiting.then(|| self.clock.turns.waiting()).flatten();
        }
        if before != after {
            self.clock.state.lock().change(|clock| {
                clock.ready_drivers = clock.ready_drivers + after[0] - before[0];
                clock.running_drivers = clock.running_drivers + after[1] - before[1];
            });
        }
    }
}

impl Wake for DriverWaker {
    fn wake(self: Arc<Self>) {
        self.update(|state| state.woken = true);
        self.inner.wake();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_ready_driver_waits_for_a_core_only_until_it_runs() {
        let clock = Arc::new(Clock::default());
        let pause = Duration::from_millis(5);
        clock.start();
        let driver = clock.driver(async {
            let before = clock.times();
            std::thread::sleep(pause);
            (before, clock.times())
        });
        std::thread::sleep(pause);
        let (before, after) = driver.now_or_never().unwrap();
        assert!(before.waiting_for_core_ms >= 5.0 && before.busy_ms >= 5.0);
        assert!(after.busy_ms - before.busy_ms >= 4.9);
        assert_eq!(after.waiting_for_core_ms, before.waiting_for_core_ms);
    }

    #[test]
    fn no_wait_is_busy_time() {
        let clock = Arc::new(Clock::default());
        let pause = Duration::from_millis(5);
        clock.start();
        let mut driver = Box::pin(clock.driver(std::future::pending::<()>()));
        assert!(driver.as_mut().now_or_never().is_none());
        let before = clock.times();
        std::thread::sleep(pause);
        let mut waiting = None;
        let _ = clock.note(Wait::Storage, &mut waiting, Poll::<()>::Pending);
        std::thread::sleep(pause);
        let after = clock.times();
        assert_eq!(after.busy_ms, before.busy_ms);
        assert!(after.unexplained_ms >= 5.0 && after.waiting_for_storage_ms >= 5.0);
    }

    #[tokio::test]
    async fn what_an_operator_spawns_is_the_work_of_its_task() {
        let clock = Arc::new(Clock::new(Turns::default()));
        clock.start();
        let work = async { std::thread::sleep(Duration::from_millis(20)) };
        let operator = async { datafusion::common::runtime::SpawnedTask::spawn(work).await };
        clock.driver(operator).await.unwrap();
        let times = clock.times();
        assert!(times.busy_ms - times.waiting_for_core_ms >= 20.0, "{times:?}");
    }
}
