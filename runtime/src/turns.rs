//! How drivers share the cores, and how one that is no longer wanted gives its core up.
//!
//! A driver's turn is one poll. It ends after a slice of time, at the next batch. The drivers of a task
//! that has only just begun go first, so that a short query does not wait behind long ones. An operator that
//! loops without ever yielding a batch calls [`Scope::check`], which stops it if its task was cancelled, and
//! otherwise lets another thread take over the drivers behind it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use flightx_functions::Scope;
use tokio::runtime::{Handle, RuntimeFlavor};

const SLICE: Duration = Duration::from_millis(10);
/// For this long, a task goes before older ones.
const YOUTH: Duration = Duration::from_secs(1);
/// A thread that has run no old driver for this long gives one a whole slice, however many young ones wait.
const PATIENCE: Duration = Duration::from_millis(40);
/// Long enough for another thread to pick up the runtime's queue.
const HAND_OVER: Duration = Duration::from_millis(1);

/// The drivers of young tasks that are ready, and have no core.
static YOUNG_WAITING: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
struct Turn {
    began: Instant,
    gives_way_to_young: bool,
    has_made_progress: bool,
    has_handed_over: bool,
}

thread_local! {
    static TURN: Cell<Option<Turn>> = const { Cell::new(None) };
    static LAST_OLD_TURN_ENDED: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// What the drivers of one task share.
pub(crate) struct Turns {
    born: Instant,
    is_cancelled: Arc<AtomicBool>,
    scope: Scope,
}

/// Counts a young driver as waiting, until it is dropped.
pub(crate) struct YoungWaiting(());

impl Drop for YoungWaiting {
    fn drop(&mut self) {
        YOUNG_WAITING.fetch_sub(1, Relaxed);
    }
}

impl std::fmt::Debug for Turns {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Turns").finish_non_exhaustive()
    }
}

impl Default for Turns {
    fn default() -> Self {
        Self::new(usize::MAX)
    }
}

impl Turns {
    pub fn new(largest_value_bytes: usize) -> Self {
        let is_cancelled = Arc::<AtomicBool>::default();
        let flag = Arc::clone(&is_cancelled);
        let is_wanted = Arc::new(move || {
            hand_over_if_late();
            !flag.load(Relaxed)
        });
        Self { born: Instant::now(), is_cancelled, scope: Scope { is_wanted, largest_value_bytes } }
    }

    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// For a driver that has just become ready.
    pub fn waiting(&self) -> Option<YoungWaiting> {
        (self.born.elapsed() < YOUTH).then(|| {
            YOUNG_WAITING.fetch_add(1, Relaxed);
            YoungWaiting(())
        })
    }

    /// Gives a driver its turn, unless it must let a young one pass.
    pub fn take<T>(&self, poll: impl FnOnce() -> T) -> Option<T> {
        let began = Instant::now();
        let is_old = began - self.born >= YOUTH;
        let gives_way_to_young =
            is_old && LAST_OLD_TURN_ENDED.get().is_some_and(|ended| began - ended < PATIENCE);
        if gives_way_to_young && YOUNG_WAITING.load(Relaxed) > 0 {
            return None;
        }
        TURN.set(Some(Turn {
            began,
            gives_way_to_young,
            has_made_progress: false,
            has_handed_over: false,
        }));
        let outcome = self.scope.run(poll);
        TURN.set(None);
        if is_old {
            LAST_OLD_TURN_ENDED.set(Some(Instant::now()));
        }
        Some(outcome)
    }
}

/// Some operator of the running driver has yielded a batch.
pub(crate) fn made_progress() {
    TURN.set(TURN.get().map(|turn| Turn { has_made_progress: true, ..turn }));
}

/// Whether the running driver should give way. Never before it has made progress, however deep its plan.
pub(crate) fn is_over() -> bool {
    let Some(turn) = TURN.get().filter(|turn| turn.has_made_progress) else { return false };
    (turn.gives_way_to_young && YOUNG_WAITING.load(Relaxed) > 0) || turn.began.elapsed() > SLICE
}

/// For a loop of flightx's own that works through batches.
pub(crate) async fn give_way() {
    made_progress();
    if is_over() {
        tokio::task::yield_now().await;
    }
}

fn hand_over_if_late() {
    let is_late = |turn: &Turn| !turn.has_handed_over && turn.began.elapsed() > 4 * SLICE;
    let Some(turn) = TURN.get().filter(is_late) else { return };
    TURN.set(Some(Turn { has_handed_over: true, ..turn }));
    if Handle::try_current().is_ok_and(|it| it.runtime_flavor() == RuntimeFlavor::MultiThread) {
        tokio::task::block_in_place(|| std::thread::sleep(HAND_OVER));
    }
}
