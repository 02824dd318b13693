//! Tells what a statement would yield, for drivers that prepare it first.
//!
//! It plans the statement as far as is needed to know the types, and neither runs nor keeps the plan.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::logical_expr::{LogicalPlan, Statement as Command};
use flightx_exchange::internal::plain_schema;
use flightx_planner::plan::nullable;
use flightx_sql::{Planned, Statement};

use super::planning::yields_rows;
use super::{Caller, answer};
use crate::Result;
use crate::coordinator::listings;

/// The schemas of the result and of the parameters.
pub(super) async fn describe(caller: Caller, sql: &str) -> Result<(SchemaRef, Schema)> {
    let context = &caller.session.context;
    let state = context.state();
    let nothing = Arc::new(Schema::empty());
    let (inner, fixed) = match flightx_sql::parse(sql, state.config_options())? {
        Statement::Show(listing) => (None, Some(listings::schema(listing))),
        Statement::Kill(_) | Statement::DropExchange { .. } => (None, None),
        Statement::CreateExchange(_, query) => (query, Some(Arc::clone(&nothing))),
        Statement::Explain(_, inner) | Statement::ExplainExchange(_, _, inner) => {
            (Some(inner), Some(answer::plan_schema()))
        }
        Statement::DataFusion(inner) | Statement::Catalog(inner) => (Some(inner), None),
    };
    let Some(inner) = inner.filter(|inner| !inner.is_done_by_planning()) else {
        return Ok((fixed.unwrap_or(nothing), Schema::empty()));
    };
    let (plan, has_rows) = match flightx_sql::plan(&state, &caller.access, inner).await? {
        Planned::Plan(LogicalPlan::Statement(Command::Prepare(_))) | Planned::Done => {
            return Ok((nothing, Schema::empty()));
        }
        Planned::Plan(plan @ LogicalPlan::Statement(Command::Execute(_))) => {
            (flightx_sql::apply(context, plan).await?, true)
        }
        Planned::Plan(plan) => {
            let has_rows = yields_rows(&plan);
            (plan, has_rows)
        }
        Planned::Copy { query, .. } => (query, false),
    };
    // Types are final after analysis, which may fail for want of a parameter's value.
    let analyzed =
        state.analyzer().execute_and_check(plan.clone(), state.config_options(), |_, _| {});
    let typed = analyzed.as_ref().unwrap_or(&plan);
    let rows = has_rows.then(|| plain_schema(&nullable(typed.schema().inner())));
    Ok((fixed.or(rows).unwrap_or(nothing), flightx_sql::parameter_schema(&plan, typed)?))
}
