//! From a parsed statement to a logical plan, which is not optimised yet.
//!
//! It opens the tables that the statement names, binds its names, and runs DataFusion's SQL planner.
//! CREATE EXTERNAL TABLE and the target of COPY take their own way, since every path must pass the
//! server's rules of access.

use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{DdlStatement, LogicalPlan, Statement as PlanStatement};
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::{CopyToSource, CopyToStatement, Statement};
use datafusion::sql::planner::{ParserOptions, SqlToRel};
use datafusion::sql::sqlparser::ast;
use flightx_tables::Access;
use flightx_tables::copy::{CopyRequest, CopyTarget};
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::bind::{Binder, Catalog, Naming, Provider, at_name, is_clash, reword, type_named};
use crate::options::{option, unquote};
use crate::statement::Syntax;
use crate::syntax::{is_safe_to_clone, select_all, table_factor};
use crate::{clauses, external, literals, rewrite, size};

pub enum Planned {
    /// To be executed by the caller.
    Plan(LogicalPlan),
    /// CREATE EXTERNAL TABLE, which has been carried out.
    Done,
    Copy {
        query: LogicalPlan,
        target: Box<CopyTarget>,
    },
}

/// Plans one statement. It recurses as deep as the statement is nested, like DataFusion's planner.
pub fn plan<'a>(
    state: &'a SessionState,
    access: &'a Access,
    syntax: Syntax,
) -> BoxFuture<'a, Result<Planned>> {
    let planning = async move {
        match *syntax.0 {
            Statement::CreateExternalTable(create) => {
                external::create(state, access, create).await.map(|()| Planned::Done)
            }
            Statement::CopyTo(copy) => plan_copy(state, access, copy).await,
            other => plan_ordinary(state, access, other).await.map(Planned::Plan),
        }
    };
    planning.boxed()
}

/// Carries out a definition or a command such as SET, and returns the plan that is left to run.
///
/// It is boxed, or the crate that awaits it would compile DataFusion's optimizer again.
pub fn apply(context: &SessionContext, plan: LogicalPlan) -> BoxFuture<'_, Result<LogicalPlan>> {
    async move { Ok(context.execute_logical_plan(plan).await?.into_unoptimized_plan()) }.boxed()
}

async fn plan_copy(
    state: &SessionState,
    access: &Access,
    copy: CopyToStatement,
) -> Result<Planned> {
    let keys = copy.partitioned_by.iter().map(|key| unquote(key)).collect();
    let options: Vec<_> = copy.options.iter().map(option).collect();
    let request =
        CopyRequest::new(access, &copy.target, keys, copy.stored_as.as_deref(), &options)?;
    let query = plan_ordinary(state, access, source_of(copy.source)?).await?;
    let target = request.for_query(&query)?;
    Ok(Planned::Copy { query, target: Box::new(target) })
}

fn source_of(source: CopyToSource) -> Result<Statement> {
    let query = match source {
        CopyToSource::Query(query) => query,
        CopyToSource::Relation(name) => select_all(table_factor(name))?,
    };
    Ok(Statement::Statement(Box::new(ast::Statement::Query(query))))
}

/// The statement in sqlparser's own syntax, or `None` for one that holds no names.
fn core(statement: &mut Statement) -> Result<Option<&mut ast::Statement>> {
    match statement {
        Statement::Statement(statement) => Ok(Some(statement)),
        Statement::Reset(_) => Ok(None),
        Statement::CreateExternalCatalog(_) => {
            plan_err!("flightx has no external catalogs; use CREATE EXTERNAL TABLE")
        }
        Statement::Explain(_) | Statement::CreateExternalTable(_) | Statement::CopyTo(_) => {
            plan_err!("this statement cannot be part of another")
        }
    }
}

async fn plan_ordinary(
    state: &SessionState,
    access: &Access,
    statement: Statement,
) -> Result<LogicalPlan> {
    plan_with(Catalog::new(state), access, statement).await
}

pub(crate) async fn plan_with(
    mut catalog: Catalog<'_>,
    access: &Access,
    mut statement: Statement,
) -> Result<LogicalPlan> {
    let state = catalog.state;
    let mut definition = None;
    let mut may_retry = false;
    if let Some(core) = core(&mut statement)? {
        if let ast::Statement::CreateView(_) = core {
            definition = Some(core.to_string());
        }
        // The server knows from `Syntax::is_temporary` where to put it.
        if let ast::Statement::CreateView(ast::CreateView { temporary, .. })
        | ast::Statement::CreateTable(ast::CreateTable { temporary, .. }) = core
        {
            *temporary = false;
        }
        clauses::honour_or_refuse(core, state)?;
        catalog.load(access, core, type_named).await?;
        may_retry = is_safe_to_clone(core);
    }
    // DataFusion allows no two columns of one name, and cannot always tell an alias from a column of
    // the same spelling, as in `SELECT Fare + 1 AS Fare ... ORDER BY t.Fare`. Other names avoid both.
    let spare = may_retry.then(|| statement.clone());
    let mut planned = bind_and_plan(&catalog, statement, Naming::AsWritten);
    for naming in [Naming::LowerCase, Naming::Hidden] {
        if let (Err(Failure { is_clash: true, .. }), Some(spare)) = (&planned, &spare) {
            let again = bind_and_plan(&catalog, spare.clone(), naming);
            if !again.as_ref().is_err_and(|failure| failure.is_clash) {
                planned = again;
            }
        }
    }
    let mut plan = planned.map_err(|failure| failure.error)?;
    match &mut plan {
        LogicalPlan::Ddl(DdlStatement::CreateView(view)) => {
            view.definition = definition;
            view.or_replace |= catalog.gives_way(&view.name);
        }
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(table))
            if catalog.gives_way(&table.name) =>
        {
            (table.or_replace, table.if_not_exists) = (true, false);
        }
        // One of these names the folder for spill files.
        LogicalPlan::Statement(PlanStatement::SetVariable(set))
            if access.is_restricted() && set.variable.starts_with("datafusion.runtime.") =>
        {
            return plan_err!("setting {} is not allowed on a server", set.variable);
        }
        _ => {}
    }
    flightx_functions::prepare_view(plan, state.config_options())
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
    naming: Naming,
) -> Result<LogicalPlan, Failure> {
    let mut binder = Binder::new(catalog);
    binder.naming = naming;
    if let Some(core) = core(&mut statement)? {
        binder.statement(core)?;
        literals::widen_literals(core)?;
    }
    let provider = Provider::new(catalog, naming);
    let options = ParserOptions::from(&catalog.state.config_options().sql_parser)
        .with_enable_ident_normalization(true)
        .with_collect_spans(true);
    let planned = SqlToRel::new_with_options(&provider, options).statement_to_plan(statement);
    let plan = planned.map_err(|error| Failure {
        is_clash: is_clash(&error),
        error: match provider.take_field_error() {
            Some((name, message)) => at_name(&message, &name, &binder.doubts),
            None => reword(error, &binder.doubts, catalog.state),
        },
    })?;
    size::check(&plan)?;
    let plan = rewrite::correct(plan, &binder.repeated_ctes)?;
    Ok(if naming == Naming::Hidden { rewrite::reveal_names(plan)? } else { plan })
}
