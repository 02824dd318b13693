//! Gives rows to partitions in turn, so that their counts differ by at most one.
//!
//! A driver deals only whole rounds, and holds back the rows beyond. For those it asks the scheduler at
//! its end where the round that all drivers share has got to.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::array::{RecordBatch, UInt16Array};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use flightx_exchange::internal::conform;
use flightx_exchange::kernel::compact;
use flightx_planner::plan::{OperatorStats, Plan, Runner, Step, nullable};
use futures::{TryStreamExt, stream};

use crate::resources::TaskResources;

#[derive(Debug)]
pub(crate) struct Deal {
    resources: Arc<TaskResources>,
    input: Plan,
    schema: SchemaRef,
    partitions: usize,
    rows: AtomicU64,
}

struct Dealer {
    deal: Arc<Deal>,
    /// `None` once it has ended.
    input: Option<SendableRecordBatchStream>,
    waiting: VecDeque<RecordBatch>,
    waiting_rows: usize,
    /// How many of the waiting rows may be dealt now.
    due_rows: usize,
    /// The partition of the next row.
    turn: usize,
}

impl Deal {
    pub fn new(resources: &Arc<TaskResources>, step: &Step, partitions: usize) -> Result<Self> {
        Ok(Self {
            resources: Arc::clone(resources),
            input: Arc::clone(step.input()?),
            schema: nullable(&step.schema()),
            partitions,
            rows: AtomicU64::new(0),
        })
    }
}

impl Dealer {
    async fn next(mut self) -> Result<Option<(RecordBatch, Self)>> {
        while self.due_rows == 0 {
            let Some(input) = &mut self.input else { return Ok(None) };
            if let Some(batch) = input.try_next().await? {
                self.waiting_rows += batch.num_rows();
                self.waiting.push_back(batch);
                self.due_rows = self.waiting_rows - self.waiting_rows % self.deal.partitions;
            } else {
                self.input = None;
                self.due_rows = self.waiting_rows;
                let host = &self.deal.resources.setup.host;
                self.turn = host.take_turns(self.due_rows).await?;
            }
        }
        let Some(batch) = self.waiting.pop_front() else { return Ok(None) };
        let rows = batch.num_rows().min(self.due_rows);
        if rows < batch.num_rows() {
            self.waiting.push_front(compact(&batch.slice(rows, batch.num_rows() - rows))?);
        }
        Ok(Some((self.deal_out(&batch.slice(0, rows))?, self)))
    }

    fn deal_out(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        let partitions = self.deal.partitions;
        let turns = (self.turn..self.turn + rows).map(|turn| (turn % partitions) as u16);
        let mut columns = batch.columns().to_vec();
        columns.push(Arc::new(UInt16Array::from_iter_values(turns)));
        self.turn = (self.turn + rows) % partitions;
        self.due_rows -= rows;
        self.waiting_rows -= rows;
        self.deal.rows.fetch_add(rows as u64, Relaxed);
        Ok(conform(&columns, rows, &self.deal.schema)?)
    }
}

impl Runner for Deal {
    fn open(
        self: Arc<Self>,
        driver: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let input = Some(self.input.execute(driver, context)?);
        let schema = Arc::clone(&self.schema);
        let waiting = VecDeque::new();
        let dealer = Dealer { deal: self, input, waiting, waiting_rows: 0, due_rows: 0, turn: 0 };
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            schema,
            stream::try_unfold(dealer, Dealer::next),
        )))
    }

    fn stats(&self) -> OperatorStats {
        OperatorStats { rows: self.rows.load(Relaxed), ..OperatorStats::default() }
    }
}
