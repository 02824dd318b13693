//! The error of a store that does not answer. Unlike a refusal, it may be gone when the query is run again.
//!
//! It travels inside the errors of several libraries, and the server looks for it to choose the status.

use std::error::Error;
use std::fmt;

#[derive(Debug)]
pub(crate) struct Outage(pub String);

impl fmt::Display for Outage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Outage {}

/// `error` and all that lies behind it. An I/O error's `source` would leave out the error that it wraps.
pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |cause| match cause.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as _),
        None => (*cause).source(),
    })
}

/// The message for the user, if an outage is the cause of `error`.
pub fn outage_behind<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a str> {
    causes(error).find_map(|cause| Some(cause.downcast_ref::<Outage>()?.0.as_str()))
}
