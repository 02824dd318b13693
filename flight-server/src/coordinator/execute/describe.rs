//! Tells what a statement would yield, for drivers that prepare it first.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::logical_expr::{LogicalPlan, Statement as Command};
use datafusion::sql::parser;
use flightx_exchange::internal::plain_schema;

use super::{Caller, parameters, yields_rows};
use crate::Result;
use crate::coordinator::job::nullable;
use crate::coordinator::{Coordinator, answer, listings};
use crate::statement::{self, Statement};
use crate::tables::{self, Planned};

impl Coordinator {
    /// The schemas of a statement's result and of its parameters. It changes nothing.
    pub async fn describe(&self, caller: Caller, sql: String) -> Result<(SchemaRef, Schema)> {
        let described = self.node.resources.aside(async move {
            let (state, nothing) = (caller.session.context.state(), Arc::new(Schema::empty()));
            let (inner, fixed) = match statement::parse(&sql, state.config_options())? {
                Statement::Show(listing) => (None, Some(listings::schema(listing))),
                Statement::Kill(_) | Statement::DropExchange { .. } => (None, None),
                Statement::CreateExchange(_, query) => (query, Some(Arc::clone(&nothing))),
                Statement::Explain(_, inner) => (Some(inner), Some(answer::plan_schema())),
                Statement::DataFusion(inner) | Statement::Catalog(inner) => (Some(inner), None),
            };
            let inner =
                inner.filter(|inner| !matches!(**inner, parser::Statement::CreateExternalTable(_)));
            let Some(inner) = inner else { return Ok((fixed.unwrap_or(nothing), Schema::empty())) };
            let (plan, has_rows) = match tables::plan(&state, &caller.access, *inner).await? {
                Planned::Plan(LogicalPlan::Statement(Command::Prepare(_))) | Planned::Done => {
                    return Ok((nothing, Schema::empty()));
                }
                Planned::Plan(plan @ LogicalPlan::Statement(Command::Execute(_))) => (
                    caller
                        .session
                        .context
                        .execute_logical_plan(plan)
                        .await?
                        .into_unoptimized_plan(),
                    true,
                ),
                Planned::Plan(plan) => {
                    let has_rows = yields_rows(&plan);
                    (plan, has_rows)
                }
                Planned::Copy { query, .. } => (query, false),
            };
            // Types are final after analysis, which may fail for want of a parameter's value.
            let analyzed =
                state.analyzer().execute_and_check(plan.clone(), state.config_options(), |_, _| {});
            let rows = has_rows.then(|| {
                plain_schema(&nullable(analyzed.as_ref().unwrap_or(&plan).schema().inner()))
            });
            Ok((fixed.or(rows).unwrap_or(nothing), parameters::schema(&plan)?))
        });
        described.await
    }
}
