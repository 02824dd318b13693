//! The functions that people bring from DuckDB, Trino, Spark and Postgres.
//!
//! Where those engines disagree, a function gives DuckDB's answer. Each is made in one of three ways:
//!
//! - `macros` turns a call into an expression that DataFusion has already, while the SQL is planned.
//! - `time`, `text`, `json` and `values` list functions with kernels, in the terms of `scalar`.
//! - `aggregate` has the aggregates, which also serve as window functions.

mod aggregate;
mod json;
mod macros;
mod scalar;
mod text;
mod time;
mod values;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;

/// Adds the functions to those that `builder` has. Of two with one name, the later counts.
pub(crate) fn install(mut builder: SessionStateBuilder) -> SessionStateBuilder {
    let scalars = builder.scalar_functions().get_or_insert_default();
    let families = [time::functions(), text::functions(), json::functions(), values::functions()];
    scalars.extend(families.into_iter().flatten().flat_map(scalar::Function::under_each_name));
    let macros = macros::Macros::new(scalars);
    scalars.extend(macros.names());

    let aggregates = builder.aggregate_functions().get_or_insert_default();
    let aggregate_calls = aggregate::install(aggregates);

    let planners = builder.expr_planners().get_or_insert_default();
    planners.push(Arc::new(macros));
    planners.push(Arc::new(aggregate_calls));

    time::extend_series(builder.table_functions().get_or_insert_default());
    builder
}
