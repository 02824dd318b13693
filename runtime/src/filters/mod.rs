//! Runtime filters: what a join's build side holds, sent to the scans below its probe side.
//!
//! Each task of the build side makes a [`KeyFilter`] (`operators/collect_keys`). The scheduler merges
//! them, each node posts the whole on its [`FilterBoard`], and a scan reads it there through a
//! [`Probe`] (`operators/runtime_filter`).
//!
//! A filter is only ever a saving. It may let any row through, and the join above still decides.

mod board;
mod key_filter;
mod probe;

pub use self::board::FilterBoard;
pub use self::key_filter::KeyFilter;
pub(crate) use self::key_filter::Keys;
pub(crate) use self::probe::{InFilter, Probe};
