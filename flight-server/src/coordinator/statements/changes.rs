//! Statements that run a query in order to change something: a table, files, or a named exchange.
//!
//! Each runs in a task of its own, which can clean up after a client that has left.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::logical_expr::{
    CreateMemoryTable, DdlStatement, LogicalPlan, LogicalPlanBuilder, WriteOp,
};
use flightx_exchange::internal::conform;
use flightx_planner::fragment::Target;
use flightx_planner::plan::nullable;
use flightx_tables::copy::{CopyTarget, WrittenFile};

use super::answer::{AbortOnDrop, Answer};
use super::planning::Change;
use super::request::Request;
use super::{keys, rows};
use crate::coordinator::history::Query;
use crate::coordinator::scheduler::{Collected, Destination, Execution, Job, Policy};
use crate::{Error, Result};

pub(super) async fn carry_out(request: Arc<Request>, change: Change, job: Job) -> Result<Answer> {
    let query = request.add_to_history(true);
    let abort = AbortOnDrop::new(&query);
    let resources = Arc::clone(&request.statements.resources);
    let work = async move {
        let running = Running { request: &request, query: &query };
        let outcome = match change {
            Change::Rows => running.change_rows(job).await,
            Change::Copy(target) => running.copy(&target, job).await,
            Change::CreateTable { create, is_temporary } => {
                running.create_table(*create, is_temporary, job).await
            }
            Change::CreateExchange(new, schema) => {
                new.create_with_query(&request, &query, job, schema).await.map(Answer::Exchange)
            }
        };
        if !matches!(outcome, Ok(Answer::Exchange(_))) {
            query.end(outcome.as_ref().map(drop));
        }
        outcome
    };
    let answer = resources.on_io(work).await?;
    // An exchange's query goes on without the client that made it.
    if let Answer::Exchange(_) = answer {
        abort.disarm();
    }
    Ok(answer)
}

struct Running<'a> {
    request: &'a Request,
    query: &'a Arc<Query>,
}

impl Running<'_> {
    async fn submit(&self, job: Job, policy: Policy) -> Result<Execution> {
        Execution::submit(
            &self.request.statements.scheduler,
            self.query,
            Arc::new(job),
            None,
            policy,
        )
        .await
    }

    /// Runs `job` into the coordinator's memory. `name` says in an error what has grown too large.
    async fn collect(&self, job: Job, name: &str) -> Result<Arc<Collected>> {
        let collected = Collected::new(&job.state, name);
        let policy = Policy { queues: true, may_retry: true };
        self.submit(job, policy).await?.run(Destination::Memory(Arc::clone(&collected))).await?;
        Ok(collected)
    }

    /// The rows of an INSERT come from the cluster like any query's, and go in only once all are there.
    async fn change_rows(&self, mut job: Job) -> Result<Answer> {
        let LogicalPlan::Dml(mut change) = job.logical.clone() else {
            return Err(Error::failed("it is no change"));
        };
        let state = job.state.clone();
        if let WriteOp::Insert(_) = change.op {
            let schema = nullable(change.input.schema().inner());
            job.logical = LogicalPlan::clone(&change.input);
            let collected = self.collect(job, "the INSERT").await?;
            change.input = scan_of(typed_pages(&collected, &schema)?, schema)?;
        }
        let catalog = Arc::clone(&self.request.statements.catalog);
        let undo = self.request.undo.clone();
        let changing = async move { rows::change(&state, &catalog, change, undo.as_deref()).await };
        let changing = self.request.statements.resources.on_own_thread(changing);
        Ok(Answer::Count(self.query.unless_aborted(changing).await?))
    }

    async fn copy(&self, target: &CopyTarget, mut job: Job) -> Result<Answer> {
        let state = job.state.clone();
        let spec = self.query.unless_aborted(async { Ok(target.begin(&state).await?) }).await?;
        job.target = Target::Files(Box::new(spec.clone()));
        let committed = async {
            let pages = self.collect(job, "the list of files").await?.take_pages();
            let files = pages.iter().flat_map(|page| WrittenFile::from_column(page.column(0)));
            let files: Vec<_> = files.collect();
            self.request.caller.warn(target.warning(&files));
            Ok(Answer::Count(target.commit(&state, &spec, files).await?))
        };
        let outcome = committed.await;
        target.sweep(&state, &spec).await;
        outcome
    }

    /// The rows come from the cluster like any query's, and stay in the coordinator's memory.
    async fn create_table(
        &self,
        mut create: CreateMemoryTable,
        is_temporary: bool,
        job: Job,
    ) -> Result<Answer> {
        let context = &self.request.caller.session.for_creating(is_temporary);
        let name = create.name.clone();
        if context.table_exist(name.clone())? && !create.or_replace {
            let exists = Error::conflict(format!("the table '{name}' already exists"));
            return if create.if_not_exists { Ok(Answer::Nothing) } else { Err(exists) };
        }
        let schema = Arc::clone(job.logical.schema().inner());
        let collected = self.collect(job, &format!("the table '{name}'")).await?;
        let pages = typed_pages(&collected, &schema)?;
        keys::check(&create.constraints, &schema, &pages)?;
        create.input = scan_of(pages, schema)?;
        flightx_sql::apply(context, LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)))
            .await?;
        let table = context.table_provider(name).await?;
        self.request.statements.catalog.keep_while_used(&table, collected.take_memory());
        Ok(Answer::Nothing)
    }
}

fn typed_pages(collected: &Collected, schema: &SchemaRef) -> Result<Vec<RecordBatch>> {
    let typed = |page: RecordBatch| conform(page.columns(), page.num_rows(), schema);
    Ok(collected.take_pages().into_iter().map(typed).collect::<Result<_, _>>()?)
}

fn scan_of(pages: Vec<RecordBatch>, schema: SchemaRef) -> Result<Arc<LogicalPlan>> {
    let rows = provider_as_source(Arc::new(MemTable::try_new(schema, vec![pages])?));
    Ok(LogicalPlanBuilder::scan("rows", rows, None)?.build()?.into())
}
