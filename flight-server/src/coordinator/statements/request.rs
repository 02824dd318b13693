//! Parses and plans one statement, and says what is left to do.
//!
//! All of this runs on a thread of its own, since planning can take long and cannot give way.

use std::sync::Arc;
use std::time::Instant;

use datafusion::common::ScalarValue;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    CreateMemoryTable, DdlStatement, LogicalPlan, Statement as Command,
};
use flightx_sql::{ExchangeSpec, Explain, Planned, Statement, Syntax};
use flightx_tables::copy::CopyTarget;

use super::answer::{AbortOnDrop, Answer, PendingQuery};
use super::{Caller, Statements, parameters};
use crate::coordinator::history::Query;
use crate::coordinator::scheduler::{Admission, EarlyPlan, Job};
use crate::{Error, Result};

/// A statement on its way.
pub(super) struct Request {
    pub statements: Arc<Statements>,
    pub caller: Caller,
    pub sql: String,
    pub parameters: Vec<ScalarValue>,
    pub began: Instant,
}

/// What is left to do after planning.
pub(super) enum Next {
    Answer(Answer),
    Explain(Explain, Job),
    Change(Change, Job),
}

/// What a query's rows are for, if not for the client.
pub(super) enum Change {
    /// INSERT, UPDATE or DELETE, whose one row is its count.
    Rows,
    Copy(Box<CopyTarget>),
    CreateTable(Box<CreateMemoryTable>),
    CreateExchange(ExchangeSpec),
}

const DONE: Result<Next> = Ok(Next::Answer(Answer::Nothing));

pub(super) fn yields_rows(plan: &LogicalPlan) -> bool {
    !matches!(plan, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Statement(_))
}

impl Request {
    /// Gives the statement a record in the history.
    pub fn add_to_history(&self, is_listed: bool) -> Arc<Query> {
        self.statements.history.begin(&self.sql, self.began, is_listed)
    }

    pub async fn plan(&self) -> Result<Next> {
        let Statements { exchanges, history, listings, scheduler, .. } = &*self.statements;
        let state = self.caller.session.context.state();
        match flightx_sql::parse(&self.sql, state.config_options())? {
            Statement::Show(listing) => {
                history.settled().await;
                Ok(Next::Answer(Answer::Rows(listings.rows(listing)?)))
            }
            Statement::Kill(id) => {
                history.get(&id)?.kill();
                DONE
            }
            Statement::DropExchange { name, if_exists } => match exchanges.remove(&name) {
                Err(unknown) if !if_exists => Err(unknown),
                Ok(()) | Err(_) => DONE,
            },
            Statement::CreateExchange(spec, query) => {
                scheduler.admission(Admission::check_open)?;
                let Some(query) = query else {
                    return Ok(Next::Answer(Answer::Exchange(exchanges.create(spec, None)?)));
                };
                let job = self.inner_query(state, query, "CREATE EXCHANGE").await?;
                Ok(Next::Change(Change::CreateExchange(spec), job))
            }
            Statement::Explain(options, inner) => self.explain(state, options, inner).await,
            Statement::Catalog(syntax) => self.plan_datafusion(state, syntax, false).await,
            Statement::DataFusion(syntax) => self.plan_datafusion(state, syntax, true).await,
        }
    }

    /// A query that does not queue is not listed either.
    async fn plan_datafusion(
        &self,
        state: SessionState,
        syntax: Syntax,
        queues: bool,
    ) -> Result<Next> {
        let plan = match flightx_sql::plan(&state, &self.caller.access, syntax).await? {
            Planned::Done => return DONE,
            Planned::Copy { query, target } => {
                let job = self.job(state, query).await?;
                return Ok(Next::Change(Change::Copy(target), job));
            }
            Planned::Plan(plan) => plan,
        };
        match plan {
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)) => {
                let job = self.job(state, LogicalPlan::clone(&create.input)).await?;
                Ok(Next::Change(Change::CreateTable(Box::new(create)), job))
            }
            LogicalPlan::Ddl(_) if !plan.get_parameter_names()?.is_empty() => {
                Err(Error::invalid("a view or a definition cannot hold parameters"))
            }
            LogicalPlan::Ddl(definition) => self.define(definition).await,
            LogicalPlan::Statement(Command::TransactionStart(_) | Command::TransactionEnd(_)) => {
                Err(Error::invalid(
                    "flightx has no transactions: each statement takes effect at once",
                ))
            }
            LogicalPlan::Statement(command) if !matches!(command, Command::Execute(_)) => {
                self.caller.session.change(command).await?;
                DONE
            }
            plan => {
                let job = self.job(state, plan).await?;
                Ok(match job.logical {
                    LogicalPlan::Dml(_) => Next::Change(Change::Rows, job),
                    _ => self.pending(job, None, queues),
                })
            }
        }
    }

    /// Creates or drops a view, a schema or the like.
    async fn define(&self, definition: DdlStatement) -> Result<Next> {
        let name = definition.name().to_owned();
        let context = &self.caller.session.context;
        let left = context.execute_logical_plan(LogicalPlan::Ddl(definition)).await?;
        if matches!(left.logical_plan(), LogicalPlan::Ddl(_)) {
            return Err(Error::invalid(format!("{name} is not supported")));
        }
        self.statements.history.settled().await;
        self.statements.catalog.forget_dropped_tables();
        DONE
    }

    async fn explain(&self, state: SessionState, options: Explain, inner: Syntax) -> Result<Next> {
        let job = if options.analyze {
            self.inner_query(state, inner, "EXPLAIN ANALYZE").await?
        } else if inner.is_copy() {
            let planned = flightx_sql::plan(&state, &self.caller.access, inner).await?;
            let Planned::Copy { query, target } = planned else {
                return Err(Error::failed("a COPY was planned as something else"));
            };
            Job { write: Some(target.spec()?), ..self.job(state, query).await? }
        } else {
            self.inner_query(state, inner, "EXPLAIN").await?
        };
        Ok(match options {
            Explain { logical: true, .. } => {
                Next::Answer(Answer::Plan(job.logical.display_indent().to_string()))
            }
            Explain { analyze: true, .. } => self.pending(job, Some(options), true),
            _ => Next::Explain(options, job),
        })
    }

    /// Plans a statement that must be a query, because it is part of `outer`.
    async fn inner_query(&self, state: SessionState, syntax: Syntax, outer: &str) -> Result<Job> {
        let not_a_query = || Error::invalid(format!("{outer} takes a query"));
        if !syntax.may_be_query() {
            return Err(not_a_query());
        }
        let Planned::Plan(plan) = flightx_sql::plan(&state, &self.caller.access, syntax).await?
        else {
            return Err(not_a_query());
        };
        let job = self.job(state, plan).await?;
        if yields_rows(&job.logical) { Ok(job) } else { Err(not_a_query()) }
    }

    /// Binds the parameters, and optimises.
    async fn job(&self, state: SessionState, mut plan: LogicalPlan) -> Result<Job> {
        let session = &self.caller.session;
        if matches!(plan, LogicalPlan::Statement(Command::Execute(_))) {
            plan = session.context.execute_logical_plan(plan).await?.into_unoptimized_plan();
        }
        let logical = flightx_sql::optimize(&state, &parameters::bind(plan, &self.parameters)?)?;
        Ok(Job { state, logical, changed_settings: session.changed_settings(), write: None })
    }

    fn pending(&self, job: Job, analyze: Option<Explain>, queues: bool) -> Next {
        let Statements { resources, scheduler, .. } = &*self.statements;
        let query = self.add_to_history(queues);
        let job = Arc::new(job);
        Next::Answer(Answer::Query(PendingQuery {
            query: Arc::clone(&query),
            abort: AbortOnDrop::new(&query),
            early_plan: EarlyPlan::start(&job, resources, scheduler.cluster_size()),
            scheduler: Arc::clone(scheduler),
            job,
            analyze,
            queues,
        }))
    }
}
