//! Statements that run a query in order to change something: a table, or files.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::UInt64Type;
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::logical_expr::{CreateMemoryTable, DdlStatement, LogicalPlan, LogicalPlanBuilder};
use flightx_planner::fragment::WriteTo;

use super::Request;
use crate::coordinator::answer::{Answer, Attended};
use crate::coordinator::job::{Job, Sink};
use crate::coordinator::queries::Query;
use crate::tables::{self, CopyTarget};
use crate::{Error, Result};

impl Request {
    /// Runs `work` as a query in a task of its own, which can clean up after a client that left.
    pub(super) async fn attend<F: Future<Output = Result<Answer>> + Send + 'static>(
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
        self.coordinator.run(query, &Arc::new(job), None, &sink, true).await?;
        sink.into_batches().ok_or_else(|| Error::failed("the rows were not kept"))
    }

    pub(super) async fn change(&self, query: &Query, job: Job) -> Result<Answer> {
        let (counts, _memory) = self.collect(query, job, "the count of rows").await?;
        let counts = counts
            .iter()
            .filter_map(|page| page.columns().first()?.as_primitive_opt::<UInt64Type>());
        Ok(Answer::Count(counts.flatten().flatten().sum()))
    }

    pub(super) async fn copy(
        &self,
        query: &Query,
        mut job: Job,
        target: CopyTarget,
    ) -> Result<Answer> {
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
    pub(super) async fn create_table(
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
