//! Tests of tables on real files, in one process. Plans over files pass through their wire form.

mod access;
mod copy;
mod files;
mod names;
mod s3;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, TableReference};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::physical_plan::{ExecutionPlan, collect, execute_stream};
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion::sql::parser::DFParser;
use datafusion_proto::bytes::{physical_plan_from_bytes, physical_plan_to_bytes};
use flightx_planner::task::naming_files;
use tempfile::TempDir;

use super::*;

/// A folder and a session. In SQL, `$` stands for the folder.
struct Lake {
    folder: TempDir,
    context: SessionContext,
    access: Access,
}

fn session() -> SessionContext {
    let runtime = RuntimeEnvBuilder::new().with_object_store_registry(object_stores());
    let config = configure(SessionConfig::new().with_target_partitions(2));
    SessionContext::new_with_config_rt(config, runtime.build_arc().unwrap())
}

impl Lake {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), context: session(), access: Access::unrestricted() }
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(relative)
    }

    fn location(&self, relative: &str) -> String {
        self.path(relative).to_str().unwrap().to_owned()
    }

    fn put_bytes(&self, relative: &str, bytes: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    /// Writes the result of `query`, as plain DataFusion gives it, to a Parquet file.
    async fn put(&self, relative: &str, query: &str) {
        let frame = self.context.sql(query).await.unwrap();
        let schema = Arc::clone(frame.schema().inner());
        let batches = frame.collect().await.unwrap();
        let schema = batches.first().map_or(schema, RecordBatch::schema);
        let mut writer = ArrowWriter::try_new(Vec::new(), schema, None).unwrap();
        batches.iter().for_each(|batch| writer.write(batch).unwrap());
        self.put_bytes(relative, writer.into_inner().unwrap());
    }

    async fn table(&self, name: &str, relative: &str) {
        let (state, location) = (self.context.state(), self.location(relative));
        let table = open(&state, &self.access, name, &location).await.unwrap();
        let name = TableReference::bare(name);
        self.context.register_table(name, table).unwrap();
    }

    async fn plan(
        &self,
        state: &datafusion::execution::SessionState,
        sql: &str,
    ) -> Result<Planned> {
        let sql = sql.replace("$/", &self.location(""));
        let statement = DFParser::parse_sql(&sql)?.remove(0).unwrap();
        plan(state, &self.access, statement).await
    }

    async fn physical(&self, sql: &str) -> Arc<dyn ExecutionPlan> {
        let state = self.context.state();
        let Planned::Plan(logical) = self.plan(&state, sql).await.unwrap() else {
            panic!("{sql} is no query");
        };
        state.create_physical_plan(&logical).await.unwrap()
    }

    /// The result as `name,name|value,value|...`.
    async fn run(&self, sql: &str) -> Result<String> {
        let state = self.context.state();
        let logical = match self.plan(&state, sql).await? {
            Planned::Plan(logical) => logical,
            Planned::Done => return Ok(String::new()),
            Planned::Copy { query, target } => {
                let spec = target.begin(&state).await?;
                let copy = async {
                    let plan = state.create_physical_plan(&query).await?;
                    let rows = execute_stream(plan, state.task_ctx())?;
                    let files = write(&spec, 0, state.task_ctx(), rows).await?;
                    target.commit(&state, &spec, files).await
                };
                let rows = copy.await;
                if rows.is_err() {
                    target.abort(&state, &spec).await;
                }
                return Ok(rows?.to_string());
            }
        };
        let frame = self.context.execute_logical_plan(logical).await?;
        let mut plan = state.create_physical_plan(frame.logical_plan()).await?;
        let names = plan.schema().fields().iter().map(|f| f.name().clone()).collect::<Vec<_>>();
        let mut context = state.task_ctx();
        if !scans(&plan).is_empty() && !sql.contains("RECURSIVE") {
            context = session().task_ctx();
            plan = physical_plan_from_bytes(&physical_plan_to_bytes(plan)?, &context)?;
        }
        let plan = plan.transform_up(|node| Ok(Transformed::yes(naming_files(&node))))?;
        let mut lines = vec![names.join(",")];
        for batch in collect(plan.data, context).await? {
            let options = FormatOptions::new().with_null("NULL");
            let columns = batch.columns().iter();
            let columns = columns.map(|column| ArrayFormatter::try_new(column, &options).unwrap());
            let columns: Vec<_> = columns.collect();
            for row in 0..batch.num_rows() {
                let values = columns.iter().map(|column| column.value(row).to_string());
                lines.push(values.collect::<Vec<_>>().join(","));
            }
        }
        Ok(lines.join("|"))
    }

    /// Runs each statement, and reports all whose result, or error after a `!`, is not as given.
    /// An error need only contain each piece between `...`.
    async fn check(&self, cases: &[(&str, &str)]) {
        let mut wrong = Vec::new();
        for (sql, expected) in cases {
            let result = self.run(sql).await;
            let is_right = match (&result, expected.strip_prefix('!')) {
                (Ok(rows), None) => rows == expected,
                (Err(error), Some(pieces)) => {
                    let error = error.to_string().replace(&self.location(""), "$/");
                    pieces.split("...").all(|piece| error.contains(piece))
                }
                _ => false,
            };
            if !is_right {
                let result = result.map_err(|error| error.to_string());
                wrong.push(format!("{sql}\n  expected {expected}\n  got {result:?}"));
            }
        }
        assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
    }

    /// The files below a folder, hidden ones too.
    fn files(&self, relative: &str) -> Vec<String> {
        let mut files = Vec::new();
        for child in fs::read_dir(self.path(relative)).into_iter().flatten() {
            let name = child.unwrap().file_name().into_string().unwrap();
            let below = format!("{relative}/{name}");
            match self.path(&below).is_dir() {
                true => files.extend(self.files(&below)),
                false => files.push(below),
            }
        }
        files.sort();
        files
    }
}

fn scan(node: &Arc<dyn ExecutionPlan>) -> Option<FileScanConfig> {
    let source = node.downcast_ref::<DataSourceExec>()?.data_source();
    source.downcast_ref::<FileScanConfig>().cloned()
}

fn scans(plan: &Arc<dyn ExecutionPlan>) -> Vec<FileScanConfig> {
    let below = plan.children().into_iter().flat_map(scans);
    scan(plan).into_iter().chain(below).collect()
}
