//! Timestamps to and from numbers: the time since 1970, or a year, a month and so on.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType::{Float64, Int64};
use arrow::datatypes::IntervalMonthDayNano;
use arrow::datatypes::TimeUnit::{self, Microsecond, Millisecond, Second};
use chrono::{NaiveDate, NaiveDateTime};
use datafusion::common::{Result, exec_err};

use super::TIMESTAMP;
use super::calendar::{DAY_NANOS, SECOND_NANOS, fixed_nanos};
use crate::everyday::scalar::Kind::{Integer, Interval, Number, Timestamp};
use crate::everyday::scalar::{Call, Function, Moment, Row, out_of_range};

pub(super) fn functions() -> Vec<Function> {
    vec![
        Function::new(&["epoch"])
            .form(&[Timestamp], Float64, |call| {
                call.doubles(&mut |row| Ok(Some(seconds(row.moment(0)?.nanos()))))
            })
            .form(&[Interval], Float64, |call| {
                call.doubles(&mut |row| Ok(Some(interval_seconds(row.interval(0)))))
            }),
        count_since_1970(&["epoch_ms", "unix_millis"], 1_000_000).form(
            &[Integer],
            TIMESTAMP,
            |call| from_count(call, Millisecond),
        ),
        count_since_1970(&["epoch_us", "unix_micros"], 1_000),
        count_since_1970(&["epoch_ns"], 1),
        Function::new(&["make_timestamp"])
            .form(&[Integer], TIMESTAMP, |call| from_count(call, Microsecond))
            .form(&[Integer, Integer, Integer, Integer, Integer, Number], TIMESTAMP, from_parts),
        Function::new(&["timestamp_micros"])
            .form(&[Integer], TIMESTAMP, |call| from_count(call, Microsecond)),
        Function::new(&["timestamp_millis", "make_timestamp_ms"]).form(
            &[Integer],
            TIMESTAMP,
            |call| from_count(call, Millisecond),
        ),
        Function::new(&["timestamp_seconds"])
            .form(&[Integer], TIMESTAMP, |call| from_count(call, Second))
            .form(&[Number], TIMESTAMP, from_fractional_seconds),
    ]
}

/// Counts in a unit of `unit_nanos`, and rounds half away from zero.
fn count_since_1970(names: &'static [&'static str], unit_nanos: i128) -> Function {
    let count = move |nanos: i128| {
        let rounded = (nanos + nanos.signum() * (unit_nanos / 2)) / unit_nanos;
        i64::try_from(rounded).map(Some).map_err(|_| out_of_range())
    };
    let length = |interval: IntervalMonthDayNano| {
        i128::from(interval.months) * 30 * i128::from(DAY_NANOS) + fixed_nanos(interval)
    };
    Function::new(names)
        .form(&[Timestamp], Int64, move |call| {
            call.integers(&mut |row| count(row.moment(0)?.nanos()))
        })
        .form(&[Interval], Int64, move |call| {
            call.integers(&mut |row| count(length(row.interval(0))))
        })
}

fn seconds(nanos: i128) -> f64 {
    // Microseconds are exact in a double for centuries around 1970, and nanoseconds are not.
    (nanos / 1_000) as f64 / 1e6 + (nanos % 1_000) as f64 / 1e9
}

/// A year counts as 365.25 days, and each further month as 30.
fn interval_seconds(interval: IntervalMonthDayNano) -> f64 {
    let days = f64::from(interval.months / 12) * 365.25 + f64::from(interval.months % 12) * 30.0;
    days * 86_400.0 + seconds(fixed_nanos(interval))
}

fn from_count(call: &Call, unit: TimeUnit) -> Result<ArrayRef> {
    call.moments(&mut |row| Moment::from_ticks(row.integer(0), unit, None).map(Some))
}

fn from_fractional_seconds(call: &Call) -> Result<ArrayRef> {
    call.moments(&mut |row| match row.number(0) {
        seconds if seconds.is_nan() => Err(out_of_range()),
        seconds => Moment::from_ticks((seconds * 1e6).round() as i64, Microsecond, None).map(Some),
    })
}

fn from_parts(call: &Call) -> Result<ArrayRef> {
    call.moments(&mut |row| {
        let seconds = row.number(5);
        let Some(minute) = minute_of(row).filter(|_| (0.0..=60.0).contains(&seconds)) else {
            let [year, month, day, hour, minute] = [0, 1, 2, 3, 4].map(|at| row.integer(at));
            return exec_err!("there is no time {year}-{month}-{day} {hour}:{minute}:{seconds}");
        };
        let nanos = (seconds * 1e6).round() as i64 * (SECOND_NANOS / 1_000_000);
        Moment::new(Some(minute), None)?.plus_nanos(nanos.into()).map(Some)
    })
}

fn minute_of(row: Row<'_>) -> Option<NaiveDateTime> {
    let part = |position| u32::try_from(row.integer(position)).ok();
    let year = i32::try_from(row.integer(0)).ok()?;
    NaiveDate::from_ymd_opt(year, part(1)?, part(2)?)?.and_hms_opt(part(3)?, part(4)?, 0)
}
