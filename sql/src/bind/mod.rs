//! Gives every name in a statement the spelling of what it refers to.
//!
//! flightx matches names in any letter case, and DataFusion matches them exactly. So the [`Binder`]
//! rewrites each name in the syntax tree before DataFusion plans it. What it cannot place it leaves
//! alone, for DataFusion to accept or report.
//!
//! `catalog` has the tables and `binder` the scopes. `statement`, `query`, `items`, `from` and `expr`
//! each bind the syntax of their name. `using` and `pivot` rewrite syntax that depends on a table's
//! columns. `provider`, `planners` and `casts` then run inside DataFusion's planner.

mod binder;
mod casts;
mod catalog;
mod errors;
mod expr;
mod from;
mod idents;
mod items;
mod pivot;
mod planners;
mod provider;
mod query;
mod readers;
mod scope;
mod statement;
mod using;

pub(crate) use self::binder::{Binder, Naming};
pub(crate) use self::catalog::Catalog;
pub(crate) use self::errors::{at_name, for_user, is_clash, reword};
pub(crate) use self::idents::keep_spelling;
pub(crate) use self::provider::{Provider, type_named};
pub(crate) use readers::{format_named, set_option};
