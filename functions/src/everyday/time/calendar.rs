//! Units of time, and how to step by them and count them.
//!
//! Months and days follow the calendar of a moment's zone. Shorter units have a fixed length.

use arrow::datatypes::IntervalMonthDayNano;
use chrono::{Datelike, Months, NaiveDate, NaiveDateTime, TimeDelta};
use datafusion::common::{Result, exec_err};

use crate::everyday::scalar::{Moment, out_of_range};

pub(super) const SECOND_NANOS: i64 = 1_000_000_000;
pub(super) const MINUTE_NANOS: i64 = 60 * SECOND_NANOS;
pub(super) const HOUR_NANOS: i64 = 60 * MINUTE_NANOS;
pub(super) const DAY_NANOS: i64 = 24 * HOUR_NANOS;

#[derive(Clone, Copy)]
pub(super) enum Unit {
    Months(i64),
    Days(i64),
    Nanos(i64),
}

impl Unit {
    pub fn parse(name: &str) -> Result<Self> {
        Ok(match name.to_ascii_lowercase().as_str() {
            "millennium" | "millennia" => Self::Months(12_000),
            "century" | "centuries" => Self::Months(1_200),
            "decade" | "decades" => Self::Months(120),
            "year" | "years" | "yr" | "yrs" | "y" => Self::Months(12),
            "quarter" | "quarters" => Self::Months(3),
            "month" | "months" | "mon" | "mons" => Self::Months(1),
            "week" | "weeks" | "w" => Self::Days(7),
            "day" | "days" | "d" => Self::Days(1),
            "hour" | "hours" | "hr" | "hrs" | "h" => Self::Nanos(HOUR_NANOS),
            "minute" | "minutes" | "min" | "mins" | "m" => Self::Nanos(MINUTE_NANOS),
            "second" | "seconds" | "sec" | "secs" | "s" => Self::Nanos(SECOND_NANOS),
            "millisecond" | "milliseconds" | "msec" | "ms" => Self::Nanos(1_000_000),
            "microsecond" | "microseconds" | "usec" | "us" => Self::Nanos(1_000),
            _ => return exec_err!("'{name}' is no unit of time, such as 'year', 'day' or 'hour'"),
        })
    }

    /// A step by months that would pass the end of a month stops at its last day.
    pub fn add(self, count: i64, moment: Moment) -> Result<Moment> {
        match self {
            _ if count == 0 => Ok(moment),
            Self::Months(months) => {
                moment.with_local(plus_months(moment.local(), count.saturating_mul(months)))
            }
            Self::Days(days) => {
                let delta = TimeDelta::try_days(count.saturating_mul(days));
                moment.with_local(delta.and_then(|delta| moment.local().checked_add_signed(delta)))
            }
            Self::Nanos(nanos) => moment.plus_nanos(i128::from(count) * i128::from(nanos)),
        }
    }

    /// How often a new unit begins between the two. Weeks are seven such days, as in DuckDB.
    pub fn boundaries(self, start: Moment, end: Moment) -> Result<i64> {
        match self {
            Self::Months(months) => {
                let number = |moment: Moment| month_number(moment.local()).div_euclid(months);
                Ok(number(end) - number(start))
            }
            Self::Days(days) => Ok((end.local().date() - start.local().date()).num_days() / days),
            Self::Nanos(nanos) => {
                let number = |moment: Moment| moment.nanos().div_euclid(nanos.into());
                i64::try_from(number(end) - number(start)).map_err(|_| out_of_range())
            }
        }
    }

    /// How many whole units fit between the two.
    pub fn whole(self, start: Moment, end: Moment) -> Result<i64> {
        if start.nanos() > end.nanos() {
            return Ok(-self.whole(end, start)?);
        }
        match self {
            Self::Months(months) => {
                let begun = month_number(end.local()) - month_number(start.local());
                let is_short = plus_months(start.local(), begun) > Some(end.local());
                Ok((begun - i64::from(is_short)) / months)
            }
            Self::Days(days) => Ok((end.local() - start.local()).num_days() / days),
            Self::Nanos(nanos) => {
                let count = (end.nanos() - start.nanos()) / i128::from(nanos);
                i64::try_from(count).map_err(|_| out_of_range())
            }
        }
    }
}

/// Adds `interval` if `sign` is 1, and takes it away if it is -1.
pub(super) fn shift(moment: Moment, interval: IntervalMonthDayNano, sign: i64) -> Result<Moment> {
    let moment = Unit::Months(sign).add(interval.months.into(), moment)?;
    let moment = Unit::Days(sign).add(interval.days.into(), moment)?;
    Unit::Nanos(sign).add(interval.nanoseconds, moment)
}

/// The length of an interval's days and time, without its months.
pub(super) fn fixed_nanos(interval: IntervalMonthDayNano) -> i128 {
    i128::from(interval.days) * i128::from(DAY_NANOS) + i128::from(interval.nanoseconds)
}

/// Counts from January of the year 0.
pub(super) fn month_number(time: NaiveDateTime) -> i64 {
    i64::from(time.year()) * 12 + i64::from(time.month0())
}

pub(super) fn first_of_month(month_number: i64) -> Option<NaiveDate> {
    let year = i32::try_from(month_number.div_euclid(12)).ok()?;
    NaiveDate::from_ymd_opt(year, month_number.rem_euclid(12) as u32 + 1, 1)
}

fn plus_months(time: NaiveDateTime, count: i64) -> Option<NaiveDateTime> {
    let months = Months::new(u32::try_from(count.unsigned_abs()).ok()?);
    if count < 0 { time.checked_sub_months(months) } else { time.checked_add_months(months) }
}
