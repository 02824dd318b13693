//! What flightx's SQL computes: its functions, and its rules for numbers, times and UUIDs.
//!
//! `types` and `uuid` change how DataFusion compares and calculates, `everyday` adds the functions that
//! people bring from other engines, and `support` those that flightx's own rewrites need. `sliding` runs
//! aggregates over moving window frames. `partitions` tells a row's partition in a named exchange, and
//! `fingerprints` and `packing` serve a shuffle.
//! `growing` and `scope` keep a function within its query's memory and life.
//! All of it is installed in a node's one registry, and nothing here parses SQL.
//! This crate is the inside of the `flightx` server, and its items are not a
//! stable API.

mod everyday;
mod fingerprints;
mod growing;
mod hot_keys;
mod kernel;
mod packing;
mod partitions;
mod plans;
mod scope;
mod sliding;
mod support;
mod types;
mod uuid;

use datafusion::execution::SessionStateBuilder;

pub use fingerprints::{first_bits_of, is_fingerprint};
pub use hot_keys::{copy_hot_keys, spread_hot_keys};
pub use packing::{can_pack, pack_row, unpack};
pub use plans::rewrite_plan;
pub use scope::Scope;
pub use support::{LIKE_PATTERN, single_row};
pub use types::{
    DOUBLE_DIGITS, Exact, ZonedTypes, check_all, is_far, only_overflows, prepare_view,
};

pub fn install(builder: SessionStateBuilder) -> SessionStateBuilder {
    // `everyday` builds on the `sum` of `types`, and the rule of `uuid` must come before all others.
    let builder = everyday::install(types::install(growing::install(builder)));
    uuid::install(support::install(builder))
}
