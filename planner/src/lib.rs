//! Turns a logical plan into fragments joined by exchanges. It runs nothing, and knows no sockets.
//!
//! ```text
//! logical plan -> optimizer -> fragment -> codec -> (a task, in flightx-runtime)
//!                                  \-> explain <- the tasks' statistics
//! ```
//!
//! `plan` holds the types that all of these share with the runtime, and `compat` what depends on
//! DataFusion's wording. This crate is the inside of the `flightx` server: its items are not a
//! stable API.

pub mod codec;
pub mod compat;
pub mod explain;
pub mod fragment;
pub mod optimizer;
pub mod plan;
#[cfg(test)]
mod tests;
