//! The functions and rules that make up flightx's SQL.
//!
//! A plan names its functions, and a worker looks them up by name when it decodes the plan. So every
//! node builds its one registry here: DataFusion's, as `flightx-functions` changes it.

use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionConfig;

use crate::optimize;

/// Gives a node's state its functions, and `config` with the settings that binding relies on.
pub fn with_language(builder: SessionStateBuilder, config: SessionConfig) -> SessionStateBuilder {
    let builder = builder.with_config(config.with_information_schema(true)).with_default_features();
    flightx_functions::install(optimize::install(builder))
}
