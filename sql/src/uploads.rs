//! What a bulk upload needs of SQL: the table that it names, and an INSERT of its rows.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::common::{Result, TableReference, internal_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast::ObjectName;
use flightx_tables::Access;
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::bind::{Binder, Catalog};
use crate::plan::plan_with;
use crate::statement::{Statement, parse};
use crate::syntax::quoted;

/// The table that these parts of a name mean, in any letter case, and whether it is there to stay.
pub fn table_named(state: &SessionState, parts: &[&str]) -> Result<(TableReference, bool)> {
    let mut name = ObjectName::from(parts.iter().map(|part| quoted(part)).collect::<Vec<_>>());
    let catalog = Catalog::new(state);
    Binder::new(&catalog).new_table(&mut name)?;
    let name = object_name_to_table_reference(name, true)?;
    let exists =
        state.schema_for_ref(name.clone())?.table_exist(name.table()) && !catalog.gives_way(&name);
    Ok((name, exists))
}

/// An INSERT of `rows`, whose columns are some of the table's.
pub fn insert_of<'a>(
    state: &'a SessionState,
    table: &'a TableReference,
    rows: Arc<dyn TableProvider>,
) -> BoxFuture<'a, Result<LogicalPlan>> {
    let planning = async move {
        let in_quotes = |name: &String| format!("\"{}\"", name.replace('"', "\"\""));
        let table: Vec<_> = table.to_vec().iter().map(in_quotes).collect();
        let columns: Vec<_> =
            rows.schema().fields().iter().map(|field| in_quotes(field.name())).collect();
        let sql = format!(
            r#"INSERT INTO {} ({}) SELECT * FROM '$rows'"#,
            table.join("."),
            columns.join(", ")
        );
        let Statement::DataFusion(syntax) = parse(&sql, &Default::default())? else {
            return internal_err!("an upload's INSERT is something else");
        };
        plan_with(Catalog::new(state).with_path("$rows", rows), &Access::restricted(), *syntax.0)
            .await
    };
    planning.boxed()
}
