//! The functions and rules that make up flightx's SQL.
//!
//! A plan names its functions, and a worker looks them up by name when it decodes the plan. So every
//! node builds its one registry here: DataFusion's, changed by `types` and extended by `functions`.

use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionConfig;

use crate::{functions, types, uuid};

/// Gives a node's state its functions, and `config` with the settings that binding relies on.
pub fn with_language(builder: SessionStateBuilder, config: SessionConfig) -> SessionStateBuilder {
    let builder = builder.with_config(config.with_information_schema(true)).with_default_features();
    uuid::install(functions::install(types::install(builder)))
}
