//! From SQL text to a logical plan. It knows nothing of physical plans or of nodes.
//!
//! ```text
//! text -> statement (flightx's own statements, and limits)
//!      -> plan -> clauses (honoured or refused) -> bind (names, USING, PIVOT) -> DataFusion's planner
//!              -> rewrite (subqueries, shared CTEs)
//!      -> parameters -> partitioning (for a named exchange) -> optimize
//! ```
//!
//! The server calls [`parse`], carries out flightx's own statements itself, and gives the others to
//! [`plan`]. This crate is the inside of the `flightx` server, and its items are not a stable API.

mod bind;
mod clauses;
mod dependencies;
mod external;
mod hidden_names;
mod language;
mod literals;
mod optimize;
mod options;
mod order;
mod parameters;
mod partitioning;
mod plan;
mod rewrite;
mod size;
mod statement;
mod syntax;
mod uploads;
mod walk;

pub use language::with_language;
pub use optimize::optimize;
pub use order::{OrderKeys, is_ordered};
pub use parameters::{bind_parameters, parameter_schema};
pub use partitioning::{ExchangeRows, key_places, unique_names};
pub use plan::{Planned, apply, plan};
pub use statement::{
    ExchangeSpec, Explain, Format, INTERNAL_PREFIX, Listing, MAX_SQL_BYTES, Partitioning, Redacted,
    Statement, Syntax, check_length, parse, too_deep,
};
pub use uploads::{insert_of, table_named};
