//! From a parsed statement to a logical plan, with names in any letter case and paths as tables.
//!
//! DataFusion matches names exactly, after putting unquoted ones in lower case. So the [`Binder`]
//! first rewrites each name in the syntax tree to the spelling of what it refers to. What it cannot
//! place it leaves alone, for DataFusion to accept or report.

mod binder;
mod catalog;
mod expr;
mod external;
mod from;
mod multisets;
mod planners;
mod provider;
mod query;
mod statement;
mod syntax;

use datafusion::common::{DataFusionError, Result, SchemaError, plan_datafusion_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DdlStatement, LogicalPlan, Statement as PlanStatement};
use datafusion::prelude::SessionConfig;
use datafusion::sql::parser::{CopyToSource, CopyToStatement, Statement};
use datafusion::sql::planner::{ParserOptions, SqlToRel};
use datafusion::sql::sqlparser::ast;

use self::binder::{AliasCase, Binder, position};
use self::catalog::Catalog;
use self::provider::Provider;
use super::access::Access;
use super::copy::CopyTarget;
use super::names::{nearest, not_found, same};

pub(crate) enum Planned {
    /// To be executed by the caller.
    Plan(LogicalPlan),
    /// CREATE EXTERNAL TABLE, which has been carried out.
    Done,
    Copy {
        query: LogicalPlan,
        target: CopyTarget,
    },
}

/// The settings that [`plan`] relies on.
pub(crate) fn configure(config: SessionConfig) -> SessionConfig {
    config.with_information_schema(true)
}

/// Plans one statement. It recurses as deep as the statement is nested, like DataFusion's planner.
pub(crate) async fn plan(
    state: &SessionState,
    access: &Access,
    statement: Statement,
) -> Result<Planned> {
    match statement {
        Statement::CreateExternalTable(create) => {
            external::create(state, access, create).await?;
            Ok(Planned::Done)
        }
        Statement::CopyTo(copy) => {
            let target = CopyTarget::check(access, &copy)?;
            let query = plan_ordinary(state, access, source_of(copy.source)?).await?;
            let target = target.for_query(query.schema().inner())?;
            Ok(Planned::Copy { query, target })
        }
        Statement::Explain(mut explain) => {
            if let Statement::CopyTo(copy @ CopyToStatement { .. }) = explain.statement.as_ref() {
                CopyTarget::check(access, copy)?;
                if explain.options.analyze {
                    return plan_err!("EXPLAIN ANALYZE cannot run a COPY; give it the query alone");
                }
                *explain.statement = source_of(copy.source.clone())?;
            }
            let plan = plan_ordinary(state, access, Statement::Explain(explain)).await?;
            Ok(Planned::Plan(plan))
        }
        other => Ok(Planned::Plan(plan_ordinary(state, access, other).await?)),
    }
}

fn source_of(source: CopyToSource) -> Result<Statement> {
    let query = match source {
        CopyToSource::Query(query) => query,
        CopyToSource::Relation(name) => syntax::select_all(syntax::table_factor(name))?,
    };
    Ok(Statement::Statement(Box::new(ast::Statement::Query(query))))
}

/// The statement under any EXPLAIN, or `None` for one that holds no names.
fn core(statement: &mut Statement) -> Result<Option<&mut ast::Statement>> {
    match statement {
        Statement::Statement(statement) => Ok(Some(statement)),
        Statement::Explain(explain) => core(&mut explain.statement),
        Statement::Reset(_) => Ok(None),
        Statement::CreateExternalCatalog(_) => {
            plan_err!("flightx has no external catalogs; use CREATE EXTERNAL TABLE")
        }
        Statement::CreateExternalTable(_) | Statement::CopyTo(_) => {
            plan_err!("this statement cannot be explained")
        }
    }
}

async fn plan_ordinary(
    state: &SessionState,
    access: &Access,
    mut statement: Statement,
) -> Result<LogicalPlan> {
    let mut catalog = Catalog::new(state);
    let (mut definition, mut may_retry) = (None, false);
    if let Some(core) = core(&mut statement)? {
        if let ast::Statement::CreateView(_) = core {
            definition = Some(core.to_string());
        }
        catalog.load(access, core).await?;
        may_retry = syntax::is_shallow_with_capital_alias(core);
    }
    // DataFusion cannot always tell an alias from a column of the same spelling, as in
    // `SELECT Fare + 1 AS Fare ... ORDER BY t.Fare`. Its own lower-case aliases avoid that.
    let spare = may_retry.then(|| statement.clone());
    let mut plan = match (bind_and_plan(&catalog, statement, AliasCase::Kept), spare) {
        (Err(Failure { error, is_clash }), Some(spare)) if is_clash => {
            bind_and_plan(&catalog, spare, AliasCase::Lower).map_err(|_| error)?
        }
        (planned, _) => planned.map_err(|failure| failure.error)?,
    };
    match &mut plan {
        LogicalPlan::Ddl(DdlStatement::CreateView(view)) => view.definition = definition,
        // One of these names the folder for spill files.
        LogicalPlan::Statement(PlanStatement::SetVariable(set))
            if access.is_restricted() && set.variable.starts_with("datafusion.runtime.") =>
        {
            return plan_err!("setting {} is not allowed on a server", set.variable);
        }
        _ => {}
    }
    multisets::count_copies(plan)
}

struct Failure {
    error: DataFusionError,
    /// Whether two columns of one name were the cause.
    is_clash: bool,
}

impl From<DataFusionError> for Failure {
    fn from(error: DataFusionError) -> Self {
        let is_clash = false;
        Self { error, is_clash }
    }
}

fn bind_and_plan(
    catalog: &Catalog<'_>,
    mut statement: Statement,
    alias_case: AliasCase,
) -> Result<LogicalPlan, Failure> {
    let mut binder = Binder::new(catalog);
    binder.alias_case = alias_case;
    if let Some(core) = core(&mut statement)? {
        binder.statement(core)?;
    }
    let provider = Provider::new(catalog);
    let options = ParserOptions::from(&catalog.state.config_options().sql_parser)
        .with_enable_ident_normalization(true);
    let planned = SqlToRel::new_with_options(&provider, options).statement_to_plan(statement);
    planned.map_err(|error| Failure {
        is_clash: matches!(
            error.find_root(),
            DataFusionError::SchemaError(cause, _)
                if !matches!(**cause, SchemaError::FieldNotFound { .. })
        ),
        error: match provider.take_field_error() {
            Some((name, message)) => at_name(&message, &name, &binder.doubts),
            None => reword(error, &binder.doubts),
        },
    })
}

fn at_name(message: &str, name: &str, doubts: &[ast::Ident]) -> DataFusionError {
    let written = doubts.iter().find(|ident| same(&ident.value, name));
    plan_datafusion_err!("{message}{}", written.map(position).unwrap_or_default())
}

/// Replaces DataFusion's list of every valid field with the nearest one and the position.
fn reword(error: DataFusionError, doubts: &[ast::Ident]) -> DataFusionError {
    let DataFusionError::SchemaError(cause, _) = error.find_root() else {
        return error;
    };
    match cause.as_ref() {
        SchemaError::FieldNotFound { field, valid_fields } => {
            let written = doubts.iter().find(|ident| same(&ident.value, &field.name));
            let name = written.map_or(&field.name, |ident| &ident.value);
            let shown = match &field.relation {
                Some(relation) => format!("{relation}.{name}"),
                None => name.clone(),
            };
            // Where the name is right, it is the table in front of it that is wrong.
            let elsewhere = valid_fields.iter().find(|valid| same(&valid.name, name));
            let near = elsewhere.map(|valid| valid.flat_name()).or_else(|| {
                nearest(name, valid_fields.iter().map(|valid| valid.name.as_str())).map(Into::into)
            });
            let near = near.filter(|near| *near != shown);
            at_name(&not_found("column", &shown, near.as_deref()), name, doubts)
        }
        SchemaError::AmbiguousReference { field } => {
            let cause = match field.relation {
                Some(_) => "an alias has the same name",
                None => "more than one table has it",
            };
            let message = format!("column '{field}' is ambiguous: {cause}");
            at_name(&message, &field.name, doubts)
        }
        _ => error,
    }
}
