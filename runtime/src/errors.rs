//! Errors on their way between DataFusion's operators and the exchanges.
//!
//! A task's failure reaches the client by passing through every buffer above it. Each crossing keeps
//! the first message as it is, so the client reads the cause and not a chain of wrappers.

use std::panic::AssertUnwindSafe;

use datafusion::common::{DataFusionError, Result};
use flightx_exchange::internal::panic_text;
use flightx_exchange::{Error, ErrorKind, SpillStore};
use flightx_tables::outage_behind;
use futures::FutureExt;

use crate::compat;

/// An operator cannot write what does not fit into memory.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct NoDisk(String);

impl NoDisk {
    pub fn new(operator: &str, store: &SpillStore, cause: &std::io::Error) -> Self {
        let folder = store.dir().display().to_string();
        match cause.to_string() {
            cause if cause.contains(&folder) => Self(format!("{operator} cannot spill: {cause}")),
            cause => Self(format!("{operator} cannot spill to {folder}: {cause}")),
        }
    }

    /// It comes through writers that know only I/O errors.
    fn behind(error: &DataFusionError) -> Option<&Self> {
        let mut causes =
            std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
        causes.find_map(|cause| cause.downcast_ref::<std::io::Error>()?.get_ref()?.downcast_ref())
    }
}

/// Says which node has no disk left, if that is the cause.
pub(crate) fn on_node(node: &str, error: DataFusionError) -> DataFusionError {
    match NoDisk::behind(error.find_root()) {
        Some(cause) => DataFusionError::External(Box::new(Error::new(
            ErrorKind::Exhausted,
            format!("on {node}, {cause}"),
        ))),
        None => error,
    }
}

/// An error as it travels through an exchange: its text, and whether memory ran out.
pub fn to_exchange_error(error: &DataFusionError) -> Error {
    let root = error.find_root();
    if let DataFusionError::External(cause) = root
        && let Some(passed_on) = cause.downcast_ref::<Error>()
    {
        return passed_on.clone();
    }
    if let Some(message) = outage_behind(error) {
        return Error::new(ErrorKind::Unavailable, message);
    }
    if let Some(cause) = NoDisk::behind(root) {
        return Error::new(ErrorKind::Exhausted, cause.to_string());
    }
    if let Some(message) = explain_far_date(root) {
        return Error::new(ErrorKind::Failed, message);
    }
    let exhausted = matches!(root, DataFusionError::ResourcesExhausted(_));
    let kind = if exhausted { ErrorKind::Exhausted } else { ErrorKind::Failed };
    Error::new(kind, error.strip_backtrace())
}

/// What to tell the user, if the cause is a date that nanoseconds do not reach.
pub fn explain_far_date(cause: &DataFusionError) -> Option<String> {
    let advice = "a date is out of range for TIMESTAMP, which spans the years 1677 to 2262; \
                  cast it, and what it meets, to TIMESTAMP(6)";
    compat::is_beyond_nanoseconds(cause).then(|| format!("{advice}: {}", cause.message()))
}

pub(crate) fn from_exchange_error(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

/// Turns both an error and a panic into what an exchange passes on.
pub(crate) async fn caught<T>(
    work: impl Future<Output = Result<T>>,
) -> flightx_exchange::Result<T> {
    match AssertUnwindSafe(work).catch_unwind().await {
        Ok(outcome) => outcome.map_err(|error| to_exchange_error(&error)),
        Err(panic) => Err(Error::new(
            ErrorKind::Failed,
            format!("an operator panicked: {}", panic_text(&*panic)),
        )),
    }
}
