//! Flight SQL's questions about the catalog and about the server.
//!
//! Drivers ask these to list tables and to learn what SQL they may send. arrow-flight builds the
//! batches and applies each command's filters, so this only supplies the facts.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use arrow_flight::sql::{Command, CommandGetTables};
use datafusion::catalog::SchemaProvider;
use datafusion::datasource::TableType;
use datafusion::execution::SessionState;
use flightx_exchange::internal::plain_schema;
use tonic::Status;

use super::messages::unsupported;
use super::{columns, sql_info};
use crate::Error;
use crate::coordinator::Caller;

type Answered<T> = Result<T, arrow_flight::error::FlightError>;

pub(super) async fn answer(caller: &Caller, command: Command) -> Result<RecordBatch, Status> {
    let state = caller.session.context.state();
    let batch = match command {
        Command::CommandGetCatalogs(command) => {
            let mut rows = command.into_builder();
            state.catalog_list().catalog_names().into_iter().for_each(|name| rows.append(name));
            rows.build()
        }
        Command::CommandGetDbSchemas(command) => {
            let mut rows = command.into_builder();
            schemas(&state).into_iter().for_each(|(catalog, name, _)| rows.append(catalog, name));
            rows.build()
        }
        Command::CommandGetTables(command) => return tables(&state, command).await,
        Command::CommandGetTableTypes(command) => {
            let mut rows = command.into_builder();
            ["TABLE", "VIEW"].into_iter().for_each(|name| rows.append(name));
            rows.build()
        }
        Command::CommandGetSqlInfo(command) => {
            let all = sql_info::of_server(&state, caller.is_read_only).build();
            all.and_then(|all| command.into_builder(&all).build())
        }
        Command::CommandGetXdbcTypeInfo(command) => {
            sql_info::types().build().and_then(|all| command.into_builder(&all).build())
        }
        // Parquet has no keys.
        Command::CommandGetPrimaryKeys(_) => {
            no_rows("catalog_name? db_schema_name? table_name column_name key_name? key_sequence")
        }
        Command::CommandGetImportedKeys(_)
        | Command::CommandGetExportedKeys(_)
        | Command::CommandGetCrossReference(_) => no_rows(
            "pk_catalog_name? pk_db_schema_name? pk_table_name pk_column_name fk_catalog_name? fk_db_schema_name? \
             fk_table_name fk_column_name key_sequence fk_key_name? pk_key_name? update_rule delete_rule",
        ),
        command => return Err(unsupported(&command)),
    };
    Ok(batch?)
}

/// A column that ends in ? may be NULL.
fn no_rows(columns: &str) -> Answered<RecordBatch> {
    let field = |column: &str| {
        let data_type = match column {
            "key_sequence" => DataType::Int32,
            "update_rule" | "delete_rule" => DataType::UInt8,
            _ => DataType::Utf8,
        };
        Field::new(column.trim_end_matches('?'), data_type, column.ends_with('?'))
    };
    Ok(RecordBatch::new_empty(Arc::new(Schema::new(
        columns.split(' ').map(field).collect::<Vec<_>>(),
    ))))
}

fn schemas(state: &SessionState) -> Vec<(String, String, Arc<dyn SchemaProvider>)> {
    let catalogs = state.catalog_list();
    let mut all = Vec::new();
    for name in catalogs.catalog_names() {
        let Some(catalog) = catalogs.catalog(&name) else { continue };
        let schemas = catalog.schema_names().into_iter();
        all.extend(schemas.filter_map(|schema| {
            catalog.schema(&schema).map(|tables| (name.clone(), schema, tables))
        }));
    }
    all
}

async fn tables(state: &SessionState, command: CommandGetTables) -> Result<RecordBatch, Status> {
    let mut rows = command.into_builder();
    for (catalog, schema, tables) in schemas(state) {
        for name in tables.table_names() {
            let Some(table) = tables.table(&name).await.map_err(Error::from)? else { continue };
            let kind = if table.table_type() == TableType::View { "VIEW" } else { "TABLE" };
            let columns = columns::described(&plain_schema(&table.schema()));
            rows.append(&catalog, &schema, name, kind, &columns)?;
        }
    }
    Ok(rows.build()?)
}
