//! CREATE EXTERNAL TABLE, which opens its location just as `--table` does.
//!
//! DataFusion's own would bypass the rules of access and flightx's way of reading files, so the
//! statement is carried out here and never becomes a plan.

use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::{Column, Result, plan_datafusion_err, plan_err};
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlanBuilder};
use datafusion::sql::parser::CreateExternalTable;
use datafusion::sql::planner::{SqlToRel, object_name_to_table_reference};
use flightx_tables::Access;
use flightx_tables::names::{resolve_name, same};
use flightx_tables::units::parse_flag;
use flightx_tables::{FileTable, ReadAs};

use crate::bind::{Binder, Catalog, Naming, Provider, format_named, keep_spelling, set_option};
use crate::options::{option, unquote};

pub(crate) async fn create(
    state: &SessionState,
    access: &Access,
    mut create: CreateExternalTable,
) -> Result<()> {
    let Some(mut read_as) = format_named(&create.file_type) else {
        return plan_err!(
            "flightx reads Parquet, Delta Lake, CSV and JSON, not {}",
            create.file_type
        );
    };
    let [location] = create.locations.as_slice() else {
        return plan_err!("a table has one LOCATION, which may be a folder or a glob");
    };
    if create.unbounded {
        return plan_err!("a table of files cannot be UNBOUNDED");
    }
    let mut binary_as_string = state.config_options().execution.parquet.binary_as_string;
    for (key, value) in create.options.iter().map(option) {
        if !matches!(read_as, ReadAs::Parquet) {
            set_option(&mut read_as, &key, &value)?;
            continue;
        } else if key != "binary_as_string" {
            return plan_err!(
                "unknown option '{key}': a table takes only binary_as_string, and S3 is set up \
                 by the AWS environment variables"
            );
        }
        binary_as_string = parse_flag(&key, &value)?;
    }

    let catalog = Catalog::new(state);
    Binder::new(&catalog).new_table(&mut create.name)?;
    let name = object_name_to_table_reference(create.name.clone(), true)?;
    let tables = state.schema_for_ref(name.clone())?;
    let or_replace = create.or_replace || catalog.gives_way(&name);
    let name = name.table();
    if tables.table_exist(name) && !or_replace {
        return match create.if_not_exists {
            true => Ok(()),
            false => plan_err!("table '{name}' already exists"),
        };
    }
    let mut columns = create.columns.clone();
    columns.iter_mut().for_each(|column| keep_spelling(&mut column.name));
    let declared =
        SqlToRel::new(&Provider::new(&catalog, Naming::AsWritten)).build_schema(columns)?;
    let keys: Vec<_> = create.table_partition_cols.iter().map(|k| unquote(k)).collect();
    let is_stored = |field: &&FieldRef| !keys.iter().any(|key| same(key, field.name()));
    let stored: Vec<_> = declared.fields().iter().filter(is_stored).collect();
    if let (ReadAs::Text(options), [_, ..]) = (&mut read_as, &stored[..]) {
        stored.iter().for_each(|field| options.declare(field.name(), field.data_type().clone()));
        options.pick(stored.iter().map(|field| field.name().clone()).collect());
    }
    let table = FileTable::open(state, access, name, location, read_as, binary_as_string).await?;
    let table = declare(state, name, table, &declared, &keys, create.to_string()).await?;
    if or_replace {
        tables.deregister_table(name)?;
    }
    tables.register_table(name.to_owned(), table).map(drop)
}

/// Applies the statement's list of columns, if it has one, as a view that selects and casts.
async fn declare(
    state: &SessionState,
    name: &str,
    table: FileTable,
    declared: &Schema,
    keys: &[String],
    definition: String,
) -> Result<Arc<dyn TableProvider>> {
    let schema = table.schema();
    let known: Vec<_> = schema.fields().iter().map(|f| f.name().as_str()).collect();
    for key in keys {
        resolve_name("partition column", key, &known)?;
    }
    if declared.fields().is_empty() {
        return Ok(Arc::new(table));
    }
    let table = provider_as_source(Arc::new(table.pinned(state).await?));
    let name = datafusion::common::TableReference::bare(name);
    let scan = LogicalPlanBuilder::scan(name, table, None)?;

    let read = |name: &str| Expr::Column(Column::new_unqualified(name));
    let mut columns = Vec::new();
    // `PARTITIONED BY (day DATE)` alone types the keys and leaves the other columns as they are.
    let is_key = |name: &str| keys.iter().any(|key| same(key, name));
    if declared.fields().iter().all(|field| is_key(field.name())) {
        columns.extend(known.iter().filter(|name| !is_key(name)).map(|n| read(n)));
    }
    for field in declared.fields() {
        let column = read(resolve_name("column", field.name(), &known)?);
        let column = column.cast_to(field.data_type(), scan.schema()).map_err(|error| {
            plan_datafusion_err!("column '{}': {}", field.name(), error.message())
        })?;
        columns.push(column.alias(field.name()));
    }
    let view = scan.project(columns)?.build()?;
    Ok(Arc::new(ViewTable::new(view, Some(definition))))
}
