//! Flight SQL's questions about the catalog and about the server.
//!
//! Drivers ask these to list tables and to learn what SQL they may send. arrow-flight builds the
//! batches and applies each command's filters, so this only supplies the facts.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use arrow_flight::sql::metadata::{SqlInfoDataBuilder, XdbcTypeInfo, XdbcTypeInfoDataBuilder};
use arrow_flight::sql::{
    Command, CommandGetTables, Nullable, Searchable, SqlInfo, SqlNullOrdering,
    SqlSupportedCaseSensitivity, SqlSupportedTransaction, XdbcDataType,
};
use datafusion::catalog::SchemaProvider;
use datafusion::datasource::TableType;
use datafusion::execution::SessionState;
use flightx_exchange::internal::plain_schema;
use flightx_sql::MAX_SQL_BYTES;
use tonic::Status;

use super::messages::unsupported;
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
            sql_info(&state).build().and_then(|all| command.into_builder(&all).build())
        }
        Command::CommandGetXdbcTypeInfo(command) => {
            types().build().and_then(|all| command.into_builder(&all).build())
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
            rows.append(&catalog, &schema, name, kind, &plain_schema(&table.schema()))?;
        }
    }
    Ok(rows.build()?)
}

fn sql_info(state: &SessionState) -> SqlInfoDataBuilder {
    let functions = |section: &str| {
        let functions = state.scalar_functions().iter();
        let listed = functions.filter(|(_, f)| {
            f.documentation().is_some_and(|doc| doc.doc_section.label.starts_with(section))
        });
        let mut names: Vec<_> = listed.map(|(name, _)| name.to_uppercase()).collect();
        names.sort();
        names
    };
    let keywords = [
        "BROADCAST",
        "COPY",
        "EXCHANGE",
        "EXPLAIN",
        "ILIKE",
        "KILL",
        "LIMIT",
        "OFFSET",
        "QUALIFY",
        "SHOW",
    ];
    let any_case = SqlSupportedCaseSensitivity::SqlCaseSensitivityCaseInsensitive as i32;
    let mut info = SqlInfoDataBuilder::new();
    info.append(SqlInfo::FlightSqlServerName, "flightx");
    info.append(SqlInfo::FlightSqlServerVersion, crate::VERSION);
    info.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
    info.append(SqlInfo::FlightSqlServerReadOnly, false);
    info.append(SqlInfo::FlightSqlServerSql, true);
    info.append(SqlInfo::FlightSqlServerSubstrait, false);
    info.append(SqlInfo::FlightSqlServerTransaction, SqlSupportedTransaction::None as i32);
    info.append(SqlInfo::FlightSqlServerCancel, true);
    info.append(SqlInfo::FlightSqlServerBulkIngestion, true);
    info.append(SqlInfo::SqlDdlCatalog, true);
    info.append(SqlInfo::SqlDdlSchema, true);
    info.append(SqlInfo::SqlDdlTable, true);
    info.append(SqlInfo::SqlIdentifierCase, any_case);
    info.append(SqlInfo::SqlQuotedIdentifierCase, any_case);
    info.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
    info.append(SqlInfo::SqlAllTablesAreSelectable, true);
    info.append(SqlInfo::SqlNullOrdering, SqlNullOrdering::SqlNullsSortedHigh as i32);
    info.append(SqlInfo::SqlKeywords, &keywords[..]);
    info.append(SqlInfo::SqlNumericFunctions, functions("Math"));
    info.append(SqlInfo::SqlStringFunctions, functions("String"));
    info.append(SqlInfo::SqlSystemFunctions, functions("Other"));
    info.append(SqlInfo::SqlDatetimeFunctions, functions("Time"));
    info.append(SqlInfo::SqlSearchStringEscape, "\\");
    info.append(SqlInfo::SqlExtraNameCharacters, "");
    info.append(SqlInfo::SqlSupportsColumnAliasing, true);
    info.append(SqlInfo::SqlNullPlusNullIsNull, true);
    info.append(SqlInfo::SqlSchemaTerm, "schema");
    info.append(SqlInfo::SqlCatalogTerm, "catalog");
    info.append(SqlInfo::SqlProcedureTerm, "procedure");
    info.append(SqlInfo::SqlCatalogAtStart, true);
    info.append(SqlInfo::SqlMaxStatementLength, MAX_SQL_BYTES as i64);
    info.append(SqlInfo::SqlTransactionsSupported, false);
    info
}

fn types() -> XdbcTypeInfoDataBuilder {
    use XdbcDataType::*;
    let mut types = XdbcTypeInfoDataBuilder::new();
    for (name, data_type, digits, prefix) in [
        ("BOOLEAN", XdbcBit, None, None),
        ("TINYINT", XdbcTinyint, Some(3), None),
        ("SMALLINT", XdbcSmallint, Some(5), None),
        ("INTEGER", XdbcInteger, Some(10), None),
        ("BIGINT", XdbcBigint, Some(19), None),
        ("REAL", XdbcReal, Some(7), None),
        ("DOUBLE", XdbcDouble, Some(15), None),
        ("DECIMAL", XdbcDecimal, Some(76), None),
        ("VARCHAR", XdbcVarchar, None, Some("'")),
        ("BYTEA", XdbcVarbinary, None, Some("X'")),
        ("DATE", XdbcDate, None, Some("DATE '")),
        ("TIME", XdbcTime, None, Some("TIME '")),
        ("TIMESTAMP", XdbcTimestamp, None, Some("TIMESTAMP '")),
        ("INTERVAL", XdbcInterval, None, Some("INTERVAL '")),
    ] {
        let is_decimal = data_type == XdbcDecimal;
        let is_text = data_type == XdbcVarchar;
        types.append(XdbcTypeInfo {
            type_name: name.to_owned(),
            data_type,
            sql_data_type: data_type,
            column_size: digits,
            literal_prefix: prefix.map(Into::into),
            literal_suffix: prefix.map(|_| "'".to_owned()),
            create_params: is_decimal.then(|| vec!["precision".to_owned(), "scale".to_owned()]),
            nullable: Nullable::NullabilityNullable,
            case_sensitive: is_text,
            searchable: if is_text { Searchable::Full } else { Searchable::Basic },
            unsigned_attribute: digits.map(|_| false),
            minimum_scale: is_decimal.then_some(0),
            maximum_scale: digits.filter(|_| is_decimal),
            num_prec_radix: digits.map(|_| 10),
            ..XdbcTypeInfo::default()
        });
    }
    types
}
