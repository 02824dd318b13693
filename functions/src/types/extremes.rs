//! `min` and `max` of intervals, by their length. `comparisons` puts them in the place of DataFusion's.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, IntervalMonthDayNano, IntervalMonthDayNanoType};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Signature, Volatility,
};

use super::intervals::{INTERVAL, length};

pub(super) fn interval_min() -> Arc<AggregateUDF> {
    function(End::Shortest)
}

pub(super) fn interval_max() -> Arc<AggregateUDF> {
    function(End::Longest)
}

fn function(end: End) -> Arc<AggregateUDF> {
    let signature = Signature::exact(vec![INTERVAL], Volatility::Immutable);
    Arc::new(AggregateUDF::new_from_impl(Extreme { end, signature }))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum End {
    Shortest,
    Longest,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Extreme {
    end: End,
    signature: Signature,
}

impl AggregateUDFImpl for Extreme {
    fn name(&self) -> &str {
        match self.end {
            End::Shortest => "interval_min",
            End::Longest => "interval_max",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(INTERVAL)
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Candidates { end: self.end, slides: false, counts: BTreeMap::new() }))
    }

    fn create_sliding_accumulator(&self, _: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Candidates { end: self.end, slides: true, counts: BTreeMap::new() }))
    }
}

/// An interval, after a number that is lowest for the best one.
type Ranked = (i128, IntervalMonthDayNano);

/// The intervals that may yet be the result: all of a sliding frame, and otherwise only the best.
#[derive(Debug)]
struct Candidates {
    end: End,
    slides: bool,
    counts: BTreeMap<Ranked, usize>,
}

fn ranked(intervals: &ArrayRef, end: End) -> impl Iterator<Item = Ranked> {
    let intervals = intervals.as_primitive::<IntervalMonthDayNanoType>().iter().flatten();
    intervals.map(move |interval| match end {
        End::Shortest => (length(interval), interval),
        End::Longest => (-length(interval), interval),
    })
}

impl Accumulator for Candidates {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for candidate in ranked(&values[0], self.end) {
            *self.counts.entry(candidate).or_default() += 1;
            if !self.slides && self.counts.len() > 1 {
                self.counts.pop_last();
            }
        }
        Ok(())
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        for candidate in ranked(&values[0], self.end) {
            match self.counts.get_mut(&candidate) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.counts.remove(&candidate)),
            }
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        self.slides
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let best = self.counts.keys().next();
        Ok(ScalarValue::IntervalMonthDayNano(best.map(|(_, interval)| *interval)))
    }

    fn size(&self) -> usize {
        // A node of the tree has room for eleven entries.
        size_of_val(self) + self.counts.len().next_multiple_of(11) * size_of::<(Ranked, usize)>()
    }
}
