//! People's Parquet: finding it, reading it as tables, and writing it.
//!
//! ```text
//! location -> listing -> footer -> snapshot (unite, hive) -> table      reading
//! sql: catalog -> bind -> DataFusion's planner                          names in any letter case
//! copy (on the coordinator) and write (on the workers)                  writing
//! ```
//!
//! Every path that SQL names passes through [`Access`]. Nothing here knows about workers or
//! exchanges: a scan is an ordinary DataFusion plan, and a writer takes an ordinary stream.

mod access;
mod aws;
mod copy;
mod discover;
mod footer;
mod hive;
mod kinds;
mod listing;
mod location;
mod names;
mod properties;
mod snapshot;
mod sql;
mod statistics;
mod stores;
mod table;
#[cfg(test)]
mod tests;
mod unite;
mod write;

pub(crate) use access::Access;
pub(crate) use copy::CopyTarget;
pub(crate) use discover::{discover, name_of};
pub(crate) use names::resolve_name;
pub(crate) use sql::{Planned, configure, plan};
pub(crate) use stores::object_stores;
pub(crate) use table::open;
pub(crate) use write::{WriteSpec, WrittenFile, write};
