//! COPY's last operator: each driver writes its rows to hidden files, and then yields a row for each.
//!
//! Those rows reach the coordinator like any result, and it commits the files.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_planner::plan::{OperatorStats, Plan, Runner, Step, partitions};
use flightx_tables::copy::{self, WriteSpec, WriterId, WrittenFile};

use crate::resources::TaskResources;

#[derive(Debug)]
pub(crate) struct TableWriter {
    resources: Arc<TaskResources>,
    input: Plan,
    schema: SchemaRef,
    spec: WriteSpec,
}

impl TableWriter {
    pub fn new(resources: &Arc<TaskResources>, step: &Step, spec: &WriteSpec) -> Result<Self> {
        Ok(Self {
            resources: Arc::clone(resources),
            input: Arc::clone(step.input()?),
            schema: step.schema(),
            spec: spec.clone(),
        })
    }
}

impl Runner for TableWriter {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let setup = &self.resources.setup;
        let number = setup.index * partitions(&self.input) + partition;
        let writer = WriterId { number, attempt: setup.attempt.clone() };
        let rows = self.input.execute(partition, Arc::clone(&context))?;
        let schema = Arc::clone(&self.schema);
        let report = futures::stream::once(async move {
            let files = copy::write(&self.spec, writer, context, rows).await?;
            let column = WrittenFile::to_column(&files);
            Ok(RecordBatch::try_new(Arc::clone(&self.schema), vec![column])?)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, report)))
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats { unmetered: true, ..OperatorStats::default() }
    }
}
