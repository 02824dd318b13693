//! Carries out one statement.

mod changes;
mod describe;
mod parameters;

use std::sync::Arc;
use std::time::Instant;

use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    CreateMemoryTable, DdlStatement, LogicalPlan, Statement as Command,
};
use datafusion::sql::parser;
use flightx_planner::fragment::WriteTo;

use super::answer::{self, Answer, Attended, Deferred};
use super::job::{Job, Sink};
use super::queries::Query;
use super::{Coordinator, Session};
use crate::statement::{self, ExchangeSpec, Explain, Statement};
use crate::tables::{self, Access, CopyTarget, Planned};
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Caller {
    pub session: Arc<Session>,
    pub access: Access,
}

/// A statement on its way.
struct Request {
    coordinator: Arc<Coordinator>,
    caller: Caller,
    sql: String,
    parameters: Vec<ScalarValue>,
    began: Instant,
}

/// What is left to do after planning.
enum Next {
    Answer(Answer),
    Explain(Explain, Job),
    Change(Job),
    Copy(Job, CopyTarget),
    CreateTable(CreateMemoryTable, Job),
    CreateExchange(ExchangeSpec, Job),
}

impl Coordinator {
    /// A query is only planned here. Everything else is done when this returns, and is cancelled if
    /// the future is dropped.
    pub async fn execute(
        self: &Arc<Self>,
        caller: Caller,
        sql: String,
        parameters: Vec<ScalarValue>,
    ) -> Result<Answer> {
        let (coordinator, began) = (Arc::clone(self), Instant::now());
        let request = Arc::new(Request { coordinator, caller, sql, parameters, began });
        let planning = Arc::clone(&request);
        let next = self.node.resources.aside(async move { planning.plan().await }).await;
        match next.inspect_err(|error| request.begin(true).end(Err(error)))? {
            Next::Answer(answer) => Ok(answer),
            Next::Explain(options, job) => {
                let attempt = self.plan_for(&Arc::new(job), self.workers.lease()).await?;
                let report = &attempt.report;
                Ok(Answer::Plan(answer::render(report, || serde_json::json!(report), options)))
            }
            Next::CreateExchange(spec, job) => {
                self.queries.settled().await;
                let job = Arc::new(job);
                let attempt = self.plan_attempt(&job, None).await?;
                let named = self.exchanges.create(spec, Some(job.schema()))?;
                let (coordinator, query) = (Arc::clone(self), request.begin(true));
                let buffer = named.feed_from(&query)?;
                tokio::spawn(async move {
                    let sink = Sink::Exchange(buffer.clone());
                    let outcome =
                        coordinator.run_attempt(&query, &job, attempt, &sink, &mut None).await;
                    query.end(outcome.as_ref().copied());
                    outcome.unwrap_or_else(|error| buffer.fail(error.into()));
                });
                Ok(Answer::Exchange(named))
            }
            Next::Change(job) => request.attend(async |r, query| r.change(&query, job).await).await,
            Next::Copy(job, target) => {
                request.attend(async |r, query| r.copy(&query, job, target).await).await
            }
            Next::CreateTable(create, job) => {
                request.attend(async |r, query| r.create_table(&query, create, job).await).await
            }
        }
    }
}

fn yields_rows(plan: &LogicalPlan) -> bool {
    !matches!(plan, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Statement(_))
}

impl Request {
    fn begin(&self, listed: bool) -> Arc<Query> {
        self.coordinator.queries.begin(&self.sql, self.began, listed)
    }

    async fn plan(&self) -> Result<Next> {
        let (coordinator, state) = (&self.coordinator, self.caller.session.context.state());
        let answer = match statement::parse(&self.sql, state.config_options())? {
            Statement::Show(listing) => {
                coordinator.queries.settled().await;
                Answer::Rows(coordinator.listing(listing)?)
            }
            Statement::Kill(id) => {
                coordinator.queries.get(&id)?.kill();
                Answer::Nothing
            }
            Statement::DropExchange { name, if_exists } => {
                coordinator
                    .exchanges
                    .remove(&name)
                    .or_else(|error| if if_exists { Ok(()) } else { Err(error) })?;
                Answer::Nothing
            }
            Statement::CreateExchange(spec, query) => {
                coordinator.admission.check_open()?;
                let Some(query) = query else {
                    return Ok(Next::Answer(Answer::Exchange(
                        coordinator.exchanges.create(spec, None)?,
                    )));
                };
                return Ok(Next::CreateExchange(
                    spec,
                    self.query(state, *query, "CREATE EXCHANGE").await?,
                ));
            }
            Statement::Explain(options, inner) => {
                return self.explain(state, options, *inner).await;
            }
            Statement::Catalog(inner) => return self.plan_datafusion(state, *inner, false).await,
            Statement::DataFusion(inner) => return self.plan_datafusion(state, *inner, true).await,
        };
        Ok(Next::Answer(answer))
    }

    async fn plan_datafusion(
        &self,
        state: SessionState,
        statement: parser::Statement,
        queues: bool,
    ) -> Result<Next> {
        let Caller { session, access } = &self.caller;
        let plan = match tables::plan(&state, access, statement).await? {
            Planned::Done => return Ok(Next::Answer(Answer::Nothing)),
            Planned::Copy { query, target } => {
                return Ok(Next::Copy(self.job(state, query).await?, target));
            }
            Planned::Plan(plan) => plan,
        };
        match plan {
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)) => {
                let job = self.job(state, LogicalPlan::clone(&create.input)).await?;
                return Ok(Next::CreateTable(create, job));
            }
            LogicalPlan::Ddl(_) if !plan.get_parameter_names()?.is_empty() => {
                return Err(Error::invalid("a view or a definition cannot hold parameters"));
            }
            LogicalPlan::Ddl(ddl) => {
                let name = ddl.name().to_owned();
                let left = session.context.execute_logical_plan(LogicalPlan::Ddl(ddl)).await?;
                if matches!(left.logical_plan(), LogicalPlan::Ddl(_)) {
                    return Err(Error::invalid(format!("{name} is not supported")));
                }
                self.coordinator.queries.settled().await;
                self.coordinator.forget_dropped_tables();
            }
            LogicalPlan::Statement(Command::TransactionStart(_) | Command::TransactionEnd(_)) => {
                return Err(Error::invalid(
                    "flightx has no transactions: each statement takes effect at once",
                ));
            }
            LogicalPlan::Statement(command) if !matches!(command, Command::Execute(_)) => {
                session.change(command, &self.coordinator.node.resources.state).await?;
            }
            plan => {
                let job = self.job(state, plan).await?;
                let is_change = matches!(job.logical, LogicalPlan::Dml(_));
                return Ok(if is_change {
                    Next::Change(job)
                } else {
                    self.defer(job, None, queues)
                });
            }
        }
        Ok(Next::Answer(Answer::Nothing))
    }

    async fn explain(
        &self,
        state: SessionState,
        options: Explain,
        inner: parser::Statement,
    ) -> Result<Next> {
        let job = match inner {
            parser::Statement::CopyTo(_) if !options.analyze => {
                let Planned::Copy { query, target } =
                    tables::plan(&state, &self.caller.access, inner).await?
                else {
                    return Err(Error::failed("a COPY was planned as something else"));
                };
                let write =
                    Some(WriteTo { spec: String::new(), one_writer: target.is_single_file() });
                Job { write, ..self.job(state, query).await? }
            }
            _ => {
                self.query(
                    state,
                    inner,
                    if options.analyze { "EXPLAIN ANALYZE" } else { "EXPLAIN" },
                )
                .await?
            }
        };
        Ok(match options {
            Explain { logical: true, .. } => {
                Next::Answer(Answer::Plan(job.logical.display_indent().to_string()))
            }
            Explain { analyze: true, .. } => self.defer(job, Some(options), true),
            _ => Next::Explain(options, job),
        })
    }

    /// Plans a statement that must be a query, because it is part of `outer`.
    async fn query(
        &self,
        state: SessionState,
        statement: parser::Statement,
        outer: &str,
    ) -> Result<Job> {
        let not_a_query = || Error::invalid(format!("{outer} takes a query"));
        if !matches!(statement, parser::Statement::Statement(_)) {
            return Err(not_a_query());
        }
        let Planned::Plan(plan) = tables::plan(&state, &self.caller.access, statement).await?
        else {
            return Err(not_a_query());
        };
        let job = self.job(state, plan).await?;
        if yields_rows(&job.logical) { Ok(job) } else { Err(not_a_query()) }
    }

    async fn job(&self, state: SessionState, mut plan: LogicalPlan) -> Result<Job> {
        if matches!(plan, LogicalPlan::Statement(Command::Execute(_))) {
            plan = self
                .caller
                .session
                .context
                .execute_logical_plan(plan)
                .await?
                .into_unoptimized_plan();
        }
        let plan = parameters::bind(plan, &self.parameters)?;
        let (logical, overrides) = (state.optimize(&plan)?, self.caller.session.overrides());
        Ok(Job { state, logical, overrides, write: None })
    }

    fn defer(&self, job: Job, analyze: Option<Explain>, queues: bool) -> Next {
        let (query, job) = (Attended(self.begin(queues)), Arc::new(job));
        let forecast = self.coordinator.forecast(&job);
        Next::Answer(Answer::Query(Deferred { query, job, forecast, analyze, queues }))
    }
}
