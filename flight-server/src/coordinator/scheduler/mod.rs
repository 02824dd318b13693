//! Runs planned queries on the nodes: admission, tasks, splits, runtime filters and retries.
//!
//! `machine` makes every decision, and does no I/O. The rest is the thin layer around it:
//!
//! ```text
//! workers' notices -> dispatcher -> machine -> dispatcher -> execution -> workers, and own tasks
//!                          ^------------------ events -----------/
//! ```
//!
//! A caller describes its query as a [`Job`], says with a [`Destination`] where the rows go, and drives an
//! [`Execution`] to its end.

mod destination;
mod dispatcher;
mod execution;
mod job;
mod launch;
mod machine;
mod stall;

pub(crate) use self::destination::{Collected, Delivery, Destination};
pub(crate) use self::dispatcher::{Dispatcher, OwnAddress};
pub(crate) use self::execution::Execution;
pub(crate) use self::job::{EarlyPlan, Job};
pub(crate) use self::machine::{Admission, Limits, Policy, WORKER_TIMEOUT};
