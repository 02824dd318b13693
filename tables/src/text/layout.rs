//! All that a worker must know to read one text file. It travels with each of the file's splits.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::dialect::Dialect;
use super::values::Spelling;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Layout {
    pub encoding: String,
    /// JSON has none.
    pub dialect: Option<Dialect>,
    pub ignores_new_keys: bool,
    pub rules: Rules,
}

/// How the table's values become their types.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Rules {
    /// Those that are not the plain one, by a column's name, or a path such as `order.lines.price`.
    pub spellings: BTreeMap<String, Spelling>,
    /// The columns whose types the user gave. Their values are cast, as SQL would.
    pub declared: Vec<String>,
}
