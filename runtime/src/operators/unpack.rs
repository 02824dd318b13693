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
use flightx_planner::plan::{OperatorStats, Plan, Runner, Step, nullable, with_unpacked};
use futures::{StreamExt, TryStreamExt, stream};

/// About so much is unpacked at a time. It then usually fits a page as it is, and always a column of text, which
/// holds at most 2 GiB.
const PIECE_BYTES: u64 = 600 << 10;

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
        let unpacked = flightx_functions::unpack(batch.column(0), &self.types)?;
        let unpacked = self.places.iter().copied().zip(unpacked).collect();
        let columns = with_unpacked(batch.columns(), unpacked);
        self.rows.fetch_add(batch.num_rows() as u64, Relaxed);
        Ok(conform(&columns, batch.num_rows(), &self.schema)?)
    }
}

fn pieces(batch: RecordBatch) -> Vec<RecordBatch> {
    let Some(packed) = batch.column(0).as_binary_opt::<i64>() else { return vec![batch] };
    let (starts, end) = packed.offsets().split_at(batch.num_rows());
    let before = |start: &i64| start.abs_diff(packed.offsets()[0]);
    let bytes = before(&end[0]).max(1);
    let piece_bytes = bytes.div_ceil(bytes.div_ceil(PIECE_BYTES));
    let mut pieces = Vec::new();
    let mut first = 0;
    while first < starts.len() {
        let end = before(&starts[first]) + piece_bytes;
        let rows = starts[first..].partition_point(|start| before(start) < end);
        pieces.push(batch.slice(first, rows));
        first += rows;
    }
    pieces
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
