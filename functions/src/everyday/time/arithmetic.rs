//! `date_add`, `date_sub`, `date_diff` and `time_bucket`.
//!
//! The engines use these names for different lists of arguments, so each has a form for each engine.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType::{self, Date32, Int64};
use arrow::datatypes::{IntervalMonthDayNano, TimeUnit};
use chrono::NaiveDate;
use datafusion::common::{Result, exec_err};

use super::TIMESTAMP;
use super::calendar::{Unit, first_of_month, fixed_nanos, month_number, shift};
use crate::everyday::scalar::Kind::{Integer, Interval, Text, Timestamp};
use crate::everyday::scalar::Returns::Depending;
use crate::everyday::scalar::{Call, Function, Memo, Moment};

pub(super) fn functions() -> Vec<Function> {
    let timestamp = || Depending(|types| timestamp_like(&types[0]));
    let bucket = || Depending(|types| date_or_timestamp_like(&types[1]));
    vec![
        Function::new(&["date_add", "dateadd", "timestampadd"])
            .form(&[Timestamp, Integer], Date32, |call| add_days(call, 1))
            .form(&[Timestamp, Interval], timestamp(), |call| add_interval(call, 1))
            .form(
                &[Text, Integer, Timestamp],
                Depending(|types| date_or_timestamp_like(&types[2])),
                add_units,
            ),
        Function::new(&["date_sub", "datesub"])
            .form(&[Timestamp, Integer], Date32, |call| add_days(call, -1))
            .form(&[Timestamp, Interval], timestamp(), |call| add_interval(call, -1))
            .form(&[Text, Timestamp, Timestamp], Int64, |call| count(call, Unit::whole)),
        Function::new(&["date_diff", "datediff"])
            .form(&[Text, Timestamp, Timestamp], Int64, |call| count(call, Unit::boundaries))
            .form(&[Timestamp, Timestamp], Int64, days_since),
        Function::new(&["timestampdiff"])
            .form(&[Text, Timestamp, Timestamp], Int64, |call| count(call, Unit::whole)),
        Function::new(&["add_months"]).form(&[Timestamp, Integer], Date32, add_months),
        Function::new(&["time_bucket"])
            .form(&[Interval, Timestamp, Timestamp], bucket(), bucket_from_origin)
            .optional(1)
            .form(&[Interval, Timestamp, Interval], bucket(), bucket_with_offset),
    ]
}

/// A timestamp that keeps the zone and all the digits of `input`.
fn timestamp_like(input: &DataType) -> DataType {
    match input {
        DataType::Dictionary(_, values) => timestamp_like(values),
        DataType::Timestamp(TimeUnit::Nanosecond, _) => input.clone(),
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
        _ => TIMESTAMP,
    }
}

fn date_or_timestamp_like(input: &DataType) -> DataType {
    match input {
        DataType::Dictionary(_, values) => date_or_timestamp_like(values),
        Date32 | DataType::Date64 => Date32,
        _ => timestamp_like(input),
    }
}

fn add_days(call: &Call, sign: i64) -> Result<ArrayRef> {
    call.moments(&mut |row| Unit::Days(sign).add(row.integer(1), row.moment(0)?).map(Some))
}

fn add_months(call: &Call) -> Result<ArrayRef> {
    call.moments(&mut |row| Unit::Months(1).add(row.integer(1), row.moment(0)?).map(Some))
}

fn add_interval(call: &Call, sign: i64) -> Result<ArrayRef> {
    call.moments(&mut |row| shift(row.moment(0)?, row.interval(1), sign).map(Some))
}

/// Trino's `date_add(unit, count, time)`.
fn add_units(call: &Call) -> Result<ArrayRef> {
    let mut units = Memo::new();
    call.moments(&mut |row| {
        let name = row.text(0);
        let unit = *units.get(name, Unit::parse)?;
        if matches!((unit, call.result_type()), (Unit::Nanos(_), Date32)) {
            return exec_err!("a date has no '{name}'; cast it to TIMESTAMP first");
        }
        unit.add(row.integer(1), row.moment(2)?).map(Some)
    })
}

fn count(call: &Call, between: fn(Unit, Moment, Moment) -> Result<i64>) -> Result<ArrayRef> {
    let mut units = Memo::new();
    call.integers(&mut |row| {
        let unit = *units.get(row.text(0), Unit::parse)?;
        between(unit, row.moment(1)?, row.moment(2)?).map(Some)
    })
}

/// Spark's `datediff(end, start)`.
fn days_since(call: &Call) -> Result<ArrayRef> {
    call.integers(&mut |row| Unit::Days(1).boundaries(row.moment(1)?, row.moment(0)?).map(Some))
}

fn bucket_from_origin(call: &Call) -> Result<ArrayRef> {
    call.moments(&mut |row| {
        let origin = if row.has(2) { row.moment(2)? } else { default_origin()? };
        bucket_start(row.interval(0), row.moment(1)?, origin).map(Some)
    })
}

fn bucket_with_offset(call: &Call) -> Result<ArrayRef> {
    call.moments(&mut |row| {
        let offset = row.interval(2);
        let moved = shift(row.moment(1)?.without_zone(), offset, -1)?;
        shift(bucket_start(row.interval(0), moved, default_origin()?)?, offset, 1).map(Some)
    })
}

/// A Monday in January, so that buckets begin with weeks, quarters and years.
fn default_origin() -> Result<Moment> {
    Moment::from_date(NaiveDate::from_ymd_opt(2000, 1, 3))
}

/// Buckets are laid out in UTC, as in DuckDB. Those of months begin on the first of a month.
fn bucket_start(width: IntervalMonthDayNano, moment: Moment, origin: Moment) -> Result<Moment> {
    let moment = moment.without_zone();
    match (i64::from(width.months), fixed_nanos(width)) {
        (0, nanos @ 1..) => moment.plus_nanos(-(moment.nanos() - origin.nanos()).rem_euclid(nanos)),
        (months @ 1.., 0) => {
            let month = month_number(moment.local());
            let since_origin = month - month_number(origin.without_zone().local());
            Moment::from_date(first_of_month(month - since_origin.rem_euclid(months)))
        }
        _ => exec_err!("the width must be positive, and either months or days and time"),
    }
}
