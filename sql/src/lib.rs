//! From SQL text to a logical plan. It knows nothing of physical plans or of nodes.
//!
//! ```text
//! text -> statement (flightx's own statements, and limits)
//!      -> plan -> bind (names in any letter case, paths as tables) -> DataFusion's planner -> rewrite
//! ```
//!
//! The server calls [`parse`], carries out flightx's own statements itself, and gives the others to
//! [`plan`]. This crate is the inside of the `flightx` server, and its items are not a stable API.

mod bind;
mod external;
mod functions;
mod language;
mod options;
mod plan;
mod rewrite;
mod statement;
mod types;
mod uuid;
mod walk;

pub use language::with_language;
pub use plan::{Planned, plan};
pub use statement::{
    ExchangeSpec, Explain, Format, INTERNAL_PREFIX, Listing, MAX_SQL_BYTES, Statement, Syntax,
    check_length, for_display, parse, too_deep,
};
