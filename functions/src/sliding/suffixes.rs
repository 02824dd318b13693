//! Slides an aggregate with a small state, without subtracting and at a constant cost per row.
//!
//! The frame is in two parts. The newer rows are in one accumulator. Each older row has the state of
//! the aggregate from it to the end of its part, and leaves by dropping that state. When no older rows
//! remain, the newer ones become the older. A result merges the states of the two parts.

use arrow::array::ArrayRef;
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::Accumulator;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

#[derive(Debug)]
pub(super) struct Suffixes {
    aggregate: AggregateFunctionExpr,
    /// The state of the oldest row is last.
    older: Vec<Vec<ScalarValue>>,
    newer: Box<dyn Accumulator>,
    /// The arguments that `newer` has taken, in the runs that they came in.
    newer_runs: Vec<Vec<ArrayRef>>,
}

impl Suffixes {
    pub fn new(aggregate: AggregateFunctionExpr) -> Result<Self> {
        let newer = aggregate.create_accumulator()?;
        Ok(Self { aggregate, older: Vec::new(), newer, newer_runs: Vec::new() })
    }

    fn make_newer_rows_older(&mut self) -> Result<()> {
        let mut suffix = self.aggregate.create_accumulator()?;
        while let Some(run) = self.newer_runs.pop() {
            for index in (0..row_count(&run)).rev() {
                let row: Vec<_> = run.iter().map(|column| column.slice(index, 1)).collect();
                suffix.update_batch(&row)?;
                self.older.push(suffix.state()?);
            }
        }
        self.newer = self.aggregate.create_accumulator()?;
        Ok(())
    }
}

fn row_count(arguments: &[ArrayRef]) -> usize {
    arguments.first().map_or(0, |column| column.len())
}

fn merge(accumulator: &mut dyn Accumulator, state: &[ScalarValue]) -> Result<()> {
    let columns = state.iter().map(ScalarValue::to_array).collect::<Result<Vec<_>>>()?;
    accumulator.merge_batch(&columns)
}

impl Accumulator for Suffixes {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.newer_runs.push(arguments.to_vec());
        self.newer.update_batch(arguments)
    }

    /// Rows leave a frame in the order that they entered it.
    fn retract_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        for _ in 0..row_count(arguments) {
            if self.older.is_empty() {
                self.make_newer_rows_older()?;
            }
            self.older.pop();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let Some(older) = self.older.last() else { return self.newer.evaluate() };
        let mut frame = self.aggregate.create_accumulator()?;
        merge(frame.as_mut(), older)?;
        merge(frame.as_mut(), &self.newer.state()?)?;
        frame.evaluate()
    }

    /// The runs themselves are slices of what the window operator holds.
    fn size(&self) -> usize {
        let state_size = self.older.last().map_or(0, ScalarValue::size_of_vec);
        let runs_size = self.newer_runs.capacity() * size_of::<Vec<ArrayRef>>();
        size_of_val(self) + self.older.len() * state_size + runs_size
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        internal_err!("a window frame has no partial state")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        internal_err!("a window frame has no partial state")
    }
}
