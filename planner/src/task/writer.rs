//! `TableWriter` at run time. The host writes the files.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, StringArray};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;

use super::{Host, OperatorStats, Runner};
use crate::Plan;
use crate::step::{Step, partitions};

#[derive(Debug)]
pub(super) struct Files {
    host: Arc<dyn Host>,
    input: Plan,
    schema: SchemaRef,
    spec: String,
}

impl Files {
    pub fn new(host: Arc<dyn Host>, step: &Step, spec: &str) -> Result<Self> {
        Ok(Self {
            host,
            input: Arc::clone(step.input()?),
            schema: step.schema(),
            spec: spec.to_owned(),
        })
    }
}

impl Runner for Files {
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let writer = self.host.task() * partitions(&self.input) + partition;
        let rows = self.input.execute(partition, Arc::clone(&context))?;
        let (written, schema) =
            (self.host.write(&self.spec, writer, context, rows), Arc::clone(&self.schema));
        let row = futures::stream::once(async move {
            Ok(RecordBatch::try_new(
                schema,
                vec![Arc::new(StringArray::from(vec![written.await?]))],
            )?)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), row)))
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats { unmetered: true, ..OperatorStats::default() }
    }
}
