//! What flightx's steps do inside a task: one runner for each, in a file of the step's name.
//!
//! The public modules change how DataFusion's own operators run, with the help of `stand_in`, `feed` and
//! `on_disk`. `slots` is a part of both kinds of exchange, and `fingerprint_ranges` one of `kept_rows`.

pub(crate) mod clustered;
mod collect_keys;
mod deal;
pub(crate) mod decimals;
mod feed;
mod fingerprint_ranges;
pub(crate) mod grouping_sets;
pub(crate) mod guard;
pub(crate) mod hash_join;
mod homes;
pub(crate) mod interruptible;
mod kept_rows;
pub(crate) mod key_sort;
pub(crate) mod like;
mod local_exchange;
mod on_disk;
pub(crate) mod range_join;
mod remote_source;
pub(crate) mod running;
mod runtime_filter;
mod slots;
mod stand_in;
mod table_scan;
mod table_writer;
mod unpack;
pub(crate) mod window;

pub(crate) use self::collect_keys::CollectKeys;
pub(crate) use self::deal::Deal;
pub(crate) use self::homes::{ExchangeScan, Serve};
pub(crate) use self::kept_rows::{KeepRows, KeptRows};
pub(crate) use self::local_exchange::LocalExchange;
pub(crate) use self::remote_source::RemoteSource;
pub(crate) use self::runtime_filter::RuntimeFilter;
pub(crate) use self::table_scan::TableScan;
pub(crate) use self::table_writer::TableWriter;
pub(crate) use self::unpack::Unpack;
