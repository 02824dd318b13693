//! The buffer's mutex. In the race tests, every lock is a point where shuttle may switch threads.

#[cfg(not(test))]
pub(crate) use parking_lot::Mutex;

#[cfg(test)]
pub(crate) use scheduled::{Mutex, UNDER_SHUTTLE};

#[cfg(test)]
mod scheduled {
    use std::cell::Cell;

    thread_local! {
        /// Shuttle runs all of its threads on the one thread of the test that sets this.
        pub(crate) static UNDER_SHUTTLE: Cell<bool> = const { Cell::new(false) };
    }

    #[derive(Debug, Default)]
    pub(crate) struct Mutex<T>(parking_lot::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(parking_lot::Mutex::new(value))
        }

        pub fn lock(&self) -> parking_lot::MutexGuard<'_, T> {
            while UNDER_SHUTTLE.get() && !std::thread::panicking() {
                shuttle::thread::yield_now();
                if let Some(guard) = self.0.try_lock() {
                    return guard;
                }
            }
            self.0.lock()
        }
    }
}
