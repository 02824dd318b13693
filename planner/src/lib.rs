//! Cuts DataFusion's plans into fragments joined by exchanges, and runs a fragment as a task.
//!
//! This crate knows nothing of sockets or of where workers are. It is the inside of the `flightx`
//! server and is released in step with it: its items are not a stable API, so they are hidden from
//! the documentation.
//!
//! ```text
//! logical plan -> optimizer (joins, scans) -> filters -> fragment -> codec -> task
//!                                                            \-> explain <- statistics
//! ```

mod codec;
#[doc(hidden)]
pub mod explain;
#[doc(hidden)]
pub mod filters;
#[doc(hidden)]
pub mod fragment;
#[doc(hidden)]
pub mod optimizer;
mod scan;
#[doc(hidden)]
pub mod settings;
mod step;
#[doc(hidden)]
pub mod task;

type Plan = std::sync::Arc<dyn datafusion::physical_plan::ExecutionPlan>;
type Expr = std::sync::Arc<dyn datafusion::physical_expr::PhysicalExpr>;
