//! The build rows of a range join, sorted so that two binary searches find a probe row's candidates.

use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::arrow::row::{RowConverter, Rows as Keys, SortField};
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use flightx_planner::plan::Expr;

pub(super) struct Index {
    pub rows: RecordBatch,
    /// The rows that have their keys, in order.
    pub order: Vec<u32>,
    lower: Option<(RowConverter, Keys)>,
    upper: Option<(RowConverter, Keys)>,
    /// By place in `order`, the row that has the highest upper key so far.
    highest: Vec<u32>,
    _memory: MemoryReservation,
}

/// Floats lose the sign of zero and of NaN, so that their keys are in the order of SQL's comparisons.
fn values_of(key: &Expr, rows: &RecordBatch) -> Result<ArrayRef> {
    let values = key.evaluate(rows)?.into_array(rows.num_rows())?;
    if !values.data_type().is_floating() {
        return Ok(values);
    }
    let doubles = cast(&values, &DataType::Float64)?;
    Ok(Arc::new(
        doubles
            .as_primitive::<Float64Type>()
            .unary::<_, Float64Type>(|x| if x.is_nan() { f64::NAN } else { x + 0.0 }),
    ))
}

impl Index {
    pub fn new(
        rows: RecordBatch,
        bounds: [Option<&Expr>; 2],
        memory: MemoryReservation,
    ) -> Result<Self> {
        let mut order: Vec<u32> = (0..rows.num_rows() as u32).collect();
        let [lower, upper] = bounds.map(|key| {
            key.map(|key| {
                let values = values_of(key, &rows)?;
                values
                    .logical_nulls()
                    .inspect(|nulls| order.retain(|row| nulls.is_valid(*row as usize)));
                let converter =
                    RowConverter::new(vec![SortField::new(values.data_type().clone())])?;
                let keys = converter.convert_columns(&[values])?;
                Result::<_>::Ok((converter, keys))
            })
        });
        let (lower, upper) = (lower.transpose()?, upper.transpose()?);
        if let Some((_, keys)) = lower.as_ref().or(upper.as_ref()) {
            order.sort_unstable_by_key(|row| keys.row(*row as usize));
        }
        let mut highest = order.clone();
        if let Some((_, keys)) = &upper {
            for place in 1..highest.len() {
                highest[place] = std::cmp::max_by_key(highest[place - 1], highest[place], |row| {
                    keys.row(*row as usize)
                });
            }
        }
        Ok(Self { rows, order, lower, upper, highest, _memory: memory })
    }

    /// For each probe row, the places in `order` that may match it.
    pub fn candidates(
        &self,
        probe: &RecordBatch,
        bounds: [Option<&Expr>; 2],
    ) -> Result<Vec<Range<usize>>> {
        let mut runs = vec![0..self.order.len(); probe.num_rows()];
        for (is_upper, (known, key)) in
            [false, true].into_iter().zip([&self.lower, &self.upper].into_iter().zip(bounds))
        {
            let (Some((converter, built)), Some(key)) = (known, key) else { continue };
            let values = values_of(key, probe)?;
            let nulls = values.logical_nulls();
            for (row, (run, key)) in
                runs.iter_mut().zip(&converter.convert_columns(&[values])?).enumerate()
            {
                if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                    *run = 0..0;
                } else if is_upper {
                    run.start = first_of_tail(&self.highest[..run.end], |row| {
                        built.row(row as usize) >= key
                    });
                } else {
                    run.end = self.order.partition_point(|row| built.row(*row as usize) <= key);
                }
            }
        }
        Ok(runs)
    }
}

/// Where the rows that pass begin. They are the last ones, and mostly few, so the search starts at the end.
fn first_of_tail(rows: &[u32], passes: impl Fn(u32) -> bool) -> usize {
    let mut end = rows.len();
    let mut step = 1;
    while step <= end && passes(rows[end - step]) {
        end -= step;
        step *= 2;
    }
    let start = (end + 1).saturating_sub(step);
    start + rows[start..end].partition_point(|row| !passes(*row))
}
