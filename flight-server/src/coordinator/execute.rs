//! Carries out one statement, or tells what it would yield.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::common::ScalarValue;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{
    CreateMemoryTable, DdlStatement, LogicalPlan, LogicalPlanBuilder, Statement as Command,
};
use datafusion::sql::parser;
use flightx_exchange::internal::plain_schema;
use flightx_planner::fragment::WriteTo;

use super::answer::{self, Answer, Attended, Deferred};
use super::job::{Job, Sink, nullable};
use super::queries::Query;
use super::{Coordinator, Session, listings};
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
                let report = attempt.report();
                Ok(Answer::Plan(answer::render(report, || serde_json::json!(report), options)))
            }
            Next::CreateExchange(spec, job) => {
                let job = Arc::new(job);
                let attempt = self.plan_attempt(&job).await?;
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
            Ok((fixed.or(rows).unwrap_or(nothing), parameter_schema(&plan)?))
        });
        described.await
    }
}

fn yields_rows(plan: &LogicalPlan) -> bool {
    !matches!(plan, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Statement(_))
}

/// A parameter whose type cannot be told is announced as text, and takes a value of any type.
fn parameter_schema(plan: &LogicalPlan) -> Result<Schema> {
    let mut types: Vec<_> = plan.get_parameter_types()?.into_iter().collect();
    types.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
    let fields = types
        .into_iter()
        .map(|(name, known)| Field::new(name, known.unwrap_or(DataType::Utf8), true));
    Ok(Schema::clone(&plain_schema(&Schema::new(fields.collect::<Vec<_>>()))))
}

impl Request {
    fn begin(&self, listed: bool) -> Arc<Query> {
        self.coordinator.queries.begin(&self.sql, self.began, listed)
    }

    async fn plan(&self) -> Result<Next> {
        let (coordinator, state) = (&self.coordinator, self.caller.session.context.state());
        let answer = match statement::parse(&self.sql, state.config_options())? {
            Statement::Show(listing) => Answer::Rows(coordinator.listing(listing)?),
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
            LogicalPlan::Ddl(ddl) => {
                let name = ddl.name().to_owned();
                let left = session.context.execute_logical_plan(LogicalPlan::Ddl(ddl)).await?;
                if matches!(left.logical_plan(), LogicalPlan::Ddl(_)) {
                    return Err(Error::invalid(format!("{name} is not supported")));
                }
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
        let (wanted, given) = (plan.get_parameter_names()?.len(), self.parameters.len());
        if wanted != given {
            return Err(Error::invalid(format!(
                "the statement has {wanted} parameters, and {given} were bound"
            )));
        } else if given > 0 {
            plan = plan.with_param_values(self.parameters.clone())?;
        }
        let (logical, overrides) = (state.optimize(&plan)?, self.caller.session.overrides());
        Ok(Job { state, logical, overrides, write: None })
    }

    fn defer(&self, job: Job, analyze: Option<Explain>, queues: bool) -> Next {
        let (query, job) = (Attended(self.begin(queues)), Arc::new(job));
        Next::Answer(Answer::Query(Deferred { query, job, analyze, queues }))
    }

    /// Runs `work` as a query in a task of its own, which can clean up after a client that left.
    async fn attend<F: Future<Output = Result<Answer>> + Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(Arc<Self>, Arc<Query>) -> F,
    ) -> Result<Answer> {
        let attended = Attended(self.begin(true));
        let (query, work) =
            (Arc::clone(&attended.0), work(Arc::clone(&self), Arc::clone(&attended.0)));
        let ended = async move {
            let outcome = work.await;
            query.end(outcome.as_ref().map(drop));
            outcome
        };
        self.coordinator.node.resources.on_io(ended).await
    }

    async fn collect(
        &self,
        query: &Query,
        job: Job,
        name: &str,
    ) -> Result<(Vec<RecordBatch>, MemoryReservation)> {
        let sink = Sink::memory(&job.state, name);
        self.coordinator.run(query, &Arc::new(job), &sink, true).await?;
        sink.into_batches().ok_or_else(|| Error::failed("the rows were not kept"))
    }

    async fn change(&self, query: &Query, job: Job) -> Result<Answer> {
        let (counts, _memory) = self.collect(query, job, "the count of rows").await?;
        let counts = counts
            .iter()
            .filter_map(|page| page.columns().first()?.as_primitive_opt::<UInt64Type>());
        Ok(Answer::Count(counts.flatten().flatten().sum()))
    }

    async fn copy(&self, query: &Query, mut job: Job, target: CopyTarget) -> Result<Answer> {
        let garbled = |cause| Error::failed(format!("a COPY is garbled: {cause}"));
        let state = job.state.clone();
        let spec = query.unless_aborted(async { Ok(target.begin(&state).await?) }).await?;
        let text = serde_json::to_string(&spec).map_err(garbled)?;
        job.write = Some(WriteTo { spec: text, one_writer: target.is_single_file() });
        let committed = async {
            let (pages, _memory) = self.collect(query, job, "the list of files").await?;
            let mut files = Vec::new();
            for text in pages.iter().flat_map(|page| page.column(0).as_string::<i32>()).flatten() {
                files.extend(
                    serde_json::from_str::<Vec<tables::WrittenFile>>(text).map_err(garbled)?,
                );
            }
            Ok(Answer::Count(target.commit(&state, &spec, files).await?))
        };
        let outcome = committed.await;
        if outcome.is_err() {
            target.abort(&state, &spec).await;
        }
        outcome
    }

    /// The rows come from the cluster like any query's, and stay in the coordinator's memory.
    async fn create_table(
        &self,
        query: &Query,
        mut create: CreateMemoryTable,
        job: Job,
    ) -> Result<Answer> {
        let (context, name) = (&self.caller.session.context, create.name.clone());
        if context.table_exist(name.clone())? && !create.or_replace {
            let exists = Error::conflict(format!("the table '{name}' already exists"));
            return if create.if_not_exists { Ok(Answer::Nothing) } else { Err(exists) };
        }
        let schema = Arc::clone(job.logical.schema().inner());
        let (pages, memory) = self.collect(query, job, &format!("the table '{name}'")).await?;
        let typed = |page: &RecordBatch| {
            let columns = page.columns().iter().zip(schema.fields());
            let columns = columns.map(|(column, field)| cast(column, field.data_type()));
            RecordBatch::try_new(Arc::clone(&schema), columns.collect::<Result<_, _>>()?)
        };
        let rows = MemTable::try_new(
            Arc::clone(&schema),
            vec![pages.iter().map(typed).collect::<Result<_, _>>()?],
        )?;
        create.input = LogicalPlanBuilder::scan("rows", provider_as_source(Arc::new(rows)), None)?
            .build()?
            .into();
        context
            .execute_logical_plan(LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)))
            .await?;
        let table = Arc::downgrade(&context.table_provider(name).await?);
        self.coordinator.table_memory.lock().push((table, memory));
        Ok(Answer::Nothing)
    }
}
