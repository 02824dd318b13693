//! The functions that people bring from other engines.

use datafusion::execution::SessionStateBuilder;

pub(crate) fn install(builder: SessionStateBuilder) -> SessionStateBuilder {
    builder
}
