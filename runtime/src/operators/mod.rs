//! What flightx's steps do inside a task: one runner for each, in a file of the step's name.
//!
//! `guard` and `like` change how DataFusion's own operators run. `slots` and `split_queue` are parts
//! of the runners.

mod collect_keys;
mod deal;
pub(crate) mod guard;
mod homes;
mod kept_rows;
pub(crate) mod like;
mod local_exchange;
mod remote_source;
mod runtime_filter;
mod slots;
mod split_queue;
mod table_scan;
mod table_writer;

pub(crate) use self::collect_keys::CollectKeys;
pub(crate) use self::deal::Deal;
pub(crate) use self::homes::{ExchangeScan, Serve};
pub(crate) use self::kept_rows::{KeepRows, KeptRows};
pub(crate) use self::local_exchange::LocalExchange;
pub(crate) use self::remote_source::RemoteSource;
pub(crate) use self::runtime_filter::RuntimeFilter;
pub(crate) use self::table_scan::TableScan;
pub(crate) use self::table_writer::TableWriter;
