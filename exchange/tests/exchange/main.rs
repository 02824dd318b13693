//! The exchange through its public API, with real sockets and files.

mod actions;
mod backpressure;
mod disk;
mod network;
mod released;
mod support;
mod types;
