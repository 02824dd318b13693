//! Gives the rows of a SHUFFLE their columns back, once they are in their places.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_exchange::internal::conform;
use flightx_planner::plan::{OperatorStats, Plan, Runner, Step, nullable};
use futures::{StreamExt, TryStreamExt, stream};

/// Long rows are unpacked a few at a time, since a column of text holds at most 2 GiB.
const PIECE_BYTES: i64 = 4 << 20;

#[derive(Debug)]
pub(crate) struct Unpack {
    input: Plan,
    schema: SchemaRef,
    places: Vec<usize>,
    types: Vec<DataType>,
    rows: AtomicU64,
}

impl Unpack {
    pub fn new(step: &Step, places: &[usize]) -> Result<Self> {
        let schema = nullable(&step.schema());
        let packed = schema.project(places)?;
        Ok(Self {
            input: Arc::clone(step.input()?),
            schema,
            places: places.to_vec(),
            types: packed.fields().iter().map(|field| field.data_type().clone()).collect(),
            rows: AtomicU64::new(0),
        })
    }

    fn unpack(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut columns = batch.columns().to_vec();
        let unpacked = flightx_functions::unpack(&columns.remove(0), &self.types)?;
        for (place, column) in self.places.iter().zip(unpacked) {
            columns.insert(*place, column);
        }
        self.rows.fetch_add(batch.num_rows() as u64, Relaxed);
        Ok(conform(&columns, batch.num_rows(), &self.schema)?)
    }
}

fn pieces(batch: RecordBatch) -> Vec<RecordBatch> {
    let Some(packed) = batch.column(0).as_binary_opt::<i64>() else { return vec![batch] };
    let starts = &packed.offsets()[..batch.num_rows()];
    let mut first = 0;
    let piece = |starts: &[i64]| (batch.slice(first, starts.len()), first += starts.len()).0;
    starts.chunk_by(|a, b| a / PIECE_BYTES == b / PIECE_BYTES).map(piece).collect()
}

impl Runner for Unpack {
    fn open(
        self: Arc<Self>,
        driver: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let schema = Arc::clone(&self.schema);
        let batches = self.input.execute(driver, context)?;
        let pieces = batches.map_ok(|batch| stream::iter(pieces(batch)).map(Ok)).try_flatten();
        let rows = pieces.map(move |piece: Result<_>| self.unpack(&piece?));
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, rows)))
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats { rows: self.rows.load(Relaxed), ..OperatorStats::default() }
    }
}
