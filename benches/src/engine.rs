//! A DataFusion session as a contender that `run.py` drives over pipes. The crate in `peer/`
//! compiles this file too, against its own DataFusion.
//!
//! Each line of standard input is a statement. Its answer is a line `BYTES TASKS...`, with the
//! tasks of each remote stage, and then that many bytes of Arrow IPC. An error ends the process.

use std::error::Error;
use std::io::{Write, stdin, stdout};
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::{ParquetReadOptions, SessionContext};

/// Makes a table of each folder in `data`, and answers statements until standard input ends.
pub async fn serve(
    context: SessionContext,
    data: &Path,
    tasks_by_stage: fn(&Arc<dyn ExecutionPlan>) -> Vec<usize>,
) -> Result<(), Box<dyn Error>> {
    for entry in data.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if !name.starts_with('.') {
            let folder = format!("{}/", entry.path().display());
            context.register_parquet(name, folder, ParquetReadOptions::default()).await?;
        }
    }
    for sql in stdin().lines() {
        let plan = context.sql(&sql?).await?.create_physical_plan().await?;
        let tasks: Vec<_> = tasks_by_stage(&plan).iter().map(usize::to_string).collect();
        let mut writer = StreamWriter::try_new(Vec::new(), &plan.schema())?;
        for batch in collect(plan, context.task_ctx()).await? {
            writer.write(&batch)?;
        }
        let (bytes, mut out) = (writer.into_inner()?, stdout().lock());
        writeln!(out, "{} {}", bytes.len(), tasks.join(" "))?;
        out.write_all(&bytes)?;
        out.flush()?;
    }
    Ok(())
}
