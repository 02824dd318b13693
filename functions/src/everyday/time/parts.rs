//! `year`, `month`, `dayname` and the other functions that give one part of a date or an interval.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType::{Date32, Int64, Utf8View};
use arrow::datatypes::IntervalMonthDayNano;
use chrono::{Datelike, NaiveDateTime, Timelike};
use datafusion::common::Result;

use super::calendar::{HOUR_NANOS, MINUTE_NANOS, SECOND_NANOS, first_of_month, month_number};
use crate::everyday::scalar::Kind::{Interval, Timestamp};
use crate::everyday::scalar::{Call, Function, Moment};

type Names = &'static [&'static str];

pub(super) fn functions() -> Vec<Function> {
    vec![
        part(&["millennium"], |time| ordinal_period(time.year(), 1000)),
        part(&["century"], |time| ordinal_period(time.year(), 100)),
        part(&["decade"], |time| (time.year() / 10).into()),
        part(&["quarter"], |time| (time.month0() / 3 + 1).into()),
        part(&["isoyear", "year_of_week"], |time| time.iso_week().year().into()),
        part(&["week", "weekofyear", "week_of_year"], |time| time.iso_week().week().into()),
        part(&["yearweek"], year_and_week),
        part(&["dayofyear", "day_of_year"], |time| time.ordinal().into()),
        part(&["dayofweek", "weekday"], |time| time.weekday().num_days_from_sunday().into()),
        part(&["isodow", "day_of_week"], |time| time.weekday().number_from_monday().into()),
        shared_part(&["year"], |time| time.year().into(), |span| (span.months / 12).into()),
        shared_part(&["month"], |time| time.month().into(), |span| (span.months % 12).into()),
        shared_part(
            &["day", "dayofmonth", "day_of_month"],
            |time| time.day().into(),
            |span| span.days.into(),
        ),
        shared_part(&["hour"], |time| time.hour().into(), |span| span.nanoseconds / HOUR_NANOS),
        shared_part(
            &["minute"],
            |time| time.minute().into(),
            |span| span.nanoseconds % HOUR_NANOS / MINUTE_NANOS,
        ),
        part_of_minute(&["second"], SECOND_NANOS),
        part_of_minute(&["millisecond"], 1_000_000),
        part_of_minute(&["microsecond"], 1_000),
        Function::new(&["dayname"]).form(&[Timestamp], Utf8View, |call| name(call, "%A")),
        Function::new(&["monthname"]).form(&[Timestamp], Utf8View, |call| name(call, "%B")),
        Function::new(&["last_day", "last_day_of_month"]).form(&[Timestamp], Date32, last_day),
    ]
}

fn part(names: Names, of_time: fn(NaiveDateTime) -> i64) -> Function {
    Function::new(names).form(&[Timestamp], Int64, move |call| {
        call.integers(&mut |row| Ok(Some(of_time(row.moment(0)?.local()))))
    })
}

/// A part that intervals have too.
fn shared_part(
    names: Names,
    of_time: fn(NaiveDateTime) -> i64,
    of_interval: fn(IntervalMonthDayNano) -> i64,
) -> Function {
    part(names, of_time).form(&[Interval], Int64, move |call| {
        call.integers(&mut |row| Ok(Some(of_interval(row.interval(0)))))
    })
}

/// The time since the minute began, in a unit of `unit_nanos`.
fn part_of_minute(names: Names, unit_nanos: i64) -> Function {
    let of_time = |time: NaiveDateTime| {
        i64::from(time.second()) * SECOND_NANOS + i64::from(time.nanosecond())
    };
    Function::new(names)
        .form(&[Timestamp], Int64, move |call| {
            call.integers(&mut |row| Ok(Some(of_time(row.moment(0)?.local()) / unit_nanos)))
        })
        .form(&[Interval], Int64, move |call| {
            call.integers(&mut |row| {
                Ok(Some(row.interval(0).nanoseconds % MINUTE_NANOS / unit_nanos))
            })
        })
}

/// The first century begins with the year 1, and the one before it is number -1.
fn ordinal_period(year: i32, years: i32) -> i64 {
    if year > 0 { (year - 1) / years + 1 } else { year / years - 1 }.into()
}

fn year_and_week(time: NaiveDateTime) -> i64 {
    let week = time.iso_week();
    i64::from(week.year()) * 100 + i64::from(week.week())
}

fn name(call: &Call, format: &str) -> Result<ArrayRef> {
    call.texts(&mut |row| Ok(Some(row.moment(0)?.local().format(format).to_string().into())))
}

fn last_day(call: &Call) -> Result<ArrayRef> {
    call.moments(&mut |row| {
        let next_month = first_of_month(month_number(row.moment(0)?.local()) + 1);
        Moment::from_date(next_month.and_then(|first| first.pred_opt())).map(Some)
    })
}
