//! Parses and plans one statement, and says what is left to do.
//!
//! All of this runs on a thread of its own, since planning can take long and cannot give way.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source_as_provider;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{
    CreateMemoryTable, DdlStatement, LogicalPlan, Statement as Command,
};
use datafusion::prelude::SessionContext;
use flightx_planner::fragment::{Serving, Spread, Target};
use flightx_planner::plan::{ResultEndpoints, Retry, Settings};
use flightx_sql::{Explain, Planned, Statement, Syntax};
use flightx_tables::FileTable;
use flightx_tables::copy::CopyTarget;

use super::Statements;
use super::answer::{AbortOnDrop, Answer, PendingQuery};
use super::exchanges::NewExchange;
use super::request::Request;
use crate::coordinator::homes::Placement;
use crate::coordinator::scheduler::{Admission, EarlyPlan, Job};
use crate::{Error, Result};

/// What is left to do after planning.
pub(super) enum Next {
    Answer(Answer),
    Explain(Explain, Job),
    Change(Change, Job),
    /// With the schema that it declares.
    CreateForUploads(Box<NewExchange>, Option<SchemaRef>),
}

/// What a query's rows are for, if not for the client.
pub(super) enum Change {
    /// INSERT, UPDATE or DELETE, whose one row is its count.
    Rows,
    Copy(Box<CopyTarget>),
    CreateTable {
        create: Box<CreateMemoryTable>,
        is_temporary: bool,
    },
    /// With the schema that its readers get.
    CreateExchange(Box<NewExchange>, SchemaRef),
}

const DONE: Result<Next> = Ok(Next::Answer(Answer::Nothing));

pub(super) fn yields_rows(plan: &LogicalPlan) -> bool {
    !matches!(plan, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Statement(_))
}

fn tables_of(plan: &LogicalPlan) -> Result<Vec<Arc<dyn TableProvider>>> {
    let mut tables = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node {
            tables.extend(source_as_provider(&scan.source).ok());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(tables)
}

impl Request {
    pub async fn plan(&self) -> Result<Next> {
        let Statements { exchanges, history, listings, scheduler, .. } = &*self.statements;
        let state = self.caller.session.context.state();
        match flightx_sql::parse(&self.sql, state.config_options())? {
            Statement::Show(listing) => {
                history.settled().await;
                Ok(Next::Answer(Answer::Rows(listings.rows(listing).await?)))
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
                    let new = NewExchange::new(self, state, spec).await?;
                    let declared = new.declared_schema().await?;
                    return Ok(Next::CreateForUploads(Box::new(new), declared));
                };
                let query = self.inner_query(&state, query, "CREATE EXCHANGE").await?;
                let new = NewExchange::new(self, state, spec).await?;
                let (job, schema) = new.plan(query).await?;
                Ok(Next::Change(Change::CreateExchange(Box::new(new), schema), job))
            }
            Statement::ExplainExchange(options, spec, query) => {
                let query = self.inner_query(&state, query, "CREATE EXCHANGE").await?;
                let (job, _) = NewExchange::new(self, state, spec).await?.plan(query).await?;
                Ok(self.explained(job, options))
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
        let is_temporary = syntax.is_temporary();
        let creating = || self.caller.session.for_creating(is_temporary);
        if syntax.is_copy() {
            self.caller.check_may_change("COPY")?;
        } else if syntax.is_done_by_planning() && !is_temporary {
            self.caller.check_may_change("CREATE EXTERNAL TABLE")?;
        }
        let state = if syntax.is_done_by_planning() { creating().state() } else { state };
        let plan = match flightx_sql::plan(&state, &self.caller.access, syntax).await? {
            Planned::Done => return DONE,
            Planned::Copy { query, target } => {
                let job = self.job(state, query).await?;
                return Ok(Next::Change(Change::Copy(target), job));
            }
            Planned::Plan(plan) => plan,
        };
        if let LogicalPlan::Ddl(definition) = &plan
            && self.caller.is_read_only
            && !is_temporary
        {
            return self.drop_temporary(definition.clone()).await;
        }
        match plan {
            LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)) => {
                let job = self.job(state, LogicalPlan::clone(&create.input)).await?;
                Ok(Next::Change(
                    Change::CreateTable { create: Box::new(create), is_temporary },
                    job,
                ))
            }
            LogicalPlan::Ddl(_) if !plan.get_parameter_names()?.is_empty() => {
                Err(Error::invalid("a view or a definition cannot hold parameters"))
            }
            LogicalPlan::Ddl(DdlStatement::CreateView(view)) => {
                let mut own = tables_of(&view.input)?
                    .into_iter()
                    .filter_map(|table| self.caller.session.temporary_name(&table));
                if let Some(name) = own.next().filter(|_| !is_temporary) {
                    return Err(Error::invalid(format!(
                        "a view of the temporary table '{name}' must be temporary too: CREATE TEMP VIEW"
                    )));
                }
                self.define(&creating(), DdlStatement::CreateView(view)).await
            }
            LogicalPlan::Ddl(definition) => {
                self.define(&self.caller.session.context, definition).await
            }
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
                Ok(match &job.logical {
                    LogicalPlan::Dml(change) => {
                        let table = source_as_provider(&change.target)?;
                        if self.caller.session.temporary_name(&table).is_none() {
                            let name = &change.table_name;
                            self.caller.check_may_change(format_args!("a change to '{name}'"))?;
                        }
                        Next::Change(Change::Rows, job)
                    }
                    _ if queues => self.for_client(job),
                    _ => self.pending(job, None, None, false),
                })
            }
        }
    }

    /// The one definition of a read-only caller that does not say TEMP.
    async fn drop_temporary(&self, definition: DdlStatement) -> Result<Next> {
        let session = &self.caller.session;
        let name = match &definition {
            DdlStatement::DropTable(drop) => &drop.name,
            DdlStatement::DropView(drop) => &drop.name,
            _ => return self.caller.check_may_change("this CREATE or DROP").and(DONE),
        };
        // Only among the temporary tables: of two drops at once, the second would find the table that
        // the first had hidden.
        let own = session.only_temporary();
        if !own.table_exist(name.clone())? && session.context.table_exist(name.clone())? {
            self.caller.check_may_change(format_args!("dropping '{name}'"))?;
        }
        self.define(&own, definition).await
    }

    /// Creates or drops a view, a schema or the like.
    async fn define(&self, context: &SessionContext, definition: DdlStatement) -> Result<Next> {
        let name = definition.name().to_owned();
        let left = flightx_sql::apply(context, LogicalPlan::Ddl(definition)).await?;
        if matches!(left, LogicalPlan::Ddl(_)) {
            return Err(Error::invalid(format!("{name} is not supported")));
        }
        self.statements.history.settled().await;
        self.statements.catalog.forget_dropped_tables();
        DONE
    }

    async fn explain(&self, state: SessionState, options: Explain, inner: Syntax) -> Result<Next> {
        if inner.is_copy() && !options.analyze {
            let planned = flightx_sql::plan(&state, &self.caller.access, inner).await?;
            let Planned::Copy { query, target } = planned else {
                return Err(Error::failed("a COPY was planned as something else"));
            };
            let target = Target::Files(Box::new(target.spec()?));
            return Ok(self.explained(Job { target, ..self.job(state, query).await? }, options));
        }
        let outer = if options.analyze { "EXPLAIN ANALYZE" } else { "EXPLAIN" };
        let query = self.inner_query(&state, inner, outer).await?;
        let mut job = self.optimized(state, &query)?;
        self.spread_result(&mut job);
        Ok(self.explained(job, options))
    }

    fn explained(&self, mut job: Job, options: Explain) -> Next {
        if let Target::Homes(serving) = &mut job.target {
            serving.homes.id = None;
        }
        match options {
            Explain { logical: true, .. } => {
                Next::Answer(Answer::Plan(job.logical.display_indent().to_string()))
            }
            Explain { analyze: true, .. } => self.pending(job, Some(options), None, true),
            _ => Next::Explain(options, job),
        }
    }

    /// Plans a statement that must be a query, because it is part of `outer`.
    async fn inner_query(
        &self,
        state: &SessionState,
        syntax: Syntax,
        outer: &str,
    ) -> Result<LogicalPlan> {
        let not_a_query = || Error::invalid(format!("{outer} takes a query"));
        if !syntax.may_be_query() {
            return Err(not_a_query());
        }
        let Planned::Plan(plan) = flightx_sql::plan(state, &self.caller.access, syntax).await?
        else {
            return Err(not_a_query());
        };
        let plan = self.bound(plan).await?;
        if yields_rows(&plan) { Ok(plan) } else { Err(not_a_query()) }
    }

    async fn job(&self, state: SessionState, plan: LogicalPlan) -> Result<Job> {
        self.optimized(state, &self.bound(plan).await?)
    }

    /// With the values of its parameters.
    async fn bound(&self, mut plan: LogicalPlan) -> Result<LogicalPlan> {
        if matches!(plan, LogicalPlan::Statement(Command::Execute(_))) {
            plan = flightx_sql::apply(&self.caller.session.context, plan).await?;
        }
        Ok(flightx_sql::bind_parameters(plan, &self.parameters)?)
    }

    fn optimized(&self, state: SessionState, plan: &LogicalPlan) -> Result<Job> {
        let logical = flightx_sql::optimize(
            &state,
            plan,
            Settings::of(state.config_options()).spreads_always(),
        )?;
        let tables = tables_of(&logical)?;
        self.caller.warn(
            tables.iter().filter_map(|table| table.downcast_ref()).flat_map(FileTable::warnings),
        );
        let changed_settings = self.caller.session.changed_settings();
        Ok(Job { state, logical, changed_settings, target: Target::Coordinator })
    }

    fn for_client(&self, mut job: Job) -> Next {
        let placement = self.spread_result(&mut job);
        self.pending(job, None, placement, true)
    }

    /// Sends the result to the workers, if the session asks for that and the rows have no order.
    fn spread_result(&self, job: &mut Job) -> Option<Placement> {
        let settings = Settings::of(job.state.config_options());
        // The reader of a result cannot resume, so under task retry its one endpoint is the coordinator.
        if settings.result_endpoints.0 == ResultEndpoints::One
            || settings.retry.0 == Retry::Task
            || flightx_sql::is_ordered(&job.logical)
        {
            return None;
        }
        let placement = Placement::on(self.statements.scheduler.active_workers().ok()?, usize::MAX);
        let homes = placement.planned("result", placement.count());
        job.target = Target::Homes(Serving {
            homes,
            spread: Spread::Any,
            order: Vec::new(),
            packed: Vec::new(),
            shown: None,
        });
        Some(placement)
    }

    fn pending(
        &self,
        job: Job,
        analyze: Option<Explain>,
        placement: Option<Placement>,
        queues: bool,
    ) -> Next {
        let Statements { resources, scheduler, .. } = &*self.statements;
        let query = self.add_to_history(queues);
        query.note_offered();
        let job = Arc::new(job);
        Next::Answer(Answer::Query(PendingQuery {
            query: Arc::clone(&query),
            abort: AbortOnDrop::new(&query),
            early_plan: EarlyPlan::start(&job, resources, scheduler.cluster_size()),
            scheduler: Arc::clone(scheduler),
            job,
            analyze,
            placement,
            queues,
        }))
    }
}
