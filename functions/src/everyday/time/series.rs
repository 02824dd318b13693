//! `generate_series` and `range` in FROM, between any two dates or timestamps.
//!
//! DataFusion's take two dates, or two timestamps in nanoseconds, which end in the year 2262. So bounds
//! are converted for it where they fit. A series beyond that is computed here, in microseconds.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, IntervalMonthDayNano, TimeUnit};
use datafusion::catalog::{TableFunction, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::datasource::MemTable;
use datafusion::logical_expr::{Expr, lit};

use super::calendar::{fixed_nanos, shift};
use crate::everyday::scalar::Moment;

/// Bounds the memory of a series that is computed here. It has room for every day up to the year 9999.
const MAX_ROWS: usize = 4_000_000;
const BATCH_ROWS: usize = 8192;

pub(crate) fn extend_series(functions: &mut HashMap<String, Arc<TableFunction>>) {
    for (name, includes_end) in [("generate_series", true), ("range", false)] {
        if let Some(function) = functions.get_mut(name) {
            let series = Series { datafusion: Arc::clone(function), includes_end };
            *function = Arc::new(TableFunction::new(name.to_owned(), Arc::new(series)));
        }
    }
}

#[derive(Debug)]
struct Series {
    datafusion: Arc<TableFunction>,
    includes_end: bool,
}

impl TableFunctionImpl for Series {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let literals: Vec<_> = args.exprs().iter().map(Expr::as_literal).collect();
        let [Some(start), Some(end), Some(ScalarValue::IntervalMonthDayNano(Some(step)))] =
            literals[..]
        else {
            return self.datafusion.create_table_provider_with_args(args);
        };
        let zone = match start.data_type() {
            DataType::Timestamp(_, zone) => zone,
            DataType::Date32 => None,
            _ => return self.datafusion.create_table_provider_with_args(args),
        };
        let nanos = DataType::Timestamp(TimeUnit::Nanosecond, zone.clone());
        let (Ok(start), Ok(end)) = (start.cast_to(&nanos), end.cast_to(&nanos)) else {
            return self.compute(start, end, *step, zone);
        };
        let exprs = [lit(start), lit(end), args.exprs()[2].clone()];
        let args = TableFunctionArgs::new(&exprs, args.session());
        self.datafusion.create_table_provider_with_args(args)
    }
}

impl Series {
    fn compute(
        &self,
        start: &ScalarValue,
        end: &ScalarValue,
        step: IntervalMonthDayNano,
        zone: Option<Arc<str>>,
    ) -> Result<Arc<dyn TableProvider>> {
        let micros = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
        let values = match (start.cast_to(&micros)?, end.cast_to(&micros)?) {
            (
                ScalarValue::TimestampMicrosecond(Some(start), _),
                ScalarValue::TimestampMicrosecond(Some(end), _),
            ) => {
                let zone = zone.as_deref().map(str::parse).transpose()?;
                self.values(Moment::from_ticks(start, TimeUnit::Microsecond, zone)?, end, step)?
            }
            _ => Vec::new(),
        };
        let batch = |values: &[i64]| {
            let column = TimestampMicrosecondArray::from(values.to_vec());
            let column: ArrayRef = Arc::new(column.with_timezone_opt(zone.clone()));
            RecordBatch::try_from_iter([("value", column)])
        };
        let batches = values.chunks(BATCH_ROWS).map(batch).collect::<Result<_, _>>()?;
        Ok(Arc::new(MemTable::try_new(batch(&[])?.schema(), vec![batches])?))
    }

    fn values(
        &self,
        start: Moment,
        end_micros: i64,
        step: IntervalMonthDayNano,
    ) -> Result<Vec<i64>> {
        let name = self.datafusion.name();
        let direction = (i128::from(step.months).signum() + fixed_nanos(step).signum()).signum();
        if direction == 0 {
            return plan_err!("the step of {name} must be either positive or negative");
        }
        let mut values = Vec::new();
        let mut moment = start;
        loop {
            let micros = moment.ticks(TimeUnit::Microsecond)?;
            let left = (i128::from(end_micros) - i128::from(micros)) * direction;
            if left < 0 || (left == 0 && !self.includes_end) {
                return Ok(values);
            }
            if values.len() == MAX_ROWS {
                return plan_err!(
                    "{name} gives at most {MAX_ROWS} rows outside the years 1678 to 2261"
                );
            }
            values.push(micros);
            moment = shift(moment, step, 1)?;
        }
    }
}
