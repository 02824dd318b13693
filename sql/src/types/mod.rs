//! The rules of numbers and times.

use datafusion::execution::SessionStateBuilder;

pub(crate) fn install(builder: SessionStateBuilder) -> SessionStateBuilder {
    builder
}
