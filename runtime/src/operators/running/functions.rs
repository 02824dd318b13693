//! The functions of a running window, each with what it has seen of the current partition.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, RecordBatch, UInt64Array,
};
use datafusion::arrow::compute::sum;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, Schema};
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::logical_expr::{WindowFrameBound, WindowFrameUnits};
use datafusion::physical_expr::window::{PlainAggregateWindowExpr, StandardWindowExpr, WindowExpr};
use datafusion::physical_plan::windows::WindowUDFExpr;
use flightx_planner::plan::Expr;

use super::Mark;
use crate::compat::has_filter;

const DECIMAL_LIMIT: u128 = 10_u128.pow(38);

#[derive(Clone, Debug)]
pub(super) enum Function {
    RowNumber(u64),
    Rank { rows: u64, rank: u64 },
    DenseRank(u64),
    Aggregate { argument: Expr, sees_peers: bool, total: Total },
}

#[derive(Clone, Debug)]
pub(super) enum Total {
    Count(i64),
    Integers(Option<i128>),
    Decimals(Option<i128>, DataType),
    Floats(Option<f64>),
}

impl Function {
    pub fn of(written: &dyn WindowExpr, input: &Schema) -> Option<Self> {
        if let Some(standard) = written.as_any().downcast_ref::<StandardWindowExpr>() {
            let call =
                standard.get_standard_func_expr().as_any().downcast_ref::<WindowUDFExpr>()?;
            return match call.fun().name() {
                "row_number" => Some(Self::RowNumber(0)),
                "rank" => Some(Self::Rank { rows: 0, rank: 0 }),
                "dense_rank" => Some(Self::DenseRank(0)),
                _ => None,
            };
        }
        let call =
            written.as_any().downcast_ref::<PlainAggregateWindowExpr>()?.get_aggregate_expr();
        let frame = written.get_window_frame();
        let is_so_far =
            frame.start_bound.is_unbounded() && frame.end_bound == WindowFrameBound::CurrentRow;
        if !is_so_far || call.is_distinct() || has_filter(written) {
            return None;
        }
        let [argument] = <[Expr; 1]>::try_from(call.expressions()).ok()?;
        let result = call.field().data_type().clone();
        let total = match (call.fun().name(), argument.data_type(input).ok()?, &result) {
            ("count", _, DataType::Int64) => Total::Count(0),
            ("sum", DataType::Int64, DataType::Int64) => Total::Integers(None),
            ("sum", DataType::Float64, DataType::Float64) => Total::Floats(None),
            ("sum", DataType::Decimal128(..), DataType::Decimal128(..)) => {
                Total::Decimals(None, result)
            }
            _ => return None,
        };
        Some(Self::Aggregate { argument, sees_peers: frame.units != WindowFrameUnits::Rows, total })
    }

    /// Whether a row's value includes the later rows that sort equal to it.
    pub fn sees_peers(&self) -> bool {
        matches!(self, Self::Aggregate { sees_peers: true, .. })
    }

    /// For the next rows, which must end with their last peer if the function sees those.
    pub fn values(&mut self, rows: &RecordBatch, marks: &[Mark]) -> Result<ArrayRef> {
        if let Self::Aggregate { argument, sees_peers, total } = self {
            let values = argument.evaluate(rows)?.into_array(rows.num_rows())?;
            return total.so_far(&values, Steps { marks, by_peers: *sees_peers });
        }
        Ok(Arc::new(UInt64Array::from_iter_values(marks.iter().map(|mark| self.number(*mark)))))
    }

    fn number(&mut self, mark: Mark) -> u64 {
        let counted = |count: &mut u64, is_new: bool| {
            *count = if mark == Mark::Partition { 1 } else { *count + u64::from(is_new) };
            *count
        };
        match self {
            Self::RowNumber(rows) => counted(rows, true),
            Self::DenseRank(groups) => counted(groups, mark == Mark::Peers),
            Self::Rank { rows, rank } => {
                let number = counted(rows, true);
                if mark != Mark::Nothing {
                    *rank = number;
                }
                *rank
            }
            Self::Aggregate { .. } => 0,
        }
    }
}

/// The rows in the portions that are added at once: one by one, or each with its peers.
struct Steps<'a> {
    marks: &'a [Mark],
    by_peers: bool,
}

impl Steps<'_> {
    /// The total at each row. `None` if `add` fails.
    fn totals<T: Copy + Default>(
        &self,
        total: &mut T,
        add: impl Fn(T, Range<usize>) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut totals = Vec::with_capacity(self.marks.len());
        for step in self.marks.chunk_by(|_, next| self.by_peers && *next == Mark::Nothing) {
            let before = if step[0] == Mark::Partition { T::default() } else { *total };
            let end = totals.len() + step.len();
            *total = add(before, totals.len()..end)?;
            totals.resize(end, *total);
        }
        Some(totals)
    }

    /// Exact sums, each of which must be one that `fits`.
    fn sums(
        &self,
        total: &mut Option<i128>,
        value: impl Fn(usize) -> Option<i128>,
        fits: impl Fn(i128) -> bool,
    ) -> Option<Vec<Option<i128>>> {
        self.totals(total, |before, rows| {
            let add = |sum: Option<i128>, value| sum.unwrap_or(0).checked_add(value).map(Some);
            rows.filter_map(&value).try_fold(before, add).filter(|sum| sum.is_none_or(&fits))
        })
    }
}

impl Total {
    fn so_far(&mut self, values: &ArrayRef, steps: Steps) -> Result<ArrayRef> {
        let nulls = values.logical_nulls();
        let is_valid = |row: usize| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
        let mut result_type = DataType::Int64;
        let totals: Option<ArrayRef> = match self {
            Self::Count(count) => {
                let add = |before, rows: Range<usize>| {
                    Some(before + rows.filter(|row| is_valid(*row)).count() as i64)
                };
                steps.totals(count, add).map(|counts| Arc::new(Int64Array::from(counts)) as _)
            }
            Self::Integers(total) => {
                let values = values.as_primitive::<Int64Type>();
                let value = |row| is_valid(row).then(|| values.value(row).into());
                let sums = steps.sums(total, value, |sum| i64::try_from(sum).is_ok());
                let narrow = |sum: Option<i128>| sum.map(|sum| sum as i64);
                sums.map(|sums| Arc::new(Int64Array::from_iter(sums.into_iter().map(narrow))) as _)
            }
            Self::Decimals(total, kind) => {
                result_type = kind.clone();
                let values = values.as_primitive::<Decimal128Type>();
                let value = |row| is_valid(row).then(|| values.value(row));
                let sums = steps.sums(total, value, |sum| sum.unsigned_abs() < DECIMAL_LIMIT);
                sums.map(|it| Arc::new(Decimal128Array::from(it).with_data_type(kind.clone())) as _)
            }
            Self::Floats(total) => {
                let values = values.as_primitive::<Float64Type>();
                // Peers are added up first, as DataFusion does, so that the last digits are the same.
                let add = |before: Option<f64>, rows: Range<usize>| {
                    let step = match rows.len() {
                        1 => is_valid(rows.start).then(|| values.value(rows.start)),
                        several => sum(&values.slice(rows.start, several)),
                    };
                    Some(step.map(|step| before.unwrap_or(0.0) + step).or(before))
                };
                steps.totals(total, add).map(|sums| Arc::new(Float64Array::from(sums)) as _)
            }
        };
        totals.ok_or_else(|| {
            exec_datafusion_err!(
                "overflow: a sum does not fit {result_type}; cast its values to DOUBLE"
            )
        })
    }
}
