//! Runs one fragment of a plan as a [`Task`]: its operators, splits, runtime filters, memory and clock.
//!
//! ```text
//! splits -> table_scan -> runtime_filter -> DataFusion's operators -> sink -> output buffer
//! other tasks' buffers -> remote_source -> local_exchange ---^
//! ```
//!
//! Start at `task`. It knows no SQL and no addresses: whatever it needs from other tasks, it asks of
//! its [`Host`]. This crate is the inside of the `flightx` server, and its items are not a stable API.

mod bind;
mod clock;
mod compat;
mod errors;
mod filters;
mod kept;
mod key_sample;
mod memory;
mod operators;
mod pages;
mod pool;
mod queue;
mod resources;
mod sink;
mod spill_files;
mod spool;
mod stats;
mod task;
#[cfg(test)]
mod tests;
mod turns;

pub use errors::{explain_far_date, to_exchange_error};
pub use filters::{FilterBoard, KeyFilter};
pub use kept::KeptStore;
pub use memory::ExchangeMemory;
pub use pool::Pool;
pub use resources::{BufferSizes, Host, Spooling, TaskSetup};
pub use spill_files::SpillFiles;
pub use spool::{InputBatch, SpoolIndex, SpooledPage, read_page};
pub use task::Task;
