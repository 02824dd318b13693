//! People's files: finding them, reading them as tables, and writing them.
//!
//! ```text
//! location -> listing -> source (footer | text | delta) -> snapshot -> table   planning, on the coordinator
//! split -> reader (footer_cache, floats, renames, conform) | text -> file      scanning, on any node
//! copy::target (on the coordinator) and copy::write (on the workers)           writing
//! stores, s3, spool                                                            where the bytes are
//! ```
//!
//! Every path that SQL names passes through [`Access`]. Nothing here knows of SQL text, fragments
//! or nodes: a scan is an ordinary DataFusion plan, and a writer takes an ordinary stream.
//!
//! This is the lowest of the crates inside the `flightx` server, so it also has the two small
//! modules that they all use: `names` and `units`. Its items are not a stable API.

mod access;
mod annotations;
mod conform;
pub mod copy;
mod delta;
mod discover;
mod facts;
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
mod outage;
mod reader;
mod renames;
mod repair;
mod s3;
mod snapshot;
mod source;
mod split;
mod spool;
mod statistics;
mod stores;
mod table;
mod table_formats;
#[cfg(test)]
mod tests;
mod text;
mod unite;
pub mod units;

pub use access::Access;
pub use discover::{Discovered, discover, name_of};
pub use file::full_name;
pub use footer_cache::FooterCache;
pub use kinds::{TextFormat, parquet_stem, text_format};
pub use outage::outage_behind;
pub use reader::{ready_to_read, ready_to_send};
pub use source::ReadAs;
pub use split::Split;
pub use spool::{SpoolFile, SpoolFolder};
pub use stores::object_stores;
pub use table::FileTable;
pub use text::{TextOptions, write};
