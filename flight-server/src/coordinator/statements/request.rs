//! One statement, with its caller and its parameters. Every step of its way is given this.

use std::sync::Arc;
use std::time::Instant;

use datafusion::common::ScalarValue;

use super::{Caller, Statements};
use crate::coordinator::history::Query;

/// A statement on its way.
pub(super) struct Request {
    pub statements: Arc<Statements>,
    pub caller: Caller,
    pub sql: String,
    pub parameters: Vec<ScalarValue>,
    pub began: Instant,
}

impl Request {
    /// Gives the statement a record in the history.
    pub fn add_to_history(&self, is_listed: bool) -> Arc<Query> {
        self.statements.history.begin(&self.sql, self.began, is_listed)
    }
}
