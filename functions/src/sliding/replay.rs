//! Lets any aggregate run over a sliding window frame.
//!
//! DataFusion needs an accumulator that can take rows back out. This one keeps the rows of the frame,
//! and plays them into a fresh accumulator for each result. That costs the frame's length per row.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::ArrayRef;
use datafusion::common::{Result, ScalarValue, internal_err};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::{Accumulator, AggregateUDF};
use datafusion::physical_expr::aggregate::{AggregateExprBuilder, AggregateFunctionExpr};

#[derive(Debug)]
pub(crate) struct Replay {
    aggregate: AggregateFunctionExpr,
    /// The arguments of the frame's rows, oldest first, in the runs that they came in.
    runs: VecDeque<Vec<ArrayRef>>,
}

impl Replay {
    pub fn boxed(
        function: Arc<AggregateUDF>,
        args: &AccumulatorArgs,
    ) -> Result<Box<dyn Accumulator>> {
        let aggregate = bind(function, args)?;
        Ok(Box::new(Self { aggregate, runs: VecDeque::new() }))
    }
}

/// The call of `function` that `args` describe, from which to make fresh accumulators.
pub(super) fn bind(
    function: Arc<AggregateUDF>,
    args: &AccumulatorArgs,
) -> Result<AggregateFunctionExpr> {
    AggregateExprBuilder::new(function, args.exprs.to_vec())
        .schema(Arc::new(args.schema.clone()))
        .alias(args.name)
        .with_distinct(args.is_distinct)
        .with_ignore_nulls(args.ignore_nulls)
        .build()
}

impl Accumulator for Replay {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.runs.push_back(arguments.to_vec());
        Ok(())
    }

    /// Rows leave a frame in the order that they entered it.
    fn retract_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        let mut leaving = arguments[0].len();
        while leaving > 0
            && let Some(run) = self.runs.pop_front()
        {
            let rows = run[0].len();
            if rows > leaving {
                let rest = run.iter().map(|column| column.slice(leaving, rows - leaving));
                self.runs.push_front(rest.collect());
            }
            leaving = leaving.saturating_sub(rows);
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        crate::Scope::check()?;
        let mut accumulator = self.aggregate.create_accumulator()?;
        for run in &self.runs {
            accumulator.update_batch(run)?;
        }
        accumulator.evaluate()
    }

    /// The rows themselves are slices of what the window operator holds.
    fn size(&self) -> usize {
        size_of_val(self) + self.runs.capacity() * size_of::<Vec<ArrayRef>>()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        internal_err!("a window frame has no partial state")
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        internal_err!("a window frame has no partial state")
    }
}
