//! Where a task's wall time goes.
//!
//! At each moment a task is in one state, so the shares add up to its wall time however many drivers
//! it has. It is busy while any driver runs or is ready to; otherwise blocked on output if a driver
//! waits for its buffer; otherwise blocked on input if one waits for a source or a filter. Waiting
//! for nothing of these, as for a disk, counts as busy. Busy time in which drivers were ready but
//! none had a core is also counted apart: it is the doing of other tasks.

use std::future::{Future, poll_fn};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use flightx_planner::plan::{Activity, Times};
use futures::task::AtomicWaker;
use parking_lot::Mutex;

use crate::turns::{Turns, YoungWaiting};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    Output,
    Source(usize),
    Filters,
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
            [] => Activity::Busy,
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
                for (index, wait) in self.waits.iter().enumerate() {
                    if let Wait::Source(fragment) = wait
                        && !self.waits[..index].contains(wait)
                    {
                        *self.times.starved_ms.entry(*fragment).or_default() += ms;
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
                let turn = driver.0.clock.turns.take(|| {
                    driver.0.update(|state| (state.woken, state.polling) = (false, true));
                    let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
                    driver.0.update(|state| state.polling = false);
                    poll
                });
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
}
