//! PRIMARY KEY and UNIQUE on the tables in the coordinator's memory.
//!
//! DataFusion's optimizer trusts them, and nothing in it checks them. So a change is first made to a
//! copy of the table, and refused if the copy then breaks a key.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use arrow::row::{RowConverter, SortField};
use arrow::util::display::array_value_to_string;
use datafusion::catalog::{MemTable, TableProvider};
use datafusion::common::{Constraint, Constraints};
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DmlStatement, LogicalPlan, WriteOp};
use datafusion::physical_plan::collect;

use crate::{Error, Result};

/// Held from a check until its change has been made.
static CHANGING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Makes the change, whose input must need no worker, and returns its result.
pub(super) async fn change_checked(
    state: &SessionState,
    change: DmlStatement,
) -> Result<Vec<RecordBatch>> {
    let table = source_as_provider(&change.target)?;
    let Some(keys) = table.constraints().filter(|keys| !keys.is_empty()) else {
        return run(state, change).await;
    };
    let _one_at_a_time = CHANGING.lock().await;
    let copy = Arc::new(MemTable::try_new(table.schema(), vec![rows_of(state, &*table).await?])?);
    run(state, DmlStatement { target: provider_as_source(copy.clone()), ..change.clone() }).await?;
    check(keys, &table.schema(), &rows_of(state, &*copy).await?)?;
    run(state, change).await
}

pub(super) fn could_break_one(change: &DmlStatement) -> bool {
    change.op != WriteOp::Delete && change.target.constraints().is_some_and(|keys| !keys.is_empty())
}

async fn run(state: &SessionState, change: DmlStatement) -> Result<Vec<RecordBatch>> {
    let plan = state.query_planner().create_physical_plan(&LogicalPlan::Dml(change), state).await?;
    Ok(collect(plan, state.task_ctx()).await?)
}

async fn rows_of(state: &SessionState, table: &dyn TableProvider) -> Result<Vec<RecordBatch>> {
    Ok(collect(table.scan(state, None, &[], None).await?, state.task_ctx()).await?)
}

pub(super) fn check(keys: &Constraints, schema: &Schema, batches: &[RecordBatch]) -> Result<()> {
    for key in keys.iter() {
        let (kind, places) = match key {
            Constraint::PrimaryKey(places) => ("PRIMARY KEY", places),
            Constraint::Unique(places) => ("UNIQUE", places),
        };
        let fields = schema.project(places)?.fields;
        let names: Vec<_> = fields.iter().map(|field| field.name().as_str()).collect();
        let broken =
            |why: String| Error::invalid(format!("{kind} ({}) would have {why}", names.join(", ")));
        let encoder = RowConverter::new(
            fields.iter().map(|it| SortField::new(it.data_type().clone())).collect(),
        )?;
        let mut seen = HashSet::new();
        for batch in batches {
            let columns = batch.project(places)?.columns().to_vec();
            let nulls: Vec<_> =
                columns.iter().filter_map(|column| column.logical_nulls()).collect();
            for (row, encoded) in encoder.convert_columns(&columns)?.iter().enumerate() {
                let has_null = nulls.iter().any(|nulls| nulls.is_null(row));
                if has_null && matches!(key, Constraint::PrimaryKey(_)) {
                    return Err(broken("a NULL".to_owned()));
                }
                if !has_null && !seen.insert(encoded.data().to_vec()) {
                    let values = columns.iter().map(|column| array_value_to_string(column, row));
                    return Err(broken(format!(
                        "({}) twice",
                        values.collect::<Result<Vec<_>, _>>()?.join(", ")
                    )));
                }
            }
        }
    }
    Ok(())
}
