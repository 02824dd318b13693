//! What the code on this thread is allowed: whether it is still wanted, and how large a value it may make.
//!
//! DataFusion's loops and functions know nothing of their query. So whoever runs them sets a [`Scope`] for
//! the thread, and flightx's parts inside those loops ask it.

use std::cell::RefCell;
use std::sync::Arc;

use datafusion::common::{Result, exec_err};

#[derive(Clone)]
pub struct Scope {
    /// Called often from long loops, which stop if it says `false`.
    pub is_wanted: Arc<dyn Fn() -> bool + Send + Sync>,
    /// The most that one call of a function may yield.
    pub largest_value_bytes: usize,
}

thread_local! {
    static CURRENT: RefCell<Option<Scope>> = const { RefCell::new(None) };
}

impl Scope {
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Scope>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _outer = Restore(CURRENT.replace(Some(self.clone())));
        work()
    }

    /// Fails if the work on this thread is no longer wanted.
    pub fn check() -> Result<()> {
        match CURRENT.with_borrow(|scope| scope.as_ref().is_none_or(|scope| (scope.is_wanted)())) {
            true => Ok(()),
            false => exec_err!("the query was cancelled"),
        }
    }

    pub fn largest_value_bytes() -> usize {
        CURRENT.with_borrow(|scope| scope.as_ref().map_or(usize::MAX, |it| it.largest_value_bytes))
    }

    /// Runs `work` in the same scope, but with values of at most `bytes`.
    pub fn with_values_up_to<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
        let is_wanted =
            CURRENT.with_borrow(|scope| scope.as_ref().map(|it| Arc::clone(&it.is_wanted)));
        let is_wanted = is_wanted.unwrap_or_else(|| Arc::new(|| true));
        Self { is_wanted, largest_value_bytes: bytes.min(Self::largest_value_bytes()) }.run(work)
    }
}
