//! Gives every name in a statement the spelling of what it refers to.
//!
//! flightx matches names in any letter case, and DataFusion matches them exactly. So the [`Binder`]
//! rewrites each name in the syntax tree before DataFusion plans it. What it cannot place it leaves
//! alone, for DataFusion to accept or report.
//!
//! `catalog` has the tables and `binder` the scopes. `statement`, `query`, `from` and `expr` each bind
//! the syntax of their name. `provider` and `planners` then run inside DataFusion's planner.

mod binder;
mod catalog;
mod errors;
mod expr;
mod from;
mod idents;
mod planners;
mod provider;
mod query;
mod statement;
mod syntax;

pub(crate) use self::binder::{AliasCase, Binder};
pub(crate) use self::catalog::Catalog;
pub(crate) use self::errors::{at_name, reword};
pub(crate) use self::idents::keep_spelling;
pub(crate) use self::provider::Provider;
pub(crate) use self::syntax::{is_shallow_with_capital_alias, select_all, table_factor};
