//! A bulk upload: rows from a client become a table in the coordinator's memory, or are added to one.
//!
//! The rows count against the memory limit as they arrive. The table changes only when all are there, so an
//! upload that fails or breaks leaves it as it was.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::{MemTable, TableProvider};
use datafusion::common::TableReference;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionContext;
use flightx_exchange::internal::conform;
use flightx_exchange::kernel::retained_bytes;
use flightx_tables::names::resolve_name;
use futures::TryStreamExt;
use futures::stream::BoxStream;

use super::{Caller, Statements, rows};
use crate::coordinator::exchanges::{Fitting, for_all_uploads};
use crate::{Error, Result};

/// Of two uploads that may each create one table, the second must find it.
static LANDING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

pub(crate) struct Ingest {
    pub catalog: Option<String>,
    pub schema: Option<String>,
    pub table: String,
    pub is_temporary: bool,
    pub may_create: bool,
    pub if_exists: IfExists,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IfExists {
    Fail,
    Append,
    Replace,
}

/// What an upload does, as things stand.
struct Landing {
    context: SessionContext,
    name: TableReference,
    /// For one that appends: the table's columns that it has, and how to make its rows fit them.
    appends: Option<(SchemaRef, Fitting)>,
}

impl Ingest {
    async fn landing(&self, caller: &Caller, offered: &Schema) -> Result<Landing> {
        // An append or a replacement goes to the table that the session sees.
        let seen = &caller.session.context;
        let (name, is_seen) = self.find(seen)?;
        let is_own =
            is_seen && caller.session.temporary_name(&seen.table_provider(name).await?).is_some();
        let is_temporary = self.is_temporary || (is_own && self.if_exists != IfExists::Fail);
        if !is_temporary {
            caller.check_may_change(format_args!("an upload to '{}'", self.table))?;
        }
        let context = caller.session.for_creating(is_temporary);
        let (name, exists) = self.find(&context)?;
        let appends = match (exists, self.if_exists) {
            (false, _) if !self.may_create => {
                return Err(Error::not_found(format!("table '{name}' not found")));
            }
            (true, IfExists::Fail) => {
                return Err(Error::conflict(format!("the table '{name}' already exists")));
            }
            (true, IfExists::Append) => {
                let all = context.table_provider(name.clone()).await?.schema();
                let known: Vec<_> =
                    all.fields().iter().map(|field| field.name().as_str()).collect();
                let column = |name| {
                    Ok(all
                        .field_with_name(resolve_name("column", name, &known)?)?
                        .clone()
                        .with_nullable(true))
                };
                let columns = offered
                    .fields()
                    .iter()
                    .map(|field| column(field.name()))
                    .collect::<Result<Vec<_>>>()?;
                let columns = Arc::new(Schema::new(columns));
                Some((
                    Arc::clone(&columns),
                    Fitting::declared(&format!("the table '{name}'"), columns, offered)?,
                ))
            }
            (false, _) | (true, IfExists::Replace) => None,
        };
        Ok(Landing { context, name, appends })
    }

    fn find(&self, context: &SessionContext) -> Result<(TableReference, bool)> {
        let state = context.state();
        let usual_schema =
            self.catalog.as_ref().map(|_| &state.config_options().catalog.default_schema);
        let parts =
            [self.catalog.as_ref(), self.schema.as_ref().or(usual_schema), Some(&self.table)];
        Ok(flightx_sql::table_named(
            &state,
            &parts.into_iter().flatten().map(String::as_str).collect::<Vec<_>>(),
        )?)
    }
}

impl Statements {
    /// Returns the count of rows.
    pub async fn ingest(
        self: &Arc<Self>,
        caller: Caller,
        ingest: Ingest,
        offered: &Schema,
        mut batches: BoxStream<'static, Result<RecordBatch>>,
    ) -> Result<u64> {
        let mut names = HashSet::new();
        if ingest.table.is_empty() || offered.fields().is_empty() {
            return Err(Error::invalid(
                "an upload needs the name of a table, and at least one column",
            ));
        } else if let Some(field) =
            offered.fields().iter().find(|field| !names.insert(field.name()))
        {
            return Err(Error::invalid(format!(
                "the upload has two columns named '{}'",
                field.name()
            )));
        }
        let schema = Arc::new(Schema::new(for_all_uploads(offered).fields().clone()));
        let context = ingest.landing(&caller, &schema).await?.context;
        let memory = MemoryConsumer::new(format!("the table '{}'", ingest.table))
            .register(&context.runtime_env().memory_pool);
        let mut pages = Vec::new();
        while let Some(batch) = batches.try_next().await? {
            let page = conform(batch.columns(), batch.num_rows(), &schema)?;
            memory.try_grow(retained_bytes(&page))?;
            pages.push(page);
        }
        let statements = Arc::clone(self);
        let landed = async move {
            let _one_at_a_time = LANDING.lock().await;
            let count = pages.iter().map(|page| page.num_rows() as u64).sum();
            statements.land(ingest.landing(&caller, &schema).await?, schema, pages, memory).await?;
            Ok(count)
        };
        self.resources.on_own_thread(landed).await
    }

    async fn land(
        &self,
        landing: Landing,
        schema: SchemaRef,
        pages: Vec<RecordBatch>,
        memory: MemoryReservation,
    ) -> Result<()> {
        let Landing { context, name, appends } = landing;
        let Some((columns, fitting)) = appends else {
            let table: Arc<dyn TableProvider> = Arc::new(MemTable::try_new(schema, vec![pages])?);
            self.catalog.keep_while_used(&table, memory);
            context.deregister_table(name.clone())?;
            context.register_table(name, table)?;
            self.history.settled().await;
            self.catalog.forget_dropped_tables();
            return Ok(());
        };
        let pages = pages.into_iter().map(|page| fitting.fit(&page)).collect::<Result<_>>()?;
        let state = context.state();
        let insert = flightx_sql::insert_of(
            &state,
            &name,
            Arc::new(MemTable::try_new(columns, vec![pages])?),
        )
        .await?;
        let LogicalPlan::Dml(insert) = flightx_sql::optimize(&state, &insert, false)? else {
            return Err(Error::failed("an upload was not planned as an INSERT"));
        };
        // From here on, the table counts these rows.
        drop(memory);
        rows::change(&state, &self.catalog, insert, None).await.map(drop)
    }
}
