//! People's Parquet: finding it, reading it as tables, and writing it.
//!
//! ```text
//! location -> listing -> footer -> snapshot (unite, hive) -> table     planning, on the coordinator
//! split -> reader (footer_cache, floats) -> file -> conform            scanning, on any node
//! copy::target (on the coordinator) and copy::write (on the workers)   writing
//! spool                                                                the files of task retry
//! ```
//!
//! Every path that SQL names passes through [`Access`]. Nothing here knows of SQL text, fragments
//! or nodes: a scan is an ordinary DataFusion plan, and a writer takes an ordinary stream.
//!
//! This is the lowest of the crates inside the `flightx` server, so it also has the two small
//! modules that they all use: `names` and `units`. Its items are not a stable API.

mod access;
mod aws;
mod conform;
pub mod copy;
mod discover;
mod file;
mod floats;
mod footer;
mod footer_cache;
mod hive;
mod intervals;
mod kinds;
mod listing;
mod lists;
mod location;
pub mod names;
mod nested;
mod reader;
mod repair;
mod snapshot;
mod split;
mod spool;
mod statistics;
mod stores;
mod table;
#[cfg(test)]
mod tests;
mod unite;
pub mod units;

pub use access::Access;
pub use discover::{discover, name_of};
pub use file::full_name;
pub use footer_cache::FooterCache;
pub use kinds::{parquet_stem, text_format};
pub use reader::ready_to_read;
pub use split::Split;
pub use spool::{SpoolFile, SpoolFolder};
pub use stores::object_stores;
pub use table::ParquetTable;
